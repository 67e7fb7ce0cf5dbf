"""Build the manual with `sphinx-build -W docs docs/_build`."""

import locale

from xguard import __version__

locale.setlocale(locale.LC_NUMERIC, "C")  # cf-units cannot restore the C.UTF-8 that Sphinx may set

project, release = "xguard", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme = "furo"
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_preserve_defaults = True

"""Build the manual with `sphinx-build -W docs docs/_build`."""

from xguard import __version__

project, release = "xguard", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme = "furo"
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_preserve_defaults = True

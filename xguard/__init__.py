"""Ensemble forecasting and data assimilation with diffusion models, as xarray's `.guard`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from xguard import accessor  # noqa: F401  (registers .guard)
from xguard.version import __version__

if TYPE_CHECKING:
    from xguard import datasets
    from xguard.calls.assimilate import assimilate
    from xguard.calls.fit import fit
    from xguard.calls.forecast import forecast
    from xguard.catalogue import load
    from xguard.diagnostics.statistics import stats
    from xguard.model import Model
    from xguard.observations.reading import read_observations
    from xguard.priors.diffusion import Architecture
    from xguard.sampling.guard import Guard

__all__ = [
    "Architecture",
    "Guard",
    "Model",
    "__version__",
    "assimilate",
    "datasets",
    "fit",
    "forecast",
    "load",
    "read_observations",
    "stats",
]

# Loaded on first use, so that importing xguard does not import torch.
_HOMES = {
    "Architecture": "priors.diffusion",
    "Guard": "sampling.guard",
    "Model": "model",
    "assimilate": "calls.assimilate",
    "fit": "calls.fit",
    "forecast": "calls.forecast",
    "load": "catalogue",
    "read_observations": "observations.reading",
    "stats": "diagnostics.statistics",
}


def __getattr__(name: str) -> Any:
    if name == "datasets":
        return import_module("xguard.datasets")
    if name in _HOMES:
        return getattr(import_module(f"xguard.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'xguard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

"""Ensemble forecasting and data assimilation with diffusion models, as xarray's `.guard`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from xguard import accessor  # noqa: F401  (registers .guard)
from xguard.version import __version__

if TYPE_CHECKING:
    import xguard.diagnostics.metrics as metrics
    from xguard import datasets
    from xguard.calls.assimilate import assimilate
    from xguard.calls.cross_validate import cross_validate
    from xguard.calls.fit import fit
    from xguard.calls.forecast import forecast
    from xguard.calls.learn_bias import learn_bias
    from xguard.calls.verify import verify
    from xguard.catalogue import load
    from xguard.diagnostics.statistics import stats
    from xguard.labels.reflection import Reflection
    from xguard.model import Model
    from xguard.observations.reading import read_observations
    from xguard.plots.choice import plot
    from xguard.priors.autoencoder import Latent
    from xguard.priors.corrected import Architecture
    from xguard.priors.interpolant import Interpolant
    from xguard.sampling.all_at_once import AllAtOnce
    from xguard.sampling.guard import Amortised, Guard
    from xguard.sampling.guidance import Guidance
    from xguard.sampling.sde import SDE
    from xguard.sampling.solver import Solver

__all__ = [
    "SDE",
    "AllAtOnce",
    "Amortised",
    "Architecture",
    "Guard",
    "Guidance",
    "Interpolant",
    "Latent",
    "Model",
    "Reflection",
    "Solver",
    "__version__",
    "assimilate",
    "cross_validate",
    "datasets",
    "fit",
    "forecast",
    "learn_bias",
    "load",
    "metrics",
    "plot",
    "read_observations",
    "stats",
    "verify",
]

# Loaded on first use, so that importing xguard does not import torch.
_HOMES = {
    "AllAtOnce": "sampling.all_at_once",
    "Amortised": "sampling.guard",
    "Architecture": "priors.corrected",
    "Guard": "sampling.guard",
    "Guidance": "sampling.guidance",
    "Interpolant": "priors.interpolant",
    "Latent": "priors.autoencoder",
    "Model": "model",
    "Reflection": "labels.reflection",
    "SDE": "sampling.sde",
    "Solver": "sampling.solver",
    "assimilate": "calls.assimilate",
    "cross_validate": "calls.cross_validate",
    "fit": "calls.fit",
    "forecast": "calls.forecast",
    "learn_bias": "calls.learn_bias",
    "load": "catalogue",
    "plot": "plots.choice",
    "read_observations": "observations.reading",
    "stats": "diagnostics.statistics",
    "verify": "calls.verify",
}
_MODULES = {"datasets": "datasets", "metrics": "diagnostics.metrics"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"xguard.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(import_module(f"xguard.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'xguard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

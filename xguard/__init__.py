"""Ensemble forecasting and data assimilation with diffusion models, as xarray's `.guard`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from xguard import accessor  # noqa: F401  (registers .guard)
from xguard.version import __version__

if TYPE_CHECKING:
    import xguard.diagnostics.metrics as metrics
    from xguard import datasets
    from xguard.api.assimilate import assimilate
    from xguard.api.at import at
    from xguard.api.cross_validate import cross_validate
    from xguard.api.fit import fit
    from xguard.api.forecast import forecast
    from xguard.api.learn_bias import learn_bias
    from xguard.api.verify import verify
    from xguard.assimilation.tuning import EnsembleFilter
    from xguard.catalogue import load
    from xguard.diagnostics.statistics import stats
    from xguard.dynamics import Dynamics
    from xguard.guard.all_at_once import AllAtOnce
    from xguard.guard.autoregressive import Amortised, Guard
    from xguard.guard.reconstruction_guidance import Guidance
    from xguard.guard.solver import Solver
    from xguard.model import Model
    from xguard.nn.autoencoder import Latent
    from xguard.nn.network import Architecture, Network
    from xguard.observations.io.sources import read_observations
    from xguard.plots.choice import plot
    from xguard.priors.follmer import SDE
    from xguard.priors.interpolant import Interpolant
    from xguard.training.symmetry import Reflection

__all__ = [
    "SDE",
    "AllAtOnce",
    "Amortised",
    "Architecture",
    "Dynamics",
    "EnsembleFilter",
    "Guard",
    "Guidance",
    "Interpolant",
    "Latent",
    "Model",
    "Network",
    "Reflection",
    "Solver",
    "__version__",
    "assimilate",
    "at",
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

# Each public name is loaded on first use, so that importing xguard does not import torch.
_HOMES = {
    "AllAtOnce": "guard.all_at_once",
    "Amortised": "guard.autoregressive",
    "Architecture": "nn.network",
    "Network": "nn.network",
    "Dynamics": "dynamics",
    "EnsembleFilter": "assimilation.tuning",
    "Guard": "guard.autoregressive",
    "Guidance": "guard.reconstruction_guidance",
    "Interpolant": "priors.interpolant",
    "Latent": "nn.autoencoder",
    "Model": "model",
    "Reflection": "training.symmetry",
    "SDE": "priors.follmer",
    "Solver": "guard.solver",
    "assimilate": "api.assimilate",
    "at": "api.at",
    "cross_validate": "api.cross_validate",
    "fit": "api.fit",
    "forecast": "api.forecast",
    "learn_bias": "api.learn_bias",
    "load": "catalogue",
    "plot": "plots.choice",
    "read_observations": "observations.io.sources",
    "stats": "diagnostics.statistics",
    "verify": "api.verify",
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

"""Ensemble forecasting and data assimilation with diffusion models, as xarray's `.guard`."""

from xguard import accessor  # noqa: F401  (registers .guard)
from xguard.version import __version__

# The rest loads on first use, so that importing xguard does not import torch.
lazy import xguard.datasets as datasets
lazy import xguard.diagnostics.metrics as metrics
lazy from xguard.api.assimilate import assimilate
lazy from xguard.api.at import at
lazy from xguard.api.cross_validate import cross_validate
lazy from xguard.api.fit import fit
lazy from xguard.api.forecast import forecast
lazy from xguard.api.learn_bias import learn_bias
lazy from xguard.api.verify import verify
lazy from xguard.assimilation.tuning import EnsembleFilter
lazy from xguard.catalogue import load
lazy from xguard.diagnostics.statistics import stats
lazy from xguard.dynamics import Dynamics
lazy from xguard.guard.all_at_once import AllAtOnce
lazy from xguard.guard.autoregressive import Amortised, Guard
lazy from xguard.guard.reconstruction_guidance import Guidance
lazy from xguard.guard.solver import Solver
lazy from xguard.model import Model
lazy from xguard.nn.autoencoder import Latent
lazy from xguard.nn.network import Architecture, Network
lazy from xguard.observations.io.sources import read_observations
lazy from xguard.plots.choice import plot
lazy from xguard.priors.follmer import SDE
lazy from xguard.priors.interpolant import Interpolant
lazy from xguard.training.symmetry import Reflection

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

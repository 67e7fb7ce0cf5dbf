"""Settle `method=` for one call, and refuse what cannot work before any work is done."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from xguard.dispatch.run import Readings
from xguard.labels.axes import listed
from xguard.model import Model
from xguard.priors.gaussian import GaussianPrior, require_small_window
from xguard.priors.prior import Prior
from xguard.sampling.all_at_once import AllAtOnce
from xguard.sampling.coupled import Coupled
from xguard.sampling.enkf import EnsembleKalman
from xguard.sampling.guard import Amortised, Guard
from xguard.sampling.kalman import FEWEST_MEMBERS
from xguard.sampling.method import Method
from xguard.sampling.sde import SDE

LONGEST_SAMPLED_LAG = 4  # further back, 32 members add more sampling noise than information
LONGEST_LINEAR_LAG = 8

WindowMethod: TypeAlias = Guard | AllAtOnce | Amortised
MethodLike: TypeAlias = str | WindowMethod | SDE | None
FILTERS: dict[str, type[Coupled | EnsembleKalman]] = {"coupled": Coupled, "enkf": EnsembleKalman}
NAMED: dict[str, WindowMethod] = {
    "guard": Guard(),
    "all-at-once": AllAtOnce(),
    "amortised": Amortised(),
}


def window_method(
    method: MethodLike, model: Model | None, state_size: int, *, assimilating: bool
) -> WindowMethod | None:
    """One of the paper's methods, or None for a filter. No `model` means a Gaussian one."""
    if isinstance(method, SDE) and (kind := model.kind if model else "gaussian") != "interpolant":
        raise ValueError(
            f"{method} is for an interpolant prior, and this is a {kind} one. Leave method= out, "
            "or pass a model from fit(kind='interpolant')."
        )
    if isinstance(method, SDE | None) or (isinstance(method, str) and method in FILTERS):
        return None
    chosen = NAMED.get(method) if isinstance(method, str) else method
    if not isinstance(chosen, WindowMethod):
        raise ValueError(
            f"method={method!r} is unknown. Give one of {listed([*FILTERS, *NAMED])}, or an "
            "xguard.Guard, AllAtOnce, Amortised or SDE."
        )
    if model:
        model.prior.require_window_denoiser()
    else:
        require_small_window(state_size)
    window = model.prior.window if model else GaussianPrior.window
    return chosen.settled(window, assimilating=assimilating)


def filter_method(method: MethodLike, prior: Prior, lag: int | None, reach: int) -> Method:
    """The default method or the ensemble Kalman filter, to assimilate with."""
    if lag is None:
        longest = LONGEST_LINEAR_LAG if prior.nearly_linear else LONGEST_SAMPLED_LAG
        lag = max(min(prior.memory // 6, longest), 1, reach)  # a mean revises all that it covers
    return FILTERS[method if isinstance(method, str) else "coupled"](lag, couples=True, reach=reach)


def require_enough_members(method: MethodLike, members: int) -> None:
    if method == "enkf" and members < FEWEST_MEMBERS:
        raise ValueError(
            f"method='enkf' needs {FEWEST_MEMBERS} members for its covariance, and there are "
            f"{members}. Give more, or use the default method."
        )


def require_plain_call(method: WindowMethod, *, lag: int | None, **others: object) -> None:
    if lag is not None:
        raise ValueError(
            f"{method} has no lag=: observations reach the frames that are sampled with them. "
            "Leave it out, or give Guard(horizon=1, resample=False) for a filter."
        )
    for name in (name for name, value in others.items() if value):
        raise ValueError(f"{method} takes no {name}=. Use the default method, or 'enkf'.")


def require_plain_readings(method: WindowMethod, readings: Sequence[Readings], reach: int) -> None:
    if any(np.isnan(part.variance).any() for part in readings):
        raise ValueError(f"{method} cannot estimate the observations' error. Give error=.")
    if reach:
        raise ValueError(f"{method} takes no means over time. Use the default method, or 'enkf'.")

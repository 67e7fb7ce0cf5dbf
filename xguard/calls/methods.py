"""Settle `method=` for one call, and refuse what cannot work before any work is done."""

from typing import TypeAlias

from xguard.labels.axes import listed
from xguard.model import Model
from xguard.priors.gaussian import GaussianPrior, require_small_window
from xguard.sampling.all_at_once import AllAtOnce
from xguard.sampling.coupled import Coupled
from xguard.sampling.enkf import EnsembleKalman
from xguard.sampling.guard import Amortised, Guard

WindowMethod: TypeAlias = Guard | AllAtOnce | Amortised
MethodLike: TypeAlias = str | WindowMethod | None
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
    if method is None or (isinstance(method, str) and method in FILTERS):
        return None
    chosen = NAMED.get(method) if isinstance(method, str) else method
    if not isinstance(chosen, WindowMethod):
        raise ValueError(
            f"method={method!r} is unknown. Give one of {listed([*FILTERS, *NAMED])}, or an "
            "xguard.Guard, AllAtOnce or Amortised."
        )
    if model:
        model.prior.require_window_denoiser()
    else:
        require_small_window(state_size)
    window = model.prior.window if model else GaussianPrior.window
    return chosen.settled(window, assimilating=assimilating)

"""Settle `method=` for one call, and refuse what cannot work before any work is done."""

from dataclasses import dataclass, replace

import numpy as np

from xguard.arguments import listed
from xguard.assimilation.coupled import Coupled
from xguard.assimilation.filter import UPDATES, Filter
from xguard.assimilation.gain import FEWEST_MEMBERS
from xguard.assimilation.method import Method
from xguard.assimilation.reduced_rank import blend_weights
from xguard.assimilation.tuning import SELF_TUNING, EnsembleFilter
from xguard.guard.window_method import WINDOW_METHODS, WindowMethod
from xguard.model import Model
from xguard.observations.preprocessing import AnalysisInputs
from xguard.priors.base import Prior
from xguard.priors.follmer import SDE
from xguard.priors.gaussian import GaussianPrior, require_small_window

type MethodLike = str | EnsembleFilter | WindowMethod | SDE | None


@dataclass(frozen=True)
class MethodChoice:
    """One of the paper's `window` methods, or else a filter with this `update` and any `sde`."""

    update: type[Filter] = Coupled
    window: WindowMethod | None = None
    sde: SDE | None = None
    fixed: EnsembleFilter = SELF_TUNING

    @classmethod
    def of(
        cls, method: MethodLike, model: Model | None, state_size: int, *, assimilating: bool
    ) -> MethodChoice:
        """Read `method=`. Without a `model`, the prior is going to be a Gaussian one."""
        if isinstance(method, SDE):
            if (kind := model.kind if model else "gaussian") != "interpolant":
                raise ValueError(
                    f"{method} is for an interpolant prior, and this is a {kind} one. Leave "
                    "method= out, or pass a model from fit(kind='interpolant')."
                )
            return cls(sde=method)
        if isinstance(method, EnsembleFilter):
            return cls(fixed=method)
        if method is None or (isinstance(method, str) and method in UPDATES):
            return cls(UPDATES[method] if method else Coupled)
        if isinstance(method, str) and method in WINDOW_METHODS:
            method = WINDOW_METHODS[method]()
        if not isinstance(method, WindowMethod):
            raise ValueError(
                f"method={method!r} is unknown. Give one of {listed([*UPDATES, *WINDOW_METHODS])}, "
                "or an xguard.EnsembleFilter, Guard, AllAtOnce, Amortised or SDE."
            )
        if model:
            model.prior.require_window_denoiser()
        else:
            require_small_window(state_size)
        window = model.prior.window if model else GaussianPrior.window
        return cls(window=method.settled(window, assimilating=assimilating))

    def require_supported(self, *, lag: int | None, **others: object) -> None:
        """Refuse the arguments of `assimilate` that the paper's methods cannot take."""
        if self.window and lag is not None:
            raise ValueError(
                f"{self.window} has no lag=: observations reach the frames that are sampled with "
                "them. Leave it out, or give Guard(horizon=1, resample=False) for a filter."
            )
        for name in (name for name, value in others.items() if value and self.window):
            raise ValueError(f"{self.window} takes no {name}=. Use the default method, or 'enkf'.")

    def require_members(self, members: int) -> None:
        if members < self.update.fewest_members:
            raise ValueError(
                f"method='{self.update()}' needs {self.update.fewest_members} members for its "
                f"covariance, and there are {members}. Give more, or use the default method."
            )

    def for_forecast(self) -> Method:
        """Without observations, every filter just draws from the prior."""
        return self.window or Coupled()

    def for_analysis(self, model: Model, lag: int | None, inputs: AnalysisInputs) -> Method:
        if self.window is None:
            length = self.fixed.localisation
            fixed = replace(
                self.fixed, localisation=length and length / model.signature.grid.unit_length
            )
            method = self.update.for_analysis(model.prior, lag, inputs.reach)
            return replace(method, fixed=fixed, errors_given=not inputs.table["estimated"].any())
        if np.isnan(inputs.table["variance"]).any():
            raise ValueError(f"{self.window} cannot estimate the observations' error. Give error=.")
        if inputs.reach:
            raise ValueError(
                f"{self.window} takes no means over time. Use the default method, or 'enkf'."
            )
        return self.window

    def warnings(self, prior: Prior, members: int) -> dict[str, str]:
        """Return any lines for the summary of an analysis."""
        if self.window or members >= FEWEST_MEMBERS or blend_weights(prior)[0] < 1:
            return {}
        return {"members": f"too few to share what is observed; give at least {FEWEST_MEMBERS}"}

"""The user's forecast model, plus a linear correction that is learned from a record."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from xguard.priors.autoregression import Autoregression, fit_stencil
from xguard.priors.base import PRIORS, NoiseBelief
from xguard.priors.climatology import Climatology, fit_climatology
from xguard.priors.covariance import Covariance, Normal
from xguard.priors.external import NEVER_FORGETS, Stepping, UserCode
from xguard.priors.frames import Frames
from xguard.priors.gaussian import GaussianPrior, Layout
from xguard.priors.storage import Header, section
from xguard.priors.tapering import fit_covariance


@PRIORS.register("hybrid")
class HybridPrior(Stepping):
    """z_t = s + b(t) + Φ (z_{t-1}, s) + q, where s is the user's step from z_{t-1}.

    The `bias` b follows the cycles, and the `correction` Φ is a stencil. The Gaussian `base` of the
    record gives the climate, and a start where there is none.
    """

    kind = "hybrid"
    noise_belief = NoiseBelief(1.0, 0.2)
    memory = NEVER_FORGETS

    def __init__(
        self,
        base: GaussianPrior,
        dynamics: UserCode,
        bias: Climatology,
        correction: Autoregression,
        covariance: Covariance,
    ) -> None:
        super().__init__()
        self.base, self.dynamics, self.bias = base, dynamics, bias
        self.correction, self.covariance = correction, covariance

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        # The base owns these; registering them here too would save them twice.
        if name in ("geometry", "climatology"):
            return getattr(self.base, name)
        return super().__getattr__(name)

    def header(self) -> Header:
        return self.base.header() | {"kind": self.kind}

    @classmethod
    def restore(cls, header: Header, tensors: Mapping[str, Tensor], code: Any = None) -> Self:
        if not hasattr(code, "step"):
            raise ValueError(
                "This model corrects a forecast model of your own, and its file holds no code. "
                "Open it with xguard.load(path, dynamics=model), as given to fit()."
            )
        base = GaussianPrior.restore(header, section(tensors, "base"))
        return cls(
            base,
            code,
            Climatology(tensors["bias.cycle"], tensors["bias.deviation"]),
            Autoregression.restore(base.geometry, section(tensors, "correction")),
            Covariance.restore(section(tensors, "covariance")),
        )

    def facts(self) -> dict[str, str]:
        left = self.covariance.variance().sum() / self.base.covariance.variance().sum()
        return {
            "dynamics": f"corrected; held-out RMSE {left.sqrt():.3g} of the Gaussian estimate's"
        }

    def mean(self, history: Tensor, phase: Tensor) -> Tensor:
        stepped = self.stepped(history, phase)
        both = torch.stack([history[:, -1], stepped], 1)
        return stepped + self.bias.mean(phase).float() + self.correction(both)

    def start(self, phase: Tensor, normal: Normal, last: Tensor | None = None) -> Tensor:
        return self.base.start(phase, normal, last)


def fit_hybrid(
    base: GaussianPrior, dynamics: UserCode, frames: Frames, stepped: Tensor, layout: Layout
) -> HybridPrior:
    """Regress the errors of `stepped`, which holds a forecast for each of `frames.ends(2)`.

    All are complete anomalies.
    """
    ends, geometry = frames.ends(2), base.geometry
    errors = frames.where(torch.isin(torch.arange(len(frames)), ends))
    errors = errors.replacing(values=errors.values - stepped, seen=None)
    cycles: dict[str, Any] = {"annual": layout.annual, "daily": layout.daily}
    climate = fit_climatology(errors, geometry.variables, homogeneous=base.homogeneous, **cycles)
    left = errors.values - climate.climatology.mean(errors.phase).float()

    # Each case is a run of three frames, so that its last is regressed on the other two.
    values = torch.stack([frames.values[ends - 1], stepped, left], 1).flatten(0, 1)
    position = (4 * torch.arange(len(ends))[:, None] + torch.arange(3)).flatten()
    cases = Frames(
        values, errors.phase.repeat_interleave(3, 0), position, errors.block.repeat_interleave(3)
    )
    correction, ratio = fit_stencil(cases, geometry, 2, base.homogeneous, stable=False)
    ratio = (ratio.clamp_min(1).sqrt() * climate.held_out_ratio).float()
    residuals = correction.residuals(cases) * ratio.repeat_interleave(geometry.cells)
    covariance = fit_covariance(residuals, errors.fold, geometry, stationary=base.homogeneous)
    return HybridPrior(base, dynamics, climate.climatology, correction, covariance)

"""The user's forecast model, plus a correction that is learned from a record."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from xguard.nn.denoisers import StateNetwork
from xguard.nn.network import Architecture
from xguard.nn.spectral import SpectralTruncation
from xguard.priors.autoregression import Autoregression, fit_stencil
from xguard.priors.base import PRIORS, NoiseBelief
from xguard.priors.climatology import Climatology, fit_climatology
from xguard.priors.covariance import Covariance, Normal
from xguard.priors.external import NEVER_FORGETS, Stepping, UserCode
from xguard.priors.frames import Frames
from xguard.priors.gaussian import GaussianPrior, Layout
from xguard.priors.learned import position_maps
from xguard.priors.storage import Header, section
from xguard.priors.tapering import fit_covariance


class ErrorNetwork(nn.Module):
    """Predicts a step's error from `both` (batch, 2, state): the state, and the step from it.

    `change` and `error` (state,) are the typical sizes of that step and of its error.
    """

    def __init__(self, base: GaussianPrior, architecture: Architecture) -> None:
        super().__init__()
        shape, self.architecture = base.geometry.shape, architecture
        sizes: dict[str, Any] = {"inputs": 2, "outputs": 1, "conditions": 0}
        surroundings = position_maps(base), base.climatology.season
        self.layers = StateNetwork(
            base.geometry, SpectralTruncation(shape, shape), *surroundings, architecture, **sizes
        )
        self.change: Tensor = nn.Buffer(torch.ones(base.geometry.size))
        self.error: Tensor = nn.Buffer(torch.ones(base.geometry.size))

    def forward(self, both: Tensor, phase: Tensor) -> Tensor:
        inputs = torch.cat([both[:, :1], both.diff(dim=1) / self.change], 1)
        return self.error * self.layers(inputs, phase)[:, 0]


@PRIORS.register("hybrid")
class HybridPrior(Stepping):
    """z_t = s + b(t) + Φ (z_{t-1}, s) + N(z_{t-1}, s) + q, where s is the user's step from z_{t-1}.

    The `bias` b follows the cycles, and the `correction` Φ is a stencil. Any `network` N learns
    what those leave. The Gaussian `base` gives the climate, and a start where there is none.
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
        self.network: ErrorNetwork | None = None

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        # The base owns these; registering them here too would save them twice.
        if name in ("geometry", "climatology"):
            return getattr(self.base, name)
        return super().__getattr__(name)

    def header(self) -> Header:
        design = {"architecture": self.network.architecture.header()} if self.network else {}
        return self.base.header() | {"kind": self.kind} | design

    @classmethod
    def restore(cls, header: Header, tensors: Mapping[str, Tensor], code: Any = None) -> Self:
        if not hasattr(code, "step"):
            raise ValueError(
                "This model corrects a forecast model of your own, and its file holds no code. "
                "Open it with xguard.load(path, dynamics=model), as given to fit()."
            )
        base = GaussianPrior.restore(header, section(tensors, "base"))
        prior = cls(
            base,
            code,
            Climatology(tensors["bias.cycle"], tensors["bias.deviation"]),
            Autoregression.restore(base.geometry, section(tensors, "correction")),
            Covariance.restore(section(tensors, "covariance")),
        )
        if "architecture" in header:
            prior.network = ErrorNetwork(base, Architecture(**header["architecture"]))
            prior.network.load_state_dict(section(tensors, "network"))
        return prior

    def facts(self) -> dict[str, str]:
        left = self.covariance.variance().sum() / self.base.covariance.variance().sum()
        return {
            "dynamics": f"corrected; held-out RMSE {left.sqrt():.3g} of the Gaussian estimate's"
        }

    def mean(self, history: Tensor, phase: Tensor) -> Tensor:
        stepped = self.stepped(history, phase)
        both = torch.stack([history[:, -1], stepped], 1)
        linear = stepped + self.bias.mean(phase).float() + self.correction(both)
        return linear + self.network(both, phase) if self.network else linear

    def start(self, phase: Tensor, normal: Normal, last: Tensor | None = None) -> Tensor:
        return self.base.start(phase, normal, last)


def fit_hybrid(
    base: GaussianPrior, dynamics: UserCode, frames: Frames, stepped: Tensor, layout: Layout
) -> tuple[HybridPrior, Frames]:
    """Regress the errors of `stepped`, which holds a forecast for each of `frames.ends(2)`.

    All are complete anomalies. Beside the prior come its cases, each a run of three frames: the
    state, the user's step from it, and the error that is left.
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
    cases.values[2::3] = correction.residuals(cases)
    residuals = cases.values[2::3] * ratio.repeat_interleave(geometry.cells)
    covariance = fit_covariance(residuals, errors.fold, geometry, stationary=base.homogeneous)
    return HybridPrior(base, dynamics, climate.climatology, correction, covariance), cases

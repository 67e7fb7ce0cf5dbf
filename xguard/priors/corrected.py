"""What the learned priors share: the Gaussian prior, with a learned correction of its mean."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from xguard.arguments import whole_number
from xguard.priors.autoregression import shifted
from xguard.priors.band import Band
from xguard.priors.covariance import Covariance, Normal
from xguard.priors.descent import Descent, descend, forgetting
from xguard.priors.gaussian import GaussianPrior
from xguard.priors.learned import MeanCorrection, ResidualDenoiser, StateNetwork
from xguard.priors.prior import Guide, Prior

NEARLY_LINEAR = 0.5  # of the base's one-step RMSE that remains
FADING, REACH = 0.2, 2  # of an extreme, and cells round it
SPIN_UP = 200  # most steps that the networks get to turn a Gaussian start into their own


@dataclass(frozen=True)
class Architecture:
    """The size of a prior's networks.

    `width` is channels and `depth` residual blocks. `window` is the number of frames that a
    diffusion prior's joint model, for the paper's methods, denoises together.
    """

    width: int = 32
    depth: int = 3
    window: int = 5

    def __post_init__(self) -> None:
        for name, least in (("width", 2), ("depth", 1), ("window", 2)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))


class BuiltOnGaussian(Prior):
    """It has the grid, climate and linear dynamics of its `base`, and a `covariance` of its own."""

    def __init__(self, base: GaussianPrior) -> None:
        super().__init__()
        self.base, self.order = base, base.order
        # Chaos keeps its start for longer than the best linear forecast can tell.
        self.memory = 2 * base.memory
        self.covariance: Covariance = base.covariance
        self.deviation: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        self.set_covariance(base.covariance)

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        # The base owns these; registering them here too would save them twice.
        if name in ("geometry", "climatology"):
            return getattr(self.base, name)
        return super().__getattr__(name)

    def set_covariance(self, covariance: Covariance) -> None:
        self.covariance = covariance
        self.deviation = covariance.variance().sqrt().clamp_min(1e-12)

    def linear(self, history: Tensor) -> Tensor:
        return self.base.dynamics(history[:, -self.base.order :])

    @property
    def nearly_linear(self) -> bool:
        return bool(
            self.deviation.norm() >= NEARLY_LINEAR * self.base.covariance.variance().sum().sqrt()
        )


class CorrectedPrior(BuiltOnGaussian):
    """The next frame is a learned mean, plus a residual that a denoiser draws along a `descent`."""

    residual: ResidualDenoiser
    # What gives its draws the size of Q, at some rising rates of `forgetting`.
    stretches: Sequence[Sequence[float]] = ()

    def __init__(
        self, base: GaussianPrior, architecture: Architecture, coarse_shape: Sequence[int]
    ) -> None:
        super().__init__(base)
        self.architecture, self.band = architecture, Band(base.geometry.shape, coarse_shape)
        self.extremes: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        self.surroundings: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        self.correction = MeanCorrection(self._network(self.order, 1, 0, architecture.width))

    def _network(self, inputs: int, outputs: int, conditions: int, width: int) -> StateNetwork:
        return StateNetwork(
            self.base,
            self.band,
            inputs=inputs,
            outputs=outputs,
            conditions=conditions,
            width=width,
            depth=self.architecture.depth,
        )

    def _denoiser(self, context: int, width: int) -> ResidualDenoiser:
        denoiser = ResidualDenoiser(self._network(1 + context, 1, 3, width))
        denoiser.network.layers.bend(self.geometry.variables)
        return denoiser

    @property
    @abstractmethod
    def descent(self) -> Descent:
        """Empty where the residual is as good as Gaussian."""

    @property
    def stretch(self) -> float:
        if not (self.stretches and self.descent):
            return 1.0
        return float(np.interp(forgetting(self.descent), *np.transpose(self.stretches)))

    @abstractmethod
    def context(self, history: Tensor, mean: Tensor) -> Tensor:
        """The frames that the residual's denoiser is given."""

    def mean(self, history: Tensor, phase: Tensor) -> Tensor:
        linear = self.base.dynamics(history)
        mean = self.correction(history, linear, phase)
        if not len(self.extremes):
            return mean
        # Among extremes that it has hardly seen, a network can feed on itself until it blows up.
        sizes = torch.maximum(history[:, -1].abs(), mean.abs())
        sizes = sizes.unflatten(1, (len(self.extremes), -1)) / self.extremes[:, None]
        near = sizes.amax(1)[:, self.surroundings].amax(2)
        return torch.lerp(
            mean, linear, ((near - 1) / FADING).clamp(0, 1).repeat(1, len(self.extremes))
        )

    def distrust_beyond(self, extremes: Tensor) -> None:
        """Fade to the linear mean near any value larger than these (variables,)."""
        self.extremes = extremes
        spans = (
            torch.arange(-REACH, REACH + 1) if size > 1 else torch.zeros(1).long()
            for size in self.geometry.shape
        )
        self.surroundings = self.geometry.neighbours(torch.cartesian_prod(*spans)).to(
            extremes.device
        )

    def draw(
        self, history: Tensor, phase: Tensor, normal: Normal, guide: Guide | None = None
    ) -> Tensor:
        mean = self.mean(history, phase)
        context = self.context(history, mean)

        def denoise(noisy: Tensor, level: float) -> Tensor:
            angle = mean.new_full((1, 1), math.atan(level))
            return self.residual(noisy * angle.cos(), angle, context, self.deviation, phase)

        return descend(self.descent, mean, self.covariance, denoise, normal, guide, self.stretch)

    def start(self, phase: Tensor, normal: Normal, last: Tensor | None = None) -> Tensor:
        history = self.base.start(phase, normal)
        for _ in range(min(self.base.memory, SPIN_UP)):
            history = shifted(history, self.mean(history, phase) + self.covariance.sample(normal))
        return self.base.ending_in(history, last)

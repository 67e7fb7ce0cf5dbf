"""The diffusion prior: the Gaussian prior, with learned corrections."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from xguard.priors.autoregression import shifted
from xguard.priors.band import Band
from xguard.priors.covariance import Covariance, Normal
from xguard.priors.gaussian import GaussianPrior
from xguard.priors.learned import MeanCorrection, ResidualDenoiser, StateNetwork, WindowDenoiser
from xguard.priors.prior import Guide, Prior

NOISE_LEVELS = (4.0, 2.3, 1.4, 0.9, 0.55, 0.33, 0.19, 0.1, 0.05, 0.025)
NEARLY_LINEAR = 0.5  # of the base's one-step RMSE that remains
SPIN_UP = 200  # most steps that the networks get to turn a Gaussian start into their own
# Of a training budget. What a network leaves, having stalled, goes to the later ones.
SHARES = {"mean": 0.7, "residual": 0.15, "joint": 0.15}


@dataclass(frozen=True)
class Architecture:
    """The size of a diffusion prior's networks.

    `width` is channels and `depth` residual blocks. `window` is the number of frames that the
    joint model of the paper's methods denoises together.
    """

    width: int = 32
    depth: int = 3
    window: int = 5

    def __post_init__(self) -> None:
        for name, least in (("width", 2), ("depth", 1), ("window", 2)):
            value = getattr(self, name)
            if not isinstance(value, int) or value < least:
                raise ValueError(f"{name}={value!r}: give a whole number of at least {least}.")


class DiffusionPrior(Prior):
    """The next frame is a learned mean plus a residual drawn by diffusion.

    `covariance` is the residual's. `levels` are the noise levels at which the residual's denoiser
    is used: those where it beat the Gaussian on held-out data.
    """

    kind = "diffusion"

    def __init__(
        self, base: GaussianPrior, architecture: Architecture, coarse_shape: Sequence[int]
    ) -> None:
        super().__init__()
        self.base, self.architecture = base, architecture
        self.band = Band(base.geometry.shape, coarse_shape)
        self.order, self.window = base.order, architecture.window
        # Chaos keeps its start for longer than the best linear forecast can tell.
        self.memory = 2 * base.memory
        self.covariance: Covariance = base.covariance
        self.deviation: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        self.set_covariance(base.covariance)
        self.levels: tuple[float, ...] = ()

        def network(inputs: int, outputs: int, conditions: int, width: int) -> StateNetwork:
            return StateNetwork(
                base,
                self.band,
                inputs=inputs,
                outputs=outputs,
                conditions=conditions,
                width=width,
                depth=architecture.depth,
            )

        width, window = architecture.width, self.window
        self.correction = MeanCorrection(network(self.order, 1, 0, width))
        # It runs once for each noise level, so it is the one that must be small.
        self.residual = ResidualDenoiser(network(3, 1, 3, min(width, 16)))
        self.residual.network.layers.bend(base.geometry.variables)
        self.joint = WindowDenoiser(
            network(2 * window, window, 2 * window, width), base.geometry.variables, window
        )

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        # The base owns these; registering them here too would save them twice.
        if name in ("geometry", "climatology"):
            return getattr(self.base, name)
        return super().__getattr__(name)

    def set_covariance(self, covariance: Covariance) -> None:
        self.covariance = covariance
        self.deviation = covariance.variance().sqrt().clamp_min(1e-12)

    def mean(self, history: Tensor, phase: Tensor) -> Tensor:
        return self.correction(history, self.base.dynamics(history), phase)

    def linear(self, history: Tensor) -> Tensor:
        return self.base.dynamics(history)

    @property
    def nearly_linear(self) -> bool:
        return bool(
            self.deviation.norm() >= NEARLY_LINEAR * self.base.covariance.variance().sum().sqrt()
        )

    def draw(
        self, history: Tensor, phase: Tensor, normal: Normal, guide: Guide | None = None
    ) -> Tensor:
        """Ancestral sampling that is exact, in any number of steps, for a Gaussian residual.

        At noise level σ = tan θ, the residual is drawn from N(D, Q sin²θ) about the denoiser's
        estimate D, conditioned on the observations, and noised back to the next level.
        """
        mean = self.mean(history, phase)
        context = torch.stack([history[:, -1], mean], 1)

        def about(estimate: Tensor | float, sine: float) -> Tensor:
            residual = estimate + sine * self.covariance.sample(normal)
            return guide(mean + residual, sine**2) - mean if guide else residual

        residual = about(0.0, 1.0)
        noisy, previous = torch.zeros_like(mean), math.inf
        for sigma in self.levels:
            kept = (sigma / previous) ** 2
            fresh = sigma * math.sqrt(1 - kept) * self.covariance.sample(normal)
            noisy, previous = residual + kept * (noisy - residual) + fresh, sigma
            angle = math.atan(sigma)
            estimate = self.residual(
                noisy * math.cos(angle),
                mean.new_full((1, 1), angle),
                context,
                self.deviation,
                phase,
            )
            residual = about(estimate, math.sin(angle))
        return mean + residual

    def start(self, phase: Tensor, normal: Normal, last: Tensor | None = None) -> Tensor:
        history = self.base.start(phase, normal)
        for _ in range(min(self.base.memory, SPIN_UP)):
            history = shifted(history, self.mean(history, phase) + self.covariance.sample(normal))
        return self.base.ending_in(history, last)

    def denoise(self, noisy: Tensor, sigma: Tensor, phase: Tensor) -> Tensor:
        return self.joint(noisy, sigma, phase)[0]

    def require_window_denoiser(self) -> None:
        # Untrained, it knows nothing of space, and would fill the grid with white noise.
        if not bool(self.joint.network.layers.last.weight.any()):
            raise ValueError(
                "This method needs the model's joint network, which was not trained or gained "
                "nothing on held-out data. Use the default method, or fit with more steps for it, "
                "as in steps={'mean': 5000, 'joint': 20000}."
            )

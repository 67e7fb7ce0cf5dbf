"""The diffusion prior: a learned mean, and a residual drawn by diffusion."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from xguard.nn.denoisers import JOINT_NOISE, WindowDenoiser
from xguard.nn.network import USUAL_WINDOW, Architecture
from xguard.priors.base import ABSENT, PRIORS
from xguard.priors.gaussian import GaussianPrior
from xguard.priors.learned import LearnedPrior, Objective, normal_like
from xguard.priors.sampler import NoiseSchedule
from xguard.priors.storage import Header
from xguard.priors.transport_step import Regime

NOISE_LEVELS = (4.0, 2.3, 1.4, 0.9, 0.55, 0.33, 0.19, 0.1, 0.05, 0.025)
DECISIVE_NOISE = (0.01, 0.15)  # A guided window settles on its history between these noise levels.


@PRIORS.register("diffusion")
class DiffusionPrior(LearnedPrior):
    """Draws the residual by ancestral sampling, and holds GUARD's joint model of a window.

    `levels` are the noise levels at which the residual's denoiser beat the Gaussian one.
    """

    kind = "diffusion"
    networks = MappingProxyType({"mean": 0.7, "residual": 0.15, "joint": 0.15})
    optional_levels = NOISE_LEVELS
    joint: WindowDenoiser | None

    def __init__(
        self,
        base: GaussianPrior,
        architecture: Architecture,
        coarse_shape: Sequence[int],
        regime: Regime | None = None,
        drivers: Sequence[int] = (),
    ) -> None:
        super().__init__(base, architecture, coarse_shape, regime, drivers)
        self.levels: tuple[float, ...] = ()
        self.window = window = architecture.window or USUAL_WINDOW
        self.residual, self.joint = self._denoiser(2), None
        if architecture.window:
            joint = self._network(2 * window, window, 2 * window)
            self.joint = WindowDenoiser(joint, base.geometry.variables, window)

    @classmethod
    def on_base(cls, base: GaussianPrior, **design: Any) -> Self:
        return cls(base, **{key: value for key, value in design.items() if key != "interpolant"})

    def header(self) -> Header:
        return super().header() | {"levels": self.levels}

    @classmethod
    def restore(
        cls, header: Header, tensors: Mapping[str, Tensor], code: Any = None, **design: Any
    ) -> Self:
        prior = super().restore(header, tensors)
        prior.levels = tuple(header["levels"])
        return prior

    def use_denoiser(self, useful: bool, levels: tuple[float, ...]) -> None:
        self.levels = levels if useful else ()

    @property
    def schedule(self) -> NoiseSchedule:
        """Ancestral sampling keeps the share level / before of the last level's noise."""
        return [(level, level / before) for before, level in pairwise([math.inf, *self.levels])]

    def context(self, history: Tensor, mean: Tensor) -> Tensor:
        return torch.stack([history[:, -1], mean], 1)

    def denoise(self, noisy: Tensor, sigma: Tensor, phase: Tensor) -> Tensor:
        assert self.joint is not None
        return self.joint(noisy, sigma, phase)[0]

    def require_window_denoiser(self) -> None:
        # Untrained, it knows nothing of space, and would fill the grid with white noise.
        if not (self.joint and self.joint.network.layers.trained):
            raise ValueError(
                "This method needs the model's joint network, which was not trained or gained "
                "nothing on held-out data. Use the default method, or fit with "
                "architecture=xguard.Architecture(window=5), or with steps for it, as in "
                "steps={'mean': 5000, 'joint': 20000}."
            )

    def objectives(self) -> dict[str, Objective]:
        objectives = {"residual": Objective(self.residual, self._residual_errors, self.order + 1)}
        if self.joint:
            measure = partial(self.joint.measure, active=self.geometry.active)
            objectives["joint"] = Objective(self.joint, self._joint_errors, self.window, 2, measure)
        return objectives

    def _residual_errors(self, windows: Tensor, phase: Tensor, rng: np.random.Generator) -> Tensor:
        sigma = _log_uniform(rng, 0.7 * NOISE_LEVELS[-1], 1.5 * NOISE_LEVELS[0], (len(windows), 1))
        return self.denoising_errors(windows, phase, rng, sigma)

    def _joint_errors(self, windows: Tensor, phase: Tensor, rng: np.random.Generator) -> Tensor:
        """Return the joint model's errors over the patterns of noise that the samplers use.

        Each window meets its noise with both signs. What no denoiser can remove then mostly cancels
        from the gradient, where it would drown the small errors that add up in a forecast.
        """
        assert self.joint is not None
        levels = torch.from_numpy(window_levels(rng, *windows.shape[:2])).to(windows)
        present = (levels < ABSENT)[..., None]
        noise = levels[..., None] * normal_like(windows, rng, windows.shape)
        noisy = torch.cat([present * (windows + noise), present * (windows - noise)])
        estimate, scale = self.joint(noisy, levels.repeat(2, 1), phase.repeat(2, 1))
        errors = (estimate.unflatten(0, (2, -1)) - windows) / scale[: len(windows)].clamp_min(1e-6)
        return (present * errors).transpose(0, 1).flatten(1, 2)


def window_levels(rng: np.random.Generator, batch: int, length: int) -> np.ndarray:
    """Draw each frame's noise level σ (batch, length) for training the joint model.

    Mostly all frames are equally noisy. Some windows lack their last frames, and some have a
    cleaner history.
    """

    def chance(probability: float) -> np.ndarray:
        return rng.random((batch, 1)) < probability

    def level(bounds: tuple[float, float], frames: int = 1) -> np.ndarray:
        return _log_uniform(rng, *bounds, (batch, frames))

    frame = np.arange(length)
    sigma = np.where(chance(0.5), level(DECISIVE_NOISE), level(JOINT_NOISE))
    sigma = np.where(chance(0.05), level(JOINT_NOISE, length), sigma)
    used = np.where(chance(0.2), rng.integers(1, length, (batch, 1)), length)
    history = np.where(chance(0.2), rng.integers(0, used), 0)
    given = np.where(chance(0.5), 0, level((JOINT_NOISE[0], DECISIVE_NOISE[1])))
    return np.where(frame < history, given, np.where(frame < used, sigma, ABSENT))


def _log_uniform(
    rng: np.random.Generator, low: float, high: float, shape: tuple[int, ...]
) -> np.ndarray:
    return np.exp(rng.uniform(math.log(low), math.log(high), shape))

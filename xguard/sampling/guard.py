"""GUARD (Bergamin et al., 2024): a joint model of short windows, guided by its own past."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from xguard.priors.prior import Prior
from xguard.sampling.method import State, Step
from xguard.sampling.noise import Noise, Purpose

Denoiser = Callable[[Tensor, float], Tensor]
"""E[x | x + σ ε], given the noisy value and σ."""


@dataclass(frozen=True)
class Guard:
    """The paper's sampler. Members are independent, and their spread is not calibrated.

    Args:
        horizon: H, the frames made at a time; the rest of the model's window is history. By
            default 1 to forecast, and a third of the window to assimilate.
        gamma: γ in the guidance variance σ_y² + γσ². It needs tuning to the observations.
        sigma_y: The error given to the history, in standard deviations of the climate.
        steps: Steps of the solver.
    """

    horizon: int | None = None
    gamma: float = 0.1
    sigma_y: float = 0.01
    steps: int = 128
    lag = 0
    couples = False

    def __post_init__(self) -> None:
        if not (self.gamma > 0 and self.sigma_y > 0 and self.steps >= 1 and self.stride >= 1):
            raise ValueError(f"{self!r}: every setting must be positive.")

    @property
    def stride(self) -> int:
        return 1 if self.horizon is None else self.horizon

    def context(self, prior: Prior) -> int:
        return prior.window - self.stride

    def advance(self, prior: Prior, state: State, steps: Sequence[Step], noise: Noise) -> State:
        members, context, size = state.history.shape
        active = prior.geometry.active.flatten()

        def denoiser(noisy: Tensor, sigma: float) -> Tensor:
            levels = noisy.new_full((members, prior.window), sigma)
            return prior.denoise(noisy * active, levels, steps[-1].phase)

        def log_likelihood(window: Tensor, sigma: float) -> Tensor:
            blur = self.gamma * sigma**2
            misfit = (window[:, :context] - state.history).square().sum() / (self.sigma_y**2 + blur)
            for frame, step in zip(window.unbind(1)[context:], steps, strict=False):
                if seen := step.observed:
                    misfit = (
                        misfit
                        + (
                            (seen(frame) - seen.values) ** 2
                            / (seen.variance + seen.shared.square().sum(1) + blur)
                        ).sum()
                    )
            return -misfit / 2

        levels = cosine_levels(self.steps)
        start = noise.at(steps[0].time, Purpose.TRANSITION)(prior.window * size)
        start = math.hypot(1, levels[0]) * start.view(members, prior.window, size)
        window = solve_flow(guided(denoiser, log_likelihood), start, levels) * active
        new = window[:, context : context + len(steps)]
        history = torch.cat([state.history, new], 1)[:, -context:]
        return replace(state, history=history, frames=(*state.frames, *new.unbind(1)))


def cosine_levels(steps: int) -> list[float]:
    """σ/α of the cosine variance-preserving schedule, at even times from 1 to 1e-3."""
    times = torch.linspace(1, 1e-3, steps + 1, dtype=torch.float64)
    alpha = torch.cos(times * math.acos(math.sqrt(1e-3))) ** 2
    return ((1 - alpha**2).sqrt() / alpha).tolist()


def guided(denoiser: Denoiser, log_likelihood: Callable[[Tensor, float], Tensor]) -> Denoiser:
    """Reconstruction guidance: D + σ² ∇ log p(y | D)."""

    def conditional(noisy: Tensor, sigma: float) -> Tensor:
        with torch.enable_grad():
            noisy = noisy.detach().requires_grad_()
            estimate = denoiser(noisy, sigma)
            (gradient,) = torch.autograd.grad(log_likelihood(estimate, sigma), noisy)
        return estimate.detach() + sigma**2 * gradient

    return conditional


def solve_flow(denoiser: Denoiser, noisy: Tensor, levels: Sequence[float]) -> Tensor:
    """First-order DPM-Solver++ down through `levels`, then a last denoising step."""
    for sigma, following in pairwise(levels):
        noisy = torch.lerp(denoiser(noisy, sigma), noisy, following / sigma)
    return denoiser(noisy, levels[-1])

"""Solvers of the probability flow dx/dσ = (x - D(x, σ)) / σ, for x = x₀ + σ ε.

This is the paper's variance-preserving process divided by its α, so σ here is its σ/α.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from xguard.arguments import Settings, one_of, positive_number, refuse, whole_number
from xguard.priors.covariance import Normal

Denoiser = Callable[[Tensor, float], Tensor]
"""E[x₀ | x₀ + σ ε], given the noisy value (members, frames, state) and σ."""

LAST_TIME = 1e-3
FIRST_ALPHA = 1e-3


@dataclass(frozen=True, kw_only=True, repr=False)
class Solver(Settings):
    """How noise is turned into a sample. The defaults are the paper's.

    Args:
        kind: "dpm++" extrapolates the denoised estimate (DPM-Solver++), and "exponential" the
            noise (the exponential integrator). At first order they take the same step.
        order: 1, or 2 for the multistep form, which costs no more.
        steps: From time 1 to 1e-3 of the cosine schedule.
        spacing: "linear" in time, or "quadratic", which is finer at low noise.
        correctors: Langevin steps after each of `steps`; each costs as much as one of those.
            They need `order=1`.
        tau: The size of a Langevin step, over the mean square of the estimated noise.
        tweedie: Whether to end on the denoised estimate, and not the last noisy value.
    """

    kind: Literal["dpm++", "exponential"] = "dpm++"
    order: int = 1
    steps: int = 128
    spacing: Literal["linear", "quadratic"] = "linear"
    correctors: int = 0
    tau: float = 0.25
    tweedie: bool = True

    def __post_init__(self) -> None:
        self.check("kind", one_of, ("dpm++", "exponential"))
        self.check("order", one_of, (1, 2))
        self.check("spacing", one_of, ("linear", "quadratic"))
        self.check("tweedie", one_of, (True, False))
        self.check("steps", whole_number, 1)
        self.check("correctors", whole_number, 0)
        self.check("tau", positive_number)
        if self.order == 2 and self.correctors:  # It would extrapolate their noise.
            self.check("correctors", refuse, "order=1 with correctors, or none with order=2")

    def levels(self) -> list[float]:
        """Return σ at the start and after each step."""
        power = 1 if self.spacing == "linear" else 2
        roots = torch.linspace(1, LAST_TIME ** (1 / power), self.steps + 1, dtype=torch.float64)
        alpha = torch.cos(roots**power * math.acos(math.sqrt(FIRST_ALPHA))) ** 2
        return ((1 - alpha**2).sqrt() / alpha).tolist()

    def sample(self, denoiser: Denoiser, frames: int, active: Tensor, normal: Normal) -> Tensor:
        """Draw (members, frames, state), with zero outside `active` (state,)."""

        def white() -> Tensor:
            return normal(frames * len(active)).unflatten(1, (frames, -1)) * active

        levels = self.levels()
        noisy = math.hypot(1, levels[0]) * white()
        earlier: tuple[float, Tensor] | None = None
        for sigma, following in pairwise(levels):
            estimate = denoiser(noisy, sigma)
            term = estimate if self.kind == "dpm++" else (noisy - estimate) / sigma
            average = term
            if self.order == 2 and earlier:
                # Evaluate the line through the last two terms at the middle of this step.
                place = math.log if self.kind == "dpm++" else float
                reach = (place(following) - place(sigma)) / (place(sigma) - place(earlier[0]))
                average = term + reach / 2 * (term - earlier[1])
            earlier = sigma, term
            if self.kind == "dpm++":
                noisy = torch.lerp(average, noisy, following / sigma)
            else:
                noisy = noisy + (following - sigma) * average
            for _ in range(self.correctors):
                noisy = self._langevin(denoiser, noisy, following, white(), active)
        return denoiser(noisy, levels[-1]) if self.tweedie else noisy

    def _langevin(
        self, denoiser: Denoiser, noisy: Tensor, sigma: float, white: Tensor, active: Tensor
    ) -> Tensor:
        """Return x + δ σ² ∇log p + σ √(2δ) z, with the step δ of Rozet and Louppe (2023)."""
        noise = (noisy - denoiser(noisy, sigma)) / sigma
        mean_square = noise.square().mean((1, 2), keepdim=True) / active.float().mean()
        # A smooth target has almost no score at low noise, and the step would have no bound.
        size = self.tau / mean_square.clamp_min(self.tau)
        return noisy - sigma * (size * noise - (2 * size).sqrt() * white)

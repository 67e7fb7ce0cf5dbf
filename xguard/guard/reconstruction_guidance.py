"""Reconstruction guidance: a denoiser given observations, made from one that knows of none."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from xguard.arguments import Settings, one_of, positive_number, refuse
from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.state import Step
from xguard.guard.solver import Denoiser

THRESHOLD_QUANTILE = 0.995


class Targets:
    """What frames (members, frames, state) are guided towards: a history, then observations.

    The first frames are `history`, with the standard deviation `error`. `steps` follow it.
    """

    def __init__(self, history: Tensor, error: float, steps: Sequence[Step]) -> None:
        self.history = history
        self.observed = Likelihood.of_frames([step.likelihood for step in steps])
        self.variance = history.new_full((history[0].numel(),), error**2)
        if self.observed:
            self.variance = torch.cat([self.variance, self.observed.variance])

    def __len__(self) -> int:
        return len(self.variance)

    def misfit(self, frames: Tensor) -> Tensor:
        """Return A x - y, as (members, targets)."""
        known = self.history.shape[1]
        misfit = (frames[:, :known] - self.history).flatten(1)
        if not self.observed:
            return misfit
        departures = self.observed(frames[:, known:].flatten(1)) - self.observed.values
        return torch.cat([misfit, departures], 1)


@dataclass(frozen=True, repr=False)
class Guidance(Settings):
    """Takes p(y | x) to be N(A D(x), σ_y² + γ r²), for the denoiser D. Defaults are the paper's.

    Sizes are in standard deviations of the climate.

    Args:
        schedule: r² at noise σ. "sda": σ². "pigdm": σ² / (1 + σ²). "dps": the norm of the
            member's misfit. "video": √(1 + σ²).
        gamma: γ; 0.1 for "sda". The other schedules have no safe default.
        sigma_y: σ_y of the history: 0.01, or 0 for "dps" and "video". That of an observation is
            its own error.
        threshold: Dynamic thresholding keeps each estimate within this bound, which should be the
            largest anomaly that the system makes.
    """

    schedule: Literal["sda", "pigdm", "dps", "video"] = "sda"
    gamma: float | None = None
    sigma_y: float | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        self.check("schedule", one_of, ("sda", "pigdm", "dps", "video"))
        self.check("gamma", positive_number)
        self.check("threshold", positive_number)
        self.check("sigma_y", positive_number, or_zero=True)
        if self.gamma is None and self.schedule != "sda":
            self.check(
                "gamma", refuse, f"a gamma, since the {self.schedule!r} schedule needs tuning"
            )

    @property
    def history_error(self) -> float:
        usual = 0.0 if self.schedule in ("dps", "video") else 0.01
        return usual if self.sigma_y is None else self.sigma_y

    def apply(self, denoiser: Denoiser, targets: Targets) -> Denoiser:
        """Return the guided denoiser D + σ² ∇ log p(y | x), with any threshold applied."""

        def guided(noisy: Tensor, sigma: float) -> Tensor:
            with torch.enable_grad():
                noisy = noisy.detach().requires_grad_()
                estimate = denoiser(noisy, sigma)
                misfit = targets.misfit(estimate)
            variance = targets.variance + self._added_variance(misfit.detach(), sigma)
            (gradient,) = torch.autograd.grad(misfit, noisy, misfit.detach() / variance)
            return estimate.detach() - sigma**2 * gradient

        inner, bound = guided if targets else denoiser, self.threshold
        return inner if bound is None else lambda x, sigma: thresholded(inner(x, sigma), bound)

    def _added_variance(self, misfit: Tensor, sigma: float) -> Tensor | float:
        """Return γ r², the variance that stands for the denoiser's uncertainty."""
        gamma = self.gamma or 0.1
        match self.schedule:
            case "sda":
                return gamma * sigma**2
            case "pigdm":
                return gamma * sigma**2 / (1 + sigma**2)
            case "dps":
                return gamma * misfit.norm(dim=1, keepdim=True).clamp_min(1e-12)
            case "video":
                return gamma * math.hypot(1, sigma)


def thresholded(estimate: Tensor, bound: float) -> Tensor:
    """Clip each member at a high quantile of its size, and shrink it if that exceeds `bound`."""
    sizes = estimate.flatten(1).abs()
    rank = math.ceil(THRESHOLD_QUANTILE * sizes.shape[1])
    limit = sizes.kthvalue(rank).values.clamp_min(bound)[:, None, None]
    return estimate.clamp(-limit, limit) * (bound / limit)

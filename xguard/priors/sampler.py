"""The reverse-diffusion sampler of one frame, which the diffusion and interpolant priors share."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from xguard.priors.base import Conditioner
from xguard.priors.covariance import Covariance, Modulated, Normal

# A moment-matching correction fades out beyond this many standard deviations of the draw.
LARGEST_CORRECTION = 3.0
# Between levels that differ by more than this ratio, the trapezoid rule overshoots.
LONGEST_RATIO = 2.7

NoiseSchedule = Sequence[tuple[float, float]]
"""Falling noise levels, each with the correlation of its noise with that of the one before."""

Denoise = Callable[[Tensor, float], Tensor]
"""D = E[r | y], given y = r + level q and the level, for q ~ N(0, Q)."""


def stochasticity(schedule: NoiseSchedule) -> float:
    """Return the rate at which noise is renewed: 0 for an ODE, and 1 for ancestral sampling.

    Föllmer's coefficient g also gives 1.
    """
    if len(schedule) < 2:
        return 1.0
    renewed = -sum(math.log(max(kept, 1e-30)) for _, kept in schedule[1:])
    return renewed / math.log(schedule[0][0] / schedule[-1][0])


def reverse_diffusion(
    schedule: NoiseSchedule,
    mean: Tensor,
    covariance: Covariance | Modulated,
    denoise: Denoise,
    normal: Normal,
    conditioner: Conditioner | None = None,
    residual_scale: float = 1.0,
) -> Tensor:
    """Draw `mean` + `residual_scale` r, where r has mean zero and the `covariance` Q.

    At each level, r is drawn from N(D, v Q) with v = level² / (1 + level²), conditioned on the
    observations, and noised to the next level. For a Gaussian r that is exact in any number of
    steps, and so is the first draw, which stands for an infinite level. What D has beyond a
    Gaussian's, over v, is integrated by the trapezoid rule, which makes the whole of second order.
    """

    path = conditioner.as_path() if conditioner and _is_ancestral(schedule) else None
    guide = path or conditioner

    def about(estimate: Tensor | float, share: float) -> Tensor:
        residual = estimate + math.sqrt(share) * covariance.sample(normal)
        if guide is None:
            return residual
        return (
            guide(mean + residual_scale * residual, residual_scale**2 * share) - mean
        ) / residual_scale

    residual, noise = about(0.0, 1.0), torch.zeros_like(mean)
    before = None
    deviation = covariance.variance().sqrt().clamp_min(1e-12) if conditioner and schedule else 1
    for level, kept in schedule:
        noise = kept * noise + math.sqrt(1 - kept**2) * (fresh := covariance.sample(normal))
        noisy, share = residual + level * noise, level**2 / (1 + level**2)
        if path:
            precision = (1 - kept**2) / (residual_scale * level) ** 2
            fed = path.feed(mean + residual_scale * residual, fresh, precision)
            noisy = noisy + (1 - kept**2) * fed / residual_scale
        if conditioner:
            estimate, posterior_covariance = _with_covariance(
                denoise, noisy, level, covariance, residual_scale
            )
        else:
            estimate = denoise(noisy, level)
        excess = (estimate - (1 - share) * noisy) / share
        if before and before[0] < LONGEST_RATIO * level:
            higher, its_share, its_excess = before
            change = (1 - kept * level / higher) * its_share * (excess - its_excess) / 2
            change = path.unfed(change) if path else change
            noisy, estimate = noisy + change, estimate + (1 - share) * change
        before = level, share, excess
        if guide:
            correction = guide.moment_correction(
                mean + residual_scale * estimate, residual_scale**2 * share, posterior_covariance
            )
            # Tweedie's formula multiplies a Jacobian's errors by level², so a large correction is
            # wrong.
            size = (correction.abs() / deviation).amax(1, keepdim=True) / math.sqrt(share)
            estimate = estimate + correction / residual_scale / (
                1 + (size / LARGEST_CORRECTION) ** 4
            )
        residual = about(estimate, share)
        noise = (noisy - residual) / level
    return mean + residual_scale * residual


def _is_ancestral(schedule: NoiseSchedule) -> bool:
    pairs = pairwise(schedule)
    return bool(schedule) and all(
        math.isclose(kept, low / high, rel_tol=1e-3) for (high, _), (low, kept) in pairs
    )


def _with_covariance(
    denoise: Denoise,
    noisy: Tensor,
    level: float,
    covariance: Covariance | Modulated,
    residual_scale: float,
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Return D, and the product with the covariance of the scaled residual given y.

    By Tweedie's formula, Cov[r | y] = level² Q (∂D/∂y)ᵀ.
    """
    with torch.enable_grad():
        noisy = noisy.detach().requires_grad_()
        estimate = denoise(noisy, level)

    def posterior_covariance(values: Tensor) -> Tensor:
        return (residual_scale * level) ** 2 * covariance(
            torch.autograd.grad(estimate, noisy, values)[0]
        )

    return estimate.detach(), posterior_covariance

"""Draw a frame by going down a sequence of noise levels, with a denoiser at each."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from xguard.priors.covariance import Covariance, Normal
from xguard.priors.prior import Guide

LARGEST_TILT = 3.0  # standard deviations of the draw that it moves
LONGEST_RATIO = 2.7  # of two levels; over a longer step the trapezoid overshoots

Descent = Sequence[tuple[float, float]]
"""Falling noise levels, each with the correlation of its noise with that of the one before."""

Denoise = Callable[[Tensor, float], Tensor]
"""D = E[r | y], given y = r + level q and the level, for q ~ N(0, Q)."""


def forgetting(descent: Descent) -> float:
    """How fast its noise is renewed: 0 for an ODE, and 1 for ancestral sampling or Föllmer's g."""
    if len(descent) < 2:
        return 1.0
    renewed = -sum(math.log(max(kept, 1e-30)) for _, kept in descent[1:])
    return renewed / math.log(descent[0][0] / descent[-1][0])


def descend(
    descent: Descent,
    mean: Tensor,
    covariance: Covariance,
    denoise: Denoise,
    normal: Normal,
    guide: Guide | None = None,
    stretch: float = 1.0,
) -> Tensor:
    """Draw `mean` + `stretch` r, where r has mean zero and the `covariance` Q.

    At each level, r is drawn from N(D, v Q) with v = level² / (1 + level²), conditioned on the
    observations, and noised to the next level. For a Gaussian r that is exact in any number of
    steps, and so is the first draw, which stands for an infinite level. What D has beyond a
    Gaussian's, over v, is integrated by the trapezoid rule, which makes the whole of second order.
    """

    def about(estimate: Tensor | float, share: float) -> Tensor:
        residual = estimate + math.sqrt(share) * covariance.sample(normal)
        if guide is None:
            return residual
        return (guide(mean + stretch * residual, stretch**2 * share) - mean) / stretch

    residual, noise = about(0.0, 1.0), torch.zeros_like(mean)
    before = None
    deviation = covariance.variance().sqrt().clamp_min(1e-12) if guide and descent else 1
    for level, kept in descent:
        noise = kept * noise + math.sqrt(1 - kept**2) * covariance.sample(normal)
        noisy, share = residual + level * noise, level**2 / (1 + level**2)
        if guide:
            estimate, spread = _with_covariance(denoise, noisy, level, covariance, stretch)
        else:
            estimate = denoise(noisy, level)
        excess = (estimate - (1 - share) * noisy) / share
        if before and before[0] < LONGEST_RATIO * level:
            higher, its_share, its_excess = before
            change = (1 - kept * level / higher) * its_share * (excess - its_excess) / 2
            noisy, estimate = noisy + change, estimate + (1 - share) * change
        before = level, share, excess
        if guide:
            tilt = guide.tilt(mean + stretch * estimate, stretch**2 * share, spread)
            # Tweedie's formula multiplies a Jacobian's errors by level², so a large tilt is wrong.
            size = (tilt.abs() / deviation).amax(1, keepdim=True) / math.sqrt(share)
            estimate = estimate + tilt / stretch / (1 + (size / LARGEST_TILT) ** 4)
        residual = about(estimate, share)
        noise = (noisy - residual) / level
    return mean + stretch * residual


def _with_covariance(
    denoise: Denoise, noisy: Tensor, level: float, covariance: Covariance, stretch: float
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """D, and the product with Cov[stretch r | y]. By Tweedie, Cov[r | y] = level² Q (∂D/∂y)ᵀ."""
    with torch.enable_grad():
        noisy = noisy.detach().requires_grad_()
        estimate = denoise(noisy, level)

    def spread(values: Tensor) -> Tensor:
        return (stretch * level) ** 2 * covariance(torch.autograd.grad(estimate, noisy, values)[0])

    return estimate.detach(), spread

"""Draw a frame by going down a sequence of noise levels, with a denoiser at each."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from xguard.priors.covariance import Covariance, Normal
from xguard.priors.prior import Guide

Descent = Sequence[tuple[float, float]]
"""Falling noise levels, each with the correlation of its noise with that of the one before."""

Denoise = Callable[[Tensor, float], Tensor]
"""D = E[r | y], given y = r + level q and the level, for q ~ N(0, Q)."""


def descend(
    descent: Descent,
    mean: Tensor,
    covariance: Covariance,
    denoise: Denoise,
    normal: Normal,
    guide: Guide | None = None,
) -> Tensor:
    """Draw `mean` + r, where r has mean zero and the `covariance` Q.

    At each level, r is drawn from N(D, v Q) with v = level² / (1 + level²), conditioned on the
    observations, and noised to the next level. For a Gaussian r that is exact in any number of
    steps, and so is the first draw, which stands for an infinite level.
    """

    def about(estimate: Tensor | float, share: float) -> Tensor:
        residual = estimate + math.sqrt(share) * covariance.sample(normal)
        return guide(mean + residual, share) - mean if guide else residual

    residual, noise = about(0.0, 1.0), torch.zeros_like(mean)
    for level, kept in descent:
        noise = kept * noise + math.sqrt(1 - kept**2) * covariance.sample(normal)
        noisy, share = residual + level * noise, level**2 / (1 + level**2)
        if guide:
            estimate, spread = _with_covariance(denoise, noisy, level, covariance)
            estimate = estimate + guide.tilt(mean + estimate, share, spread)
        else:
            estimate = denoise(noisy, level)
        residual = about(estimate, share)
        noise = (noisy - residual) / level
    return mean + residual


def _with_covariance(
    denoise: Denoise, noisy: Tensor, level: float, covariance: Covariance
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """D, and the product with Cov[r | y] = level² Q (∂D/∂y)ᵀ, by Tweedie's formula."""
    with torch.enable_grad():
        noisy = noisy.detach().requires_grad_()
        estimate = denoise(noisy, level)

    def spread(values: Tensor) -> Tensor:
        return level**2 * covariance(torch.autograd.grad(estimate, noisy, values)[0])

    return estimate.detach(), spread

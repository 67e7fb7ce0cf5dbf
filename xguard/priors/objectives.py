"""What each learned part of the diffusion prior minimises.

An objective maps windows of anomalies (batch, length, state), the phase of their last frame and a
source of randomness to errors (batch, frames, state). They are scaled so that the Gaussian
estimate's have about unit variance.
"""

import math

import numpy as np
import torch
from torch import Tensor

from xguard.priors.diffusion import NOISE_LEVELS, DiffusionPrior
from xguard.priors.learned import JOINT_NOISE

JOSTLE = 3.0  # more costs precision
LARGEST_JOSTLE = 0.02  # of the climate's standard deviation; a noisy record needs none


def mean_error(
    prior: DiffusionPrior, windows: Tensor, phase: Tensor, rng: np.random.Generator
) -> Tensor:
    miss = prior.mean(windows[:, :-1], phase) - windows[:, -1]
    return (miss / prior.correction.error)[:, None]


def jostled(
    prior: DiffusionPrior, windows: Tensor, rmse: float, rng: np.random.Generator
) -> Tensor:
    """`windows` with white noise on their history, a few times the mean's own `rmse`.

    A deterministic record never shows how a disturbance dies out. Without this, a precise network
    keeps or amplifies its own errors and the increments of an analysis, and slowly blows up.
    """
    size = (JOSTLE * rmse * prior.correction.error).clamp_max(LARGEST_JOSTLE)
    noise = size * prior.geometry.active.flatten() * _normal(windows, rng, tuple(windows.shape))
    noise[:, -1] = 0
    return windows + noise


def residual_error(
    prior: DiffusionPrior,
    windows: Tensor,
    phase: Tensor,
    rng: np.random.Generator,
    *,
    sigma: float | None = None,
    shrink: Tensor | float = 1.0,
) -> Tensor:
    """At noise level `sigma`, or random ones. Residuals are first multiplied by `shrink`."""
    batch = len(windows)
    with torch.no_grad():
        mean = prior.mean(windows[:, :-1], phase)
    residual = (windows[:, -1] - mean) * shrink
    low, high = (sigma, sigma) if sigma else (0.7 * NOISE_LEVELS[-1], 1.5 * NOISE_LEVELS[0])
    angle = _like(windows, np.arctan(_log_uniform(rng, low, high, (batch, 1))))
    noise = prior.covariance.sample(lambda count: _normal(windows, rng, (batch, count)))
    noisy = angle.cos() * residual + angle.sin() * noise
    context = torch.stack([windows[:, -2], mean], 1)
    estimate = prior.residual(noisy, angle, context, prior.deviation, phase)
    return ((estimate - residual) / (angle.sin() * prior.deviation))[:, None]


def joint_error(
    prior: DiffusionPrior, windows: Tensor, phase: Tensor, rng: np.random.Generator
) -> Tensor:
    """Half the windows are equally noisy; the rest have a clean history or a level per frame."""
    batch, length = windows.shape[:2]
    sigma = _log_uniform(rng, *JOINT_NOISE, (batch, length))
    pattern = rng.random((batch, 1))
    sigma = np.where(pattern < 0.8, sigma[:, :1], sigma)
    clean = (pattern < 0.3) & (np.arange(length) < rng.integers(1, length, (batch, 1)))
    levels = _like(windows, np.where(clean, 0, sigma))
    noisy = windows + levels[..., None] * _normal(windows, rng, tuple(windows.shape))
    estimate, error = prior.joint(noisy, levels, phase)
    return (estimate - windows) / error.clamp_min(1e-6)


def _log_uniform(
    rng: np.random.Generator, low: float, high: float, shape: tuple[int, ...]
) -> np.ndarray:
    return np.exp(rng.uniform(math.log(low), math.log(high), shape))


def _normal(like: Tensor, rng: np.random.Generator, shape: tuple[int, ...]) -> Tensor:
    return _like(like, rng.standard_normal(shape, dtype=np.float32))


def _like(tensor: Tensor, values: np.ndarray) -> Tensor:
    return torch.from_numpy(values).to(tensor)

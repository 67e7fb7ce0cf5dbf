"""What each learned part of a prior minimises.

An objective maps windows of anomalies (batch, length, state), the phase of their last frame and a
source of randomness to errors (batch, frames, state). They are scaled so that the Gaussian
estimate's have about unit variance.
"""

import math

import numpy as np
import torch
from torch import Tensor

from xguard.priors.autoencoder import Codec
from xguard.priors.autoregression import shifted
from xguard.priors.blur import Blur
from xguard.priors.corrected import CorrectedPrior
from xguard.priors.diffusion import NOISE_LEVELS, DiffusionPrior
from xguard.priors.feed import Feed
from xguard.priors.follmer import InterpolantPrior
from xguard.priors.learned import JOINT_NOISE
from xguard.priors.prior import ABSENT

JOSTLE = 3.0  # more costs precision
ENOUGH_JOSTLE = 0.02  # of the climate's standard deviation; a noisy record needs no more
LARGEST_JOSTLE = 0.2
PRECISE = 0.1  # of the linear forecast's RMSE; above it, large scales are too few to learn from
NOISY = 0.5  # of the linear forecast's RMSE; above it, the network is only a small correction
ROLLOUT = 3  # steps of forecast that a short, noisy record trains on
SHORT_RECORD = 2**13  # frames
NEAR_AN_END = 1e-3  # of the interpolant's time
CODE_NOISE = 0.05  # of a code's standard deviation
DECISIVE_NOISE = (0.01, 0.15)  # where a guided window settles on its history


def masked(errors: Tensor, weights: Tensor | None) -> Tensor:
    """`errors` of the last frames of some windows, or of all frames twice, times `weights`."""
    if weights is None:
        return errors
    return errors * weights.repeat(1, 2, 1)[:, -errors.shape[1] :]


def mean_error(
    prior: CorrectedPrior, windows: Tensor, phase: Tensor, rng: np.random.Generator
) -> Tensor:
    miss = prior.mean(windows[:, :-1], phase) - windows[:, -1]
    return (miss / prior.correction.error)[:, None]


def rollout_errors(prior: CorrectedPrior, windows: Tensor, phase: Tensor, pace: Tensor) -> Tensor:
    """Those of the mean forecast from the first frames of `windows` to all the others."""
    history, misses = windows[:, : prior.order], []
    for ahead in range(prior.order - windows.shape[1], 0):
        history = shifted(history, prior.mean(history, phase + (ahead + 1) * pace))
        misses.append(history[:, -1] - windows[:, ahead])
    return torch.stack(misses, 1) / prior.correction.error


class MeanTraining:
    """What the mean minimises, which depends on how predictable the record turns out to be.

    `rmse` is the mean's recent error over the linear forecast's. A noisy record tempts the network
    to learn its weather by heart, which forecasts of several steps expose. In a predictable one,
    small errors decide the forecast.
    """

    def __init__(self, prior: CorrectedPrior, feed: Feed) -> None:
        self.prior, self.pace = prior, feed.pace
        self.error, self.active = prior.correction.error, prior.geometry.active.flatten()
        self.blurs = [Blur(prior.geometry, prior.band, width) for width in (0.5, 1, 2, 4)]
        runs = (len(feed.training().ends(prior.order + leads)) for leads in (ROLLOUT, 1))
        short = sum(feed.record.block_lengths) < SHORT_RECORD
        self.rollout = ROLLOUT if short and 2 * next(runs) >= next(runs) else 1

    def length(self, rmse: float) -> int:
        """Of the windows that `errors` takes."""
        return self.prior.order + (self.rollout if rmse > NOISY else 1)

    def errors(
        self,
        windows: Tensor,
        phase: Tensor,
        rmse: float,
        rng: np.random.Generator,
        seen: Tensor | None = None,
    ) -> list[Tensor]:
        """The one-step errors, then others to minimise too. Odd rows have a clean history."""
        weights, order = torch.ones_like(windows[:, :1]), self.prior.order
        windows[::2, :order], weights[::2] = self._jostled(windows[::2, :order], rmse, rng)
        errors = masked(weights * rollout_errors(self.prior, windows, phase, self.pace), seen)
        # Smoothed, since the errors at large scales are the ones that last.
        smoothed = [blur(errors) for blur in self.blurs] if rmse < PRECISE else []
        return [*errors.split(1, 1), *smoothed]

    def _jostled(
        self, history: Tensor, rmse: float, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """`history` with small-scale noise, and a weight for each one's error.

        A deterministic record never shows how a disturbance dies out. Without this, a precise
        network keeps or amplifies its own errors and an analysis's increments, and blows up. The
        noise runs from a few times the mean's own `rmse` to that of a rough start, and the weights
        undo its size. Noise at large scales would persist, and so only blur the target.
        """
        noise = _normal(history, rng, tuple(history.shape))
        for _ in range(2):
            noise = noise - self.blurs[2](noise)
        least = (JOSTLE * rmse * self.error).clamp_max(ENOUGH_JOSTLE)
        power = _like(history, rng.random((len(history), 1, 1))) * (rmse < PRECISE)
        growth = (LARGEST_JOSTLE / least) ** power
        return history + least * growth * self.active * noise, 1 / growth


def residual_error(
    prior: CorrectedPrior,
    windows: Tensor,
    phase: Tensor,
    rng: np.random.Generator,
    *,
    sigma: float | np.ndarray | None = None,
    shrink: Tensor | float = 1.0,
) -> Tensor:
    """At the noise level `sigma`, or random ones. Residuals are first multiplied by `shrink`."""
    batch = len(windows)
    with torch.no_grad():
        mean = prior.mean(windows[:, :-1], phase)
    residual = (windows[:, -1] - mean) * shrink
    if sigma is None:
        sigma = _log_uniform(rng, 0.7 * NOISE_LEVELS[-1], 1.5 * NOISE_LEVELS[0], (batch, 1))
    angle = _like(windows, np.arctan(sigma) * np.ones((batch, 1)))
    noise = prior.covariance.sample(lambda count: _normal(windows, rng, (batch, count)))
    noisy = angle.cos() * residual + angle.sin() * noise
    context = prior.context(windows[:, :-1], mean)
    estimate = prior.residual(noisy, angle, context, prior.deviation, phase)
    return ((estimate - residual) / (angle.sin() * prior.deviation))[:, None]


def drift_error(
    prior: InterpolantPrior, windows: Tensor, phase: Tensor, rng: np.random.Generator
) -> Tensor:
    """b - R, of equation 2 of Chen et al., at times s that are spread evenly over the batch."""
    s = (rng.permutation(len(windows)) + rng.random(len(windows)))[:, None] / len(windows)
    s = s.clip(NEAR_AN_END, 1 - NEAR_AN_END)
    level = prior.interpolant.level(s)
    size = _like(windows, prior.interpolant.sensitivity(s) * level / np.hypot(1, level))
    return size[..., None] * residual_error(prior, windows, phase, rng, sigma=level)


def reconstruction_error(
    codec: Codec, windows: Tensor, phase: Tensor, rng: np.random.Generator
) -> Tensor:
    """From slightly wrong codes, as a forecast's are. That also keeps them from hiding detail."""
    codes = codec.encode(windows[:, -1], phase)
    size = codes.std((0, 2, 3), keepdim=True)
    codes = codes + CODE_NOISE * size * _normal(codes, rng, tuple(codes.shape))
    return codec.decode(codes, phase)[:, None] - windows


def joint_error(
    prior: DiffusionPrior, windows: Tensor, phase: Tensor, rng: np.random.Generator
) -> Tensor:
    """Over the patterns of noise that the samplers use; mostly, all frames are equally noisy.

    Each window meets its noise with both signs. What no denoiser can remove then mostly cancels
    from the gradient, where it would drown the small errors that add up in a forecast.
    """
    levels = _like(windows, window_levels(rng, *windows.shape[:2]))
    present = (levels < ABSENT)[..., None]
    noise = levels[..., None] * _normal(windows, rng, tuple(windows.shape))
    noisy = torch.cat([present * (windows + noise), present * (windows - noise)])
    estimate, error = prior.joint(noisy, levels.repeat(2, 1), phase.repeat(2, 1))
    misses = (estimate.unflatten(0, (2, -1)) - windows) / error[: len(windows)].clamp_min(1e-6)
    return (present * misses).transpose(0, 1).flatten(1, 2)


def window_levels(rng: np.random.Generator, batch: int, length: int) -> np.ndarray:
    """σ (batch, length). Some windows lack their last frames, and some have a cleaner history."""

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


def _normal(like: Tensor, rng: np.random.Generator, shape: tuple[int, ...]) -> Tensor:
    return _like(like, rng.standard_normal(shape, dtype=np.float32))


def _like(tensor: Tensor, values: np.ndarray) -> Tensor:
    return torch.from_numpy(values).to(tensor)

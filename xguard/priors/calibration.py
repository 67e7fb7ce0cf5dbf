"""The statistics of a learned prior that are measured, not trained."""

import math
from collections.abc import Iterable
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from xguard.priors.autoencoder import Codec
from xguard.priors.autoregression import shifted
from xguard.priors.corrected import BuiltOnGaussian, CorrectedPrior
from xguard.priors.covariance import Covariance
from xguard.priors.descent import forgetting
from xguard.priors.diffusion import NOISE_LEVELS, DiffusionPrior
from xguard.priors.feed import Feed, spread
from xguard.priors.follmer import InterpolantPrior
from xguard.priors.frames import MEMORY_LIMIT, Frames, pieces
from xguard.priors.gaussian import GaussianPrior
from xguard.priors.localisation import fit_covariance
from xguard.priors.objectives import residual_error, rollout_errors
from xguard.priors.prior import Prior

LONGEST_LEAD = 100
SMALL_ERROR = 0.2  # of the climate's standard deviation; beyond it, errors begin to saturate
LARGEST_WIDENING = 1.5
STRETCH_CELLS = 2**18  # in all the draws that measure their size
EXTREME_FRAMES = 0.03  # of the record
LEAST_EXTREME = 3.0  # standard deviations
WEIGHTS = (1.0, 0.75, 0.5, 0.25, 0.0)
JUDGED_LEADS = 16
# Its RMSE over the Gaussian's. Smaller gains are mostly a shift of the mean, which drifts.
USEFUL_DENOISER = 0.98
USEFUL_GAIN = 0.01  # in squared error, for a noise level to be worth a network call


def _rms_by_variable(prior: Prior, batches: Iterable[Tensor]) -> Tensor:
    """The RMS of each variable over the domain and over all `batches` (batch, state)."""
    active = prior.geometry.active
    squares = torch.cat([b.unflatten(1, active.shape).square().sum(2) for b in batches])
    return (squares.mean(0) / active.sum(1).clamp_min(1)).sqrt().clamp_min(1e-12)


def _everywhere(prior: Prior, by_variable: Tensor) -> Tensor:
    return by_variable.repeat_interleave(prior.geometry.cells)


def measure_scales(prior: CorrectedPrior, feed: Feed) -> None:
    """Set the scales in which the networks see their inputs and give their outputs."""
    frames, most = feed.training(), 64 * feed.batch
    changes = (w[:, 1] - w[:, 0] for w, _ in feed.sweep(frames, 2, most))
    prior.correction.change = _everywhere(prior, _rms_by_variable(prior, changes))
    prior.correction.error = prior.deviation.clone()
    if prior.base.homogeneous:
        pooled = _rms_by_variable(prior, [prior.deviation[None]])
        prior.correction.error = _everywhere(prior, pooled)


def measure_window(prior: DiffusionPrior, feed: Feed) -> None:
    """Set the covariance in time that the joint network corrects."""
    frames, most, active = feed.training(), 64 * feed.batch, prior.geometry.active
    total, count = 1e-9 * prior.joint.covariance, 0
    for windows, _ in feed.sweep(frames, prior.window, most):
        series = windows.double().unflatten(2, active.shape)
        total, count = total + torch.einsum("bivc,bjvc->vij", series, series), count + len(series)
    total = total / (count * active.sum(1).clamp_min(1)[:, None, None])
    prior.joint.covariance = total + 1e-9 * prior.joint.covariance


def weigh_correction(prior: CorrectedPrior, feed: Feed) -> float:
    """Scale the mean's correction by the weight that gives the best held-out forecasts.

    A network that gains at one step can drift over many, and an analysis does so wherever
    observations are sparse. Each doubling of the lead counts alike.
    """
    frames, order, full = feed.held_out, prior.order, prior.correction.error
    leads = [k for k in range(1, JUDGED_LEADS + 1) if len(frames.ends(order + k)) >= 8] or [1]
    last, best = prior.correction.network.layers.last, (math.inf, 0.0)
    trained = deepcopy(last.state_dict())

    def apply(weight: float) -> None:
        last.load_state_dict({name: weight * values for name, values in trained.items()})

    for weight in WEIGHTS:
        apply(weight)
        batches = feed.sweep(frames, order + leads[-1], 12 * feed.batch)
        misses = torch.cat([rollout_errors(prior, *batch, feed.pace) * full for batch in batches])
        errors = (_rms_by_variable(prior, [misses[:, k - 1]]).log().mean() / k for k in leads)
        score = float(torch.as_tensor(sum(errors)).nan_to_num(math.inf))
        if score >= best[0]:
            break
        best = score, weight
    apply(best[1])
    return best[1]


def _residuals(prior: Prior, feed: Feed, frames: Frames, most: int) -> Iterable[Tensor]:
    for windows, phase in feed.sweep(frames, prior.order + 1, most):
        yield windows[:, -1] - prior.mean(windows[:, :-1], phase)


def fit_residual_covariance(prior: BuiltOnGaussian, feed: Feed) -> Tensor:
    """Fit Q to the training residuals. Returns (state,) how much larger held-out ones are."""
    frames = feed.training()
    most = min(8192, max(64, MEMORY_LIMIT // prior.geometry.size))
    residuals = torch.cat([batch.cpu() for batch in _residuals(prior, feed, frames, most)])
    fold = frames.fold[spread(frames.ends(prior.order + 1), most)]
    covariance = fit_covariance(residuals, fold, feed.geometry, stationary=prior.base.homogeneous)
    prior.set_covariance(covariance.to(feed.device))
    held_out = _rms_by_variable(prior, _residuals(prior, feed, feed.held_out, most))
    # The base saw those blocks too, but its own Q holds what cross-validation added for that.
    base, windows = prior.base, feed.sweep(frames, prior.order + 1, most)
    fitted = _rms_by_variable(prior, (w[:, -1] - prior.linear(w[:, :-1]) for w, _ in windows))
    widened = _rms_by_variable(prior, [base.covariance.variance().sqrt()[None]])
    held_out *= (widened / fitted).clamp_min(1)
    return _everywhere(prior, held_out / _rms_by_variable(prior, [prior.deviation[None]]))


def fit_loss(codec: Codec, base: GaussianPrior, feed: Feed) -> Covariance:
    """The covariance of what the autoencoder loses, at the size that it has in held-out frames."""

    def losses(frames: Frames) -> Tensor:
        batches = ((w[:, 0], phase) for w, phase in feed.sweep(frames, 1, most))
        return torch.cat([x - codec.decode(codec.encode(x, p), p) for x, p in batches])

    frames, most = feed.training(), min(4096, max(64, MEMORY_LIMIT // base.geometry.size))
    lost, fold = losses(frames), frames.fold[spread(frames.ends(1), most)]
    base = base.to(feed.device)
    optimism = _rms_by_variable(base, [losses(feed.held_out)]) / _rms_by_variable(base, [lost])
    covariance = fit_covariance(lost.cpu(), fold, feed.geometry).to(feed.device)
    return covariance.scaled(_everywhere(base, optimism))


def limit_correction(prior: CorrectedPrior, feed: Feed) -> None:
    """In a noisy system, the linear mean is a fair stand-in where the record has few examples."""
    if prior.nearly_linear:
        fields = (
            part.unflatten(1, prior.geometry.active.shape)
            for part in pieces(feed.training().values)
        )
        largest = torch.cat([part.abs().amax(2) for part in fields])
        extremes = largest.quantile(1 - EXTREME_FRAMES, 0).clamp_min(LEAST_EXTREME)
        prior.distrust_beyond(extremes.to(feed.device))


def calibrate(prior: CorrectedPrior, feed: Feed, optimism: Tensor, denoiser_error: float) -> None:
    """Widen Q to held-out errors, and choose whether, or at which levels, to use the denoiser."""
    useful = denoiser_error < USEFUL_DENOISER
    diffuses = isinstance(prior, DiffusionPrior)
    levels = _useful_levels(prior, feed, optimism) if useful and diffuses else ()
    prior.set_covariance(prior.covariance.scaled(optimism))
    factor = _spread_factor(prior, feed)
    # Widening also multiplies the mean that the denoiser learned, which then overshoots.
    useful &= float(factor.max()) <= LARGEST_WIDENING
    # A factor below one says that most errors are small, which a denoiser knows already.
    prior.set_covariance(prior.covariance.scaled(factor.clamp_min(1) if useful else factor))
    if isinstance(prior, InterpolantPrior):
        prior.learned = useful
    elif isinstance(prior, DiffusionPrior):
        prior.levels = levels if useful else ()
    if not prior.descent:
        return
    stretches = []
    if isinstance(prior, InterpolantPrior):
        for diffusion in ("ode", "sigma"):
            prior.follow(diffusion)
            stretches.append([forgetting(prior.descent), _stretch(prior, feed)])
        prior.follow()
    prior.stretches = sorted([*stretches, [forgetting(prior.descent), _stretch(prior, feed)]])


def _stretch(prior: CorrectedPrior, feed: Feed) -> float:
    """An exact denoiser's draws have the size of Q. One that misses detail takes it for noise."""
    rng, squares = torch.Generator().manual_seed(0), []
    active, most = prior.geometry.active.flatten(), STRETCH_CELLS // prior.geometry.cells
    for windows, phase in feed.sweep(feed.held_out, prior.order + 1, min(max(most, 4), 2048)):

        def normal(count: int, rows: int = len(windows)) -> Tensor:
            return torch.randn(rows, count, generator=rng).to(feed.device)

        drawn = prior.draw(windows[:, :-1], phase, normal) - prior.mean(windows[:, :-1], phase)
        squares.append((drawn / prior.deviation)[:, active].square().mean(1))
    sizes = torch.cat(squares)
    size, doubt = float(sizes.mean()), 2 * float(sizes.std()) / math.sqrt(len(sizes))
    return min(size**-0.5, LARGEST_WIDENING) if abs(size - 1) > doubt else 1.0


def _useful_levels(prior: CorrectedPrior, feed: Feed, optimism: Tensor) -> tuple[float, ...]:
    """The noise levels at which the residual's denoiser beats the Gaussian on held-out data."""
    gaussian = deepcopy(prior.residual)
    for parameter in gaussian.network.layers.last.parameters():
        parameter.zero_()

    def squared_errors() -> np.ndarray:
        totals = np.zeros(len(NOISE_LEVELS))
        for i, sigma in enumerate(NOISE_LEVELS):
            rng = np.random.default_rng(i)  # both denoisers meet the same noise
            for batch in feed.sweep(feed.held_out, prior.order + 1, 12 * feed.batch):
                errors = residual_error(prior, *batch, rng, sigma=sigma, shrink=1 / optimism)
                totals[i] += float(errors.square().sum())
        return totals

    learned, trained = squared_errors(), prior.residual
    prior.residual = gaussian
    try:
        gains = 1 - learned / squared_errors()
    finally:
        prior.residual = trained
    return tuple(s for s, gain in zip(NOISE_LEVELS, gains, strict=True) if gain > USEFUL_GAIN)


def _spread_factor(prior: CorrectedPrior, feed: Feed) -> Tensor:
    """By how much (state,) the noise must grow for spread to follow held-out error.

    A precise model of a deterministic system makes the same error for many steps running, which
    adds up faster than fresh noise of the one-step size. Forecasts are therefore compared for as
    long as their error stays small, with all leads added up; a noisy system's does not stay small,
    and its factor is one.
    """
    frames, order = feed.held_out, prior.order
    leads = [k for k in range(1, LONGEST_LEAD + 1) if len(frames.ends(order + k)) >= 8]
    ends = spread(frames.ends(order + max(leads, default=1)), 4 * feed.batch)
    rng = torch.Generator().manual_seed(0)
    first = ends - max(leads, default=1)
    control = noisy = frames.windows(first, order).to(feed.device)
    totals = torch.zeros(2, prior.geometry.variables, device=feed.device)
    for lead in leads:
        phase = frames.phase[first + lead].to(feed.device)
        control = shifted(control, prior.mean(control, phase))
        noise = prior.covariance.sample(
            lambda count: torch.randn(len(ends), count, generator=rng).to(feed.device)
        )
        noisy = shifted(noisy, prior.mean(noisy, phase) + noise)
        miss = control[:, -1] - frames.values[first + lead].to(feed.device)
        if not float(_rms_by_variable(prior, [miss]).max()) < SMALL_ERROR:
            break
        # Medians over cases, because a few fast-growing errors would rule a mean.
        both = torch.stack([miss, noisy[:, -1] - control[:, -1]])
        totals += both.unflatten(2, prior.geometry.active.shape).square().sum(3).median(1).values
    error, width = totals.sqrt()
    return _everywhere(prior, (error / width).nan_to_num(1).clamp(0.5, 20))

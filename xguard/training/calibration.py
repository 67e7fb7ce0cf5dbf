"""The statistics of a learned prior that are measured on held-out data, and not trained."""

import math
from collections.abc import Iterable
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from xguard.nn.autoencoder import Codec
from xguard.priors.autoregression import shifted
from xguard.priors.base import Prior
from xguard.priors.covariance import Covariance
from xguard.priors.frames import MEMORY_LIMIT, Frames, pieces
from xguard.priors.gaussian import GaussianPrior
from xguard.priors.learned import BuiltOnGaussian, LearnedPrior, normal_like, standardised
from xguard.priors.sampler import stochasticity
from xguard.priors.tapering import fit_covariance
from xguard.priors.transport_step import TransportStep
from xguard.training.data import TrainingData, evenly_spaced
from xguard.training.losses import spread_misfit

LONGEST_LEAD = 100
# Beyond this share of the climate's standard deviation, errors begin to saturate.
SMALL_ERROR = 0.2
LARGEST_WIDENING = 1.5
SCALE_CELLS = 2**18  # The variance scale is measured on draws with this many cells in all.
EXTREME_FRAMES = 0.03  # This share of the record's frames counts as extreme.
LEAST_EXTREME = 3.0  # Nothing within this many standard deviations does.
CONSTANT = 1e-4  # A domain mean that varies by less than this share of the climate does not vary.
WEIGHTS = (1.0, 0.75, 0.5, 0.25, 0.0)
JUDGED_LEADS, JUDGED_BATCHES = 16, 8
# A denoiser must get below this share of the Gaussian's RMSE. Smaller gains are mostly a shift of
# the mean, which drifts.
USEFUL_DENOISER = 0.98
# A noise level must gain this share of the squared error to be worth a network call.
USEFUL_GAIN = 0.01


def _rms_by_variable(prior: Prior, batches: Iterable[Tensor]) -> Tensor:
    """Return the RMS of each variable over the domain and over all `batches` (batch, state)."""
    active = prior.geometry.active
    squares = torch.cat([b.unflatten(1, active.shape).square().sum(2) for b in batches])
    return (squares.mean(0) / active.sum(1).clamp_min(1)).sqrt().clamp_min(1e-12)


def _everywhere(prior: Prior, by_variable: Tensor) -> Tensor:
    return by_variable.repeat_interleave(prior.geometry.cells)


def measure_scales(prior: LearnedPrior, data: TrainingData) -> None:
    """Set the scales in which the networks see their inputs and give their outputs."""
    frames, most = data.training(), 64 * data.batch
    changes = (w[:, 1] - w[:, 0] for w, _ in data.sweep(frames, 2, most))
    prior.correction.change = _everywhere(prior, _rms_by_variable(prior, changes))
    prior.correction.error = prior.deviation.clone()
    if prior.base.homogeneous:
        pooled = _rms_by_variable(prior, [prior.deviation[None]])
        prior.correction.error = _everywhere(prior, pooled)
    if maps := prior.correction.network.drivers:
        assert frames.drivers is not None
        maps.measure(frames.drivers)
    if isinstance(step := prior.correction, TransportStep):
        step.fields.pace = data.pace
        batches = data.sweep(frames, 1, len(frames))
        sizes = [step.fields(*batch).abs().amax((0, 1, 3, 4)) for batch in batches]
        step.largest = torch.stack(sizes).amax(0).clamp_min(LEAST_EXTREME)[:, None, None]


def find_conserved(prior: LearnedPrior, data: TrainingData) -> None:
    """Predict a map's domain mean from its own last value, wherever that beats the network.

    A record never shows what follows a change of a conserved total, so a network may amplify one.
    """
    if not isinstance(step := prior.correction, TransportStep):
        return

    def domain_means(frames: Frames) -> Tensor:
        parts = []
        for windows, phase in data.sweep(frames, prior.order + 1, 24 * data.batch):
            own = torch.cat([windows[:, -2:], prior.mean(windows[:, :-1], phase)[:, None]], 1)
            scale = step.fields.climate(phase, 2)[1][:, [0, 1, 1]]
            parts.append(step.domain_mean(scale * own.unflatten(2, step.fields.shape)))
        return torch.cat(parts).transpose(0, 1)

    last, truth, _ = domain_means(data.training())
    slope = ((last - last.mean(0)) * truth).mean(0) / (last.var(0, correction=0) + CONSTANT**2)
    intercept = (truth - slope * last).mean(0)
    last, truth, learned = domain_means(data.held_out)
    used = (slope * last + intercept - truth).norm(dim=0) < (learned - truth).norm(dim=0) / 2
    if bool(used.any()):
        step.conserved = torch.stack([used.float(), slope.clamp(0, 1), intercept], 1)


def weigh_correction(prior: LearnedPrior, data: TrainingData, relative_error: float = 0) -> float:
    """Scale the mean's correction by the weight that gives the best held-out forecasts.

    A network that gains at one step can drift over many, and an analysis does so wherever
    observations are sparse. Each doubling of the lead counts alike. `relative_error` is the mean's
    held-out RMSE over the base's.
    """
    frames, order = data.held_out, prior.order
    leads = [k for k in range(1, JUDGED_LEADS + 1) if len(frames.ends(order + k)) >= 8] or [1]
    last, best = prior.correction.network.layers.last, (math.inf, 0.0)
    trained = deepcopy(last.state_dict())

    def apply(weight: float) -> None:
        if isinstance(prior.correction, TransportStep):
            prior.correction.weight = weight
        else:
            last.load_state_dict({name: weight * values for name, values in trained.items()})

    for weight in WEIGHTS if relative_error < 1 else ():
        apply(weight)
        batches = data.sweep(frames, order + leads[-1], JUDGED_BATCHES * data.batch)
        rng = np.random.default_rng(0)
        products = torch.cat(
            [_error_products(prior, *batch, data, relative_error, rng) for batch in batches]
        )
        squares = products.unflatten(2, prior.geometry.active.shape).mean((0, 3)).clamp_min(1e-24)
        errors = (squares[k - 1].log().mean() / k for k in leads)
        score = float(torch.as_tensor(sum(errors)).nan_to_num(math.inf))
        if score >= best[0]:
            break
        best = score, weight
    apply(best[1])
    return best[1]


def _error_products(
    prior: LearnedPrior,
    windows: Tensor,
    phase: Tensor,
    data: TrainingData,
    size: float,
    rng: np.random.Generator,
) -> Tensor:
    """Multiply the errors of two members, which each get their own noise of this `size`.

    On average, that is the squared error of a large ensemble's mean. Any few members keep detail
    which that mean loses, so their own errors would favour a weaker correction.
    """
    history, errors = windows[:, : prior.order].repeat(2, 1, 1), []

    def normal(count: int) -> Tensor:
        return normal_like(windows, rng, (2 * len(windows), count))

    for ahead in range(prior.order - windows.shape[1], 0):
        mean = prior.mean(history, data.earlier(phase, ahead + 1).repeat(2, 1))
        history = shifted(history, mean + size * prior.covariance.sample(normal))
        errors.append((mean.unflatten(0, (2, -1)) - windows[:, ahead]).prod(0))
    return torch.stack(errors, 1)


def weigh_spread(prior: LearnedPrior, data: TrainingData, *, gained: bool) -> float:
    """Choose the power of the spread's factor that makes held-out errors most likely."""
    if not isinstance(step := prior.correction, TransportStep):
        return 0.0
    batches = data.sweep(data.held_out, prior.order + 1, 24 * data.batch)
    pairs = [(w[:, -1], prior.moments(w[:, :-1], phase)) for w, phase in batches]
    truth, moments = map(torch.cat, zip(*pairs, strict=True))
    errors = (truth - moments[:, 0]) / prior.correction.error
    counted, variables = prior.geometry.active.flatten().expand_as(errors), prior.geometry.variables

    def misfit(weight: float) -> float:
        return float(spread_misfit(errors, moments[:, 1] ** weight, counted.float(), variables))

    best = min(WEIGHTS, key=misfit)
    step.spread_weight = best if gained and misfit(best) < misfit(0) - USEFUL_GAIN else 0.0
    return step.spread_weight


def _residuals(prior: Prior, data: TrainingData, frames: Frames, most: int) -> Iterable[Tensor]:
    for windows, phase in data.sweep(frames, prior.order + 1, most):
        yield standardised(windows[:, -1], prior.moments(windows[:, :-1], phase))


def fit_residual_covariance(prior: BuiltOnGaussian, data: TrainingData) -> Tensor:
    """Fit Q to the training residuals, and return the held-out ratio (state,) of their size."""
    frames = data.training()
    most = min(8192, max(64, MEMORY_LIMIT // prior.geometry.size))
    residuals = torch.cat([batch.cpu() for batch in _residuals(prior, data, frames, most)])
    fold = frames.fold[evenly_spaced(frames.ends(prior.order + 1), most)]
    covariance = fit_covariance(residuals, fold, data.geometry, stationary=prior.base.homogeneous)
    prior.set_covariance(covariance.to(data.device))
    held_out = _rms_by_variable(prior, _residuals(prior, data, data.held_out, most))
    # The base saw those blocks too, but its own Q holds what cross-validation added for that.
    base, windows = prior.base, data.sweep(frames, prior.order + 1, most)
    fitted = _rms_by_variable(prior, (w[:, -1] - prior.linear(w[:, :-1]) for w, _ in windows))
    widened = _rms_by_variable(prior, [base.covariance.variance().sqrt()[None]])
    held_out *= (widened / fitted).clamp_min(1)
    return _everywhere(prior, held_out / _rms_by_variable(prior, [prior.deviation[None]]))


def fit_loss(codec: Codec, base: GaussianPrior, data: TrainingData) -> Covariance:
    """Fit the covariance of the reconstruction error, at its size in held-out frames."""

    def losses(frames: Frames) -> Tensor:
        batches = ((w[:, 0], phase) for w, phase in data.sweep(frames, 1, most))
        return torch.cat([x - codec.decode(codec.encode(x, p), p) for x, p in batches])

    frames, most = data.training(), min(4096, max(64, MEMORY_LIMIT // base.geometry.size))
    lost, fold = losses(frames), frames.fold[evenly_spaced(frames.ends(1), most)]
    base = base.to(data.device)
    held_out_ratio = _rms_by_variable(base, [losses(data.held_out)]) / _rms_by_variable(
        base, [lost]
    )
    covariance = fit_covariance(lost.cpu(), fold, data.geometry).to(data.device)
    return covariance.scaled(_everywhere(base, held_out_ratio))


def limit_correction(prior: LearnedPrior, data: TrainingData) -> None:
    """Have the mean of a noisy line fall back on the linear one among its rare extremes."""
    if prior.linearity == 1 and not prior.regime:
        fields = (
            part.unflatten(1, prior.geometry.active.shape)
            for part in pieces(data.training().values)
        )
        largest = torch.cat([part.abs().amax(2) for part in fields])
        extremes = largest.quantile(1 - EXTREME_FRAMES, 0).clamp_min(LEAST_EXTREME)
        prior.fade_beyond(extremes.to(data.device))


def calibrate(
    prior: LearnedPrior, data: TrainingData, held_out_ratio: Tensor, denoiser_error: float
) -> None:
    """Widen Q to held-out errors, and choose whether, or at which levels, to use the denoiser."""
    useful = denoiser_error < USEFUL_DENOISER
    levels = _useful_levels(prior, data, held_out_ratio) if useful else ()
    prior.set_covariance(prior.covariance.scaled(held_out_ratio))
    factor = _spread_factor(prior, data)
    # Widening also multiplies the mean that the denoiser learned, which then overshoots.
    useful &= float(factor.max()) <= LARGEST_WIDENING
    # A factor below one says that most errors are small, which a denoiser knows already.
    prior.set_covariance(prior.covariance.scaled(factor.clamp_min(1) if useful else factor))
    prior.use_denoiser(useful, levels)
    if prior.schedule:
        scales = ([stochasticity(s), _residual_scale(prior, data)] for s in prior.each_schedule())
        prior.residual_scales = sorted(scales)


def _residual_scale(prior: LearnedPrior, data: TrainingData) -> float:
    """Measure the factor that gives drawn residuals the size of Q.

    An exact denoiser needs none. One that cannot resolve some detail takes it for noise.
    """
    rng, squares = torch.Generator().manual_seed(0), []
    active, most = prior.geometry.active.flatten(), SCALE_CELLS // prior.geometry.cells
    for windows, phase in data.sweep(data.held_out, prior.order + 1, min(max(most, 4), 2048)):

        def normal(count: int, rows: int = len(windows)) -> Tensor:
            return torch.randn(rows, count, generator=rng).to(data.device)

        history = windows[:, :-1]
        drawn = standardised(prior.draw(history, phase, normal), prior.moments(history, phase))
        squares.append((drawn / prior.deviation)[:, active].square().mean(1))
    sizes = torch.cat(squares)
    size, uncertainty = float(sizes.mean()), 2 * float(sizes.std()) / math.sqrt(len(sizes))
    return min(size**-0.5, LARGEST_WIDENING) if abs(size - 1) > uncertainty else 1.0


def _useful_levels(
    prior: LearnedPrior, data: TrainingData, held_out_ratio: Tensor
) -> tuple[float, ...]:
    """Select the noise levels at which the denoiser beats the Gaussian one on held-out data."""
    gaussian = deepcopy(prior.residual)
    for parameter in gaussian.network.layers.last.parameters():
        parameter.zero_()

    def squared_errors() -> np.ndarray:
        totals = np.zeros(len(prior.optional_levels))
        for i, sigma in enumerate(prior.optional_levels):
            rng = np.random.default_rng(i)  # Both denoisers meet the same noise.
            for batch in data.sweep(data.held_out, prior.order + 1, 12 * data.batch):
                errors = prior.denoising_errors(*batch, rng, sigma, shrink=1 / held_out_ratio)
                totals[i] += float(errors.square().sum())
        return totals

    learned, trained = squared_errors(), prior.residual
    prior.residual = gaussian
    try:
        gains = 1 - learned / squared_errors()
    finally:
        prior.residual = trained
    return tuple(
        s for s, gain in zip(prior.optional_levels, gains, strict=True) if gain > USEFUL_GAIN
    )


def _spread_factor(prior: LearnedPrior, data: TrainingData) -> Tensor:
    """Measure the factor (state,) on the noise that makes spread follow held-out error.

    A precise model of a deterministic system makes the same error for many steps running, which
    adds up faster than fresh noise of the one-step size. Forecasts are therefore compared for as
    long as their error stays small, with all leads added up. A noisy system's does not stay small,
    and its factor is one.
    """
    frames, order = data.held_out, prior.order
    leads = [k for k in range(1, LONGEST_LEAD + 1) if len(frames.ends(order + k)) >= 8]
    ends = evenly_spaced(frames.ends(order + max(leads, default=1)), 4 * data.batch)
    rng = torch.Generator().manual_seed(0)
    first = ends - max(leads, default=1)
    control = noisy = frames.windows(first, order).to(data.device)
    totals = torch.zeros(2, prior.geometry.variables, device=data.device)

    def normal(count: int) -> Tensor:
        return torch.randn(len(ends), count, generator=rng).to(data.device)

    for lead in leads:
        phase = data.phase(frames, first + lead, 1)
        control = shifted(control, prior.mean(control, phase))
        noisy = shifted(noisy, prior.gaussian_draw(noisy, phase, normal))
        error = control[:, -1] - frames.values[first + lead].to(data.device)
        if not float(_rms_by_variable(prior, [error]).max()) < SMALL_ERROR:
            break
        # Take medians over cases, because a few fast-growing errors would rule a mean.
        both = torch.stack([error, noisy[:, -1] - control[:, -1]])
        totals += both.unflatten(2, prior.geometry.active.shape).square().sum(3).median(1).values
    error, width = totals.sqrt()
    return _everywhere(prior, (error / width).nan_to_num(1).clamp(0.5, 20))

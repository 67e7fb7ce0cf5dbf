"""Train and judge an intermittent field, such as rain, by the CRPS of short forecasts.

Its squared error would favour drizzle everywhere. The CRPS is a proper score of the whole law, so
it also asks for the right chance of dry weather and of heavy cells.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xguard.grid.tiling import bumps
from xguard.nn.edges import edges_of
from xguard.nn.transport import motion, smoothed, warp
from xguard.priors.autoregression import shifted
from xguard.priors.covariance import Covariance
from xguard.priors.covariance_levels import Separable
from xguard.priors.gaussian import GaussianPrior
from xguard.priors.learned import LearnedPrior, normal_like
from xguard.priors.transport_step import (
    MOTION_FRAMES,
    NOISE_WIDTHS,
    WHOLE,
    Fields,
    Regime,
    Region,
    TransportStep,
)
from xguard.training.data import TrainingData
from xguard.training.losses import Loss, random_region

LEAST_AT_BOUND = 0.25  # A variable is intermittent if this share of its values is at its bound.
DRY = 1e-3  # A field this near its bound is at it.
HEAVY = 4.0  # A field is heavy beyond this many of its standard deviations.
LEADS = 4
# Training scales a carried amount by a factor whose log lies in this range, since later rain may be
# lighter or heavier than that of the record.
INTENSITIES = (-0.7, 0.7)
SINGLE_STEPS = 0.3  # This share of the budget goes to forecasts of one step, which are cheaper.
CARRIED_CROP = 48
CANDIDATES = 3  # The wetter windows are chosen from this many times as many as are needed.
DRAWS = 2  # Each of two members is scored with this many draws of its latest noise.
WIDENINGS, SLIGHT_GAIN = (0.85, 1.0, 1.15, 1.3), 0.03
# The effect of growth on the amount is measured with this much of it, over so many steps.
TRIAL_GROWTH, DRIFT_LEADS = 0.03, 12


def regime_of(base: GaussianPrior, data: TrainingData) -> Regime:
    """Find out how a record of maps behaves."""
    bounds = base.climatology.bounds
    if bounds is None or base.climatology.response:
        return Regime()
    if not bool(bounds[0].isfinite().all() and bounds[1].isinf().all()):
        return Regime()
    fields, order = Fields(base, intermittent=True).to(data.device), max(base.order, MOTION_FRAMES)
    fields.pace = data.pace
    edges = edges_of(base.geometry.periodic, polar=base.geometry.polar)
    dry, errors = [], []
    for windows, phase in data.sweep(data.training(), order + 1, 16 * data.batch):
        linear = base.dynamics(windows[:, -1 - base.order : -1])[:, None]
        values, linear = (fields(own, phase).clamp_min(0) for own in (windows, linear))
        moved = warp(
            values[:, -2], motion(values[:, -1 - MOTION_FRAMES : -1].asinh(), edges), edges
        )
        guesses = torch.stack([smoothed(moved, 1.0, edges), linear[:, 0]])
        errors.append((guesses - values[:, -1]).square().sum((1, 2, 3, 4)))
        dry.append(fields.pooled((values[:, -1] < DRY).float()) ** 2)
    if not dry or float(torch.cat(dry).mean(0).min()) < LEAST_AT_BOUND:
        return Regime()
    moved_error, linear_error = torch.stack(errors).sum(0).tolist()
    return Regime(intermittent=True, carried=moved_error < linear_error)


def hold_out_wet_and_dry(step: TransportStep, data: TrainingData) -> None:
    """Spread the held-out blocks from the driest to the wettest, if all of them are in memory.

    The few blocks that a short record can spare might otherwise hold no rain at all.
    """
    wetness: dict[int, float] = {}
    for frames in (data.training(), data.held_out):
        batches = data.sweep(frames, 1, len(frames))
        wet = torch.cat([(step.fields(*own) > DRY).float().flatten(1).mean(1) for own in batches])
        wetness |= {
            k: float(wet.cpu()[frames.block == k].mean()) for k in frames.block.unique().tolist()
        }
    if len(wetness) == len(data.record.block_lengths):
        data.divide(sorted(wetness, key=wetness.__getitem__))


class ScoredRollouts(Loss):
    """The fair CRPS of two members, in several views of the field.

    A carried amount holds no wind, and so has no left or right. It is trained in all orientations,
    since later storms may come from other directions than those of the record.
    """

    validate_every, largest_decay = 250, 0.01

    def __init__(self, prior: LearnedPrior, data: TrainingData) -> None:
        assert isinstance(prior.correction, TransportStep)
        assert prior.climatology.bounds is not None
        self.prior, self.step, self.data = prior, prior.correction, data
        self.power = prior.climatology.bounds[2].view(self.step.fields.shape)[:, :1, :1].float()
        runs = [len(own.ends(prior.order + LEADS)) for own in (data.training(), data.held_out)]
        self.leads = LEADS if min(runs) else 1
        self.held_out_length, self.batch = prior.order + self.leads, CANDIDATES * data.batch

    def length(self, rmse: float, used: float) -> int:
        return self.prior.order + (self.leads if used > SINGLE_STEPS else 1)

    def __call__(
        self,
        windows: Tensor,
        phase: Tensor,
        rmse: float,
        rng: np.random.Generator,
        seen: Tensor | None,
    ) -> tuple[Tensor, float]:
        step, order = self.step, self.prior.order
        region = random_region(self.data, rng, CARRIED_CROP if step.regime.carried else None)
        truth, counted = (own[..., *region] for own in self._truth(windows, phase, seen))
        # Choosing by the history alone leaves the law of what follows as it is.
        chances = (truth[:, order - 1] > DRY).double().mean((1, 2, 3)).cpu().numpy() + 0.01
        rows = rng.choice(len(windows), self.data.batch, replace=False, p=chances / chances.sum())
        truth, counted, phase = truth[rows], counted[rows], phase[rows]
        if not step.regime.carried:
            return self._score(
                self._forecast(windows[rows], phase, rng, region), truth, counted
            ).mean(), rmse
        if set(step.edges) == {"open"}:  # Turning would move an edge that wraps.
            turns = rng.random(3) < 0.5
            truth, counted = _turned(truth, *turns), _turned(counted, *turns)
        truth = truth * torch.tensor(rng.uniform(*INTENSITIES, (len(truth), 1, 1, 1, 1))).exp().to(
            truth
        )
        return self._score(self._carried(truth, phase, rng, region), truth, counted).mean(), rmse

    def held_out(
        self, windows: Tensor, phase: Tensor, rng: np.random.Generator, seen: Tensor | None
    ) -> Tensor:
        draws = self._forecast(windows, phase, rng, WHOLE)
        return self._score(draws, *self._truth(windows, phase, seen))

    def _truth(self, windows: Tensor, phase: Tensor, seen: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the `windows` as fields, and which of their values count."""
        fields = self.step.fields
        counted = fields.active.expand(*windows.shape[:2], *fields.shape)
        counted = counted if seen is None else counted & (seen > 0).unflatten(2, fields.shape)
        return fields(windows, phase), counted

    def _forecast(
        self,
        windows: Tensor,
        phase: Tensor,
        rng: np.random.Generator,
        region: Region,
        widening: float | None = 1.0,
    ) -> Iterator[Tensor]:
        """Yield fields (DRAWS, 2 * batch, ...) in the `region`, for each lead of the `windows`.

        A `widening` multiplies the noise, and without one the forecast is the Gaussian prior's.
        """
        prior, fields = self.prior, self.step.fields
        history = windows[:, : prior.order].repeat(2, 1, 1)

        def normal(count: int) -> Tensor:
            return normal_like(windows, rng, (2 * DRAWS * len(windows), count))

        for ahead in range(prior.order + 1 - windows.shape[1], 1):
            now = self.data.earlier(phase, ahead).repeat(2, 1)
            climate, scale = (own[:, 0] for own in fields.climate(now))
            if widening is None:
                noise = prior.base.covariance.sample(normal)
                anomalies = prior.linear(history) + noise.unflatten(0, (DRAWS, -1))
                draws = climate + scale * anomalies.unflatten(2, fields.shape)
            else:
                mean, factor = (
                    prior.moments(history, now, region).unflatten(2, fields.shape).unbind(1)
                )
                factor = widening * factor * (scale / fields.deviation).where(fields.active, 0)
                draws = climate + scale * mean + factor * self._noise(mean, rng)
            yield draws[..., *region]
            history = shifted(history, fields.anomalies(draws[0], climate, scale))

    def _carried(
        self, truth: Tensor, phase: Tensor, rng: np.random.Generator, region: Region
    ) -> Iterator[Tensor]:
        """Do as `_forecast` does, from the `truth` in the `region` alone, which may be turned."""
        order = self.prior.order
        history = truth[:, order - MOTION_FRAMES : order]
        for lead in range(order, truth.shape[1]):
            mean, factor = self.step.carried(history, phase[:1], region)
            if lead == order:  # The two members share the law of their first step.
                mean, factor, history = (torch.cat([own, own]) for own in (mean, factor, history))
            yield (draws := mean + factor * self._noise(mean, rng))
            history = shifted(history, draws[0])

    def _noise(self, like: Tensor, rng: np.random.Generator) -> Tensor:
        """Draw (DRAWS, *like.shape), with the linear error's size and the learned spectrum."""
        white = normal_like(like, rng, (1 + len(NOISE_WIDTHS), DRAWS, *like.shape))
        # Wrapping keeps the variance the same up to the edges.
        edges, parts = edges_of((True, True)), [white[0]]
        impulse = F.pad(like.new_ones(1, 1), (0, like.shape[-1] - 1, 0, like.shape[-2] - 1))
        for own, width in zip(white[1:], NOISE_WIDTHS, strict=True):
            parts.append(smoothed(own, width, edges) / smoothed(impulse, width, edges).norm())
        noise = torch.tensordot(self.step.noise_shares.sqrt(), torch.stack(parts), 1)
        return self.step.fields.typical(self.step.error) * noise

    def _score(self, forecast: Iterable[Tensor], truth: Tensor, counted: Tensor) -> Tensor:
        """Return the mean score over the leads, as (batch, variables)."""
        scores = []
        for lead, draws in enumerate(forecast, self.prior.order):
            inside = counted[:, lead]
            members, target = (
                draws.clamp_min(0) * torch.cat([inside, inside]),
                truth[None, :, lead].clamp_min(0) * inside,
            )
            for view, weight in self._views():
                first, second = view(members).chunk(2, 1)
                apart = ((first - second).abs() + (first - second.flip(0)).abs()) / 2
                misses = (first - view(target)).abs() + (second - view(target)).abs()
                scores.append(weight * (misses - apart).mean((0, 3, 4)) / 2)
        return torch.stack(scores).sum(0) / (truth.shape[1] - self.prior.order)

    def _views(self) -> Iterator[tuple[Callable[[Tensor], Tensor], float]]:
        """Yield each view and its weight: whether it rains and how much, in cells and in areas."""

        def wet(fields: Tensor) -> Tensor:
            return (3 * fields).tanh()

        def in_blocks(fields: Tensor, side: int) -> Tensor:
            means = F.avg_pool2d(fields.flatten(0, 1), side, ceil_mode=True)
            return means.unflatten(0, fields.shape[:2])

        yield wet, 0.5
        yield torch.asinh, 1.0
        yield (lambda fields: (fields + 1e-6) ** (1 / self.power)), 0.25
        yield (lambda fields: in_blocks(fields.asinh(), 4)), 1.0
        yield (lambda fields: in_blocks(wet(fields), 16)), 1.5
        yield (lambda fields: in_blocks((fields - HEAVY).relu(), 16)), 3.0

    def calibrate(self) -> float:
        """Set Q, at the size that scores best when held out. Return that over the base's score."""
        data, prior, fields = self.data, self.prior, self.step.fields
        batches = list(data.sweep(data.held_out, self.held_out_length, 24 * data.batch))

        def score(widening: float | None) -> float:
            rng, total = np.random.default_rng(0), 0.0
            for batch in batches:
                draws = self._forecast(*batch, rng, WHOLE, widening)
                total += float(self._score(draws, *self._truth(*batch, None)).sum())
            return total

        # A few held-out storms must not overrule all that were trained on for a slight gain.
        scores = {widening: score(widening) for widening in WIDENINGS}
        widening = min(scores, key=lambda own: scores[own] * (1 + SLIGHT_GAIN * (own != 1)))
        self._keep_the_amount(widening)
        ratio = score(widening) / max(score(None), 1e-30)
        if ratio < 1:
            size = widening * fields.typical(self.step.error) / fields.deviation
            prior.set_covariance(
                self._correlation(batches).scaled(size.where(fields.active, 0).flatten())
            )
        return ratio

    def _keep_the_amount(self, widening: float) -> None:
        """Set the rate of growth at which long forecasts have as much rain as the record.

        The CRPS hardly notices a few percent a step, but they add up. The drift sets in only once
        the history is all the network's own, so these forecasts are longer than those trained on.
        """
        data, order, growth = self.data, self.prior.order, self.step.growth
        lengths = (order + DRIFT_LEADS, self.held_out_length)
        length = next(own for own in lengths if len(data.training().ends(own)))

        def amount(fields: Tensor) -> Tensor:
            inside = fields.clamp_min(0) * self.step.fields.active
            return (inside ** (1 / self.power)).sum((0, 1, 3, 4))[:, None, None]

        def log_bias(trial: float) -> Tensor:
            rng, totals = np.random.default_rng(0), growth.new_zeros(2, *growth.shape)
            growth.fill_(trial)
            # The few held-out storms would give a far less certain rate.
            for batch in data.sweep(data.training(), length, 24 * data.batch):
                totals[1] += amount(self.step.fields(*batch)[:, order:])
                for draws in self._forecast(*batch, rng, WHOLE, widening):
                    totals[0] += amount(draws) / (2 * DRAWS)
            return (totals[0] / totals[1]).log()

        without, with_trial = log_bias(0), log_bias(TRIAL_GROWTH)
        growth.copy_((TRIAL_GROWTH * without / (without - with_trial)).nan_to_num(0, 0, 0))

    def _correlation(self, batches: list[tuple[Tensor, Tensor]]) -> Covariance:
        """Return the noise that was trained on, with the variables related as their changes are."""
        geometry, fields = self.data.geometry, self.step.fields
        changes = torch.cat([fields(*own).diff(dim=1).flatten(0, 1) for own in batches])
        series = F.normalize(changes.transpose(0, 1).flatten(1).double()).cpu()
        related = series @ series.T + 1e-6 * torch.eye(len(series))
        mixing = F.normalize(torch.linalg.cholesky(related)).float()
        lengths = [0, *(math.sqrt(2) * width * geometry.spacing for width in NOISE_WIDTHS)]
        levels = [
            Separable(*bumps(geometry, length), share**0.5 * mixing, torch.ones(geometry.size))
            for length, share in zip(lengths, self.step.noise_shares.tolist(), strict=True)
        ]
        return Covariance(levels, torch.zeros(geometry.size)).to(self.data.device)


def _turned(fields: Tensor, rows: bool, columns: bool, swap: bool) -> Tensor:
    fields = fields.flip([axis for axis, flipped in ((-2, rows), (-1, columns)) if flipped])
    return fields.mT if swap else fields

"""The seasonal and daily cycle of the mean, and the seasonal cycle of the variance."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xguard.priors.anamorphosis import anamorphosis, inverse_anamorphosis
from xguard.priors.forced_response import Response
from xguard.priors.frames import FOLDS, WORKSPACE, Frames, pieces
from xguard.priors.linear_systems import invert, solve
from xguard.priors.trend import Trend

ANNUAL_ORDERS = 3
# The standard deviation varies over the year by at most this share of its mean.
LARGEST_SWING = 0.6
SWING_RIDGE = (0, 0.08, 0.08)
# Each pair is a ridge on the first annual harmonic, and its growth with each further one. None is
# zero, because free harmonics fitted to part of a year are wild in the rest.
RIDGES = ((1e-3, 1), (1e-3, 10), (1e-3, 100), (1e-3, 1e4), (1e-2, 1e4), (0.1, 1e4), (1e4, 1))
# This share of a block is left out on either side of a held-out one. A cold month spans both, and
# would otherwise pass for part of the cycle.
MARGIN = 0.6


def harmonics(fraction: Tensor, orders: int) -> Tensor:
    """Return 1, cos, sin, cos 2, sin 2, ... of a fraction of a cycle, as (..., 1 + 2 * orders)."""
    if not orders:
        return torch.ones_like(fraction)[..., None]
    angle = 2 * math.pi * fraction
    waves = [f(k * angle) for k in range(1, orders + 1) for f in (torch.cos, torch.sin)]
    return torch.stack([torch.ones_like(angle), *waves], -1)


def _design(phase: Tensor, annual: int, daily: int) -> Tensor:
    year, day = harmonics(phase[..., 0].double(), annual), harmonics(phase[..., 1].double(), daily)
    return (year[..., None] * day[..., None, :]).flatten(-2)


class Climatology(nn.Module):
    """The map x = mean(t) + scale(t) z, between the record's units and standardised anomalies z.

    `cycle` is (annual terms, daily terms, state) and `deviation` (annual terms, state). The mean is
    NaN outside the domain; the scale is zero there and for constants. With `bounds`, both apply
    after the anamorphosis. A phase may hold the `response` to forcings after its two columns.
    """

    bounds: Tensor | None

    def __init__(
        self,
        cycle: Tensor,
        deviation: Tensor,
        bounds: Tensor | None = None,
        response: Response | None = None,
        trend: Trend | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("bounds", bounds)
        self.response, self.trend = response, trend
        self.cycle = nn.Buffer(cycle)
        self.deviation = nn.Buffer(deviation)
        self.annual, self.daily = cycle.shape[0] // 2, cycle.shape[1] // 2

    @property
    def domain(self) -> Tensor:
        return self.cycle[0, 0].isfinite()

    def mean(self, phase: Tensor) -> Tensor:
        cycle = _design(phase, self.annual, self.daily) @ self.cycle.flatten(0, 1)
        cycle = cycle + self.trend(phase) if self.trend else cycle
        return cycle + phase[..., 2 : 2 + cycle.shape[-1]] if phase.shape[-1] > 2 else cycle

    def forced(self, phase: Tensor, drivers: Tensor | None) -> Tensor:
        """Append the response to these `drivers` to `phase` (frames, 2)."""
        return torch.cat([phase, self.response(drivers)], 1) if self.response else phase

    def scale(self, phase: Tensor) -> Tensor:
        return _design(phase, len(self.deviation) // 2, 0) @ self.deviation

    def encode(self, values: Tensor, phase: Tensor) -> Tensor:
        """Return the anomalies of `values` (..., frames, state) at `phase` (frames, 2)."""
        scale, values = self.scale(phase), anamorphosis(values, self.bounds)
        return torch.where(scale > 0, (values - self.mean(phase)) / scale, 0).float()

    def decode(self, anomalies: Tensor, phase: Tensor) -> Tensor:
        return inverse_anamorphosis(self.mean(phase) + self.scale(phase) * anomalies, self.bounds)

    def converted(self, factor: Tensor, offset: Tensor) -> Climatology:
        """Return the climatology of `factor * x + offset`, as in other units."""
        bounds, response = self.bounds, self.response
        if bounds is not None:
            power, bounds = bounds[2], torch.cat([bounds[:2] * factor + offset, bounds[2:]])
            factor, offset = factor**power, offset * (power == 1)
        if response:
            response = Response(response.weights * factor, response.centre)
        cycle = self.cycle * factor
        cycle[0, 0] += offset
        trend = self.trend and Trend(self.trend.slope * factor, self.trend.centre)
        return Climatology(cycle, self.deviation * factor, bounds, response, trend)

    def standardise(self, frames: Frames, *, keep_drivers: bool = False) -> Frames:
        """Turn `frames` into anomalies, with NaN in any holes."""
        anomalies = torch.empty(frames.values.shape)
        for rows in pieces(torch.arange(len(frames)), anomalies.shape[1]):
            drivers = None if frames.drivers is None else frames.drivers[rows]
            phase = self.forced(frames.phase[rows], drivers)
            anomalies[rows] = self.encode(frames.values[rows], phase)
        return frames.replacing(values=anomalies, drivers=frames.drivers if keep_drivers else None)

    def season(self, phase: Tensor) -> Tensor:
        """Say where `phase` lies in the cycles that the record has, as inputs for a network."""
        year = harmonics(phase[:, 0], min(self.annual, 1))[:, 1:]
        return torch.cat([year, harmonics(phase[:, 1], min(self.daily, 1))[:, 1:]], 1).float()


@dataclass(frozen=True)
class ClimateFit:
    """A `climatology`, with what is known of its error.

    A variable's `held_out_ratio` says how much larger its anomalies are in other data. `precision`
    (variables, terms, terms) is that of the cycle's terms, under unit white noise.
    """

    climatology: Climatology
    held_out_ratio: Tensor
    precision: Tensor

    @property
    def posterior(self) -> Tensor:
        """The covariance of the annual terms alone."""
        slow = slice(None, None, 1 + 2 * self.climatology.daily)
        return invert(self.precision[:, slow, slow])

    def extended(self, frames: Frames, more: Iterable[Frames]) -> ClimateFit:
        """Refit to `more` complete frames as well as to the `frames` that this was fitted to."""
        old, loads = self.climatology, iter(more)
        if (second := next(loads, None)) is None:
            return self
        # Each sum is also weighted by the first annual harmonics, for the variance's cycle.
        cycle, weights = old.cycle.flatten(0, 1), len(old.deviation)
        grams = cycle.new_zeros(weights, len(cycle), len(cycle))
        crosses, squares = cycle.new_zeros(weights, *cycle.shape), torch.zeros_like(old.deviation)
        for load in chain([frames, second], loads):
            design = _design(load.phase, old.annual, old.daily)
            seasons = _design(load.phase, min(old.annual, 1), 0).T
            grams += (weighted := seasons[:, None] * design.T) @ design
            width = max(1, WORKSPACE // (4 * len(load)))
            for own in (slice(i, i + width) for i in range(0, cycle.shape[1], width)):
                anomalies = load.values[:, own] - design @ cycle[:, own]
                crosses[..., own] += weighted @ anomalies
                squares[:, own] += seasons @ anomalies**2

        design = _design(frames.phase, old.annual, old.daily)
        precision, count = self.precision + grams[0] - design.T @ design, float(grams[0, 0, 0])
        totals = (crosses[0] + grams[0] @ cycle).unflatten(1, (len(precision), -1)).transpose(0, 1)
        change = solve(precision, totals).transpose(0, 1).flatten(1) - cycle
        change[:, squares[0] == 0] = 0
        squares += (change * (grams @ change - 2 * crosses)).sum(1)
        years = grams[:, 0, :: 1 + 2 * old.daily][:, : len(grams)]
        variance = solve(years + count * torch.tensor(SWING_RIDGE[: len(years)]).diag(), squares)
        # A standard deviation swings half as far as its square does.
        shape = _swing(torch.cat([2 * variance[:1], variance[1:]]))
        deviation = shape * (squares[0].clamp_min(0) / (shape * (years @ shape)).sum(0)).sqrt()
        climatology = Climatology((cycle + change).view_as(old.cycle), deviation.nan_to_num())
        ratio = 1 + (self.held_out_ratio - 1) * len(frames) / count
        return ClimateFit(climatology, ratio, precision)


def fit_climatology(
    frames: Frames, variables: int, *, annual: bool, daily: int, homogeneous: bool
) -> ClimateFit:
    """Regress on harmonics, with a ridge that is cross-validated for each variable.

    `frames` are complete. `daily` is the number of harmonics of the day. A `homogeneous` system
    gets one climatology for all cells.
    """
    orders = ANNUAL_ORDERS if annual else 0
    design = _design(frames.phase, orders, daily)
    order = ((torch.arange(1 + 2 * orders) + 1) // 2).repeat_interleave(1 + 2 * daily).double()
    penalties = [torch.where(order > 0, a * b ** (order - 1), 1e-6) for a, b in RIDGES]
    for penalty in penalties:
        penalty[0] = 0
    seasons = _design(frames.phase, min(orders, 1), 0)

    cycles, deviations, held_out_ratio, precisions = [], [], [], []
    for values in frames.values.chunk(variables, 1):
        inside = values[0].isfinite().nonzero()[:, 0]
        probe = values[:, inside[:: max(1, len(inside) // 256)]].double()
        penalty, ratio = _best_penalty(design, probe, frames, penalties)
        smoother = _smoother(design, penalty)
        precisions.append(_precision(design, penalty))
        held_out_ratio.append(1.0 if homogeneous else min(ratio, 3.0))
        cycle = torch.full((design.shape[1], values.shape[1]), torch.nan, dtype=torch.float64)
        deviation = torch.zeros(seasons.shape[1], values.shape[1], dtype=torch.float64)
        for cells in pieces(inside, len(frames)):
            columns = values[:, cells].double()
            cycle[:, cells] = smoother @ columns
        if homogeneous:
            cycle[:] = cycle.mean(1, keepdim=True)
        for cells in pieces(inside, len(frames)):
            columns = values[:, cells].double()
            constant = (columns == columns[0]).all(0)
            deviation[:, cells] = _deviation(columns - design @ cycle[:, cells], seasons)
            deviation[:, cells[constant]] = 0
            cycle[:, cells[constant]] = 0
            cycle[0, cells[constant]] = columns[0, constant]
        if homogeneous:
            deviation[:] = deviation.mean(1, keepdim=True)
        cycles.append(cycle.view(1 + 2 * orders, 1 + 2 * daily, -1))
        deviations.append(deviation)
    climatology = Climatology(torch.cat(cycles, -1), torch.cat(deviations, -1))
    return ClimateFit(climatology, torch.tensor(held_out_ratio), torch.stack(precisions))


def plain_cycles(phase: Tensor, *, annual: bool, daily: int) -> tuple[Tensor, Tensor]:
    """Return a design matrix of a few harmonics and its smoother, to use before the real fit."""
    design = _design(phase, 2 * annual, daily)
    return design, _smoother(design, 1e-3 * (torch.arange(design.shape[1]) > 0).double())


def _precision(design: Tensor, penalty: Tensor) -> Tensor:
    return design.T @ design + len(design) * penalty.diag()


def _smoother(design: Tensor, penalty: Tensor) -> Tensor:
    """Return the matrix that takes a time series to its ridge coefficients."""
    return solve(_precision(design, penalty), design.T)


def _best_penalty(
    design: Tensor, values: Tensor, frames: Frames, penalties: list[Tensor]
) -> tuple[Tensor, float]:
    """Choose a penalty by cross-validation, and return it with its held-out ratio of RMSE."""
    fold = frames.fold
    margin = int(MARGIN * len(frames) / len(frames.block.unique()))

    def held_out_error(penalty: Tensor, margin: int = 0) -> float:
        error = 0.0
        for held in (fold == k for k in fold.unique()):
            far = F.max_pool1d(held[None].float(), 2 * margin + 1, 1, margin)[0] == 0
            fitted = design[held] @ (_smoother(design[far], penalty) @ values[far])
            error += float((values[held] - fitted).square().sum())
        return error

    choice = penalties[0]
    if design.shape[1] > 1:
        choice = min(penalties, key=lambda penalty: held_out_error(penalty, margin))
    smoother = _smoother(design, choice)
    in_sample = float((values - design @ (smoother @ values)).square().sum())
    return choice, math.sqrt(held_out_error(choice) / in_sample) if in_sample else 1.0


def _deviation(anomalies: Tensor, seasons: Tensor) -> Tensor:
    """Regress the standard deviation on `seasons`."""
    ridge = torch.tensor(SWING_RIDGE[: seasons.shape[1]])
    shape = _swing(_smoother(seasons, ridge) @ anomalies.abs())
    return shape * (anomalies / (seasons @ shape)).square().mean(0).sqrt()


def _swing(terms: Tensor) -> Tensor:
    """Scale the annual `terms` of a size to a mean of one, and keep it well above zero all year."""
    shape = terms / terms[0].clamp_min(1e-300)
    shape[0] = 1
    shape[1:] *= (LARGEST_SWING / shape[1:].norm(dim=0)).clamp_max(1)
    return shape


def is_homogeneous(frames: Frames, variables: int) -> bool:
    """Test whether every cell has the same mean and mean square, to within sampling noise.

    This is an analysis of variance between folds. Pooling such cells matters, because estimates for
    single cells carry noise that a convolutional network cannot undo.
    """
    if not bool(frames.values[0].isfinite().all()):
        return False
    fold = frames.fold
    for values in frames.values.chunk(variables, 1):
        centre = values.mean()
        for power in (1, 2):
            maps = torch.stack(
                [((values[fold == k] - centre) ** power).mean(0) for k in range(FOLDS)]
            )
            maps = (maps - maps.mean(1, keepdim=True)).double()
            if not FOLDS * maps.mean(0).square().mean() < 5 * maps.var(0).mean():
                return False
    return True

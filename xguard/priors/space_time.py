"""A covariance in space and time whose weights are fitted by marginal likelihood.

    k = Σ_m Σ_j w_mj ρ_m^|Δt| K_j + noise

The K_j are a nugget, a Gaussian for each octave of distance, a constant, and for each covariate a
slope that is the same everywhere and one that varies. Each has its own mix of persistences ρ_m, so
large scales may last longer than small ones.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from xguard.grid.geometry import nearest
from xguard.priors.multiscale import (
    FINEST,
    LEAST_WHITE,
    NEGLIGIBLE,
    SAMPLE,
    likeliest_weights,
    round_one_cell,
    squared_distances,
)

PERSISTENCES = (0.0, 0.5, 0.85, 0.97)  # These are correlations one step apart.
SAMPLES, MOST_SAMPLED = 192, 2**14
FEWER = 3  # Samples from different frames are independent, so a third as many say as much.
SAME_PLACE = 1e-3  # Places are one if they are nearer than this share of the finest length.
MOST_OCTAVES = 16
PROBE = 0.15  # The likelihood of an anisotropy is probed this far either side.


@dataclass(frozen=True)
class Sites:
    """Places and times. Each row of `table` holds a position of so many `dimensions`, a step, the
    variance of the measurement's error, and standardised covariates."""

    table: Tensor
    dimensions: int

    @classmethod
    def of(cls, points: Tensor, covariates: Tensor) -> Sites:
        table = torch.cat([points, points.new_zeros(len(points), 2), covariates], 1)
        return cls(table.double(), points.shape[1])

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: Tensor) -> Sites:
        return replace(self, table=self.table[rows])

    def __add__(self, other: Sites) -> Sites:
        return replace(self, table=torch.cat([self.table, other.table]))

    @property
    def points(self) -> Tensor:
        return self.table[..., : self.dimensions]

    @property
    def steps(self) -> Tensor:
        return self.table[..., self.dimensions]

    @property
    def noise(self) -> Tensor:
        return self.table[..., self.dimensions + 1]

    @property
    def covariates(self) -> Tensor:
        return self.table[..., self.dimensions + 2 :]

    def having(self, *, steps: Tensor | None = None, noise: Tensor | None = None) -> Sites:
        other = replace(self, table=self.table.clone())
        other.steps.copy_(self.steps if steps is None else steps)
        other.noise.copy_(self.noise if noise is None else noise)
        return other


@dataclass(frozen=True)
class SpaceTime:
    """The `weights` (persistences, terms) of a covariance whose lengths double from `finest` on.

    Distances are those of points times the matrix `metric`, which stretches one direction. When
    neighbours are sought, one step counts as a distance of `speed`.
    """

    weights: Tensor
    finest: float
    octaves: int
    metric: Tensor
    speed: float = 0.0

    def __call__(self, sites: Sites) -> Tensor:
        """Return the covariance matrices of `sites` (..., count)."""
        weights = self.weights * (self.weights > NEGLIGIBLE**2 * self.weights.sum())
        parts = sites.table.new_zeros(len(weights), *sites.steps.shape, sites.steps.shape[-1])
        for term, column in zip(self._in_space(sites), weights.T.tolist(), strict=True):
            for part, weight in zip(parts, column, strict=True):
                if weight:
                    part.add_(term, alpha=weight)
        total = (parts * self._in_time(sites)).sum(0) if self.speed else parts[0]
        floor = LEAST_WHITE * float(self.weights[:, : self.octaves + 1].sum()) + 1e-30
        total.diagonal(dim1=-2, dim2=-1).add_(sites.noise + floor)
        return total

    def positions(self, sites: Sites) -> Tensor:
        """Return points among which the nearest are about the best correlated."""
        points = sites.points @ self.metric
        return torch.cat([points, self.speed * sites.steps[:, None]], 1) if self.speed else points

    def _in_space(self, sites: Sites) -> Iterator[Tensor]:
        """Yield each K_j. A term is overwritten by the next, to stay in the processor's cache."""
        squared = squared_distances(sites.points @ self.metric) / self.finest**2
        yield (squared < SAME_PLACE**2).double()
        term = squared.mul_(-0.5 / 4 ** (self.octaves - 1)).exp_()
        regional = term**16
        for _ in range(self.octaves):
            yield term
            # Halving the length raises a Gaussian to the fourth power. The floor avoids subnormal
            # numbers, which are slow.
            term.clamp_min_(1e-30).square_().square_()
        yield term.fill_(1)
        for covariate in sites.covariates.unbind(-1):
            yield (slope := covariate[..., None] * covariate[..., None, :])
            yield slope.mul_(regional)

    def _in_time(self, sites: Sites) -> Tensor:
        lags = (sites.steps[..., None] - sites.steps[..., None, :]).abs().long()
        return serial_correlations(torch.arange(int(lags.numpy().max(initial=0)) + 1))[:, lags]

    def fitted(self, samples: Sites, values: Tensor, real: Tensor) -> SpaceTime:
        """Maximise the likelihood of independent `samples` (samples, count), where `real`."""
        pairs = real[:, :, None] & real[:, None]
        terms = torch.stack([term * pairs for term in self._in_space(samples)])
        if self.speed:
            terms = (self._in_time(samples)[:, None] * terms).flatten(0, 1)
        values = values.double().where(real, 0)
        first = torch.full((len(terms),), float(values[real].square().mean()) / len(terms))
        fixed = torch.diag_embed(samples.noise.where(real, 1))
        if first.any():
            first = likeliest_weights(
                terms, values[..., None] * values[:, None], first.double(), fixed
            )
        return replace(
            self, weights=first.double().view(len(PERSISTENCES) if self.speed else 1, -1)
        )


def _with_anisotropy(kernel: SpaceTime, samples: Sites, values: Tensor, distinct: int) -> SpaceTime:
    """Stretch the plane of the `samples`, of so many `distinct` places, if that is likelier.

    The metric is the exponential of [[a, b], [b, -a]]. Newton's steps find the mode of (a, b) under
    a standard normal prior, and it is kept if it passes the Bayesian information criterion.
    """
    real, points = values.isfinite(), samples.points.flatten(0, 1)
    if samples.dimensions < 2 or not bool(kernel.weights.any()):
        return kernel
    plane = torch.linalg.eigh(points.T.cov())[1][:, -2:]
    known, pairs = values.double().nan_to_num()[..., None], real[:, :, None] & real[:, None]

    def stretched(a: float, b: float) -> SpaceTime:
        stretch = plane @ plane.new_tensor([[a, b], [b, -a]]) @ plane.T
        return replace(kernel, metric=torch.linalg.matrix_exp(stretch))

    def cost(a: float, b: float) -> float:
        root = torch.linalg.cholesky(stretched(a, b)(samples) * pairs + (~real).diag_embed())
        white = torch.linalg.solve_triangular(root, known, upper=False)
        total = white.square().sum() / 2 + root.diagonal(dim1=1, dim2=2).log().sum()
        return float(total) * min(1, distinct / int(real.sum())) + (a**2 + b**2) / 2

    best, plain = [0.0, 0.0], cost(0, 0)
    for axis in (0, 1, 0, 1):
        trials = (np.add(best, np.eye(2)[axis] * h) for h in (-PROBE, 0, PROBE))
        low, middle, high = (cost(*trial) for trial in trials)
        curvature = max(low + high - 2 * middle, abs(high - low) / 4, 1e-12)
        best[axis] -= PROBE * (high - low) / (2 * curvature)
    if plain - cost(*best) < math.log(distinct):
        return kernel
    return stretched(*best).fitted(samples, values, real)


def serial_correlations(lags: Tensor) -> Tensor:
    """Return ρ^lag for each of the PERSISTENCES, along a new first axis."""
    rho = torch.tensor(PERSISTENCES, dtype=torch.float64).view(-1, *[1] * lags.ndim)
    return (rho**lags).clamp_min(1e-30)


def _unfitted(points: Tensor) -> tuple[SpaceTime, float]:
    """Choose the lengths that these distinct `points` resolve, and give their usual spacing."""
    every = torch.arange(len(points))
    probes = every[:: 1 + len(points) // MOST_SAMPLED]
    gaps = (points[nearest(points, every, probes, 2)[:, 1]] - points[probes]).norm(dim=1)
    extent = float((points.amax(0) - points.amin(0)).norm())
    finest = max(FINEST * float(gaps.quantile(0.1)), extent / 2**MOST_OCTAVES)
    octaves = max(1, math.ceil(math.log2(extent / finest)) + 1)
    return SpaceTime(torch.empty(0), finest, octaves, torch.eye(points.shape[1]).double()), float(
        gaps.median()
    )


def fit_in_space(sites: Sites, fields: Tensor) -> SpaceTime:
    """Fit a covariance in space to `fields` (frames, sites), which have mean zero or are NaN."""
    generator, seen = torch.Generator().manual_seed(0), fields.isfinite()
    frames = seen.any(1).nonzero()[:, 0]
    # More samples than this would only repeat the values.
    count = min(
        SAMPLES // min(FEWER, len(frames)),
        len(frames) * (1 if len(sites) <= SAMPLE else 4 * len(sites) // SAMPLE),
    )
    frames = frames[torch.linspace(0, len(frames) - 1, count).round().long()]
    points = (sites.points - sites.points[0]).float()
    cells = torch.stack([round_one_cell(points, seen[i], SAMPLE, generator) for i in frames])
    values = fields[frames[:, None], cells]
    kernel = _unfitted(sites.points)[0].fitted(sites[cells], values, values.isfinite())
    # More frames tell of the same pairs of places, so they add little to a direction's evidence.
    return _with_anisotropy(kernel, sites[cells], values, len(sites))


def fit_in_space_and_time(sites: Sites, values: Tensor) -> SpaceTime:
    """Fit to `values` with mean zero, at `sites` that are in order of time."""
    generator = torch.Generator().manual_seed(0)
    kernel, spacing = _unfitted(sites.points[:: 1 + len(sites) // 2**18].unique(dim=0))
    kernel, samples = replace(kernel, speed=spacing), []
    points, size = kernel.positions(sites).float(), min(len(sites), MOST_SAMPLED)
    for first in torch.randint(
        len(sites) - size + 1, (SAMPLES // FEWER,), generator=generator
    ).tolist():
        own = points[first : first + size]
        samples.append(first + round_one_cell(own, torch.ones(size).bool(), SAMPLE, generator))
    rows = torch.stack(samples)
    kernel = kernel.fitted(sites[rows], values[rows], torch.ones_like(rows).bool())

    # A step counts as far as the distance over which a value changes as much, leaving out nuggets.
    smooth = kernel.weights[:, 1 : kernel.octaves + 1]
    lengths = kernel.finest * 2.0 ** torch.arange(kernel.octaves - 1, -1, -1)
    in_space = (smooth.sum(0) * (-0.5 * (lengths[:, None] / lengths) ** 2).exp()).sum(1)
    later = smooth.sum(1) @ serial_correlations(torch.tensor(1))
    return replace(kernel, speed=max([spacing, *lengths[in_space > later].tolist()]))

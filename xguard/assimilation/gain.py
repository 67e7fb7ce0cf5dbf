"""The localised Kalman gain, from observations of the next frame to it and to earlier frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from xguard.assimilation import linalg
from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import (
    CovarianceSum,
    ObservedCovariance,
    ProjectedCovariance,
    cholesky,
    solve,
)
from xguard.assimilation.reduced_rank import ProjectedModes
from xguard.grid.geometry import Geometry
from xguard.grid.tiling import Tiling, tile
from xguard.priors.covariance import Normal, observed_through
from xguard.priors.covariance_levels import FactorRows, Patches
from xguard.priors.frames import pieces

MOST_LENGTHS = 6
LAYERS = (3, 6, 12)
FEWEST_MEMBERS = 5  # Fewer members give no usable sample covariance.

_tilings: WeakKeyDictionary[Geometry, dict[float, Tiling]] = WeakKeyDictionary()


def tiling_of(geometry: Geometry, length: float) -> Tiling:
    known = _tilings.setdefault(geometry, {})
    if length not in known:
        known[length] = tile(geometry, length)
    return known[length]


def candidate_tilings(geometry: Geometry) -> list[Tiling]:
    """Return the localisations to choose from: none, then ever tighter ones."""
    lengths = geometry.lengths(2)
    del lengths[1:2]  # A length as great as the grid's own is no different from none.
    return [tiling_of(geometry, length) for length in lengths[:MOST_LENGTHS]]


def candidate_layers(geometry: Geometry) -> list[Tensor]:
    """Return the localisations in the vertical: none, then ever more overlapping layers.

    Each is (channels, layers), and the squares in a row sum to one. A variable that has no levels
    is in all layers alike.
    """
    device, counts = geometry.points.device, geometry.levels or [1] * geometry.variables
    heights = torch.cat([torch.arange(count) / (count - 1) for count in counts])[:, None]
    candidates = [torch.ones_like(heights)]
    for count in (count for count in LAYERS if count < max(counts)):
        distance = (heights * (count - 1) - torch.arange(count)).abs()
        shares = (math.pi / 2 * distance).cos() * (distance < 1)
        candidates.append(shares.nan_to_num(count**-0.5))
    return [layers.to(device) for layers in candidates]


class Localisation(NamedTuple):
    """The `tiling` of the cells, and the `layers` of the channels; see `candidate_layers`."""

    tiling: Tiling
    layers: Tensor


class SampledCovariance(ObservedCovariance):
    """A P Aᵀ, for the localised sample covariance P of `members` (members, frames, state).

    Each tile has its own combination of the members, as in a local ensemble transform filter. Only
    what is observed is gathered by tile, so the cost hardly grows with variables or frames.
    """

    def __init__(self, likelihood: Likelihood, members: Tensor, localisation: Localisation) -> None:
        tiling, layers = localisation
        values = members.flatten(1).index_select(1, likelihood.columns).T
        anomalies = (values - values.mean(1, keepdim=True)) / math.sqrt(len(members) - 1)
        tiles, weights = (own[likelihood.columns % tiling.cells] for own in tiling.by_cell)
        weights = (
            weights[..., None] * layers[likelihood.columns // tiling.cells % len(layers), None]
        )
        entry, slot, layer = weights.nonzero().T
        number = layer * len(tiling.index) + tiles[entry, slot]
        touched = FactorRows(entry, number, weights[entry, slot, layer], entry, anomalies)
        self.likelihood, self.localisation = likelihood, localisation
        self.observed = observed_through(
            [touched], likelihood.rows, likelihood.weights, len(likelihood)
        )

    def increments(self, weights: Tensor, frames: Sequence[Tensor]) -> Tensor:
        """Return P Aᵀ w for each of `frames` (members, state), as (frames, batch, state)."""
        (tiling, layers), members = self.localisation, len(frames[0])
        shape = layers.shape[1], len(tiling.index), members, len(weights)
        transforms, table = frames[0].new_zeros(shape), weights.T.contiguous()
        table = table.float() if len(table) > linalg.DIRECT_LIMIT else table
        for level in self.observed.patches:
            assert isinstance(level, Patches)
            projected = level.project(table).view(-1, *shape[2:]) / math.sqrt(members - 1)
            transforms.flatten(0, 1)[level.tiles] = projected.float()
        if shape[:2] == (1, 1):
            return torch.stack([transforms[0, 0].T @ (own - own.mean(0)) for own in frames])
        fields = [frame.view(members, len(layers), -1) for frame in frames]
        return _transformed(fields, transforms, self.localisation).flatten(2)


def _transformed(fields: list[Tensor], transforms: Tensor, localisation: Localisation) -> Tensor:
    """Mix the anomalies of each of `fields` (members, channels, cells), a few cells at a time.

    `transforms` is (layers, tiles, members, batch). Returns (frames, batch, channels, cells).
    """
    (tiles, shares), layers = localisation.tiling.by_cell, localisation.layers
    members, batch = transforms.shape[2:]
    changes = fields[0].new_zeros(len(fields), batch, *fields[0].shape[1:])
    channels = [own.nonzero()[:, 0] for own in layers.T] if len(transforms) > 1 else []
    reached = (transforms.any((0, 2, 3))[tiles] & (shares > 0)).any(1).nonzero()[:, 0]
    for own in pieces(reached, 4 * members * max(batch, len(fields) * len(layers))):
        values = torch.stack([field.index_select(2, own) for field in fields])
        anomalies = (values - values.mean(1, keepdim=True)).permute(3, 2, 0, 1).contiguous()
        local = (
            F.embedding_bag(
                tiles[own], layer.flatten(1), mode="sum", per_sample_weights=shares[own]
            ).view(len(own), members, batch)
            for layer in transforms
        )
        if channels:
            total = anomalies.new_zeros(*anomalies.shape[:3], batch)
            for transform, weight, inside in zip(local, layers.T, channels, strict=True):
                within = anomalies[:, inside] * weight[inside, None, None]
                mixed = (within.flatten(1, 2) @ transform).unflatten(1, within.shape[1:3])
                total.index_add_(1, inside, mixed)
        else:
            total = (anomalies.flatten(1, 2) @ next(local)).unflatten(1, anomalies.shape[1:3])
        changes[..., own] = total.permute(2, 3, 1, 0)
    return changes


@dataclass(frozen=True)
class Gain:
    """K = P Aᵀ (A P Aᵀ + N)⁻¹, where N = R + A Q Aᵀ is the `noise`.

    P takes a `share` from the ensemble's `sampled` covariance, and the rest from the reduced-rank
    filter's `exact` one.
    """

    noise: ProjectedCovariance
    sampled: SampledCovariance | None
    exact: ProjectedModes | None
    share: float

    @classmethod
    def of(
        cls,
        likelihood: Likelihood,
        forecast: Tensor,
        noise: ProjectedCovariance,
        localisation: Localisation,
        exact: ProjectedModes | None = None,
        share: float = 1.0,
    ) -> Gain:
        """Build the gain. `forecast` (members, frames, state) runs from the latest frame back."""
        sampled = SampledCovariance(likelihood, forecast, localisation) if share else None
        return cls(noise, sampled, exact if share < 1 else None, share)

    @property
    def terms(self) -> CovarianceSum:
        parts = (1.0, self.noise), (self.share, self.sampled), (1 - self.share, self.exact)
        return [(weight, term) for weight, term in parts if term]

    def weights(self, innovation: Tensor, normal: Normal) -> Tensor:
        """Return w (members, count), such that adding P Aᵀ w gives the posterior's mean and spread.

        With few members or very many observations, the observations are perturbed instead.
        """
        many = len(innovation) >= FEWEST_MEMBERS
        if not many or innovation.shape[1] > linalg.DIRECT_LIMIT:
            errors = self.noise.errors(normal)
            return solve(self.terms, innovation + errors - many * errors.mean(0))
        # This is the square-root update of Andrews (1968), which needs no perturbations.
        total, error = cholesky(self.terms), self.noise.root
        centre = innovation.double().mean(0, keepdim=True)
        whitened = _left_divide(total, centre) + _left_divide(total + error, innovation - centre)
        return torch.linalg.solve_triangular(total, whitened, upper=False, left=False)

    def increments(
        self, weights: Tensor, frames: Sequence[Tensor], time_localisation: Sequence[float] = ()
    ) -> list[Tensor]:
        """Return P Aᵀ w for each of `frames` (members, state), the last of which is the forecast.

        `time_localisation` scales the ensemble's part of each, from the forecast back.
        """
        if self.sampled:
            factors = chain(
                time_localisation, repeat(time_localisation[-1] if time_localisation else 1.0)
            )
            # The gain counts on the frames that are observed to move in full.
            reached = self.sampled.likelihood.size // frames[0].shape[1]
            factors = chain([1.0] * reached, islice(factors, reached, None))
            changes = list(self.sampled.increments(weights, frames))
            for change, factor in zip(changes[::-1], factors, strict=False):
                change.mul_(self.share * factor)
        else:
            changes = [frame.new_zeros(len(weights), frame.shape[1]) for frame in frames]
        if self.exact:
            linear = self.exact.increments(weights).unbind(1)
            for change, exact in zip(changes[::-1], linear[::-1], strict=False):
                change.add_(exact, alpha=1 - self.share)
        return changes


def _left_divide(lower: Tensor, rows: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, rows.T, upper=False).T

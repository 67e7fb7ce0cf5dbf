"""The localised Kalman gain, from observations of the next frame to it and to earlier frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from xguard.assimilation import linalg
from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import CovarianceSum, ProjectedCovariance, cholesky, solve
from xguard.assimilation.reduced_rank import ProjectedModes
from xguard.grid.geometry import Geometry
from xguard.grid.tiling import Tiling, tile
from xguard.priors.covariance import Covariance, Normal, Patches

MOST_LENGTHS = 6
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


def ensemble_covariance(members: Tensor, tiling: Tiling) -> Covariance:
    """Return the localised sample covariance of `members` (members, frames, state)."""
    count, frames, size = members.shape
    anomalies = (members - members.mean(0)).flatten(1).T / math.sqrt(count - 1)
    index = torch.cat([tiling.index + k * size for k in range(frames)], 1)
    factor = anomalies[index].mul_(tiling.weight.repeat(1, frames)[..., None])
    return Covariance([Patches(index, factor)], members.new_zeros(frames * size))


@dataclass(frozen=True)
class Gain:
    """K = P Aᵀ (A P Aᵀ + N)⁻¹, where N = R + A Q Aᵀ is the `noise`.

    P takes a `share` from the ensemble's `sampled` covariance, and the rest from the reduced-rank
    filter's `exact` one.
    """

    noise: ProjectedCovariance
    tiling: Tiling
    sampled: ProjectedCovariance | None
    exact: ProjectedModes | None
    share: float

    @classmethod
    def of(
        cls,
        likelihood: Likelihood,
        forecast: Tensor,
        noise: ProjectedCovariance,
        tiling: Tiling,
        exact: ProjectedModes | None = None,
        share: float = 1.0,
    ) -> "Gain":
        """Build the gain. `forecast` (members, frames, state) runs from the latest frame back."""
        sampled = (
            ProjectedCovariance(likelihood, ensemble_covariance(forecast, tiling))
            if share
            else None
        )
        return cls(noise, tiling, sampled, exact if share < 1 else None, share)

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
        changes = [frame.new_zeros(len(weights), frame.shape[1]) for frame in frames]
        if self.exact:
            reached = self.exact.increments(weights).unbind(1)
            for change, exact in zip(changes[::-1], reached[::-1], strict=False):
                change.add_(exact, alpha=1 - self.share)
        if self.sampled:
            adjoint = self.sampled.likelihood.adjoint(weights)
            coefficients = self.sampled.covariance.patches[0].project(adjoint)
            factors = chain(
                time_localisation, repeat(time_localisation[-1] if time_localisation else 1.0)
            )
            for change, frame, factor in zip(changes[::-1], frames[::-1], factors, strict=False):
                (patches,) = ensemble_covariance(frame[:, None], self.tiling).patches
                change.add_(patches.expand(coefficients, frame.shape[1]), alpha=self.share * factor)
        return changes


def _left_divide(lower: Tensor, rows: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, rows.T, upper=False).T

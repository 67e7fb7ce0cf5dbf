"""The localised ensemble Kalman update of earlier frames, from observations of the next one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from xguard.priors.covariance import Covariance, Normal, Patches
from xguard.priors.geometry import Geometry
from xguard.priors.tiling import Tiling, tile
from xguard.sampling import conditioning
from xguard.sampling.companion import Projected
from xguard.sampling.conditioning import Observed, Terms, cholesky, solve
from xguard.sampling.measurement import Measurement

MOST_LENGTHS = 6
FEWEST_MEMBERS = 8  # for a usable sample covariance

_tilings: WeakKeyDictionary[Geometry, list[Tiling]] = WeakKeyDictionary()


def candidate_tilings(geometry: Geometry) -> list[Tiling]:
    """No localisation, then ever tighter ones."""
    if geometry not in _tilings:
        lengths = geometry.lengths(2)
        del lengths[1:2]  # as long as the grid itself is no different from none
        _tilings[geometry] = [tile(geometry, length) for length in lengths[:MOST_LENGTHS]]
    return _tilings[geometry]


def ensemble_covariance(members: Tensor, tiling: Tiling) -> Covariance:
    """The localised sample covariance of `members` (members, frames, state), frames in a row."""
    count, frames, size = members.shape
    anomalies = (members - members.mean(0)).flatten(1).T / math.sqrt(count - 1)
    index = torch.cat([tiling.index + k * size for k in range(frames)], 1)
    factor = anomalies[index].mul_(tiling.weight.repeat(1, frames)[..., None])
    return Covariance([Patches(index, factor)], members.new_zeros(frames * size))


@dataclass(frozen=True)
class Gain:
    """P Aᵀ (A P Aᵀ + N)⁻¹, where P takes a `share` from the ensemble, and the rest is `exact`.

    `noise` stands for N = R + A Q Aᵀ.
    """

    noise: Observed
    tiling: Tiling
    sampled: Observed | None
    exact: Projected | None
    share: float

    @classmethod
    def of(
        cls,
        seen: Measurement,
        forecast: Tensor,
        noise: Observed,
        tiling: Tiling,
        exact: Projected | None = None,
        share: float = 1.0,
    ) -> "Gain":
        """`forecast` (members, frames, state) holds what is `seen`, from the latest frame back."""
        sampled = Observed(seen, ensemble_covariance(forecast, tiling)) if share else None
        return cls(noise, tiling, sampled, exact if share < 1 else None, share)

    @property
    def terms(self) -> Terms:
        parts = (1.0, self.noise), (self.share, self.sampled), (1 - self.share, self.exact)
        return [(weight, term) for weight, term in parts if term]

    def weights(self, misfit: Tensor, normal: Normal) -> Tensor:
        """What P Aᵀ multiplies, so that the members end with the posterior's mean and spread."""
        many = len(misfit) >= FEWEST_MEMBERS
        if not many or misfit.shape[1] > conditioning.DIRECT_LIMIT:
            errors = self.noise.errors(normal)
            return solve(self.terms, misfit + errors - many * errors.mean(0))
        # The square-root update of Andrews (1968), which needs no perturbations.
        total, error = cholesky(self.terms), self.noise.root
        centre = misfit.double().mean(0, keepdim=True)
        whitened = _left_divide(total, centre) + _left_divide(total + error, misfit - centre)
        return torch.linalg.solve_triangular(total, whitened, upper=False, left=False)

    def increments(
        self, weights: Tensor, frames: Sequence[Tensor], fading: Sequence[float] = ()
    ) -> list[Tensor]:
        """For each of `frames` (members, state), the last of which is the forecast.

        `fading` scales the ensemble's part of each, from the forecast back.
        """
        changes = [frame.new_zeros(len(weights), frame.shape[1]) for frame in frames]
        if self.exact:
            reached = self.exact.increments(weights).unbind(1)
            for change, exact in zip(changes[::-1], reached[::-1], strict=False):
                change.add_(exact, alpha=1 - self.share)
        if self.sampled:
            adjoint = self.sampled.measurement.adjoint(weights)
            coefficients = self.sampled.covariance.patches[0].project(adjoint)
            factors = chain(fading, repeat(fading[-1] if fading else 1.0))
            for change, frame, factor in zip(changes[::-1], frames[::-1], factors, strict=False):
                (patches,) = ensemble_covariance(frame[:, None], self.tiling).patches
                change.add_(patches.expand(coefficients, frame.shape[1]), alpha=self.share * factor)
        return changes


def _left_divide(lower: Tensor, rows: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, rows.T, upper=False).T

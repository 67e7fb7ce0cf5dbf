"""The localised ensemble Kalman update of earlier frames, from observations of the next one."""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from xguard.priors.covariance import Covariance, Normal, Patches
from xguard.priors.geometry import Geometry
from xguard.priors.tiling import Tiling, tile
from xguard.sampling import conditioning
from xguard.sampling.conditioning import Observed, cholesky, solve

MOST_LENGTHS = 6

_tilings: WeakKeyDictionary[Geometry, list[Tiling]] = WeakKeyDictionary()


def candidate_tilings(geometry: Geometry) -> list[Tiling]:
    """No localisation, then ever tighter ones."""
    if geometry not in _tilings:
        lengths = geometry.lengths(2)
        del lengths[1:2]  # as long as the grid itself is no different from none
        _tilings[geometry] = [tile(geometry, length) for length in lengths[:MOST_LENGTHS]]
    return _tilings[geometry]


def ensemble_covariance(members: Tensor, tiling: Tiling) -> Covariance:
    """The localised sample covariance of `members` (members, state)."""
    anomalies = (members - members.mean(0)).T / math.sqrt(len(members) - 1)
    patches = Patches(tiling.index, anomalies[tiling.index] * tiling.weight[..., None])
    return Covariance([patches], members.new_zeros(members.shape[1]))


def update(
    frames: Sequence[Tensor], means: Tensor, noise: Observed, tiling: Tiling, normal: Normal
) -> list[Tensor]:
    """Condition each of `frames` (members, state) on y = A (mean + q) + e.

    `means` are the members' forecast means and `noise` is A Q Aᵀ, so y measures the mean with the
    error covariance R + A Q Aᵀ. Sampled forecasts in place of the means would add their noise to
    the ensemble covariances and collapse the spread.
    """
    measurement = noise.measurement
    forecast = Observed(measurement, ensemble_covariance(means, tiling))
    terms = [(1.0, forecast), (1.0, noise)]
    misfit = measurement.values - measurement(means)
    if len(measurement) <= conditioning.DIRECT_LIMIT:
        # The square-root update of Andrews (1968), which needs no perturbations.
        total, error = cholesky(terms), cholesky(terms[1:])
        centre = misfit.double().mean(0, keepdim=True)
        whitened = _left_divide(total, centre) + _left_divide(total + error, misfit - centre)
        weights = torch.linalg.solve_triangular(total, whitened, upper=False, left=False)
    else:
        errors = _errors(noise, normal)
        weights = solve(terms, misfit + errors - errors.mean(0))
    coefficients = forecast.covariance.patches[0].project(measurement.adjoint(weights))
    return [
        frame + ensemble_covariance(frame, tiling).patches[0].expand(coefficients, frame.shape[1])
        for frame in frames
    ]


def localisation_errors(
    means: Tensor, noise: Observed, tilings: Sequence[Tiling], normal: Normal, turn: int
) -> Tensor:
    """For each tiling, the squared error left when a quarter of the members play the truth.

    The others estimate the gain, and the held-out ones are observed through it. This weighs
    sampling noise against lost long-range information for this ensemble and these observations.
    """
    measurement = noise.measurement
    held = torch.arange(len(means), device=means.device) % 4 == turn % 4
    truths = means[held] - means[~held].mean(0)
    # Signal and noise go through the gain apart, which spares the score their cross term.
    misfits = torch.cat([measurement(truths), _errors(noise, normal)[held]])
    targets = torch.cat([truths, torch.zeros_like(truths)])
    errors = []
    for tiling in tilings:
        forecast = Observed(measurement, ensemble_covariance(means[~held], tiling))
        estimates = forecast.spread(solve([(1.0, forecast), (1.0, noise)], misfits))
        errors.append((estimates - targets).square().sum())
    return torch.stack(errors) / truths.square().sum().clamp_min(1e-30)


def _errors(noise: Observed, normal: Normal) -> Tensor:
    """Draws from N(0, R + A Q Aᵀ)."""
    measurement = noise.measurement
    return measurement.errors(normal) + measurement(noise.covariance.sample(normal))


def _left_divide(lower: Tensor, rows: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, rows.T, upper=False).T

"""What the filter does for an intermittent field: dry reports are censored, and tails heavy."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.priors.covariance import Covariance

ROUNDING = 1e-3  # A value this near the bound, in standard deviations of the climate, is at it.
LEAST_SHRINKAGE = 1e-4
DEGREES = 2.0  # The noise has this many degrees of freedom.


def uncensored(
    likelihood: Likelihood, floor: Tensor, means: Tensor, covariance: Covariance
) -> Likelihood:
    """Replace the values at the `floor` (1, state), given the members' `means` and their noise.

    Such a report says only that the Gaussian is below the bound. It is replaced by the ordinary
    observation that moves the forecast's mean and variance in the same way, as in expectation
    propagation (Minka, 2001). So where the forecast is already dry, it changes nothing.
    """
    bound, (mean, variance, total) = likelihood(floor)[0], _predicted(likelihood, means, covariance)
    censored = likelihood.values[0] < bound + ROUNDING
    z = ((bound - mean) / total.sqrt()).double()
    # This is the inverse Mills ratio, from which a truncated normal's moments follow.
    ratio = (-(z**2) / 2 - math.log(2 * math.pi) / 2 - torch.special.log_ndtr(z)).exp()
    shrinkage = (ratio * (ratio + z)).clamp(LEAST_SHRINKAGE, 1)
    value = mean - (total.sqrt() * ratio / shrinkage).float()
    error = (total / shrinkage).float() - variance
    return replace(
        likelihood,
        values=likelihood.values.where(~censored, value),
        variance=likelihood.variance.where(~censored, error.clamp_min(1e-12)),
        unknown=likelihood.unknown.where(~censored, -1),
    )


def local_inflation(
    likelihood: Likelihood, means: Tensor, covariance: Covariance, shape: Covariance
) -> Tensor:
    """Return a factor (state,) on the noise's deviation, from the innovations near each cell.

    Showers break out where none was forecast, so the noise has heavy tails. It is taken to be a
    Student's t, whose scale is shared over the correlation length of `shape`.
    """
    mean, variance, total = _predicted(likelihood, means, covariance)
    share, squared = variance / total, (likelihood.values[0] - mean) ** 2 / total
    deviation = shape.variance().sqrt().clamp_min(1e-12)
    evidence = likelihood.adjoint(torch.stack([share * squared, share]))
    misfit, count = (shape(evidence / deviation) / deviation).clamp_min(0)
    return ((DEGREES + misfit) / (DEGREES + count)).sqrt()


def _predicted(likelihood: Likelihood, means: Tensor, covariance: Covariance) -> tuple[Tensor, ...]:
    """Return the forecast's mean and variance at the observations, and the latter with R."""
    predicted = likelihood(means)
    noise = ProjectedCovariance(likelihood, covariance).own_variance_bound()
    variance = predicted.var(0, correction=0) + noise
    error = likelihood.variance.where(likelihood.unknown < 0, 0) + 1e-12
    return predicted.mean(0), variance, variance + error

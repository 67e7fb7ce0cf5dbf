"""Observations at a lower bound, such as a dry gauge, of a Gaussian that is cut off there.

Such a report says only that the Gaussian is below the bound. It is replaced by the ordinary
observation that moves the forecast's mean and variance in the same way, as in expectation
propagation (Minka, 2001). So where the forecast is already dry, it changes nothing.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.priors.covariance import Covariance

ROUNDING = 1e-3  # A value this near the bound, in standard deviations of the climate, is at it.
LEAST_SHRINKAGE = 1e-4


def uncensored(
    likelihood: Likelihood, floor: Tensor, means: Tensor, covariance: Covariance
) -> Likelihood:
    """Replace the values at the `floor` (1, state), given the members' `means` and their noise."""
    if likelihood.size > floor.shape[1] or likelihood.nonlinear:
        return likelihood
    bound, predicted = likelihood(floor)[0], likelihood(means)
    censored = likelihood.values[0] < bound + ROUNDING
    noise = ProjectedCovariance(likelihood, covariance).own_variance_bound()
    mean, variance = predicted.mean(0), predicted.var(0, correction=0) + noise
    total = variance + likelihood.variance.where(likelihood.unknown < 0, 0) + 1e-12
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

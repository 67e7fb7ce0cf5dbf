"""Adaptive additive inflation: the multiple of Q that makes the recent innovations most likely.

A model's error shows in the innovations with the shape of A Q Aᵀ. So does an ensemble that has lost
the state, which the same noise then widens until the observations can pull it back.
"""

import math

import torch
from torch import Tensor

from xguard.assimilation import linalg
from xguard.assimilation.inflation import LARGEST_INNOVATION
from xguard.assimilation.linalg import CovarianceSum, ObservedCovariance
from xguard.priors.base import NoiseBelief

MULTIPLES = torch.logspace(-5, 3, 129, dtype=torch.float64)
# Each frame keeps one of these shares of the earlier log likelihood. A calm spell soon passes, but
# the error of a user's model stays.
PASSING, LASTING = 0.95, 0.99
# No multiple is held to be less likely than this, so that the past is soon forgiven.
LEAST_LOG_LIKELIHOOD = -30.0
SPARING = 0.25  # A multiple that nothing is known of has the prior density of this negative power.
MOST_WEIGHED = 256


def noise_multiple(belief: NoiseBelief, evidence: Tensor | None, *, observed: bool = True) -> float:
    """Return the geometric mean of the posterior, given the log likelihood `evidence`.

    A fitted Q is right on average, so it holds again at a step that is not `observed`.
    """
    unknown = math.isinf(belief.width)
    if evidence is None or not belief.width or not (observed or unknown):
        return belief.usual
    logs = MULTIPLES.log()
    # The tails are heavy, since a filter may need far more noise than any spell of weather has.
    prior = -SPARING * logs if unknown else -2 * ((logs / belief.width) ** 2 / 3).log1p()
    return math.exp((evidence.cpu() + prior).softmax(0) @ logs)


def noise_evidence(
    belief: NoiseBelief,
    earlier: Tensor | None,
    innovation: Tensor,
    noise: ObservedCovariance,
    forecast: CovarianceSum,
) -> Tensor:
    """Add the log likelihood of each multiple of `noise`, given the mean `innovation` (count,).

    `forecast` holds the terms of the forecast's own covariance.
    """
    count = len(innovation) if len(innovation) <= linalg.DIRECT_LIMIT else 2 * MOST_WEIGHED
    rows = torch.arange(min(count, len(innovation)), device=innovation.device)
    rows = rows[:: math.ceil(len(rows) / MOST_WEIGHED)]
    fixed = sum((w * term.among(rows) for w, term in forecast), noise.likelihood.error_among(rows))
    fixed.diagonal().mul_(1 + 1e-6)
    root, shape = torch.linalg.cholesky(fixed), noise.among(rows)
    half = torch.linalg.solve_triangular(root, shape, upper=False)
    spectrum, turn = torch.linalg.eigh(torch.linalg.solve_triangular(root, half.T, upper=False))
    innovation = innovation[rows].double()
    if math.isfinite(belief.width):  # One wild value says little against a Q that was fitted.
        limit = LARGEST_INNOVATION * (fixed + shape).diagonal().sqrt()
        innovation = innovation.clamp(-limit, limit)
    white = torch.linalg.solve_triangular(root, innovation[:, None], upper=False)
    total = 1 + MULTIPLES.to(root.device)[:, None] * spectrum.clamp_min(0)
    latest = -0.5 * (total.log() + (turn.T @ white)[:, 0] ** 2 / total).sum(1)
    retention = LASTING if math.isinf(belief.width) else PASSING
    evidence = latest if earlier is None else retention * earlier + latest
    return (evidence - evidence.max()).clamp_min(LEAST_LOG_LIKELIHOOD)

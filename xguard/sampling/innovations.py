"""Estimate the error of observations that came without one, from how far forecasts miss them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from xguard.priors.covariance import Covariance
from xguard.sampling.conditioning import Observed
from xguard.sampling.measurement import Measurement

CANDIDATES = torch.logspace(-6, 0.5, 40, dtype=torch.float64)  # of the climate's variance
RETENTION = 0.95  # per frame; the wide misses of a cold start must fade
UNSEEN = 0.1  # of the climate's variance
MOST_USED = 256  # observations of one variable in one frame


def likely_variance(measurement: Measurement, evidence: Tensor | None) -> Tensor:
    """With the unknown variances as the `evidence` so far has them, or else large."""
    unknown, variance = measurement.unknown, measurement.variance
    estimates = variance.new_full((int(unknown.max()) + 2,), UNSEEN)
    if evidence is not None:
        means = (evidence.softmax(1) @ CANDIDATES.to(evidence.device))[: len(estimates) - 1]
        estimates[: len(means)] = means
    return torch.where(unknown < 0, variance, variance * estimates[unknown])


def estimate_errors(
    measurement: Measurement,
    forecast: Tensor,
    covariances: Sequence[Covariance],
    evidence: Tensor | None,
) -> tuple[Measurement, Tensor]:
    """Fill in the unknown variances with their posterior mean, one for each variable.

    `forecast` (members, state) has the sum of `covariances`. `evidence` (variables, candidates)
    is the log likelihood so far, and is returned with this frame added.
    """
    variance = measurement.variance.clone()
    candidates = CANDIDATES.to(variance.device)
    evidence = candidates[None][:0] if evidence is None else evidence
    new = max(0, int(measurement.unknown.max()) + 1 - len(evidence))
    evidence = torch.cat([evidence, candidates.new_zeros(new, len(candidates))])
    for variable in measurement.unknown[measurement.unknown >= 0].unique().tolist():
        rows = measurement.unknown == variable
        stride = -(-int(rows.sum()) // MOST_USED)
        sample = measurement.where(rows & (rows.cumsum(0) % stride == 0))
        unit = sample.variance.double().sqrt()
        expected = sum(Observed(sample, c).matrix for c in covariances) / unit / unit[:, None]
        spectrum, directions = torch.linalg.eigh(expected)
        misses = ((sample.values - sample(forecast)).mean(0) / unit) @ directions
        total = spectrum.clamp_min(0) + candidates[:, None]
        likelihood = -0.5 * (total.log() + misses**2 / total).sum(1)
        evidence[variable] = RETENTION * evidence[variable] + likelihood
        variance[rows] *= evidence[variable].softmax(0) @ candidates
    given = torch.full_like(measurement.unknown, -1)
    return replace(measurement, variance=variance, unknown=given), evidence

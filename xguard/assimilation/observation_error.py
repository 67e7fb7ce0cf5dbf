"""The observation error R within a run: its size where none was given, and its serial correlation.

An unknown variance gets its posterior mean, given the innovations so far. Serial correlation is
removed by differencing, after Bryson and Henrikson (1968). If e_t = ρ e_{t-1} + w, then y_t - ρ
y_{t-1} measures A x_t - ρ A x_{t-1} with the fresh error w.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from xguard.assimilation.likelihood import Likelihood

# These variances, in units of the climate's, are weighed against each other.
ERROR_CANDIDATES = torch.logspace(-6, 0.5, 40, dtype=torch.float64)
# Each frame keeps this share of the evidence, so that a cold start's wide innovations fade.
ERROR_RETENTION = 0.95
UNSEEN = 0.1  # Before any evidence, an error has this share of the climate's variance.
MOST_USED = 256  # At most this many observations of one variable in one frame are weighed.


def likely_variance(likelihood: Likelihood, evidence: Tensor | None) -> Tensor:
    """Return R's diagonal, with unknown variances as the `evidence` has them, or else large."""
    unknown, variance = likelihood.unknown, likelihood.variance
    estimates = variance.new_full((int(unknown.max()) + 2,), UNSEEN)
    if evidence is not None:
        means = (evidence.softmax(1) @ ERROR_CANDIDATES.to(evidence.device))[: len(estimates) - 1]
        estimates[: len(means)] = means
    return torch.where(unknown < 0, variance, variance * estimates[unknown])


def estimate_errors(
    likelihood: Likelihood,
    forecast: Tensor,
    expected_of: Callable[[Likelihood], Tensor],
    evidence: Tensor | None,
) -> tuple[Likelihood, Tensor]:
    """Fill in the unknown variances with their posterior mean, one for each variable.

    `expected_of` gives the covariance of `forecast` (members, state) at some of the observations.
    `evidence` (variables, candidates) is the log likelihood so far, and gains this frame's.
    """
    variance = likelihood.variance.clone()
    candidates = ERROR_CANDIDATES.to(variance.device)
    evidence = candidates[None][:0] if evidence is None else evidence
    new = max(0, int(likelihood.unknown.max()) + 1 - len(evidence))
    evidence = torch.cat([evidence, candidates.new_zeros(new, len(candidates))])
    for variable in likelihood.unknown[likelihood.unknown >= 0].unique().tolist():
        rows = likelihood.unknown == variable
        stride = -(-int(rows.sum()) // MOST_USED)
        sample = likelihood.where(rows & (rows.cumsum(0) % stride == 0))
        unit = sample.variance.double().sqrt()
        expected = expected_of(sample) / unit / unit[:, None]
        spectrum, directions = torch.linalg.eigh(expected)
        innovations = ((sample.values - sample(forecast)).mean(0) / unit) @ directions
        total = spectrum.clamp_min(0) + candidates[:, None]
        log_likelihood = -0.5 * (total.log() + innovations**2 / total).sum(1)
        evidence[variable] = ERROR_RETENTION * evidence[variable] + log_likelihood
        variance[rows] *= evidence[variable].softmax(0) @ candidates
    given = torch.full_like(likelihood.unknown, -1)
    return replace(likelihood, variance=variance, unknown=given), evidence


def remembered(likelihood: Likelihood, time: int) -> Tensor | None:
    """Return the station, value and time of each report whose error lasts, sorted by station."""
    if likelihood.provenance is None or not bool(
        (lasting := likelihood.provenance.persistence > 0).any()
    ):
        return None
    station, order = likelihood.provenance.station[lasting].sort(stable=True)
    values = likelihood.values[0, lasting][order].double()
    return torch.stack([station, values, torch.full_like(values, time)], 1)


def differenced(likelihood: Likelihood, earlier: Tensor | None, time: int, size: int) -> Likelihood:
    """Difference the observations against those that were `remembered` a step earlier.

    A state has `size` values.
    """
    if likelihood.provenance is None or earlier is None or float(earlier[0, 2]) != time - 1:
        return likelihood
    station = likelihood.provenance.station.contiguous()
    row = torch.searchsorted(earlier[:, 0].contiguous(), station).clamp_max(len(earlier) - 1)
    persistence = (likelihood.provenance.persistence * (earlier[row, 0] == station)).float()
    if not bool(persistence.any()):
        return likelihood
    entries, fresh = persistence[likelihood.rows] > 0, 1 - persistence**2
    return replace(
        likelihood,
        rows=torch.cat([likelihood.rows, likelihood.rows[entries]]),
        columns=torch.cat([likelihood.columns, likelihood.columns[entries] + size]),
        weights=torch.cat(
            [likelihood.weights, -(persistence[likelihood.rows] * likelihood.weights)[entries]]
        ),
        size=max(likelihood.size, 2 * size),
        values=likelihood.values - persistence * earlier[row, 1].float(),
        variance=likelihood.variance * fresh,
        shared=likelihood.shared * fresh.sqrt()[:, None],
    )

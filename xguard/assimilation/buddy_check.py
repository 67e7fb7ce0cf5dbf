"""The background and buddy check: reject what is far from the forecast, given its neighbours."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.grid.neighbourhoods import BLOCK
from xguard.priors.covariance import Covariance

LIMIT = 6.0  # An observation is rejected beyond this many standard deviations.
# Less than this share of the climate's standard deviation is never an error, however unexpected.
LEAST_INNOVATION = 0.5
REMEMBERED = 15  # This many standardised innovations are kept for the next frame.
MEDIAN_INNOVATION = 0.6745  # This is the median size of a standard normal number.
BUDDIES = 5
LEAST_CORRELATION = 0.2  # A buddy must be at least this well correlated.


def buddy_check(
    likelihood: Likelihood,
    innovation: Tensor,
    spread: Tensor,
    shape: Covariance,
    earlier: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return which observations to reject, and the sizes to pass as `earlier` in the next frame.

    `innovation` (count,) has the variance `spread` beside R, and the correlation of `shape`. Each
    is predicted from all the others, and judged by its standardised leave-one-out residual. The
    limit widens with the typical size of those of late, so a filter that has diverged rejects
    nothing.
    """
    assert likelihood.provenance is not None
    tolerance, rejected = (
        likelihood.provenance.tolerance,
        torch.zeros_like(innovation, dtype=torch.bool),
    )
    recent = innovation.new_full((3,), MEDIAN_INNOVATION).double() if earlier is None else earlier
    scores, checked = [], tolerance.isfinite()
    projected = ProjectedCovariance(likelihood, shape)
    for rows in checked.nonzero()[:, 0].split(BLOCK):
        correlation = projected.among(rows)
        size = correlation.diagonal().sqrt().clamp_min(1e-30)
        correlation = (correlation / size / size[:, None]).fill_diagonal_(1)
        deviation = spread[rows].double().sqrt()
        total = correlation * deviation * deviation[:, None] + likelihood.error_among(rows)
        total.diagonal().mul_(1 + 1e-6)
        own = innovation[rows].double()
        support = cache(partial(_support, own / total.diagonal().sqrt(), correlation))
        rejected[rows], latest = _reject_in_turn(total, own, tolerance[rows], support, recent)
        scores.append(latest)
    latest = torch.cat([recent[:0], *scores]).sort().values
    if len(latest) > REMEMBERED:
        latest = latest[((torch.arange(REMEMBERED) + 0.5) * len(latest) / REMEMBERED).long()]
    return rejected, torch.cat([recent, latest])[-REMEMBERED:]


def _support(scores: Tensor, correlation: Tensor) -> Tensor:
    """Return how far each one's buddies depart in the same direction, as in a real extreme."""
    nearness = correlation.clone().fill_diagonal_(0)
    nearness, index = nearness.topk(min(BUDDIES, len(scores)), 1)
    agreement, order = (scores[index] * scores.sign()[:, None]).sort(1)
    weight = (nearness**4 * (nearness > LEAST_CORRELATION)).gather(1, order).cumsum(1)
    middle = (weight < weight[:, -1:] / 2).sum(1, keepdim=True)
    return agreement.gather(1, middle)[:, 0] * (weight[:, -1] > 0)


def _reject_in_turn(
    covariance: Tensor,
    innovation: Tensor,
    tolerance: Tensor,
    support: Callable[[], Tensor],
    recent: Tensor,
) -> tuple[Tensor, Tensor]:
    """Reject the worst, and judge the rest without it, since it makes its buddies look bad."""
    precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
    rejected, scores = torch.zeros_like(innovation, dtype=torch.bool), torch.zeros_like(innovation)
    for _ in range(len(innovation) // 2 + 1):
        diagonal = precision.diagonal().clamp_min(1e-300)
        left_out = precision @ torch.where(rejected, 0, innovation) / diagonal
        scores = torch.where(rejected, scores, left_out.abs() * diagonal.sqrt())
        excess = torch.where(~rejected & (left_out.abs() > LEAST_INNOVATION), scores, 0)
        if not bool((excess > LIMIT * tolerance).any()):  # The limit below is never smaller.
            break
        typical = torch.cat([recent, scores]).median() / MEDIAN_INNOVATION
        limit = LIMIT * tolerance * torch.maximum(typical, support() / 1.5).clamp_min(1)
        if not bool((suspect := excess > limit).any()):
            break
        worst = (excess * suspect).argmax()
        rejected[worst], column = True, precision[worst].clone()
        precision = precision - column[:, None] * column / column[worst]
    return rejected, scores

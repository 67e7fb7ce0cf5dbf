"""Find gross errors: observations far from the forecast, given all the others near them."""

import torch
from torch import Tensor

from xguard.priors.covariance import Covariance
from xguard.sampling.conditioning import BLOCK, Observed
from xguard.sampling.measurement import Measurement

LIMIT = 6.0  # standard deviations
LEAST_MISS = 0.5  # of the climate's standard deviation; less is news, however unexpected
REMEMBERED = 15  # misses
MEDIAN_MISS = 0.6745  # of a standard normal
WITNESSES = 5
LEAST_CORRELATION = 0.2  # of a witness


def gross(
    seen: Measurement, misfit: Tensor, spread: Tensor, shape: Covariance, earlier: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Which observations to reject, and the latest misses, which are `earlier` in the next frame.

    The forecast misses by `misfit`, with the variance `spread`, and correlated as `shape` is. The
    limit widens with the typical miss of late, so a filter that has lost the state rejects nothing.
    """
    assert seen.origins is not None
    tolerance, rejected = seen.origins.tolerance, torch.zeros_like(misfit, dtype=torch.bool)
    memory = misfit.new_full((3,), MEDIAN_MISS).double() if earlier is None else earlier
    misses, checked = [], tolerance.isfinite()
    block = (checked.cumsum(0) - 1) // BLOCK
    for number in range(int(block[-1]) + 1):
        rows = checked & (block == number)
        part = seen.where(rows)
        correlation = Observed(part, shape).matrix
        size = correlation.diagonal().sqrt().clamp_min(1e-30)
        correlation = (correlation / size / size[:, None]).fill_diagonal_(1)
        deviation, shared = spread[rows].double().sqrt(), part.shared.double()
        total = correlation * deviation * deviation[:, None] + shared @ shared.T
        total.diagonal().add_(part.variance).mul_(1 + 1e-6)
        own = misfit[rows].double()
        support = _support(own / total.diagonal().sqrt(), correlation)
        rejected[rows], latest = _one_by_one(total, own, tolerance[rows], support, memory)
        misses.append(latest)
    latest = torch.cat([memory[:0], *misses]).sort().values
    if len(latest) > REMEMBERED:
        latest = latest[((torch.arange(REMEMBERED) + 0.5) * len(latest) / REMEMBERED).long()]
    return rejected, torch.cat([memory, latest])[-REMEMBERED:]


def _support(misses: Tensor, correlation: Tensor) -> Tensor:
    """How far each one's nearest neighbours miss in the same direction, as in a real extreme."""
    nearness = correlation.clone().fill_diagonal_(0)
    nearness, index = nearness.topk(min(WITNESSES, len(misses)), 1)
    testimony, order = (misses[index] * misses.sign()[:, None]).sort(1)
    weight = (nearness**4 * (nearness > LEAST_CORRELATION)).gather(1, order).cumsum(1)
    middle = (weight < weight[:, -1:] / 2).sum(1, keepdim=True)
    return testimony.gather(1, middle)[:, 0] * (weight[:, -1] > 0)


def _one_by_one(
    covariance: Tensor, misfit: Tensor, tolerance: Tensor, support: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """Reject the worst, and judge the rest without it, since it makes its neighbours look bad."""
    precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
    rejected, misses = torch.zeros_like(misfit, dtype=torch.bool), torch.zeros_like(misfit)
    for _ in range(len(misfit) // 2 + 1):
        diagonal = precision.diagonal().clamp_min(1e-300)
        left_out = precision @ torch.where(rejected, 0, misfit) / diagonal
        misses = torch.where(rejected, misses, left_out.abs() * diagonal.sqrt())
        typical = torch.cat([memory, misses]).median() / MEDIAN_MISS
        limit = LIMIT * tolerance * torch.maximum(typical, support / 1.5).clamp_min(1)
        excess = torch.where(~rejected & (left_out.abs() > LEAST_MISS), misses, 0)
        if not bool((suspect := excess > limit).any()):
            break
        worst = (excess * suspect).argmax()
        rejected[worst], column = True, precision[worst].clone()
        precision = precision - column[:, None] * column / column[worst]
    return rejected, misses

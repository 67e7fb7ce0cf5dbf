"""Adaptive inflation, by relaxation to the prior spread (RTPS; Whitaker and Hamill, 2012)."""

from dataclasses import dataclass

import torch
from torch import Tensor

USUAL = 4.0  # Sampling error calls for a relaxation of this, over itself plus the members.
WANDERS = 2.0  # A parameter's variance is at least this multiple of that of its estimates.
RECENCY = 3.0  # The nth estimate of a parameter has a weight of about n to this power.
LARGEST_RELAXATION = 0.9
ADAPTATION_RATE = 0.025
INFLATION_RETENTION = 0.99  # Each update keeps this share of what the innovations have taught.
# An observation more than this many standard deviations off is given a larger error.
LARGEST_INNOVATION = 5.0


@dataclass(frozen=True)
class Innovations:
    """The innovations of one step, and the variance expected of them. Each array is (count,).

    `mean` is y - A x̄. `anomaly` is y itself, which is the innovation of the climate's mean. The
    expected variance is the ensemble's, `forecast`, plus that of R + A Q Aᵀ, `noise`.
    """

    mean: Tensor
    anomaly: Tensor
    forecast: Tensor
    noise: Tensor

    @property
    def variance(self) -> Tensor:
        return self.forecast + self.noise

    @property
    def surplus(self) -> Tensor:
        """The error variance to add, so that no innovation exceeds LARGEST_INNOVATION.

        The gain would multiply a wild one by regressions that hold only for small ones.
        """
        return (self.mean**2 / LARGEST_INNOVATION**2 - self.forecast - self.noise).clamp_min(0)


def relaxation_for(inflation: float, members: int) -> float:
    """Return the RTPS relaxation, which is the usual one plus the adaptive `inflation`."""
    return min(max(USUAL / (USUAL + members) + inflation, 0.0), LARGEST_RELAXATION)


def adapted_inflation(inflation: float, innovations: Innovations, members: int) -> float:
    """Take a damped Newton step on the likelihood of the log of the forecast variance."""
    total = innovations.variance
    ratio, share = innovations.mean**2 / total, innovations.forecast / total
    slope = float((share * (ratio.clamp_max(LARGEST_INNOVATION**2) - 1)).sum()) / 2
    step = slope / (1 + float(share.square().sum()) / 2)
    moved = INFLATION_RETENTION * inflation + ADAPTATION_RATE * step
    return relaxation_for(moved, members) - USUAL / (USUAL + members)


def rtps(before: Tensor, after: Tensor, relaxation: float) -> Tensor:
    """Multiply the anomalies of `after` (members, state) by (σ_before / σ_after) ** relaxation.

    Where nothing was observed nothing is inflated, so no spread piles up between stations.
    """
    if not relaxation:
        return after
    anomalies = after - after.mean(0)
    old, new = (before - before.mean(0)).square_().sum(0), anomalies.square().sum(0)
    factor = ((old + 1e-30) / (new + 1e-30)).clamp(1, 1e4) ** (relaxation / 2)
    return anomalies.mul_(factor - 1).add_(after)


def inflated_parameters(values: Tensor, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
    """Keep the spread of `values` (members, parameters) as large as their mean has lately wandered.

    Chance correlations shrink it in every update, and no dynamics regrow it. They also move the
    mean, which shows how much is really known. `earlier` holds the mean, the variance and the count
    of the estimates so far, and is returned with this one added.
    """
    mean, variance = values.mean(0), values.var(0)
    centre, wander, count = (mean, 0 * mean, 0 * mean) if earlier is None else earlier
    rate = (1 + RECENCY) / (1 + RECENCY + count)
    wander = (1 - rate) * (wander + rate * (mean - centre) ** 2)
    # Values are in units of the first spread, which no estimate needs to exceed.
    factor = (WANDERS * wander).clamp_max(1) / variance.clamp_min(1e-30)
    inflated = mean + (values - mean) * factor.clamp(1, 4).sqrt()
    return inflated, torch.stack([centre.lerp(mean, rate), wander, count + 1])

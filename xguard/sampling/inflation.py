"""Keep an ensemble's spread as large as its error, and notice when it has lost the state."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

USUAL = 4.0  # the relaxation that sampling error calls for, times the number of members
LARGEST_RELAXATION = 0.9
LEARNING_RATE = 0.025
RETENTION = 0.99  # per update, of what the innovations have taught
LARGEST_MISS = 5.0  # standard deviations; an observation further off is given a larger error
LOST = 25.0  # how much larger than expected the squared misses of a lost ensemble are
LARGEST_EVIDENCE = 2.5  # log odds from one observation, so that a few wild ones raise no alarm
ALARM = 12.0  # log odds


@dataclass(frozen=True)
class Innovations:
    """For each observation: its squared `miss`, and the variance expected of it, in two parts."""

    miss: Tensor
    forecast: Tensor
    noise: Tensor

    @property
    def surplus(self) -> Tensor:
        """The error variance to add, so that no miss exceeds LARGEST_MISS.

        A gain multiplies a wild miss by regressions that hold only for small ones.
        """
        return (self.miss / LARGEST_MISS**2 - self.forecast - self.noise).clamp_min(0)


@dataclass(frozen=True)
class Inflation:
    """What the innovations so far say about the spread.

    `learned` is the relaxation beyond the usual one. `alarm` is Page's cumulative test that the
    state is lost, and `missing` the variance that the ensemble then lacks, over the climate's.
    """

    learned: float = 0.0
    alarm: float = 0.0
    missing: float = 0.0

    def relaxation(self, members: int) -> float:
        return min(max(USUAL / members + self.learned, 0.0), LARGEST_RELAXATION)

    @property
    def lost(self) -> bool:
        return self.alarm >= ALARM

    def after(self, seen: Innovations, members: int) -> "Inflation":
        total = seen.forecast + seen.noise
        ratio, share = seen.miss / total, seen.forecast / total
        # A damped Newton step on the likelihood of the log of the forecast variance.
        slope = float((share * (ratio.clamp_max(LARGEST_MISS**2) - 1)).sum()) / 2
        step = slope / (1 + float(share.square().sum()) / 2)
        moved = replace(self, learned=RETENTION * self.learned + LEARNING_RATE * step)

        evidence = ((1 - 1 / LOST) * ratio - math.log(LOST)) / 2
        # Neighbours miss together, so a frame counts for two observations at most.
        gained = min(len(ratio), 2) * float(evidence.clamp_max(LARGEST_EVIDENCE).mean())
        alarm = max(0.0, self.alarm + gained)
        lacking = float((seen.miss - total).clamp(0, 4).mean())
        missing = (self.missing + lacking) / 2 if self.alarm else lacking
        return Inflation(moved.relaxation(members) - USUAL / members, alarm, missing)


def relaxed(before: Tensor, after: Tensor, relaxation: float) -> Tensor:
    """`after` (members, state) with this share of the spread that it lost, in logs, given back.

    After Whitaker and Hamill (2012). Where nothing was observed nothing is inflated, so no spread
    piles up between stations.
    """
    if not relaxation:
        return after
    anomalies = after - after.mean(0)
    old, new = (before - before.mean(0)).square().sum(0), anomalies.square().sum(0)
    factor = ((old + 1e-30) / (new + 1e-30)).clamp(1, 1e4) ** (relaxation / 2)
    return after + (factor - 1) * anomalies


def scattered(history: Tensor, climate: Tensor, missing: float) -> Tensor:
    """`history` mixed with draws from the `climate`, of which it becomes one if all is missing."""
    share = min(missing, 1.0)
    return math.sqrt(1 - share) * history + torch.mul(climate, math.sqrt(share))

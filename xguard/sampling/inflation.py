"""Keep an ensemble's spread as large as its error, and notice when it has lost the state."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from xguard.priors.network import INPUT_LIMIT

USUAL = 4.0  # the relaxation that sampling error calls for, times the number of members
LARGEST_RELAXATION = 0.9
LEARNING_RATE = 0.025
RETENTION = 0.99  # per update, of what the innovations have taught
LARGEST_MISS = 5.0  # standard deviations; an observation further off is given a larger error
LOST = 25.0  # how much larger than expected the squared misses of a lost ensemble are
LARGEST_EVIDENCE = 2.5  # log odds from one observation, so that a few wild ones raise no alarm
ALARM = 12.0  # log odds
AGREEMENT = 0.5  # standard deviations a step, by which lasting misses agree with their pattern


@dataclass(frozen=True)
class Innovations:
    """For each observation: its squared `miss`, and the variance expected of it, in two parts.

    `anomaly` is the squared miss of the climate's mean.
    """

    miss: Tensor
    anomaly: Tensor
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

    `learned` is the relaxation beyond the usual one. Three of Page's cumulative tests watch for a
    lost state:

    - `alarm`, for misses far larger than expected, by the variance `missing`;
    - `doubt`, for a forecast worse than the climate, which shows even where an estimated
      observation error has grown to explain the misses;
    - `persistence`, for misses that keep the pattern of earlier increments, by the size `lasting`.
      It finds errors below the observations' own, and noise of any size does not raise it.
    """

    learned: float = 0.0
    alarm: float = 0.0
    missing: float = 0.0
    doubt: float = 0.0
    persistence: float = 0.0
    lasting: float = 0.0

    def relaxation(self, members: int) -> float:
        return min(max(USUAL / members + self.learned, 0.0), LARGEST_RELAXATION)

    @property
    def lost(self) -> float:
        """The share of the climate's variance that the ensemble needs now; mostly none."""
        # The pattern is only a part of the error.
        needs = (self.alarm, self.missing), (self.doubt, 1), (self.persistence, 4 * self.lasting**2)
        return min(1.0, max(share * (odds >= ALARM) for odds, share in needs))

    def following(self, misses: Tensor, pattern: Tensor, variance: Tensor) -> "Inflation":
        """After `misses` with this expected `variance`, where earlier increments have `pattern`."""
        terms, size = (
            (misses * pattern / variance).double(),
            (pattern.double() ** 2 / variance).sum(),
        )
        if not bool(terms.any()):
            return self
        agreement = float(terms.sum() / terms.norm())  # of unit variance, if misses are white
        evidence = min(AGREEMENT * (agreement - AGREEMENT / 2), LARGEST_EVIDENCE)
        amplitude = float(terms.sum() / size * pattern.square().mean().sqrt())
        lasting = self.lasting + 0.1 * (amplitude - self.lasting)
        return replace(self, persistence=max(0.0, self.persistence + evidence), lasting=lasting)

    def watching(self, frame: Tensor) -> "Inflation":
        """Lost, if most members of `frame` have left the range that a network can see."""
        beyond = bool(frame.abs().amax(1).median() > INPUT_LIMIT)
        return replace(self, doubt=ALARM) if beyond else self

    def calmed(self) -> "Inflation":
        return Inflation(self.learned)

    def after(self, seen: Innovations, members: int) -> "Inflation":
        total = seen.forecast + seen.noise
        ratio, share = seen.miss / total, seen.forecast / total
        # A damped Newton step on the likelihood of the log of the forecast variance.
        slope = float((share * (ratio.clamp_max(LARGEST_MISS**2) - 1)).sum()) / 2
        step = slope / (1 + float(share.square().sum()) / 2)
        moved = replace(self, learned=RETENTION * self.learned + LEARNING_RATE * step)

        alarm = _accumulated(self.alarm, ((1 - 1 / LOST) * ratio - math.log(LOST)) / 2)
        doubt = _accumulated(self.doubt, (ratio - seen.anomaly / total) / 2)
        lacking = float((seen.miss - total).clamp(0, 4).mean())
        missing = (self.missing + lacking) / 2 if self.alarm else lacking
        learned = moved.relaxation(members) - USUAL / members
        return replace(self, learned=learned, alarm=alarm, missing=missing, doubt=doubt)


def _accumulated(total: float, evidence: Tensor) -> float:
    """Neighbours miss together, so a frame counts for two observations at most."""
    mean = float(evidence.clamp(-LARGEST_EVIDENCE, LARGEST_EVIDENCE).mean())
    return max(0.0, total + min(len(evidence), 2) * mean)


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

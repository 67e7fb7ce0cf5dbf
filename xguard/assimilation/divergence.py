"""Notice when a filter has diverged, and bring it back."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from xguard.assimilation.inflation import Innovations
from xguard.nn.gated import INPUT_LIMIT

DIVERGED_RATIO = 25.0  # A diverged filter's squared innovations are this much larger than expected.
LARGEST_EVIDENCE = 2.5  # One observation adds at most these log odds, so a few raise no alarm.
ALARM = 12.0  # At these log odds, the filter is taken to have diverged.
# A drifting filter's innovations follow its increments by this many standard deviations a step.
AGREEMENT = 0.5


@dataclass(frozen=True)
class DivergenceMonitor:
    """Three cumulative-sum tests (Page, 1954), each of which holds log odds of divergence.

    - `excess_odds` rises with innovations that are far larger than expected, by the
      `missing_variance`.
    - `climate_odds` rises while the forecast is worse than the climate. That shows even where an
      estimated observation error has grown to explain the innovations.
    - `drift_odds` rises while innovations keep the pattern of earlier increments, with the
      `drift_size`. It finds errors below the observations' own, and no white noise raises it.
    """

    excess_odds: float = 0.0
    missing_variance: float = 0.0
    climate_odds: float = 0.0
    drift_odds: float = 0.0
    drift_size: float = 0.0

    @property
    def needed_variance(self) -> float:
        """The share of the climate's variance that the ensemble needs now, which is mostly none."""
        # The drift's pattern is only a part of the error.
        needs = (
            (self.excess_odds, self.missing_variance),
            (self.climate_odds, 1),
            (self.drift_odds, 4 * self.drift_size**2),
        )
        return min(1.0, max(share * (odds >= ALARM) for odds, share in needs))

    def after(self, innovations: Innovations) -> DivergenceMonitor:
        """Add one step's evidence to the first two tests."""
        total, squared = innovations.variance, innovations.mean**2
        ratio = squared / total
        excess = ((1 - 1 / DIVERGED_RATIO) * ratio - math.log(DIVERGED_RATIO)) / 2
        lacking = float((squared - total).clamp(0, 4).mean())
        return replace(
            self,
            excess_odds=_accumulated(self.excess_odds, excess),
            missing_variance=(self.missing_variance + lacking) / 2 if self.excess_odds else lacking,
            climate_odds=_accumulated(
                self.climate_odds, (ratio - innovations.anomaly**2 / total) / 2
            ),
        )

    def following(
        self, innovation: Tensor, pattern: Tensor, variance: Tensor, vigilance: float = 1.0
    ) -> DivergenceMonitor:
        """Add the evidence that `innovation`, with this expected `variance`, has the `pattern`."""
        terms = (innovation * pattern / variance).double()
        if not bool(terms.any()):
            return self
        # This has unit variance if the innovations are white.
        agreement = vigilance * float(terms.sum() / terms.norm())
        evidence = min(AGREEMENT * (agreement - AGREEMENT / 2), LARGEST_EVIDENCE)
        norm = (pattern.double() ** 2 / variance).sum()
        amplitude = float(terms.sum() / norm * pattern.square().mean().sqrt())
        size = self.drift_size + 0.1 * (amplitude - self.drift_size)
        return replace(self, drift_odds=max(0.0, self.drift_odds + evidence), drift_size=size)

    def watching(self, frame: Tensor) -> DivergenceMonitor:
        """Raise the alarm if most members of `frame` have left the range that a network can see."""
        beyond = bool(frame.abs().amax(1).median() > INPUT_LIMIT)
        return replace(self, climate_odds=ALARM) if beyond else self


def _accumulated(total: float, evidence: Tensor) -> float:
    """Add a frame's `evidence` as that of two observations at most, since neighbours agree."""
    mean = float(evidence.clamp(-LARGEST_EVIDENCE, LARGEST_EVIDENCE).mean())
    return max(0.0, total + min(len(evidence), 2) * mean)


def mixed_with_climate(history: Tensor, climate: Tensor, share: float) -> Tensor:
    """Replace this `share` of the variance of `history` by draws from the `climate`."""
    return math.sqrt(1 - share) * history + math.sqrt(share) * climate

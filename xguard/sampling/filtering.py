"""What the methods that go one frame at a time share: known values, and recovery."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from xguard.priors.prior import Prior
from xguard.sampling.conditioning import Observed
from xguard.sampling.guide import Matheron
from xguard.sampling.kalman import FEWEST_MEMBERS
from xguard.sampling.measurement import Measurement
from xguard.sampling.method import State, Step
from xguard.sampling.noise import Noise, Purpose, centred
from xguard.sampling.propagation import Crew
from xguard.sampling.recovery import scattered
from xguard.sampling.revision import Revision

EXACT = 1e-4  # the error variance that stands for a known value, over the step's own


@dataclass(frozen=True)
class Filter(ABC):
    """The history holds at least `reach` frames, which means over time need."""

    lag: int = 0
    couples: bool = False
    reach: int = 0
    crew: Crew = field(default_factory=Crew, repr=False, compare=False)
    stride = 1

    def context(self, prior: Prior) -> int:
        return prior.order

    @abstractmethod
    def _sample(
        self, prior: Prior, state: State, step: Step, seen: Measurement | None, noise: Noise
    ) -> tuple[State, Tensor]:
        """The state revised by what is `seen`, and the next frame."""

    def advance(self, prior: Prior, state: State, steps: Sequence[Step], noise: Noise) -> State:
        (step,) = steps
        if state.experience.inflation.lost:
            state = self._recovered(prior, state, step, noise)
        if step.known is None:
            state, frame = self._sample(prior, state, step, step.observed, noise)
        else:
            state, frame = self._sample_from_known(prior, state, step, step.known, noise)
        return state.extended(frame[:, None], self.reach)

    def _recovered(self, prior: Prior, state: State, step: Step, noise: Noise) -> State:
        """Observations cannot pull back an ensemble that is sure of the wrong state."""
        inflation, past = state.experience.inflation, state.past(self.lag)
        climate = prior.start(step.phase - step.pace, noise.at(step.time, Purpose.RECOVERY))
        latest = scattered(state.history[:, -prior.order :], climate, inflation.lost)
        state = state.revised([*past[: -prior.order], *latest.unbind(1)], self.lag)
        return state.knowing(inflation=inflation.calmed(), companion=None, errors=None, drift=None)

    def _sample_from_known(
        self, prior: Prior, state: State, step: Step, known: Tensor, noise: Noise
    ) -> tuple[State, Tensor]:
        """Fill the holes in `known` from the prior, then correct it as a background."""
        holes, observed = known.isnan().any(0), step.observed
        frame, past = known.expand(len(state.history), -1), state.past(self.lag)
        # A whole frame also tells of a gap just before it.
        after_gap = self.couples and step.background is None and self.lag > 0 and len(known) == 1
        after_gap = after_gap and bool((state.history != state.history[0]).any())
        if bool(holes.any()) or after_gap:
            given = (~holes & prior.geometry.active.flatten()).nonzero()[:, 0]
            seen = Measurement.of_elements(given, known, EXACT * prior.covariance.variance())
            if observed:
                in_holes = observed.of_frame(0, len(holes))(holes[None].float())[0] > 0
                seen, observed = seen + observed.where(in_holes), observed.where(~in_holes)
            state, filled = self._sample(prior, state, step, seen, noise)
            frame, past = torch.where(known.isnan(), filled, known), state.past(self.lag)
        else:
            state = state.knowing(companion=None)  # which has missed this step
        if not bool(holes.any()):  # a state that is given is not lost
            state = state.knowing(inflation=state.experience.inflation.calmed())
        if step.background is None:
            return state, frame
        covariance = step.background.beyond_spread(prior, known)
        state, normal = state.knowing(companion=None), noise.at(step.time, Purpose.BACKGROUND)
        together = self.couples and len(frame) >= FEWEST_MEMBERS
        normal = centred(normal) if together else normal
        if observed:
            revision = Revision(prior, [*past, frame], covariance, step.time, noise)
            observed, linear, state = revision.prepared(observed, state)
        if not observed:
            return state, frame + covariance.sample(normal)

        # Members that differ, as an ensemble's do, or in frames that a mean covers, are revised.
        differ = len(known) > 1 or observed.size > len(holes)
        if revised := differ and together:
            spread = Observed(linear, covariance)
            (*past, frame), experience = revision(linear, spread, None, state.experience)
            state = replace(state.revised(past, self.lag), experience=experience)
        latest = observed.given_earlier(past, unrevised=not revised)
        guide = Matheron(Observed(latest, covariance), normal)
        return state, guide(frame + covariance.sample(normal), 1.0)

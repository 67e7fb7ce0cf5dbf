"""The default method: a Kalman update of the members' past, then a guided draw of each future."""

from dataclasses import dataclass, replace

from torch import Tensor

from xguard.priors.prior import Prior
from xguard.sampling import conditioning
from xguard.sampling.companion import MOST_OBSERVED, MOST_VALUES, Companion, modes_of
from xguard.sampling.conditioning import Observed
from xguard.sampling.filtering import Filter
from xguard.sampling.kalman import FEWEST_MEMBERS
from xguard.sampling.measurement import Measurement
from xguard.sampling.method import State, Step
from xguard.sampling.noise import Noise
from xguard.sampling.propagation import Draws, Means
from xguard.sampling.revision import Revision


@dataclass(frozen=True)
class Coupled(Filter):
    """Samples p(past | y) and then p(next | past, y), one frame at a time.

    Guidance alone leaves each member with its own past, which no observation can then repair. The
    update uses the members' forecast means, and counts the step's own noise as observation error:
    sampled forecasts would add that noise to the ensemble covariances and collapse the spread.
    For a linear Gaussian system, the two stages are the Kalman smoother.
    """

    def __str__(self) -> str:
        return "coupled"

    def _sample(
        self, prior: Prior, state: State, step: Step, seen: Measurement | None, noise: Noise
    ) -> tuple[State, Tensor]:
        companion, members = self._companion(prior, state, seen), len(state.history)
        past = state.past(self.lag)
        if seen:
            means = self.crew(prior, Means(state.history[:, -prior.order :], step.phase))
            revision = Revision(prior, [*past, means], prior.covariance, step.time, noise)
            seen, linear, state = revision.prepared(seen, state)
        if not seen:
            state = self._keeping(state, companion.analysis() if companion else None, prior)
            history = state.history[:, -prior.order :]
            return state, self.crew(prior, Draws(history, step.phase, step.time, noise))

        observed = Observed(linear, prior.covariance)
        experience = replace(state.experience, companion=None)
        # Members that were each given their own values have nothing to tell each other.
        sharing = self.couples and len(seen.values) == 1
        if sharing and (companion or members >= FEWEST_MEMBERS):
            (*past, _), experience = revision(linear, observed, companion, experience)
            state = state.revised(past, self.lag)
        state = self._keeping(replace(state, experience=experience), experience.companion, prior)
        if seen.link or seen.size > prior.geometry.size:
            observed = Observed(seen.given_earlier(past), prior.covariance)
        history, centred = state.history[:, -prior.order :], sharing and members >= FEWEST_MEMBERS
        draws = Draws(
            history, step.phase, step.time, noise, observed.measurement, observed, centred
        )
        return state, self.crew(prior, draws)

    def _companion(self, prior: Prior, state: State, seen: Measurement | None) -> Companion | None:
        """Its forecast for this step, if one can help."""
        frames, errors = state.history.shape[1], state.experience.companion
        crowded = seen and len(seen) > min(MOST_OBSERVED, conditioning.DIRECT_LIMIT)
        if not self.couples or len(state.history) == 1 or crowded:
            return None
        if (modes := modes_of(prior, max(frames, self.reach))) is None:
            return None
        if errors is None or len(errors) % modes.rank or errors.shape[1] != frames * modes.rank:
            return Companion.like(modes, state.history).forecast(frames)
        return Companion(modes, errors).forecast(frames)

    def _keeping(self, state: State, errors: Tensor | None, prior: Prior) -> State:
        """With the companion's `errors` for the frames that the next step can change."""
        held = state.history.shape[1]
        modes = None if errors is None else modes_of(prior, max(held, self.reach))
        if errors is None or modes is None:
            return state.knowing(companion=None)
        frames = held + (held < self.reach)
        lag = min(self.lag, MOST_VALUES // (frames * modes.rank**2))
        rows, columns = max(frames, lag) * modes.rank, frames * modes.rank
        return state.knowing(companion=errors[-rows:, -columns:])

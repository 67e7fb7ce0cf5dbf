"""The default method: a Kalman update of the members' past, then a guided draw of each future."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from xguard.priors.prior import Prior
from xguard.sampling import kalman
from xguard.sampling.conditioning import Observed, gaussian_guide
from xguard.sampling.innovations import estimate_errors
from xguard.sampling.measurement import Measurement
from xguard.sampling.method import State, Step
from xguard.sampling.noise import Noise, Purpose

FEWEST_COUPLED = 8  # members; fewer give no usable covariance
EXACT = 1e-4  # the error variance that stands for a known value, over the step's own
LOCALISE_EVERY = 8  # updates, after the first few


@dataclass(frozen=True)
class Coupled:
    """Samples p(past | y) and then p(next | past, y), one frame at a time.

    Guidance alone leaves each member with its own past, which no observation can then repair. For
    a linear Gaussian system, the two stages tend to the Kalman smoother as members are added.
    """

    lag: int = 0
    couples: bool = False
    stride = 1

    def __str__(self) -> str:
        return "coupled"

    def context(self, prior: Prior) -> int:
        return prior.order

    def advance(self, prior: Prior, state: State, steps: Sequence[Step], noise: Noise) -> State:
        (step,) = steps
        if step.known is None:
            state, frame = self._sample(prior, state, step, step.observed, noise)
        else:
            state, frame = self._sample_from_known(prior, state, step, step.known, noise)
        return state.extended(frame[:, None])

    def _sample(
        self, prior: Prior, state: State, step: Step, seen: Measurement | None, noise: Noise
    ) -> tuple[State, Tensor]:
        normal = noise.at(step.time, Purpose.TRANSITION)
        if not seen:
            return state, prior.draw(state.history, step.phase, normal)

        # Members that were each given their own values have nothing to tell each other.
        coupling = self.couples and len(state.history) >= FEWEST_COUPLED and len(seen.values) == 1
        tilings = kalman.candidate_tilings(prior.geometry)
        means = prior.mean(state.history, step.phase)
        if bool((seen.unknown >= 0).any()):
            covariances = [prior.covariance]
            if len(means) > 1:
                best = 0 if state.localisation is None else int(state.localisation.argmin())
                covariances.append(kalman.ensemble_covariance(means, tilings[best]))
            seen, errors = estimate_errors(seen, means, covariances, state.errors)
            state = replace(state, errors=errors)
        observed = Observed(seen, prior.covariance)
        if coupling:
            state = self._revise(prior, state, means, observed, step.time, noise)
        guide = gaussian_guide(observed, noise.at(step.time, Purpose.OBSERVATION))
        return state, prior.draw(state.history, step.phase, normal, guide)

    def _revise(
        self, prior: Prior, state: State, means: Tensor, observed: Observed, time: int, noise: Noise
    ) -> State:
        """Update the history, and the last `lag` frames of the result."""
        if bool((means == means[0]).all()):
            return state
        tilings, scores = kalman.candidate_tilings(prior.geometry), state.localisation
        if scores is None or state.updates < 4 or state.updates % LOCALISE_EVERY == 0:
            normal = noise.at(time, Purpose.LOCALISATION)
            turn = state.updates + state.updates // LOCALISE_EVERY
            latest = kalman.localisation_errors(means, observed, tilings, normal, turn)
            scores = latest if scores is None else 0.9 * scores + latest

        order, settled = prior.order, max(0, len(state.frames) - self.lag)
        open_frames = len(state.frames) - settled
        # The last of the open frames are the history itself.
        past = [*state.frames[settled:-order], *state.history.unbind(1)]
        tiling, normal = tilings[int(scores.argmin())], noise.at(time, Purpose.UPDATE)
        past = kalman.update(past, means, observed, tiling, normal)
        return replace(
            state,
            history=torch.stack(past[-order:], 1),
            frames=(*state.frames[:settled], *past[len(past) - open_frames :]),
            updates=state.updates + 1,
            localisation=scores,
        )

    def _sample_from_known(
        self, prior: Prior, state: State, step: Step, known: Tensor, noise: Noise
    ) -> tuple[State, Tensor]:
        """Fill the holes in `known` from the prior, then correct it as a background."""
        holes, observed = known.isnan().any(0), step.observed
        frame = known.expand(len(state.history), -1)
        if bool(holes.any()):
            given = (~holes & prior.geometry.active.flatten()).nonzero()[:, 0]
            seen = Measurement.of_elements(given, known, EXACT * prior.covariance.variance())
            if observed:
                in_holes = observed(holes[None].float())[0] > 0
                seen, observed = seen + observed.where(in_holes), observed.where(~in_holes)
            state, filled = self._sample(prior, state, step, seen, noise)
            frame = torch.where(known.isnan(), filled, known)
        if step.background is None:
            return state, frame

        # The background's error is correlated in space as the prior's one-step error is.
        factor = step.background * ~holes / prior.covariance.variance().sqrt().clamp_min(1e-12)
        error = prior.covariance.sample(normal := noise.at(step.time, Purpose.BACKGROUND))
        if observed:
            departures = replace(
                observed.of_scaled(factor), values=observed.values - observed(frame)
            )
            error = gaussian_guide(Observed(departures, prior.covariance), normal)(error, 1.0)
        return state, frame + factor * error

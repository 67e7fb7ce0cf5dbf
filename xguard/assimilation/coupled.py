"""The default method: a Kalman update of the members' past, then a guided draw of each future."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from xguard.assimilation import linalg
from xguard.assimilation.filter import UPDATES, Filter
from xguard.assimilation.gain import FEWEST_MEMBERS
from xguard.assimilation.guidance import MatheronConditioner
from xguard.assimilation.intermittency import local_inflation, uncensored
from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.assimilation.model_error import noise_multiple
from xguard.assimilation.noise import Noise, Purpose, centred
from xguard.assimilation.propagation import MeanForecast, MemberExecutor, SampledForecast
from xguard.assimilation.reduced_rank import MOST_OBSERVED, MOST_VALUES, ReducedRankFilter, modes_of
from xguard.assimilation.square_root import SquareRootUpdate
from xguard.assimilation.state import State, Step
from xguard.priors.base import Prior
from xguard.priors.covariance import Covariance, modulated


@UPDATES.register("coupled")
@dataclass(frozen=True)
class Coupled(Filter):
    """Samples p(past | y) and then p(next | past, y), one frame at a time.

    Guidance alone leaves each member with its own past, which no observation can then repair. The
    update uses the members' forecast means, and counts the step's own noise as observation error:
    sampled forecasts would add that noise to the ensemble covariances and collapse the spread.
    For a linear Gaussian system, the two stages are the Kalman smoother.

    Where the noise is just added to the mean, it is added to the updated one. So a model of the
    user's runs once in each step.
    """

    def update(
        self, prior: Prior, state: State, step: Step, noise: Noise, executor: MemberExecutor
    ) -> tuple[State, Tensor]:
        likelihood, members, past = step.likelihood, len(state.history), state.past(self.lag)
        reduced, belief = self._reduced_rank_forecast(prior, state, likelihood), prior.noise_belief
        history = state.history[:, -prior.order :]
        evidence = state.adaptive.noise_evidence
        free = noise_multiple(belief, evidence, observed=False) if belief else 1.0
        adapted = belief is not None and free != belief.usual
        if likelihood or adapted:
            moments = executor(prior, MeanForecast(history, step.phase, step.time, noise))
            means = moments[:, 0].contiguous()
        if likelihood:
            likelihood, moments = _for_intermittency(prior, likelihood, moments, step.phase)
            factor, covariance = _common_noise(prior, moments)
            # Batches round differently, and the filter must not tune itself on that as on a spread.
            alike = prior.has_climate and bool((history == history[0]).all())
            means = means[:1].expand_as(means) if alike else means
            # Values that are exact would judge a fitted Q by its finest scales alone.
            telling = self.errors_given and step.known is None
            keeps = belief and math.isfinite(belief.width) and not telling
            adapting = replace(belief, width=0) if belief and keeps else belief
            update = SquareRootUpdate(
                prior, [*past, means], covariance, step.time, noise, self.fixed, adapting
            )
            likelihood, linear, state = update.prepared(likelihood, state)
        if not likelihood:
            state = state.adapted(reduced_covariance=reduced.analysis() if reduced else None)
            if not (belief and (adapted or step.likelihood)):
                return state, executor(
                    prior, SampledForecast(history, step.phase, step.time, noise)
                )
            normal = noise.at(step.time, Purpose.TRANSITION)
            return state, means + modulated(prior.covariance.times(free), moments).sample(normal)

        projected = ProjectedCovariance(linear, covariance)
        adaptive = replace(state.adaptive, reduced_covariance=None)
        # Members that were each given their own values have nothing to tell each other.
        sharing = self.couples and len(likelihood.values) == 1
        together = sharing and members >= FEWEST_MEMBERS
        # A crowded frame perturbs its observations in both stages, so one solve serves the two.
        crowded = len(linear) > linalg.DIRECT_LIMIT and not likelihood.nonlinear
        if belief and together and crowded and step.known is None and bool(means.diff(dim=0).any()):
            normal = centred(noise.at(step.time, Purpose.TRANSITION))
            drawn = modulated(prior.covariance, moments).sample(normal)
            (*past, frame), adaptive = update(linear, projected, None, adaptive, drawn)
            return replace(state.revised(past, self.lag), adaptive=adaptive), frame
        if sharing and (reduced or belief or members >= FEWEST_MEMBERS):
            (*past, means), adaptive = update(linear, projected, reduced, adaptive)
            state = state.revised(past, self.lag)
        state = replace(state, adaptive=adaptive)

        if likelihood.nonlinear:
            projected = ProjectedCovariance(likelihood.given_earlier(past), covariance)
        elif likelihood.size > prior.geometry.size:
            projected = projected.with_values(likelihood.given_earlier(past).values)
        if not belief:
            history, own = state.history[:, -prior.order :], projected.likelihood
            draws = SampledForecast(
                history, step.phase, step.time, noise, own, projected, together, factor
            )
            return state, executor(prior, draws)
        projected = projected.times(multiple := update.multiple(adaptive))
        normals = (
            noise.at(step.time, purpose) for purpose in (Purpose.TRANSITION, Purpose.OBSERVATION)
        )
        transition, observation = map(centred, normals) if together else normals
        frame = means + modulated(prior.covariance.times(multiple), moments).sample(transition)
        return state, MatheronConditioner(projected, observation)(frame, 1.0)

    def _reduced_rank_forecast(
        self, prior: Prior, state: State, likelihood: Likelihood | None
    ) -> ReducedRankFilter | None:
        """Forecast the reduced-rank filter to this step, if there is one that can help."""
        frames, errors = state.history.shape[1], state.adaptive.reduced_covariance
        crowded = likelihood and len(likelihood) > min(MOST_OBSERVED, linalg.DIRECT_LIMIT)
        if not self.couples or len(state.history) == 1 or crowded:
            return None
        if (modes := modes_of(prior, max(frames, self.reach))) is None:
            return None
        if errors is None or len(errors) % modes.rank or errors.shape[1] != frames * modes.rank:
            errors = modes.like(state.history)
        # Only the covariance of frames that the next step can change is kept.
        held = frames + (frames < self.reach)
        lag = min(self.lag, MOST_VALUES // (held * modes.rank**2))
        return ReducedRankFilter(modes, modes.forecast(errors, frames), (max(held, lag), held))


def _common_noise(prior: Prior, moments: Tensor) -> tuple[Tensor | None, Covariance]:
    """Return the factor on Q's deviations that gives the members' mean variance, and that Q.

    Each member keeps its own noise, and the gain has this one.
    """
    if moments.shape[1] == 1:
        return None, prior.covariance
    factor = moments[:, 1].square().mean(0).sqrt()
    return factor, prior.covariance.scaled(factor)


def _for_intermittency(
    prior: Prior, likelihood: Likelihood, moments: Tensor, phase: Tensor
) -> tuple[Likelihood, Tensor]:
    """Censor the dry reports of an intermittent field, and fit its noise to what is observed."""
    plain = likelihood.size == prior.geometry.size and not likelihood.nonlinear
    if not (prior.intermittent and plain and len(likelihood.values) == 1):
        return likelihood, moments
    means, covariance = moments[:, 0], _common_noise(prior, moments)[1]
    likelihood = uncensored(likelihood, prior.floor(phase), means, covariance)
    inflation = local_inflation(likelihood, means, covariance, prior.covariance)
    return likelihood, torch.stack([means, moments[:, 1] * inflation], 1)

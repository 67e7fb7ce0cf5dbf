"""The interface of an ensemble update, its registry, and the filter that is built round it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from xguard.assimilation.divergence import DivergenceMonitor, mixed_with_climate
from xguard.assimilation.gain import FEWEST_MEMBERS
from xguard.assimilation.guidance import MatheronConditioner
from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.assimilation.noise import Noise, Purpose, centred
from xguard.assimilation.propagation import MemberExecutor
from xguard.assimilation.square_root import SquareRootUpdate
from xguard.assimilation.state import State, Step
from xguard.assimilation.tuning import SELF_TUNING, EnsembleFilter
from xguard.priors.base import NoiseBelief, Prior
from xguard.priors.covariance import Covariance
from xguard.registry import Registry

EXACT = 1e-4  # A known value gets this share of the step's own variance as its error.
# Further back than this, 32 members add more sampling noise than information.
LONGEST_SAMPLED_LAG = 4
LONGEST_LINEAR_LAG = 8


@dataclass(frozen=True)
class Filter(ABC):
    """A method that goes one frame at a time, and takes known values and a background.

    It revises up to `lag` earlier frames. Its history holds at least `reach` frames, which means
    over time need. A forecast has no update that `couples` its members.

    To add an ensemble update, subclass this in a file of `xguard.assimilation`, write `update`,
    and decorate the class with `UPDATES.register(name)`. `method=name` then selects it.
    """

    lag: int = 0
    couples: bool = False
    reach: int = 0
    # An error of the observations that was estimated cannot be told from one of a fitted Q.
    errors_given: bool = field(default=False, repr=False)
    # Its localisation is in the units of the geometry.
    fixed: EnsembleFilter = field(default=SELF_TUNING, repr=False)
    stride = 1
    sequential = True
    mixes_times = True
    fewest_members = 1

    @classmethod
    def for_analysis(cls, prior: Prior, lag: int | None, reach: int) -> Self:
        """By default, the lag follows the prior's memory and covers the longest mean over time."""
        if lag is None:
            more = (LONGEST_LINEAR_LAG - LONGEST_SAMPLED_LAG) * prior.linearity
            longest = LONGEST_SAMPLED_LAG + round(more)
            lag = max(min(prior.memory // 6, longest), 1, reach)
        return cls(lag, couples=True, reach=reach)

    def __str__(self) -> str:
        return next(name for name, update in UPDATES.items() if update is type(self))

    def context(self, prior: Prior) -> int:
        return prior.order

    @abstractmethod
    def update(
        self, prior: Prior, state: State, step: Step, noise: Noise, executor: MemberExecutor
    ) -> tuple[State, Tensor]:
        """Return the state and the next frame (members, state), given `step.likelihood` if any."""

    def advance(
        self,
        prior: Prior,
        state: State,
        steps: Sequence[Step],
        noise: Noise,
        executor: MemberExecutor,
    ) -> State:
        (step,) = steps
        if state.adaptive.monitor.needed_variance:
            state = self._recovered(prior, state, step, noise)
        if step.known is None:
            state, frame = self.update(prior, state, step, noise, executor)
            # Observations keep the error of the fit from adding up, so only a free step has it.
            error = None if step.likelihood else prior.lasting_error(step.phase, noise.lasting())
            frame = frame if error is None else frame + error
        else:
            state, frame, unused = self._filled(prior, state, step, noise, executor)
            if step.background is not None:
                step = replace(step, likelihood=unused)
                state, frame = self._corrected_background(prior, state, step, frame, noise)
        return state.extended(prior.tied(frame)[:, None], self.reach)

    def _recovered(self, prior: Prior, state: State, step: Step, noise: Noise) -> State:
        """Widen a diverged ensemble, since no update moves one that is sure of the wrong state."""
        share, past = state.adaptive.monitor.needed_variance, state.past(self.lag)
        climate = prior.start(step.phase[:, :2] - step.pace, noise.at(step.time, Purpose.RECOVERY))
        latest = mixed_with_climate(state.history[:, -prior.order :], climate, share)
        state = state.revised([*past[: -prior.order], *latest.unbind(1)], self.lag)
        # The inflation that a lost state ran up would keep members far from any that are possible.
        return state.adapted(
            monitor=DivergenceMonitor(),
            inflation=0.0,
            reduced_covariance=None,
            error_evidence=None,
            drift=None,
        )

    def _filled(
        self, prior: Prior, state: State, step: Step, noise: Noise, executor: MemberExecutor
    ) -> tuple[State, Tensor, Likelihood | None]:
        """Fill the holes in `step.known` from the prior, and from the observations that touch them.

        The likelihood that is returned holds the other observations.
        """
        assert step.known is not None
        known, unused, inside = step.known, step.likelihood, None
        holes, frame = known.isnan().any(0), known.expand(len(state.history), -1)
        if unused:
            touching = unused.of_frame(0, len(holes))(holes[None].float())[0] > 0
            inside, unused = unused.where(touching), unused.where(~touching)
        together = self.couples and len(frame) >= FEWEST_MEMBERS
        kriges = len(known) == 1 and (together or not inside) and prior.kriges(~holes)
        # A frame also tells of a gap just before it, unless kriging has already looked ahead.
        agreed = (state.history == state.history[0]).all(0)
        after_gap = self.couples and step.background is None and self.lag > 0 and len(known) == 1
        after_gap = after_gap and not (bool(agreed.all()) or prior.kriges(agreed[-1]))

        if after_gap or (bool(holes.any()) and not kriges):
            given = (~holes & prior.geometry.active.flatten()).nonzero()[:, 0]
            if kriges:  # Only the large scales bear on the gap, and a few values give those.
                given = given[
                    torch.isin(given % prior.geometry.cells, prior.geometry.some_cells(512))
                ]
            likelihood = Likelihood.of_elements(given, known, EXACT * prior.covariance.variance())
            likelihood = likelihood + inside if inside and not kriges else likelihood
            state, filled = self.update(
                prior, state, replace(step, likelihood=likelihood), noise, executor
            )
            frame = torch.where(known.isnan(), filled, known)
        if kriges or not (after_gap or bool(holes.any())):
            # The reduced-rank filter has not followed this step, and must start afresh.
            state = state.adapted(reduced_covariance=None)
        if not bool(holes.any()):  # A filter whose state is given has not diverged.
            state = state.adapted(monitor=DivergenceMonitor())
        elif kriges:
            normal = noise.at(step.time, Purpose.KRIGING)
            phases = torch.cat([step.phase[:, :2] - step.pace, step.phase[:, :2]])
            normal = centred(normal) if together else normal
            frame = prior.kriged(known, state.history[:, -1], phases, normal)
            state, frame = self._by_ensemble(
                prior, state, replace(step, likelihood=inside), frame, noise
            )
        return state, frame, unused

    def _by_ensemble(
        self, prior: Prior, state: State, step: Step, frame: Tensor, noise: Noise
    ) -> tuple[State, Tensor]:
        """Update a `frame` that was drawn without `step.likelihood`, by its sample covariance."""
        if not step.likelihood:
            return state, frame
        zero = Covariance([], torch.zeros_like(frame[0]))
        update = SquareRootUpdate(
            prior, [*state.past(self.lag), frame], zero, step.time, noise, self.fixed
        )
        _, linear, state = update.prepared(step.likelihood, state)
        if not linear:
            return state, frame
        (*past, frame), adaptive = update(
            linear, ProjectedCovariance(linear, zero), None, state.adaptive
        )
        return replace(state.revised(past, self.lag), adaptive=adaptive), frame

    def _corrected_background(
        self, prior: Prior, state: State, step: Step, frame: Tensor, noise: Noise
    ) -> tuple[State, Tensor]:
        """Draw from N(`frame`, B) given the observations, where B is the background's error."""
        assert step.known is not None
        assert step.background is not None
        likelihood, past = step.likelihood, state.past(self.lag)
        together = self.couples and len(frame) >= FEWEST_MEMBERS
        # An ensemble has its own spread, and gets only as much of B as the innovations ask for.
        own = together and len(step.known) > 1 and step.background.estimated
        covariance = step.background.beyond_spread(prior, step.known, whole=own)
        belief = NoiseBelief(0.0, math.inf) if own else None
        update = SquareRootUpdate(
            prior, [*past, frame], covariance, step.time, noise, self.fixed, belief
        )
        state, normal = (
            state.adapted(reduced_covariance=None),
            noise.at(step.time, Purpose.BACKGROUND),
        )
        normal = centred(normal) if together else normal
        if likelihood:
            likelihood, linear, state = update.prepared(likelihood, state)
        if not likelihood:
            return state, frame + covariance.times(update.multiple(state.adaptive)).sample(normal)
        # Members that differ, as an ensemble's do, or in frames that a mean covers, are updated.
        differ = len(step.known) > 1 or likelihood.size > frame.shape[1]
        if revised := differ and together:
            projected = ProjectedCovariance(linear, covariance)
            (*past, frame), adaptive = update(linear, projected, None, state.adaptive)
            state = replace(state.revised(past, self.lag), adaptive=adaptive)
        covariance = covariance.times(update.multiple(state.adaptive))
        latest = likelihood.given_earlier(past, unrevised=not revised)
        conditioner = MatheronConditioner(ProjectedCovariance(latest, covariance), normal)
        return state, conditioner(frame + covariance.sample(normal), 1.0)


UPDATES: Registry[type[Filter]] = Registry("xguard.assimilation")

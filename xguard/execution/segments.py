"""Plan the segments of a run, each from the latest frames that the system still remembers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from xguard.execution.history import kept_history
from xguard.execution.job import Job
from xguard.execution.plan import InitialCondition, Run, Segment
from xguard.execution.restart import Restart
from xguard.grid.clock import Clock
from xguard.observations.background_error import Backgrounds
from xguard.observations.likelihood_series import LikelihoodSeries
from xguard.observations.preprocessing import AnalysisInputs
from xguard.observations.window import consecutive
from xguard.priors.external import DynamicsPrior

MOST_PARTIAL = 8  # It is worth going through this many frames with holes to reach the period.
MOST_UNREAD = 2**26  # A task may look for its start among frames with this many values.


@dataclass(frozen=True)
class Start:
    """The search for where to begin a period from step `first`, among the `earlier` steps.

    A step needs `context` frames, which are complete if they have values all over the `domain`.
    """

    earlier: np.ndarray
    first: int
    context: int
    domain: np.ndarray

    def find(self, read: Callable[[np.ndarray], Any]) -> tuple[InitialCondition, int, np.ndarray]:
        """Return the initial condition, the first step to sample, and later steps with some values.

        `read` gives the frames at some steps. The search goes back from the period, and stops at
        the first `context` complete frames in a row.
        """
        earlier, context, size = self.earlier, self.context, len(self.domain)
        if not context:
            return (
                InitialCondition(np.empty((1, 0, size)), cold=False),
                self.first,
                np.empty(0, int),
            )
        found: dict[int, np.ndarray] = {}
        complete: set[int] = set()
        while len(earlier) and len(found) < context + MOST_PARTIAL:
            earlier, steps = np.split(earlier, [max(0, len(earlier) - context - MOST_PARTIAL)])
            frames = np.asarray(read(steps))
            for step, frame in zip(steps[::-1].tolist(), frames.swapaxes(0, 1)[::-1], strict=True):
                present = ~np.isnan(frame[:, self.domain])
                if not present.any():
                    continue
                found[step] = frame
                if present.all():
                    complete.add(step)
                if complete.issuperset(history := range(step, step + context)):
                    stacked = np.stack([found[s] for s in history], 1)
                    return (
                        InitialCondition(stacked, cold=False),
                        history.stop,
                        _from(found, history.stop),
                    )

        anchor = min(found, default=self.first - 1)
        frame = found.get(anchor, np.full((1, size), np.nan))
        return InitialCondition(frame[:, None], cold=True), anchor + 1, _from(found, anchor + 1)

    @property
    def latest(self) -> np.ndarray | None:
        """The last `context` steps, if they are in a row."""
        steps = self.earlier[len(self.earlier) - self.context :]
        return steps if len(steps) == self.context > 0 and np.ptp(steps) < self.context else None

    def approach(self, clock: Clock, frames: np.ndarray) -> Segment:
        """Plan the run up to the period and its first step, given all the earlier `frames`."""

        def read(steps: np.ndarray) -> np.ndarray:
            return frames[:, np.searchsorted(self.earlier, steps)]

        origin, begin, known = self.find(read)
        steps, held = np.arange(begin, self.first + 1), np.arange(-origin.frames.shape[1], 0)
        times, phase = clock.keys(steps)[:, None], clock.phase(steps)[:, None]
        origin = replace(origin, phase=clock.phase(begin + held)[None])
        return origin, Run(steps, times, phase, self.first, known, read(known))


def _from(found: dict[int, np.ndarray], begin: int) -> np.ndarray:
    return np.array(sorted(step for step in found if step >= begin), int)


def plan_segment(
    job: Job,
    trajectory: int,
    period: np.ndarray,
    usable: np.ndarray,
    likelihoods: LikelihoodSeries | None = None,
    backgrounds: Backgrounds | None = None,
    resumed: tuple[InitialCondition, int] | None = None,
) -> Segment:
    """Plan the run over the consecutive steps of `period`, given the frames at `usable` steps.

    It begins at the latest of those, unless it is `resumed` from an initial condition at a step.
    """
    transform, gridded, first = job.transform, job.transform.gridded, int(period[0])
    if resumed:
        origin, begin = resumed
        known_steps = usable[(usable >= begin) & (usable < first)]
    else:
        origin, begin, known_steps = _start(job, trajectory, usable, first)
    known_steps = np.concatenate([known_steps, np.intersect1d(usable, period)])
    known = np.empty((1, 0, gridded.size))
    if len(known_steps):
        known = gridded.states(known_steps, trajectory)
    if not job.method.sequential:
        _require_complete_start(job, origin, known, first)
    if origin.cold and isinstance(transform.model.prior, DynamicsPrior):
        given = known[:, :1] if begin in known_steps[:1] else np.full((1, 1, gridded.size), np.nan)
        if np.isnan(given[..., transform.domain]).any():
            raise ValueError(
                "Your model needs a whole state to start from, at or before "
                f"{gridded.clock.text(first)}. Give one, or begin later with time=."
            )
    steps = np.arange(begin, period[-1] + 1)
    times, phase = gridded.clock.keys(steps)[:, None], transform.phase(steps, trajectory, period)
    held = np.arange(begin - origin.frames.shape[1], begin)
    origin = replace(origin, phase=transform.phase(held, trajectory)[None])
    run = Run(
        steps, times, phase[:, None], first, known_steps, known, likelihoods, backgrounds or {}
    )
    return origin, run


def plan_forecasts(job: Job, steps: np.ndarray) -> list[list[Segment]]:
    """Plan a run for each trajectory and each row of `steps`, which sees no later frame."""
    gridded = job.transform.gridded
    return [
        [plan_segment(job, trajectory, own, gridded.steps[gridded.steps < own[0]])]
        for trajectory in range(len(gridded.trajectories))
        for own in steps
    ]


def plan_analysis(
    job: Job, steps: np.ndarray, inputs: AnalysisInputs, restart: Restart | None
) -> list[list[Segment]]:
    """Plan a segment for each trajectory and each stretch of consecutive `steps`."""
    runs = []
    for i, likelihoods in enumerate(inputs.likelihoods):
        first = [(restart.initial_condition(i, job.transform), restart.last + 1)] if restart else []
        given = inputs.usable, likelihoods, inputs.backgrounds
        stretches = zip_longest(consecutive(steps), first)
        runs.append(
            [plan_segment(job, i, period, *given, resumed) for period, resumed in stretches]
        )
    return runs


def _start(
    job: Job, trajectory: int, usable: np.ndarray, first: int
) -> tuple[InitialCondition, int, np.ndarray]:
    """See `Start.find`. For a lazy result, frames are left for its tasks to read."""
    transform, gridded, prior = job.transform, job.transform.gridded, job.transform.model.prior
    context, read = job.method.context(prior), partial(gridded.states, trajectory=trajectory)
    earlier = usable[(usable < first) & (usable >= first - prior.memory - context)]
    start, nothing = Start(earlier, first, context, transform.domain), np.empty(0, int)
    short = job.method.sequential and len(earlier) and start.latest is None
    if short and (kept := kept_history(transform, trajectory, int(earlier[-1]))) is not None:
        return InitialCondition(kept, cold=False), int(earlier[-1]) + 1, nothing
    if not (job.options.lazy and gridded.lazy):
        return start.find(read)
    # Any operation on a lazy result would have renamed it, so one with this name has no holes.
    fields = (gridded.ds[name] for name in gridded.variables)
    untouched = all(f.chunks and f.data.name.startswith(f"{job.lazy_name}-") for f in fields)
    if untouched and start.latest is not None:
        return InitialCondition(read(start.latest), cold=False), int(earlier[-1]) + 1, nothing
    values = len(earlier) * gridded.size * gridded.ds.sizes.get(gridded.axes.member, 1)
    # The paper's methods place their windows, and refuse holes, by what the frames hold.
    if job.method.sequential and not transform.forcing and 0 < values <= MOST_UNREAD:
        approach = partial(start.approach, gridded.clock)
        return InitialCondition(read(earlier), cold=False, approach=approach), first, nothing
    return start.find(read)


def _require_complete_start(
    job: Job, origin: InitialCondition, known: np.ndarray, first: int
) -> None:
    """The paper's methods take whole frames before their first step, and none after."""
    context = job.method.context(job.transform.model.prior)
    begin = job.transform.gridded.clock.text(first)
    if origin.cold:
        raise ValueError(
            f"{job.method} starts from {context} complete frames in a row before {begin}, "
            "and the data have fewer. Give more frames or a smaller history=, or use the "
            "default method, which can start from any."
        )
    if not np.isnan(known).all():
        raise ValueError(
            f"{job.method} takes no values of the grid after the {context} complete frames "
            f"that it starts from. Drop frames with holes before {begin}, give "
            "background=False for the later ones, or use the default method."
        )

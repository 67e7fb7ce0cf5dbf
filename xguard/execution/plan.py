"""The plan of a run: plain arrays in the data's units, which are all that a task needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from xguard.assimilation.propagation import of_rows
from xguard.assimilation.state import AdaptiveState
from xguard.observations.background_error import BackgroundError, Backgrounds
from xguard.observations.likelihood_series import LikelihoodSeries
from xguard.observations.quantities import Quantity
from xguard.priors.climatology import Climatology
from xguard.transform import RangeCheck


@dataclass(frozen=True)
class InitialCondition:
    """The `frames` (1 or members, frames, state) just before a run, and their phases, likewise.

    If it is `cold`, the history is drawn from the prior, and ends in the one frame given. With an
    `approach`, the frames are lazy and may have holes. That function turns them into the true
    initial condition, and a run from there that ends in the first step of this one.
    """

    frames: Any  # This is a dask array only if the start is not `cold`.
    cold: bool
    adaptive: AdaptiveState = field(default_factory=AdaptiveState)
    phase: np.ndarray = field(default_factory=lambda: np.empty((1, 0, 2)))
    approach: Callable[[np.ndarray], Segment] | None = None
    own: bool = False  # The frames are a filter's own, and so have no error of measurement.

    def of_members(self, members: slice) -> InitialCondition:
        return replace(self, frames=of_rows(self.frames, members))

    @staticmethod
    def together(origins: Sequence[InitialCondition], members: int) -> InitialCondition:
        """Join those of several trajectories, with a row for each member and trajectory."""
        if len(origins) == 1:
            return origins[0]
        frames = [np.broadcast_to(o.frames, (members, *o.frames.shape[1:])) for o in origins]
        phase = np.tile(np.concatenate([o.phase for o in origins]), (members, 1, 1))
        return replace(origins[0], frames=np.concatenate(np.stack(frames, 1)), phase=phase)


@dataclass(frozen=True)
class Run:
    """Consecutive `steps` of one trajectory; those before `first` only bridge a gap.

    `known` (1 or members, len(known_steps), state), which may be a dask array, holds values on
    the grid. From `first` on they may be a background, with the error in `backgrounds`.
    """

    steps: np.ndarray
    times: np.ndarray  # These (steps, cases) name each step for the noise.
    phase: np.ndarray  # These are (steps, cases, 2), followed by any response to a forcing.
    first: int
    known_steps: np.ndarray
    known: Any
    likelihoods: LikelihoodSeries | None = None
    backgrounds: Backgrounds = field(default_factory=dict)

    def background_at(self, step: int) -> BackgroundError | None:
        """Return the error of the values that are known at `step`, or None if they are exact."""
        begun = [first for first in self.backgrounds if first <= step]
        return self.backgrounds[max(begun)] if begun and step >= self.first else None

    @staticmethod
    def together(runs: Sequence[Run]) -> Run:
        """Join forecasts of one length, with a case for each if their times differ."""
        if all(run.first == runs[0].first for run in runs) and runs[0].phase.shape[2] == 2:
            return runs[0]
        times, phase = ([getattr(run, name) for run in runs] for name in ("times", "phase"))
        return replace(runs[0], times=np.concatenate(times, 1), phase=np.concatenate(phase, 1))

    def phase_at(self, row: int, members: int) -> np.ndarray:
        """Return the phase (1 or members, 2), where the members of all cases take turns."""
        cases = self.phase.shape[1]
        return np.tile(self.phase[row], (1 if cases == 1 else members // cases, 1))

    def part(self, first: int, stop: int) -> Run:
        """Select the steps from `first` up to `stop`, without their `known` values."""
        inside = slice(*np.searchsorted(self.steps, [first, stop]))
        given = slice(*np.searchsorted(self.known_steps, [first, stop]))
        return replace(
            self,
            steps=self.steps[inside],
            times=self.times[inside],
            phase=self.phase[inside],
            known_steps=self.known_steps[given],
            known=None,
        )

    def known_in(self, first: int, stop: int, members: slice) -> Any:
        known = of_rows(self.known, members)[
            :, slice(*np.searchsorted(self.known_steps, [first, stop]))
        ]
        return known if known.size else np.empty(known.shape)


Segment = tuple[InitialCondition, Run]


@dataclass(frozen=True)
class SharedInputs:
    """What all the tasks of one call share. The `climatology` is in the data's units.

    Without `feedback`, only the diagnostics of rejected observations are kept. See
    `ClusterExecutor` for `share` and `rivals`.
    """

    climatology: Climatology
    range_check: RangeCheck
    pace: np.ndarray  # The phase moves this far in a step.
    seed: int
    device: str | None
    dtype: np.dtype
    error_root: np.ndarray | None = None
    quantities: Sequence[Quantity] = ()
    feedback: bool = False
    share: int | None = None
    rivals: int = 1
    start_error: np.ndarray | None = None  # It is in the data's units, or None to estimate it.

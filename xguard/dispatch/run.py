"""A run as plain arrays in the data's units: all that a task needs beside the prior."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from xguard.observations.quantities import Quantity
from xguard.priors.climatology import Climatology
from xguard.sampling.background import Scale
from xguard.sampling.experience import Experience
from xguard.sampling.propagation import of_rows


@dataclass(frozen=True)
class Readings:
    """Observations in order of `step`. A `variance` of NaN is left to the sampler to estimate.

    `quantity` is a number among `Common.quantities`. `station` is the row of `Common.error_root`
    that correlates each error with others, or -1. `number` names each in the sampler's verdicts,
    and `tolerance` multiplies the limit for a gross error. `key` names the station from call to
    call, and `persistence` is the correlation of its errors a step apart.
    """

    step: np.ndarray
    operator: sparse.csr_array
    quantity: np.ndarray
    value: np.ndarray
    variance: np.ndarray
    station: np.ndarray
    number: np.ndarray
    tolerance: np.ndarray
    key: np.ndarray
    persistence: np.ndarray

    def between(self, first: int, stop: int) -> "Readings":
        return self[slice(*np.searchsorted(self.step, [first, stop]))]

    def __getitem__(self, rows: slice | np.ndarray) -> "Readings":
        return Readings(**{name: values[rows] for name, values in vars(self).items()})


@dataclass(frozen=True)
class Doubt:
    """A background's anomalies count with `weight`, and then have the standard `deviation`.

    Both are (state,). A weight of zero leaves the value unknown. A `seasonal` deviation is the
    year's mean, and follows the climate's.
    """

    deviation: np.ndarray
    weight: np.ndarray
    scale: Scale
    seasonal: bool


@dataclass(frozen=True)
class Origin:
    """The frames (1 or members, frames, state) just before a run, and their phases, likewise.

    If `cold`, the history is drawn from the prior, and ends in the one frame given. With an
    `approach`, the frames are lazy and may have holes. It turns them into the true origin, and a
    run from there that ends in the first step of this one.
    """

    frames: Any  # a dask array only if not `cold`
    cold: bool
    experience: Experience = field(default_factory=Experience)
    phase: np.ndarray = field(default_factory=lambda: np.empty((1, 0, 2)))
    approach: Callable[[np.ndarray], "Segment"] | None = None

    def of_members(self, members: slice) -> "Origin":
        return replace(self, frames=of_rows(self.frames, members))

    @staticmethod
    def together(origins: Sequence["Origin"], members: int) -> "Origin":
        """Those of several trajectories as one, with a row for each member and trajectory."""
        if len(origins) == 1:
            return origins[0]
        frames = [np.broadcast_to(o.frames, (members, *o.frames.shape[1:])) for o in origins]
        phase = np.tile(np.concatenate([o.phase for o in origins]), (members, 1, 1))
        return replace(origins[0], frames=np.concatenate(np.stack(frames, 1)), phase=phase)


@dataclass(frozen=True)
class Run:
    """Consecutive `steps` of one trajectory; those before `first` only bridge a gap.

    `known` (1 or members, len(known_steps), state), which may be a dask array, holds values on
    the grid. From `first` on they are a `background`, if that is given.
    """

    steps: np.ndarray
    times: np.ndarray  # (steps, cases): each step's name for the noise
    phase: np.ndarray  # (steps, cases, 2), and after those two any response to forcing
    first: int
    known_steps: np.ndarray
    known: Any
    readings: Readings | None = None
    background: Doubt | None = None

    @staticmethod
    def together(runs: Sequence["Run"]) -> "Run":
        """Forecasts of one length as one run, with a case for each if their times differ."""
        if all(run.first == runs[0].first for run in runs) and runs[0].phase.shape[2] == 2:
            return runs[0]
        times, phase = ([getattr(run, name) for run in runs] for name in ("times", "phase"))
        return replace(runs[0], times=np.concatenate(times, 1), phase=np.concatenate(phase, 1))

    def phase_at(self, row: int, members: int) -> np.ndarray:
        """(1 or members, 2), where the members of all cases take turns."""
        cases = self.phase.shape[1]
        return np.tile(self.phase[row], (1 if cases == 1 else members // cases, 1))

    def part(self, first: int, stop: int) -> "Run":
        """The steps from `first` up to `stop`, without their `known` values."""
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


Segment = tuple[Origin, Run]


@dataclass(frozen=True)
class Common:
    """What all the tasks of one call share. The `climatology` is in the data's units.

    Without `feedback`, only the verdicts that reject are kept. See `ClusterCrew` for `share` and
    `rivals`.
    """

    climatology: Climatology
    pace: np.ndarray  # how far the phase moves in a step
    seed: int
    device: str | None
    dtype: np.dtype
    error_root: np.ndarray | None = None
    quantities: Sequence[Quantity] = ()
    feedback: bool = False
    share: int | None = None
    rivals: int = 1

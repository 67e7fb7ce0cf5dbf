"""The assimilation window: which observations a call uses, and at which steps."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from xguard.grid.gridded import Gridded
from xguard.observations.table import ObservationTable, Status
from xguard.observations.timing import steps_within

ON_TIME = 0.1  # An instant within this share of a step is taken to be at that step.


@dataclass(frozen=True)
class AssimilationWindow:
    """Observations are assimilated at `steps`, which follow `held` frames of history.

    The grid's frames at the `usable` steps may be read. A restart has had the steps up to `done`.
    """

    steps: np.ndarray
    usable: np.ndarray
    held: int = 0
    done: int | None = None

    def select(self, table: ObservationTable) -> ObservationTable:
        """Select the observations to assimilate, and those to estimate station bias from.

        Observations inside the window get `used=True`. Those outside it that overlap the gridded
        record get `used=False`, and serve only to estimate bias and error.
        """
        step, labels = table["step"], table.rows.index
        inside = np.isin(step, self.steps)
        if self.done is not None:
            table.flags.mark(labels[step <= self.done], Status.NOT_AFTER_THE_RESTART)
        table.flags.mark(labels[~inside], Status.OUTSIDE_THE_PERIOD)
        long = np.flatnonzero(inside & (table["duration"] > 0))
        offset, duration = table.rows[["offset", "duration"]].iloc[long].to_numpy(float).T
        first = steps_within(step[long] + offset, duration)[0]
        early = long[~self._reaches(step[long], first)]
        table.flags.mark(labels[early], Status.BEGINNING_BEFORE_THE_PERIOD)
        inside[early] = False
        return table.assign(used=inside, between=False).where(inside | np.isin(step, self.usable))

    def _reaches(self, step: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """Return whether the run still holds the `earlier` step when it comes to `step`."""
        if not len(self.steps):
            return np.zeros(len(step), bool)
        firsts = np.array([stretch[0] for stretch in consecutive(self.steps)])
        first = firsts[np.searchsorted(firsts, step, "right") - 1]
        return earlier >= first - np.where(first == firsts[0], self.held, 0)

    def between_steps(self, table: ObservationTable, gridded: Gridded) -> ObservationTable:
        """Move instants that lie between two steps to the later one, and mark them `between`.

        That needs both steps to be sampled, or both to be on the grid if the report is not used.
        """
        step, offset = table["step"], table["offset"]
        later = step + (offset > 0)
        between = (np.abs(offset) > ON_TIME) & at_instants(table, gridded)
        if not between.any():
            return table
        sampled, on_grid = np.setdiff1d(self.steps, self.usable), np.isin(later, self.usable)
        free = np.isin(later, sampled) & self._reaches(later, later - 1)
        overlapping = on_grid & np.isin(later - 1, self.usable)
        between &= np.where(table["used"], free & np.isin(step, sampled), overlapping)
        moved = table.rows.assign(
            step=np.where(between, later, step),
            offset=np.where(between, offset + (step - later), offset),
            between=between,
        )
        return replace(table, rows=moved.sort_values(["trajectory", "step"], kind="stable"))


def at_instants(table: ObservationTable, gridded: Gridded) -> np.ndarray:
    """Return whether each row is an instant, of a variable whose frames are instants."""
    instants = [i for i, name in enumerate(gridded.variables) if gridded.interval(name).instant]
    return (table["duration"] == 0) & np.isin(table["variable"], instants)


def observed_steps(table: ObservationTable) -> np.ndarray:
    """Return the step of each row, and also the step at which each mean over several begins."""
    step, offset, duration = table.rows[table["duration"] > 0][
        ["step", "offset", "duration"]
    ].T.values
    return np.concatenate([table["step"], steps_within(step + offset, duration)[0].astype(int)])


def as_intervals(rows: pd.DataFrame) -> pd.DataFrame:
    """Turn instants `between` steps into means over one step, which interpolate linearly."""
    between = rows["between"]
    return rows.assign(offset=rows["offset"] + 0.5 * between, duration=rows["duration"] + between)


def consecutive(steps: np.ndarray) -> list[np.ndarray]:
    """Split ascending `steps` at every gap."""
    return np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1)

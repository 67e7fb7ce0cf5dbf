"""Which observations a call uses, and at which steps."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from xguard.calls.period import consecutive
from xguard.labels.gridded import Gridded
from xguard.observations.tally import Status, Tally
from xguard.observations.timing import is_instant, steps_within

ON_TIME = 0.1  # of a step


@dataclass(frozen=True)
class Window:
    """Observations are used at `steps`, which follow `held` frames of history.

    The grid's frames at `usable` steps may be read. A restart has had the steps up to `done`.
    """

    steps: np.ndarray
    usable: np.ndarray
    held: int
    done: int | None
    may_be_empty: bool

    def relevant(self, rows: pd.DataFrame, tally: Tally) -> pd.DataFrame:
        """Those that are `used`, and those that only teach. All but the former get a status."""
        step = rows["step"].to_numpy()
        inside, placed = np.isin(step, self.steps), rows["status"].to_numpy() == Status.USED
        if self.done is not None:
            tally.mark(rows.index[step <= self.done], Status.NOT_AFTER_THE_RESTART)
        tally.mark(rows.index[~inside], Status.OUTSIDE_THE_PERIOD)
        long = np.flatnonzero(inside & placed & (rows["duration"].to_numpy() > 0))
        offset, duration = rows[["offset", "duration"]].iloc[long].to_numpy(float).T
        first = steps_within(step[long] + offset, duration)[0]
        early = long[~self._reaches(step[long], first)]
        tally.mark(rows.index[early], Status.BEGINNING_BEFORE_THE_PERIOD)
        inside[early] = False
        rows, keep = rows.assign(used=inside), placed & (inside | np.isin(step, self.usable))
        return rows if keep.all() else rows[keep]

    def _reaches(self, step: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """Whether the run holds the `earlier` step when it comes to `step`."""
        if not len(self.steps):
            return np.zeros(len(step), bool)
        firsts = np.array([stretch[0] for stretch in consecutive(self.steps)])
        first = firsts[np.searchsorted(firsts, step, "right") - 1]
        return earlier >= first - np.where(first == firsts[0], self.held, 0)

    def between_steps(self, rows: pd.DataFrame, gridded: Gridded) -> pd.DataFrame:
        """With instants that lie between two steps at the later, and marked `between`.

        That needs both to be sampled, or both to be on the grid for a report that only teaches.
        """
        instants = [i for i, name in enumerate(gridded.variables) if is_instant(gridded, name)]
        step, offset = rows["step"].to_numpy(), rows["offset"].to_numpy()
        later = step + (offset > 0)
        between = (np.abs(offset) > ON_TIME) & (rows["duration"].to_numpy() == 0)
        between &= rows["variable"].isin(instants).to_numpy()
        if not between.any():
            return rows
        sampled, on_grid = np.setdiff1d(self.steps, self.usable), np.isin(later, self.usable)
        free = np.isin(later, sampled) & self._reaches(later, later - 1)
        taught = on_grid & np.isin(later - 1, self.usable)
        between &= np.where(rows["used"], free & np.isin(step, sampled), taught)
        moved = rows.assign(
            step=np.where(between, later, step),
            offset=np.where(between, offset + (step - later), offset),
            between=between,
        )
        return moved.sort_values(["trajectory", "step"], kind="stable")


def as_intervals(rows: pd.DataFrame) -> pd.DataFrame:
    """The mean over one step round an instant is the linear interpolation to it."""
    between = rows["between"]
    return rows.assign(offset=rows["offset"] + 0.5 * between, duration=rows["duration"] + between)

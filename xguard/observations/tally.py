"""What becomes of each report."""

from enum import IntEnum

import numpy as np
import pandas as pd


class Status(IntEnum):
    """Each name, in lower case, is a word of the feedback table."""

    USED = 0
    WITHOUT_A_TIME = 1
    ON_A_DAY_THAT_THE_CALENDAR_LACKS = 2
    WITHOUT_A_POSITION = 3
    OF_ANOTHER_TRAJECTORY = 4
    OFF_THE_GRID = 5
    OUTSIDE_THE_DOMAIN = 6
    FLAGGED = 7
    NOT_AFTER_THE_RESTART = 8
    OUTSIDE_THE_PERIOD = 9
    BEGINNING_BEFORE_THE_PERIOD = 10
    DUPLICATED = 11
    NOT_NEAREST_TO_A_STEP = 12
    COVERING_TOO_LITTLE_OF_A_STEP = 13
    FAR_FROM_THE_CLIMATE = 14
    FAR_FROM_THEIR_NEIGHBOURS = 15
    FAR_FROM_THE_ENSEMBLE = 16
    STUCK = 17

    @property
    def text(self) -> str:
        return self.name.lower().replace("_", " ")


class Tally:
    """Follows reports through a table whose rows are dropped and merged.

    A row's index label is the number of one of its reports; `owner` holds that label for each.
    """

    def __init__(self, status: np.ndarray) -> None:
        self.status = status.copy()
        self.owner = np.arange(len(status), dtype=np.int32)

    def mark(self, labels: np.ndarray | pd.Index, status: Status) -> None:
        """All reports in the rows with these labels, unless they have a status already."""
        if len(labels):
            marked = np.zeros(len(self.status), bool)
            marked[labels] = True
            self.status[marked[self.owner] & (self.status == Status.USED)] = status

    def without(self, rows: pd.DataFrame, unwanted: np.ndarray, status: Status) -> pd.DataFrame:
        self.mark(rows.index[unwanted], status)
        return rows[~unwanted] if unwanted.any() else rows

    def merge(self, labels: pd.Index, into: np.ndarray | pd.Index) -> None:
        """The rows with these `labels` become those labelled `into`."""
        moved = np.arange(len(self.status), dtype=np.int32)
        moved[labels] = into
        self.owner = moved[self.owner]

    @property
    def used(self) -> int:
        return int((self.status == Status.USED).sum())

    @property
    def others(self) -> str:
        counts = np.bincount(self.status, minlength=len(Status))
        return ", ".join(f"{counts[s]:,} {s.text}" for s in Status if s and counts[s])

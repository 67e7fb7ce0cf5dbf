"""The table of observations: its schema, and the quality-control flag of every report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from xguard.observations.quantities import Quantity

PLACE = ["row", "column"]
SIZES = ["height", "width"]
CORNER = ["bottom", "left"]
# Reports that agree in these columns come from one site, which has one bias and one error.
SITE = ["quantity", *PLACE, "layer", *SIZES, "duration", "station"]

NUMBER, WHOLE, FLAG, TEXT = "fi", "i", "b", "O"  # These are the kinds of NumPy's types.
SCHEMA = {
    # These columns are read from the source, by `ingest`.
    "source": (WHOLE, "Numbers the variables of all sources."),
    "variable": (WHOLE, "The number of what was measured, among the table's quantities."),
    "quantity": (TEXT, "Its name."),
    "station": (TEXT, "The station's identifier, or empty."),
    "trajectory": (WHOLE, "The position among the grid's trajectories."),
    "step": (WHOLE, "The grid's step. A mean over several belongs to the one in which it ends."),
    "offset": (NUMBER, "Steps from the centre of that step to the time, or to a mean's end."),
    "duration": (NUMBER, "The length in steps of a mean over several, and otherwise zero."),
    "row": (NUMBER, "The fractional index along the grid's first axis."),
    "column": (NUMBER, "The same along the second, and zero on a line."),
    "layer": (NUMBER, "The fractional index among the grid's levels."),
    "level": (NUMBER, "The source's own vertical coordinate, if the grid has none."),
    "bottom": (NUMBER, "Where the box of an area mean begins on the first axis."),
    "left": (NUMBER, "The same on the second."),
    "height": (NUMBER, "The box's size on the first axis, in its units. It is zero for a point."),
    "width": (NUMBER, "The same on the second."),
    "altitude": (NUMBER, "The station's height in metres, or NaN."),
    "value": (NUMBER, "y in the grid's units. Quality control applies the anamorphosis to it."),
    "error": (NUMBER, "Its standard deviation as given, likewise, or NaN."),
    # The assimilation window adds these.
    "used": (FLAG, "The report is assimilated. Others only serve to estimate bias and error."),
    "between": (FLAG, "It is an instant that is interpolated between its step and the one before."),
    # Quality control adds these.
    "climate_mean": (NUMBER, "The climate's mean at its time and place."),
    "climate_std": (NUMBER, "The climate's standard deviation there."),
    "power": (NUMBER, "The power of its variable's anamorphosis."),
    "tolerance": (NUMBER, "A factor on every limit of quality control."),
    "site": (WHOLE, "Numbers the distinct values of the columns in SITE."),
    "measured": (NUMBER, "The value before the anamorphosis."),
    "anomaly": (NUMBER, "The value less the climate's mean."),
    # The comparison with the grid adds these.
    "first_guess": (NUMBER, "H(x) of the grid's own frames, or NaN where it has no value."),
    "departure": (NUMBER, "The value less the grid's, or NaN if the grid has none worth using."),
    "trusted": (FLAG, "The grid has a value there, and the departure is no outlier."),
    "background_weight": (NUMBER, "The share of the grid's anomalies that counts."),
    # The estimates of bias and error add these.
    "bias": (NUMBER, "The station's bias."),
    "debiased": (NUMBER, "The value less its bias and less the response to any forcing."),
    "variance": (NUMBER, "The error variance, or NaN if the filter is to estimate it."),
    "estimated": (FLAG, "No error was given."),
    "characterised": (FLAG, "The site's error is known well enough to stay apart from others."),
    "error_site": (WHOLE, "The site among the representativeness errors, or -1."),
    "superob": (WHOLE, "The number of the superobservation that it is averaged into."),
    # Verification adds these.
    "truth": (NUMBER, "The value to score against, in the ensemble's units."),
    "truth_error": (NUMBER, "Its standard deviation, or NaN."),
}


class Status(IntEnum):
    """What became of a report. Each name, in lower case, is a word of the feedback table."""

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
    HELD_FOR_THE_NEXT_CALL = 18

    @property
    def text(self) -> str:
        return self.name.lower().replace("_", " ")


class QCFlags:
    """The `status` of every report, kept while the rows of a table are dropped and merged.

    A row's index label is the number of one of its reports. `owner` holds that label for each
    report.
    """

    def __init__(self, status: np.ndarray) -> None:
        self.status = status.copy()
        self.owner = np.arange(len(status), dtype=np.int32)

    def mark(self, labels: np.ndarray | pd.Index, status: Status) -> None:
        """Flag all reports in the rows with these `labels`, unless they have a status already."""
        if len(labels):
            marked = np.zeros(len(self.status), bool)
            marked[labels] = True
            self.status[marked[self.owner] & (self.status == Status.USED)] = status

    def without(self, rows: pd.DataFrame, unwanted: np.ndarray, status: Status) -> pd.DataFrame:
        """Flag the `unwanted` rows, and return the others."""
        self.mark(rows.index[unwanted], status)
        return rows[~unwanted] if unwanted.any() else rows

    def merge(self, labels: pd.Index, into: np.ndarray | pd.Index) -> None:
        """Record that the rows with these `labels` become those labelled `into`."""
        moved = np.arange(len(self.status), dtype=np.int32)
        moved[labels] = into
        self.owner = moved[self.owner]

    @property
    def used(self) -> int:
        return int((self.status == Status.USED).sum())

    @property
    def others(self) -> str:
        """How many reports are not used for each reason, as text."""
        counts = np.bincount(self.status, minlength=len(Status))
        return ", ".join(f"{counts[s]:,} {s.text}" for s in Status if s and counts[s])

    def counted(self, proviso: str = "") -> str:
        """Return the summary's line on how many reports were used, and why the rest were not."""
        return f"{self.used:,} used{proviso}" + (
            f"; not used: {self.others}" if self.others else ""
        )


@dataclass(frozen=True)
class Reports:
    """The reports as they were read, to which the table's index labels refer."""

    variable: np.ndarray
    value: np.ndarray
    pairing: list[str]  # This says what measures what, and is empty if there is no source.
    steps: np.ndarray  # These are the steps of all time labels, with or without a value.
    times: np.ndarray | None  # These are the first source's own labels.
    places: list[xr.Dataset]  # These hold each source's times and places, if they were asked for.
    held: int = 0  # This many reports, at the end, were held by a restart.
    unitless: frozenset[int] = frozenset()  # These sources state no units.


@dataclass(frozen=True)
class ObservationTable:
    """The observations of one call, from reading to feedback.

    `rows` has some of the columns that SCHEMA declares, and no others. `operator` is A, with a row
    for each of `rows`, once that is known. Every stage returns a new table, and they all share
    `flags`.
    """

    rows: pd.DataFrame
    quantities: Sequence[Quantity]
    flags: QCFlags
    reports: Reports
    operator: sparse.csr_array = None

    def __post_init__(self) -> None:
        for name, dtype in self.rows.dtypes.items():
            if name not in SCHEMA or dtype.kind not in SCHEMA[name][0]:
                raise TypeError(f"The schema of observations has no column {name!r} of {dtype}.")

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, column: str) -> np.ndarray:
        return self.rows[column].to_numpy()

    def assign(self, **columns: Any) -> ObservationTable:
        return replace(self, rows=self.rows.assign(**columns))

    def where(self, keep: np.ndarray) -> ObservationTable:
        if keep.all():
            return self
        operator = None if self.operator is None else self.operator[keep]
        return replace(self, rows=self.rows[keep], operator=operator)

    @staticmethod
    def joined(parts: Sequence[ObservationTable]) -> ObservationTable:
        """Put together tables that were selected from one."""
        operator = sparse.vstack([part.operator for part in parts], format="csr")
        return replace(parts[0], rows=pd.concat([part.rows for part in parts]), operator=operator)

    def rejecting(self, unwanted: np.ndarray, status: Status) -> ObservationTable:
        """Flag the `unwanted` rows, and return the others."""
        self.flags.mark(self.rows.index[unwanted], status)
        return self.where(~unwanted)

    @property
    def linear(self) -> np.ndarray:
        """Whether each row measures a variable of the grid, and not a function of them."""
        return np.array([not quantity.function for quantity in self.quantities])[self["variable"]]

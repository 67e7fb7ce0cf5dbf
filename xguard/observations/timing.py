"""The step of the grid that an observation belongs to, and those that a mean over time covers."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import xarray as xr

from xguard.labels.clock import TOLERANCE
from xguard.labels.gridded import Gridded
from xguard.observations.quantities import Quantity
from xguard.observations.reading import edges


def timings(
    gridded: Gridded, quantity: Quantity, table: xr.Dataset, name: Hashable
) -> dict[str, np.ndarray]:
    """For each time: its `step`, and its `distance` from that step's centre.

    A mean over more than one step also has its `end` and its `duration`, in steps.
    """
    centre = gridded.interval_centre(gridded.variables[min(quantity.arguments.values())])
    position = gridded.clock.position(table["time"].values.ravel()) - centre
    # An interval holds the edge that bears its label. Midway between instants is the earlier one,
    # so that a daily value labelled at noon stays on its day.
    step = np.floor(position + 0.5 + (1e-6 if centre > 0 else -1e-6))
    start = end = position
    if bounds := edges(table, name, "time"):
        start, end = np.sort([gridded.clock.position(edge) - centre for edge in bounds], 0)
    long = end - start > 1 + TOLERANCE
    return {
        "step": np.where(long, steps_within(end, end - start)[1], step),
        "distance": np.where(long, 0, np.abs(position - step).round(6)),
        "end": np.where(long, end, 0),
        "duration": np.where(long, end - start, 0).round(4),
    }


def steps_within(end: np.ndarray, duration: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and last step that an interval overlaps. A step reaches half-way to the next."""
    return np.floor(end - duration + 0.5 + TOLERANCE), np.ceil(end - 0.5 - TOLERANCE)


def labelled_steps(
    gridded: Gridded, quantity: Quantity, source: xr.Dataset, name: Hashable
) -> np.ndarray:
    """The steps of every time label in `source`, and those at which its means begin."""
    timing = timings(gridded, quantity, source, name)
    firsts = steps_within(timing["end"], timing["duration"])[0][timing["duration"] > 0]
    return pd.unique(np.concatenate([timing["step"], firsts]))

"""The step of the grid that an observation belongs to, and those that a mean over time covers."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import xarray as xr

from xguard.grid.axes import time_method
from xguard.grid.calendars import (
    DAY,
    calendar_of,
    month_starts,
    split_months,
    to_labels,
    to_numbers,
)
from xguard.grid.clock import MONTH, STEP_TOLERANCE, CalendarClock
from xguard.grid.gridded import Gridded
from xguard.grid.intervals import ends_at_label
from xguard.observations.io.flattening import edges

ROWS_AT_ONCE = 2**19  # This many rows are worked on at once.
LONG = 1.2  # A mean over more than this many steps covers several. A month of 31 days is still one.


def with_intervals(table: xr.Dataset, name: Hashable, gridded: Gridded) -> xr.Dataset:
    """Add time bounds to values that span some time, and whose source gives none.

    Reports a day or more apart stand for their calendar day, and monthly or yearly ones for their
    month or year. More frequent totals end at their labels, and other values are centred on them.
    """
    times = table["time"].values
    if edges(table, name, "time") or not len(times) or not gridded.clock.calendar:
        return table
    numbers = to_numbers(times)
    spacing = _report_spacing(table, numbers)
    month, into = split_months(times)
    yearly, monthly = np.abs(spacing / MONTH - 12) < 0.2, np.abs(spacing / MONTH - 1) < 0.1
    first, months = month - month % 12 * yearly, np.where(yearly, 12, 1)
    # On a monthly grid, a lone report stands for a whole step.
    if isinstance(gridded.clock, CalendarClock):
        spacing = np.where(spacing > 0.7 * min(MONTH, gridded.clock.step), np.nan, spacing)
    # Reports at a coarse grid's own step may just have been thinned.
    spacing = np.where(
        spacing >= 0.9 * max(gridded.clock.step, DAY), max(gridded.clock.step, DAY), spacing
    )
    before = np.where((spacing < DAY) & ends_at_label(table[name]), spacing, spacing / 2)
    start = np.where(spacing == DAY, numbers - into % DAY, numbers - before)
    bounds = np.where(
        yearly | monthly,
        [month_starts(first, times), month_starts(first + months, times)],
        [start, start + spacing],
    )
    if np.isnan(bounds).all():
        return table
    like = times[~pd.isna(times)][:1]
    lower, upper = to_labels(
        bounds + 0 * numbers, like.astype("M8[us]") if like.dtype.kind == "M" else like
    )
    return table.assign_coords(time_lower=("obs", lower), time_upper=("obs", upper))


def _report_spacing(table: xr.Dataset, numbers: np.ndarray) -> np.ndarray:
    """Find how often each report's station reports, to the minute. Missed reports do not count."""
    places = {n: table[n].values for n in ("station", "lat", "lon") if n in table.variables}
    places = places or {"anywhere": np.zeros(len(numbers))}
    frame = pd.DataFrame(places | {"time": numbers})
    frame["site"] = frame.groupby(list(places), dropna=False).ngroup()
    once = frame[["site", "time"]].drop_duplicates().sort_values(["site", "time"])
    gaps = once["time"].diff().where(once["site"].diff() == 0)
    pooled = gaps.quantile(0.1, interpolation="lower")
    by_site = gaps.groupby(once["site"])
    own = by_site.quantile(0.1, interpolation="lower").where(by_site.count() >= 3, pooled)
    return np.maximum(np.round(own.to_numpy()[frame["site"]] / 60), 1) * 60


def lengths(table: xr.Dataset, name: Hashable) -> np.ndarray:
    """Return the length of each value's interval, in seconds or the time's own numbers, or NaN."""
    if bounds := edges(table, name, "time"):
        return np.abs(to_numbers(bounds[1]) - to_numbers(bounds[0]))
    return np.full(table.sizes["obs"], np.nan)


def timings(
    gridded: Gridded, variable: Hashable, table: xr.Dataset, name: Hashable, closing: bool = False
) -> dict[str, np.ndarray]:
    """Return each time's `step`, and its `offset` from that step's centre.

    A mean over more than one step has its `duration` in steps, and the offset is that of its end.
    With `closing`, labels that have no bounds bear the end of the time that they stand for.
    """
    clock, interval = gridded.clock, gridded.interval(variable)
    label = position = start = end = clock.position(table["time"].values.ravel())
    if bounds := edges(table, name, "time"):
        start, end = np.sort([clock.position(edge) for edge in bounds], 0)
        # The end of a day may be one that the grid's calendar lacks.
        span = np.abs(to_numbers(bounds[1]) - to_numbers(bounds[0])) / clock.step
        end = np.where(np.isnan(end), start + span, end)
        position = np.where(
            np.isnan(start + end) | (span < 1.01) & np.isnan(position), position, (start + end) / 2
        )
    # An interval holds its first instant, unless it is short and bears its last. Midway between
    # instants is the earlier one, and a report that straddles two steps goes towards its label.
    ends = closing or interval.instant or (interval.centre < 0 and clock.step < DAY)
    tie = np.where(np.abs(label - position) > 1e-6, np.sign(label - position), -1 if ends else 1)
    position, start, end = (own - interval.centre for own in (position, start, end))
    step = np.floor(position + 0.5 + 1e-6 * tie)
    long = end - start > LONG
    step = np.where(long, steps_within(end, end - start)[1], step)
    return {
        "step": step,
        "offset": (np.where(long, end, position) - step).round(6),
        "duration": np.where(long, end - start, 0).round(4),
    }


def steps_within(end: np.ndarray, duration: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and last step that an interval overlaps. Steps meet half-way."""
    return np.floor(end - duration + 0.5 + STEP_TOLERANCE), np.ceil(end - 0.5 - STEP_TOLERANCE)


def labelled_steps(
    gridded: Gridded, variable: Hashable, part: xr.Dataset, name: Hashable, table: xr.Dataset
) -> np.ndarray:
    """Return the steps of the time labels in `part`, whether or not they have a value.

    `table` holds those that have one, with their intervals.
    """
    closing = ends_at_label(part[name]) and bool((lengths(table, name) < DAY).any())
    time, blocks = part.variables["time"], [part]
    if time.size > ROWS_AT_ONCE:
        starts = range(0, time.shape[0], max(1, ROWS_AT_ONCE * time.shape[0] // time.size))
        blocks = [part.isel({time.dims[0]: slice(i, i + starts.step)}) for i in starts]
    found = []
    for block in blocks:
        timing = timings(gridded, variable, block, name, closing)
        instants = timing["duration"] == 0
        found.append(np.unique(timing["step"] + 0.999 * timing["offset"].round(2) * instants))
    positions = np.unique(np.concatenate(found))
    positions = positions[np.isfinite(positions)]
    steps = np.unique(positions.round())
    regular = len(positions) > 1 and np.median(np.diff(positions)) < 0.6
    # Hourly reports up to 23:00 do not call for the next midnight's frame.
    if gridded.interval(variable).instant and regular and np.isin(steps, positions).mean() >= 0.5:
        return steps[(steps >= positions[0]) & (steps <= positions[-1])]
    return steps


def spans_time(values: xr.DataArray) -> bool:
    return time_method(values.attrs) not in (None, "point")


def require_same_kind(times: np.ndarray, gridded: Gridded) -> None:
    if times.size and bool(calendar_of(times)) != bool(gridded.clock.calendar):
        kinds = ["plain numbers", "dates"][:: 1 if gridded.clock.calendar else -1]
        raise ValueError(
            f"The observations' times are {kinds[0]}, such as {times.flat[0]}, and the grid's are "
            f"{kinds[1]}. Label both alike; numbers need units, as a spreadsheet's do in a column "
            "named 'time (days since 1899-12-30)'."
        )

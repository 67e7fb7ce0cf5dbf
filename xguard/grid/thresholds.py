"""Thresholds, which may be written with their own units, as in "10 mm/day"."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from xguard.arguments import listed, refuse
from xguard.grid.axes import find
from xguard.grid.calendars import calendar_of
from xguard.grid.clock import CalendarClock, find_clock
from xguard.grid.units import as_water, conversion_between
from xguard.grid.variables import is_rain

type Thresholds = float | str | Sequence[float | str]
WRITTEN = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*([^,\d].*?)?\s*")


def by_variable(
    thresholds: Thresholds | Mapping[Hashable, Thresholds] | None,
    ds: xr.Dataset,
    names: Sequence[Hashable],
) -> dict[Hashable, list[float]]:
    """Return the thresholds of those among `names` that have any, in their units in `ds`."""
    if thresholds is None:
        return {}
    limits = thresholds if isinstance(thresholds, Mapping) else dict.fromkeys(names, thresholds)
    if set(limits) - set(names) or (len(names) > 1 and limits is not thresholds):
        raise ValueError(
            f"thresholds={thresholds!r} does not say which of {listed(names)} it is for. Give a "
            f"mapping, as in {{{names[0]!r}: [0, 10]}}."
        )
    return {
        name: [in_units_of(ds[name], limit) for limit in np.atleast_1d(np.asarray(own, object))]
        for name, own in limits.items()
    }


def in_units_of(field: xr.DataArray, threshold: Any) -> float:
    """Read one threshold. A depth and a rate of rain are alike if they are so over one step."""
    if not isinstance(threshold, str):
        return float(threshold)
    if not (written := WRITTEN.fullmatch(threshold.replace("−", "-"))):
        refuse("thresholds", threshold, "a number, or one with its units, as in '10 mm/day'")
    value, units, own = float(written[1]), written[2], field.attrs.get("units")
    if not units:
        return value
    if not own:
        raise ValueError(
            f"The threshold {threshold!r} has units, and {field.name!r} has none. Set its 'units' "
            "attribute, or give a plain number."
        )
    given, wanted = as_water(units), as_water(own)
    if given and wanted and is_rain(field):
        seconds = 1.0 if given[1] == wanted[1] else _step(field, threshold)
        value *= given[0] / wanted[0] * seconds ** (given[1] - wanted[1])
    else:
        source = xr.DataArray(name=field.name, attrs={"units": units})
        factor, offset = conversion_between(source, field, f"The threshold {threshold!r}")
        value = factor * value + offset
    return float(f"{value:.12g}")  # Rounding keeps 10 mm/day from becoming 9.999999999.


def _step(field: xr.DataArray, threshold: str) -> float:
    time = find(field.coords.to_dataset(), "time")
    times = np.unique(field[time].values) if time else np.empty(0)
    if len(times) > 1 and calendar_of(times):
        clock = find_clock(times)[0]
        if not isinstance(clock, CalendarClock):
            return clock.step
    raise ValueError(
        f"Of the threshold {threshold!r} and {field.name!r} in {field.attrs['units']}, one is a "
        "rate and one an amount, and the data show no fixed time step. Give both as rates, or both "
        "as amounts."
    )

"""What a time label stands for: an instant, or an interval that lies somewhere about it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from xguard.grid.axes import time_method
from xguard.grid.calendars import DAY, to_numbers
from xguard.grid.clock import CalendarClock, Clock
from xguard.grid.units import as_water
from xguard.grid.variables import is_rain

# GRIB says this of a field's time. Files of daily means keep "instant", so that says nothing.
GRIB_METHODS = {"accum": "sum", "avg.*": "mean", "max": "maximum", "min": "minimum"}
FEWEST_CHANGES = 50
# Rain falls at least as often as it rises, but a running total falls only when it is reset.
RISING = 0.65


@dataclass(frozen=True)
class Interval:
    """What the frames of a variable stand for.

    `method` is one of CF's, such as "mean", or None if nothing says. `centre` counts the steps from
    a frame's label to the middle of its time. An `instant` has no length.
    """

    method: str | None
    centre: float
    instant: bool


def grib_method(attrs: Mapping[Any, Any]) -> str | None:
    kind = str(attrs.get("GRIB_stepType"))
    return next((name for key, name in GRIB_METHODS.items() if re.fullmatch(key, kind)), None)


def ends_at_label(field: xr.DataArray) -> bool:
    """Return whether values for less than a day bear the end of their time, as totals do."""
    depth = is_rain(field) and not (as_water(field.attrs.get("units")) or (0, True))[1]
    return depth or time_method(field.attrs) == "sum" or grib_method(field.attrs) is not None


def interval_of(field: xr.DataArray, clock: Clock, label: np.ndarray, edges: Any) -> Interval:
    """Decide what the frames of `field` stand for. `edges` are any bounds of the `label`."""
    bounded = edges is not None and bool(np.ptp(to_numbers(edges)))
    method = time_method(field.attrs) or grib_method(field.attrs)
    method = method or ("sum" if is_rain(field) else None)
    method = method or ("mean" if bounded or isinstance(clock, CalendarClock) else None)
    daily = bool(clock.calendar) and clock.step % DAY == 0
    if method == "point" or (method is None and not (clock.calendar and clock.step >= DAY)):
        return Interval(method, 0.0, instant=True)
    if isinstance(clock, CalendarClock):  # It counts from the middles of its periods.
        centre = 0.0
    elif bounded:
        centre = float(to_numbers(edges).mean() - to_numbers(label)[0]) / clock.step
    elif daily and clock.step == DAY:  # A day's label may bear any of its hours.
        centre = 0.5 - clock.origin % DAY / DAY
    elif daily:
        centre = 0.5 * (clock.origin % DAY == 0)
    else:
        centre = -0.5 * bool(clock.calendar and clock.step < DAY and ends_at_label(field))
    return Interval(method, centre, instant=False)


def require_no_running_total(before: np.ndarray, after: np.ndarray, what: str) -> None:
    """Refuse rain that adds up over time. Each value `after` comes one step after one `before`."""
    changed = (before > 0) & (np.abs(after - before) > 1e-4 * before)
    if changed.sum() >= FEWEST_CHANGES and (rises := (after > before)[changed].mean()) > RISING:
        raise ValueError(
            f"{what} looks like a running total: once it has begun, {rises:.0%} of its changes are "
            "rises. Give the amount in each step, as with "
            "(step := total.diff('time')).where(step >= 0, total[1:]), and the same attributes."
        )

"""Labels, colours and axes that all pictures share."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure

from xguard.grid.axes import UNNAMED, holds_dates
from xguard.grid.calendars import DAY, to_numbers
from xguard.grid.units import is_temperature

SIGNED_SHARE = 0.1  # A field is signed if this share of its values is on the lesser side of zero.


def panels(
    rows: int, columns: int, size: tuple[float, float], **options: Any
) -> tuple[Figure, Any]:
    """Make a figure with an array (rows, columns) of panels, each of `size` inches."""
    whole = columns * size[0], rows * size[1] + 0.4
    return pyplot.subplots(
        rows, columns, figsize=whole, squeeze=False, layout="constrained", **options
    )


def plain(text: object) -> str:
    """Escape dollar signs, between which matplotlib would read mathematics."""
    return str(text).replace("$", r"\$")


def name_of(values: xr.DataArray) -> str:
    return plain("value" if values.name in (None, UNNAMED) else values.name)


def with_units(text: str, values: xr.DataArray) -> str:
    units = values.attrs.get("units")
    return f"{text} [{plain(units)}]" if units else text


def colours(field: xr.DataArray) -> dict[str, Any]:
    """Choose diverging colours only where zero means something, as it does not in Celsius."""
    values = field.values[np.isfinite(field.values)]
    if not values.size:
        return {}
    low, high = np.quantile(values, [0.002, 0.998])
    scale = is_temperature(field.attrs.get("units")) and abs(values.mean()) > 0.2 * values.std()
    if SIGNED_SHARE < (values < 0).mean() < 1 - SIGNED_SHARE and not scale:
        return {"cmap": "RdBu_r", "vmin": min(low, -high), "vmax": max(high, -low)}
    return {"cmap": "viridis", "vmin": low, "vmax": high}


def along(axis: Axes, coordinate: xr.DataArray, side: str = "x") -> np.ndarray:
    """Label that side of `axis`, and give the `coordinate` as values that it can draw."""
    values, label = coordinate.values, with_units(name_of(coordinate).replace("_", " "), coordinate)
    if values.dtype.kind == "M":
        own = getattr(axis, f"{side}axis")
        own.axis_date()
        own.set_major_formatter(ConciseDateFormatter(own.get_major_locator()))
    elif holds_dates(coordinate) and np.ptp(to_numbers(values)) > 1000 * DAY:
        values, label = coordinate.dt.decimal_year.values, f"{label} [year]"
    elif values.dtype.kind == "m" or holds_dates(coordinate):
        seconds = to_numbers(values)
        since = "" if values.dtype.kind == "m" else f" since {str(values.min())[:16]}"
        seconds = seconds - seconds.min() * bool(since)
        unit, length = ("days", DAY) if seconds.max() > 3 * DAY else ("hours", 3600)
        values, label = seconds / length, f"{label} [{unit}{since}]"
    getattr(axis, f"set_{side}label")(label)
    return values


def when(time: xr.DataArray) -> str:
    if time.dtype.kind in "fiu":
        return f"{name_of(time)} {time.item():g}"
    return str(time.values).replace("T", " ")[:16].removesuffix(" 00:00")

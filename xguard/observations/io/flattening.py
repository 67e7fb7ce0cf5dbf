"""Flatten the parts of a source along one dimension, `obs`, and join them."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import xarray as xr

from xguard.arguments import listed
from xguard.grid.axes import cell_method
from xguard.grid.calendars import calendar_of, numbers_in_calendar, to_labels
from xguard.grid.cleaning import RANGES
from xguard.grid.units import conversion_between
from xguard.observations.io.cf import SIDES

# These attributes no longer hold once a part is flat.
LAYOUT_ATTRIBUTES = ("coordinates", "bounds", *RANGES)


def edges(ds: xr.Dataset, name: Hashable, axis: str) -> list[np.ndarray] | None:
    """Return the bounds along `axis` in a part or a table, if `name` spans the interval."""
    attrs, sides = ds.variables[name].attrs, [f"{axis}_{side}" for side in SIDES]
    method = cell_method(attrs, axis) if "cell_methods" in attrs else "mean"
    spans = method == "mean" or (axis == "time" and method not in (None, "point"))
    if not spans or any(side not in ds.variables for side in sides):
        return None
    return [ds.variables[side].set_dims(ds.variables[axis].sizes).values.ravel() for side in sides]


def flatten(part: xr.Dataset, *, whole: bool = False) -> xr.Dataset:
    """Make one row for each element of a part that has a value, or for the `whole` of them."""
    sizes = dict(next(iter(part.data_vars.values())).sizes)
    numbered = {dim: xr.Variable([dim], np.arange(size)) for dim, size in sizes.items()}
    placing = {"time", "lat", "station"} & set(part.variables)
    placed = {dim for name in placing for dim in part.variables[name].dims}
    variables = {dim: v for dim, v in numbered.items() if dim not in placed} | dict(part.variables)

    def everywhere(variable: xr.Variable) -> np.ndarray:
        return np.atleast_1d(variable.set_dims(sizes).values)

    rows = np.logical_or.reduce([~np.isnan(everywhere(variables[name])) for name in part.data_vars])
    rows |= whole
    columns = {
        name: xr.Variable(
            "obs",
            everywhere(variable)[rows],
            {k: v for k, v in variable.attrs.items() if k not in LAYOUT_ATTRIBUTES},
            fastpath=True,
        )
        for name, variable in variables.items()
        if name != "obs"
    }
    return xr.Dataset(columns, attrs=part.attrs).set_coords(set(columns) - set(part.data_vars))


def joined(tables: list[xr.Dataset]) -> xr.Dataset:
    """Join tables. A column that one lacks is missing there, and the units are the first's."""
    if len(tables) == 1:
        return tables[0]
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table.variables):
        having = [table.variables[name] for table in tables if name in table.variables]
        first = next((variable for variable in having if variable.size), having[0])
        pieces = [
            _like(table.variables[name], first, name)
            if name in table.variables
            else _missing(first, table.sizes["obs"])
            for table in tables
        ]
        values = np.concatenate([piece for piece in pieces if len(piece)] or pieces[:1])
        columns[name] = xr.Variable("obs", values, first.attrs, fastpath=True)
    measured = {name for table in tables for name in table.data_vars}
    return xr.Dataset(columns, attrs=tables[0].attrs).set_coords(set(columns) - measured)


def _is_text(variable: xr.Variable) -> bool:
    return variable.dtype.kind == "O" and variable.size > 0 and isinstance(variable.values[0], str)


def _missing(like: xr.Variable, count: int) -> np.ndarray:
    if like.dtype.kind in "OMm":
        return np.full(count, "" if _is_text(like) else None, like.dtype)
    return np.full(count, np.nan, np.result_type(like.dtype, np.float32))


def _like(variable: xr.Variable, first: xr.Variable, name: Hashable) -> np.ndarray:
    """Convert the values of `variable` to the units or the calendar of `first`."""
    values = variable.values
    if not values.size or _is_text(variable) or _is_text(first):
        return values.astype(str).astype(object) if values.dtype.kind != "O" else values
    if values.dtype.kind in "fiu" and first.dtype.kind in "fiu":
        if name in ("lat", "lon"):
            return values
        pair = (xr.DataArray(each, name=name) for each in (variable, first))
        factor, offset = conversion_between(next(pair), next(pair), f"In one source, {name!r}")
        return values if (factor, offset) == (1, 0) else values * factor + offset
    calendars = calendar_of(values), calendar_of(first.values)
    if calendars[0] == calendars[1] and values.dtype.kind == first.dtype.kind:
        return values
    if all(calendars):
        numbers = numbers_in_calendar(values, first.values)
        if (np.isnan(numbers) == pd.isna(values)).all():
            return to_labels(numbers, first.values[~pd.isna(first.values)])
    raise ValueError(
        f"The sources' {name!r} are in {listed(c or 'plain numbers' for c in calendars)}, and "
        "cannot share a table. Pass the list to assimilate(), which converts each."
    )

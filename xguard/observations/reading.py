"""Any source of observations as a table with one dimension, `obs`."""

import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from xguard.labels.axes import UNNAMED, cell_method, listed
from xguard.labels.calendars import calendar_of, numbers_in_calendar, to_labels
from xguard.labels.units import conversion
from xguard.observations.decoding import RANGES
from xguard.observations.flags import GoodFlags, passes, require_flags
from xguard.observations.frames import from_frame
from xguard.observations.layouts import SIDES, split
from xguard.observations.roles import flag_variables
from xguard.observations.spreadsheets import SUFFIXES, read_csv

Source: TypeAlias = xr.Dataset | xr.DataArray | pd.DataFrame | str | os.PathLike[str]
LAYOUT_ATTRIBUTES = ("coordinates", "bounds", *RANGES)  # which no longer hold in a table


def read_observations(
    source: Source | Sequence[Source], *, good_flags: GoodFlags = None
) -> xr.Dataset:
    """A table of the observations in a NetCDF or CSV file, Dataset, DataFrame or list of them.

    The result has one dimension, `obs`, the coordinates `time`, `lat`, `lon`, `station` and a
    vertical one where the source has them, and the source's variables under their own names and
    units. Each value stands once, and rows without any are left out. A time or position that is
    missing or impossible is NaN. The bounds of means become `time_lower` and the like.

    Args:
        good_flags: The flag values or meanings to keep, or a mapping of them by variable. The
            flags are then applied and dropped. By default they are kept as coordinates, for
            `assimilate` to apply.
    """
    parts = [part for parts in open_sources(source) for part in parts]
    if good_flags is not None:
        require_flags(parts, good_flags)
        parts = [_only_good(part, good_flags) for part in parts]
    return joined([flatten(part, whole=_is_bare_track(part)) for part in parts])


def open_sources(source: Source | Sequence[Source]) -> list[list[xr.Dataset]]:
    """The parts of each source. See `split`."""
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise ValueError("The list of observations is empty. Give at least one source.")
    return [split(_open(item)) for item in sources]


def _open(source: object) -> xr.Dataset:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if (
            set(SUFFIXES) & {suffix.lower() for suffix in path.suffixes[-2:]}
            and path.suffix != ".nc"
        ):
            return read_csv(path)
        try:
            return xr.load_dataset(path, engine="netcdf4", decode_cf=False)
        except FileNotFoundError:
            raise
        except OSError as error:
            raise ValueError(
                f"{source} is not a readable NetCDF file ({error.strerror}). Name a table *.csv, "
                "or read it with pandas and pass the DataFrame."
            ) from error
    if isinstance(source, pd.DataFrame):
        return from_frame(source)
    if isinstance(source, xr.DataArray):
        source = source.to_dataset(name=UNNAMED if source.name is None else source.name)
    if isinstance(source, xr.Dataset):
        stacked = [dim for dim in source.dims if isinstance(source.indexes.get(dim), pd.MultiIndex)]
        return source.reset_index(stacked) if stacked else source
    raise TypeError(
        "Observations must be a Dataset, DataArray, DataFrame, path or a list of these, not "
        f"{type(source).__name__}."
    )


def _only_good(part: xr.Dataset, good: GoodFlags) -> xr.Dataset:
    kept = {
        name: v.copy(data=v.where(passes(part, name, good)).values)
        for name, v in part.data_vars.variables.items()
    }
    return part.assign(kept).drop_vars({f for name in kept for f in flag_variables(part, name)})


def edges(ds: xr.Dataset, name: Hashable, axis: str) -> list[np.ndarray] | None:
    """The bounds along `axis` in a part or a table, if `name` spans the interval between them."""
    attrs, sides = ds.variables[name].attrs, [f"{axis}_{side}" for side in SIDES]
    method = cell_method(attrs, axis) if "cell_methods" in attrs else "mean"
    spans = method == "mean" or (axis == "time" and method not in (None, "point"))
    if not spans or any(side not in ds.variables for side in sides):
        return None
    return [ds.variables[side].set_dims(ds.variables[axis].sizes).values.ravel() for side in sides]


def _is_bare_track(part: xr.Dataset) -> bool:
    """As of a tagged animal, where the positions are all that was measured."""
    track = str(part.attrs.get("featureType")).lower() == "trajectory"
    return track and not any(values.count() for values in part.data_vars.variables.values())


def flatten(part: xr.Dataset, *, whole: bool = False) -> xr.Dataset:
    """One row for each element of a part that has a value, or for the `whole` of them."""
    sizes = dict(next(iter(part.data_vars.values())).sizes)
    numbered = {dim: xr.Variable(dim, np.arange(size)) for dim, size in sizes.items()}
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
    """One after another. A column that a table lacks is missing there; units are the first's."""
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
    """The values of `variable`, in the units or calendar of `first`."""
    values = variable.values
    if not values.size or _is_text(variable) or _is_text(first):
        return values.astype(str).astype(object) if values.dtype.kind != "O" else values
    if values.dtype.kind in "fiu" and first.dtype.kind in "fiu":
        units = [
            None if name in ("lat", "lon") else v.attrs.get("units") for v in (variable, first)
        ]
        factor, offset = conversion(units[0], units[1], f"In one source, {name!r}")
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

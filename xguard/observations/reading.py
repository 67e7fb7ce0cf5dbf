"""Any source of observations as a table with one dimension, `obs`."""

import os
from collections.abc import Hashable, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from xguard.labels.axes import as_dataset, bounds_names, bounds_of, cell_method, find, listed

Source: TypeAlias = xr.Dataset | xr.DataArray | pd.DataFrame | str | os.PathLike[str]
ROLES = {"time": "time", "latitude": "lat", "longitude": "lon"}
ID_NAMES = ("station", "station_id", "station_name", "site")
SIDES = ("lower", "upper")
UNMASKED_FILL = 9e36  # NetCDF's default for floats that were never written


def read_observations(source: Source | Sequence[Source]) -> xr.Dataset:
    """A table of the observations in a NetCDF file, Dataset, DataArray, DataFrame or list of them.

    The result has one dimension, `obs`, the coordinates `time`, `lat`, `lon` and `station` where
    the source has them, and the source's variables under their own names and units. Rows without
    any value are left out. The bounds of means become `time_lower`, `time_upper` and the like.
    """
    tables = [flatten(ds) for ds in open_sources(source)]
    for name in {name for table in tables for name in table.data_vars}:
        units = {table[name].attrs.get("units") for table in tables if name in table}
        if len(units) > 1:
            raise ValueError(
                f"{name!r} has the units {listed(units)} in different sources, so they cannot "
                "share a table. Pass the list to assimilate(), which converts each."
            )
    if len(tables) == 1:
        return tables[0]
    coordinates = {name for table in tables for name in table.coords}
    joined = xr.concat([table.reset_coords() for table in tables], "obs", data_vars="all")
    return joined.set_coords(coordinates)


def open_sources(source: Source | Sequence[Source]) -> list[xr.Dataset]:
    """Each source in its own shape, with its time, place and station under the standard names."""
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise ValueError("The list of observations is empty. Give at least one source.")
    return [_standardise(_open(item)) for item in sources]


def _open(source: object) -> xr.Dataset:
    if isinstance(source, str | os.PathLike):
        try:
            return xr.load_dataset(source, engine="netcdf4", decode_timedelta=False)
        except FileNotFoundError:
            raise
        except OSError as error:
            raise ValueError(
                f"{source} is not a readable NetCDF file ({error.strerror}). For a table, read it "
                "with pandas and pass the DataFrame."
            ) from error
    if isinstance(source, pd.DataFrame):
        frame = source.reset_index(drop=not any(source.index.names))
        return xr.Dataset({name: ("obs", _column(frame[name])) for name in frame})
    if isinstance(source, xr.Dataset | xr.DataArray):
        return as_dataset(source)
    raise TypeError(
        "Observations must be a Dataset, DataArray, DataFrame, path or a list of these, not "
        f"{type(source).__name__}."
    )


def _column(series: pd.Series) -> np.ndarray:
    if isinstance(series.dtype, pd.DatetimeTZDtype):
        return series.dt.tz_convert(None).to_numpy()
    if pd.api.types.is_extension_array_dtype(series) and pd.api.types.is_numeric_dtype(series):
        return series.to_numpy(float, na_value=np.nan)
    return series.to_numpy()


def _standardise(ds: xr.Dataset) -> xr.Dataset:
    links = {"sample_dimension", "instance_dimension"}
    if ragged := [name for name in ds.variables if links & set(ds[name].attrs)]:
        raise ValueError(
            f"The observations are a ragged array (see {listed(ragged)}), which is not supported. "
            "Pass a DataFrame with one row for each report."
        )
    found = {name: find(ds, role) for role, name in ROLES.items()}
    if found["time"] is None and "time" in ds.dims:
        found["time"] = "time"
    if found["time"] is None:
        raise ValueError(
            f"The observations have no time among {listed(ds.variables)}. Name it 'time'."
        )
    ids = [*ds.cf.cf_roles.get("timeseries_id", []), *(n for n in ID_NAMES if n in ds.variables)]
    found["station"] = ids[0] if ids else None
    columns = {name: ds[old].variable for name, old in found.items() if old is not None}
    others = {str(name): name for name in ds.coords if name not in found.values()}
    for name, old in (others | found).items():
        columns |= _split_bounds(ds, name, old)
    # Dimensions keep their names, so these are built anew where a plain rename could collide.
    dropped = {*found.values(), *columns, *bounds_names(ds)} & set(ds.variables)
    result = ds.drop_vars(dropped).assign_coords(
        xr.Coordinates({name: v.to_base_variable() for name, v in columns.items()}, indexes={})
    )
    result = result.set_coords([v for v in result.data_vars if _is_edge(v, result)])
    for name in {"time", "time_lower", "time_upper"} & set(result.coords):
        values = result[name].values
        if values.size and values.dtype.kind in "OUT" and isinstance(values.flat[0], str):
            result = result.assign_coords({name: _parse_dates(result[name].variable)})
    return result


def _split_bounds(ds: xr.Dataset, name: str, old: Hashable | None) -> dict[str, xr.Variable]:
    """The bounds of the coordinate `old` as two coordinates, if some variable is a mean on it."""
    averaged = any(cell_method(v.attrs, name) == "mean" for v in ds.data_vars.values())
    if old not in ds.variables or not averaged or bounds_of(ds[old]) not in ds.variables:
        return {}
    bounds = ds[bounds_of(ds[old])].variable
    vertices = [dim for dim in bounds.dims if dim not in ds[old].dims and bounds.sizes[dim] == 2]
    if not vertices:
        return {}
    return {f"{name}_{side}": bounds.isel({vertices[-1]: i}) for i, side in enumerate(SIDES)}


def _is_edge(name: Hashable, ds: xr.Dataset) -> bool:
    axis, _, side = str(name).rpartition("_")
    return side in SIDES and axis in ds.variables


def _parse_dates(text: xr.Variable) -> xr.Variable:
    try:
        dates = pd.to_datetime(text.values.ravel(), format="ISO8601", utc=True)
    except ValueError as error:
        raise ValueError(
            f"The observations' times, such as {text.values.flat[0]!r}, are not all in the form "
            "2014-01-31T12:00. Parse them with pandas.to_datetime and their own format."
        ) from error
    return xr.Variable(text.dims, dates.tz_convert(None).to_numpy().reshape(text.shape))


def edges(ds: xr.Dataset, name: Hashable, axis: str) -> list[np.ndarray] | None:
    """The bounds along `axis` in a standardised source, if `name` is a mean between them."""
    attrs, sides = ds[name].attrs, [f"{axis}_{side}" for side in SIDES]
    mean = "cell_methods" not in attrs or cell_method(attrs, axis) == "mean"
    if not mean or any(side not in ds for side in sides):
        return None
    return [side.values.ravel() for side in xr.broadcast(ds[axis], *(ds[s] for s in sides))[1:]]


def measured(ds: xr.Dataset) -> list[Hashable]:
    """The numeric variables that vary with time."""
    along = set(ds["time"].dims)
    names = [v for v in ds.data_vars if ds[v].dtype.kind in "fiu" and along <= set(ds[v].dims)]
    return [v for v in names if ds[v].size] or names  # an empty one would empty the whole table


def flatten(ds: xr.Dataset) -> xr.Dataset:
    """One row for each place and time at which a standardised source has a value."""
    names = measured(ds)
    if not names:
        raise ValueError(
            f"The observations hold no numeric variable along time, only {listed(ds.data_vars)}. "
            "Convert the measurements to numbers."
        )
    sizes = {
        d: ds.sizes[d] for name in (*names, *ROLES.values()) if name in ds for d in ds[name].dims
    }
    unlabelled = [d for d in sizes if d not in ds.coords and d != "obs"]
    ds = ds.assign_coords({d: np.arange(sizes[d]) for d in unlabelled}).compute()

    def everywhere(variable: xr.Variable) -> np.ndarray:
        return np.atleast_1d(variable.to_base_variable().set_dims(sizes).transpose(*sizes).values)

    valid = {name: np.abs(everywhere(ds[name].variable)) < UNMASKED_FILL for name in names}
    rows = np.logical_or.reduce(list(valid.values()))
    table = xr.Dataset(attrs=ds.attrs)
    for name, variable in ds.variables.items():
        if name != "obs" and set(variable.dims) <= set(sizes):
            values = everywhere(variable)[rows]
            if name in valid and values.dtype.kind == "f":
                values[~valid[name][rows]] = np.nan
            table[name] = ("obs", values, variable.attrs)
    return table.set_coords([name for name in table.data_vars if name not in names])

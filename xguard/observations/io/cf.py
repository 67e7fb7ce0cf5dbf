"""Split a source in any of CF's layouts into parts, whose measurements share their dimensions."""

import datetime as dt
from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np
import xarray as xr

from xguard.arguments import listed
from xguard.grid.axes import (
    bounds_names,
    bounds_of,
    cell_method,
    find,
    is_time_offset,
    is_vertical,
    with_standard_axes,
)
from xguard.grid.flags import is_flag
from xguard.grid.positions import in_degrees
from xguard.grid.units import conversion
from xguard.observations.io.dataframes import parse_dates
from xguard.observations.io.decoding import decoded
from xguard.observations.io.ragged import (
    Variables,
    find_ragged_indices,
    inherited,
    on_one_sample_dimension,
)
from xguard.observations.io.roles import station_variable, vertical_variable

ROLES = {"time": "time", "lat": "latitude", "lon": "longitude"}
SIDES = ("lower", "upper")
PLAINLY_VERTICAL = ("depth", "deph", "plev", "altitude", "alt", "elevation")
STATION_DIMS = ("station", "stations", "site", "location", "timeseries")


def split_parts(source: xr.Dataset, *, timeless: bool = False) -> list[xr.Dataset]:
    """Split a source into parts, whose data variables are measurements and nothing else.

    Time, place and station have the standard names. Bounds are `time_lower` and the like. If it
    may be `timeless`, a source with no time gets a time of zero, and the attribute "timeless".
    """
    variables, given = decoded(source), set(source.coords)
    whole = _dataset(variables, given)
    if timeless and _time(whole) is None:
        return split_parts(source.assign_coords(time=0).assign_attrs(timeless=1))
    if (time := _time(whole)) is None:
        raise ValueError(
            f"The observations have no time among {listed(source.variables)}. Name it 'time', or "
            "say which column holds it, as in columns={'time': 'valid'}."
        )
    if time not in variables:
        raise ValueError(
            f"The observations' dimension {time!r} has no labels, so their steps are unknown. Give "
            f"them, as in obs.assign_coords({time}=...)."
        )
    variables = _with_own_times(variables, whole, time)
    latitude = find(whole, "latitude")
    ragged = find_ragged_indices(variables, whole[latitude].dims if latitude else ())
    for indexing in ragged.values():
        del variables[indexing.name]
    if ragged:
        placing = (v for n, v in variables.items() if v.dtype.kind == "M" or is_vertical(whole[n]))
        variables = on_one_sample_dimension(variables, ragged, (d for v in placing for d in v.dims))
    names = _candidates(_dataset(variables, given))
    if not ragged:
        variables = _on_shared_dimensions(variables, whole, names)

    groups = defaultdict(list)
    for name in names:
        groups[frozenset(variables[name].dims)].append(name)
    views = {dims: _within(inherited(variables, ragged, dims), dims) for dims in groups}
    timed = [dims for dims in groups if _has_time(views[dims], time)]
    if not timed:  # A single time may lie on a dimension of its own.
        timed = [dims for dims in groups if _time(_dataset(views[dims], given)) is not None]
    # Beside richer data, a scalar only holds attributes, and a bare integer is a serial number.
    for dims in (dims for dims in timed if len(timed) > 1):
        finer = any(set(views[dims]) < set(views[other]) for other in timed)
        groups[dims] = [n for n in groups[dims] if dims and not (finer and _is_serial(whole[n]))]
    measured = {name for dims in timed for name in groups[dims]}
    parts = [
        _standardised(views[dims], groups[dims], measured, given, source.attrs)
        for dims in timed
        if groups[dims]
    ]
    if not parts:
        raise ValueError(
            "The observations hold no numeric variable along time, only "
            f"{listed(source.data_vars)}. Convert the measurements to numbers."
        )
    return parts


def _with_own_times(variables: Variables, ds: xr.Dataset, time: Hashable) -> Variables:
    """Add each pixel's offset to the time of its file, if there is one."""
    offset = next((name for name in variables if is_time_offset(ds[name])), None)
    if offset is None or time not in variables or variables[time].dtype.kind != "M":
        return variables
    variables = dict(variables)
    own, nominal = variables.pop(offset), variables[time]
    if own.dtype.kind != "m":
        seconds = own * conversion(own.attrs["units"], "s", f"The offset {offset!r}")[0]
        own = own.copy(data=np.round(1e3 * seconds.values).astype("m8[ms]"))
    times = (nominal.to_base_variable() + own).transpose(..., *own.dims)
    return variables | {time: xr.Variable(times.dims, times.values, {"standard_name": "time"})}


def _dataset(variables: Variables, coordinates: Iterable[Hashable]) -> xr.Dataset:
    """Build a Dataset without indexes, so that a variable may bear another dimension's name."""
    labels = {*coordinates, *(dim for variable in variables.values() for dim in variable.dims)}
    coords = xr.Coordinates({n: v for n, v in variables.items() if n in labels}, indexes={})
    return xr.Dataset({n: v for n, v in variables.items() if n not in labels}, coords)


def _time(ds: xr.Dataset) -> Hashable | None:
    return find(ds, "time") or ("time" if "time" in ds.dims else None)


def _has_time(view: Variables, main: Hashable) -> bool:
    """Look for a time of measurement, and not a date such as when a station opened."""

    def is_time(name: Hashable, variable: xr.Variable) -> bool:
        marked = variable.attrs.get("standard_name") == "time" or variable.attrs.get("axis") == "T"
        along = variable.dtype.kind == "M" and variable.ndim == 1 and "time" in str(name).lower()
        return main in (name, *variable.dims) or marked or along

    return any(is_time(name, v) for name, v in view.items() if not v.encoding.get("borrowed"))


def _candidates(ds: xr.Dataset) -> list[Hashable]:
    """List the numeric variables that have no other role."""
    roles = {find(ds, role) for role in ROLES.values()} | {station_variable(ds)} | bounds_names(ds)
    numeric = [
        name
        for name, v in ds.data_vars.variables.items()
        if v.dtype.kind in "fiu" and "cf_role" not in v.attrs and not is_flag(name, v)
    ]
    standard = {name: ds.variables[name].attrs.get("standard_name") for name in numeric}
    names = [n for n in numeric if n not in roles and standard[n] not in ROLES.values()]
    names = [name for name in names if not _is_edge(name, ds)]
    if len(names) > 1 and (vertical := vertical_variable(ds)) in names:
        attrs = ds[vertical].attrs
        if "positive" in attrs or "axis" in attrs or str(vertical).lower() in PLAINLY_VERTICAL:
            names.remove(vertical)
    return [name for name in names if ds[name].size] or names


def _is_serial(variable: xr.DataArray) -> bool:
    stored = np.dtype(variable.encoding.get("dtype", variable.dtype))
    return stored.kind in "iu" and not {"units", "scale_factor"} & {
        *variable.attrs,
        *variable.encoding,
    }


def _is_edge(name: Hashable, ds: xr.Dataset) -> bool:
    axis, _, side = str(name).rpartition("_")
    return side in SIDES and (axis in ds.variables or axis in ROLES)


def _on_shared_dimensions(variables: Variables, ds: xr.Dataset, names: list[Hashable]) -> Variables:
    """Move a coordinate on a dimension of its own to the measurements' one of equal length."""
    used = {dim: size for name in names for dim, size in variables[name].sizes.items()}
    time, vertical = _time(ds), vertical_variable(ds)
    strays = [time, find(ds, "latitude"), find(ds, "longitude"), vertical]
    strays += [name for name, variable in variables.items() if is_flag(name, variable)]
    own = {name: variables[name].dims for name in strays if name in variables}
    moves = {}
    for name, (dim,) in ((name, dims) for name, dims in own.items() if len(dims) == 1):
        alike = [other for other, size in used.items() if size == ds.sizes[dim] > 1]
        if dim in used or not alike:
            continue
        if len(alike) > 1 and name != vertical:
            alike = [other for other in alike if other in (*STATION_DIMS, *own.get(time, ()))]
        if len(alike) != 1:
            raise ValueError(
                f"{name!r} is on its own dimension {dim!r}, and several of the measurements' are "
                f"as long. Say which it belongs to, as with obs.swap_dims({dim}='...')."
            )
        moves[dim] = alike[0]
    return {
        name: xr.Variable([moves.get(d, d) for d in v.dims], v.data, v.attrs, v.encoding)
        for name, v in variables.items()
    }


def _within(variables: Variables, dims: frozenset[Hashable]) -> Variables:
    """Select the variables that have one value for each element of `dims`, and their bounds."""
    view = {}
    for name, variable in variables.items():
        others = [dim for dim in variable.dims if dim not in dims]
        if all(variable.sizes[dim] == 1 for dim in others):
            view[name] = variable.squeeze(others).copy(deep=False)
            view[name].encoding["borrowed"] = bool(others)
    bounds = {bounds_of(variable) for variable in view.values()}
    return view | {name: v for name, v in variables.items() if name in bounds}


def _standardised(
    view: Variables,
    names: list[Hashable],
    measured: set[Hashable],
    given: set[Hashable],
    attrs: dict,
) -> xr.Dataset:
    view = {name: v for name, v in view.items() if name in names or name not in measured}
    ds = _dataset(view, given)
    found = {new: find(ds.drop_vars(names), role) for new, role in ROLES.items()}
    found |= {"time": _time(ds.drop_vars(names)), "station": station_variable(ds)}
    labels: Variables = {n: v for n, v in view.items() if n not in {*names, *found.values()}}
    owners = {str(name): name for name in labels} | found
    labels |= {
        new: (in_degrees(ds[old]) if new in ("lat", "lon") else ds[old]).variable.to_base_variable()
        for new, old in found.items()
        if old
    }

    own = {old: new for new, old in found.items() if old in ds.variables and new in ROLES}
    # A dimension that only one of the three lies along is another name for it.
    along = [(dim, new) for old, new in own.items() for dim in ds[old].dims]
    own |= {dim: new for dim, new in along if sum(dim == other for other, _ in along) == 1}
    values = {name: view[name].copy(deep=False) for name in names}
    for variable in values.values():
        variable.attrs = with_standard_axes(variable.attrs, own)
    for new, old in owners.items():
        labels |= _split_bounds(ds, new, old, values)
    labels = {name: v for name, v in labels.items() if name not in bounds_names(ds)}
    part = _dataset(_parsed(labels) | values, labels)
    return part.assign_attrs(attrs)


def _parsed(labels: Variables) -> Variables:
    """Parse times that are written as text, and make impossible positions missing."""
    labels = dict(labels)
    for name in {"time", "time_lower", "time_upper"} & set(labels):
        values = labels[name].values
        if values.dtype.kind == "O" and _are_written_dates(values):
            dates = parse_dates(values.ravel()).reshape(values.shape)
            labels[name] = xr.Variable(labels[name].dims, dates)
    for name, limit in (("lat", 90 + 1e-4), ("lon", 720)):
        if name in labels:
            labels[name] = _possible(labels[name], name, limit)
    return labels


def _are_written_dates(values: np.ndarray) -> bool:
    return all(isinstance(value, str | dt.date) for value in values.flat[:100] if value is not None)


def _possible(degrees: xr.Variable, name: str, limit: float) -> xr.Variable:
    if degrees.size and degrees.dtype.kind not in "fiu":
        raise ValueError(
            f"The observations' {name!r} holds text such as {degrees.values.flat[0]!r}. Give "
            "decimal degrees, north and east."
        )
    values = degrees.values if degrees.dtype.kind in "fiu" else degrees.values.astype(float)
    if (impossible := np.abs(values) > limit).any():
        values = np.where(impossible, np.nan, values)
    if str(degrees.attrs.get("units")).lower().endswith(("west", "south")):
        return xr.Variable(degrees.dims, -values)
    return degrees.copy(data=values)


def _split_bounds(ds: xr.Dataset, new: str, old: Hashable, values: Variables) -> Variables:
    """Turn the bounds of `old` into two coordinates, unless all values are at points."""
    if old not in ds.variables or bounds_of(ds.variables[old]) not in ds.variables:
        return {}
    methods = {cell_method(variable.attrs, new) for variable in values.values()}
    if methods == {"point"} or (new != "time" and "mean" not in methods):
        return {}
    bounds = ds.variables[bounds_of(ds.variables[old])]
    vertices = [dim for dim in bounds.dims if dim not in ds[old].dims and bounds.sizes[dim] == 2]
    if not vertices:
        return {}
    single = [dim for dim in bounds.dims if dim not in ds[old].dims and bounds.sizes[dim] == 1]
    bounds = bounds.squeeze(single)
    return {f"{new}_{side}": bounds.isel({vertices[-1]: i}) for i, side in enumerate(SIDES)}

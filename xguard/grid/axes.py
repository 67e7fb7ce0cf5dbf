"""Which coordinate is which: by CF attributes, and by common names where they are missing."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import cf_xarray  # noqa: F401  (registers .cf)
import cftime
import numpy as np
import pandas as pd
import xarray as xr

from xguard.arguments import listed
from xguard.grid.flags import is_flag
from xguard.grid.mesh import is_transect
from xguard.grid.positions import in_degrees, unit_vectors
from xguard.grid.units import converts

UNNAMED = "unnamed"
MEMBER_DIMS = ("realization", "member", "number", "member_id")
LEAD_DIMS = ("step", "forecast_period", "lead_time", "lead", "prediction_timedelta")
NAMES = {
    "time": ("time", "valid_time", "date", "datetime", "timestamp", "times", "t"),
    "latitude": ("lat", "latitude", "lats", "nav_lat", "xlat", "clat", "latcell"),
    "longitude": ("lon", "longitude", "long", "lons", "nav_lon", "xlong", "clon", "loncell"),
    "vertical": (
        *("depth", "deph", "level", "lev", "plev", "pressure_level", "isobaricinhpa", "z"),
        *("pres", "pressure", "height", "altitude", "alt", "elevation", "elev"),
    ),
}


def as_dataset(data: xr.Dataset | xr.DataArray) -> xr.Dataset:
    """Return a decoded shallow copy, so that nothing done to it reaches the caller's object."""
    if isinstance(data, xr.DataArray):
        data = data.to_dataset(name=UNNAMED if data.name is None else data.name)
    if not isinstance(data, xr.Dataset):
        raise TypeError(f"Expected an xarray Dataset or DataArray, got {type(data).__name__}.")
    ds = xr.decode_cf(data.copy(), decode_timedelta=False)
    # A file opened with chunks has lazy coordinates, and nothing can be grouped or placed by those.
    ds = ds.assign_coords({n: c.variable.compute() for n, c in ds.coords.items() if c.chunks})
    return _with_fixed_positions(_with_dates(_with_one_version(ds)))


def _with_one_version(ds: xr.Dataset) -> xr.Dataset:
    """Merge final and preliminary data that lie along `expver`. The final ones come first."""
    if "expver" not in ds.dims:
        return ds
    first, *others = (ds.isel(expver=i, drop=True) for i in ds["expver"].values.argsort())
    with xr.set_options(keep_attrs=True):
        return reduce(xr.Dataset.fillna, others, first)


def _with_dates(ds: xr.Dataset) -> xr.Dataset:
    """Parse times that are written as text, as WRF's are."""
    for name in (name for name in ds.variables if str(name).lower() in NAMES["time"][:-1]):
        variable = ds.variables[name]
        if variable.ndim == 1 and variable.size and isinstance(variable.values[0], str | bytes):
            text = pd.Index(variable.values.astype(str)).str.replace("_", "T")
            dates = pd.to_datetime(text, format="ISO8601", errors="coerce")
            if dates.notna().all() and dates.tz is None:
                ds = ds.drop_vars([name]).assign_coords({name: (variable.dims, dates.to_numpy())})
    return ds


def _with_fixed_positions(ds: xr.Dataset) -> xr.Dataset:
    """Keep one copy of a map of positions that is repeated for every time, as WRF's are."""
    named = {*NAMES["latitude"], *NAMES["longitude"]}
    for name in (n for n, v in ds.variables.items() if v.ndim == 3 and str(n).lower() in named):
        variable = ds.variables[name]
        if str(variable.dims[0]).lower() in NAMES["time"] and variable.size:
            first, last = variable[0].compute(), variable[-1].compute()
            if first.equals(last):  # Those of a swath or a moving nest differ.
                ds = ds.drop_vars([name]).assign_coords({name: first})
    return ds


def is_time_offset(variable: xr.DataArray) -> bool:
    """Return whether it holds each pixel's time, counted from that of its file."""
    named = re.search(r"(^|_)d_?time$|time_(offset|diff)|delta_time", str(variable.name).lower())
    return bool(named) and (
        variable.dtype.kind == "m" or converts(variable.attrs.get("units"), "s")
    )


def holds_dates(variable: xr.DataArray) -> bool:
    if variable.dtype.kind == "O" and variable.size:
        return isinstance(variable[(0,) * variable.ndim].values.item(), cftime.datetime)
    return variable.dtype.kind == "M"


def find(ds: xr.Dataset, role: str) -> Hashable | None:
    """Find the variable that plays `role`, which is one of the keys of NAMES."""
    by_attributes = [*ds.cf.coordinates.get(role, []), *ds.cf.standard_names.get(role, [])]
    by_name = [v for name in NAMES[role] for v in ds.variables if str(v).lower() == name]
    # A data variable named t is a temperature.
    by_name = [v for v in by_name if v in ds.coords or str(v).lower() != "t"]
    candidates = [v for v in by_name if v in by_attributes] + by_attributes + by_name
    if role == "time":
        candidates += ds.cf.axes.get("T", []) + [v for v in ds.variables if holds_dates(ds[v])]
    bounds = bounds_names(ds)
    candidates = [v for v in candidates if v not in bounds]
    dated = [ds[v].dims for v in by_attributes if role == "time" and holds_dates(ds[v])]

    def rank(name: Hashable) -> tuple[bool, ...]:
        """Prefer valid time to GRIB's start time, then a dimension's own coordinate to a scalar."""
        variable = ds.variables[name]
        start = variable.attrs.get("standard_name") == "forecast_reference_time"
        # NEMO only counts along its dimension, and keeps the dates beside it.
        counter = variable.dtype.kind in "fiu" and variable.dims in dated
        return variable.ndim == 0, start, counter, name not in ds.dims

    return min(candidates, key=rank, default=None)


def positions_along(ds: xr.Dataset, dim: Hashable) -> np.ndarray | None:
    """Return the latitudes and longitudes along `dim` in degrees, (2, cells), if it has both."""
    along = ds.drop_vars([name for name, own in ds.variables.items() if own.dims != (dim,)])
    names = [find(along, role) for role in ("latitude", "longitude")]
    if None in names:
        return None
    return np.stack([in_degrees(along[name]).values.astype(float) for name in names])


def is_mesh(ds: xr.Dataset, dim: Hashable) -> bool:
    """Return whether `dim` holds scattered cells or named stations, as opposed to a transect."""
    if (positions := positions_along(ds, dim)) is None:
        return False
    placed = positions[:, np.isfinite(positions).all(0)]
    named = ds[dim].dtype.kind not in "fiu" or "featureType" in ds.attrs
    return named or (placed.shape[1] > 3 and not is_transect(unit_vectors(*placed)))


def is_vertical(variable: xr.DataArray) -> bool:
    marked = "positive" in variable.attrs or variable.attrs.get("axis") == "Z"
    return marked or str(variable.name).lower() in NAMES["vertical"]


def bounds_of(variable: xr.DataArray | xr.Variable) -> Hashable | None:
    return variable.attrs.get("bounds", variable.encoding.get("bounds"))


def bounds_names(ds: xr.Dataset) -> set[Hashable]:
    return {bounds_of(variable) for variable in ds.variables.values()} & set(ds.variables)


def cell_method(attrs: Mapping[Any, Any], axis: str) -> str | None:
    """Return what `cell_methods` says that a value is along `axis`, such as "mean"."""
    role = {"time": "time", "lat": "latitude", "lon": "longitude"}.get(axis)
    choices = "|".join([*NAMES.get(role or "", [re.escape(axis)]), *["area"] * (axis != "time")])
    pattern = rf"(?i)\b(?:{choices}): *(?:\w+: *)*(\w+)"
    found = re.search(pattern, str(attrs.get("cell_methods", "")))
    return found[1].lower() if found else None


def with_standard_axes(attrs: Mapping[Any, Any], axes: Mapping[Any, str]) -> dict[Any, Any]:
    """Rename the `axes` in `cell_methods`, which may use a file's own names for them."""
    if "cell_methods" not in attrs:
        return dict(attrs)
    text = re.sub(r"\w+(?=:)", lambda name: axes.get(name[0], name[0]), str(attrs["cell_methods"]))
    return {**attrs, "cell_methods": text}


def time_method(attrs: dict) -> str | None:
    return cell_method(attrs, "time")


@dataclass(frozen=True)
class Axes:
    """The roles of a gridded dataset's dimensions and variables."""

    time: Hashable  # This coordinate need not be named after its dimension.
    time_dim: Hashable
    member: Hashable | None
    trajectory: Hashable | None
    space: tuple[Hashable, ...]  # These are in the dataset's order.
    level: Hashable | None  # This is the vertical one, beside two others or a mesh.
    mesh: bool  # The cells lie along one dimension, in any order.
    variables: tuple[Hashable, ...]  # These make up the state, and are sorted by name.
    left_out: tuple[Hashable, ...]  # These change with time, but are not fields on the grid.

    def with_variables(self, names: Sequence[Hashable]) -> Axes:
        variables = tuple(sorted({*self.variables, *names}, key=str))
        left_out = tuple(name for name in self.left_out if name not in names)
        return replace(self, variables=variables, left_out=left_out)


def find_axes(ds: xr.Dataset, mesh: bool | None = None) -> Axes:
    """Find the roles. A model's grid says whether it is a `mesh`, and otherwise positions do."""
    time = find(ds, "time")
    if time is None or ds[time].ndim != 1:
        unlabelled = [d for d in ds.dims if str(d).lower() in NAMES["time"]]
        if not unlabelled:
            remedy = (
                "Name it, as in ds.rename(step='time')."
                if time is None
                else f"{time!r} is not a dimension; make it one with ds.expand_dims({time!r})."
            )
            raise ValueError(f"No time axis among the dimensions {listed(ds.dims)}. {remedy}")
        time = unlabelled[0]
    time_dim = ds[time].dims[0]
    member = next((d for d in MEMBER_DIMS if d in ds.dims), None)
    trajectory = "trajectory" if "trajectory" in ds.dims else None

    skipped = bounds_names(ds) | {time}
    varying = [v for v in ds.data_vars if time_dim in ds[v].dims and v not in skipped]
    fields = {
        v: tuple(d for d in ds[v].dims if d not in (time_dim, member, trajectory))
        for v in varying
        if ds[v].dtype.kind in "fiu" and not (is_flag(v, ds.variables[v]) or is_time_offset(ds[v]))
    }
    space = max(fields.values(), key=len, default=())
    extended = [d for d in space if ds.sizes[d] > 1]
    level = next((d for d in extended if is_vertical(ds[d])), None) if extended[1:] else None
    across = [d for d in extended if d != level]
    placed = len(across) == 1 and positions_along(ds, across[0]) is not None
    mesh = placed and (is_mesh(ds, across[0]) if mesh is None else mesh)
    level = level if mesh or len(extended) == 3 else None
    if len(extended) - (level is not None) not in (1, 2):
        raise ValueError(
            f"Expected numeric variables on {time_dim!r} and one or two space dimensions, or two "
            f"and a vertical one, but found the variables {listed(fields)} on the space dimensions "
            f"{listed(extended)}. Name levels 'level', an ensemble dimension 'realization' and "
            "independent cases 'trajectory', or select from the others with .sel()."
        )
    surface = set(extended) - {level}
    on_grid = {v for v, dims in fields.items() if surface <= set(dims) <= set(space)}
    if other := [v for v, dims in fields.items() if len(dims) > 1 and v not in on_grid]:
        raise ValueError(
            f"The variables {listed(other)} are not on the dimensions {listed(space)} as the rest "
            "are. Select variables on one grid, as in ds[['tas', 'psl']]."
        )
    variables = sorted(on_grid, key=str)
    left_out = tuple(v for v in varying if v not in variables)
    return Axes(time, time_dim, member, trajectory, space, level, mesh, tuple(variables), left_out)


def find_parameters(ds: xr.Dataset) -> list[Hashable]:
    """Find the real numbers that differ between members, and have no space dimension."""
    axes = find_axes(ds)
    others = {axes.member, axes.trajectory, axes.time_dim}
    real = (name for name, own in ds.data_vars.items() if own.dtype.kind == "f")
    return [name for name in real if axes.member in ds[name].dims and set(ds[name].dims) <= others]


def on_valid_times(data: xr.Dataset | xr.DataArray) -> Any:
    """Give a state at one time, or a forecast that lies along its leads, an axis of valid times."""
    if (time := find(ds := as_dataset(data), "time")) is None:
        return data
    leads = [d for d in ds.dims if d in ds.coords and d in LEAD_DIMS and d not in ds[time].dims]
    if not leads and ds[time].ndim < 2:
        return data if ds[time].ndim else _along(data, time)
    if starts := [d for d in ds[time].dims if d not in LEAD_DIMS and ds.sizes[d] > 1]:
        raise ValueError(
            f"The data hold forecasts from {ds.sizes[starts[0]]} starts. Select one, as with "
            f".isel({starts[0]}=-1)."
        )
    data = data.squeeze([d for d in ds[time].dims if d not in LEAD_DIMS])
    if not leads:  # The valid time was on the start and the lead.
        return data
    lead = xr.decode_cf(ds[[leads[0]]], decode_timedelta=True)[leads[0]]
    if holds_dates(ds[time]) and lead.dtype.kind != "m":
        raise ValueError(
            f"The leads {leads[0]!r} are plain numbers. Give them units, like 'hours'."
        )
    valid = data[time].values + (
        lead.values.astype("m8[us]").astype(object) if data[time].dtype == object else lead.values
    )
    data = data.drop_vars([time]).assign_coords({time: (leads[0], valid)})
    return data.swap_dims({leads[0]: time})


def _along(data: xr.Dataset | xr.DataArray, time: Hashable) -> xr.Dataset | xr.DataArray:
    """Make the scalar `time` a dimension. In an ensemble, what all members share stays static."""
    member = next((dim for dim in MEMBER_DIMS if dim in data.dims), None)
    if member is None or isinstance(data, xr.DataArray):
        return data.expand_dims(time)
    static = {name: own.variable for name, own in data.data_vars.items() if member not in own.dims}
    return data.expand_dims(time).assign(static)

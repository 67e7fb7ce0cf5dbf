"""Places where an answer is wanted: stations, a track, or the cells of a grid."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from xguard.arguments import listed
from xguard.grid.axes import as_dataset, bounds_names, find
from xguard.grid.output import CF_ENCODING
from xguard.grid.positions import MAPPINGS, from_projection, in_degrees
from xguard.grid.variables import ground_height
from xguard.observations.io.dataframes import from_frame, parse_dates
from xguard.observations.io.decoding import decoded
from xguard.observations.io.readers import read_source
from xguard.observations.io.roles import station_variable
from xguard.observations.io.sources import Source
from xguard.observations.io.tables import Columns, require_roles, with_roles

type PlacesLike = Source | Mapping[str, Any]
DESCRIPTIONS = {
    "lat": {"standard_name": "latitude", "units": "degrees_north"},
    "lon": {"standard_name": "longitude", "units": "degrees_east"},
}


@dataclass(frozen=True)
class Places:
    """Places on the dimensions `sizes`, with the `labels` that an answer there carries.

    `table` has a row for each, with its position and any "station" and "altitude". A track also
    has a "time".
    """

    sizes: dict[Hashable, int]
    labels: xr.Dataset
    table: xr.Dataset

    def __len__(self) -> int:
        return self.table.sizes["obs"]

    @property
    def feature(self) -> str | None:
        """The kind of discrete sampling geometry, in CF's words, or None for a grid."""
        if "time" in self.table:
            return "point"
        return "timeSeries" if len(self.sizes) < 2 and "lat" in self.table else None

    def flat(self, field: xr.Variable) -> np.ndarray:
        return field.set_dims(self.sizes).values.ravel()

    @classmethod
    def of(cls, ds: xr.Dataset, axes: Sequence[Hashable] = ()) -> Places:
        """Find the places of `ds`, by latitude and longitude or else by its coordinates `axes`."""
        names = {"lat": find(ds, "latitude"), "lon": find(ds, "longitude")}
        placing: dict[Hashable, xr.Variable] = {}
        if None not in names.values():
            placing = {role: in_degrees(ds[name]).variable for role, name in names.items()}
        elif projected := from_projection(ds):
            placing = {role: own.variable for role, own in zip(names, projected, strict=True)}
        if all(axis in ds.variables for axis in axes):
            placing = {axis: ds.variables[axis] for axis in axes} | placing
        if not placing or any(own.dtype.kind not in "fiu" for own in placing.values()):
            raise ValueError(
                f"The places need numbers for 'lat' and 'lon'{f' or {listed(axes)}' * bool(axes)}, "
                f"and have {listed(ds.variables)}. Rename those, or name them in columns=."
            )
        used = {dim for own in placing.values() for dim in own.dims}
        fields = (own.dims for own in ds.data_vars.values() if used <= set(own.dims))
        ordered = next(fields, [dim for own in placing.values() for dim in own.dims])
        sizes = {dim: ds.sizes[dim] for dim in ordered if dim in used}

        def within(name: Hashable | None) -> bool:
            return name is not None and set(ds.variables[name].dims) <= used

        others = [name for name in ds.variables if not within(name)]
        columns, time, station = dict(placing), find(ds, "time"), station_variable(ds)
        if within(time) and ds[time].ndim:
            columns["time"] = ds.variables[time]
        if within(station):
            columns["station"] = ds.variables[station].astype(str)
        if ground := ground_height(ds.drop_vars(others)):
            columns["altitude"] = ds.variables[ground[0]] * ground[1]
        table = xr.Dataset(
            {n: ("obs", v.set_dims(sizes).values.ravel()) for n, v in columns.items()}
        )

        kept = {*ds.coords, *names.values(), *axes, station, ground and ground[0]}
        kept |= {name for name, own in ds.variables.items() if set(MAPPINGS) & set(own.attrs)}
        kept = (kept - {time}) | ({time} if "time" in columns else set())
        kept = {name for name in ds.variables if name in kept and within(name)} - bounds_names(ds)
        labels = ds.drop_vars(set(ds.variables) - kept).set_coords(kept).copy(deep=True)
        labels.attrs, labels.encoding = {}, {}
        for own in labels.variables.values():
            own.attrs.pop("bounds", None)
            own.encoding = {k: v for k, v in own.encoding.items() if k in CF_ENCODING - {"bounds"}}
        for role, name in names.items():
            if name is not None and in_degrees(ds[name]).attrs == ds[name].attrs:
                labels[name].attrs = labels[name].attrs | DESCRIPTIONS[role]
        if "station" in columns and len(sizes) < 2 and "time" not in columns:
            labels[station].attrs["cf_role"] = "timeseries_id"
            # In CF, a variable that is only along the dimension of its own name holds numbers.
            if station in labels.dims and labels[station].dtype.kind in "OUT":
                labels[station].encoding = {"dtype": "S1"}
        return cls(sizes, labels, table)


def open_places(source: PlacesLike, columns: Columns = None) -> xr.Dataset:
    """Read a Dataset, a table, a file or a mapping. The rows of one fixed station become one."""
    if isinstance(source, Mapping) and not isinstance(source, xr.Dataset):
        source = pd.DataFrame({name: np.atleast_1d(values) for name, values in source.items()})
    roles = require_roles(columns)
    read = read_source(source, [roles["station"]] if "station" in roles else [])
    if isinstance(read, xr.Dataset):
        ds = as_dataset(read.rename_vars({name: role for role, name in roles.items()}))
        ds = ds.assign(
            decoded(ds[[n for n in ds if ds[n].dtype.kind == "S"]].reset_coords(drop=True))
        )
    else:
        ds = from_frame(with_roles(read, roles))
        ds = xr.Dataset(decoded(ds))
        if (time := find(ds, "time")) is not None and ds[time].dtype.kind == "O":
            ds[time] = "obs", parse_dates(ds[time].values)
    return _as_stations(ds, listed_rows=isinstance(read, pd.DataFrame))


def _as_stations(ds: xr.Dataset, *, listed_rows: bool) -> xr.Dataset:
    time, station = find(ds, "time"), station_variable(ds)
    names = [find(ds, "latitude"), find(ds, "longitude")]
    names = [name for name in ("x", "y") if name in ds.variables] if None in names else names
    if (
        not names
        or {ds[name].dims for name in names} != {ds[names[0]].dims[:1]}
        or not ds[names[0]].ndim
    ):
        return ds
    (dim,) = ds[names[0]].dims
    if time is not None and ds[time].dims == (dim,):
        keys = [n for n in (*names, station) if n is not None and ds[n].dims == (dim,)]
        first = ~pd.DataFrame({key: ds[key].values for key in keys}).duplicated().to_numpy()
        if 2 * first.sum() > len(first):  # The places move.
            return ds
        ds = ds.drop_vars([time]).isel({dim: first})
    elif not listed_rows:
        return ds
    if "station" in ds.variables and station != "station":
        return ds
    if station is None:
        return ds.rename_dims({dim: "station"})
    return ds.rename_vars({station: "station"}).set_coords("station").swap_dims({dim: "station"})

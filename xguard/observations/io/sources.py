"""Any source of observations as a table with one dimension, `obs`."""

import os
from collections.abc import Hashable, Sequence

import pandas as pd
import xarray as xr

from xguard.arguments import listed
from xguard.grid.flags import GoodFlags
from xguard.observations.io.cf import split_parts
from xguard.observations.io.dataframes import UNREAD, split_header
from xguard.observations.io.flattening import flatten, joined
from xguard.observations.io.provider_flags import passes, require_flags
from xguard.observations.io.readers import read_source
from xguard.observations.io.roles import flag_variables
from xguard.observations.io.tables import (
    Columns,
    as_datasets,
    is_station_list,
    require_roles,
    with_roles,
    with_stations,
)

type Source = xr.Dataset | xr.DataArray | pd.DataFrame | str | os.PathLike[str]


def read_observations(
    source: Source | Sequence[Source], *, columns: Columns = None, good_flags: GoodFlags = None
) -> xr.Dataset:
    """A table of the observations in a file, a Dataset, a DataFrame or a list of them.

    The result has one dimension, `obs`, the coordinates `time`, `lat`, `lon`, `station` and a
    vertical one where the source has them, and the source's variables under their own names and
    units. Each value stands once, and rows without any are left out. A time or position that is
    missing or impossible is NaN. The bounds of means become `time_lower` and the like.

    Args:
        columns: The column for any of the roles "time", "lat", "lon", "station", "variable",
            "value", "units" and "flag", as in {"time": "valid"}. Usual names need no mention.
        good_flags: The flag values or meanings to keep, or a mapping of them by variable. The
            flags are then applied and dropped. By default they are kept as coordinates, for
            `assimilate` to apply.
    """
    parts = [part for parts in open_sources(source, columns) for part in parts]
    unread = [own.attrs.get(UNREAD) for part in parts for own in part.data_vars.values()]
    if all(unread):
        raise ValueError(unread[0])
    if good_flags is not None:
        require_flags(parts, good_flags)
        parts = [_only_good(part, good_flags) for part in parts]
    return joined([flatten(part, whole=_is_bare_track(part)) for part in parts])


def open_sources(
    source: Source | Sequence[Source], columns: Columns = None, *, timeless: bool = False
) -> list[list[xr.Dataset]]:
    """Read each source, and split it into parts. See `split_parts`, also for `timeless`."""
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise ValueError("The list of observations is empty. Give at least one source.")
    roles = require_roles(columns)
    text = [roles[role] for role in ("station", "variable", "flag") if role in roles]
    read = [read_source(item, text) for item in sources]
    names = {split_header(name)[0] for own in read for name in _names(own)}
    if absent := [name for name in roles.values() if split_header(name)[0] not in names]:
        raise ValueError(f"columns= names {listed(absent)}, but there are {listed(sorted(names))}.")
    frames = {
        i: with_roles(own, roles) for i, own in enumerate(read) if isinstance(own, pd.DataFrame)
    }
    lists = {i: own for i, own in frames.items() if len(frames) > 1 and is_station_list(own)}

    def datasets(number: int) -> list[xr.Dataset]:
        if number in frames:
            return as_datasets(with_stations(frames[number], list(lists.values())))
        ds = read[number]
        return [
            ds.rename_vars({name: role for role, name in roles.items() if name in ds.variables})
        ]

    kept = [number for number in range(len(read)) if number not in lists] or [0]
    return [
        [part for ds in datasets(number) for part in split_parts(ds, timeless=timeless)]
        for number in kept
    ]


def _names(source: xr.Dataset | pd.DataFrame) -> list[Hashable]:
    if isinstance(source, xr.Dataset):
        return list(source.variables)
    return [*source.columns, *source.index.names]


def _only_good(part: xr.Dataset, good: GoodFlags) -> xr.Dataset:
    kept = {
        name: v.copy(data=v.where(passes(part, name, good)).values)
        for name, v in part.data_vars.variables.items()
    }
    return part.assign(kept).drop_vars({f for name in kept for f in flag_variables(part, name)})


def _is_bare_track(part: xr.Dataset) -> bool:
    """Return whether positions are all that was measured, as for a tagged animal."""
    track = str(part.attrs.get("featureType")).lower() == "trajectory"
    return track and not any(values.count() for values in part.data_vars.variables.values())

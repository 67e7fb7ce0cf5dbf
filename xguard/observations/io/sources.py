"""Any source of observations as a table with one dimension, `obs`."""

import os
from collections.abc import Sequence
from typing import TypeAlias

import pandas as pd
import xarray as xr

from xguard.observations.io.cf import split_parts
from xguard.observations.io.flattening import flatten, joined
from xguard.observations.io.provider_flags import GoodFlags, passes, require_flags
from xguard.observations.io.readers import read_source
from xguard.observations.io.roles import flag_variables

Source: TypeAlias = xr.Dataset | xr.DataArray | pd.DataFrame | str | os.PathLike[str]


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
    """Read each source, and split it into parts. See `split_parts`."""
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise ValueError("The list of observations is empty. Give at least one source.")
    return [split_parts(read_source(item)) for item in sources]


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

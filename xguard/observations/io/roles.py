"""What each variable of a source is for: a measurement, its flag or error, or a label."""

import re
from collections.abc import Hashable

import xarray as xr

from xguard.grid.axes import NAMES, find, is_vertical
from xguard.grid.flags import ancillary, flags_of, is_flag, is_flag_name, named_after

ID_NAMES = (
    *("station", "station_id", "stationid", "station_name", "site", "site_id", "stn", "stid"),
    *("wmo_id", "location_id", "location", "id"),
)
ERROR_SUFFIX = r"[_ ](?:err|error|standard_error|uncertainty)"
ERROR_WORDS = re.compile(r"(?i)standard_error|uncertainty|(?:\b|_)(?:err|error|sigma)(?:\b|_)")


def is_label_name(name: str) -> bool:
    """Return whether a column of this name is text, however much it looks like numbers."""
    name = name.lower().replace(" ", "_")
    return name in (*ID_NAMES, "name", "wban") or name.endswith("_id") or is_flag_name(name)


def station_variable(ds: xr.Dataset) -> Hashable | None:
    attrs = {name: variable.attrs for name, variable in ds.variables.items()}
    marked = [n for n in attrs if str(attrs[n].get("cf_role", "")).lower() == "timeseries_id"]
    marked += [n for n in attrs if attrs[n].get("standard_name") in ("station_id", "platform_id")]
    named = [n for key in ID_NAMES for n in attrs if str(n).lower().replace(" ", "_") == key]
    return next(iter(marked + named), None)


def vertical_variable(ds: xr.Dataset, besides: Hashable | None = None) -> Hashable | None:
    """Find a variable that is marked as vertical, or else one that is named so."""
    ds = ds.drop_vars([besides], errors="ignore")
    numeric = [name for name, variable in ds.variables.items() if variable.dtype.kind in "fiu"]
    found = [name for name in numeric if is_vertical(ds[name])]
    if (other := find(ds, "vertical")) in numeric:
        found.append(other)

    def rank(name: Hashable) -> tuple[int, bool, int]:
        variable, key = ds.variables[name], str(name).lower()
        marked = "positive" in variable.attrs or variable.attrs.get("axis") == "Z"
        order = NAMES["vertical"].index(key) if key in NAMES["vertical"] else len(NAMES["vertical"])
        return -variable.ndim, not marked, order

    return min(found, key=rank, default=None)


def flag_variables(ds: xr.Dataset, name: Hashable) -> list[Hashable]:
    """Find the flags of `name`, and of its time and place."""
    vertical = vertical_variable(ds, besides=name)
    owners = [name, *(n for n in ("time", "lat", "lon", vertical) if n in ds.coords)]
    return flags_of(ds, [*owners, "position", "juld", "latitude", "longitude"])


def error_variable(ds: xr.Dataset, name: Hashable) -> Hashable | None:
    """Find the source's own standard error of `name`."""
    for other in ancillary(ds, name) + named_after(ds, [name], ERROR_SUFFIX):
        variable = ds.variables[other]
        text = f"{other} {variable.attrs.get('standard_name', '')}"
        usable = variable.dtype.kind in "fiu" and not is_flag(other, variable)
        if usable and ERROR_WORDS.search(text) and "varia" not in text:
            return other
    return None

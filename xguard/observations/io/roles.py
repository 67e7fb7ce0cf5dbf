"""What each variable of a source is for: a measurement, its flag or error, or a label."""

import re
from collections.abc import Hashable

import xarray as xr

from xguard.grid.axes import NAMES, find, is_vertical

ID_NAMES = (
    *("station", "station_id", "stationid", "station_name", "site", "site_id", "stn", "stid"),
    *("wmo_id", "location", "id"),
)
FLAG_SUFFIX = r"[_ ](?:qc|q?flags?|qc_flags?|quality|quality_control|quality_flags?)"
GENERAL_FLAGS = ("qc", "flag", "qc_flag", "qflag", "quality", "quality_flag", "quality_level")
ERROR_SUFFIX = r"[_ ](?:err|error|standard_error|uncertainty)"
ERROR_WORDS = re.compile(r"(?i)standard_error|uncertainty|(?:\b|_)(?:err|error|sigma)(?:\b|_)")


def is_label_name(name: str) -> bool:
    """Return whether a column of this name is text, however much it looks like numbers."""
    name = name.lower().replace(" ", "_")
    return name in (*ID_NAMES, "name", "wban") or name.endswith("_id") or _is_flag_name(name)


def _is_flag_name(name: Hashable) -> bool:
    text = str(name).lower()
    return text in GENERAL_FLAGS or re.fullmatch(f".+{FLAG_SUFFIX}", text) is not None


def is_flag(name: Hashable, variable: xr.Variable) -> bool:
    standard = str(variable.attrs.get("standard_name", ""))
    described = {"flag_values", "flag_masks", "flag_meanings"} & set(variable.attrs)
    return bool(described) or standard.endswith("_flag") or _is_flag_name(name)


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


def _ancillary(ds: xr.Dataset, name: Hashable) -> list[Hashable]:
    text = str(ds.variables[name].attrs.get("ancillary_variables", ""))
    return [other for other in re.split(r"[,\s]+", text) if other in ds.variables]


def _named_after(ds: xr.Dataset, stems: list[Hashable], suffix: str) -> list[Hashable]:
    pattern = f"(?i)(?:{'|'.join(re.escape(str(stem)) for stem in stems)}){suffix}"
    return [name for name in ds.variables if re.fullmatch(pattern, str(name))]


def flag_variables(ds: xr.Dataset, name: Hashable) -> list[Hashable]:
    """Find the flags of `name`, and of its time and place."""
    vertical = vertical_variable(ds, besides=name)
    owners = [name, *(n for n in ("time", "lat", "lon", vertical) if n in ds.coords)]
    found = [other for owner in owners for other in _ancillary(ds, owner)]
    found += _named_after(ds, [*owners, "position", "juld", "latitude", "longitude"], FLAG_SUFFIX)
    found += [other for other in ds.variables if str(other).lower() in GENERAL_FLAGS]
    return [other for other in dict.fromkeys(found) if is_flag(other, ds.variables[other])]


def error_variable(ds: xr.Dataset, name: Hashable) -> Hashable | None:
    """Find the source's own standard error of `name`."""
    for other in _ancillary(ds, name) + _named_after(ds, [name], ERROR_SUFFIX):
        variable = ds.variables[other]
        text = f"{other} {variable.attrs.get('standard_name', '')}"
        usable = variable.dtype.kind in "fiu" and not is_flag(other, variable)
        if usable and ERROR_WORDS.search(text) and "varia" not in text:
            return other
    return None

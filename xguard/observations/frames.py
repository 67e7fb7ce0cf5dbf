"""A DataFrame as a Dataset, with one time column and units from its headers."""

import re
from collections.abc import Hashable

import numpy as np
import pandas as pd
import xarray as xr

from xguard.labels.axes import NAMES, listed
from xguard.labels.units import converts
from xguard.observations.dates import parse_dates

TIME_PARTS = ("year", "month", "day", "hour", "minute", "second")
ZONE_NAMES = ("tz", "timezone", "time_zone")
UNIVERSAL = re.compile(r"(?i)utc|gmt|z|iso.*|[ymdhst\W]{6,}z?")
COMPACT_DATE = r"(?:1[789]|2[01])\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:\d{4})?"


def split_header(header: Hashable) -> tuple[str, str | None]:
    """The name and units in such as "tas (degC)"."""
    found = re.fullmatch(r"(.+?)\s*[(\[](.+)[)\]]", text := str(header).strip())
    return (found[1], found[2].strip()) if found else (text, None)


def from_frame(frame: pd.DataFrame) -> xr.Dataset:
    frame = frame.reset_index(drop=not any(frame.index.names))
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()]
        raise ValueError(f"The table has several columns named {listed(twice)}. Rename them.")
    short = [split_header(header)[0] for header in frame]
    columns, attrs = {}, {}
    for header, name in zip(frame, short, strict=True):
        name, units = name if short.count(name) == 1 else str(header), split_header(header)[1]
        if name.lower() in set(NAMES["time"]) - {"t"} and units:
            units = _time_units(name, units, frame[header])
        columns[name], attrs[name] = frame[header], {"units": units} if units else {}
    columns = _with_one_time(columns)
    variables = {name: ("obs", _array(c), attrs.get(name)) for name, c in columns.items()}
    return xr.Dataset(variables)


def _time_units(name: str, units: str, column: pd.Series) -> str | None:
    if column.dtype.kind in "fiu" and (" since " in units or converts(units, "s")):
        return units
    if not UNIVERSAL.fullmatch(units):
        raise ValueError(
            f"The column {name!r} is marked {units!r}, and times must be in UTC or carry their "
            "offset, as in 2014-01-31T12:00-05:00. Convert them, or add a column 'timezone'."
        )
    return None


def _with_one_time(columns: dict[str, pd.Series]) -> dict[str, pd.Series]:
    """With a date and a time of day, or a year, month and day, joined in "time"."""
    names = {name.lower(): name for name in columns}

    def taken(key: str) -> pd.Series:
        return columns.pop(names.pop(key))

    def holds(key: str, pattern: str) -> bool:
        sample = columns[names[key]].head(1000).dropna().astype(str) if key in names else None
        return sample is not None and len(sample) > 0 and sample.str.fullmatch(pattern).all()

    for key in {"date", "time"} & set(names):
        if holds(key, rf"{COMPACT_DATE}(?:\.0)?") and columns[names[key]].dtype.kind in "fiu":
            columns[names[key]] = columns[names[key]].astype("Int64").astype("string")
    if "date" in names and holds("time", r"(?i)\s*\d{1,2}:\d\d.*"):
        day = pd.Series(parse_dates(taken("date"))).dt.strftime("%Y-%m-%d ")
        columns["time"] = day + taken("time").astype("string").str.strip()
    elif "date" in names and "hour" in names and "time" not in names:
        days = pd.Series(parse_dates(taken("date")))
        parts = (pd.to_timedelta(taken(p).astype(float), p) for p in TIME_PARTS[3:] if p in names)
        columns["time"] = sum(parts, days)
    elif "year" in names and not set(NAMES["time"][:-1]) & set(names):
        fields = {part: taken(part).astype(float) for part in TIME_PARTS if part in names}
        columns["time"] = pd.to_datetime(pd.DataFrame({"month": 1, "day": 1} | fields))
    times = ["time"] * ("time" in columns) + [names[key] for key in NAMES["time"] if key in names]
    if times and (zone := next((names[key] for key in ZONE_NAMES if key in names), None)):
        columns[times[0]] = _in_utc(columns[times[0]], columns.pop(zone))
    return columns


def _in_utc(times: pd.Series, zones: pd.Series) -> pd.Series:
    """Clock times in these `zones`. An hour that a change of clocks repeats or skips is unknown."""
    zoned = times.astype(str).str.contains(r":\d\d(?:\.\d+)? ?(?:Z|UTC|[-+]\d\d:?\d*)$", na=False)
    dates = pd.Series(parse_dates(times))
    for zone, own in dates[~zoned].groupby(zones[~zoned].astype(object)):
        try:
            local = own.dt.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
        except (KeyError, TypeError) as error:
            raise ValueError(
                f"The time zone {zone!r} is unknown. Give one like 'America/Denver' or '-07:00'."
            ) from error
        dates[own.index] = local.dt.tz_convert(None)
    return dates


def _array(series: pd.Series) -> np.ndarray:
    if isinstance(series.dtype, pd.DatetimeTZDtype):
        return series.dt.tz_convert(None).to_numpy()
    if pd.api.types.is_extension_array_dtype(series) and pd.api.types.is_numeric_dtype(series):
        return series.to_numpy(float, na_value=np.nan)
    return series.infer_objects().to_numpy()

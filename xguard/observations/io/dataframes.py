"""Read a DataFrame, with units from its headers and one time from dates as people write them."""

import re
from collections.abc import Hashable

import numpy as np
import pandas as pd
import xarray as xr

from xguard.arguments import listed
from xguard.grid.axes import NAMES
from xguard.grid.units import converts

# Columns with these names hold the parts of a date. Case tells a month's MM from a minute's mm.
TIME_PARTS = {
    "year": r"(?i)year|yyyy|yy|yr",
    "month": r"(?i:month|mon|mo)|MM",
    "day": r"(?i:day|dy)|DD",
    "day_of_year": r"(?i)doy|day.?of.?year|yday|jday|julian.?day",
    "hour": r"(?i)hour|hr|hh",
    "minute": r"(?i:minute)|mm|mn",
    "second": r"(?i)second",
}
WRITTEN_DATE = r"\s*\d{4}-\d\d-\d\d.*"
NO_UNITS = ("", "-", "--", "n/a", "none", "text", "unitless")
UNREAD = "unread"  # This attribute holds the error of a column with text among its numbers.
ZONE_NAMES = ("tz", "timezone", "time_zone")
UNIVERSAL = re.compile(r"(?i)utc|gmt|z|iso.*|[ymdhst\W]{6,}z?")
COMPACT_DATE = r"(?:1[789]|2[01])\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:\d{4})?"
DAY_AND_MONTH = r"^(\d{1,2})([./-])(\d{1,2})[./-](\d{4})\b,?(.*)$"
NAMED_MONTH = r"(?i)(?=.*\b\d{4}\b).*(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
REMEDY = "Write them as 2014-01-31T12:00, or parse them with pandas.to_datetime and their format."


def _plain_brackets(header: Hashable) -> str:
    return str(header).strip().replace("（", "(").replace("）", ")")


def split_header(header: Hashable) -> tuple[str, str | None]:
    """Split a header such as "tas (degC)" into the name and the units."""
    found = re.fullmatch(r"(.+?)\s*[(\[](.+)[)\]]", text := _plain_brackets(header))
    units = found[2].strip() if found else ""
    return found[1] if found else text, None if units.lower() in NO_UNITS else units


def names_time(name: str) -> bool:
    return name.lower() in NAMES["time"][:-1] or bool(re.fullmatch(TIME_PARTS["year"], name))


def has_time(frame: pd.DataFrame) -> bool:
    """Look for a column that is named as a time, since a list of stations may say when they ran."""
    return any(names_time(split_header(header)[0]) for header in frame)


def from_frame(frame: pd.DataFrame) -> xr.Dataset:
    frame = frame.reset_index(drop=True)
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
        attrs[name] |= frame.attrs.get(header, {})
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
    """Join a date and a time of day, or a year, month and day, in the column "time"."""
    names = {name.lower(): name for name in columns}
    if "date" in names or any(re.fullmatch(TIME_PARTS["year"], name) for name in columns):
        for part, pattern in TIME_PARTS.items():
            if found := [name for name in columns if re.fullmatch(pattern, name)]:
                names = {k: v for k, v in names.items() if v != found[0]} | {part: found[0]}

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
        parts = (
            pd.to_timedelta(taken(p).astype(float), p) for p in list(TIME_PARTS)[4:] if p in names
        )
        columns["time"] = sum(parts, days)
    elif "year" in names and not set(NAMES["time"][:-1]) & set(names):
        columns["time"] = _from_parts({p: taken(p).astype(float) for p in TIME_PARTS if p in names})
    elif not set(NAMES["time"][:-1]) & set(names):
        dated = [k for k in names if columns[names[k]].dtype.kind == "O" and holds(k, WRITTEN_DATE)]
        if len(dated) == 1 and not any(own.dtype.kind == "M" for own in columns.values()):
            columns["time"] = taken(dated[0])
    times = ["time"] * ("time" in columns) + [names[key] for key in NAMES["time"] if key in names]
    if times and (zone := next((names[key] for key in ZONE_NAMES if key in names), None)):
        columns[times[0]] = _in_utc(columns[times[0]], columns.pop(zone))
    return columns


def _from_parts(parts: dict[str, pd.Series]) -> pd.Series:
    if (parts["year"] < 100).any():
        raise ValueError(f"The observations' years have only two digits. {REMEDY}")
    into_year = parts.pop("day_of_year", None)
    if into_year is not None and "month" not in parts:
        return _from_parts({k: v for k, v in parts.items() if k != "day"}) + pd.to_timedelta(
            into_year - 1, "D"
        )
    if "day" in parts and "month" not in parts:
        raise ValueError(
            "The observations have a year and a day, but no month. Add a column 'month', or name "
            "a day of the year 'doy'."
        )
    if "hour" in parts and (parts["hour"] > 24).any():  # These are times of day, as in 1430.
        parts |= {"hour": parts["hour"] // 100, "minute": parts["hour"] % 100}
    return pd.to_datetime(pd.DataFrame({"month": 1, "day": 1} | parts))


def _in_utc(times: pd.Series, zones: pd.Series) -> pd.Series:
    """Convert clock times in these `zones`. An hour that is repeated or skipped is unknown."""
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


def parse_dates(values: np.ndarray | pd.Series) -> np.ndarray:
    """Parse text or date objects as datetime64 in UTC. A time without a zone is in UTC."""
    codes, unique = pd.factorize(values)
    text = pd.Series(np.asarray(unique, object)).astype(str).str.strip()
    text = text.mask(text.str.lower().isin(["", "na", "n/a", "nan", "nat", "null", "none"]))
    text = _year_first(text.str.replace(r"\s*UTC$", "Z", regex=True))
    text = text.str.replace(r"^(\d{8})(\d{4})$", r"\1T\2", regex=True)
    dates = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
    plain = text.str.match(r"\d{4}[./-]\d", na=False) | text.str.match(NAMED_MONTH, na=False)
    if (others := dates.isna() & plain).any():
        dates[others] = pd.to_datetime(text[others], format="mixed", utc=True, errors="coerce")
    if (unread := dates.isna() & text.notna()).any():
        raise ValueError(f"The observations' time {unique[unread.argmax()]!r} is no date. {REMEDY}")
    return np.append(dates.dt.tz_convert(None).to_numpy(), np.datetime64("NaT", "s"))[codes]


def _year_first(text: pd.Series) -> pd.Series:
    """Turn round dates that end in the year, if some of them show which number is the day."""
    parts = text.astype(object).str.extract(DAY_AND_MONTH).dropna()
    if parts.empty:
        return text
    first, second = parts[0].astype(int), parts[2].astype(int)
    day_first, month_first = (first > 12).any() or (parts[1] == ".").all(), (second > 12).any()
    if day_first == month_first and (first != second).any():
        example = text[(first != second).idxmax()]
        raise ValueError(
            f"The observations' times, such as {example!r}, do not show whether the day or the "
            f"month comes first. {REMEDY}"
        )
    day, month = (parts[0], parts[2]) if day_first else (parts[2], parts[0])
    turned = parts[3] + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + parts[4]
    return turned.reindex(text.index).fillna(text)

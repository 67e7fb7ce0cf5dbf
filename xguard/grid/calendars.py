"""Time labels as numbers: seconds since 1970 in some calendar, or plain numbers."""

import cftime
import numpy as np
import pandas as pd

DAY = 86400.0
SECOND = np.timedelta64(1, "s")
EPOCH = "seconds since 1970-01-01"
NANOSECOND_RANGE = 2**63 / 1e9  # In nanoseconds, a time reaches this many seconds from 1970.
YEAR_DAYS = {
    "standard": 365.2425,
    "julian": 365.25,
    "noleap": 365,
    "all_leap": 366,
    "360_day": 360,
}


def calendar_of(labels: np.ndarray) -> str | None:
    """Return a key of YEAR_DAYS, or None for plain numbers and durations."""
    if labels.dtype.kind in "fium":
        return None
    first = _example(labels)
    if labels.dtype.kind == "M" or first is None:
        return "standard"
    if not isinstance(first, cftime.datetime):
        raise ValueError(
            f"Time labels such as {first!r} are neither dates nor numbers. Convert them with "
            "pandas.to_datetime."
        )
    return first.calendar if first.calendar in YEAR_DAYS else "standard"


def _example(labels: np.ndarray) -> cftime.datetime | None:
    return next((label for label in labels.flat if not pd.isna(label)), None)


def to_numbers(labels: np.ndarray) -> np.ndarray:
    """Convert labels to numbers, with NaN where one is missing."""
    if labels.dtype.kind in "fiu" or not labels.size:
        return labels.astype(float)
    if labels.dtype.kind == "M":
        return (labels - np.datetime64(0, "s")) / SECOND
    if labels.dtype.kind == "m":
        return labels / SECOND
    codes, unique = pd.factorize(labels.ravel())
    numbers = cftime.date2num(unique, EPOCH, unique[0].calendar) if len(unique) else []
    return np.append(numbers, np.nan)[codes].reshape(labels.shape)


def to_labels(numbers: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Undo `to_numbers`, in the type of `like`."""
    if like.dtype.kind in "Mm":
        elapsed = np.round(numbers * 1e6).astype("timedelta64[us]")
        start = np.datetime64(0, "s") if like.dtype.kind == "M" else np.timedelta64(0, "s")
        if np.datetime_data(like.dtype)[0] == "ns" and (np.abs(numbers) > NANOSECOND_RANGE).any():
            return start + elapsed  # Nanoseconds would wrap round silently, as in the year 2262.
        return (start + elapsed).astype(like.dtype)
    if like.dtype.kind == "O":
        known, labels = np.isfinite(numbers), np.full(np.shape(numbers), None, object)
        labels[known] = cftime.num2date(numbers[known], EPOCH, like.flat[0].calendar)
        return labels
    if like.dtype.kind == "f":
        return numbers.astype(like.dtype)
    return np.round(numbers).astype(np.int64)


def split_months(dates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split dates into months since 1970 and seconds into the month, which are NaN if missing."""
    if dates.dtype.kind == "M":
        months = dates.astype("datetime64[M]")
        return np.where(np.isnat(dates), 0, months.astype(int)), (dates - months) / SECOND
    codes, unique = pd.factorize(dates.ravel())
    months = np.array([12 * (d.year - 1970) + d.month - 1 for d in unique] + [0])
    seconds = [(d.day - 1) * DAY + d.hour * 3600 + d.minute * 60 + d.second for d in unique]
    codes = codes.reshape(dates.shape)
    return months[codes], np.append(seconds, np.nan)[codes]


def month_starts(months: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Return when these months since 1970 begin, as numbers in the calendar of `like`."""
    if like.dtype.kind == "M":
        return to_numbers(months.astype("datetime64[M]"))
    unique, codes = np.unique(months, return_inverse=True)
    calendar = getattr(_example(like), "calendar", "standard")
    firsts = [cftime.datetime(1970 + m // 12, m % 12 + 1, 1, calendar=calendar) for m in unique]
    return to_numbers(np.array(firsts))[codes].reshape(months.shape)


def numbers_in_calendar(labels: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Return each date's number in the calendar of `like`, or NaN if that lacks the day."""
    if not labels.size or calendar_of(labels) == calendar_of(like):
        return to_numbers(labels)
    months, seconds = split_months(labels)
    numbers = month_starts(months, like) + seconds
    return np.where(numbers < month_starts(months + 1, like), numbers, np.nan)

"""Time as numbers: seconds since 1970 in some calendar, or plain numbers."""

import datetime as dt
from dataclasses import dataclass
from typing import Any

import cftime
import numpy as np
import pandas as pd

DAY = 86400.0
SECOND = np.timedelta64(1, "s")
EPOCH = "seconds since 1970-01-01"
YEAR_DAYS = {
    "standard": 365.2425,
    "julian": 365.25,
    "noleap": 365,
    "all_leap": 366,
    "360_day": 360,
}
TOLERANCE = 1e-2  # of a step
ROUNDED_DATES = 600.0  # seconds that dates stored as float32 can be off by


def calendar_of(labels: np.ndarray) -> str | None:
    """A key of YEAR_DAYS, or None for plain numbers and durations."""
    if labels.dtype.kind in "fium":
        return None
    if labels.dtype.kind == "M":
        return "standard"
    first = labels.flat[0]
    if not isinstance(first, cftime.datetime):
        raise ValueError(
            f"Time labels such as {first!r} are neither dates nor numbers. Convert them with "
            "pandas.to_datetime."
        )
    return first.calendar if first.calendar in YEAR_DAYS else "standard"


def to_numbers(labels: np.ndarray) -> np.ndarray:
    """NaN where a label is missing."""
    if labels.dtype.kind in "fiu" or not labels.size:
        return labels.astype(float)
    if labels.dtype.kind == "M":
        return (labels - np.datetime64(0, "s")) / SECOND
    if labels.dtype.kind == "m":
        return labels / SECOND
    codes, unique = pd.factorize(labels)
    return np.append(cftime.date2num(unique, EPOCH, unique[0].calendar), np.nan)[codes]


def to_labels(numbers: np.ndarray, like: np.ndarray) -> np.ndarray:
    """The inverse of `to_numbers`, in the type of `like`."""
    if like.dtype.kind in "Mm":
        elapsed = np.round(numbers * 1e6).astype("timedelta64[us]")
        start = np.datetime64(0, "s") if like.dtype.kind == "M" else np.timedelta64(0, "s")
        return (start + elapsed).astype(like.dtype)
    if like.dtype.kind == "O":
        return np.asarray(cftime.num2date(numbers, EPOCH, like.flat[0].calendar))
    if like.dtype.kind == "f":
        return numbers.astype(like.dtype)
    return np.round(numbers).astype(np.int64)


def describe_step(step: float, calendar: str | None) -> str:
    return str(dt.timedelta(seconds=step)).removesuffix(", 0:00:00") if calendar else f"{step:g}"


@dataclass(frozen=True, eq=False)
class Clock:
    """The lattice of times `origin + index * step`. `like` is an array of the user's labels."""

    origin: float
    step: float
    like: np.ndarray

    @property
    def calendar(self) -> str | None:
        return calendar_of(self.like)

    def position(self, labels: np.ndarray) -> np.ndarray:
        """The fractional index of each label."""
        return (to_numbers(labels) - self.origin) / self.step

    def numbers(self, index: np.ndarray) -> np.ndarray:
        return self.origin + index * self.step

    def labels(self, index: np.ndarray) -> np.ndarray:
        return to_labels(self.numbers(index), self.like)

    def text(self, index: int) -> str:
        label = self.labels(np.array([index]))[0]
        if self.calendar is None:
            return f"{label:g}" if self.like.dtype.kind == "f" else str(label)
        return str(label).replace("T", " ")[: 10 if self.step % DAY == 0 else 16]

    def keys(self, index: np.ndarray) -> np.ndarray:
        """Integers that name each valid time, wherever the dataset begins."""
        return index + int(np.floor(self.origin / self.step + 0.123))  # no usual offset is a tie

    def phase(self, index: np.ndarray) -> np.ndarray:
        """The fraction of the year and of the day, (steps, 2); zeros for plain numbers."""
        if self.calendar is None:
            return np.zeros((len(index), 2))
        days = self.numbers(index) / DAY
        return np.stack([days / YEAR_DAYS[self.calendar] % 1, days % 1], 1)

    def steps_in(self, lead: Any) -> int:
        """`lead` as a number of steps, if it is a duration."""
        step = describe_step(self.step, self.calendar)
        count: float = 0
        if isinstance(lead, str | dt.timedelta | np.timedelta64):
            if self.like.dtype.kind in "fiu":
                raise ValueError(
                    f"lead={lead!r} is a duration, but time is in plain numbers. Give a number of "
                    "steps."
                )
            count = np.nan_to_num(pd.to_timedelta(lead, errors="coerce") / SECOND) / self.step
        elif isinstance(lead, int | np.integer) and not isinstance(lead, bool):
            count = int(lead)
        if count < 1 - 1e-6 or abs(count - round(count)) > 1e-6:
            raise ValueError(
                f"lead={lead!r} is not a positive whole number of time steps of {step}. Give an "
                "integer, or a duration that is a multiple of the step."
            )
        return round(count)

    def span(self, label: Any) -> tuple[int, int]:
        """The first and last index within `label`: a time, or a period such as "2014-01"."""
        slack = TOLERANCE if self.calendar is None else 1e-7
        try:
            if self.calendar is None:
                start = end = (
                    to_numbers(np.array([label]))[0] if _is_number(label) else float(label)
                )
            elif isinstance(label, str):
                period = pd.Period(label)
                start = self._number(period.start_time)
                end = self._number((period + 1).start_time) - 2 * slack * self.step
            else:
                date = np.asarray(label).item() if np.asarray(label).dtype.kind == "O" else None
                start = end = self._number(date or _timestamp(label))
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{label!r} is not a time of the grid's kind. Give one like {self.text(0)!r}."
            ) from error
        first, last = ((t - self.origin) / self.step for t in (start, end))
        return int(np.ceil(first - slack)), int(np.floor(last + slack))

    def _number(self, date: Any) -> float:
        # Counted from the first of the month, since not every calendar has every day.
        month = cftime.datetime(date.year, date.month, 1, calendar=self._cftime_calendar)
        within = (date.day - 1) * DAY + date.hour * 3600 + date.minute * 60 + date.second
        return float(cftime.date2num(month, EPOCH)) + within

    @property
    def _cftime_calendar(self) -> Any:
        return self.like.flat[0].calendar if self.like.dtype.kind == "O" else "proleptic_gregorian"


def _is_number(label: Any) -> bool:
    return np.asarray(label).dtype.kind in "fium"


def _timestamp(label: Any) -> pd.Timestamp:
    if _is_number(label):
        raise TypeError("a number is not a date")
    return pd.Timestamp(np.asarray(label)[()])


def find_clock(labels: np.ndarray, step: float | None = None) -> tuple[Clock, np.ndarray]:
    """The lattice that `labels` lie on, and their indices. `step` is the model's, if any."""
    if not labels.size:
        raise ValueError("The time axis is empty. Check the selection that made this dataset.")
    calendar, numbers = calendar_of(labels), to_numbers(labels)
    ordered = np.sort(numbers)
    gaps = np.diff(ordered)
    if np.isnan(numbers).any() or (gaps == 0).any():
        raise ValueError(
            "The time axis has missing or repeated labels. Drop them, as with "
            "ds.drop_duplicates('time')."
        )
    if len(gaps):
        own = _simplest_step(ordered, labels.dtype)
        if step is not None and abs(own / step - 1) > TOLERANCE:
            raise ValueError(
                f"The data's time step is {describe_step(own, calendar)}, and the model's is "
                f"{describe_step(step, calendar)}. Resample the data, or fit a model on this step."
            )
        step = step or own
    elif step is None:
        raise ValueError(
            "The record is too short to fit a prior: it has one frame. Give a longer record, or "
            "pass a fitted model=."
        )

    # Counting from zero where possible reproduces labels made as arange(n) * step to the last bit.
    cycles = ordered[0] / step
    origin = 0.0 if calendar is None and abs(cycles - round(cycles)) < 1e-4 else float(ordered[0])
    clock = Clock(origin, step, labels[:1])
    position = clock.position(labels)
    index = np.round(position).astype(np.int64)
    allowed = min(TOLERANCE, ROUNDED_DATES / step) if calendar else TOLERANCE
    if (misfit := np.abs(position - index)).max() > allowed:
        raise ValueError(
            f"The times are not evenly spaced: {labels[misfit.argmax()]} is not a whole number of "
            f"steps of {describe_step(step, calendar)} from the first. Resample to a fixed step, "
            "or number the frames with ds.assign_coords(time=range(ds.sizes['time']))."
        )
    return clock, index


def _simplest_step(ordered: np.ndarray, dtype: np.dtype) -> float:
    """The step with the fewest digits that explains the labels to their own precision."""
    gaps = np.diff(ordered)
    typical = gaps[gaps < 1.5 * gaps.min()].mean()
    count = np.round(gaps / typical).sum()
    exact = (ordered[-1] - ordered[0]) / count
    precision = np.finfo(dtype if dtype.kind == "f" else float).eps * np.abs(ordered).max()
    candidates = (float(f"{exact:.{digits}g}") for digits in range(1, 18))
    return next(step for step in candidates if abs(step - exact) * count <= 2 * precision)

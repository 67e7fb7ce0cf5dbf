"""The regular steps of a record, of fixed length or in calendar months, and their labels."""

import datetime as dt
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from xguard.grid.calendars import (
    DAY,
    SECOND,
    YEAR_DAYS,
    calendar_of,
    month_starts,
    numbers_in_calendar,
    split_months,
    to_labels,
    to_numbers,
)

STEP_TOLERANCE = 1e-2  # A label may be off its step by this share of one.
# No usual offset of the labels is this share of a step, so rounding by it meets no tie.
NO_TIE = 0.123
# This is an average month in seconds. A step that is a multiple stands for calendar months.
MONTH = 2629746.0
DRIFT = 3 * DAY  # Labels in the middle of months of unequal length wander by up to this.
# Each key is the days in a composite, and the months after which they start afresh. Each value is
# the number of composites in those months.
COMPOSITES = {(10, 1): 3, (5, 1): 6, (5, 12): 73, (8, 12): 46, (16, 12): 23}
ROUNDED_DATES = 600.0  # Dates stored as float32 can be off by this many seconds.
EXACT_TIME = re.compile(r":\d\d(?:\.\d+|\s?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)$)")


def describe_step(step: float, calendar: str | None) -> str:
    for (days, months), count in COMPOSITES.items():
        if calendar and step == MONTH * months / count:
            return f"{days}-day composites"
    if calendar and step % MONTH == 0:
        return f"{step / MONTH:g} month{'s' * (step > MONTH)}"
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
        """Return each time's fractional index. A date of another calendar counts by its name."""
        return (numbers_in_calendar(labels, self.like) - self.origin) / self.step

    def index_of(self, labels: np.ndarray) -> np.ndarray:
        """Return the index of each frame's label, which is a whole number if it is this clock's."""
        return self.position(labels)

    def moved(self, labels: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Move `labels` so many steps later, as (steps, labels)."""
        return to_labels(to_numbers(labels) + self.step * steps[:, None], labels)

    def seconds(self, index: np.ndarray) -> np.ndarray:
        """Return how long each step is."""
        return np.full(len(index), self.step)

    def numbers(self, index: np.ndarray) -> np.ndarray:
        return self.origin + index * self.step

    def labels(self, index: np.ndarray) -> np.ndarray:
        return to_labels(self.numbers(index), self.like)

    def text(self, index: int) -> str:
        label = self.labels(np.array([index]))[0]
        if self.calendar is None:
            return f"{label:g}" if self.like.dtype.kind == "f" else str(label)
        timed = self.step % DAY and not isinstance(self, CalendarClock)
        return str(label).replace("T", " ")[: 16 if timed else 10]

    def keys(self, index: np.ndarray) -> np.ndarray:
        """Return integers that name each valid time, wherever the dataset begins."""
        # The keys are those of the standard calendar, with its leap days put back.
        if self.calendar == "noleap" and self.step <= DAY:
            named = numbers_in_calendar(self.labels(index), np.empty(0, "M8[s]"))
            return np.floor(named / self.step + NO_TIE).astype(np.int64)
        return index + int(np.floor(self.origin / self.step + NO_TIE))

    def step_of(self, key: int) -> int:
        """Return the index whose key this is."""
        index = 0
        for _ in range(4):  # Keys may count leap days that the calendar lacks.
            index += key - int(self.keys(np.array([index]))[0])
        return index

    def phase(self, index: np.ndarray) -> np.ndarray:
        """Return the time in years and the fraction of the day, (steps, 2), or zeros if undated."""
        if self.calendar is None:
            return np.zeros((len(index), 2))
        days = self.numbers(index) / DAY
        return np.stack([days / YEAR_DAYS[self.calendar], days % 1], 1)

    def steps_in(self, lead: Any, name: str = "lead") -> int:
        """Read `lead`, which may be a duration, as a number of steps. Errors call it `name`."""
        step = describe_step(self.step, self.calendar)
        count: float = 0
        if isinstance(lead, str | dt.timedelta | np.timedelta64):
            if self.like.dtype.kind in "fiu":
                raise ValueError(
                    f"{name}={lead!r} is a duration, but time is in plain numbers. Give a number "
                    "of steps."
                )
            count = np.nan_to_num(pd.to_timedelta(lead, errors="coerce") / SECOND) / self.step
        elif isinstance(lead, int | np.integer) and not isinstance(lead, bool):
            count = int(lead)
        if count < 1 - 1e-6 or abs(count - round(count)) > 1e-6:
            raise ValueError(
                f"{name}={lead!r} is not a positive whole number of time steps of {step}. Give an "
                "integer, or a duration that is a multiple of the step."
            )
        return round(count)

    def span(self, label: Any) -> tuple[int, int]:
        """Return the first and last index within `label`: a time, or a period such as "2014-01"."""
        try:
            if self.calendar is None:
                start = end = (
                    to_numbers(np.array([label]))[0] if _is_number(label) else float(label)
                )
            elif isinstance(label, str) and EXACT_TIME.search(label):
                start = end = self._exact(label)
            elif isinstance(label, str) and self.calendar == "360_day":
                start, end = self._period_of_360_days(label)
            elif isinstance(label, str):
                period = pd.Period(label)
                start = self._number(period.start_time)
                end = self._number(period.end_time) + 1e-6 - min(1e-3, self.step / 100)
            else:
                date = np.asarray(label).item() if np.asarray(label).dtype.kind == "O" else None
                start = end = self._number(date or _timestamp(label))
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{label!r} is not a time of the grid's kind. Give one like {self.text(0)!r}."
            ) from error
        return self._within(start, end)

    def _exact(self, label: str) -> float:
        """Read a time with a fraction of a second or a zone, which is an instant and no period."""
        day, time = re.split(r"[T ]", label.strip(), maxsplit=1)
        since_midnight = pd.to_datetime(f"1970-01-01 {time}", utc=True).timestamp()
        if self.calendar == "360_day":
            return self._period_of_360_days(day)[0] + since_midnight
        return self._number(pd.Timestamp(day)) + since_midnight

    def _period_of_360_days(self, label: str) -> tuple[float, float]:
        """Read the label as if it were in March, which has all the days of such a month."""
        period = pd.Period(label[:5] + "03" + label[7:] if len(label) > 7 else label)
        start, end = self._number(period.start_time), self._number((period + 1).start_time)
        shift = (int(label[5:7]) - 3) * 30 * DAY if len(label) > 7 else 0
        if period.start_time.day == 31:  # It would be the first of the next month.
            end = start
        return start + shift, end + shift - 1e-3

    def _within(self, start: float, end: float) -> tuple[int, int]:
        slack = STEP_TOLERANCE if self.calendar is None else min(1e-4 / self.step, 1e-3)
        first, last = ((t - self.origin) / self.step for t in (start, end))
        return int(np.ceil(first - slack)), int(np.floor(last + slack))

    def _number(self, date: Any) -> float:
        # Count from the first of the month, since not every calendar has every day.
        (month,) = month_starts(np.array([12 * (date.year - 1970) + date.month - 1]), self.like)
        within = (date.day - 1) * DAY + date.hour * 3600 + date.minute * 60 + date.second
        return float(month) + within + date.microsecond / 1e6


def _is_number(label: Any) -> bool:
    return np.asarray(label).dtype.kind in "fium"


def _timestamp(label: Any) -> pd.Timestamp:
    if _is_number(label):
        raise TypeError("a number is not a date")
    return pd.Timestamp(np.asarray(label)[()])


class CalendarClock(Clock):
    """A clock whose steps follow the calendar, and which counts as if they were of equal length.

    Each frame is a mean over its period, and `origin` is the middle of that of frame 0.
    """

    def steps_in(self, lead: Any, name: str = "lead") -> int:
        if isinstance(lead, bool) or not isinstance(lead, int | np.integer) or lead < 1:
            raise ValueError(
                f"{name}={lead!r}: the steps are calendar months or parts of them, which differ in "
                "length. Give a positive number of steps."
            )
        return int(lead)

    def _within(self, start: float, end: float) -> tuple[int, int]:
        dates = to_labels(np.array([start, end]), self.like)
        near = np.round(self.position(dates)).astype(int)[:, None] + np.arange(-2, 3)
        before, after = (to_numbers(self.labels(row)) for row in near)
        return int(near[0][before >= start][0]), int(near[1][after <= end][-1])


@dataclass(frozen=True, eq=False)
class CompositeClock(CalendarClock):
    """A clock of periods of so many `days`, which start afresh after so many `months`.

    Dekads do so each month, and a satellite's 8-day composites each year. `like` is the label of
    frame 0, and all labels keep its place in their period.
    """

    days: int = 10
    months: int = 1

    @property
    def count(self) -> int:
        return COMPOSITES[self.days, self.months]

    def _split(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split dates into periods since 1970, and seconds into the period."""
        month, seconds = split_months(labels)
        cycle = month // self.months
        seconds = seconds + month_starts(month, labels) - month_starts(cycle * self.months, labels)
        within = np.minimum(np.nan_to_num(seconds) // (self.days * DAY), self.count - 1)
        return cycle * self.count + within.astype(int), seconds - within * self.days * DAY

    def _start(self, period: np.ndarray, like: np.ndarray) -> np.ndarray:
        cycle, within = np.divmod(period, self.count)
        return month_starts(cycle * self.months, like) + within * self.days * DAY

    def _length(self, period: np.ndarray, like: np.ndarray) -> np.ndarray:
        return self._start(period + 1, like) - self._start(period, like)

    def position(self, labels: np.ndarray) -> np.ndarray:
        period, seconds = self._split(labels)
        return period + seconds / self._length(period, labels) - self.origin / self.step

    def index_of(self, labels: np.ndarray) -> np.ndarray:
        return (self._split(labels)[0] - self._split(self.like)[0]).astype(float)

    def labels(self, index: np.ndarray) -> np.ndarray:
        return self.moved(self.like, np.asarray(index))[:, 0]

    def moved(self, labels: np.ndarray, steps: np.ndarray) -> np.ndarray:
        period, seconds = self._split(labels)
        left, later = self._length(period, labels) - seconds, period + steps[:, None].astype(int)
        ends, begun = self._start(later + 1, labels), self._start(later, labels) + seconds
        return to_labels(np.where(left <= DAY, ends - left, np.minimum(begun, ends - DAY)), labels)

    def seconds(self, index: np.ndarray) -> np.ndarray:
        return self._length(self._split(self.like)[0] + index, self.like)


def composite_clock(labels: np.ndarray, step: float | None) -> CompositeClock | None:
    """Return the clock of composites that `labels` lie on, if they have that `step` or no other."""
    gaps = np.diff(np.sort(to_numbers(labels)))
    for (days, months), count in COMPOSITES.items():
        own = MONTH * months / count
        uneven = len(gaps) and bool((gaps % (days * DAY)).any()) and np.median(gaps) == days * DAY
        if step == own or (step is None and uneven):
            clock = CompositeClock(0.0, own, labels[:1], days, months)
            clock = replace(clock, origin=own * (int(clock._split(clock.like)[0][0]) + 0.5))
            index = clock.index_of(labels)
            near = np.abs(to_numbers(clock.labels(index)) - to_numbers(labels)) <= DRIFT / 2
            if near.all() and len(np.unique(index)) == len(index):
                return clock
    return None


@dataclass(frozen=True, eq=False)
class MonthClock(CalendarClock):
    """A clock of whole months. `like` is the label of frame 0.

    If it is `centred`, each label is in the middle of its months.
    """

    centred: bool = False

    @property
    def months(self) -> int:
        return round(self.step / MONTH)

    def position(self, labels: np.ndarray) -> np.ndarray:
        month, seconds = split_months(labels)
        return (MONTH * (month + seconds / _length(month, labels)) - self.origin) / self.step

    def index_of(self, labels: np.ndarray) -> np.ndarray:
        return (split_months(labels)[0] - split_months(self.like)[0]) / self.months

    def labels(self, index: np.ndarray) -> np.ndarray:
        if self.centred:
            return to_labels(self._edges(index).mean(0), self.like)
        return self.moved(self.like, index)[:, 0]

    def moved(self, labels: np.ndarray, steps: np.ndarray) -> np.ndarray:
        month, seconds = split_months(labels)
        left, later = _length(month, labels) - seconds, month + self.months * steps[:, None]
        ends = month_starts(later + 1, labels)
        numbers = np.where(left <= DAY, ends - left, month_starts(later, labels) + seconds)
        return to_labels(np.where(numbers < ends, numbers, ends - DAY), labels)

    def seconds(self, index: np.ndarray) -> np.ndarray:
        return np.diff(self._edges(index), axis=0)[0]

    def _edges(self, index: np.ndarray) -> np.ndarray:
        first = round((self.origin - self.step / 2) / MONTH) + self.months * index
        return month_starts(np.stack([first, first + self.months]), self.like)

    def phase(self, index: np.ndarray) -> np.ndarray:
        middle = np.round(2 * self.origin / MONTH) / 2 + self.months * index
        return np.stack([middle / 12, np.zeros(len(index))], 1)


def _length(month: np.ndarray, like: np.ndarray) -> np.ndarray:
    return month_starts(month + 1, like) - month_starts(month, like)


def months_apart(dates: np.ndarray) -> int:
    """Return the step in months of `dates` that keep their place in the month, and 0 for others."""
    month, seconds = split_months(dates)
    gaps = np.diff(np.sort(month))
    steady = min(np.ptp(seconds), np.ptp(_length(month, dates) - seconds)) <= DRIFT
    return int(np.gcd.reduce(gaps)) if steady and len(gaps) and gaps.all() else 0


def month_clock(dates: np.ndarray, months: int, edges: np.ndarray | None) -> MonthClock:
    """Make the clock of frames of so many `months`. `edges` are any bounds of the first date."""
    label = dates[:1]
    (month,), (seconds,) = split_months(label)
    length = _length(np.array([month]), label)[0]
    if edges is not None:
        counts, into = split_months(edges)
        first = round(np.mean(counts + into / MONTH) - months / 2)
    elif months == 12:
        first = month - month % 12
    elif seconds < DAY:
        first = month
    elif length - seconds <= DAY:
        first = month + 1 - months
    else:
        first = month - months // 2
    origin, step = MONTH * (first + months / 2), MONTH * months
    centred = MonthClock(origin, step, label, centred=True)
    some = dates[:24]
    again = centred.labels(np.round(centred.index_of(some)).astype(int))
    exact = (to_numbers(again) == to_numbers(some)).all()
    return centred if exact else MonthClock(origin, step, label)


def find_clock(
    labels: np.ndarray, step: float | None = None, edges: np.ndarray | None = None
) -> tuple[Clock, np.ndarray]:
    """Find the clock that `labels` lie on, and their indices.

    `step` is the model's, if any, and `edges` are the bounds of the first label.
    """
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
    if calendar and (composites := composite_clock(labels, step)):
        return composites, composites.index_of(labels).astype(np.int64)
    if len(gaps):
        monthly = calendar and gaps.min() > 0.9 * MONTH and (step is None or step % MONTH == 0)
        months = months_apart(labels) if monthly else 0
        own = MONTH * months or _simplest(ordered, labels.dtype)
        if step is not None and abs(own / step - 1) > STEP_TOLERANCE:
            raise ValueError(
                f"The data's time step is {describe_step(own, calendar)}, and the model's is "
                f"{describe_step(step, calendar)}. Resample the data, or fit a model on this step."
            )
        step = step or own
        if calendar and gaps.min() > 0.9 * MONTH and _is_even(labels, gaps, months, edges):
            # A multiple of MONTH would stand for calendar months, so it is moved by the last bit.
            step = float(gaps.min() if gaps.min() % MONTH else np.nextafter(gaps.min(), np.inf))
    elif step is None:
        raise ValueError(
            "The record is too short to fit a prior: it has one frame. Give a longer record, or "
            "pass a fitted model=."
        )

    # Counting from zero where possible reproduces labels made as arange(n) * step to the last bit.
    cycles = ordered[0] / step
    origin = 0.0 if calendar is None and abs(cycles - round(cycles)) < 1e-4 else float(ordered[0])
    clock = Clock(origin, step, labels[:1])
    if calendar and step % MONTH == 0:
        clock = month_clock(labels, round(step / MONTH), edges)
    position = clock.index_of(labels)
    index = np.round(position).astype(np.int64)
    allowed = min(STEP_TOLERANCE, ROUNDED_DATES / step) if calendar else STEP_TOLERANCE
    if (misfit := np.abs(position - index)).max() > allowed:
        raise ValueError(
            f"The times are not evenly spaced: {labels[misfit.argmax()]} is not a whole number of "
            f"steps of {describe_step(step, calendar)} from the first. Resample to a fixed step, "
            "or number the frames with ds.assign_coords(time=range(ds.sizes['time']))."
        )
    return clock, index


def _is_even(labels: np.ndarray, gaps: np.ndarray, months: int, edges: np.ndarray | None) -> bool:
    """Return whether `labels` that are near whole `months` keep a fixed step, and not those."""
    if len(gaps) < 2 or np.abs(gaps / gaps.min() - np.round(gaps / gaps.min())).max() > 1e-9:
        return False
    if not months:
        return True
    clock = month_clock(labels, months, edges)
    return bool((clock.labels(np.round(clock.index_of(labels)).astype(int)) != labels).any())


def _simplest(ordered: np.ndarray, dtype: np.dtype) -> float:
    """Find the step with the fewest digits that explains the labels to their own precision."""
    gaps = np.diff(ordered)
    typical = gaps[gaps < 1.5 * gaps.min()].mean()
    count = np.round(gaps / typical).sum()
    exact = (ordered[-1] - ordered[0]) / count
    precision = np.finfo(dtype if dtype.kind == "f" else float).eps * np.abs(ordered).max()
    candidates = (float(f"{exact:.{digits}g}") for digits in range(1, 18))
    return next(step for step in candidates if abs(step - exact) * count <= 2 * precision)

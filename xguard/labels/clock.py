"""The steps of a record, and the labels that belong to them."""

import datetime as dt
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from xguard.labels.calendars import (
    DAY,
    SECOND,
    YEAR_DAYS,
    calendar_of,
    month_starts,
    numbers_in_calendar,
    to_labels,
    to_numbers,
)

TOLERANCE = 1e-2  # of a step
NO_TIE = 0.123  # of a step; no usual offset of the labels is this
MONTH = 2629746.0  # seconds, on average. A step that is a multiple stands for calendar months.


def describe_step(step: float, calendar: str | None) -> str:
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
        """The fractional index of each time. A date of another calendar counts by its name."""
        return (numbers_in_calendar(labels, self.like) - self.origin) / self.step

    def index_of(self, labels: np.ndarray) -> np.ndarray:
        """Of labels of frames, and so whole numbers if they are this clock's."""
        return self.position(labels)

    def moved(self, labels: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """`labels` so many steps later, as (steps, labels)."""
        return to_labels(to_numbers(labels) + self.step * steps[:, None], labels)

    def seconds(self, index: np.ndarray) -> np.ndarray:
        """How long each step is."""
        return np.full(len(index), self.step)

    def numbers(self, index: np.ndarray) -> np.ndarray:
        return self.origin + index * self.step

    def labels(self, index: np.ndarray) -> np.ndarray:
        return to_labels(self.numbers(index), self.like)

    def text(self, index: int) -> str:
        label = self.labels(np.array([index]))[0]
        if self.calendar is None:
            return f"{label:g}" if self.like.dtype.kind == "f" else str(label)
        return str(label).replace("T", " ")[: 16 if self.step % DAY and self.step % MONTH else 10]

    def keys(self, index: np.ndarray) -> np.ndarray:
        """Integers that name each valid time, wherever the dataset begins."""
        if self.calendar == "noleap" and self.step <= DAY:  # as with its leap days put back
            named = numbers_in_calendar(self.labels(index), np.empty(0, "M8[s]"))
            return np.floor(named / self.step + NO_TIE).astype(np.int64)
        return index + int(np.floor(self.origin / self.step + NO_TIE))

    def phase(self, index: np.ndarray) -> np.ndarray:
        """The fraction of the year and of the day, (steps, 2); zeros for plain numbers."""
        if self.calendar is None:
            return np.zeros((len(index), 2))
        days = self.numbers(index) / DAY
        return np.stack([days / YEAR_DAYS[self.calendar] % 1, days % 1], 1)

    def steps_in(self, lead: Any, name: str = "lead") -> int:
        """`lead` as a number of steps, if it is a duration. Errors call it `name`."""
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
        """The first and last index within `label`: a time, or a period such as "2014-01"."""
        try:
            if self.calendar is None:
                start = end = (
                    to_numbers(np.array([label]))[0] if _is_number(label) else float(label)
                )
            elif isinstance(label, str) and self.calendar == "360_day":
                start, end = self._period_of_360_days(label)
            elif isinstance(label, str):
                period = pd.Period(label)
                start = self._number(period.start_time)
                end = self._number((period + 1).start_time) - min(1e-3, self.step / 100)
            else:
                date = np.asarray(label).item() if np.asarray(label).dtype.kind == "O" else None
                start = end = self._number(date or _timestamp(label))
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{label!r} is not a time of the grid's kind. Give one like {self.text(0)!r}."
            ) from error
        return self._within(start, end)

    def _period_of_360_days(self, label: str) -> tuple[float, float]:
        """Read as in March, which has all the days of such a month."""
        period = pd.Period(label[:5] + "03" + label[7:] if len(label) > 7 else label)
        start, end = self._number(period.start_time), self._number((period + 1).start_time)
        shift = (int(label[5:7]) - 3) * 30 * DAY if len(label) > 7 else 0
        if period.start_time.day == 31:  # it would be the first of the next month
            end = start
        return start + shift, end + shift - 1e-3

    def _within(self, start: float, end: float) -> tuple[int, int]:
        slack = TOLERANCE if self.calendar is None else min(1e-4 / self.step, 1e-3)
        first, last = ((t - self.origin) / self.step for t in (start, end))
        return int(np.ceil(first - slack)), int(np.floor(last + slack))

    def _number(self, date: Any) -> float:
        # Counted from the first of the month, since not every calendar has every day.
        (month,) = month_starts(np.array([12 * (date.year - 1970) + date.month - 1]), self.like)
        within = (date.day - 1) * DAY + date.hour * 3600 + date.minute * 60 + date.second
        return float(month) + within


def _is_number(label: Any) -> bool:
    return np.asarray(label).dtype.kind in "fium"


def _timestamp(label: Any) -> pd.Timestamp:
    if _is_number(label):
        raise TypeError("a number is not a date")
    return pd.Timestamp(np.asarray(label)[()])

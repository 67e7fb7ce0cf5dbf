"""Steps of whole months or years, which differ in length."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from xguard.labels.calendars import DAY, month_starts, split_months, to_labels, to_numbers
from xguard.labels.clock import MONTH, Clock

DRIFT = 3 * DAY  # of labels in the middle of months of unequal length


@dataclass(frozen=True, eq=False)
class MonthClock(Clock):
    """Counts in months of equal length. `origin` is the middle of the months of frame 0.

    `like` is that frame's label. If `centred`, each label is in the middle of its months.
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
        middle = (np.round(2 * self.origin / MONTH) / 2 + self.months * index) % 12
        return np.stack([middle / 12, np.zeros(len(index))], 1)

    def steps_in(self, lead: Any, name: str = "lead") -> int:
        if isinstance(lead, bool) or not isinstance(lead, int | np.integer) or lead < 1:
            raise ValueError(
                f"{name}={lead!r}: the steps are calendar months, which differ in length. Give a "
                "positive number of steps."
            )
        return int(lead)

    def _within(self, start: float, end: float) -> tuple[int, int]:
        dates = to_labels(np.array([start, end]), self.like)
        near = np.round(self.position(dates)).astype(int)[:, None] + np.arange(-2, 3)
        before, after = (to_numbers(self.labels(row)) for row in near)
        return int(near[0][before >= start][0]), int(near[1][after <= end][-1])


def _length(month: np.ndarray, like: np.ndarray) -> np.ndarray:
    return month_starts(month + 1, like) - month_starts(month, like)


def months_apart(dates: np.ndarray) -> int:
    """The step of `dates` that keep their place in the month, and 0 for others."""
    month, seconds = split_months(dates)
    gaps = np.diff(np.sort(month))
    steady = min(np.ptp(seconds), np.ptp(_length(month, dates) - seconds)) <= DRIFT
    return int(np.gcd.reduce(gaps)) if steady and len(gaps) and gaps.all() else 0


def month_clock(dates: np.ndarray, months: int, edges: np.ndarray | None) -> MonthClock:
    """For frames of so many `months`. `edges` are the bounds of the first of `dates`, if any."""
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

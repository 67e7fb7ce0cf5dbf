"""What a model knows of the record it was fitted to, and so which data it accepts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from xguard.grid.calendars import DAY
from xguard.grid.clock import Clock
from xguard.grid.structured import Grid

SEASON_MARGIN = 20  # A model is still used this many days beyond the seasons that it saw.
MONTH_DAYS = (31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)


@dataclass(frozen=True, eq=False)
class Signature:
    """The labels of a model's record. `variables` maps names to units.

    `days` are the days of the year that the record had. `levels` holds the `Vertical` values of
    each variable that has several. `forcing` maps the forcings that vary in time to their units.
    `step` is `lag` steps of the record. `parameters` are variables that have no space dimension.
    """

    grid: Grid
    variables: dict[str, str | None]
    step: float
    calendar: str | None
    period: tuple[str, str]
    days: tuple[int, ...]
    levels: dict[str, list[float]] = field(default_factory=dict)
    forcing: dict[str, str | None] = field(default_factory=dict)
    lag: int = 1
    parameters: tuple[str, ...] = ()
    directions: tuple[str, ...] = ()  # The state holds the cosine and the sine of each of these.

    def days_from_known(self, clock: Clock, index: np.ndarray) -> np.ndarray:
        """Return how far each step lies outside the seasons of the record, or zero within them."""
        if self.calendar is None:
            return np.zeros(len(index))
        apart = np.abs(np.arange(365)[:, None] - np.array(self.days))
        nearest = np.minimum(apart, 365 - apart).min(1)[day_of_year(clock, index)]
        return np.maximum(nearest - self.step / DAY // 2, 0)

    def require_known_season(self, clock: Clock, index: np.ndarray) -> None:
        distance = self.days_from_known(clock, index)
        if (unknown := np.flatnonzero(distance > SEASON_MARGIN)).size:
            raise ValueError(
                f"The model never saw the season of {clock.text(index[unknown[0]])}: its record "
                f"({' to '.join(self.period)}) has no day within {SEASON_MARGIN} days of that time "
                "of year. Keep to its seasons, or fit on a record that covers this one."
            )

    def to_plain(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return JSON values and arrays, for a model file."""
        arrays = {f"axis{i}": values for i, values in enumerate(self.grid.coordinates)}
        if self.grid.positions is not None:
            arrays["positions"] = self.grid.positions
        header = {
            "dims": self.grid.dims,
            "periodic": self.grid.periodic,
            "variables": list(self.variables.items()),
            "step": self.step,
            "calendar": self.calendar,
            "period": self.period,
            "days": self.days,
        }
        optional = {
            "levels": self.levels,
            "forcing": self.forcing,
            "directions": self.directions,
            "lag": self.lag > 1 and self.lag,
        }
        return header | {key: value for key, value in optional.items() if value}, arrays

    @classmethod
    def from_plain(cls, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Signature:
        dims = tuple(header["dims"])
        coordinates = tuple(arrays[f"axis{i}"] for i in range(len(dims)))
        return cls(
            Grid(dims, coordinates, tuple(header["periodic"]), arrays.get("positions")),
            dict(header["variables"]),
            header["step"],
            header["calendar"],
            tuple(header["period"]),
            tuple(header["days"]),
            header.get("levels", {}),
            header.get("forcing", {}),
            header.get("lag", 1),
            directions=tuple(header.get("directions", ())),
        )


def day_of_year(clock: Clock, index: np.ndarray) -> np.ndarray:
    """Count from 0 to 364 by month and day, and so alike in every year and calendar."""
    if clock.calendar is None:
        return np.zeros(len(index), int)
    dates = xr.DataArray(clock.labels(index)).dt
    month, day = dates.month.values - 1, dates.day.values
    return np.cumsum([0, *MONTH_DAYS])[month] + np.minimum(day, np.take(MONTH_DAYS, month)) - 1

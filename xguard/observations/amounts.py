"""Observed values in the grid's units, which for rain and other sums depend on time."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from xguard.labels.axes import time_method
from xguard.labels.units import as_water, conversion
from xguard.labels.variables import is_rain


@dataclass(frozen=True)
class Amount:
    """From observed to grid values: `factor` and `offset`, and the times that either sums over."""

    factor: float
    offset: float
    observed_sum: bool = False
    grid_sum: bool = False

    @classmethod
    def between(cls, observed: xr.DataArray, grid: xr.DataArray) -> "Amount":
        own, wanted = observed.attrs.get("units") or None, grid.attrs.get("units")
        source, target = as_water(own or wanted), as_water(wanted)
        if source and target and (is_rain(observed) or is_rain(grid)):
            return cls(source[0] / target[0], 0.0, not source[1], not target[1])
        sums = time_method(grid.attrs) == "sum"
        return cls(*conversion(own, wanted, f"The observed {observed.name!r}"), sums, sums)

    def factors(self, observed_length: np.ndarray, step_length: np.ndarray) -> np.ndarray | float:
        """A sum counts as if its rate held for a whole step. One of unknown length is a step's."""
        if not (self.observed_sum or self.grid_sum):
            return self.factor
        length = np.where(observed_length > 0, observed_length, step_length)
        return self.factor * step_length**self.grid_sum / length**self.observed_sum

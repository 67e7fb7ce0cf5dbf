"""GUARD's measures of single samples against the truth.

Each takes two DataArrays, or two Datasets, and scores every member and trajectory on its own. The
truth must cover the sample's times and grid. Cells count equally, and those that are NaN in the
truth are left out; a NaN in the sample gives NaN. A lazy input gives a lazy result.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xarray as xr

from xguard.grid.alignment import laid_out_like
from xguard.grid.axes import Axes, as_dataset, find_axes
from xguard.grid.clock import find_clock

__all__ = ["correlation", "high_correlation_time", "mse", "rmsd"]


def mse[Data: (xr.Dataset, xr.DataArray)](sample: Data, truth: Data) -> Data:
    """The mean squared error over space, at each time."""
    return _scored(sample, truth, "mean squared error", _Pair.mse)


def correlation[Data: (xr.Dataset, xr.DataArray)](sample: Data, truth: Data) -> Data:
    """Pearson's correlation over space, at each time."""
    return _scored(sample, truth, "correlation", _Pair.correlation)


def rmsd[Data: (xr.Dataset, xr.DataArray)](sample: Data, truth: Data) -> Data:
    """The root of the mean of `mse` over time. The paper's plots show √cells times this."""
    return _scored(sample, truth, "root mean square deviation", _Pair.rmsd)


def high_correlation_time[Data: (xr.Dataset, xr.DataArray)](
    sample: Data, truth: Data, *, threshold: float = 0.8
) -> Data:
    """The time step, times the number of frames before `correlation` first fails `threshold`.

    Frames that recover later do not count, and a sample that never fails scores its whole length.
    """
    return _scored(sample, truth, "high-correlation time", lambda pair: pair.lasting(threshold))


@dataclass(frozen=True)
class _Pair:
    """One variable of a sample, and the truth laid out as it is."""

    sample: xr.DataArray
    truth: xr.DataArray
    axes: Axes

    def _over_space(self, values: xr.DataArray) -> xr.DataArray:
        known, space = self.truth.notnull(), self.axes.space
        count = known.sum(space)
        return values.where(known, 0).sum(space, skipna=False) / count.where(count > 0)

    def mse(self) -> xr.DataArray:
        units = self.sample.attrs.get("units", "1")
        errors = self._over_space((self.sample - self.truth) ** 2)
        return _in_units(errors, units if units == "1" else f"({units})2")

    def rmsd(self) -> xr.DataArray:
        scored, time = self.truth.notnull().any(self.axes.space), [self.axes.time_dim]
        errors = self.mse().where(scored, 0).sum(time, skipna=False) / scored.sum(time)
        return _in_units(errors**0.5, self.sample.attrs.get("units", "1"))

    def correlation(self) -> xr.DataArray:
        a, b = (field - self._over_space(field) for field in (self.sample, self.truth))
        sizes = self._over_space(a * a) * self._over_space(b * b)
        return _in_units(self._over_space(a * b) / sizes.where(sizes > 0) ** 0.5, "1")

    def lasting(self, threshold: float) -> xr.DataArray:
        labels, time = self.sample[self.axes.time], [self.axes.time_dim]
        clock, steps = find_clock(labels.values, None if len(labels) > 1 else 1.0)
        if len(steps) < 2 or np.ptp(steps) >= len(steps):
            raise ValueError("A high-correlation time needs two or more frames, with no gap.")
        high = (self.correlation() > threshold).sortby(self.axes.time)
        duration = high.cumprod(time).sum(time) * clock.step
        if labels.dtype.kind in "fiu":
            return _in_units(duration, labels.attrs.get("units", "1"))
        return _in_units(duration / 3600, "hours")


def _in_units(values: xr.DataArray, units: str) -> xr.DataArray:
    return values.drop_attrs(deep=False).assign_attrs(units=units)


def _scored[Data: (xr.Dataset, xr.DataArray)](
    sample: Data, truth: Data, title: str, score: Callable[[_Pair], xr.DataArray]
) -> Data:
    ds = as_dataset(sample)
    axes = find_axes(ds)
    if isinstance(truth, xr.DataArray) and len(axes.variables) == 1:
        truth = truth.rename(axes.variables[0])
    references = laid_out_like(ds, axes, as_dataset(truth))
    scores = {
        name: score(_Pair(ds[name].astype(float), reference, axes)).assign_attrs(long_name=title)
        for name, reference in references.items()
    }
    if isinstance(sample, xr.Dataset):
        return xr.Dataset(scores)
    return scores[axes.variables[0]].rename(sample.name)

"""Models whose step is several steps of their record."""

from typing import Any

import numpy as np
import xarray as xr

from xguard.labels.axes import as_dataset, find_axes
from xguard.labels.forcing import Forcing
from xguard.labels.gridded import Gridded
from xguard.labels.lattice import find_clock
from xguard.labels.signature import Signature


def steps_of_lag(lag: Any, gridded: Gridded, forcing: Forcing | None) -> int:
    count = gridded.clock.steps_in(lag, "lag")
    spanning = [v for v in gridded.variables if gridded.time_method(v) not in (None, "point")]
    if count > 1 and (spanning or forcing):
        cause = f"{spanning[0]!r} stands for a whole step" if spanning else "a forcing acts"
        raise ValueError(
            f"lag={lag!r} would skip frames, and {cause} in each. Resample the record to that "
            "step instead, as with ds.resample(time='2D').mean()."
        )
    return count


def thinned(data: xr.Dataset | xr.DataArray, signature: Signature) -> xr.Dataset | xr.DataArray:
    """If `data` has the step of the model's record: its last frame, and those whole lags before."""
    if signature.lag == 1:
        return data
    axes = find_axes(ds := as_dataset(data))
    labels = ds[axes.time].values
    if labels.size < 2:
        return data
    clock, index = find_clock(labels)
    if not np.isclose(clock.step * signature.lag, signature.step, rtol=1e-2):
        return data
    return data.isel({axes.time_dim: (index - index.max()) % signature.lag == 0})

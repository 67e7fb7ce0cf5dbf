"""Open the user's grid and forcing for a call, and fit the default model if there is none."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from xguard.execution.allocator import reusing_memory
from xguard.grid.axes import (
    as_dataset,
    bounds_names,
    find_axes,
)
from xguard.grid.clock import find_clock
from xguard.grid.forcing import Forcing, split_names
from xguard.grid.gridded import Gridded
from xguard.grid.signature import Signature
from xguard.model import Model
from xguard.priors.gaussian import FEWEST_FRAMES, Layout
from xguard.training.pipeline import fit_untrained
from xguard.training.record import Bounds, GriddedRecord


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
    """Keep the last frame and those whole lags before it, if `data` has the record's own step."""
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


def open_record(
    ds: xr.Dataset | xr.DataArray,
    periodic: Hashable | Sequence[Hashable],
    forcing: Hashable | Sequence[Hashable],
    bounds: Bounds | None,
    lag: Any,
) -> tuple[GriddedRecord, Layout]:
    """Open `ds` as a training record. The arguments are those of `fit`."""
    names = list(forcing) if isinstance(forcing, list | tuple | set) else [forcing]
    varying, static = split_names(as_dataset(ds), names)
    gridded = Gridded(ds, forcing=varying)
    grid = gridded.placement.wrapping(periodic or ())
    forced = forcing_of(gridded, varying, [as_dataset(ds)])
    every = steps_of_lag(lag, gridded, forced)
    record = GriddedRecord(gridded, grid, gridded.steps, forced, every, bounds)
    return record, record.layout(static)


def with_forcing(
    ds: xr.Dataset | xr.DataArray, model: Model | None, given: xr.Dataset | xr.DataArray | None
) -> tuple[Gridded, Forcing | None]:
    """Open `ds` for this `model`, with the forcing that is `given` or else in `ds`."""
    if not isinstance(given, xr.Dataset | xr.DataArray | None):
        raise ValueError(f"forcing={given!r}: give a Dataset. Names are for fit().")
    sources = [as_dataset(part) for part in (given, ds) if part is not None]
    offered = [] if given is None else list(set(sources[0].data_vars) - bounds_names(sources[0]))
    names = split_names(sources[0], offered)[0]
    if model is None:
        gridded = Gridded(ds, forcing=names)
        return gridded, forcing_of(gridded, names, sources)
    gridded = Gridded(thinned(ds, model.signature), model.signature)
    units = model.signature.forcing
    if names and not units:
        raise ValueError("The model takes no forcing that varies. Name it in fit(forcing=).")
    return gridded, Forcing(gridded, units, sources) if units else None


def forcing_of(gridded: Gridded, names: list[str], sources: list[xr.Dataset]) -> Forcing | None:
    units = {name: sources[0][name].attrs.get("units") for name in names}
    return Forcing(gridded, units, sources) if units else None


def default_model(
    gridded: Gridded, steps: np.ndarray, forcing: Forcing | None, remedy: str = ""
) -> Model:
    """Fit the Gaussian prior of a call that was given no model, to the frames at `steps`.

    Other frames may hold the answer. `remedy` says how to leave more for the fit.
    """
    if len(steps) < FEWEST_FRAMES <= len(gridded.steps):
        raise ValueError(
            f"Only {len(steps)} frames lie outside what is to be sampled: too short a record to "
            f"fit a prior that has not seen the answer. Pass model=, or {remedy}."
        )
    record = GriddedRecord(gridded, gridded.grid, steps, forcing)
    return untrained_model(record, record.layout(), "gaussian", None)


def untrained_model(record: GriddedRecord, layout: Layout, kind: str, order: int | None) -> Model:
    with reusing_memory():
        prior = fit_untrained(record, layout, kind, order)
    return Model(prior, record.signature(), {})

"""An ensemble beside a reference on its own grid."""

import os
from collections.abc import Hashable, Mapping
from contextlib import suppress

import numpy as np
import xarray as xr

from xguard.calls.judged import START, Judged
from xguard.labels.axes import as_dataset, find_axes, listed
from xguard.labels.calendars import calendar_of
from xguard.labels.grid import place
from xguard.labels.output import field_of
from xguard.labels.reference import laid_out_like
from xguard.observations.errors import Error, given_for


def as_grid(
    reference: object, judged: Judged, match: Mapping[Hashable, Hashable]
) -> xr.Dataset | None:
    """`reference`, if it has the ensemble's grid and time step, and some of its variables."""
    gridded = judged.gridded
    with suppress(ValueError, OSError):
        if isinstance(reference, str | os.PathLike):
            reference = xr.open_dataset(reference, engine="netcdf4")
        if isinstance(reference, xr.DataArray) and len(gridded.variables) == 1:
            reference = reference.rename(gridded.variables[0])
        if isinstance(reference, xr.Dataset | xr.DataArray):
            ds = as_dataset(reference).rename({observed: name for name, observed in match.items()})
            axes = find_axes(ds)
            alike = not gridded.grid.difference(place(ds, axes).grid) and axes.member is None
            if alike and set(gridded.variables) & set(axes.variables):
                return ds if _same_step(ds[axes.time].values, judged) else None
    return None


def _same_step(times: np.ndarray, judged: Judged) -> bool:
    """Whether they are all times of frames, as hourly values against daily means are not."""
    if calendar_of(times) != judged.gridded.clock.calendar:
        return False
    position = judged.gridded.clock.index_of(times)
    return bool((abs(position - position.round()) < 0.01).all()) or all(
        judged.gridded.time_method(name) in (None, "point") for name in judged.gridded.variables
    )


def grid_pairs(
    judged: Judged, reference: xr.Dataset, error: Error, regions: Mapping[Hashable, xr.DataArray]
) -> dict[Hashable, xr.Dataset]:
    """See `scored`."""
    gridded, frames, dim = judged.gridded, judged.frames, judged.dim
    names = [name for name in gridded.variables if name in reference]
    others = [name for name in gridded.variables if name not in names]
    layout = gridded.ds.drop_vars(others).isel(realization=0, drop=True)
    axes, times = find_axes(layout), frames[gridded.axes.time].values
    if not np.isin(
        judged.steps, gridded.clock.index_of(reference[find_axes(reference).time].values).round()
    ).any():
        raise ValueError(
            f"The reference has no frame from {times.min()} to {times.max()}. Give one that "
            "overlaps the ensemble."
        )
    truths = laid_out_like(layout, axes, reference, times)
    earlier = (
        laid_out_like(layout, axes, reference, frames[START].values)
        if START in frames.coords
        else {}
    )

    def field(values: np.ndarray, name: Hashable) -> xr.Variable:
        """From (frames, state)."""
        whole = field_of(values[None, None], gridded, name)
        return whole.isel(realization=0, trajectory=0, missing_dims="ignore")

    pairs = {}
    for name in names:
        own = xr.Dataset({"members": frames[name]}).assign(
            truth=truths[name].variable,
            error=float(given_for(error, name, name) or 0),
            weight=field(np.resize(gridded.grid.areas, (1, gridded.size)), name).isel({dim: 0}),
        )
        own["climate"] = (
            own.truth.mean(dim) if judged.climate is None else field(judged.climate, name)
        )
        if earlier:
            own["persistence"] = earlier[name].variable
        if judged.trained is not None:
            own["trained"] = dim, judged.trained
        for label, region in regions.items():
            own.coords[label] = on_the_grid(region, judged).variable
        # Hindcasts repeat their times, so those only label the frames.
        pairs[name] = own.drop_indexes(dim, errors="ignore").rename_dims({dim: "frame"})
    return pairs


def on_the_grid(region: xr.DataArray, judged: Judged) -> xr.DataArray:
    """Its labels, in the ensemble's order. It may lack some of the grid's dimensions."""
    ds, dims = judged.gridded.ds, judged.gridded.placement.dims
    with suppress(KeyError):
        if set(region.dims) <= set(dims):
            return region.sel({dim: ds[dim].values for dim in region.indexes}).compute()
    raise ValueError(
        f"The regions in by= are on {listed(region.dims)}. Give them the ensemble's coordinates "
        f"{listed(dims)}."
    )

"""Pair an ensemble with a reference on its own grid."""

import os
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import partial

import numpy as np
import xarray as xr

from xguard.arguments import listed
from xguard.grid.alignment import laid_out_like
from xguard.grid.axes import as_dataset, find_axes
from xguard.grid.calendars import calendar_of
from xguard.grid.cleaning import Cleaner
from xguard.grid.directions import nearest_to
from xguard.grid.output import Elements, field_of
from xguard.grid.placeholders import require_no_marks
from xguard.grid.structured import place_grid
from xguard.observations.given_errors import Error, given_for
from xguard.observations.io.roles import station_variable
from xguard.verification.ensemble import START, ScoredEnsemble


def as_grid(
    reference: object, ensemble: ScoredEnsemble, match: Mapping[Hashable, Hashable]
) -> xr.Dataset | None:
    """Return `reference` if it has the ensemble's grid and time step, and some of its variables."""
    gridded = ensemble.gridded
    with suppress(ValueError, OSError):
        if isinstance(reference, str | os.PathLike):
            reference = xr.open_dataset(reference, engine="netcdf4")
        if isinstance(reference, xr.DataArray) and len(gridded.variables) == 1:
            reference = reference.rename(gridded.variables[0])
        if isinstance(reference, xr.Dataset | xr.DataArray):
            ds = as_dataset(reference).rename({observed: name for name, observed in match.items()})
            axes = find_axes(ds)
            grid = place_grid(ds, axes, gridded.grid).grid
            stations = axes.mesh and station_variable(ds) is not None
            alike = not (gridded.grid.difference(grid) or axes.member or stations)
            if alike and set(gridded.variables) & set(axes.variables):
                return ds if _same_step(ds[axes.time].values, ensemble) else None
    return None


def _same_step(times: np.ndarray, ensemble: ScoredEnsemble) -> bool:
    """Return whether these are all times of frames, which hourly values of daily means are not."""
    if calendar_of(times) != ensemble.gridded.clock.calendar:
        return False
    position = ensemble.gridded.clock.index_of(times)
    return bool((abs(position - position.round()) < 0.01).all()) or all(
        ensemble.gridded.time_method(name) in (None, "point") for name in ensemble.gridded.variables
    )


def grid_pairs(
    ensemble: ScoredEnsemble,
    reference: xr.Dataset,
    error: Error,
    regions: Mapping[Hashable, xr.DataArray],
) -> dict[Hashable, xr.Dataset]:
    """Return each variable's pairs, as `score_pairs` takes them."""
    gridded, frames, dim = ensemble.gridded, ensemble.frames, ensemble.dim
    names = [name for name in gridded.variables if name in reference]
    others = [name for name in gridded.variables if name not in names]
    layout = gridded.ds.drop_vars(others).isel(realization=0, drop=True)
    axes, times = find_axes(layout), frames[gridded.axes.time].values
    if not np.isin(
        ensemble.steps, gridded.clock.index_of(reference[find_axes(reference).time].values).round()
    ).any():
        raise ValueError(
            f"The reference has no frame from {times.min()} to {times.max()}. Give one that "
            "overlaps the ensemble."
        )
    time_dim = find_axes(reference).time_dim
    cleaned = {name: Cleaner(reference, name, time_dim)({}).data for name in names}
    reference = reference.assign(
        {name: _without_marks(reference[name].copy(data=own)) for name, own in cleaned.items()}
    )
    truths = laid_out_like(layout, axes, reference, times)
    earlier = (
        laid_out_like(layout, axes, reference, frames[START].values)
        if START in frames.coords
        else {}
    )

    def field(values: np.ndarray, name: Hashable) -> xr.Variable:
        """Lay out `values` (frames, state) as the variable `name` is."""
        whole = field_of(values[None, None], gridded, name)
        return whole.isel(realization=0, trajectory=0, missing_dims="ignore")

    pairs = {}
    for name in names:
        own = xr.Dataset({"members": frames[name]}).assign(
            truth=truths[name].variable,
            error=float(given_for(error, name, name) or 0),
            weight=(index := Elements.of(gridded, name).index).copy(
                data=gridded.grid.areas[index.values % gridded.grid.cells]
            ),
        )
        own["climate"] = (
            own.truth.mean(dim) if ensemble.climate is None else field(ensemble.climate, name)
        )
        if earlier:
            own["persistence"] = earlier[name].variable
        if turn := gridded.turns.get(name):
            compared = [key for key in ("members", "climate", "persistence") if key in own]
            own = own.assign({key: nearest_to(own[key], own.truth, turn) for key in compared})
        if ensemble.trained is not None:
            own["trained"] = dim, ensemble.trained
        for label, region in regions.items():
            own.coords[label] = on_the_grid(region, ensemble).variable
        # Hindcasts repeat their times, so those only label the frames.
        pairs[name] = own.drop_indexes(dim, errors="ignore").rename_dims({dim: "frame"})
    return pairs


def _without_marks(field: xr.DataArray) -> xr.DataArray:
    """Refuse a placeholder among the reference's values, when they are computed."""
    check = partial(require_no_marks, name=field.name, where="of the reference")
    data = field.data
    return field.copy(data=data.map_blocks(check, meta=data) if field.chunks else check(data))


def on_the_grid(region: xr.DataArray, ensemble: ScoredEnsemble) -> xr.DataArray:
    """Return a region's labels in the ensemble's order. They may lack some dimensions."""
    ds, dims = ensemble.gridded.ds, ensemble.gridded.placement.dims
    with suppress(KeyError):
        if set(region.dims) <= set(dims):
            return region.sel({dim: ds[dim].values for dim in region.indexes}).compute()
    raise ValueError(
        f"The regions in by= are on {listed(region.dims)}. Give them the ensemble's coordinates "
        f"{listed(dims)}."
    )

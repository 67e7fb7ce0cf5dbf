"""A gridded truth, put on the times, cells and units of the result that it is to judge."""

from collections.abc import Hashable

import numpy as np
import xarray as xr

from xguard.arguments import listed
from xguard.grid.axes import Axes, find_axes
from xguard.grid.calendars import calendar_of, to_numbers
from xguard.grid.clock import STEP_TOLERANCE
from xguard.grid.structured import place_grid
from xguard.grid.units import conversion_between


def laid_out_like(
    ds: xr.Dataset, axes: Axes, truth: xr.Dataset, times: np.ndarray | None = None
) -> dict[Hashable, xr.DataArray]:
    """Return each variable of `ds` from `truth`, with the dimensions of `ds` and no coordinates.

    With `times`, it is at those, and NaN where the truth lacks one.
    """
    theirs = find_axes(truth)
    if missing := [name for name in axes.variables if name not in theirs.variables]:
        raise ValueError(f"The truth lacks {listed(missing)}. Rename it, or select variables.")
    here = place_grid(ds, axes)
    there = place_grid(truth, theirs, here.grid)
    if difference := here.grid.difference(there.grid):
        raise ValueError(
            f"The result is on the grid {here.grid}, and the truth on {there.grid}: {difference}. "
            "Regrid one to the other."
        )

    rows = {
        dim: order[inverse]
        for dim, inverse, order in zip(there.dims, here.inverse, there.order, strict=True)
    }
    wanted = ds[axes.time].values if times is None else times
    rows[theirs.time_dim], absent = _rows_at(wanted, truth[theirs.time].values)
    if absent.any() and times is None:
        raise ValueError(
            f"The truth has no frame at {wanted[absent.argmax()]}. Select the times that both "
            "have, in one calendar."
        )
    single = [dim for dim in theirs.space if dim not in (*rows, theirs.level)]
    truth = truth.isel(rows).squeeze(single, drop=True)
    names = dict(zip(rows, (*here.dims, axes.time_dim), strict=True))
    labelled = ("trajectory", theirs.trajectory), (axes.member, theirs.member)
    for own, their in (*labelled, (axes.level, theirs.level)):
        if own and their and (own in ds.dims or own in ds.coords):
            if not np.isin(ds[own], truth[their]).all():
                raise ValueError(f"The truth lacks some labels of {own!r}. Select those of both.")
            truth, names[their] = truth.sel({their: ds[own].values}), own

    fields = {}
    for name in axes.variables:
        factor, offset = conversion_between(truth[name], ds[name], f"The truth's {name!r}")
        bare = xr.DataArray(truth[name].data, dims=[names.get(d, d) for d in truth[name].dims])
        flat = [dim for dim in axes.space if dim not in (*bare.dims, axes.level)]
        bare = bare.where(xr.DataArray(~absent, dims=[axes.time_dim])) if absent.any() else bare
        fields[name] = (factor * bare.astype(float) + offset).expand_dims(flat)
    return fields


def _rows_at(labels: np.ndarray, offered_labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find where each of `labels` lies in `offered_labels`, to rounding, and which are absent."""
    wanted, offered = to_numbers(labels), to_numbers(offered_labels)
    gaps = np.concatenate([np.diff(np.unique(times)) for times in (wanted, offered)])
    tolerance = STEP_TOLERANCE * gaps.min() if len(gaps) else 1e-6
    order = np.argsort(offered)
    rows = order[np.searchsorted(offered[order], wanted - tolerance).clip(max=len(order) - 1)]
    absent = ~(np.abs(offered[rows] - wanted) <= tolerance)
    return rows, absent | (calendar_of(labels) != calendar_of(offered_labels))

"""Read a standard deviation of the grid's values, in the forms that users give it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from xguard.arguments import listed, positive_number, refuse
from xguard.grid.gridded import Gridded


def deviations_on(gridded: Gridded, given: Any, argument: str) -> np.ndarray:
    """Return a number, a DataArray or a mapping of those by variable as (state,).

    A variable that a mapping leaves out gets zero, and a parameter gets only what names it.
    """
    if not isinstance(given, Mapping):
        given = {name: given for name in gridded.variables if name not in gridded.parameters}
    if set(given) - set(gridded.variables):
        refuse(
            argument, dict.fromkeys(given, ...), f"values for some of {listed(gridded.variables)}"
        )
    parts = []
    for name in gridded.variables:
        own, field = given.get(name, 0), gridded.ds[name]
        space = {dim: field.sizes[dim] for dim in field.dims if dim in gridded.axes.space}
        if not isinstance(own, xr.DataArray):
            own = xr.DataArray(positive_number(argument, own, or_zero=True))
        if set(own.dims) - set(space):
            raise ValueError(
                f"{argument}= is on {listed(own.dims)}, and {name!r} on the space dimensions "
                f"{listed(space)}. Give it on some of those."
            )
        own = own.reindex({dim: field[dim] for dim in own.indexes}).variable.set_dims(space)
        values = gridded.flat(own.compute().squeeze(), {})
        frame = gridded.flat(
            field.variable[{d: 0 for d in field.dims if d not in space}].compute().squeeze(), {}
        )
        if not (values >= 0)[np.isfinite(frame)].all():
            raise ValueError(
                f"{argument}= is negative or missing at some cells of {name!r}. Give it on the "
                "grid's own coordinates."
            )
        turn = gridded.turns.get(name)
        parts += [np.nan_to_num(values) * math.tau / turn] * 2 if turn else [np.nan_to_num(values)]
    return np.concatenate(parts).astype(float)

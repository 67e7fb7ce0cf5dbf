"""Where the rows of a table lie: in which trajectory, cell and layer."""

import numpy as np
import pandas as pd
import xarray as xr

from xguard.labels.axes import is_vertical
from xguard.labels.gridded import Gridded
from xguard.labels.vertical import along_levels
from xguard.observations.operator import locate, placing_axes
from xguard.observations.quantities import Quantity


def placed(table: xr.Dataset, gridded: Gridded) -> tuple[xr.Dataset, np.ndarray, np.ndarray]:
    """`table` with the grid's axes, its fractional indices, and whether each row has a position."""
    grid, vertical = gridded.grid, table.attrs.get("vertical")
    for axis, dim in zip(grid.dims, gridded.placement.dims, strict=True):
        labels = gridded.ds[dim]  # a section or a column has its levels as an axis
        if (
            vertical
            and is_vertical(labels)
            and "units" in {*labels.attrs} & {*table[vertical].attrs}
        ):
            position = along_levels(labels, table[vertical], _latitude(table))
            values = np.interp(position, np.arange(len(labels)), labels.values)
            table = table.assign_coords(
                {axis: ("obs", np.where(np.isnan(position), np.inf, values))}
            )
        elif vertical and is_vertical(labels) and axis not in table:
            table = table.assign_coords({axis: table.variables[vertical]})
    located = ~np.any([pd.isna(table[axis].values) for axis in placing_axes(table, grid)], 0)
    return table, locate(table, grid).round(6), located  # the same in either longitude convention


def _latitude(table: xr.Dataset) -> np.ndarray | float:
    return table["lat"].values if "lat" in table else 45.0


def layers(
    table: xr.Dataset, gridded: Gridded, quantity: Quantity
) -> dict[str, np.ndarray | float]:
    """The fractional `layer` among the grid's levels, or else the source's own `level`."""
    vertical, name = table.attrs.get("vertical"), table.attrs.get("name")
    if not quantity.layered:
        on_an_axis = any(is_vertical(gridded.ds[dim]) for dim in gridded.placement.dims)
        own = np.nan_to_num(table[vertical].values) if vertical and not on_an_axis else 0.0
        return {"layer": 0.0, "level": own}
    if vertical is None:
        raise ValueError(
            f"The grid's {quantity.name!r} has the levels {gridded.axes.level!r}, and the observed "
            f"{name!r} has no vertical coordinate. Give it one, or select a level of the grid."
        )
    layer = along_levels(gridded.level_labels, table[vertical], _latitude(table))
    return {"layer": layer.round(5), "level": 0.0}


def trajectories(table: xr.Dataset, gridded: Gridded) -> np.ndarray | float:
    """The position of each row's trajectory among the grid's."""
    labels = gridded.trajectories
    if "trajectory" in table and ("trajectory" in gridded.ds.coords or gridded.axes.trajectory):
        position = pd.Index(labels).get_indexer(table["trajectory"].values)
        return np.where(position < 0, np.nan, position)
    if len(labels) > 1:
        raise ValueError(
            f"The grid has {len(labels)} trajectories, but the observations do not say which they "
            "belong to. Give them a 'trajectory' coordinate."
        )
    if "trajectory" in table and "lat" not in table and len(np.unique(table["trajectory"])) > 1:
        raise ValueError(
            "The observations have several trajectories, and the grid has none. Select one."
        )
    return 0.0

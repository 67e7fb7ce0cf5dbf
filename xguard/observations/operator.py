"""The observation operator A: where points lie on the grid, and how to interpolate there."""

from itertools import product

import numpy as np
import xarray as xr
from scipy import sparse
from scipy.spatial import KDTree

from xguard.labels.axes import listed
from xguard.labels.grid import TOLERANCE, Grid, unit_vectors

LEAST_SUPPORT = 0.1  # of the interpolation weight that must fall inside the domain


def placing_axes(table: xr.Dataset, grid: Grid) -> tuple[str, ...]:
    """The coordinates of `table` that say where on the grid it lies."""
    for axes in [("lat", "lon")] * grid.curvilinear + [grid.dims]:
        if all(axis in table for axis in axes):
            return axes
    raise ValueError(
        f"The observations have no position: the grid needs "
        f"{listed(('lat', 'lon') if grid.curvilinear else grid.dims)}, and they have "
        f"{listed(table.variables)}. Rename their coordinates."
    )


def locate(table: xr.Dataset, grid: Grid) -> np.ndarray:
    """Each row's fractional index along each axis, (rows, axes); NaN off the grid."""
    if placing_axes(table, grid) == grid.dims:
        index = np.stack([_along(grid, i, table[d].values) for i, d in enumerate(grid.dims)], 1)
    else:
        index = _on_curvilinear(grid, table["lat"].values, table["lon"].values)
    nearest = np.round(index)
    index = np.where(np.abs(index - nearest) < TOLERANCE, nearest, index)
    index = np.where(grid.periodic, index % grid.shape, index)
    inside = (index >= 0) & (np.array(grid.periodic) | (index <= np.array(grid.shape) - 1))
    return np.where(inside.all(1, keepdims=True), index, np.nan)


def _along(grid: Grid, axis: int, values: np.ndarray) -> np.ndarray:
    nodes, values = grid.coordinates[axis], values.astype(float)
    before, after = 2 * nodes[0] - nodes[1], 2 * nodes[-1] - nodes[-2]
    if grid.periodic[axis]:
        whole_globe = grid.dims[axis] == "lon" and after - before > 359
        period = 360 if whole_globe else (nodes[-1] - nodes[0]) * len(nodes) / (len(nodes) - 1)
        values, after = nodes[0] + (values - nodes[0]) % period, nodes[0] + period
    elif grid.dims[axis] == "lat" and grid.dims == ("lat", "lon") and grid.periodic[1]:
        # The last row of a global grid also stands for the cap round its pole.
        values = np.clip(
            values, nodes[0] if before <= -90 else -90, nodes[-1] if after >= 90 else 90
        )
    elif grid.dims[axis] == "lon":
        west = (nodes[0] + nodes[-1]) / 2 - 180
        values = west + (values - west) % 360
    return np.interp(values, [before, *nodes, after], np.arange(-1, len(nodes) + 1))


def _on_curvilinear(grid: Grid, lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    """The nearest cell, plus the offset from it in the plane of the grid's two directions."""
    mesh, index = grid.points().reshape(*grid.shape, 3), np.full((len(lat), 2), np.nan)
    placed = np.isfinite(lat) & np.isfinite(lon)
    points = unit_vectors(lat[placed].astype(float), lon[placed].astype(float))
    nearest = np.unravel_index(KDTree(mesh.reshape(-1, 3)).query(points)[1], grid.shape)
    directions, apart = np.stack(np.gradient(mesh, axis=(0, 1)), -1), points - mesh[nearest]
    offset = (np.linalg.pinv(directions)[nearest] @ apart[..., None])[..., 0]
    # The far side of the globe also projects onto the plane.
    near = np.linalg.norm(apart, axis=1) <= np.linalg.norm(directions, axis=(2, 3))[nearest]
    index[placed] = np.where(near[:, None], np.stack(nearest, 1) + offset, np.nan)
    return index


def interpolation(
    index: np.ndarray, channel: np.ndarray, grid: Grid, domain: np.ndarray
) -> sparse.csr_array:
    """A, (rows, state): linear along each axis, and a plain mask for points on cells.

    Weights are renormalised over the `domain` (state,). A row with too little of it is empty.
    """
    lower = np.floor(index).astype(int)
    fraction, columns, weights = index - lower, [], []
    for corner in product((0, 1), repeat=len(grid.shape)):
        cell = np.ravel_multi_index(tuple((lower + corner).T), grid.shape, mode="wrap")
        columns.append(channel * grid.cells + cell)
        weights.append(np.where(corner, fraction, 1 - fraction).prod(1) * domain[columns[-1]])
    support = np.sum(weights, 0)
    entries = np.array(weights) / np.where(support >= LEAST_SUPPORT, support, np.inf)
    rows = np.tile(np.arange(len(index)), len(columns))
    matrix = sparse.csr_array(
        (entries.ravel(), (rows, np.ravel(columns))), (len(index), len(domain))
    )
    matrix.eliminate_zeros()
    return matrix

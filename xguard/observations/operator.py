"""The observation operator A: where points lie on the grid, and how to interpolate there."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import pandas as pd
import torch
import xarray as xr
from scipy import sparse
from scipy.spatial import KDTree

from xguard.arguments import listed
from xguard.assimilation.likelihood import Likelihood
from xguard.grid.mesh import Mesh
from xguard.grid.positions import unit_vectors
from xguard.grid.structured import CELL_TOLERANCE, Grid
from xguard.observations.quantities import Quantity, evaluate

LEAST_SUPPORT = 0.1  # At least this share of the interpolation weight must fall inside the domain.
READ_LIMIT = 2**22  # At most this many values of a field are read at once.
Field = Callable[[np.ndarray, int], np.ndarray]
"""A function from steps and a trajectory to frames (steps, state)."""


def placing_axes(table: xr.Dataset, grid: Grid) -> tuple[str, ...]:
    """Return the coordinates of `table` that say where on the grid it lies."""
    for axes in [("lat", "lon")] * grid.irregular + [grid.dims] * (not grid.mesh):
        if all(axis in table for axis in axes):
            return axes
    if "lat" in table and "lon" in table and grid.positions is None:
        raise ValueError(
            f"The grid is on {listed(grid.dims)}, with no latitude and longitude for its cells. "
            "Give it those as coordinates or a grid_mapping, or place the observations by "
            f"{listed(grid.dims)}."
        )
    raise ValueError(
        f"The observations have no position: the grid needs "
        f"{listed(('lat', 'lon') if grid.irregular else grid.dims)}, and they have "
        f"{listed(name for name in table.variables if not str(name).startswith('_'))}. Name those "
        "in columns=, or pass a list of the stations' places too, as in [values, stations]."
    )


def locate(table: xr.Dataset, grid: Grid) -> np.ndarray:
    """Return each row's fractional index along each axis, as (rows, axes), or NaN off the grid."""
    axes = placing_axes(table, grid)
    if grid.mesh:
        return _on_mesh(grid.mesh, table["lat"].values, table["lon"].values)
    if axes == grid.dims:
        index = np.stack([_along(grid, i, table[d].values) for i, d in enumerate(grid.dims)], 1)
    else:
        index = _on_curvilinear(grid, table["lat"].values, table["lon"].values)
    nearest = np.round(index)
    index = np.where(np.abs(index - nearest) < CELL_TOLERANCE, nearest, index)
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


def _on_mesh(mesh: Mesh, lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    degrees = np.stack([lat, lon], 1).astype(float)
    inside = np.isfinite(degrees).all(1)
    places, repeats = _distinct(degrees[inside])
    inside[inside] = mesh.covers(unit_vectors(*places.T))[repeats]
    return np.where(inside[:, None], (degrees + np.array([90, 0])) % 360 / mesh.step, np.nan)


def _distinct(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct `places` (rows, 2), and which of them each row is."""
    repeats, unique = pd.factorize(places[:, 0] + 1j * places[:, 1])
    return np.stack([unique.real, unique.imag], 1), repeats


def _on_curvilinear(grid: Grid, lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    """Find the nearest cell, and add the offset from it in the plane of the grid's directions."""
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
    """Build A (rows, state), which is linear along each axis, or within a mesh's triangles.

    Weights are renormalised over the `domain` (state,). A row with too little of it is empty.
    """
    cells, weights = _corners(index, grid)
    columns = channel * grid.cells + cells
    weights = weights * domain[columns]
    support = weights.sum(0)
    entries = weights / np.where(support >= LEAST_SUPPORT, support, np.inf)
    rows = np.tile(np.arange(len(index)), len(columns))
    matrix = sparse.csr_array(
        (entries.ravel(), (rows, np.ravel(columns))), (len(index), len(domain))
    )
    matrix.eliminate_zeros()
    return matrix


def _corners(index: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells round each place and their weights, both (corners, places)."""
    if grid.mesh:
        places, repeats = _distinct(index)
        cells, weights = grid.mesh.barycentric(grid.mesh_points(places))
        return cells[repeats].T, weights[repeats].T
    lower, corners = np.floor(index).astype(int), list(product((0, 1), repeat=len(grid.shape)))
    fraction = index - lower
    return (
        np.stack([np.ravel_multi_index(tuple((lower + c).T), grid.shape, "wrap") for c in corners]),
        np.stack([np.where(corner, fraction, 1 - fraction).prod(1) for corner in corners]),
    )


def operator_terms(
    rows: pd.DataFrame,
    operator: sparse.csr_array,
    field: Field,
    size: int,
    *,
    steps: np.ndarray | None = None,
    cost: int = 1,
) -> np.ndarray:
    """Return the terms of A x, one for each entry of `operator`, or NaN outside the `steps`.

    A frame has `size` values, and takes `cost` times as many to read.
    """
    at_once, row = max(1, READ_LIMIT // (cost * size)), _entry_rows(operator)
    back, element = np.divmod(operator.indices, size)
    step, trajectory = rows["step"].to_numpy()[row] - back, rows["trajectory"].to_numpy()[row]
    values = np.full(len(back), np.nan)
    wanted = np.ones(len(step), bool) if steps is None else np.isin(step, steps)
    for number in np.unique(rows["trajectory"]):
        own = np.flatnonzero(wanted & (trajectory == number))
        own = own[np.argsort(step[own], kind="stable")]
        shared, firsts = np.unique(step[own], return_index=True)
        for start, chosen in zip(
            range(0, len(shared), at_once), np.split(own, firsts[at_once::at_once]), strict=False
        ):
            frames = field(shared[start : start + at_once], int(number))
            values[chosen] = frames[np.searchsorted(shared, step[chosen]) - start, element[chosen]]
    return operator.data * values


def model_equivalent(
    rows: pd.DataFrame,
    operator: sparse.csr_array,
    terms: np.ndarray,
    known: Sequence[Quantity],
    shape: tuple[int, int],
) -> np.ndarray:
    """Return H(x) for each row, from the `terms` of a field whose `shape` is (channels, cells)."""
    row, which = _entry_rows(operator), rows["variable"].to_numpy(int)
    total = np.bincount(row, terms, len(rows)).astype(float)
    derived = np.isin(which, [i for i, quantity in enumerate(known) if quantity.function])
    if (derived := derived & np.isfinite(total)).any():
        own = derived[row]
        slot = (derived.cumsum() - 1)[row[own]] * shape[0] + operator.indices[own] // shape[1]
        channels = np.bincount(slot, terms[own], derived.sum() * shape[0]).reshape(-1, shape[0])
        total[derived] = evaluate(known, which[derived], channels)
    return total


def _entry_rows(operator: sparse.csr_array) -> np.ndarray:
    return np.repeat(np.arange(operator.shape[0], dtype=np.int32), np.diff(operator.indptr))


def operator_only(operator: sparse.csr_array) -> Likelihood:
    """Wrap A alone, with no values or errors, in order to project a covariance through it."""
    entries, (count, size) = operator.tocoo(), operator.shape
    rows, columns = torch.tensor(entries.row).long(), torch.tensor(entries.col).long()
    weights, zeros = torch.tensor(entries.data).float(), torch.zeros(count)
    return Likelihood(
        rows, columns, weights, size, zeros[None], zeros, zeros.long(), torch.zeros(count, 0)
    )

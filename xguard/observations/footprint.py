"""How far in time and space an observation reaches, and the operator that averages over that."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from xguard.grid.gridded import Gridded
from xguard.grid.structured import Grid
from xguard.observations.io.flattening import edges
from xguard.observations.operator import interpolation, locate, placing_axes
from xguard.observations.quantities import Quantity
from xguard.observations.table import CORNER, PLACE, SIZES
from xguard.observations.timing import steps_within

LEAST_INSIDE = 0.9  # At least this share of a box must lie on the grid.


def boxes(table: xr.Dataset, name: Hashable, grid: Grid) -> dict[str, np.ndarray]:
    """Return the columns CORNER and SIZES. Along an axis with one sample, a box is a point."""
    columns = dict.fromkeys([*CORNER, *SIZES], np.zeros(table.sizes["obs"]))
    axes = placing_axes(table, grid)
    own_cells = grid.irregular and axes == grid.dims
    if own_cells or all(edges(table, name, axis) is None for axis in axes):
        return columns
    for axis, corner, size, spacing in zip(axes, CORNER, SIZES, _spacings(grid), strict=False):
        label = table[axis].values.astype(float)
        lower, upper = np.array(edges(table, name, axis) or [label, label], float)
        start, length = np.minimum(lower, upper), np.abs(upper - lower)
        if axis == "lon":  # Of the two arcs between the bounds, take the one that holds the label.
            east = np.where(length < 360, (upper - lower) % 360, 360)
            eastward = (label - lower + 1e-4) % 360 <= east + 2e-4
            start, length = np.where(eastward, [lower, east], [upper, 360 - east])
        wide = (length > 1.5 * spacing) & (lower != upper)
        columns[corner], columns[size] = np.where(wide, start, label), np.where(wide, length, 0)
        columns[size] = columns[size].round(6)
    return columns


def _spacings(grid: Grid) -> list[float]:
    if grid.mesh:
        return [grid.mesh.step] * 2
    if not grid.curvilinear:
        return [float(np.median(np.diff(values))) for values in grid.coordinates]
    mesh = grid.points().reshape(*grid.shape, 3)
    chords = (np.median(np.linalg.norm(np.diff(mesh, axis=axis), axis=-1)) for axis in (0, 1))
    return [float(np.degrees(min(chords)))] * 2


def averaging(
    rows: pd.DataFrame, known: Sequence[Quantity], gridded: Gridded, domain: np.ndarray
) -> sparse.csr_array:
    """Build A, whose columns are the state at a row's own step and then at each earlier one.

    The row of a function has entries for each of its arguments. One outside the domain has none.
    """
    parts, numbers = [sparse.csr_array((0, gridded.size))], [np.empty(0, int)]
    for number, own in rows.groupby("variable").indices.items():
        arguments, chosen = known[number].arguments.values(), rows.iloc[own]
        each = [_in_depth(chosen, channels, gridded.grid, domain) for channels in arguments]
        whole = np.all([np.diff(matrix.indptr) > 0 for matrix in each], 0)
        parts.append(sparse.diags_array(whole.astype(float)) @ sum(each[1:], each[0]))
        numbers.append(own)
    operator = sparse.vstack(parts, format="csr")[np.argsort(np.concatenate(numbers))]
    operator = _in_time(rows, operator) if rows["duration"].any() else operator
    operator.eliminate_zeros()
    operator.sort_indices()
    return operator


def _in_depth(
    rows: pd.DataFrame, channels: range, grid: Grid, domain: np.ndarray
) -> sparse.csr_array:
    """Interpolate linearly between levels. Next to the sea floor, the nearer one will do alone."""
    if len(channels) == 1:
        return _in_space(rows, np.full(len(rows), channels.start), grid, domain)
    layer = rows["layer"].to_numpy(float)
    lower = np.minimum(layer.astype(int), len(channels) - 2)
    both = [_in_space(rows, channels.start + lower + i, grid, domain) for i in (0, 1)]
    weights = np.stack([lower + 1 - layer, layer - lower]) * [np.diff(m.indptr) > 0 for m in both]
    weights /= np.where(weights.sum(0) >= 0.5, weights.sum(0), np.inf)
    operator = sparse.diags_array(weights[0]) @ both[0] + sparse.diags_array(weights[1]) @ both[1]
    operator.eliminate_zeros()
    return operator


def _in_space(
    rows: pd.DataFrame, channel: np.ndarray, grid: Grid, domain: np.ndarray
) -> sparse.csr_array:
    places, wide = rows[PLACE[: grid.indices]].to_numpy(float), rows[SIZES].any(axis=1).values
    if not wide.any():
        return interpolation(places, channel, grid, domain)
    described = np.column_stack([rows.loc[wide, [*CORNER, *SIZES]], channel[wide]])
    shapes, box = np.unique(described.astype(float), axis=0, return_inverse=True)
    owner, index, area = _samples(shapes, grid)
    inside = np.isfinite(index[:, 0])
    covered = np.bincount(owner, area * inside) >= LEAST_INSIDE * np.bincount(owner, area)
    owner = owner[inside]
    points = interpolation(index[inside], shapes[owner, -1].astype(int), grid, domain)
    area = area[inside] * (np.diff(points.indptr) > 0) * covered[owner]
    weights = area / np.maximum(np.bincount(owner, area, len(shapes)), 1e-300)[owner]
    means = sparse.csr_array((weights, (owner, np.arange(len(owner)))), (len(shapes), len(owner)))
    source = np.arange(len(rows))
    source[wide] = len(rows) + box.ravel()
    at_points = interpolation(places, channel, grid, domain)
    operator = sparse.vstack([at_points, means @ points], format="csr")[source]
    operator.eliminate_zeros()
    return operator


def _samples(shapes: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sample each box a cell apart, so that a block of whole cells gives their own mean.

    Returns each point's box, its place on the grid, and its relative area.
    """
    axes = ("lat", "lon") if grid.irregular else grid.dims
    corner, size = shapes[:, : len(axes)], shapes[:, 2 : 2 + len(axes)]
    counts = np.maximum(np.round(size / _spacings(grid)), 1).astype(int)
    owner, rank = _ranks(counts.prod(1))
    position = np.stack(np.divmod(rank, counts[owner, -1])[-len(axes) :], 1)
    points = corner[owner] + (position + 0.5) * (size / counts)[owner]
    table = xr.Dataset({axis: ("obs", values) for axis, values in zip(axes, points.T, strict=True)})
    area = np.cos(np.radians(table["lat"].values)) if "lat" in axes else np.ones(len(owner))
    return owner, locate(table, grid), area.clip(1e-6)


def _in_time(rows: pd.DataFrame, operator: sparse.csr_array) -> sparse.csr_array:
    """Weigh each frame by how much it overlaps the interval."""
    step, offset, duration = rows[["step", "offset", "duration"]].to_numpy(float).T
    end = step + offset
    counts = np.where(duration > 0, step - steps_within(end, duration)[0] + 1, 1).astype(int)
    row, back = _ranks(counts)
    centre = step[row] - back
    overlap = np.minimum(centre + 0.5, end[row]) - np.maximum(centre - 0.5, (end - duration)[row])
    overlap = np.where(duration[row] > 0, overlap, 1)
    weight, entries = overlap / np.bincount(row, overlap)[row], operator[row].tocoo()
    columns = entries.col + back[entries.row] * operator.shape[1]
    return sparse.csr_array(
        (entries.data * weight[entries.row], (row[entries.row], columns)),
        (len(rows), operator.shape[1] * int(counts.max())),
    )


def _ranks(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Repeat each index `counts` times, and number the repeats."""
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - (counts.cumsum() - counts)[index]


def steps_back(operator: sparse.csr_array, size: int) -> np.ndarray:
    """Count the frames before its own that each row reaches. No row may be empty."""
    return operator.indices[operator.indptr[1:] - 1] // size

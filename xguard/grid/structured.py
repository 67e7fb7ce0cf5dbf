"""A grid in one canonical order, whatever the order, direction or longitude convention it had."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xarray as xr

from xguard.arguments import listed
from xguard.grid.axes import Axes, find, positions_along
from xguard.grid.mesh import Mesh
from xguard.grid.positions import completed_positions, from_projection, in_degrees, unit_vectors

EARTH_RADIUS = 6371.0  # It is in kilometres.
MESH = ("mesh",)  # These are the dimensions of any mesh.
CELL_TOLERANCE = 5e-3  # Labels stored as float32 differ by less than this share of a cell.


@dataclass(frozen=True, eq=False)
class Grid:
    """One or two ascending coordinates. Latitude and longitude are named "lat" and "lon".

    A longitude ascends from the western edge, past 360 if need be. `positions` is (2, *shape), the
    latitude and longitude of each cell, on any grid that has them.

    A place has a fractional index along each axis. On a mesh, that is its latitude from the south
    pole and its longitude, both in multiples of the mesh's `step`.
    """

    dims: tuple[str, ...]
    coordinates: tuple[np.ndarray, ...]
    periodic: tuple[bool, ...]
    positions: np.ndarray | None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(values) for values in self.coordinates)

    @property
    def cells(self) -> int:
        return int(np.prod(self.shape))

    @property
    def curvilinear(self) -> bool:
        return self.positions is not None and len(self.dims) == 2 and self.dims != ("lat", "lon")

    @cached_property
    def mesh(self) -> Mesh | None:
        return Mesh(self.points()) if self.dims == MESH and self.positions is not None else None

    @property
    def irregular(self) -> bool:
        """Whether places are found by latitude and longitude, which are not its axes."""
        return self.curvilinear or self.mesh is not None

    @property
    def indices(self) -> int:
        """The number of fractional indices that a place has."""
        return 2 if self.mesh else len(self.dims)

    def mesh_points(self, index: np.ndarray) -> np.ndarray:
        """Return the places at the fractional `index` (places, 2) of a mesh, as unit vectors."""
        assert self.mesh is not None
        return unit_vectors(index[:, 0] * self.mesh.step - 90, index[:, 1] * self.mesh.step)

    def nearest(self, index: np.ndarray) -> np.ndarray:
        """Return the cell nearest each fractional `index` (places, indices)."""
        if self.mesh:
            return self.mesh.tree.query(self.mesh_points(index))[1]
        cells = index[:, : self.indices].round().astype(int)
        return np.ravel_multi_index(tuple(cells.T), self.shape, "wrap")

    def __str__(self) -> str:
        if self.mesh:
            return f"of {self.cells:,} scattered cells"
        return " x ".join(
            f"{dim} ({len(values)} from {values[0]:g} to {values[-1]:g})"
            for dim, values in zip(self.dims, self.coordinates, strict=True)
        )

    def points(self) -> np.ndarray:
        """Return the cells as (cells, d) points, whose straight distances respect any wrapping."""
        if self.positions is not None:
            return unit_vectors(*self.positions).reshape(-1, 3)
        columns = []
        for index, size, wraps in zip(
            np.indices(self.shape), self.shape, self.periodic, strict=True
        ):
            radius = size / (2 * np.pi)
            circle = [radius * np.cos(index / radius), radius * np.sin(index / radius)]
            columns += circle if wraps else [index]
        return np.stack(columns, -1).reshape(self.cells, -1)

    @property
    def unit_length(self) -> float:
        """What a distance of one between `points` is, in kilometres or in the last coordinate."""
        return (
            EARTH_RADIUS
            if self.positions is not None
            else float(np.diff(self.coordinates[-1]).mean())
        )

    @property
    def areas(self) -> np.ndarray:
        """The areas of the cells, in any unit. Each reaches half-way to its neighbours."""
        if self.mesh:
            return self.mesh.areas()
        if self.curvilinear:
            sides = np.gradient(self.points().reshape(*self.shape, 3), axis=(0, 1))
            return np.linalg.norm(np.cross(*sides), axis=-1).ravel()
        areas = np.ones(1)
        for dim, values in zip(self.dims, self.coordinates, strict=True):
            padded = np.pad(values.astype(float), 1, "reflect", reflect_type="odd")
            edges = (padded[1:] + padded[:-1]) / 2
            edges = np.sin(np.deg2rad(edges.clip(-90, 90))) if dim == "lat" else edges
            areas = np.outer(areas, np.diff(edges)).ravel()
        return areas

    def difference(self, other: Grid) -> str | None:
        """Say how `other` differs from this grid, if it does."""
        if self.dims != other.dims or self.shape != other.shape:
            return "the dimensions differ"
        if shifted := [d for d in self.dims if not self._same_labels(other, d)]:
            return f"the values of {listed(shifted)} differ"
        if not self._same_positions(other):
            return "the latitudes and longitudes of the cells differ"
        return None

    def require_same(self, model: Grid) -> None:
        if difference := self.difference(model):
            raise ValueError(
                f"The data are on the grid {self}, and the model on {model}: {difference}. Regrid "
                "the data to the model's grid, or fit a model on this one."
            )

    def _same_labels(self, other: Grid, dim: str) -> bool:
        axis = self.dims.index(dim)
        gap = self.coordinates[axis] - other.coordinates[axis]
        if dim == "lon":
            gap = (gap + 180) % 360 - 180
        return bool(np.abs(gap).max() <= CELL_TOLERANCE * np.diff(other.coordinates[axis]).min())

    def _same_positions(self, other: Grid) -> bool:
        if self.positions is None or other.positions is None:
            return True
        return bool(np.abs(self.points() - other.points()).max() < 1e-5)


@dataclass(frozen=True, eq=False)
class Placement:
    """A dataset's grid: its `dims` in canonical order, each sorted by `order`.

    `inverse` gives the canonical position of each label. A longitude may be there twice.
    """

    grid: Grid
    dims: tuple[Hashable, ...]
    order: tuple[np.ndarray, ...]
    inverse: tuple[np.ndarray, ...]

    def wrapping(self, periodic: Hashable | Sequence[Hashable]) -> Grid:
        """Return the grid with these dimensions also periodic."""
        names = list(periodic) if isinstance(periodic, list | tuple | set) else [periodic]
        if unknown := [name for name in names if name not in self.dims]:
            raise ValueError(
                f"periodic= names {listed(unknown)}, but the space dimensions are "
                f"{listed(self.dims)}. Name only those."
            )
        if names and self.grid.mesh:
            raise ValueError("A mesh wraps wherever its cells meet. Leave periodic= out.")
        wraps = (w or d in names for d, w in zip(self.dims, self.grid.periodic, strict=True))
        return replace(self.grid, periodic=tuple(wraps))


def place_grid(ds: xr.Dataset, axes: Axes, like: Grid | None = None) -> Placement:
    """Find the canonical grid of `ds`, and how its own labels are ordered on that.

    A mesh takes the order of the one that it is `like`, which rounding might otherwise upset.
    """
    extended = [d for d in axes.space if ds.sizes[d] > 1 and d != axes.level]
    if axes.mesh:
        return _place_mesh(ds, extended[0], like)
    lat, lon = find(ds, "latitude"), find(ds, "longitude")
    roles = {
        ds[name].dims[0]: (role, name)
        for role, name in (("lat", lat), ("lon", lon))
        if name is not None and ds[name].ndim == 1
    }
    if len(roles) == 1 and all(name is not None and ds[name].ndim for name in (lat, lon)):
        roles = {}  # Both lie along one dimension, as on a transect.
    named = sorted(((*roles.get(d, (str(d), d)), d) for d in extended), key=lambda item: item[0])

    coordinates, orders, inverses, periodic = [], [], [], []
    for role, name, _ in named:
        values = (in_degrees(ds[name]) if role in ("lat", "lon") else ds[name]).values
        if values.dtype.kind not in "fiu" or not np.isfinite(values).all():
            raise ValueError(
                f"The space coordinate {name!r} holds {values[:3].tolist()}..., not finite "
                "numbers. Call xguard on the gridded record, and pass stations as observations."
            )
        if len(np.unique(values)) < len(values):
            raise ValueError(
                f"The coordinate {name!r} holds one place twice. Drop the repeat, as with "
                f"ds.drop_duplicates({name!r})."
            )
        values, wraps = values.astype(float), False
        if role == "lon":
            values, wraps = _from_western_edge(values)
        ascending, order, inverse = np.unique(values, return_index=True, return_inverse=True)
        coordinates.append(ascending)
        inverses.append(inverse)
        orders.append(order)
        periodic.append(wraps)

    dims, positions = tuple(d for _, _, d in named), None
    given = (
        from_projection(ds)
        if lat is None or lon is None
        else [in_degrees(ds[name]) for name in (lat, lon)]
    )
    if given:
        both = [part.squeeze(drop=True) for part in xr.broadcast(*given)]
        if set(both[0].dims) == set(dims):
            positions = np.stack([p.transpose(*dims).values[np.ix_(*orders)] for p in both])
            positions = completed_positions(positions)
    grid = Grid(tuple(role for role, _, _ in named), tuple(coordinates), tuple(periodic), positions)
    if grid.curvilinear:
        grid = replace(grid, periodic=(_closes(grid, 0), _closes(grid, 1)))
    return Placement(grid, dims, tuple(orders), tuple(inverses))


def _place_mesh(ds: xr.Dataset, dim: Hashable, like: Grid | None) -> Placement:
    positions = positions_along(ds, dim)
    assert positions is not None
    if not ((np.abs(positions[0]) <= 90.001) & np.isfinite(positions[1])).all():
        raise ValueError(f"Some cells along {dim!r} have no valid position. Drop those.")
    lat, lon = positions.round(4)
    order = np.lexsort([(lon + 180) % 360, lat])
    if like and like.mesh and like.cells == len(order):
        cell = like.mesh.tree.query(unit_vectors(*positions))[1]
        order = cell.argsort() if len(np.unique(cell)) == len(cell) else order
    grid = Grid(MESH, (np.arange(len(order), dtype=float),), (False,), positions[:, order])
    if grid.mesh and grid.mesh.tree.query_pairs(1e-9):
        raise ValueError(f"Two cells along {dim!r} lie in one place. Drop one of each pair.")
    return Placement(grid, (dim,), (order,), (order.argsort(),))


def _closes(grid: Grid, axis: int) -> bool:
    """Return whether the last cells along `axis` are as near the first as neighbours are."""
    mesh = np.moveaxis(grid.points().reshape(*grid.shape, 3), axis, 0)
    seam, step = (np.linalg.norm(mesh[0] - mesh[i], axis=-1).mean() for i in (-1, 1))
    return len(mesh) > 3 and bool(0.5 * step < seam < 1.5 * step)


def _from_western_edge(longitudes: np.ndarray) -> tuple[np.ndarray, bool]:
    """Make longitudes ascend without a jump once sorted, and say if they circle the globe."""
    # The small shift keeps a rounded zero from becoming 359.99999.
    wrapped = ((longitudes + 1e-4) % 360 - 1e-4).round(9)
    # A meridian may be there twice, as with 0 and 360.
    for again in np.flatnonzero(longitudes > longitudes.min() + 360 - 1e-4):
        twin = np.abs(longitudes - (longitudes[again] - 360)).argmin()
        if abs(longitudes[twin] + 360 - longitudes[again]) < 1e-4:
            wrapped[again] = wrapped[twin]
    ascending = np.unique(wrapped)
    gaps = np.diff(ascending, prepend=ascending[-1] - 360)
    if gaps.max() < 1.5 * np.median(gaps) and len(gaps) > 2:
        return wrapped, True
    return np.where(wrapped < ascending[gaps.argmax()], wrapped + 360, wrapped), False

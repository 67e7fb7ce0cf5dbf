"""Geometry of cells that have positions but no rows and columns. Points are unit vectors."""

from functools import cached_property
from itertools import combinations, product

import numpy as np
from scipy.spatial import KDTree

NEIGHBOURS = 8  # A cell's outline, and the triangle round a point, come from this many cells.
STRAIGHT = 0.5  # Half of a transect spans at least this share of its own length.
REACH = 0.75  # A cell on the edge stands for this share of the way to where a neighbour would be.
RAYS = 24  # An area is integrated over this many directions.
POINTS_AT_ONCE = 2**13


def is_transect(points: np.ndarray) -> bool:
    """Return whether the `points`, in the order given, follow one line and do not fill an area."""
    travelled = np.append(0, np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum())
    half = len(points) // 2
    apart = np.linalg.norm(points[half:] - points[:-half], axis=1)
    return bool(np.median(apart) >= STRAIGHT * np.median(travelled[half:] - travelled[:-half]))


def tangents(points: np.ndarray) -> np.ndarray:
    """Return the directions north and east at each point, as (points, 2, 3)."""
    lon = np.arctan2(points[:, 1], points[:, 0])
    east = np.stack([-np.sin(lon), np.cos(lon), 0 * lon], 1)
    return np.stack([np.cross(points, east), east], 1)


class Mesh:
    """The cells at `points` (cells, 3). Distances are chords of the unit sphere."""

    def __init__(self, points: np.ndarray) -> None:
        self.points, self.tree = points, KDTree(points)

    @cached_property
    def spacings(self) -> np.ndarray:
        """The local spacing, which on a rectangular grid is the longer side of a cell."""
        return self.tree.query(self.points, [min(5, len(self.points))])[0][:, 0]

    @cached_property
    def step(self) -> float:
        """A fine spacing in degrees, by whose multiples positions are turned into indices."""
        return float(f"{np.degrees(np.quantile(self.spacings, 0.1)) / 1.5:.2g}")

    def _offsets(self, points: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Return where `cells` (points, k) lie in each point's plane, as complex numbers."""
        north, east = np.moveaxis(self.points[cells] @ tangents(points).mT, -1, 0)
        return east + 1j * north

    def _near(self, points: np.ndarray, first: int = 1) -> np.ndarray:
        last = min(first + NEIGHBOURS, len(self.points) + 1)
        return self.tree.query(points, range(first, last))[1]

    def adjacent(self) -> np.ndarray:
        """Return the neighbours at north and east offsets of -1, 0 and 1, as (3, 3, cells)."""
        offsets = np.array(list(product((-1, 0, 1), repeat=2)))
        moves = np.moveaxis(offsets @ tangents(self.points), 1, 0) * self.spacings[:, None]
        return self.tree.query(self.points + moves)[1].reshape(3, 3, -1)

    def areas(self) -> np.ndarray:
        """Return the area of each Voronoi cell. One on the edge is mirrored about its centre."""
        rays, areas = np.exp(-2j * np.pi * np.arange(RAYS) / RAYS), []
        for own in _pieces(len(self.points)):
            offsets = self._offsets(self.points[own], self._near(self.points[own], 2))[..., None]
            # A ray leaves the cell where it first crosses the bisector with a neighbour.
            radii = 0.5 / ((offsets * rays).real / np.abs(offsets) ** 2).max(1).clip(1e-30)
            longest = REACH * self.spacings[own, None]
            radii = np.where(radii > 2 * longest, np.roll(radii, RAYS // 2, 1), radii)
            areas.append(np.pi * (np.minimum(radii, longest) ** 2).mean(1))
        return np.concatenate(areas)

    def covers(self, points: np.ndarray) -> np.ndarray:
        """Return whether each point lies among the cells, and not in a hole or beyond the edge."""
        distance, cell = self.tree.query(points)
        return distance <= REACH * self.spacings[cell]

    def barycentric(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the corners (points, 3) of the Delaunay triangle round each point, and weights.

        Of the triangles that hold a point, Delaunay's has the least weighted squared distance to
        it, so no global triangulation is needed. Where there is none, the nearest cell serves.
        """
        cells, weights = np.zeros((len(points), 3), int), np.zeros((len(points), 3))
        triples = np.array([(0, 0, 0), *combinations(range(min(NEIGHBOURS, len(self.points))), 3)])
        for own in _pieces(len(points)):
            near = self._near(points[own])
            offsets = self._offsets(points[own], near)
            twice_area = (offsets.conj()[:, :, None] * offsets[:, None]).imag
            shares = twice_area[:, np.roll(triples, -1, 1), np.roll(triples, -2, 1)]
            shares[:, 0] = 1, 0, 0
            total, squared = shares.sum(2, keepdims=True), np.abs(offsets[:, triples]) ** 2
            flat = np.abs(total) <= 1e-9 * squared.sum(2, keepdims=True)
            shares = shares / np.where(flat, np.nan, total)
            # The slack keeps a point on a side, or on a cell, inside despite rounding.
            cost = np.where((shares > -1e-3).all(2), (shares * squared).sum(2), np.inf)
            cost[:, 0] = np.finfo(float).max
            rows, best = np.arange(len(near)), cost.argmin(1)
            cells[own] = near[rows[:, None], triples[best]]
            weights[own] = np.where(shares[rows, best] > 1e-3, shares[rows, best], 0)
        return cells, weights / weights.sum(1, keepdims=True)


def _pieces(count: int) -> list[slice]:
    return [slice(start, start + POINTS_AT_ONCE) for start in range(0, count, POINTS_AT_ONCE)]

"""Cover a domain with overlapping tiles, from the positions of its cells alone.

With weights W_j whose squares sum to one in every cell, Σ_j W_j C W_j keeps the variances of a
covariance C, stays positive semi-definite, and vanishes beyond two radii.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xguard.grid.geometry import Geometry

RADIUS_PER_LENGTH = 1.8  # Tiles of this radius taper about like a Gaussian of length one.
MOST_SPACED = 200  # Centres are evenly spaced if the domain is at most this many tiles in size.
CROWDED = 1.3  # An even tile has at most this multiple of the usual number of cells.
COVERED = 0.6  # Every cell lies within this share of a radius from some tile's centre.


@dataclass(frozen=True)
class Tiling:
    """State indices and weights, both (tiles, size), on so many `cells`. Padding has no weight."""

    index: Tensor
    weight: Tensor
    cells: int

    def by_variable(self, variables: int) -> Tiling:
        shape = variables * len(self.index), -1
        return Tiling(self.index.view(shape), self.weight.reshape(shape), self.cells)

    @cached_property
    def by_cell(self) -> tuple[Tensor, Tensor]:
        """The tiles that cover each cell, and their weights, padded to (cells, most)."""
        number, slot = ((self.index < self.cells) & (self.weight > 0)).nonzero().T
        cell, order = self.index[number, slot].sort(stable=True)
        counts = cell.bincount(minlength=self.cells)
        rank = torch.arange(len(cell), device=cell.device) - (counts.cumsum(0) - counts)[cell]
        tiles = cell.new_zeros(self.cells, int(counts.max()))
        weights = torch.zeros_like(tiles, dtype=self.weight.dtype)
        tiles[cell, rank], weights[cell, rank] = number[order], self.weight[number, slot][order]
        return tiles, weights


def bumps(
    geometry: Geometry, length: float, *, even: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the cell, the tile and the weight wherever a tile has a cell, in the order of tiles.

    A `length` of zero gives each cell a tile of its own, and an infinite one gives one tile. If
    they are `even`, tiles shrink where cells crowd, as near a pole, and hold about as many.
    """
    inside = geometry.active.any(0).nonzero()[:, 0]
    if not 0 < length < math.inf:
        tile = torch.arange(len(inside), device=inside.device) * (length == 0)
        return inside, tile, torch.ones(len(inside), device=inside.device)

    radius, points = RADIUS_PER_LENGTH * length, geometry.points[inside].cpu().double().numpy()
    tree, covered, tiles = KDTree(points), np.zeros(len(points), bool), {}
    order = np.random.default_rng(0).permutation(len(points))
    usual = np.median(tree.query_ball_point(points[order[:64]], radius, return_length=True))
    most = math.ceil(CROWDED * usual) + 4 if even else len(points)
    # Evenly spaced centres give smoother weights, but finding very many of them is slow.
    spaced = _far_apart(points, COVERED * radius) if len(points) < MOST_SPACED * usual else []
    for centre in [*spaced, *order.tolist()]:
        if not covered[centre]:
            near = np.array(tree.query_ball_point(points[centre], radius, return_sorted=True))
            squared = ((points[near] - points[centre]) ** 2).sum(1) / radius**2
            if len(near) > most:
                # The floor serves cells that lie in one place, as those of a pole may.
                squared /= max(np.partition(squared, most)[most], 1e-4)
                near, squared = near[squared < 1], squared[squared < 1]
            covered[near[squared <= COVERED**2]] = True
            tiles[centre] = near, (1 - squared) ** 2
    # Neighbouring tiles get neighbouring numbers, and so lie close together in memory.
    members, shapes = zip(*(tiles[centre] for centre in sorted(tiles)), strict=True)
    cell, weight = np.concatenate(members), np.concatenate(shapes)
    weight /= np.bincount(cell, weight**2)[cell] ** 0.5
    number = np.repeat(np.arange(len(members)), [len(own) for own in members])
    cells, tile, weights = (
        torch.tensor(own, device=inside.device) for own in (cell, number, weight)
    )
    return inside[cells], tile, weights.float()


def _far_apart(points: np.ndarray, distance: float) -> list[int]:
    """Choose the point farthest from those chosen, until all lie within `distance` of one."""
    chosen, gaps = [], np.full(len(points), np.inf)
    while gaps.max() > distance**2:
        chosen.append(int(gaps.argmax()))
        gaps = np.minimum(gaps, cdist(points[chosen[-1:]], points, "sqeuclidean")[0])
    return chosen


def tile(geometry: Geometry, length: float) -> Tiling:
    """Cover the domain with tiles whose taper has about this `length`, which may be infinite."""
    cell, number, weight = bumps(geometry, length, even=True)
    sizes = number.bincount().tolist()
    cells = pad_sequence(list(cell.split(sizes)), batch_first=True, padding_value=int(cell[0]))
    weight = pad_sequence(list(weight.split(sizes)), batch_first=True)
    return Tiling(geometry.elements(cells), weight.repeat(1, geometry.variables), geometry.cells)

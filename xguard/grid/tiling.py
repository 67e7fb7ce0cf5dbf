"""Cover a domain with overlapping tiles, from the positions of its cells alone.

With weights W_j whose squares sum to one in every cell, Σ_j W_j C W_j keeps the variances of a
covariance C, stays positive semi-definite, and vanishes beyond two radii.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xguard.grid.geometry import Geometry

RADIUS_PER_LENGTH = 1.8  # Tiles of this radius taper about like a Gaussian of length one.
COVERED = 0.6  # Every cell lies within this share of a radius from some tile's centre.


@dataclass(frozen=True)
class Tiling:
    """State indices and weights, both (tiles, size). Padding has weight zero."""

    index: Tensor
    weight: Tensor

    def by_variable(self, variables: int) -> "Tiling":
        shape = variables * len(self.index), -1
        return Tiling(self.index.view(shape), self.weight.reshape(shape))


def bumps(geometry: Geometry, length: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the cell, the tile and the weight wherever a tile has a cell, in the order of tiles.

    A `length` of zero gives each cell a tile of its own, and an infinite one gives one tile.
    """
    inside = geometry.active.any(0).nonzero()[:, 0]
    if not 0 < length < math.inf:
        tile = torch.arange(len(inside), device=inside.device) * (length == 0)
        return inside, tile, torch.ones(len(inside), device=inside.device)

    radius, points = RADIUS_PER_LENGTH * length, geometry.points[inside].cpu().double().numpy()
    tree, covered, centres = KDTree(points), np.zeros(len(points), bool), []
    for cell in np.random.default_rng(0).permutation(len(points)).tolist():
        if not covered[cell]:
            covered[tree.query_ball_point(points[cell], COVERED * radius)] = True
            centres.append(cell)
    # Neighbouring tiles get neighbouring numbers, and so lie close together in memory.
    pairs = KDTree(points[np.sort(centres)]).sparse_distance_matrix(
        tree, radius, output_type="ndarray"
    )
    pairs = pairs[np.argsort(pairs["i"] * len(points) + pairs["j"])]
    weight = (1 - (pairs["v"] / radius) ** 2) ** 2
    weight /= np.bincount(pairs["j"], weight**2)[pairs["j"]] ** 0.5
    cell, tile, weight = (
        torch.tensor(np.ascontiguousarray(a), device=inside.device)
        for a in (pairs["j"], pairs["i"], weight)
    )
    return inside[cell], tile, weight.float()


def tile(geometry: Geometry, length: float) -> Tiling:
    """Cover the domain with tiles whose taper has about this `length`, which may be infinite."""
    cell, number, weight = bumps(geometry, length)
    sizes = number.bincount().tolist()
    cells = pad_sequence(list(cell.split(sizes)), batch_first=True, padding_value=int(cell[0]))
    weight = pad_sequence(list(weight.split(sizes)), batch_first=True)
    return Tiling(geometry.elements(cells), weight.repeat(1, geometry.variables))

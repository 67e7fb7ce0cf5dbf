"""Overlapping tiles, which localise a covariance without forming it.

With weights whose squares sum to one in every cell, sum_j W_j C W_j is C tapered by distance: it
keeps the variances, stays positive semi-definite, and vanishes beyond two radii.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xguard.priors.geometry import Geometry

RADIUS_PER_LENGTH = 1.8  # tiles of this radius taper about like a Gaussian of length one


@dataclass(frozen=True)
class Tiling:
    """State indices and weights, both (tiles, size). Padding has weight zero."""

    index: Tensor
    weight: Tensor

    def by_variable(self, variables: int) -> "Tiling":
        shape = variables * len(self.index), -1
        return Tiling(self.index.view(shape), self.weight.reshape(shape))


def tile(geometry: Geometry, length: float) -> Tiling:
    """Tiles over the domain whose taper has about this length scale, which may be infinite."""
    inside = geometry.active.any(0).nonzero()[:, 0]
    if math.isinf(length):
        index = geometry.elements(inside)[None]
        return Tiling(index, torch.ones(index.shape, device=index.device))

    radius, points = RADIUS_PER_LENGTH * length, geometry.points[inside]
    uncovered = torch.full_like(points[:, 0], math.inf)
    total = torch.zeros(geometry.cells, device=points.device)
    members, bumps = [], []
    while float(uncovered.max()) > 0.6:  # the next centre is the cell farthest from all others
        distance = (points - points[uncovered.argmax()]).norm(dim=1) / radius
        uncovered = torch.minimum(uncovered, distance)
        near = distance < 1
        members.append(inside[near])
        bumps.append((1 - distance[near] ** 2) ** 2)
        total[members[-1]] += bumps[-1] ** 2
    cells = pad_sequence(members, batch_first=True, padding_value=int(inside[0]))
    weight = pad_sequence(bumps, batch_first=True) / total[cells].sqrt()
    return Tiling(geometry.elements(cells), weight.repeat(1, geometry.variables))

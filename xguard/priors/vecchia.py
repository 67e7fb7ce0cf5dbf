"""Vecchia's (1988) approximation: each value is regressed on a few neighbours that come before it.

Places are taken in random order, so early ones have distant neighbours and carry the large scales
(Guinness, 2018). The cost is linear in the number of places, however many of them are seen.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from xguard.grid.geometry import nearest
from xguard.priors.frames import pieces

EARLIER, NEAREST_SEEN = 12, 8  # A place has this many neighbours of each kind.
# Places are drawn together in batches, each of which adds this share to those before it.
GROWTH = 0.15

Kernel = Callable[[Tensor], Tensor]
"""A function from the numbers of places (..., count) to their covariance matrices."""


@dataclass(frozen=True)
class Regressions:
    """The value at each of `places` is `weights` times those at its `neighbours`, plus noise.

    The noise is independent, with the standard `deviation`.
    """

    places: Tensor
    neighbours: Tensor
    weights: Tensor
    deviation: Tensor

    @classmethod
    def of(cls, kernel: Kernel, places: Tensor, neighbours: Tensor) -> Regressions:
        """Regress each of `places` on its `neighbours`, of which those that are -1 are absent."""
        index = torch.cat([neighbours, places[:, None]], 1)
        weights, deviation = torch.empty(neighbours.shape), torch.empty(len(places))
        # Small pieces stay in the processor's cache while the kernel's terms are added up.
        for rows in pieces(torch.arange(len(places)), 64 * index.shape[1] ** 2):
            real = index[rows] >= 0
            covariance = kernel(index[rows].where(real, places[rows, None]))
            covariance *= real[:, :, None] & real[:, None]
            covariance.diagonal(dim1=1, dim2=2).add_(~real)
            root = torch.linalg.cholesky(covariance)
            solved = torch.linalg.solve_triangular(
                root[:, :-1, :-1], root[:, -1:, :-1], upper=False, left=False
            )
            weights[rows], deviation[rows] = solved[:, 0].float(), root[:, -1, -1].float()
        return cls(places, neighbours.clamp_min(0), weights, deviation)

    def mean(self, values: Tensor, rows: slice = slice(None)) -> Tensor:
        """Predict these `rows` of the places from `values` (all places, fields)."""
        weights = self.weights[rows].to(values.dtype)
        return F.embedding_bag(
            self.neighbours[rows], values, mode="sum", per_sample_weights=weights
        )

    def whitened(self, values: Tensor) -> Tensor:
        return (values[self.places] - self.mean(values)) / self.deviation[:, None]


class Vecchia:
    """An order of the `points` (places, d), with the `earlier` neighbours of each, or else -1."""

    def __init__(self, points: Tensor) -> None:
        self.points, count = points, len(points)
        self.order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        self.ends = [1]
        while self.ends[-1] < count:
            self.ends.append(min(count, math.ceil(self.ends[-1] * (1 + GROWTH))))
        self.earlier = torch.full((count, EARLIER), -1)
        for first, stop in pairwise(self.ends):
            own = self.order[first:stop]
            self.earlier[own] = nearest(points, self.order[:first], own, EARLIER)

    def among_seen(self, kernel: Kernel, seen: Tensor, most: int) -> Regressions:
        """Regress at `most` so many of the `seen` places on earlier ones that are seen too."""
        places = self.order[seen[self.order]]
        places = places[:: max(1, math.ceil(len(places) / most))]
        earlier = self.earlier[places]
        return Regressions.of(kernel, places, earlier.where(seen[earlier], -1))

    def of_holes(
        self,
        kernel: Kernel,
        seen: Tensor,
        holes: Tensor,
        count: int = NEAREST_SEEN,
        drawn: Tensor | None = None,
    ) -> Regressions:
        """Regress each of the `holes` on earlier places, and on the `count` nearest seen ones.

        By default only the holes are `drawn`, and other places are left out.
        """
        places = self.order[holes[self.order]]
        earlier = self.earlier[places]
        near = nearest(self.points, seen.nonzero()[:, 0], places, count)
        repeated = (near[:, :, None] == earlier[:, None]).any(2)
        neighbours = (
            earlier.where((seen | (holes if drawn is None else drawn))[earlier], -1),
            near.where(~repeated, -1),
        )
        return Regressions.of(kernel, places, torch.cat(neighbours, 1))

    def fill(self, holes: Regressions, values: Tensor, noise: Tensor | None = None) -> None:
        """Draw the `holes` of `values` (places, fields) in place. No `noise` gives their mean."""
        position = self.order.argsort()[holes.places]
        stops = torch.searchsorted(position, torch.tensor(self.ends)).unique().tolist()
        for rows in map(slice, [0, *stops], stops, strict=False):
            drawn = 0 if noise is None else holes.deviation[rows, None] * noise[rows]
            values[holes.places[rows]] = holes.mean(values, rows) + drawn

"""Where the values of a state lie, as tensors that the priors and the filters can use."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from scipy.spatial import KDTree
from torch import Tensor, nn


class Geometry(nn.Module):
    """A logically rectangular grid. A line has one row, and so has a mesh.

    `points` (cells, d) places the cells so that straight distances between them are meaningful:
    on a sphere for a map, on a circle for an axis that wraps. `active` (variables, cells) is False
    outside the domain and for constants. A mesh has `adjacent` (3, 3, cells), each cell's
    neighbour one step to the south or north and to the west or east.
    """

    adjacent: Tensor | None

    levels: Sequence[int] = ()
    """How many consecutive rows of `active` belong to each of the user's variables, if known."""

    def __init__(
        self,
        shape: Sequence[int],
        periodic: Sequence[bool],
        points: Tensor,
        active: Tensor,
        adjacent: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.shape = (shape[0], shape[1])
        self.periodic = (periodic[0], periodic[1])
        self.points = nn.Buffer(points)
        self.active = nn.Buffer(active)
        self.register_buffer("adjacent", adjacent)
        self.variables, self.cells = active.shape
        self.size = self.variables * self.cells

    @cached_property
    def extent(self) -> float:
        """The diagonal of the box round the grid."""
        return float((self.points.amax(0) - self.points.amin(0)).norm())

    @cached_property
    def spacing(self) -> float:
        """The typical distance between neighbours, along the coarser axis."""
        mesh = self.points.view(*self.shape, -1)
        steps = [mesh.diff(dim=axis).norm(dim=-1) for axis in (0, 1)]
        if self.adjacent is not None:
            steps = list((self.points[self.adjacent[[1, 2], [2, 1]]] - self.points).norm(dim=-1))
        return max(float(step[step > 0].median()) for step in steps if bool(step.any()))

    @property
    def sides(self) -> tuple[int, int]:
        """The number of cells along each axis. A mesh is taken for a square."""
        return self.shape if self.adjacent is None else (math.isqrt(self.cells) + 1,) * 2

    @cached_property
    def polar(self) -> bool:
        """Whether the rows go round a globe, and the first and the last lie next to its poles."""
        rows, columns = self.shape
        if self.periodic != (False, True) or columns % 2 or rows < 2:
            return False
        mesh = self.points.view(rows, columns, -1)
        across = (mesh[[0, -1], 0] - mesh[[0, -1], columns // 2]).norm(dim=1)
        return bool((across < 2.5 * (mesh[[0, -1], 0] - mesh[[1, -2], 0]).norm(dim=1)).all())

    def areas(self) -> Tensor:
        """Return the area of each cell of a map, with a mean of one."""
        slopes = torch.gradient(self.points.view(*self.shape, -1), dim=(0, 1))
        areas = (slopes[0].norm(dim=-1) * slopes[1].norm(dim=-1)).flatten()
        return areas / areas.mean()

    def lengths(self, ratio: float) -> list[float]:
        """Return candidate length scales: infinite, then from the extent down to the spacing."""
        count = int(math.log(self.extent / self.spacing, ratio)) + 1
        return [math.inf, *(self.extent / ratio**k for k in range(count))]

    def neighbours(self, offsets: Tensor) -> Tensor:
        """Return the cell at each (row, column) offset from every cell, as (cells, offsets)."""
        if self.adjacent is not None:
            cells, left = torch.arange(self.cells)[:, None].expand(-1, len(offsets)), offsets
            while bool(left.any()):
                cells, left = self.adjacent[*(1 + left.sign()).T, cells], left - left.sign()
            return cells.long()
        moved = []
        for axis, size in enumerate(self.shape):
            index = torch.arange(size)[:, None] + offsets[:, axis]
            moved.append(index % size if self.periodic[axis] else index.clamp(0, size - 1))
        return (moved[0][:, None] * self.shape[1] + moved[1][None]).flatten(0, 1)

    def some_cells(self, count: int) -> Tensor:
        """Make a fixed, scattered choice of cells inside the domain."""
        inside = self.active.any(0).nonzero()[:, 0]
        order = torch.randperm(len(inside), generator=torch.Generator().manual_seed(0))
        return inside[order[:count].to(inside.device)].sort().values

    def elements(self, cells: Tensor) -> Tensor:
        """Index all variables at `cells` (..., k) in a state, as (..., variables * k)."""
        return torch.cat([cells + v * self.cells for v in range(self.variables)], -1)


def nearest(points: Tensor, among: Tensor, places: Tensor, count: int) -> Tensor:
    """Return the `count` indices `among` those given that lie nearest each of `places`, or -1."""
    found = KDTree(points[among], balanced_tree=False).query(points[places], count)[1]
    return torch.cat([among, among.new_full((1,), -1)])[torch.from_numpy(found)]

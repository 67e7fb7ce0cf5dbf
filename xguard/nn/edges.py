"""What lies beyond the edges of a grid: its other side, the far side of a pole, or nothing."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

Edge = Literal["open", "periodic", "polar"]
Edges = tuple[Edge, Edge]


def edges_of(periodic: Sequence[bool], *, polar: bool = False) -> Edges:
    rows: Edge = "polar" if polar else "periodic" if periodic[0] else "open"
    return rows, "periodic" if periodic[1] else "open"


def continued(fields: Tensor, axis: int, edge: Edge, before: int, after: int) -> Tensor:
    """Add cells at both ends of `axis`, which is -2 or -1. An open edge is a mirror."""
    size = fields.shape[axis]
    if edge == "periodic":
        ends = fields.narrow(axis, size - before, before), fields.narrow(axis, 0, after)
    else:
        first, last = fields.narrow(axis, 0, before), fields.narrow(axis, size - after, after)
        ends = first.flip(axis), last.flip(axis)
    if edge == "polar":  # A path over the pole comes down on the opposite meridian.
        half = fields.shape[-1] // 2
        ends = ends[0].roll(half, -1), ends[1].roll(half, -1)
    return torch.cat([ends[0], fields, ends[1]], axis)


class Convolution(nn.Conv2d):
    """A size-keeping convolution that reaches across `edges`, and pads open ones with zeros."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        shape: tuple[int, int],
        periodic: tuple[bool, bool],
        *,
        radius: int,
        dilation: int = 1,
    ) -> None:
        gy, gx = (max(1, min(dilation, size // 2)) for size in shape)
        ry, rx = (min(radius, size // 2) for size in shape)
        super().__init__(inputs, outputs, (2 * ry + 1, 2 * rx + 1), dilation=(gy, gx))
        self.reach, self.edges = (ry * gy, rx * gx), edges_of(periodic)

    def forward(self, input: Tensor) -> Tensor:
        zeros = [0, 0]
        for axis in (-2, -1):
            if self.edges[axis] == "open":
                zeros[axis] = self.reach[axis]
            elif pad := self.reach[axis]:
                input = continued(input, axis, self.edges[axis], pad, pad)
        input = input.contiguous(memory_format=torch.channels_last)
        return nn.functional.conv2d(input, self.weight, self.bias, 1, zeros, self.dilation)


def set_edges(network: nn.Module, edges: Edges) -> None:
    """Give these `edges` to all the parts of `network` that have any."""
    for part in network.modules():
        if hasattr(part, "edges"):
            part.edges = edges  # type: ignore[assignment]

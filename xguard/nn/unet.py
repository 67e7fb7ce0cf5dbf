"""The default network of a map: a U-Net of gated residual blocks."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xguard.nn.edges import Convolution
from xguard.nn.gated import bounded, halves
from xguard.nn.network import NETWORKS, Network

# Each level has half the resolution of the one before, and this multiple of the first's channels.
WIDENING = (1, 1.5, 2, 2.5, 3)
SMALLEST_SIDE = 4


class GatedBlock(nn.Module):
    """Adds silu(u) · v, where u and v are convolutions. The product suits a flow's own terms."""

    def __init__(
        self, width: int, conditions: int, shape: tuple[int, int], periodic: tuple[bool, bool]
    ) -> None:
        super().__init__()
        self.gate = Convolution(width, 2 * width, shape, periodic, radius=1)
        self.shift = nn.Linear(conditions, 2 * width, bias=False) if conditions else None
        self.mix = nn.Conv2d(width, width, 1)

    def forward(self, hidden: Tensor, conditions: Tensor) -> Tensor:
        both = self.gate(bounded(hidden))
        if self.shift:
            both = both + self.shift(conditions)[..., None, None]
        u, v = halves(both)
        return hidden + self.mix(F.silu(u) * v)


@NETWORKS.register("unet")
class UNet(Network):
    """Each level has `depth` blocks on the way down and on the way up, but the finest only up."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        conditions: int,
        shape: tuple[int, int],
        periodic: tuple[bool, bool],
        *,
        width: int,
        depth: int,
    ) -> None:
        super().__init__(inputs, outputs, conditions, shape, periodic, width=width, depth=depth)
        shapes = [shape]
        while len(shapes) < len(WIDENING) and _side(shapes[-1]) >= 2 * SMALLEST_SIDE:
            shapes.append((-(-shapes[-1][0] // 2), -(-shapes[-1][1] // 2)))
        widths = [round(width * factor) for factor in WIDENING[: len(shapes)]]

        def blocks(level: int) -> nn.ModuleList:
            return nn.ModuleList(
                GatedBlock(widths[level], conditions, shapes[level], periodic) for _ in range(depth)
            )

        self.first = Convolution(inputs, width, shape, periodic, radius=1)
        self.shrinks = nn.ModuleList(nn.Conv2d(a, b, 2, 2) for a, b in pairwise(widths))
        self.downs = nn.ModuleList(map(blocks, range(1, len(shapes) - 1)))
        self.ups = nn.ModuleList(map(blocks, range(len(shapes))))
        self.grows = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in pairwise(widths))
        self.last = Convolution(width, outputs, shape, periodic, radius=1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    @torch.no_grad()
    def start_nonlinear(self, inputs: int) -> None:
        self.first.weight[:, :inputs] *= 6

    def forward(self, fields: Tensor, conditions: Tensor) -> Tensor:
        def through(blocks: nn.Module, hidden: Tensor) -> Tensor:
            for block in blocks.children():
                hidden = block(hidden, conditions)
            return hidden

        skips = [self.first(fields)]
        for level, shrink in enumerate(self.shrinks):
            rows, columns = skips[-1].shape[2:]
            odd = (0, columns % 2, 0, rows % 2)
            hidden = shrink(F.pad(skips[-1], odd, "replicate") if any(odd) else skips[-1])
            skips.append(through(self.downs[level], hidden) if level < len(self.downs) else hidden)
        hidden = through(self.ups[-1], skips.pop())
        for level, skip in reversed(list(enumerate(skips))):
            grown = self.grows[level](hidden)[..., : skip.shape[2], : skip.shape[3]]
            hidden = through(self.ups[level], skip + grown)
        return self.last(hidden)


def _side(shape: tuple[int, int]) -> int:
    """Return the shorter side of a map, or the length of a line."""
    return min(shape) if min(shape) > 1 else max(shape)

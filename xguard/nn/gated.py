"""The default network of a line: residual convolutions with multiplicative gates."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xguard.nn.edges import Convolution
from xguard.nn.network import NETWORKS, Network

# Inputs are clipped at this many standard deviations, so that a wild value cannot spread.
INPUT_LIMIT = 8.0
HIDDEN_LIMIT = 2.0  # A block sees hidden values whose RMS over channels is at most this.


def bounded(hidden: Tensor) -> Tensor:
    """Scale down the cells whose hidden values are large.

    Without this, gated blocks form a polynomial of high degree, and one unusual frame blows up a
    forecast. Normalising every size would also do, but costs precision.
    """
    size = hidden.square().mean(1, keepdim=True) / HIDDEN_LIMIT**2
    return hidden * size.clamp_min(1).rsqrt()


def halves(both: Tensor) -> list[Tensor]:
    """Copy out the two halves of the channels. On a CPU, silu is far slower for a mere slice."""
    return [half.contiguous(memory_format=torch.channels_last) for half in both.chunk(2, 1)]


@NETWORKS.register("gated")
class GatedNetwork(Network):
    """Wide linear filters in and out, with gated residual blocks g(u) · v between.

    Each gate g starts as linear, which suits the quadratic terms of a flow, and can bend to silu.
    """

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
        line = min(shape) == 1
        radius = 6 if line else 2
        self.first = Convolution(inputs, width, shape, periodic, radius=radius)
        # On a map, wide filters cost too much, so the blocks dilate to see as far.
        self.gates = nn.ModuleList(
            Convolution(
                width, 2 * width, shape, periodic, radius=1, dilation=1 if line else 2 ** (i % 4)
            )
            for i in range(depth)
        )
        self.bends = nn.Parameter(torch.zeros(depth * width))
        self.mixes = nn.ModuleList(nn.Conv2d(width, width, 1) for _ in range(depth))
        self.last = Convolution(width, outputs, shape, periodic, radius=radius)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)
        self.embedding = (
            nn.Sequential(
                nn.Linear(conditions, width), nn.SiLU(), nn.Linear(width, 2 * width * depth)
            )
            if conditions
            else None
        )

    @torch.no_grad()
    def start_nonlinear(self, inputs: int) -> None:
        """Start with gates that are far from linear in the first `inputs` fields.

        What separates two branches is odd and of third order. From linear gates, training can sit
        on a plateau for thousands of steps before it finds that.
        """
        self.bends.fill_(1)
        self.first.weight[:, :inputs] *= 6
        for layer in (*self.gates, *self.mixes):
            layer.get_parameter("weight").mul_(2)

    def forward(self, fields: Tensor, conditions: Tensor) -> Tensor:
        hidden = self.first(fields.clamp(-INPUT_LIMIT, INPUT_LIMIT))
        bends, shifts = self.bends.view(len(self.gates), -1, 1, 1), None
        if self.embedding is not None:
            shifts = self.embedding(conditions)[..., None, None].chunk(len(self.gates), 1)
        for i, (gate, mix) in enumerate(zip(self.gates, self.mixes, strict=True)):
            both = gate(bounded(hidden))
            both = both if shifts is None else both + shifts[i]
            u, v = halves(both)
            hidden = hidden + mix(torch.lerp(u / 2, F.silu(u), bends[i]) * v)
        return self.last(hidden)

"""Autoencoders, which turn a state into far fewer numbers on a coarser grid, and back."""

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xguard.arguments import whole_number
from xguard.grid.geometry import Geometry
from xguard.nn.gated import GatedNetwork


@dataclass(frozen=True)
class Latent:
    """The size of an autoencoder that `fit` trains.

    Each latent cell stands for `factor` cells along each axis, and has `channels` numbers for each
    of the grid's fields. `width` and `depth` are those of the encoder and of the decoder.
    """

    factor: int = 4
    channels: int = 4
    width: int = 32
    depth: int = 2

    def __post_init__(self) -> None:
        for name, least in (("factor", 2), ("channels", 1), ("width", 2), ("depth", 1)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))


class Codec(nn.Module, ABC):
    """A map between anomalies (batch, state) and codes (batch, channels, rows, columns).

    `phase` (1 or batch, 2) is that of the frames. `periodic` says which axes of the codes wrap.
    """

    periodic: tuple[bool, bool]

    @abstractmethod
    def encode(self, states: Tensor, phase: Tensor) -> Tensor: ...

    @abstractmethod
    def decode(self, codes: Tensor, phase: Tensor) -> Tensor: ...

    @abstractmethod
    def header(self) -> dict[str, Any]:
        """Return what a model file needs, beside the weights, to build this codec again."""

    @property
    def code(self) -> str:
        """See `Prior.code`."""
        return ""


class Autoencoder(Codec):
    """The principal components of small patches, with learned corrections from their neighbours.

    All of its work is done on the coarse grid. `patterns` (patch values, channels) holds the
    components, and `strength` their standard deviations.
    """

    def __init__(self, geometry: Geometry, size: Latent) -> None:
        super().__init__()
        self.size = size
        self.fine, self.variables = geometry.shape, geometry.variables
        self.patch = [size.factor if length > 1 else 1 for length in self.fine]
        rows, columns = (-(-n // p) for n, p in zip(self.fine, self.patch, strict=True))
        self.coarse = rows, columns
        if size.channels > math.prod(self.patch) or max(self.coarse) < 2:
            raise ValueError(
                f"{size} does not shrink a grid of {' x '.join(map(str, self.fine))} to a smaller "
                "one. Give fewer channels, or another factor."
            )
        whole = [n % p == 0 for n, p in zip(self.fine, self.patch, strict=True)]
        self.periodic = geometry.periodic[0] and whole[0], geometry.periodic[1] and whole[1]
        values, channels = self.variables * math.prod(self.patch), self.variables * size.channels
        self.patterns: Tensor = nn.Buffer(torch.eye(values, channels))
        self.strength: Tensor = nn.Buffer(torch.ones(channels, 1, 1))
        self.active = nn.Buffer(geometry.active.flatten(), persistent=False)
        self.encoder, self.decoder = (
            GatedNetwork(*sizes, 0, self.coarse, self.periodic, width=size.width, depth=size.depth)
            for sizes in ((values, channels), (channels, values))
        )

    def measure(self, states: Tensor) -> None:
        """Set the principal components from a sample of `states` (batch, state)."""
        samples = self._patches(states).movedim(1, 0).flatten(1).double()
        variances, patterns = torch.linalg.eigh(samples @ samples.T / samples.shape[1])
        leading = patterns.flip(1)[:, : len(self.strength)]
        leading = leading * leading.gather(0, leading.abs().argmax(0)[None]).sign()
        # They are contiguous, as they are when loaded, so that sums round alike.
        self.patterns = leading.float().contiguous()
        sizes = variances.flip(0)[: len(self.strength)].clamp_min(1e-8).sqrt()
        self.strength = sizes.float().view(-1, 1, 1)

    def header(self) -> dict[str, Any]:
        return {"latent": asdict(self.size)}

    def _patches(self, states: Tensor) -> Tensor:
        (rows, columns), (height, width) = self.coarse, self.patch
        padding = 0, columns * width - self.fine[1], 0, rows * height - self.fine[0]
        fields = F.pad(states.unflatten(1, (-1, *self.fine)), padding)
        patches = fields.reshape(len(states), -1, rows, height, columns, width)
        return patches.permute(0, 1, 3, 5, 2, 4).flatten(1, 3)

    def encode(self, states: Tensor, phase: Tensor) -> Tensor:
        patches = self._patches(states)
        leading = torch.einsum("bvyx,vc->bcyx", patches, self.patterns) / self.strength
        return leading + self.encoder(patches, phase)

    def decode(self, codes: Tensor, phase: Tensor) -> Tensor:
        patches = torch.einsum("bcyx,vc->bvyx", codes * self.strength, self.patterns)
        patches = (patches + self.decoder(codes, phase)).unflatten(1, (-1, *self.patch))
        fields = patches.permute(0, 1, 4, 2, 5, 3).flatten(4).flatten(2, 3)
        return fields[..., : self.fine[0], : self.fine[1]].flatten(1) * self.active

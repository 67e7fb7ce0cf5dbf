"""A spatial covariance as an operator, F Fᵀ with a block-sparse factor F."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xguard.priors.storage import section

# One product takes tiles of about this many values, so that they stay in a processor's cache.
GROUP_VALUES = 2**21

Normal = Callable[[int], Tensor]
"""A source of fresh standard normal numbers, which gives (members, count) for a count."""


class Patches(nn.Module):
    """Columns of F: `factor` (tiles, size, rank) on the state elements `index` (tiles, size)."""

    def __init__(self, index: Tensor, factor: Tensor, *, saved: bool = True) -> None:
        super().__init__()
        self.index = nn.Buffer(index, persistent=saved)
        # The factor is contiguous, as it is when loaded, so that sums round alike.
        self.factor = nn.Buffer(factor.contiguous(), persistent=saved)
        self.columns = factor.shape[0] * factor.shape[2]

    def project(self, states: Tensor) -> Tensor:
        """Return Fᵀ v, from (batch, state) to (batch, columns)."""
        table = states.T.contiguous()
        parts = [
            self.factor[tiles].mT @ F.embedding(self.index[tiles], table)
            for tiles in self._groups(len(states))
        ]
        return torch.cat(parts).flatten(0, 1).T

    def expand(self, coefficients: Tensor, size: int) -> Tensor:
        """Return F c, from (batch, columns) to (batch, size)."""
        total = coefficients.new_zeros(size, len(coefficients))
        by_tile = coefficients.T.unflatten(0, (len(self.factor), -1))
        for tiles in self._groups(len(coefficients)):
            local = self.factor[tiles] @ by_tile[tiles]
            total.index_add_(0, self.index[tiles].flatten(), local.flatten(0, 1))
        return total.T

    def _groups(self, batch: int) -> list[slice]:
        most = max(1, GROUP_VALUES // max(1, batch * self.index.shape[1]))
        return [slice(first, first + most) for first in range(0, len(self.index), most)]

    def scaled(self, factor: Tensor) -> "Patches":
        return Patches(self.index, self.factor * factor[self.index][..., None])


class Circulant(Patches):
    """One tile, whose factor convolves with `kernel` (variables, variables, rows, columns).

    Its rows are then multiplied by `scale` (state,). Only those two need saving.
    """

    def __init__(self, kernel: Tensor, scale: Tensor) -> None:
        rows, columns = kernel.shape[2:]
        index = torch.arange(len(scale), device=scale.device)
        y, x = index[: rows * columns] // columns, index[: rows * columns] % columns
        whole = kernel[..., (y[:, None] - y) % rows, (x[:, None] - x) % columns]
        factor = whole.transpose(1, 2).reshape(len(scale), -1) * scale[:, None]
        super().__init__(index[None], factor[None], saved=False)
        self.kernel, self.scale = nn.Buffer(kernel), nn.Buffer(scale)

    def scaled(self, factor: Tensor) -> "Circulant":
        return Circulant(self.kernel, self.scale * factor)


class Covariance(nn.Module):
    """A sum of patches. `nugget` (state,) is the standard deviation of white noise on top."""

    def __init__(self, patches: Sequence[Patches], nugget: Tensor) -> None:
        super().__init__()
        self.patches = list(patches)
        # Registering the patches makes them move and be saved with this module.
        self.levels = nn.ModuleList(patches)
        self.nugget = nn.Buffer(nugget)
        self.size = len(nugget)
        self.white = bool(nugget.any())

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor]) -> "Covariance":
        """Build a covariance from its `state_dict`."""
        count = sum(name.endswith((".factor", ".kernel")) for name in tensors)
        parts = (section(tensors, f"levels.{i}") for i in range(count))
        levels = [
            Circulant(**own) if "kernel" in own else Patches(own["index"], own["factor"])
            for own in parts
        ]
        return cls(levels, tensors["nugget"])

    def forward(self, states: Tensor) -> Tensor:
        """Multiply `states` (batch, state) by the covariance."""
        product = states * self.nugget**2
        for level in self.patches:
            product = product + level.expand(level.project(states), self.size)
        return product

    def sample(self, normal: Normal) -> Tensor:
        """Draw (members, state) from N(0, F Fᵀ + diag(nugget²))."""
        parts = [level.expand(normal(level.columns), self.size) for level in self.patches]
        if self.white or not parts:
            parts.append(self.nugget * normal(self.size))
        return sum(parts[1:], parts[0])

    def variance(self) -> Tensor:
        total = self.nugget**2
        for level in self.patches:
            local = torch.linalg.vector_norm(level.factor, dim=-1) ** 2
            total = total.index_add(0, level.index.flatten(), local.flatten())
        return total

    def scaled(self, factor: Tensor) -> "Covariance":
        """Return the covariance of `factor` (state,) times the variable."""
        return Covariance([level.scaled(factor) for level in self.patches], self.nugget * factor)

"""The kinds of columns in a covariance's factor: tiles, convolutions and separable bumps."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

# One product takes tiles of about this many values, so that they stay in a processor's cache.
GROUP_VALUES = 2**17

_inverses, _sorted = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()


class FactorRows(NamedTuple):
    """In a `tile`, the element at a `place` of a list has `weight` times a `row` of `table`."""

    place: Tensor
    tile: Tensor
    weight: Tensor
    row: Tensor
    table: Tensor


class Level(nn.Module, ABC):
    """Some `columns` of F, in tiles that each touch a part of the state."""

    columns: int

    @abstractmethod
    def project(self, table: Tensor) -> Tensor:
        """Return Fᵀ v, from (state, batch) to (columns, batch)."""

    @abstractmethod
    def expand(self, coefficients: Tensor, total: Tensor) -> None:
        """Add F c to `total` (state, batch), for the `coefficients` (columns, batch)."""

    @abstractmethod
    def variance(self, size: int) -> Tensor: ...

    @abstractmethod
    def scaled(self, factor: Tensor) -> Level: ...

    @abstractmethod
    def rows(self, elements: Tensor, size: int) -> FactorRows:
        """Return the rows of F at these `elements`, in each tile that touches them."""


class Patches(Level):
    """Columns of F: `factor` (tiles, size, rank) on the state elements `index` (tiles, size)."""

    tiles: Tensor  # Those that `Covariance.observed` makes say which tiles they come from.

    def __init__(self, index: Tensor, factor: Tensor, *, saved: bool = True) -> None:
        super().__init__()
        self.index = nn.Buffer(index, persistent=saved)
        # The factor is contiguous, as it is when loaded, so that sums round alike.
        self.factor = nn.Buffer(factor.contiguous(), persistent=saved)
        self.columns = factor.shape[0] * factor.shape[2]

    def project(self, table: Tensor) -> Tensor:
        parts = [
            self.factor[tiles].to(table).mT @ F.embedding(self.index[tiles], table)
            for tiles in self._groups(table.shape[1])
        ]
        return torch.cat(parts).flatten(0, 1)

    def expand(self, coefficients: Tensor, total: Tensor) -> None:
        by_tile = coefficients.unflatten(0, (len(self.factor), -1))
        for tiles in self._groups(total.shape[1]):
            local = self.factor[tiles].to(total) @ by_tile[tiles]
            total.index_add_(0, self.index[tiles].flatten(), local.flatten(0, 1))

    def _groups(self, batch: int) -> list[slice]:
        most = max(1, GROUP_VALUES // max(1, batch * self.index.shape[1]))
        return [slice(first, first + most) for first in range(0, len(self.index), most)]

    def scaled(self, factor: Tensor) -> Patches:
        return Patches(self.index, self.factor * factor[self.index][..., None])

    def variance(self, size: int) -> Tensor:
        local = torch.linalg.vector_norm(self.factor, dim=-1).flatten() ** 2
        return local.new_zeros(size).index_add_(0, self.index.flatten(), local)

    def rows(self, elements: Tensor, size: int) -> FactorRows:
        table = self.factor.flatten(0, 1)

        def real() -> Tensor:
            # Padding repeats one element, and would make each tile look as if it were seen there.
            return self.index.flatten().where(torch.linalg.vector_norm(table, dim=1) > 0, size)

        slot, place = _matches(self.factor, real, elements, size)
        return FactorRows(
            place, slot // self.index.shape[1], table.new_ones(len(slot)), slot, table
        )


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

    def scaled(self, factor: Tensor) -> Circulant:
        return Circulant(self.kernel, self.scale * factor)


class FourierCirculant(Level):
    """The factor of a `Circulant`, applied by FFT and never formed.

    `response` (variables, variables, rows, columns) is its kernel.
    """

    def __init__(self, response: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.response, self.scale = nn.Buffer(response.contiguous()), nn.Buffer(scale)
        self.columns = len(scale)

    def _convolved(self, table: Tensor, *, adjoint: bool) -> Tensor:
        shape, spectrum = self.response.shape[2:], torch.fft.rfft2(self.response)
        spectrum = spectrum.conj().transpose(0, 1) if adjoint else spectrum
        fields = torch.fft.rfft2(table.T.reshape(-1, 1, len(spectrum), *shape))
        return torch.fft.irfft2((spectrum * fields).sum(2), shape).flatten(1).T

    def project(self, table: Tensor) -> Tensor:
        return self._convolved(table * self.scale[:, None], adjoint=True)

    def expand(self, coefficients: Tensor, total: Tensor) -> None:
        total.addcmul_(self._convolved(coefficients, adjoint=False), self.scale[:, None])

    def variance(self, size: int) -> Tensor:
        by_variable = self.response.square().sum((1, 2, 3))
        return by_variable.repeat_interleave(size // len(by_variable)) * self.scale**2

    def scaled(self, factor: Tensor) -> FourierCirculant:
        return FourierCirculant(self.response, self.scale * factor)

    def rows(self, elements: Tensor, size: int) -> FactorRows:
        distinct, row = elements.unique(return_inverse=True)
        table = self.project(F.one_hot(distinct, size).T.to(self.scale)).T
        place = torch.arange(len(row), device=row.device)
        return FactorRows(place, torch.zeros_like(place), table.new_ones(len(row)), row, table)


class Separable(Level):
    """F = diag(`scale`) (M ⊗ W), in which variables are related in the same way everywhere.

    M is `mixing` (variables, rank). W (cells, tiles) is sparse, with `weight` at (`cell`, `tile`).
    """

    def __init__(
        self, cell: Tensor, tile: Tensor, weight: Tensor, mixing: Tensor, scale: Tensor
    ) -> None:
        super().__init__()
        self.cell, self.tile, self.weight = nn.Buffer(cell), nn.Buffer(tile), nn.Buffer(weight)
        self.mixing, self.scale = nn.Buffer(mixing.contiguous()), nn.Buffer(scale)
        self.cells, self.tiles = len(scale) // len(mixing), int(tile.max()) + 1
        self.columns = self.tiles * mixing.shape[1]

    def project(self, table: Tensor) -> Tensor:
        fields = (table * self.scale[:, None]).view(len(self.mixing), self.cells, -1)
        sums = _sparse_matrix(self.tile, self.cell, self.weight, self.tiles)(fields)
        return (
            (self.mixing.T @ sums.flatten(1))
            .view(-1, *sums.shape[1:])
            .transpose(0, 1)
            .flatten(0, 1)
        )

    def expand(self, coefficients: Tensor, total: Tensor) -> None:
        by_mode = coefficients.unflatten(0, (self.tiles, -1)).transpose(0, 1)
        mixed = (self.mixing @ by_mode.flatten(1)).view(len(self.mixing), self.tiles, -1)
        fields = _sparse_matrix(self.cell, self.tile, self.weight, self.cells)(mixed)
        total.addcmul_(fields.flatten(0, 1), self.scale[:, None])

    def variance(self, size: int) -> Tensor:
        local = self.weight.new_zeros(self.cells).index_add_(0, self.cell, self.weight**2)
        return torch.outer(self.mixing.square().sum(1), local).flatten() * self.scale**2

    def scaled(self, factor: Tensor) -> Separable:
        return Separable(self.cell, self.tile, self.weight, self.mixing, self.scale * factor)

    def rows(self, elements: Tensor, size: int) -> FactorRows:
        entry, place = _matches(self.cell, self.cell.clone, elements % self.cells, self.cells)
        weight, variable = (
            self.weight[entry] * self.scale[elements[place]],
            elements[place] // self.cells,
        )
        return FactorRows(place, self.tile[entry], weight, variable, self.mixing)


def _matches(
    owner: Tensor, values: Callable[[], Tensor], wanted: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """Find all positions (i, j) with values()[i] == wanted[j], which are all below `size`.

    The values are sorted once, and kept for as long as their `owner` lives.
    """
    if owner not in _inverses:
        counts = torch.bincount(given := values(), minlength=size + 1)
        _inverses[owner] = given.argsort(stable=True), counts, counts.cumsum(0) - counts
    order, counts, starts = _inverses[owner]
    j = torch.repeat_interleave(repeats := counts[wanted])
    rank = torch.arange(len(j), device=j.device) - (repeats.cumsum(0) - repeats)[j]
    return order[starts[wanted][j] + rank], j


class SparseMatrix:
    """A matrix with `count` rows, and with `weights` at (`rows`, `columns`)."""

    def __init__(self, rows: Tensor, columns: Tensor, weights: Tensor, count: int) -> None:
        rows, order = rows.sort(stable=True)
        self.starts = torch.searchsorted(rows, torch.arange(count, device=rows.device))
        self.columns, self.weights = columns[order], weights[order]

    def __call__(self, table: Tensor) -> Tensor:
        """Multiply `table`, or each of a stack of them."""
        if table.ndim > 2:
            return torch.stack([self(own) for own in table])
        weights = self.weights.to(table)
        return F.embedding_bag(
            self.columns, table.contiguous(), self.starts, mode="sum", per_sample_weights=weights
        )


def _sparse_matrix(rows: Tensor, columns: Tensor, weights: Tensor, count: int) -> SparseMatrix:
    """Sort a level's matrix once, and keep it for as long as its buffer `rows` lives."""
    if rows not in _sorted:
        _sorted[rows] = SparseMatrix(rows, columns, weights, count)
    return _sorted[rows]

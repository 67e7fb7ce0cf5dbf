"""A spatial covariance as an operator, F Fᵀ with a block-sparse factor F."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from xguard.priors.storage import section

# One product takes tiles of about this many values, so that they stay in a processor's cache.
GROUP_VALUES = 2**17
DENSE_LIMIT = 2048  # Up to this many state elements, a covariance is kept whole.
SCATTERING_COST = 100  # Adding to a scattered element costs about this many multiplications.

_latest: WeakKeyDictionary[nn.Module, tuple[tuple[Tensor, ...], "Covariance"]] = WeakKeyDictionary()

_inverses = WeakTensorKeyDictionary()

Normal = Callable[[int], Tensor]
"""A source of fresh standard normal numbers, which gives (members, count) for a count."""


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
    def scaled(self, factor: Tensor) -> "Level": ...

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
            self.factor[tiles].mT @ F.embedding(self.index[tiles], table)
            for tiles in self._groups(table.shape[1])
        ]
        return torch.cat(parts).flatten(0, 1)

    def expand(self, coefficients: Tensor, total: Tensor) -> None:
        by_tile = coefficients.unflatten(0, (len(self.factor), -1))
        for tiles in self._groups(total.shape[1]):
            local = self.factor[tiles] @ by_tile[tiles]
            total.index_add_(0, self.index[tiles].flatten(), local.flatten(0, 1))

    def _groups(self, batch: int) -> list[slice]:
        most = max(1, GROUP_VALUES // max(1, batch * self.index.shape[1]))
        return [slice(first, first + most) for first in range(0, len(self.index), most)]

    def scaled(self, factor: Tensor) -> "Patches":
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

    def scaled(self, factor: Tensor) -> "Circulant":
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

    def scaled(self, factor: Tensor) -> "FourierCirculant":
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
        sums = sparse_product(self.tile, self.cell, self.weight, fields, self.tiles)
        return (
            (self.mixing.T @ sums.flatten(1))
            .view(-1, *sums.shape[1:])
            .transpose(0, 1)
            .flatten(0, 1)
        )

    def expand(self, coefficients: Tensor, total: Tensor) -> None:
        by_mode = coefficients.unflatten(0, (self.tiles, -1)).transpose(0, 1)
        mixed = (self.mixing @ by_mode.flatten(1)).view(len(self.mixing), self.tiles, -1)
        fields = sparse_product(self.cell, self.tile, self.weight, mixed, self.cells)
        total.addcmul_(fields.flatten(0, 1), self.scale[:, None])

    def variance(self, size: int) -> Tensor:
        local = self.weight.new_zeros(self.cells).index_add_(0, self.cell, self.weight**2)
        return torch.outer(self.mixing.square().sum(1), local).flatten() * self.scale**2

    def scaled(self, factor: Tensor) -> "Separable":
        return Separable(self.cell, self.tile, self.weight, self.mixing, self.scale * factor)

    def rows(self, elements: Tensor, size: int) -> FactorRows:
        entry, place = _matches(self.cell, self.cell.clone, elements % self.cells, self.cells)
        weight, variable = (
            self.weight[entry] * self.scale[elements[place]],
            elements[place] // self.cells,
        )
        return FactorRows(place, self.tile[entry], weight, variable, self.mixing)


class Covariance(nn.Module):
    """A sum of levels. `nugget` (state,) is the standard deviation of white noise on top.

    All of it is multiplied by `multiple`, which a filter adapts, and which is never saved.
    """

    multiple = 1.0
    origin: tuple["Covariance", Tensor] | None = None

    def __init__(self, patches: Sequence[Level], nugget: Tensor) -> None:
        super().__init__()
        self.patches = list(patches)
        # Registering the patches makes them move and be saved with this module.
        self.levels = nn.ModuleList(patches)
        self.nugget = nn.Buffer(nugget)
        self.size = len(nugget)
        self.white = bool(nugget.any())
        # Its multiples share this, so that whatever is formed from the factor is formed once.
        self.formed: dict[str, Tensor] = {}

    def _apply(self, *args: Any, **options: Any) -> "Covariance":
        self.formed, self.origin = {}, None  # These would stay behind on another device.
        return super()._apply(*args, **options)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"formed": {}, "origin": None}

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor]) -> "Covariance":
        """Build a covariance from its `state_dict`."""
        kinds = {"factor": Patches, "kernel": Circulant, "mixing": Separable}
        kinds["response"] = FourierCirculant
        levels: list[Level] = []
        while own := section(tensors, f"levels.{len(levels)}"):
            levels.append(next(kind for key, kind in kinds.items() if key in own)(**own))
        return cls(levels, tensors["nugget"])

    def forward(self, states: Tensor) -> Tensor:
        """Multiply `states` (batch, state) by the covariance."""
        table = states.T.contiguous()
        product = table * self.nugget[:, None] ** 2
        for level in self.patches:
            level.expand(level.project(table), product)
        return (self.multiple * product).T.contiguous()

    def sample(self, normal: Normal) -> Tensor:
        """Draw (members, state) from N(0, F Fᵀ + diag(nugget²))."""
        draws = [normal(level.columns) for level in self.patches]
        white = [self.nugget * normal(self.size)] if self.white or not draws else []
        total = white[0].T.contiguous() if white else draws[0].new_zeros(self.size, len(draws[0]))
        for level, own in zip(self.patches, draws, strict=True):
            level.expand(own.T, total)
        return total.T.contiguous().mul_(self.multiple**0.5)

    def variance(self) -> Tensor:
        if "variance" not in self.formed:
            parts = (level.variance(self.size) for level in self.patches)
            self.formed["variance"] = sum(parts, self.nugget**2)
        return self.multiple * self.formed["variance"]

    def scaled(self, factor: Tensor) -> "Covariance":
        """Return the covariance of `factor` (state,) times the variable."""
        factor = factor * self.multiple**0.5
        other = Covariance([level.scaled(factor) for level in self.patches], self.nugget * factor)
        # Scaling a matrix costs far less than forming it from its factor.
        other.origin = (self, factor) if self.is_whole else None
        return other

    def times(self, factor: float) -> "Covariance":
        """Return a multiple of this covariance, without copying its factor."""
        other = copy(self)
        other.multiple = self.multiple * factor
        return other

    @property
    def is_whole(self) -> bool:
        """Whether it is one small tile, as that of a small grid is."""
        first = self.patches[0] if len(self.patches) == 1 else None
        return isinstance(first, Patches) and len(first.index) == 1 and self.size <= DENSE_LIMIT

    def whole(self) -> Patches:
        """Return the only level of a covariance that is kept whole."""
        (level,) = self.patches
        assert isinstance(level, Patches)
        return level

    def observed(self, rows: Tensor, columns: Tensor, weights: Tensor, count: int) -> "Covariance":
        """Return the covariance of A x, if A has `count` rows and `weights` at (`rows`, `columns`).

        Its factor A F is in float64, and its size follows the rows of A and not the state.
        """
        # A step asks several times, and a fixed network of stations asks the same at every step.
        asked, observed = _latest.get(self.levels, ((), self))
        operator = rows, columns, weights
        alike = asked and observed.size == count and asked[0].device == rows.device
        if not (alike and all(map(torch.equal, asked, operator))):
            observed = self._observed(rows, columns, weights, count)
            _latest[self.levels] = operator, observed
        return observed.times(self.multiple)

    def _observed(self, rows: Tensor, columns: Tensor, weights: Tensor, count: int) -> "Covariance":
        touched = [level.rows(columns, self.size) for level in self.patches]
        if self.white:  # Each element's noise is a tile of its own.
            every = torch.arange(len(columns), device=columns.device)
            ones = torch.ones_like(weights)
            touched.append(FactorRows(every, columns, ones, columns, self.nugget[:, None]))
        return observed_through(touched, rows, weights, count)

    def among(self, elements: Tensor) -> "Covariance":
        """Return the covariance of these `elements` alone."""
        rows = torch.arange(len(elements), device=elements.device)
        return self._observed(rows, elements, torch.ones_like(rows).float(), len(rows)).times(
            self.multiple
        )

    def dense(self) -> Tensor:
        """Form the matrix of a covariance that is whole, or that `observed` or `among` gave."""
        return self.multiple * self.unscaled()

    def unscaled(self) -> Tensor:
        """Return that matrix without the `multiple`."""
        if "matrix" not in self.formed:
            self.formed["matrix"] = self._formed()
        return self.formed["matrix"]

    def blocks(self, index: Tensor) -> Tensor:
        """Return the `unscaled` matrix among each row of `index`."""
        if "index" not in self.formed or not torch.equal(self.formed["index"], index):
            blocks = self.nugget.new_empty(*index.shape, index.shape[1])
            for block, rows in zip(blocks, index, strict=True):
                block.copy_(self.among(rows).unscaled())
            self.formed.update(index=index, blocks=blocks)
        return self.formed["blocks"]

    def _formed(self) -> Tensor:
        if self.origin:
            origin, factor = self.origin
            return (origin.unscaled() * factor).mul_(factor[:, None])
        total = self.nugget.double().square().diag()
        for level in self.patches:
            assert isinstance(level, Patches)
            index, local = level.index, level.factor.double()
            tiles, size, rank = local.shape
            # A product with many zeros in it is quicker than scattering, unless tiles are small.
            if rank * self.size**2 < (rank + SCATTERING_COST) * size**2:
                factor = total.new_zeros(tiles, self.size, rank)
                factor.scatter_add_(1, index[..., None].expand(-1, -1, rank), local)
                factor = factor.transpose(0, 1).flatten(1)
                total.addmm_(factor, factor.T)
            else:
                pairs = (index[:, :, None] * self.size + index[:, None]).flatten()
                total.view(-1).scatter_add_(0, pairs, (local @ local.mT).flatten())
        return total


@dataclass(frozen=True)
class Modulated:
    """The covariance f Q f, where each member has its own `factor` f (members, state)."""

    covariance: Covariance
    factor: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        return self.factor * self.covariance(self.factor * states)

    def sample(self, normal: Normal) -> Tensor:
        return self.factor * self.covariance.sample(normal)

    def variance(self) -> Tensor:
        return self.factor**2 * self.covariance.variance()


def modulated(covariance: Covariance, moments: Tensor) -> Covariance | Modulated:
    """Return the covariance of each member's noise, given its `Prior.moments`."""
    return covariance if moments.shape[1] == 1 else Modulated(covariance, moments[:, 1])


def observed_through(
    touched: Sequence[FactorRows], rows: Tensor, weights: Tensor, count: int
) -> Covariance:
    """Return the covariance A F Fᵀ Aᵀ, given the rows of F that are `touched` by A's entries."""
    levels = [patches for own in touched for patches in _packed(own, rows, weights, count)]
    return Covariance(levels, weights.new_zeros(count, dtype=torch.float64))


def _packed(own: FactorRows, rows: Tensor, weights: Tensor, count: int) -> Iterator[Patches]:
    """Form A F in each tile, and pad tiles that have about as many rows of A together."""
    keys, group = (own.tile * count + rows[own.place]).unique(return_inverse=True)
    if not len(keys):
        return
    weights = weights[own.place] * own.weight
    factor = sparse_product(group, own.row, weights, own.table, len(keys)).double()
    sizes = (keys // count).unique_consecutive(return_counts=True)[1]
    firsts, classes = sizes.cumsum(0) - sizes, sizes.log2().ceil()
    for own in (classes == each for each in classes.unique()):
        slots = torch.arange(int(sizes[own].max()), device=keys.device)
        real = slots < sizes[own, None]
        taken = (firsts[own, None] + slots) * real
        patches = Patches(keys[taken] % count, factor[taken].mul_(real[..., None]))
        patches.tiles = keys[firsts[own]] // count
        yield patches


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


def sparse_product(
    rows: Tensor, columns: Tensor, weights: Tensor, table: Tensor, count: int
) -> Tensor:
    """Multiply `table`, or each of a stack, by a matrix with `weights` at (`rows`, `columns`).

    That matrix has `count` rows.
    """
    rows, order = rows.sort(stable=True)
    starts = torch.searchsorted(rows, torch.arange(count, device=rows.device))
    columns, weights = columns[order], weights[order].to(table)

    def product(table: Tensor) -> Tensor:
        return F.embedding_bag(
            columns, table.contiguous(), starts, mode="sum", per_sample_weights=weights
        )

    return product(table) if table.ndim == 2 else torch.stack([product(own) for own in table])

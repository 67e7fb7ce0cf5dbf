"""A spatial covariance as an operator, F Fᵀ with a block-sparse factor F."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import groupby
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from xguard.priors.covariance_levels import (
    Circulant,
    FactorRows,
    FourierCirculant,
    Level,
    Patches,
    Separable,
    SparseMatrix,
)
from xguard.priors.storage import section

DENSE_LIMIT = 2048  # Up to this many state elements, a covariance is kept whole.
SCATTERING_COST = 100  # Adding to a scattered element costs about this many multiplications.

_latest: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()


Normal = Callable[[int], Tensor]
"""A source of fresh standard normal numbers, which gives (members, count) for a count."""


class Covariance(nn.Module):
    """A sum of levels. `nugget` (state,) is the standard deviation of white noise on top.

    All of it is multiplied by `multiple`, which a filter adapts, and which is never saved.
    """

    multiple = 1.0
    origin: tuple[Covariance, Tensor] | None = None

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

    def _apply(self, *args: Any, **options: Any) -> Covariance:
        self.formed, self.origin = {}, None  # These would stay behind on another device.
        return super()._apply(*args, **options)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"formed": {}, "origin": None}

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor]) -> Covariance:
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

    def scaled(self, factor: Tensor) -> Covariance:
        """Return the covariance of `factor` (state,) times the variable."""
        factor = factor * self.multiple**0.5
        other = Covariance([level.scaled(factor) for level in self.patches], self.nugget * factor)
        # Scaling a matrix costs far less than forming it from its factor.
        other.origin = (self, factor) if self.is_whole else None
        return other

    def times(self, factor: float) -> Covariance:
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

    def observed(self, rows: Tensor, columns: Tensor, weights: Tensor, count: int) -> Covariance:
        """Return the covariance of A x, if A has `count` rows and `weights` at (`rows`, `columns`).

        The size of its factor A F follows the rows of A and not the state.
        """
        return self.through(
            "factor",
            (rows, columns, weights),
            count,
            lambda: observed_through(self._touched(columns), rows, weights, count),
        ).times(self.multiple)

    def through[T](
        self, name: str, operator: tuple[Tensor, ...], count: int, form: Callable[[], T]
    ) -> T:
        """Return what `form` makes of this covariance and an `operator` with `count` rows.

        A step asks several times, and a fixed network of stations asks the same at every step, so
        the latest answer of each `name` is kept.
        """
        latest = _latest.setdefault(self.levels, {})
        asked, size, answer = latest.get(name, ((), -1, None))
        alike = size == count and asked[0].device == operator[0].device
        if not (alike and all(map(torch.equal, asked, operator, strict=True))):
            latest[name] = operator, count, (answer := form())
        return cast(T, answer)

    def _touched(self, elements: Tensor) -> list[FactorRows]:
        touched = [level.rows(elements, self.size) for level in self.patches]
        if self.white:  # Each element's noise is a tile of its own.
            every = torch.arange(len(elements), device=elements.device)
            ones = self.nugget.new_ones(len(elements))
            touched.append(FactorRows(every, elements, ones, elements, self.nugget[:, None]))
        return touched

    def among(self, elements: Tensor) -> Covariance:
        """Return the covariance of these `elements` alone."""
        # A few elements have little in each level, so levels of one rank are packed together.
        touched = sorted(self._touched(elements), key=_rank)
        joined = [_joined(list(alike)) for _, alike in groupby(touched, _rank)]
        rows = torch.arange(len(elements), device=elements.device)
        ones = self.nugget.new_ones(len(rows))
        return observed_through(joined, rows, ones, len(rows)).times(self.multiple)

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
            blocks = self.nugget.new_empty(*index.shape, index.shape[1], dtype=torch.float64)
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
    return Covariance(levels, weights.new_zeros(count, dtype=torch.float32))


def _rank(rows: FactorRows) -> int:
    return rows.table.shape[1]


def _joined(parts: Sequence[FactorRows]) -> FactorRows:
    """Join rows of one rank, and keep the tiles of each part apart."""
    table = torch.cat([own.table.index_select(0, own.row) for own in parts])
    return FactorRows(
        torch.cat([own.place for own in parts]),
        torch.cat([own.tile * len(parts) + number for number, own in enumerate(parts)]),
        torch.cat([own.weight for own in parts]),
        torch.arange(len(table), device=table.device),
        table,
    )


def _packed(own: FactorRows, rows: Tensor, weights: Tensor, count: int) -> Iterator[Patches]:
    """Form A F in each tile, and pad tiles that have about as many rows of A together."""
    keys, group = (own.tile * count + rows[own.place]).unique(return_inverse=True)
    if not len(keys):
        return
    weights = weights[own.place] * own.weight
    factor = SparseMatrix(group, own.row, weights, len(keys))(own.table)
    sizes = (keys // count).unique_consecutive(return_counts=True)[1]
    firsts, classes = sizes.cumsum(0) - sizes, sizes.log2().ceil()
    for own in (classes == each for each in classes.unique()):
        slots = torch.arange(int(sizes[own].max()), device=keys.device)
        real = slots < sizes[own, None]
        taken = (firsts[own, None] + slots) * real
        patches = Patches(keys[taken] % count, factor[taken].mul_(real[..., None]))
        patches.tiles = keys[firsts[own]] // count
        yield patches

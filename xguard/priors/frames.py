"""A training record as the priors see it: blocks of time, of which only some are in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

MEMORY_LIMIT = 2**25  # At most this many values of a record are held at once.
WORKSPACE = 2**21  # One temporary array has at most this many values.
FOLDS = 5
LEAST_SEEN = 0.02  # A frame with less than this share of its values is not learned from.
# If this share of the frames is whole, the others are left out instead of being filled.
NEARLY_ALL = 0.97


@dataclass(frozen=True)
class Frames:
    """Frames in order of time, possibly with gaps.

    `values` is (frames, state) and `phase` (frames, 2), the years and the fraction of the day.
    `position` rises by one between consecutive steps of a trajectory and by more elsewhere.
    `drivers` (frames, features, 1 or cells) are forcings. `seen` is False where a hole was filled.
    """

    values: Tensor
    phase: Tensor
    position: Tensor
    block: Tensor
    drivers: Tensor | None = None
    seen: Tensor | None = None

    def __len__(self) -> int:
        return len(self.position)

    @property
    def fold(self) -> Tensor:
        """Each frame's cross-validation fold. Blocks stay whole, since neighbours are alike."""
        return self.block.unique(return_inverse=True)[1] % FOLDS

    def where(self, keep: Tensor) -> Frames:
        if bool(keep.all()):
            return self
        return replace(self, **{k: v[keep] for k, v in vars(self).items() if v is not None})

    def usable(self, domain: Tensor) -> tuple[Frames, bool]:
        """Select the frames to learn from, and say whether they have holes in `domain` (state,).

        A few frames with holes are left out, as are any that are nearly empty.
        """
        present = torch.cat([(part.isfinite() & domain).sum(1) for part in pieces(self.values)])
        whole, worthwhile = present == domain.sum(), present >= LEAST_SEEN * domain.sum()
        holed = bool(whole.sum() < NEARLY_ALL * worthwhile.sum())
        return self.where(worthwhile if holed else whole), holed

    def ends(self, length: int) -> Tensor:
        """Return the last index of every window of `length` consecutive frames."""
        last = torch.arange(length - 1, max(len(self), length - 1))
        return last[self.position[last] - self.position[last - length + 1] == length - 1]

    def windows(self, ends: Tensor, length: int) -> Tensor:
        """Return the windows that end at `ends`, as (windows, length, state)."""
        return self.values[ends[:, None] + torch.arange(1 - length, 1)]

    def replacing(self, **arrays: Any) -> Frames:
        return replace(self, **arrays)


class Record(Protocol):
    """A record cut into numbered blocks of consecutive frames. It may not fit in memory."""

    @property
    def block_lengths(self) -> Sequence[int]: ...

    @property
    def state_size(self) -> int: ...

    def read(self, blocks: Sequence[int]) -> Frames:
        """Read the frames of these blocks, in the record's units, with NaN where unknown."""
        ...


def affordable(record: Record, blocks: Sequence[int], *, turn: int = 0) -> list[int]:
    """Choose as many of `blocks` as fit in memory, evenly spread. Successive turns cover all."""
    longest = max(record.block_lengths)
    count = max(FOLDS, MEMORY_LIMIT // (longest * record.state_size))
    if count >= len(blocks):
        return list(blocks)
    # Golden-ratio order spreads evenly without falling into step with the seasons.
    order = sorted(range(len(blocks)), key=lambda i: i * 0.6180339887 % 1)
    return sorted(blocks[order[(turn * count + i) % len(order)]] for i in range(count))


def remaining(record: Record) -> Iterator[Frames]:
    """Read the blocks that are not `affordable` at the first turn, one load at a time."""
    blocks = range(len(record.block_lengths))
    first = set(affordable(record, blocks))
    rest = [block for block in blocks if block not in first]
    loads = -(-len(rest) // len(first))
    return (record.read(rest[load::loads]) for load in range(loads))


def pieces(rows: Tensor, cost: int | None = None) -> tuple[Tensor, ...]:
    """Split `rows` into pieces that fit the workspace, if one row needs `cost` values."""
    if cost is None:
        cost = rows.shape[1:].numel()
    return rows.split(max(1, WORKSPACE // max(1, cost)))

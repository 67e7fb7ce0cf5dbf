"""The tapered sample covariance of a large grid, as the leading patterns of overlapping tiles."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, cycle, islice, repeat

import torch
import torch.nn.functional as F
from torch import Tensor

from xguard.grid.geometry import Geometry
from xguard.grid.tiling import Tiling, tile
from xguard.priors.covariance import Covariance
from xguard.priors.covariance_levels import Patches
from xguard.priors.frames import pieces

LEVEL_LIMIT = 2**24  # One level of patches holds at most this many values.
MOST_LEVELS = 5
UNEXPLAINED = 0.002  # Less than this share of the variance is not worth another level.
LEAST_EXPLAINED = 0.02  # Nor is a finer level, once one has explained less than this share.
MOST_PATTERNS = 64  # A tile keeps at most this many.


class TileEstimate:
    """The leading patterns of ever finer tiles. Each level takes what those before it have left."""

    def __init__(self, geometry: Geometry, patterns: int, length: float) -> None:
        whole_domain = [(tile(geometry, math.inf), patterns)] if patterns else []
        tilings = islice(_ever_finer(geometry, length), MOST_LEVELS)
        self.plan: Iterable[tuple[Tiling, int]] = chain(
            whole_domain, zip(tilings, repeat(MOST_PATTERNS))
        )
        self.active, self.count = geometry.active.flatten(), 0
        self.levels: list[Patches] = []

    def add(self, remainder: Tensor) -> None:
        """Take in more samples, which are overwritten. The first settle the number of levels."""
        left, plan = torch.linalg.vector_norm(remainder, dim=0) ** 2 / len(remainder), []
        share = len(remainder) / (self.count + len(remainder))
        for number, (tiling, most) in enumerate(self.plan):
            # Overlapping tiles take more from the samples than they explain. That is smooth, and
            # would otherwise end as white noise.
            remainder *= left.sqrt() / torch.linalg.vector_norm(remainder, dim=0).clamp_min(1e-6)
            rank = min(most, tiling.index.shape[1], max(8, LEVEL_LIMIT // tiling.index.numel()))
            level, remainder = _leading_patterns(remainder, tiling, rank)
            left = (left - (explained := level.variance(len(left)))).clamp_min(0)
            if (
                not self.count
                and number > 1
                and explained.sum() < LEAST_EXPLAINED * self.active.sum()
            ):
                break
            plan.append((tiling, most))
            if self.count:
                self.levels[number] = _merged(self.levels[number], level, share, rank)
                continue
            self.levels.append(level)
            if left.sum() < UNEXPLAINED * self.active.sum():
                break
        self.plan, self.count = plan, self.count + len(remainder)

    def covariance(self) -> Covariance:
        """Return the patterns alone. What they leave is seldom white, and is for the caller."""
        return Covariance(self.levels, torch.zeros(len(self.active)))


def _merged(old: Patches, new: Patches, share: float, rank: int) -> Patches:
    """Average two estimates on the same tiles, and keep the `rank` leading patterns of each."""
    pairs = zip(pieces(old.factor), pieces(new.factor, old.factor[0].numel()), strict=True)
    joined = (torch.cat([a * (1 - share) ** 0.5, b * share**0.5], 2) for a, b in pairs)
    return Patches(old.index, torch.cat([_strongest(both, rank) for both in joined]))


def _strongest(both: Tensor, rank: int) -> Tensor:
    if both.shape[2] <= rank:
        return both
    kept = both @ torch.linalg.eigh((both.mT @ both).double())[1][..., -rank:].float()
    # The patterns that are kept take over the variance of those that are dropped.
    before, after = (torch.linalg.vector_norm(own, dim=2, keepdim=True) for own in (both, kept))
    return kept.mul_(before / after.clamp_min(1e-12))


def _ever_finer(geometry: Geometry, length: float) -> Iterator[Tiling]:
    """Yield finer and finer tilings. Every second one gives each variable its own patterns."""
    finest = 2 * geometry.spacing
    for apart in cycle((False, True)):
        tiling = tile(geometry, length)
        yield tiling.by_variable(geometry.variables) if apart else tiling
        if length <= finest:
            return
        length = max(min(length, geometry.extent) / 2, finest)


def _leading_patterns(samples: Tensor, tiling: Tiling, rank: int) -> tuple[Patches, Tensor]:
    """Find each tile's leading patterns by subspace iteration, and remove them from the samples."""
    (tiles, size), rank = tiling.index.shape, min(len(samples), rank)
    start = torch.randn(len(samples), rank, generator=torch.Generator().manual_seed(0))
    factor, by_element = torch.empty(tiles, size, rank), samples.T.contiguous()
    remainder = by_element.clone()
    for own in pieces(torch.arange(tiles), size * len(samples)):
        index, weight, basis = tiling.index[own], tiling.weight[own, :, None], start
        local = F.embedding(index, by_element).mul_(weight)
        # With few samples, their Gram matrix costs less than the passes that it saves.
        gram = local.mT @ local if len(samples) <= 8 * rank else None
        for _ in range(2):
            basis = torch.linalg.qr(local.mT @ (local @ basis) if gram is None else gram @ basis).Q
        factor[own] = local @ basis
        explained = (weight * factor[own]) @ basis.mT
        remainder.index_add_(0, index.flatten(), explained.flatten(0, 1), alpha=-1)
    return Patches(tiling.index, factor), remainder.T

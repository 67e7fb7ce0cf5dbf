"""Batches of windows from a record of any size, split into training and held-out blocks."""

from collections.abc import Iterator, Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from xguard.priors.frames import Frames, Record, affordable
from xguard.priors.gaps import Filler, completed
from xguard.priors.prior import Prior
from xguard.priors.symmetry import Mirror

HELD_OUT_EVERY = 8  # blocks
STEPS_PER_TURN = 250  # on the blocks in memory, before reading others

Batch = tuple[Tensor, Tensor]
"""Windows (batch, length, state), and the phase of their last frame."""


def split(record: Record) -> tuple[list[int], list[int]]:
    """Training blocks and held-out blocks, the latter spread through the record."""
    count = len(record.block_lengths)
    held = list(range(min(HELD_OUT_EVERY, count) // 2, count, HELD_OUT_EVERY))
    return sorted(set(range(count)) - set(held)), held


class Feed:
    """Standardised windows on `device`. No window reaches across the split or a gap.

    Holes are filled with draws, so that a network has its inputs. Their errors get no weight.
    """

    def __init__(
        self,
        record: Record,
        base: Prior,
        device: torch.device,
        batch: int,
        mirrors: Sequence[Mirror] = (),
    ) -> None:
        self.mirrors = mirrors
        self.record, self.device, self.batch = record, device, batch
        # These copies stay on the CPU.
        self.climatology, self.geometry = deepcopy(base.climatology), deepcopy(base.geometry)
        self.blocks, held = split(record)
        self._filler: Filler | None = None
        self._loaded: tuple[list[int], Frames] | None = None
        self._turn = -1
        self._ends: dict[int, Tensor] = {}
        self.training()
        self.held_out = self.read(affordable(record, held))

    def read(self, blocks: Sequence[int]) -> Frames:
        frames, holed = self.record.read(blocks).usable(self.climatology.domain)
        frames = self.climatology.standardise(frames)
        if not holed:
            return frames
        if self._filler:
            return self._filler.fill(frames)
        if self._loaded:  # the training frames were whole
            self._filler = completed(self._loaded[1], self.geometry)[1]
            return self._filler.fill(frames)
        frames, self._filler = completed(frames, self.geometry)
        return frames

    def training(self, turn: int = 0) -> Frames:
        if self._loaded is None or turn != self._turn:
            wanted = affordable(self.record, self.blocks, turn=turn)
            if self._loaded is None or wanted != self._loaded[0]:
                self._loaded, self._ends = None, {}  # free the old frames first
                self._loaded = wanted, self.read(wanted)
            self._turn = turn
        return self._loaded[1]

    @property
    def pace(self) -> Tensor:
        """How far the phase moves in a step."""
        frames = self.training()
        end = frames.ends(2)[0]
        return ((frames.phase[end] - frames.phase[end - 1]) % 1).to(self.device)

    def random(
        self, count: int, length: int, step: int, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """This step's `count` windows, phase and `weights`. A mirror turns about half."""
        for turn in (step // STEPS_PER_TURN, 0):  # the first turn is known to hold windows
            frames = self.training(turn)
            if length not in self._ends:
                self._ends[length] = frames.ends(length)
            if len(ends := self._ends[length]):
                break
        ends = ends[rng.integers(len(ends), size=count)]
        windows, weights = frames.windows(ends, length), self.weights(frames, ends, length)
        for mirror in self.mirrors:
            turned = torch.from_numpy(rng.random(count) < 0.5)
            phase = frames.replacing(values=frames.phase).windows(ends[turned], length)
            image = mirror.of_anomalies(
                windows[turned].flatten(0, 1), phase.flatten(0, 1), self.climatology
            )
            windows[turned] = image.view(-1, *windows.shape[1:])
            if weights is not None:
                weights[turned] = weights[turned][..., mirror.source]
        return windows.to(self.device), frames.phase[ends].to(self.device), weights

    def weights(self, frames: Frames, ends: Tensor, length: int) -> Tensor | None:
        """For errors in these windows: zero in holes, one in the mean square. None is all 1."""
        if frames.seen is None:
            return None
        seen, active = (
            frames.replacing(values=frames.seen).windows(ends, length),
            self.geometry.active,
        )
        return (seen / seen[..., active.flatten()].float().mean().sqrt()).to(self.device)

    def sweep(self, frames: Frames, length: int, most: int) -> Iterator[Batch]:
        """Up to `most` evenly spread windows of `frames`, in batches."""
        for ends in self.batches(frames, length, most):
            yield frames.windows(ends, length).to(self.device), frames.phase[ends].to(self.device)

    def batches(self, frames: Frames, length: int, most: int) -> tuple[Tensor, ...]:
        """The ends of the windows of a `sweep`."""
        return spread(frames.ends(length), most).split(2 * self.batch)


def spread(ends: Tensor, most: int) -> Tensor:
    """At most `most` of `ends`, evenly spaced."""
    return ends[torch.linspace(0, len(ends) - 1, min(most, len(ends))).round().long()]

"""Batches of windows from a record of any size, split into training and held-out blocks."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from xguard.priors.climatology import Climatology
from xguard.priors.frames import Frames, Record, affordable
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
    """Standardised windows on `device`. No window reaches across the split or a gap."""

    def __init__(
        self,
        record: Record,
        climatology: Climatology,
        device: torch.device,
        batch: int,
        mirrors: Sequence[Mirror] = (),
    ) -> None:
        self.mirrors = mirrors
        self.record, self.climatology, self.device, self.batch = record, climatology, device, batch
        self.blocks, held = split(record)
        self.held_out = climatology.standardise(record.read(affordable(record, held)))
        self._loaded: tuple[list[int], Frames] | None = None
        self._turn = -1
        self._ends: dict[int, Tensor] = {}

    def training(self, turn: int = 0) -> Frames:
        if self._loaded is None or turn != self._turn:
            wanted = affordable(self.record, self.blocks, turn=turn)
            if self._loaded is None or wanted != self._loaded[0]:
                self._loaded, self._ends = None, {}  # free the old frames first
                self._loaded = wanted, self.climatology.standardise(self.record.read(wanted))
            self._turn = turn
        return self._loaded[1]

    @property
    def pace(self) -> Tensor:
        """How far the phase moves in a step."""
        frames = self.training()
        end = frames.ends(2)[0]
        return ((frames.phase[end] - frames.phase[end - 1]) % 1).to(self.device)

    def random(self, count: int, length: int, step: int, rng: np.random.Generator) -> Batch:
        """This step's `count` training windows. Each mirror turns about half of them."""
        for turn in (step // STEPS_PER_TURN, 0):  # the first turn is known to hold windows
            frames = self.training(turn)
            if length not in self._ends:
                self._ends[length] = frames.ends(length)
            if len(ends := self._ends[length]):
                break
        ends = ends[rng.integers(len(ends), size=count)]
        windows = frames.windows(ends, length)
        for mirror in self.mirrors:
            turned = torch.from_numpy(rng.random(count) < 0.5)
            phase = frames.with_values(frames.phase).windows(ends[turned], length).flatten(0, 1)
            image = mirror.of_anomalies(windows[turned].flatten(0, 1), phase, self.climatology)
            windows[turned] = image.view(-1, *windows.shape[1:])
        return windows.to(self.device), frames.phase[ends].to(self.device)

    def sweep(self, frames: Frames, length: int, most: int) -> Iterator[Batch]:
        """Up to `most` evenly spread windows of `frames`, in batches."""
        for ends in spread(frames.ends(length), most).split(2 * self.batch):
            yield frames.windows(ends, length).to(self.device), frames.phase[ends].to(self.device)


def spread(ends: Tensor, most: int) -> Tensor:
    """At most `most` of `ends`, evenly spaced."""
    return ends[torch.linspace(0, len(ends) - 1, min(most, len(ends))).round().long()]

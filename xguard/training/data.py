"""Batches of windows from a record of any size, split into training and held-out blocks."""

import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xguard.nn.autoencoder import Codec
from xguard.priors.base import Prior
from xguard.priors.frames import Frames, Record, affordable, pieces
from xguard.priors.gaps import GapFiller, completed
from xguard.priors.gaussian import Layout
from xguard.priors.pattern_kriging import PatternKriging
from xguard.training.symmetry import Mirror

HELD_OUT_EVERY = 8  # One block in this many is held out.
# Training takes this many steps on the blocks in memory before it reads others.
STEPS_PER_TURN = 250
BYTES_PER_POINT = 2**17  # A cell of a window may need this much, for a wide network's rollout.

Batch = tuple[Tensor, Tensor]
"""Windows (batch, length, state), and the phase of their last frame."""


def batch_size(cells: int, device: torch.device, *, on_map: bool) -> int:
    """Return the number of windows in a training step.

    A card spends a step mostly on starting its operations, so it takes what its memory holds.
    """
    points = 3 * 2**12 if on_map else 2**12
    if device.type == "cuda":
        points = torch.cuda.get_device_properties(device).total_memory // BYTES_PER_POINT
    return min(max(points // cells, 4), 128)


def split(blocks: Sequence[int]) -> tuple[list[int], list[int]]:
    """Divide `blocks` into training ones, and held-out ones that are spread through the list."""
    held = blocks[min(HELD_OUT_EVERY, len(blocks)) // 2 :: HELD_OUT_EVERY]
    return sorted(set(blocks) - set(held)), sorted(held)


def complete_anomalies(record: Record, base: Prior) -> Frames:
    """Read as much of the record as fits in memory, as anomalies with their holes filled."""
    blocks = affordable(record, range(len(record.block_lengths)))
    frames, holed = record.read(blocks).usable(base.climatology.domain)
    frames = base.climatology.standardise(frames)
    return completed(frames, base.geometry)[0] if holed else frames


class TrainingData:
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
        *,
        forced: bool = False,
    ) -> None:
        self.mirrors, self.forced = mirrors, forced
        self.record, self.device, self.batch = record, device, batch
        # These copies stay on the CPU.
        self.climatology, self.geometry = deepcopy(base.climatology), deepcopy(base.geometry)
        self._filler: GapFiller | PatternKriging | None = None
        self._loaded: tuple[list[int], Frames] | None = None
        self._turn = -1
        self._ends: dict[int, Tensor] = {}
        self.divide(range(len(record.block_lengths)))

    def divide(self, blocks: Sequence[int]) -> None:
        """Hold out blocks that are spread through this order of them all."""
        (self.blocks, held), self._turn = split(blocks), -1
        self.training()
        self.held_out = self.read(affordable(self.record, held))

    def read(self, blocks: Sequence[int]) -> Frames:
        """Read these blocks as standardised anomalies, with their holes filled."""
        frames, holed = self.record.read(blocks).usable(self.climatology.domain)
        frames = self.climatology.standardise(frames, keep_drivers=self.forced)
        if not holed:
            return frames
        if self._filler:
            return self._filler.fill(frames)
        if self._loaded:  # The training frames were whole, so no model fills holes yet.
            self._filler = completed(self._loaded[1], self.geometry)[1]
            return self._filler.fill(frames)
        frames, self._filler = completed(frames, self.geometry)
        return frames

    def training(self, turn: int = 0) -> Frames:
        """Return the training frames that are in memory at this `turn`."""
        if self._loaded is None or turn != self._turn:
            wanted = affordable(self.record, self.blocks, turn=turn)
            if self._loaded is None or wanted != self._loaded[0]:
                self._loaded, self._ends = None, {}  # The old frames are freed first.
                self._loaded = wanted, self.read(wanted)
            self._turn = turn
        return self._loaded[1]

    @cached_property
    def pace(self) -> Tensor:
        """How far the phase moves in a step."""
        frames = self.training()
        end = frames.ends(2)[0]
        return ((frames.phase[end] - frames.phase[end - 1]) % 1).to(self.device)

    def random(
        self, count: int, length: int, step: int, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Draw `count` windows with their phase and `weights`. Each symmetry mirrors about half."""
        for turn in (step // STEPS_PER_TURN, 0):  # The first turn is known to hold windows.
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
        return windows.to(self.device), self.phase(frames, ends, length), weights

    @property
    def drivers(self) -> tuple[int, ...]:
        """The features and the cells of the forcing, if the networks get one."""
        drivers = self.held_out.drivers
        return () if drivers is None else tuple(drivers.shape[1:])

    def phase(self, frames: Frames, ends: Tensor, length: int) -> Tensor:
        """Return the phase of each window's last frame, and any drivers of all its frames."""
        parts = [frames.phase[ends]]
        if frames.drivers is not None:
            parts.append(frames.replacing(values=frames.drivers).windows(ends, length).flatten(1))
        return torch.cat(parts, 1).to(self.device)

    def earlier(self, phase: Tensor, ahead: int) -> Tensor:
        """Move such a `phase` by so many steps, which are at most zero."""
        stop = phase.shape[1] + ahead * math.prod(self.drivers or [0])
        return torch.cat([phase[:, :2] + ahead * self.pace, phase[:, 2:stop]], 1)

    def weights(self, frames: Frames, ends: Tensor, length: int) -> Tensor | None:
        """Weigh errors by zero in holes, with a mean square of one. None means that all are one."""
        if frames.seen is None:
            return None
        seen, active = (
            frames.replacing(values=frames.seen).windows(ends, length),
            self.geometry.active,
        )
        return (seen / seen[..., active.flatten()].float().mean().sqrt()).to(self.device)

    def sweep(self, frames: Frames, length: int, most: int) -> Iterator[Batch]:
        """Yield up to `most` evenly spread windows of `frames`, in batches."""
        for ends in self.batches(frames, length, most):
            yield frames.windows(ends, length).to(self.device), self.phase(frames, ends, length)

    def batches(self, frames: Frames, length: int, most: int) -> tuple[Tensor, ...]:
        """Return the ends of the windows of a `sweep`."""
        return evenly_spaced(frames.ends(length), most).split(2 * self.batch)


def evenly_spaced(ends: Tensor, most: int) -> Tensor:
    """Select at most `most` of `ends`, evenly spaced."""
    return ends[torch.linspace(0, len(ends) - 1, min(most, len(ends))).round().long()]


class HeldRecord:
    """A record whose `frames` are all in memory."""

    def __init__(self, frames: Frames) -> None:
        _, block, counts = frames.block.unique(return_inverse=True, return_counts=True)
        self.frames, self.block_lengths = frames.replacing(block=block), counts.tolist()
        self.state_size = frames.values.shape[1]

    def read(self, blocks: Sequence[int]) -> Frames:
        return self.frames.where(torch.isin(self.frames.block, torch.tensor(blocks)))


class EncodedRecord:
    """The record of `data` as the codes of an autoencoder."""

    def __init__(self, data: TrainingData, codec: Codec) -> None:
        self.data, self.codec, self.block_lengths = data, codec, data.record.block_lengths
        first = data.training()
        codes = self._encode(first.values[:2], first.phase[:2])
        self.shape = codes.shape[2], codes.shape[3]
        # Its frames are read on the grid, so they count as large as they are there.
        self.state_size = data.record.state_size

    def _encode(self, states: Tensor, phase: Tensor) -> Tensor:
        return self.codec.encode(states.to(self.data.device), phase.to(self.data.device)).cpu()

    def read(self, blocks: Sequence[int]) -> Frames:
        frames = self.data.read(blocks)
        rows = pieces(torch.arange(len(frames)), 8 * self.state_size)
        codes = torch.cat([self._encode(frames.values[r], frames.phase[r]) for r in rows])
        return frames.replacing(values=codes.flatten(1), seen=None)

    def layout(self, fine: Layout) -> Layout:
        """Describe the grid of the codes. The cycles stay with the grid's climate."""

        def pooled(fields: Tensor) -> Tensor:
            return F.adaptive_avg_pool2d(fields.unflatten(1, fine.shape), self.shape).flatten(1)

        return replace(
            fine,
            shape=self.shape,
            periodic=self.codec.periodic,
            points=pooled(fine.points.T).T.contiguous(),
            annual=False,
            daily=0,
            limits=(),
            static=None if fine.static is None else pooled(fine.static.nan_to_num()),
        )

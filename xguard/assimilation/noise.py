"""Random numbers that depend on what they are for, and not on the order of the work.

They come from SplitMix64 (Steele, Lea and Flood, 2014), whose nth output is a hash of its seed and
n. So a whole ensemble's are a few integer operations on any device.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from xguard.priors.base import Cases
from xguard.priors.covariance import Normal

# These are SplitMix64's constants, as signed integers, since torch has no others of 64 bits.
INCREMENT = 0x9E3779B97F4A7C15 - 2**64
ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)


class Purpose(IntEnum):
    START = 1
    TRANSITION = 2
    OBSERVATION = 3
    UPDATE = 4
    BACKGROUND = 5
    LOCALISATION = 6
    RECOVERY = 7
    LINEARISATION = 8
    PARAMETERS = 9
    KRIGING = 10
    START_ERROR = 11


def stream_key(trajectory: object, member: object) -> int:
    """Return 64 bits that stand for a pair of labels."""
    text = f"{trajectory}\0{member}".encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


@dataclass(frozen=True)
class Noise:
    """Counter-based normal numbers for the members with these `stream_key`s.

    `ahead` holds how many steps later than the time given each member's valid time is.
    """

    seed: int
    members: Sequence[int]
    device: torch.device
    ahead: Sequence[int] = ()

    def of(self, rows: slice) -> Noise:
        return replace(self, members=self.members[rows], ahead=self.ahead[rows])

    def cases(self, time: int) -> Cases:
        return Cases(
            self.members, [time + ahead for ahead in self.ahead or [0] * len(self.members)]
        )

    def lasting(self) -> Normal:
        """Return streams that are the same at every time."""
        return lambda count: replace(self, ahead=()).at(0, Purpose.PARAMETERS)(count)

    def at(self, time: int, purpose: Purpose) -> Normal:
        """Return the members' streams for this valid `time` and `purpose`."""
        seeds: Tensor | None = None
        drawn = 0

        def normal(count: int) -> Tensor:
            nonlocal seeds, drawn
            if seeds is None:  # Many streams are never drawn from, so they are set up only now.
                seeds = torch.from_numpy(self._seeds(time, purpose))
                seeds = seeds.to(self.device, non_blocking=True)[:, None]
            first, drawn = drawn, drawn + math.ceil(count / 2)
            counters = torch.arange(first + 1, drawn + 1, device=self.device)
            words = mixed(torch.add(seeds, counters, alpha=INCREMENT))
            # Each half of a word gives 24 bits, as many as a float holds, for a number in (-1, 1).
            uniform = (words.view(torch.int32)[:, :count] >> 8).float().add_(0.5).mul_(2**-23)
            return uniform.erfinv_().mul_(math.sqrt(2))

        return normal

    def _seeds(self, time: int, purpose: Purpose) -> np.ndarray:
        """Hash all that names each member's stream."""
        times = np.array(self.ahead or [0], np.int64) + np.uint64(time % 2**64).view(np.int64)
        shared = mixed(mixed(np.array([self.seed], np.int64)) + purpose) + times * INCREMENT
        return mixed(mixed(shared) ^ np.array(self.members, np.uint64).view(np.int64))


def mixed[Words: (Tensor, np.ndarray)](words: Words) -> Words:
    """Apply SplitMix64's hash to signed 64-bit `words`, in place."""
    for shift, factor in ROUNDS:
        high = words >> shift
        high &= 2 ** (64 - shift) - 1  # The shift has repeated the sign, which this clears.
        words ^= high
        if factor != 1:
            words *= factor
    return words


def centred(normal: Normal) -> Normal:
    """Centre noise over the members, so that it leaves their mean alone and keeps its variance."""

    def draw(count: int) -> Tensor:
        values = normal(count)
        return values - values.mean(0)

    return draw

"""Random numbers that depend on what they are for, and not on the order of the work."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from xguard.priors.covariance import Normal


class Purpose(IntEnum):
    START = 1
    TRANSITION = 2
    OBSERVATION = 3
    UPDATE = 4
    BACKGROUND = 5
    LOCALISATION = 6
    RECOVERY = 7
    LINEARISATION = 8


def stream_key(trajectory: object, member: object) -> int:
    """64 bits that stand for a pair of labels."""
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

    def of(self, rows: slice) -> "Noise":
        return replace(self, members=self.members[rows], ahead=self.ahead[rows])

    def at(self, time: int, purpose: Purpose) -> Normal:
        generators = [
            np.random.Generator(
                np.random.Philox(
                    counter=np.array([0, 0, purpose, (time + ahead) % 2**64], np.uint64),
                    key=np.array([self.seed, member], np.uint64),
                )
            )
            for member, ahead in zip_longest(self.members, self.ahead, fillvalue=0)
        ]

        def normal(count: int) -> Tensor:
            values = np.empty((len(generators), count), np.float32)
            for row, generator in zip(values, generators, strict=True):
                generator.standard_normal(dtype=np.float32, out=row)
            return torch.from_numpy(values).to(self.device, non_blocking=True)

        return normal


def centred(normal: Normal) -> Normal:
    """Noise that leaves the members' mean alone. Their sample variance is unchanged."""

    def draw(count: int) -> Tensor:
        values = normal(count)
        return values - values.mean(0)

    return draw

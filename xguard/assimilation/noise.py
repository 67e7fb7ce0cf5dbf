"""Random numbers that depend on what they are for, and not on the order of the work."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xguard.priors.base import Cases
from xguard.priors.covariance import Normal

# A seed sequence is slow to make, and a generator's state is set before each use anyway.
_ANY_SEED = np.random.SeedSequence(0)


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

    def of(self, rows: slice) -> "Noise":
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
        states: list[Any] = []
        counts: list[int] = []

        def draw(count: int, *, advance: bool) -> np.ndarray:
            if not states:  # Many streams are never drawn from, so they are set up only now.
                states.extend(
                    _state((0, 0, purpose, (time + ahead) % 2**64), (self.seed, key))
                    for key, ahead in zip_longest(self.members, self.ahead, fillvalue=0)
                )
            # Making a generator for each member would cost as much as a small network does.
            generator = np.random.Generator(bits := np.random.Philox(_ANY_SEED))
            values = np.empty((len(states), count), np.float32)
            for member, row in enumerate(values):
                bits.state = states[member]
                generator.standard_normal(dtype=np.float32, out=row)
                if advance:
                    states[member] = bits.state
            return values

        def normal(count: int) -> Tensor:
            # Reading a state is slow, and most streams give only one draw, so it is put off until a
            # second.
            if len(counts) == 1:
                draw(counts[0], advance=True)
            values = draw(count, advance=bool(counts))
            counts.append(count)
            return torch.from_numpy(values).to(self.device, non_blocking=True)

        return normal


def _state(counter: Sequence[int], key: Sequence[int]) -> Any:
    """Return the state of a Philox generator that has given nothing yet."""
    unused = {"buffer": (0, 0, 0, 0), "buffer_pos": 4, "has_uint32": 0, "uinteger": 0}
    return {"bit_generator": "Philox", "state": {"counter": counter, "key": key}, **unused}


def centred(normal: Normal) -> Normal:
    """Centre noise over the members, so that it leaves their mean alone and keeps its variance."""

    def draw(count: int) -> Tensor:
        values = normal(count)
        return values - values.mean(0)

    return draw

"""What every way of rolling out has in common."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from xguard.priors.prior import Prior
from xguard.sampling.measurement import Measurement
from xguard.sampling.noise import Noise


@dataclass(frozen=True)
class Step:
    """All that is given about one frame.

    `known` (1 or members, state) holds values on the grid, with NaN where there are none. They
    are exact, but for the standard deviation `background` (state,).
    """

    time: int  # names the valid time, for `Noise`
    phase: Tensor
    pace: Tensor  # how far the phase moves in a step
    observed: Measurement | None = None
    known: Tensor | None = None
    background: Tensor | None = None


@dataclass(frozen=True)
class State:
    """An ensemble between two steps. Never changed in place, so a task can be run again."""

    history: Tensor  # (members, frames, state)
    frames: tuple[Tensor, ...] = ()  # made but not yet handed over, oldest first
    updates: int = 0  # Kalman updates so far
    localisation: Tensor | None = None  # a running score for each candidate
    errors: dict[int, Tensor] = field(default_factory=dict)  # see `estimate_errors`

    def extended(self, new: Tensor) -> "State":
        """After the frames `new` (members, frames, state)."""
        history = torch.cat([self.history, new], 1)[:, new.shape[1] :]
        return replace(self, history=history, frames=(*self.frames, *new.unbind(1)))


class Method(Protocol):
    @property
    def stride(self) -> int:
        """Frames made at a time."""

    @property
    def lag(self) -> int:
        """How many frames back a step may revise."""

    @property
    def couples(self) -> bool:
        """Whether members depend on each other, and so must be sampled together."""

    def context(self, prior: Prior) -> int:
        """Frames of history that a step needs."""

    def advance(self, prior: Prior, state: State, steps: Sequence[Step], noise: Noise) -> State:
        """Add a frame for each of `steps`, of which there are at most `stride`."""

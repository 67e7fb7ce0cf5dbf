"""What every way of rolling out has in common."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from xguard.priors.prior import Prior
from xguard.sampling.background import Background
from xguard.sampling.experience import Experience
from xguard.sampling.measurement import Measurement
from xguard.sampling.noise import Noise


@dataclass(frozen=True)
class Step:
    """All that is given about one frame.

    `known` (1 or members, state) holds values on the grid, with NaN where there are none. They
    are exact, unless they are a `background`.
    """

    time: int  # names the valid time, for `Noise`
    phase: Tensor
    pace: Tensor  # how far the phase moves in a step
    observed: Measurement | None = None
    known: Tensor | None = None
    background: Background | None = None


@dataclass(frozen=True)
class State:
    """An ensemble between two steps. Never changed in place, so a task can be run again.

    `verdicts` (count, 4) hold each observation's number, its miss before it was used, its error
    variance, and whether it was rejected.
    """

    history: Tensor  # (members, frames, state)
    frames: tuple[Tensor, ...] = ()  # made but not yet handed over, oldest first
    experience: Experience = field(default_factory=Experience)
    verdicts: tuple[Tensor, ...] = ()

    def extended(self, new: Tensor, reach: int = 0) -> "State":
        """After the frames `new` (members, frames, state). The history grows up to `reach`."""
        dropped = 0 if self.history.shape[1] < reach else new.shape[1]
        history = torch.cat([self.history, new], 1)[:, dropped:]
        return replace(self, history=history, frames=(*self.frames, *new.unbind(1)))

    def past(self, lag: int) -> list[Tensor]:
        """The history, and before it any more of the last `lag` frames."""
        settled = max(0, len(self.frames) - lag)
        return [*self.frames[settled : -self.history.shape[1]], *self.history.unbind(1)]

    def revised(self, past: Sequence[Tensor], lag: int) -> "State":
        """With new values for `self.past(lag)`."""
        count = min(lag, len(self.frames))
        history = torch.stack(list(past[-self.history.shape[1] :]), 1)
        frames = (*self.frames[: len(self.frames) - count], *past[len(past) - count :])
        return replace(self, history=history, frames=frames)

    def knowing(self, **experience: Any) -> "State":
        return replace(self, experience=replace(self.experience, **experience))

    def to(self, device: torch.device) -> "State":
        frames = tuple(frame.to(device) for frame in self.frames)
        return State(self.history.to(device), frames, self.experience.to(device), self.verdicts)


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

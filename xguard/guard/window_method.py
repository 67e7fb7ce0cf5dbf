"""What the paper's samplers share: their interface, their registry, and the window denoiser."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from xguard.arguments import Settings
from xguard.assimilation.noise import Noise
from xguard.assimilation.propagation import MemberExecutor, of_rows
from xguard.assimilation.state import State, Step
from xguard.priors.base import ABSENT, Prior
from xguard.registry import Registry

DIVERGED = 10  # No frame has an RMS of this many standard deviations of the climate.


@dataclass(frozen=True, repr=False)
class WindowMethod(Settings, ABC):
    """A method whose members are independent, and that starts from complete frames."""

    couples = False
    sequential = False
    mixes_times = True

    @property
    @abstractmethod
    def stride(self) -> int: ...

    @property
    def lag(self) -> int:
        return 0

    @abstractmethod
    def context(self, prior: Prior) -> int: ...

    @abstractmethod
    def settled(self, window: int, *, assimilating: bool) -> Self:
        """Fill in the settings that were left out, for a prior with this `window`."""

    @abstractmethod
    def sample(self, prior: Prior, state: State, steps: Sequence[Step], noise: Noise) -> State:
        """Advance one batch of members."""

    def advance(
        self,
        prior: Prior,
        state: State,
        steps: Sequence[Step],
        noise: Noise,
        executor: MemberExecutor,
    ) -> State:
        members = len(state.history)

        def of(rows: slice) -> State:
            part = State(state.history[rows], tuple(frame[rows] for frame in state.frames))
            own = [replace(step, phase=of_rows(step.phase, rows)) for step in steps]
            return self.sample(prior, part, own, noise.of(rows))

        def attempt(size: int) -> State:
            if size == members:
                return self.sample(prior, state, steps, noise)
            parts = [of(slice(first, first + size)) for first in range(0, members, size)]
            frames = tuple(map(torch.cat, zip(*(part.frames for part in parts), strict=True)))
            return replace(state, history=torch.cat([p.history for p in parts]), frames=frames)

        return executor.halving(attempt, members)


WINDOW_METHODS: Registry[type[WindowMethod]] = Registry("xguard.guard")


def denoise_frames(prior: Prior, noisy: Tensor, levels: list[float], phase: Tensor) -> Tensor:
    """Denoise `noisy` (batch, frames, state), which may fill only the start of a window.

    `levels` holds each frame's σ, and `phase` is that of the end of the prior's whole window.
    """
    spare = prior.window - len(levels)
    sigma = noisy.new_tensor([levels + [ABSENT] * spare])
    window = F.pad(noisy * prior.geometry.active.flatten(), (0, 0, 0, spare))
    return prior.denoise(window, sigma, phase)[:, : len(levels)]


def window_phase(prior: Prior, step: Step, first: Tensor | int) -> Tensor:
    """Return the phases at the end of windows that begin `first` frames after `step`."""
    ahead = torch.as_tensor(first + prior.window - 1, device=step.phase.device)
    return step.phase[:, :2] + ahead.view(-1, 1) * step.pace


def unless_diverged(frames: Tensor) -> Tensor:
    """Refuse frames that are finite but absurd, on which guidance that is too strong can end."""
    if not bool((frames.square().mean(-1) < DIVERGED**2).all()):
        raise FloatingPointError(
            f"The sampler diverged: a frame lies over {DIVERGED} standard deviations from the "
            "climate. Check the data for wild values or wrong units. If they are sound, give "
            "Guidance a larger gamma or a threshold, or use the default method."
        )
    return frames

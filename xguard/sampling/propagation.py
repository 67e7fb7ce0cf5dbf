"""The part of a step that members do alone, and so in batches, or on other workers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import Tensor

from xguard.priors.corrected import BuiltOnGaussian
from xguard.priors.covariance import Normal
from xguard.priors.latent import LatentPrior
from xguard.priors.prior import Prior
from xguard.sampling.conditioning import Observed
from xguard.sampling.guide import Matheron
from xguard.sampling.measurement import Measurement
from xguard.sampling.noise import Noise, Purpose, centred

CACHED_CELLS = 2**14  # in a batch whose activations stay in a processor's cache
GUIDED_CELLS = 2**16
BYTES_PER_CELL = 2**13  # that a guided network needs


@dataclass(frozen=True)
class Means:
    """The mean of each member's next frame."""

    history: Tensor
    phase: Tensor

    def of(self, rows: slice) -> "Means":
        return replace(self, history=self.history[rows], phase=of_rows(self.phase, rows))

    def to(self, device: torch.device) -> "Means":
        """A copy, since a view would be sent with all the other members."""
        history, phase = (part.to(device, copy=True) for part in (self.history, self.phase))
        return replace(self, history=history, phase=phase)

    def __call__(self, prior: Prior) -> Tensor:
        return prior.mean(self.history[:, -prior.order :], self.phase)


@dataclass(frozen=True)
class Draws(Means):
    """Each member's next frame, given what is `seen`. `observed` is that under the prior's Q.

    The members are those of `noise` from `first` on. If it is `centred`, it is so over them all.
    """

    time: int
    noise: Noise
    seen: Measurement | None = None
    observed: Observed | None = None
    centred: bool = False
    first: int = 0
    centres: dict[Purpose, tuple[Normal, list[Tensor]]] = field(default_factory=dict)

    def of(self, rows: slice) -> "Draws":
        part = replace(self, history=self.history[rows], phase=of_rows(self.phase, rows))
        if self.seen and len(self.seen.values) > 1:
            seen = replace(self.seen, values=self.seen.values[rows])
            part = replace(part, seen=seen, observed=None)
        return replace(part, first=self.first + rows.start)

    def to(self, device: torch.device) -> "Draws":
        history, phase = (part.to(device, copy=True) for part in (self.history, self.phase))
        noise, seen = replace(self.noise, device=device), self.seen and self.seen.to(device)
        return Draws(history, phase, self.time, noise, seen, None, self.centred, self.first)

    def __call__(self, prior: Prior) -> Tensor:
        guide = None
        if self.seen:
            observed = self.observed or Observed(self.seen, prior.covariance)
            guide = Matheron(observed, self._normal(Purpose.OBSERVATION))
        history = self.history[:, -prior.order :]
        return prior.draw(history, self.phase, self._normal(Purpose.TRANSITION), guide)

    def _normal(self, purpose: Purpose) -> Normal:
        rows = slice(self.first, self.first + len(self.history))
        own = self.noise.of(rows).at(self.time, purpose)
        if not self.centred:
            return own
        if len(self.history) == len(self.noise.members):
            return centred(own)
        if purpose not in self.centres:
            self.centres[purpose] = self.noise.at(self.time, purpose), []
        (everyone, means), calls = self.centres[purpose], count()

        def normal(size: int) -> Tensor:
            if (call := next(calls)) == len(means):  # later batches find it there
                means.append(everyone(size).mean(0))
            return own(size) - means[call]

        return normal


def of_rows(values: Any, rows: slice) -> Any:
    """These members of an array, unless its one row stands for all."""
    return values if len(values) == 1 else values[rows]


def shares(work: Means, size: int) -> Iterator[Means]:
    return (work.of(slice(i, i + size)) for i in range(0, len(work.history), size))


class Crew:
    """Does the work here, in batches that suit the device. They halve if its memory runs out."""

    most = math.inf  # members in a batch

    def __call__(self, prior: Prior, work: Means) -> Tensor:
        while True:
            members = len(work.history)
            batch = int(min(self.most, members, _batch_for(prior, work)))
            try:
                if batch == members:
                    return work(prior)
                return torch.cat([part(prior) for part in shares(work, batch)])
            except torch.OutOfMemoryError:
                if batch == 1:
                    raise
                self.most, work = batch // 2, work.to(work.history.device)  # with its noise afresh


def _batch_for(prior: Prior, work: Means) -> int:
    if not isinstance(prior, BuiltOnGaussian):
        return len(work.history)
    # Guidance has products that cost about as much for few members as for many.
    guided = isinstance(work, Draws) and work.seen
    cells, fewest = (GUIDED_CELLS, 4) if guided else (CACHED_CELLS, 2)
    if work.history.is_cuda:
        cells = _free_memory(work.history.device) // BYTES_PER_CELL
    inner = prior.inner if isinstance(prior, LatentPrior) else prior
    return max(fewest, cells // inner.geometry.cells)


@cache
def _free_memory(device: torch.device) -> int:
    """When it was first used, since torch then keeps what it has taken."""
    return torch.cuda.mem_get_info(device)[0]

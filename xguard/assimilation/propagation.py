"""The part of a step that members do alone, and so in batches or on other workers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from typing import Any, Self

import torch
from torch import Tensor

from xguard.assimilation.guidance import MatheronConditioner
from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.assimilation.noise import Noise, Purpose, centred
from xguard.priors.base import Prior
from xguard.priors.covariance import Normal
from xguard.trees import to_device

CACHED_CELLS = 2**15  # The activations of a batch with this many cells stay in a processor's cache.
GUIDED_CELLS = 2**16
BYTES_PER_CELL = 2**13  # A guided network needs about this much memory.


@dataclass(frozen=True)
class MeanForecast:
    """The work of finding the `Prior.moments` of each member's frame at `time`.

    The members are those of `noise` from `first` on.
    """

    history: Tensor
    phase: Tensor
    time: int
    noise: Noise
    first: int = field(default=0, kw_only=True)

    @property
    def own_noise(self) -> Noise:
        return self.noise.of(slice(self.first, self.first + len(self.history)))

    @property
    def guided(self) -> bool:
        return False

    def of(self, rows: slice) -> Self:
        history, phase = self.history[rows], of_rows(self.phase, rows)
        return replace(self, history=history, phase=phase, first=self.first + rows.start)

    def batches(self, size: int) -> list[Self]:
        return [self.of(slice(i, i + size)) for i in range(0, len(self.history), size)]

    def to(self, device: torch.device) -> Self:
        """Copy the work, since a view would be sent with all the other members."""
        return to_device(self, device, copy=True)

    def __call__(self, prior: Prior) -> Tensor:
        return prior.of(self.own_noise.cases(self.time)).moments(
            self.history[:, -prior.order :], self.phase
        )


@dataclass(frozen=True)
class SampledForecast(MeanForecast):
    """The work of drawing each member's next frame, given any `likelihood`.

    `projected` is A Q Aᵀ, if it is at hand, where Q's deviations have any `factor` (state,).
    Noise that is `centred` is so over all the members,
    and the batches share its means through `centres`.
    """

    likelihood: Likelihood | None = None
    projected: ProjectedCovariance | None = None
    centred: bool = False
    factor: Tensor | None = None

    centres: dict[Purpose, tuple[Normal, list[Tensor]]] = field(default_factory=dict)

    @property
    def guided(self) -> bool:
        return bool(self.likelihood)

    def of(self, rows: slice) -> Self:
        part = super().of(rows)
        if self.likelihood and len(self.likelihood.values) > 1:
            own = replace(self.likelihood, values=self.likelihood.values[rows])
            return replace(part, likelihood=own, projected=None)
        return part

    def batches(self, size: int) -> list[Self]:
        # An attempt that ran out of memory may have used up some of the shared noise.
        self.centres.clear()
        return super().batches(size)

    def to(self, device: torch.device) -> Self:
        likelihood = self.likelihood and replace(self.likelihood, provenance=None)
        light = replace(self, likelihood=likelihood, projected=None, centres={})
        return replace(
            to_device(light, device, copy=True), noise=replace(self.noise, device=device)
        )

    def __call__(self, prior: Prior) -> Tensor:
        conditioner = None
        if self.likelihood:
            projected = self.projected or ProjectedCovariance(
                self.likelihood,
                prior.covariance if self.factor is None else prior.covariance.scaled(self.factor),
            )
            conditioner = MatheronConditioner(projected, self._normal(Purpose.OBSERVATION))
        history, prior = self.history[:, -prior.order :], prior.of(self.own_noise.cases(self.time))
        return prior.draw(history, self.phase, self._normal(Purpose.TRANSITION), conditioner)

    def _normal(self, purpose: Purpose) -> Normal:
        own = self.own_noise.at(self.time, purpose)
        if not self.centred:
            return own
        if len(self.history) == len(self.noise.members):
            return centred(own)
        if purpose not in self.centres:
            self.centres[purpose] = self.noise.at(self.time, purpose), []
        (everyone, means), calls = self.centres[purpose], count()

        def normal(size: int) -> Tensor:
            if (call := next(calls)) == len(means):  # Later batches find it there.
                means.append(everyone(size).mean(0))
            return own(size) - means[call]

        return normal


def of_rows(values: Any, rows: slice) -> Any:
    """Select these members of an array, unless its one row stands for all."""
    return values if len(values) == 1 else values[rows]


class MemberExecutor:
    """Does the members' work here, in batches that suit the device and halve if memory runs out.

    `places` names any other workers that helped.
    """

    def __init__(self) -> None:
        self.most = math.inf
        self.places: set[str] = set()

    def __call__(self, prior: Prior, work: MeanForecast) -> Tensor:
        def attempt(size: int) -> Tensor:
            if size == len(work.history):
                return work(prior)
            return torch.cat([batch(prior) for batch in work.batches(size)])

        return self.halving(attempt, min(len(work.history), _batch_for(prior, work)))

    def halving[T](self, attempt: Callable[[int], T], size: int) -> T:
        """Call `attempt` with a batch `size`, which is halved for good until it fits in memory."""
        while True:
            size = int(min(size, self.most))
            try:
                return attempt(size)
            except (RuntimeError, MemoryError) as error:
                # On a CPU, torch's allocator raises a plain RuntimeError.
                lacking = isinstance(error, torch.OutOfMemoryError | MemoryError)
                if size == 1 or not (lacking or "DefaultCPUAllocator" in str(error)):
                    raise
                self.most = size // 2


def _batch_for(prior: Prior, work: MeanForecast) -> int:
    if not prior.network_cells:
        return len(work.history)
    # Guidance has products that cost about as much for few members as for many.
    cells, fewest = (GUIDED_CELLS, 4) if work.guided else (CACHED_CELLS, 2)
    if work.history.is_cuda:
        cells = _free_memory(work.history.device) // BYTES_PER_CELL
    return max(fewest, cells // prior.network_cells)


@cache
def _free_memory(device: torch.device) -> int:
    """Return the card's free memory when it was first used, since torch keeps what it takes."""
    return torch.cuda.mem_get_info(device)[0]

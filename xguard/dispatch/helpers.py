"""On a cluster, the task of an analysis has other workers propagate some of its members."""

import sys
import time
from typing import Any

import torch
from torch import Tensor

from xguard.dispatch.devices import CPU, Weights, sampling_on, where
from xguard.priors.prior import Prior
from xguard.sampling.propagation import Crew, Means, shares

WORTH_SENDING = 0.1  # seconds of work; sending it takes about a fifth of that
TRIAL = 2  # members on which a new kind of work is first timed


def current_worker() -> Any:
    """The `distributed` worker that runs this task, if one does."""
    try:
        return sys.modules["distributed"].get_worker()
    except (KeyError, ValueError):
        return None


class ClusterCrew(Crew):
    """A helper gets its members' history and the step's observations, and returns one frame each.

    Members go in shares of `size`. Without that, the cluster is divided among the `rivals`, which
    are the analyses that run side by side, and work is sent only if it takes long enough.
    """

    def __init__(self, weights: Weights, device: str | None, size: int | None, rivals: int) -> None:
        from distributed import get_client

        self.weights, self.device, self.size = weights, device, size
        self.client, here = get_client(), current_worker().address
        threads = self.client.nthreads()
        self.others = [name for name, count in threads.items() if name != here or count > 1]
        self.hands = sum(threads.values()) // rivals
        self.slow: dict[type, bool] = {}
        self.places: set[str] = set()

    def __call__(self, prior: Prior, work: Means) -> Tensor:
        members = len(work.history)
        size = self.size or -(-members // max(1, self.hands))
        if not self.others or size >= members:
            return super().__call__(prior, work)
        if self.size or self.slow.get(type(work)):
            return self._shared(prior, work, size)
        if type(work) in self.slow or members <= TRIAL:
            return self._timed(prior, work)
        trial = self._timed(prior, work.of(slice(0, TRIAL)))
        return torch.cat([trial, self(prior, work.of(slice(TRIAL, members)))])

    def _timed(self, prior: Prior, work: Means) -> Tensor:
        began = time.perf_counter()
        frames = super().__call__(prior, work)
        self.slow[type(work)] = time.perf_counter() - began > WORTH_SENDING
        return frames

    def _shared(self, prior: Prior, work: Means, size: int) -> Tensor:
        from distributed import worker_client

        if self.weights.scattered is None:  # it stays on this worker, and each helper fetches it
            self.weights.scattered = self.client.scatter(self.weights, hash=False)
        own, *rest = shares(work, size)
        placing = {"workers": self.others, "allow_other_workers": True, "pure": False}
        futures = [
            self.client.submit(_help, self.weights.scattered, self.device, _Whole(part), **placing)
            for part in rest
        ]
        frames = super().__call__(prior, own)
        with worker_client() as client:  # which frees this thread, so that waiting cannot deadlock
            results = client.gather(futures)
        self.places.update(place for _, place in results)
        return torch.cat([frames, *(part.to(frames.device) for part, _ in results)])


class _Whole:
    """Dask would take a dataclass apart."""

    def __init__(self, work: Means) -> None:
        self.work = work.to(CPU)


def _help(weights: Weights, request: str | None, share: _Whole) -> tuple[Tensor, str]:
    # Not in turn: the task that waits for this one may be the one whose turn it is.
    with sampling_on(request, rough=weights.rough) as device:
        frames = Crew()(weights.on(device), share.work.to(device))
        return frames.cpu(), where(device, current_worker())

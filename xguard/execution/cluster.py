"""On a cluster, the task of an analysis has other workers propagate some of its members."""

import sys
import time
from typing import Any

import torch
from torch import Tensor

from xguard.assimilation.propagation import MeanForecast, MemberExecutor
from xguard.execution.devices import CPU, Turn, Weights, describe_device, sampling_on
from xguard.priors.base import Prior

# Work is sent if it takes this many seconds. Sending it takes about a fifth of that.
WORTH_SENDING = 0.1
TRIAL = 2  # A new kind of work is first timed on this many members.


def current_worker() -> Any:
    """Return the `distributed` worker that runs this task, if one does."""
    try:
        return sys.modules["distributed"].get_worker()
    except KeyError, ValueError:
        return None


class ClusterExecutor(MemberExecutor):
    """Sends helpers their members' history and the step's likelihood, and gets a frame of each.

    Members go in shares of `size`. Without that, the cluster is divided among the `rivals`, which
    are the analyses that run side by side, and work is sent only if it takes long enough.
    """

    def __init__(self, weights: Weights, turn: Turn, size: int | None, rivals: int) -> None:
        from distributed import get_client

        super().__init__()
        self.weights, self.turn, self.size = weights, turn, size
        self.client, here = get_client(), current_worker().address
        threads = self.client.nthreads()
        self.others = [name for name, count in threads.items() if name != here or count > 1]
        self.hands = sum(threads.values()) // rivals
        self.slow: dict[type, bool] = {}

    def __call__(self, prior: Prior, work: MeanForecast) -> Tensor:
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

    def _timed(self, prior: Prior, work: MeanForecast) -> Tensor:
        began = time.perf_counter()
        frames = super().__call__(prior, work)
        self.slow[type(work)] = time.perf_counter() - began > WORTH_SENDING
        return frames

    def _shared(self, prior: Prior, work: MeanForecast, size: int) -> Tensor:
        from distributed import worker_client

        # The weights stay on this worker, and each helper fetches them.
        # Scattered weights would be lost with their worker. A task's result can be made again.
        weights = self.weights
        if weights.future is None:
            key = f"xguard-weights-{weights.__dask_tokenize__()}"
            weights.future = self.client.submit(_same, weights, key=key)
        own, *rest = work.batches(size)
        placing = {"workers": self.others, "allow_other_workers": True, "pure": False}
        futures = [
            self.client.submit(_help, weights.future, self.turn.request, _Whole(part), **placing)
            for part in rest
        ]
        frames = super().__call__(prior, own)
        # Waiting holds neither the turn nor the worker's thread, since a helper may need both.
        with self.turn.given_up(), worker_client() as client:
            results = client.gather(futures)
        self.places.update(place for _, place in results)
        return torch.cat([frames, *(part.to(frames.device) for part, _ in results)])


class _Whole:
    """A wrapper that keeps dask from taking the work apart, as it does any dataclass."""

    def __init__(self, work: MeanForecast) -> None:
        self.work = work.to(CPU)


def _same(weights: Weights) -> Weights:
    return weights


def _help(weights: Weights, request: str | None, share: _Whole) -> tuple[Tensor, str]:
    turn = Turn(request, share.work.history[:, -1].numel())
    with sampling_on(turn, rough=weights.prior.tolerates_tf32) as device:
        frames = MemberExecutor()(weights.on(device), share.work.to(device))
        return frames.cpu(), describe_device(device, current_worker())

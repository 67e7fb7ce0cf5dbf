"""Which device a task uses. The task decides, since only it knows its worker's hardware."""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import torch

from xguard.execution.allocator import reusing_memory, shared_by_threads
from xguard.priors.base import Prior
from xguard.priors.storage import digest

CPU = torch.device("cpu")
# With fewer values than this in the frames of all members, threads only slow a task down.
WORTH_THREADS = 2**14

_all_cores = threading.Lock()


def check_device(request: str | None) -> None:
    """Refuse a name that no worker could use."""
    if request is not None and str(request).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device={request!r}: give 'cpu', 'cuda', or a card such as 'cuda:1'.")


def choose_device(request: str | None) -> torch.device:
    available = torch.cuda.is_available()
    device = torch.device(request or ("cuda" if available else "cpu"))
    if device.type == "cuda" and not available:
        raise RuntimeError(
            f"device={request!r}, but torch {torch.__version__} finds no CUDA device here. Leave "
            "device= out, or install a CUDA build of torch on a machine with a GPU."
        )
    return device


class Turn:
    """A task's turn on the device that it `request`s, for frames that hold so many `values`.

    Tasks of one process take turns where torch has several threads, or where they share a card.
    """

    def __init__(self, request: str | None, values: int) -> None:
        self.request, self.device, self.values = request, choose_device(request), values
        self._threads: int | None = None  # While the lock is held, this is the count to restore.

    def __enter__(self) -> None:
        # The lock comes first, since a new thread inherits the count that another task has set.
        _all_cores.acquire()
        threads = torch.get_num_threads()
        if threads == 1 and self.device.type == "cpu":
            _all_cores.release()
        else:
            self._threads = threads
            torch.set_num_threads(1 if self.values < WORTH_THREADS else _share_of(threads))

    def __exit__(self, *_: object) -> None:
        if self._threads is not None:
            torch.set_num_threads(self._threads)
            self._threads = None
            _all_cores.release()

    @contextmanager
    def given_up(self) -> Iterator[None]:
        """Let others have the device while this task waits, perhaps for one of them."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()


@contextmanager
def sampling_on(turn: Turn, *, rough: bool = False) -> Iterator[torch.device]:
    """Take the `turn`, and set torch up for sampling. See `precision` for `rough`."""
    with (
        turn,
        reusing_memory(),
        precision(turn.device, rough=rough),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield turn.device


def _share_of(threads: int) -> int:
    """Limit a child process, since each of a pool or a cluster would otherwise take every core."""
    if multiprocessing.parent_process() is None:
        return threads
    told = os.environ.get("OMP_NUM_THREADS", "")
    return min(threads, int(told) if told.isdecimal() else 1)


def describe_device(device: torch.device, worker: Any) -> str:
    card = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return f"{device}{card}" + (f" of worker {worker.name}" if worker else "")


def precision(device: torch.device, *, rough: bool = False) -> AbstractContextManager[object]:
    """Keep TF32 out of convolutions on CUDA, unless they may be `rough`, to three digits."""
    return _without_tf32() if device.type == "cuda" and not rough else nullcontext()


@shared_by_threads
@contextmanager
def _without_tf32() -> Iterator[None]:
    # torch cannot unset a setting that it first inherited, so the broader one is tried first.
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as restoring:
        for setting in (cudnn, cudnn.conv):
            if cudnn.conv.fp32_precision == "tf32":
                before = setting.fp32_precision
                inherited = setting is cudnn and before == torch.backends.fp32_precision  # type: ignore[attr-defined]
                restoring.callback(
                    setattr, setting, "fp32_precision", "none" if inherited else before
                )
                setting.fp32_precision = "ieee"
        yield


class Weights:
    """A prior as one node of a graph, copied to each device once."""

    def __init__(self, prior: Prior, token: str) -> None:
        self.prior, self.token = prior, token
        self.future: Any = None  # On a cluster, helpers depend on this.
        self._copies: dict[torch.device, Prior] = {}

    def on(self, device: torch.device) -> Prior:
        if device.type == "cpu":
            return self.prior
        if device not in self._copies:
            self._copies[device] = deepcopy(self.prior).to(device)
        return self._copies[device]

    def __reduce__(self) -> tuple[type, tuple[Prior, str]]:
        return Weights, (self.prior, self.token)

    def __dask_tokenize__(self) -> str:
        return self.token + digest({"code": self.prior.code}, {})[:8]

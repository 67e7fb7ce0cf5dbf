"""Which device a task uses. The task decides, since only it knows its worker's hardware."""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import torch

from xguard.execution.allocator import reusing_memory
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


@contextmanager
def sampling_on(
    request: str | None, values: int | None = None, *, rough: bool = False
) -> Iterator[torch.device]:
    """Set up a task whose frames hold so many `values`, or a helper, which waits for no turn.

    Tasks take turns where torch has several threads, or where they share one card.
    """
    device = choose_device(request)
    with ExitStack() as stack:
        if values is not None:
            stack.enter_context(_turn(device, values))
        with (
            reusing_memory(),
            precision(device, rough=rough),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield device


@contextmanager
def _turn(device: torch.device, values: int) -> Iterator[None]:
    # The lock comes first, since a new thread inherits the count that another task has set.
    with _all_cores:
        threads = torch.get_num_threads()
        if threads > 1 or device.type != "cpu":
            torch.set_num_threads(1 if values < WORTH_THREADS else _share_of(threads))
            try:
                yield
            finally:
                torch.set_num_threads(threads)
            return
    yield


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
    """Let `rough` convolutions on CUDA use TF32, whose three digits a precise model cannot bear."""
    if device.type != "cuda":
        return nullcontext()
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=rough)


class Weights:
    """A prior as one node of a graph, copied to each device once."""

    def __init__(self, prior: Prior, token: str) -> None:
        self.prior, self.token = prior, token
        self.scattered: Any = None  # This is a future for it, on which helpers depend.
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

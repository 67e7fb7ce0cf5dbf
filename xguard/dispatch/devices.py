"""Which device a task uses. The task decides, since only it knows its worker's hardware."""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch

from xguard.dispatch.heap import reusing_memory
from xguard.priors.corrected import CorrectedPrior
from xguard.priors.prior import Prior

CPU = torch.device("cpu")
WORTH_THREADS = 2**14  # values in the frames of all members; threads only slow fewer down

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
    """For a task whose frames hold so many `values`, or for a helper, which waits for no turn.

    Tasks take turns where torch has several threads, or they share one card.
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
    with _all_cores:  # first, since a new thread inherits the count that another task has set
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
    """A pool's processes would each take every core, as would a cluster's once numba has run."""
    if multiprocessing.parent_process() is None:
        return threads
    told = os.environ.get("OMP_NUM_THREADS", "")
    return min(threads, int(told) if told.isdecimal() else 1)


def where(device: torch.device, worker: Any) -> str:
    card = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return f"{device}{card}" + (f" of worker {worker.name}" if worker else "")


def precision(device: torch.device, *, rough: bool = False) -> AbstractContextManager[object]:
    """`rough` convolutions on CUDA keep three digits, far fewer than a precise model needs."""
    if device.type != "cuda":
        return nullcontext()
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=rough)


class Weights:
    """A prior as one node of a graph, copied to each device once."""

    def __init__(self, prior: Prior, token: str) -> None:
        self.prior, self.token = prior, token
        self.scattered: Any = None  # a future for it, which helpers depend on
        self._copies: dict[torch.device, Prior] = {}

    @cached_property
    def rough(self) -> bool:
        """Whether a step's noise dwarfs the third digit of what its networks add."""
        return isinstance(self.prior, CorrectedPrior) and self.prior.nearly_linear

    def on(self, device: torch.device) -> Prior:
        if device.type == "cpu":
            return self.prior
        if device not in self._copies:
            self._copies[device] = deepcopy(self.prior).to(device)
        return self._copies[device]

    def __reduce__(self) -> tuple[type, tuple[Prior, str]]:
        return Weights, (self.prior, self.token)

    def __dask_tokenize__(self) -> str:
        return self.token

"""Have the C library keep freed memory while torch works, and not fetch it anew for each tensor.

`distributed` starts its workers with MALLOC_TRIM_THRESHOLD_, under which glibc maps and zeroes
fresh pages for every tensor above 128 kB. That makes a small network three times as slow.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import cast

TRIM, MMAP = -1, -3  # These are the parameters of mallopt.
# Unless it is told others, glibc reaches at most these by itself.
GLIBCS_MOST = {TRIM: 2**26, MMAP: 2**25}
WORKING = {TRIM: 2**28, MMAP: 2**25}
VARIABLES = {TRIM: "MALLOC_TRIM_THRESHOLD_", MMAP: "MALLOC_MMAP_THRESHOLD_"}

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def shared_by_threads[Setting: Callable[[], AbstractContextManager[None]]](
    setting: Setting,
) -> Setting:
    """Have a process-wide `setting` hold from when its first user enters until the last leaves."""
    lock, active, users = threading.Lock(), ExitStack(), 0

    @contextmanager
    def shared() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                active.enter_context(setting())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    active.close()

    return cast(Setting, shared)


@shared_by_threads
@contextmanager
def reusing_memory() -> Iterator[None]:
    _configure(WORKING)
    try:
        yield
    finally:
        _configure(_at_rest())


def _configure(sizes: dict[int, int]) -> None:
    for parameter, size in sizes.items():
        if _glibc is not None:
            _glibc.mallopt(parameter, size)


def _at_rest() -> dict[int, int]:
    told = {key: os.environ.get(name, "") for key, name in VARIABLES.items()}
    if not any(told.values()):
        return GLIBCS_MOST
    return {key: int(text) if text.isdecimal() else 2**17 for key, text in told.items()}

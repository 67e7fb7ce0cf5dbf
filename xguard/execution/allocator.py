"""Have the C library keep freed memory while torch works, and not fetch it anew for each tensor.

`distributed` starts its workers with MALLOC_TRIM_THRESHOLD_, under which glibc maps and zeroes
fresh pages for every tensor above 128 kB. That makes a small network three times as slow.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

TRIM, MMAP = -1, -3  # These are the parameters of mallopt.
# Unless it is told others, glibc reaches at most these by itself.
GLIBCS_MOST = {TRIM: 2**26, MMAP: 2**25}
WORKING = {TRIM: 2**28, MMAP: 2**25}
VARIABLES = {TRIM: "MALLOC_TRIM_THRESHOLD_", MMAP: "MALLOC_MMAP_THRESHOLD_"}

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_lock, _users = threading.Lock(), 0


@contextmanager
def reusing_memory() -> Iterator[None]:
    _count(+1)
    try:
        yield
    finally:
        _count(-1)


def _count(change: int) -> None:
    global _users
    with _lock:
        _users += change
        if _glibc is None:
            return
        for parameter, size in (WORKING if _users else _at_rest()).items():
            _glibc.mallopt(parameter, size)


def _at_rest() -> dict[int, int]:
    told = {key: os.environ.get(name, "") for key, name in VARIABLES.items()}
    if not any(told.values()):
        return GLIBCS_MOST
    return {key: int(text) if text.isdecimal() else 2**17 for key, text in told.items()}

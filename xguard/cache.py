"""The user's cache folder: downloads, and what results refer to but do not hold."""

import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import pooch

KEPT_BYTES = 2**31  # Beyond this, the files that were used longest ago are removed.


def is_url(text: str) -> bool:
    return text.startswith(("http://", "https://"))


def retrieve(url: str, known_hash: str | None) -> Path:
    """Download `url` into pooch's cache, unless it is there, and check it against its hash."""
    if not known_hash:
        raise ValueError("A file at a URL needs known_hash='sha256:...', its checksum.")
    return Path(pooch.retrieve(url, known_hash, path=pooch.os_cache("xguard")))


def _folder() -> Path:
    return Path(pooch.os_cache("xguard")) / "results"


def find_kept(digest: str) -> Path | None:
    """Return the file that was kept under this SHA-256, if it is still there."""
    path = _folder() / f"{digest}.safetensors"
    # The name comes from a result's attributes, so it must not lead out of the folder.
    if not (re.fullmatch("[0-9a-f]{64}", digest) and path.is_file()):
        return None
    with suppress(OSError):
        os.utime(path)
    return path


def keep(digest: str, write: Callable[[Path], None]) -> None:
    """Have `write` make the file for this SHA-256, where only this user can read it."""
    try:
        _folder().mkdir(0o700, parents=True, exist_ok=True)
        write(_folder() / f"{digest}.safetensors")
    except OSError as error:
        warnings.warn(
            f"Another process will not be able to continue this result, since {_folder()} cannot "
            f"be written ({error}). Set XDG_CACHE_HOME to a folder that can.",
            stacklevel=2,
        )
        return
    with suppress(OSError):  # Another process may be removing the same files.
        files = sorted(_folder().glob("*.safetensors"), key=lambda path: -path.stat().st_mtime)
        totals = list(accumulate(path.stat().st_size for path in files))
        for path, total in zip(files[1:], totals[1:], strict=True):
            if total > KEPT_BYTES:
                path.unlink()

"""Write a file whole or not at all, and fetch a file at a URL."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pooch


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` unless an error is raised."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_url(text: str) -> bool:
    return text.startswith(("http://", "https://"))


def retrieve(url: str, known_hash: str | None) -> Path:
    """Download `url` into pooch's cache, unless it is there, and check it against its hash."""
    if not known_hash:
        raise ValueError("A file at a URL needs known_hash='sha256:...', its checksum.")
    return Path(pooch.retrieve(url, known_hash, path=pooch.os_cache("xguard")))

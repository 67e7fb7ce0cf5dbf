"""Files at a URL, checked against a hash and kept in pooch's cache folder."""

from pathlib import Path

import pooch


def is_url(text: str) -> bool:
    return text.startswith(("http://", "https://"))


def retrieve(url: str, known_hash: str | None) -> Path:
    if not known_hash:
        raise ValueError("A file at a URL needs known_hash='sha256:...', its checksum.")
    return Path(pooch.retrieve(url, known_hash, path=pooch.os_cache("xguard")))

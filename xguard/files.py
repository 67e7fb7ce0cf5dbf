"""Keep users' files safe: write them whole, one job at a time, and never over an input."""

import io
import os
import pickle
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import cloudpickle
import filelock
import xarray as xr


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


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other jobs from writing `path`, or raise if one is doing so.

    The lock is the operating system's, which shared file systems pass between machines, and which
    ends with the process that holds it.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    marker = path.with_name(f".{path.name}.xguard-lock")
    busy = BlockingIOError(
        f"Another job is writing {path}. Run this one again when that has ended."
    )
    try:
        held = filelock.FileLock(marker).acquire(blocking=False)
    except filelock.Timeout:
        raise busy from None
    with held:
        # A lock on a file that its last holder has just removed would keep nobody out.
        if not marker.exists():
            raise busy
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot remove a file that is open.
                marker.unlink()


def require_apart(argument: str, output: Path, inputs: Iterable[object]) -> None:
    """Refuse an `output` that is one of the `inputs`, lies in one, or holds one.

    Inputs are paths, lists of them, or xarray objects that came from files.
    """
    target = output.expanduser().resolve()
    for path in (path.expanduser().resolve() for each in inputs for path in _paths_behind(each)):
        linked = path.exists() and target.exists() and path.samefile(target)
        if linked or path.is_relative_to(target) or target.is_relative_to(path):
            raise FileExistsError(
                f"{argument} {output} would overwrite {path}, which this call also uses. Give "
                "another path."
            )


def _paths_behind(source: object) -> list[Path]:
    if isinstance(source, str | os.PathLike):
        return [Path(source)]
    if isinstance(source, list | tuple):
        return [path for each in source for path in _paths_behind(each)]
    if not isinstance(source, xr.Dataset | xr.DataArray):
        return []
    parts = [source, *source.values()] if isinstance(source, xr.Dataset) else [source]
    found = [Path(part.encoding["source"]) for part in parts if "source" in part.encoding]

    # Arithmetic forgets an array's source, but a lazy one still holds its store's path somewhere.
    class Finder(cloudpickle.Pickler):
        def persistent_id(self, part: object) -> None:
            if isinstance(part, Path):
                found.append(part)

    with suppress(TypeError, pickle.PicklingError):  # What cannot be walked names no more paths.
        Finder(io.BytesIO(), protocol=5, buffer_callback=lambda _: None).dump(source)
    return found

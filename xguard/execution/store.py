"""A result in Zarr, which takes its name only when it is whole."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from dask.base import is_dask_collection, tokenize
from dask.utils import format_bytes

from xguard.arguments import listed
from xguard.execution.plan import Segment, SharedInputs
from xguard.files import require_apart

MARK = "xguard_run"
BEST_COMPRESSION = 4  # Samples are noisy, so only a mask makes them much smaller.


@dataclass(frozen=True)
class Store:
    path: Path
    overwrite: bool

    @classmethod
    def at(cls, path: str | os.PathLike[str] | None, overwrite: bool) -> Store | None:
        if path is None:
            return None
        if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
            raise ValueError(
                f"store={path!r}: give a path, in a folder that all workers can reach."
            )
        store = cls(Path(path).expanduser().resolve(), overwrite)
        markers = (store.path / name for name in (".zgroup", "zarr.json"))
        vacant = store.path.is_dir() and not any(store.path.iterdir())
        if store.path.exists() and not vacant and not any(marker.exists() for marker in markers):
            raise FileExistsError(f"{path} exists, and is not a Zarr store. Give another store=.")
        return store

    @property
    def workshop(self) -> Path:
        return self.path.with_name(f"{self.path.name}.xguard-partial")

    @property
    def unfinished(self) -> Path:
        return self.workshop / "unfinished"

    @property
    def progress(self) -> Path:
        return self.workshop / "progress"

    def require_room(self, size: int) -> None:
        """Refuse a result of `size` bytes that no compression would fit on the store's disk."""
        disk = shutil.disk_usage(next(folder for folder in self.path.parents if folder.exists()))
        if size > BEST_COMPRESSION * disk.total:
            raise OSError(
                f"The result takes {format_bytes(size)}, and the disk of {self.path} holds "
                f"{format_bytes(disk.total)}. Give fewer members or steps, or another store=."
            )

    def require_apart(self, *inputs: object) -> None:
        """Refuse to replace what the call reads. Without `overwrite`, nothing is replaced."""
        if self.overwrite and self.path.exists():
            require_apart("store=", self.path, inputs)

    def earlier(self) -> dict[str, Any]:
        """Return the identity of the run that a call may be repeating."""
        return _identity(self.unfinished) or ({} if self.overwrite else _identity(self.path))

    def holds(self, identity: Mapping[str, Any]) -> bool:
        """Return whether this run is finished, and raise if another is in its way."""
        if not self.overwrite and _identity(self.path) == identity:
            return True
        for path, state in ((self.path, "the result"), (self.unfinished, "the unfinished result")):
            found = _identity(path)
            # An unfinished run that has written nothing, as after a refusal, is not worth keeping.
            valuable = any((path if path == self.path else self.progress).glob("*"))
            if not self.overwrite and found != identity and valuable:
                differing = [key for key in identity if found and found.get(key) != identity[key]]
                raise FileExistsError(
                    f"{self.path} holds {state} of another run"
                    + f", which differs in its {listed(differing)}" * bool(differing)
                    + ". Give another store=, or overwrite=True to replace it."
                )
        return False

    def begin(
        self, skeleton: xr.Dataset, fields: Sequence[str], identity: Mapping[str, Any]
    ) -> None:
        """Write all but the `fields`, which are lazy, unless this run has done so before."""
        if _identity(self.unfinished) == identity:
            return
        self._tidy()
        skeleton = skeleton.assign_attrs({MARK: json.dumps(identity)})
        for name, variable in skeleton.variables.items():
            if name not in fields:
                variable.load()
        draft = self.workshop / uuid.uuid4().hex
        skeleton.to_zarr(draft, compute=False, zarr_format=2, safe_chunks=False)
        draft.rename(self.unfinished)

    def finish(self) -> None:
        if self.path.exists():
            self.path.rename(self.workshop / uuid.uuid4().hex)
        self.unfinished.rename(self.path)
        self._tidy()

    def _tidy(self) -> None:
        # The frames are renamed first, so that no progress outlives them, or the reverse.
        if self.unfinished.exists():
            self.unfinished.rename(self.workshop / uuid.uuid4().hex)
        if self.workshop.exists():
            shutil.rmtree(self.workshop)

    def reopened(self, skeleton: xr.Dataset, fields: Sequence[str]) -> xr.Dataset:
        stored = xr.open_zarr(self.path, decode_cf=False)
        result = skeleton.assign({n: skeleton[n].copy(data=stored[n].data) for n in fields})
        result.encoding["source"] = str(self.path)
        return result


def _identity(path: Path) -> dict[str, Any]:
    attributes = path / ".zattrs"
    return (
        json.loads(json.loads(attributes.read_bytes()).get(MARK, "{}"))
        if attributes.exists()
        else {}
    )


def inputs_of(runs: Sequence[Sequence[Segment]], shared: SharedInputs) -> dict[str, str]:
    """Digest all the data that decide a run."""
    segments = [segment for own in runs for segment in own]
    likelihoods = [run.likelihoods for _, run in segments if run.likelihoods]
    backgrounds = [error for _, run in segments for error in run.backgrounds.values() if error]
    given = (
        {} if shared.start_error is None else {"start error": _array_digest([shared.start_error])}
    )
    return given | {
        "period": _array_digest([run.times[run.steps >= run.first] for _, run in segments]),
        "start": _array_digest([origin.frames for origin, _ in segments]),
        "forcing": _array_digest([_within_the_year(run.phase) for _, run in segments]),
        "grid values": _array_digest(
            [part for _, run in segments for part in (run.known_steps, run.known)]
        ),
        "background": _array_digest(
            [part for d in backgrounds for part in (d.deviation, d.weight)]
            + [np.array(astuple(error)) for d in backgrounds for _, error in d.amounts]
        ),
        "observations": _array_digest(
            [a for r in likelihoods for a in (r.step, r.operator.indices, r.operator.data, r.value)]
        ),
        "errors": _array_digest(
            [a for r in likelihoods for a in (r.variance, r.tolerance, r.persistence)]
        ),
        "operators": " ".join(tokenize(q.function) for q in shared.quantities if q.function),
    }


def _within_the_year(phase: np.ndarray) -> np.ndarray:
    """Drop the whole years, which the period holds and which would cost a digest its digits."""
    return np.concatenate([phase[..., :1] % 1, phase[..., 1:]], -1)


def _array_digest(arrays: Sequence[Any]) -> str:
    total = hashlib.sha256()
    for array in arrays:
        if is_dask_collection(array):
            total.update(array.name.encode())
        else:  # Another machine may round the last digits otherwise.
            total.update(
                np.ascontiguousarray(array, "f4" if array.dtype.kind == "f" else "i8").data
            )
    return total.hexdigest()[:16]

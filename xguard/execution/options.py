"""The arguments that `forecast` and `assimilate` share, and whether their result fits in memory."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from dask.utils import format_bytes

from xguard.arguments import chosen_seed, refuse, whole_number
from xguard.execution.devices import check_device
from xguard.execution.store import Store
from xguard.grid.deviations import deviations_on
from xguard.grid.gridded import Gridded

type Chunks = Mapping[Hashable, int] | int | str | None
DEFAULT_MEMBERS = 32
# Past these limits, even planning a lazy result takes minutes.
MOST_MEMBERS, MOST_STEPS, MOST_TASKS = 10**5, 10**6, 10**5
COPIES = 2  # A result is held this many times while its blocks are joined.
WORKING_FRAMES = 24  # An analysis holds about this many frames for each member.
CHUNK_BYTES = 2**28
HELD_VALUES = 2**27  # The earlier frames that means over time need hold at most this many values.
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Options:
    """The arguments that both calls take, checked."""

    members: np.ndarray
    seed: int
    chunks: dict[str, int] | None
    device: str | None
    store: Store | None = None
    keeps_state: bool = False  # A restart needs the last state.
    feedback: bool = False
    start_error: np.ndarray | None = None

    @property
    def lazy(self) -> bool:
        return self.chunks is not None and self.store is None

    @property
    def in_memory(self) -> bool:
        return self.chunks is None and self.store is None

    @classmethod
    def of(
        cls,
        gridded: Gridded,
        members: int | None,
        seed: int | None,
        chunks: Chunks,
        device: Any,
        store: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
    ) -> Options:
        check_device(device)
        labels = gridded.members
        count = member_count(members)
        if labels is None:
            labels = np.arange(count)
        elif members is not None and count != len(labels):
            raise ValueError(
                f"members={members}, but the data have {len(labels)} along "
                f"{gridded.axes.member!r}, and each continues as itself. Leave members= out, or "
                "select members first."
            )
        for dim, values in ((gridded.axes.member, labels), ("trajectory", gridded.trajectories)):
            if len(np.unique(values)) < len(values):
                raise ValueError(
                    f"The labels of {dim!r} repeat, and equal labels would get equal noise. Number "
                    f"them, as in ds.assign_coords({dim}=range({len(values)}))."
                )
        target = Store.at(store, overwrite)
        if seed is None and target:
            seed = target.earlier().get("seed")
        return cls(labels, chosen_seed(seed), _chunk_sizes(gridded, chunks), device, target)

    def with_feedback(self, chunks: Chunks) -> Options:
        return replace(self.at_once("feedback=", chunks), feedback=True)

    def with_start_error(self, gridded: Gridded, given: Any) -> Options:
        error = None if given is None else deviations_on(gridded, given, "start_error")
        return replace(self, start_error=error)

    def at_once(self, argument: str, chunks: Chunks) -> Options:
        """Have the result computed in memory, as this `argument` needs."""
        if chunks is not None or self.store:
            raise ValueError(
                f"{argument} needs the whole run and its result in memory, so that cannot be lazy "
                "or go to a store. Leave chunks= and store= out, take shorter periods if memory is "
                "short, and write the result with to_zarr()."
            )
        return replace(self, chunks=None)


def member_count(members: int | None) -> int:
    count = DEFAULT_MEMBERS if members is None else whole_number("members", members, 1)
    if count > MOST_MEMBERS:
        refuse("members", members, f"at most {MOST_MEMBERS:,}, and make more with other seeds")
    return count


def _chunk_sizes(gridded: Gridded, chunks: Chunks) -> dict[str, int] | None:
    if chunks is None or chunks == "auto":
        return {} if chunks or gridded.lazy else None
    names = {gridded.axes.member: "realization", gridded.axes.time_dim: "time"}
    names |= {"realization": "realization", "time": "time", "trajectory": "trajectory"}
    if isinstance(chunks, int):
        chunks = {"realization": chunks, "time": chunks}
    if not isinstance(chunks, Mapping) or set(chunks) - set(names):
        raise ValueError(
            f"chunks={chunks!r}: give 'auto', or sizes for 'realization', 'time' or 'trajectory', "
            "as in {'realization': 8, 'time': 100}. Space is never split."
        )
    return {
        names[dim]: size if size == -1 else whole_number(f"chunks[{dim!r}]", size, 1)
        for dim, size in chunks.items()
        if size != "auto"
    }


def memory_limit() -> int:
    """Return this machine's memory, or the container's."""
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.is_file() else ""
    return min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else 2**63)


def require_room(gridded: Gridded, options: Options, steps: int, *, coupled: bool) -> None:
    """Refuse a result that cannot fit in memory, unless it is lazy and may go to other machines."""
    members = len(options.members)
    frame, limit = gridded.size * gridded.dtype.itemsize, memory_limit()
    result = members * len(gridded.trajectories) * steps * frame
    working = coupled * WORKING_FRAMES * members * gridded.size * 4
    if options.store:
        options.store.require_room(result)
    if not options.in_memory or COPIES * result + working <= limit:
        return
    if working > limit:
        raise MemoryError(
            f"An analysis holds all {members:,} members at once, in {format_bytes(working)}, and "
            f"this machine has {format_bytes(limit)}. Give "
            f"members={members * limit // working // 2}, or chunks='auto' and larger workers."
        )
    together = members if coupled else min(members, max(1, CHUNK_BYTES // frame // 32))
    chunks = {"realization": together, "time": min(steps, max(1, CHUNK_BYTES // frame // together))}
    raise MemoryError(
        f"The result, {members:,} members of {steps:,} steps, takes {format_bytes(result)}, and "
        f"twice that while it is made. This machine has {format_bytes(limit)}. Give "
        f"chunks={chunks} for a lazy result, or store= to stream it to Zarr."
    )


def require_room_for_means(gridded: Gridded, members: int, reach: int) -> None:
    """Refuse means over time whose earlier frames are too many to hold."""
    most = HELD_VALUES // (members * gridded.size)
    if reach > most:
        raise ValueError(
            f"A mean over time covers {reach + 1} steps, and these members of this grid can hold "
            f"{most + 1}. Leave the longest means out, or use fewer members or a longer time step."
        )

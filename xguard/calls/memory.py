"""Refuse at once a request that cannot fit in memory."""

from pathlib import Path

import psutil
from dask.utils import format_bytes

from xguard.labels.gridded import Gridded

COPIES = 2  # of a result, while its blocks are joined
WORKING_FRAMES = 24  # that an analysis holds for each member
CHUNK_BYTES = 2**28
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def memory_limit() -> int:
    """This machine's memory, or the container's."""
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.is_file() else ""
    return min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else 2**63)


def require_room(gridded: Gridded, members: int, steps: int, *, lazy: bool, coupled: bool) -> None:
    """A lazy result may go to other machines, so only what is computed here is refused."""
    frame, limit = gridded.size * gridded.dtype.itemsize, memory_limit()
    result = members * len(gridded.trajectories) * steps * frame
    working = coupled * WORKING_FRAMES * members * gridded.size * 4
    if lazy or COPIES * result + working <= limit:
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

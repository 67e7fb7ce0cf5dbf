"""The arguments that `forecast` and `assimilate` share."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from xguard.arguments import chosen_seed, whole_number
from xguard.calls.store import Store
from xguard.dispatch.devices import check_device
from xguard.labels.gridded import Gridded

Chunks: TypeAlias = Mapping[Hashable, int] | int | str | None
DEFAULT_MEMBERS = 32


@dataclass(frozen=True)
class Options:
    """The arguments that both calls take, checked."""

    members: np.ndarray
    seed: int
    chunks: dict[str, int] | None
    device: str | None
    store: Store | None = None
    keeps_state: bool = False  # for a restart
    feedback: bool = False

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
    ) -> "Options":
        check_device(device)
        labels = gridded.members
        count = None if members is None else whole_number("members", members, 1)
        if labels is None:
            labels = np.arange(count or DEFAULT_MEMBERS)
        elif count not in (None, len(labels)):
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

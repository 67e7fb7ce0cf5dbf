"""How a call's members, trajectories and steps are divided among tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
from dask.array.core import normalize_chunks

from xguard.assimilation.method import Method
from xguard.execution.options import MOST_TASKS
from xguard.execution.plan import Segment

BLOCK_VALUES = 2**24  # One task's result has about this many values, unless the caller chooses.
MEMBER_VALUES = 2**21  # So do the frames that a chunk of members samples at a time.
# A CPU gains nothing from a batch of trajectories with more values in a frame. A card does.
BATCH_VALUES = 2**13
BLOCKS, BLOCK_FRAMES = 8, (32, 128)  # Fewer tasks cost less, but the progress bar counts them.


@dataclass(frozen=True)
class Chunking:
    """A task has the members between two `edges`, one of the `batches`, and so many `frames`.

    `member_chunks` are those of the result.
    """

    member_chunks: list[int]
    edges: list[int]
    batches: list[list[int]]
    frames: int

    @classmethod
    def of(
        cls,
        method: Method,
        trajectories: Sequence[Sequence[Segment]],
        members: int,
        size: int,
        chunks: Mapping[str, int],
        workers: int,
        *,
        gpu: bool = False,
    ) -> Chunking:
        """Choose the sizes that `chunks` leaves open."""
        longest = max(len(run.steps) for _, run in trajectories[0])
        held = size * min(method.stride, longest)
        each = -(-members // max(1, workers // len(trajectories)))
        wanted = chunks.get("realization", min(each, max(1, MEMBER_VALUES // held)))
        member_chunks = normalize_chunks(wanted, (members,))[0]
        edges = np.cumsum([0, *((members,) if method.couples else member_chunks)]).tolist()
        batch_values = MEMBER_VALUES if gpu else BATCH_VALUES
        fitting = min(batch_values // (edges[1] * size), -(-len(trajectories) // workers))
        most = chunks.get("trajectory", max(1, fitting))
        batches = _batches(trajectories, len(trajectories) if most == -1 else most, method)
        rows = edges[1] * max(map(len, batches))
        usual = int(np.clip(longest // BLOCKS, *BLOCK_FRAMES))
        frames = chunks.get("time", min(usual, max(1, BLOCK_VALUES // (rows * size))))
        frames = longest if frames == -1 else frames
        steps = sum(len(run.steps) for _, run in trajectories[0])
        if (tasks := len(member_chunks) * len(batches) * -(-steps // frames)) > MOST_TASKS:
            raise ValueError(
                f"This takes {tasks:,} tasks, and a call may have {MOST_TASKS:,}. Give larger "
                "chunks=, fewer members, or a shorter period."
            )
        return cls(list(member_chunks), edges, batches, frames)

    @property
    def members(self) -> list[slice]:
        return [slice(*pair) for pair in pairwise(self.edges)]


def _batches(
    trajectories: Sequence[Sequence[Segment]], most: int, method: Method
) -> list[list[int]]:
    """Group neighbours that differ in nothing but their start, for one task to sample together."""
    any_time = method.mixes_times

    def course(i: int) -> object:
        segments = trajectories[i]
        own = (
            origin.approach or run.likelihoods or run.known_steps.size for origin, run in segments
        )
        if method.couples or any(own):
            return i
        return [
            (
                origin.cold,
                origin.frames.shape[1],
                len(run.steps),
                None if any_time else run.steps[0],
            )
            for origin, run in segments
        ]

    alike = (list(group) for _, group in groupby(range(len(trajectories)), course))
    return [group[i : i + most] for group in alike for i in range(0, len(group), most)]

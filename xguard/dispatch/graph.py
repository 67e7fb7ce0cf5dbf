"""The dask graph of an ensemble: a chain of tasks through time for each chunk of members."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.delayed import Delayed, delayed

from xguard.dispatch.devices import Weights
from xguard.dispatch.run import Common, Origin, Run
from xguard.dispatch.task import sample_block
from xguard.sampling.all_at_once import AllAtOnce
from xguard.sampling.method import Method

BLOCK_VALUES = 2**24  # in the result of one task, unless the caller chooses
MEMBER_VALUES = 2**21  # in the frames that a chunk of members samples at a time, likewise
BATCH_VALUES = 2**13  # in one frame of a batch of trajectories; a CPU gains nothing from more
LONGEST_BLOCK = 32  # frames; also the grain of the progress bar

Segment = tuple[Origin, Run]


def ensemble_array(
    weights: Weights,
    method: Method,
    common: Common,
    trajectories: Sequence[Sequence[Segment]],
    streams: Sequence[Sequence[int]],
    chunks: Mapping[str, int],
) -> tuple[da.Array, list[list[Delayed]]]:
    """Lazy samples (members, trajectories, steps, state), and the `State` after each segment.

    Each trajectory is one or more segments of time, and `streams` holds its members' noise keys.
    `chunks` may size "realization", "trajectory" and "time". Coupled members share a task whatever
    it says.
    """
    members, size = len(streams[0]), weights.prior.geometry.size
    held = size * min(method.stride, max(len(run.steps) for _, run in trajectories[0]))
    wanted = chunks.get("realization", max(1, MEMBER_VALUES // held))
    member_chunks = normalize_chunks(wanted, (members,))[0]
    edges = np.cumsum([0, *((members,) if method.couples else member_chunks)])
    most = chunks.get("trajectory", max(1, BATCH_VALUES // (edges[1] * size)))
    batches = _batches(trajectories, len(trajectories) if most == -1 else most, method)
    rows = edges[1] * max(map(len, batches))
    frames = chunks.get("time", int(np.clip(BLOCK_VALUES // (rows * size), 1, LONGEST_BLOCK)))

    prior_node = delayed(weights, name=f"xguard-prior-{weights.token}", traverse=False)
    shared = prior_node, _node(method), _node(common)

    last_states = []

    def blocks(chunk: slice, batch: list[int]) -> list[list[da.Array]]:
        keys = list(zip(*(streams[i][chunk] for i in batch), strict=True))
        chains, states = [], []
        for segments in zip(*(trajectories[i] for i in batch), strict=True):
            origin = Origin.together(
                [origin.of_members(chunk) for origin, _ in segments], len(keys)
            )
            run = Run.together([run for _, run in segments])
            chain, state = _chain(shared, method, common, origin, run, keys, chunk, frames)
            chains += chain
            states.append(state)
        last_states.append(states)
        return [[block] for block in chains]

    grid = [[blocks(chunk, b) for b in batches] for chunk in map(slice, edges[:-1], edges[1:])]
    return da.block(grid).rechunk({0: member_chunks}), last_states


def _batches(
    trajectories: Sequence[Sequence[Segment]], most: int, method: Method
) -> list[list[int]]:
    """Neighbours that differ in nothing but their start, which one task samples together."""
    any_time = not isinstance(method, AllAtOnce)  # whose windows have one phase for all members

    def course(i: int) -> object:
        segments = trajectories[i]
        if method.couples or any(run.readings or run.known_steps.size for _, run in segments):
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


def _node(value: Any) -> Delayed:
    """`value` as it is: dask would otherwise take a dataclass apart and search its contents."""
    return delayed(value, name=f"xguard-input-{uuid.uuid4().hex}", traverse=False)


def _chain(
    shared: tuple[Delayed, ...],
    method: Method,
    common: Common,
    origin: Origin,
    run: Run,
    keys: Sequence[Sequence[int]],
    members: slice,
    frames: int,
) -> tuple[list[da.Array], Delayed]:
    """The blocks of one run and its last state, for the noise `keys` (members, trajectories).

    A task samples `method.lag` steps beyond the frames that it gives.
    """
    begin, end = int(run.steps[0]), int(run.steps[-1]) + 1
    state, resume, first, blocks = _node(origin), begin, run.first, []
    for count in normalize_chunks(frames, (end - run.first,))[0]:
        stop = first + count
        strides = -(-(stop + method.lag - begin) // method.stride)
        frontier = min(begin + strides * method.stride, end)
        part = run.part(min(resume, first), frontier, members)
        known = part.known if part.known_steps.size else np.empty(part.known.shape)
        part_node, streams = _node(replace(part, known=None)), _node(keys)
        task = delayed(sample_block, name="xguard-sample", pure=False, nout=2)
        state, values = task(*shared, part_node, known, state, streams, resume, stop)
        shape = (len(keys), len(keys[0]), count, origin.frames.shape[-1])
        blocks.append(da.from_delayed(values, shape, common.dtype))
        resume, first = frontier, stop
    return blocks, state

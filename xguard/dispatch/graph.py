"""The dask graph of an ensemble: a chain of tasks through time for each chunk of members."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import dask.array as da
from dask.array.core import normalize_chunks
from dask.delayed import Delayed, delayed

from xguard.dispatch.devices import Weights
from xguard.dispatch.division import Division, Segment
from xguard.dispatch.run import Common, Origin, Run
from xguard.dispatch.sink import Chain, Sink, store_block
from xguard.dispatch.task import sample_block
from xguard.sampling.method import Method


@dataclass
class Graph:
    """`samples` are (members, trajectories, steps, state), unless they go to a sink.

    `states` holds the `State` after each segment, for each chain of them. Each task also gives a
    receipt, which names the devices that it used.
    """

    samples: Any = None
    states: list[list[Delayed]] = field(default_factory=list)
    receipts: list[Delayed] = field(default_factory=list)


def ensemble_graph(
    weights: Weights,
    method: Method,
    common: Common,
    trajectories: Sequence[Sequence[Segment]],
    streams: Sequence[Sequence[int]],
    division: Division,
    sink: Sink | None = None,
) -> Graph:
    """Each trajectory is one or more segments of time. `streams` holds its members' noise keys.

    With a `sink`, there are tasks only for the blocks that it lacks.
    """
    prior_node = delayed(weights, name=f"xguard-prior-{weights.token}", traverse=False)
    shared, sink_node = (prior_node, _node(method), _node(common)), _node(sink)
    graph, arrays = Graph(), [[[] for _ in division.batches] for _ in division.members]  # type: ignore[var-annotated]
    for b, batch in enumerate(division.batches):
        segments = list(zip(*(trajectories[i] for i in batch), strict=True))
        runs = [Run.together([run for _, run in own]) for own in segments]
        blocks = [list(_blocks(run, method, division.frames)) for run in runs]
        for m, members in enumerate(division.members):
            keys = list(zip(*(streams[i][members] for i in batch), strict=True))
            keys_node, offset, states = _node(keys), 0, []
            for own, run, its_blocks in zip(segments, runs, blocks, strict=True):
                chain = Chain(members.start, batch[0], offset)
                origins = [origin.of_members(members) for origin, _ in own]
                done = sink.done(chain) if sink else 0
                origin = Origin.together(origins, len(keys))
                state = _node(origin)
                if isinstance(origin.frames, da.Array):
                    state = delayed(replace)(
                        _node(replace(origin, frames=None)), frames=_whole(origin.frames)
                    )
                state = delayed(Sink.state)(sink_node, _node(chain)) if done else state
                for block in (b for b in its_blocks if b.stop - run.first > done):
                    known = _whole(run.known_in(block.begin, block.frontier, members))
                    arguments = (
                        *shared,
                        block.run,
                        known,
                        state,
                        keys_node,
                        block.resume,
                        block.stop,
                    )
                    if sink:
                        task = delayed(store_block, pure=False, nout=2)
                        state, receipt = task(
                            sink_node, _node(chain), block.stop - run.first, *arguments
                        )
                    else:
                        task = delayed(sample_block, pure=False, nout=3)
                        state, values, receipt = task(*arguments)
                        shape = (len(keys), len(batch), block.count, weights.prior.geometry.size)
                        arrays[m][b].append([da.from_delayed(values, shape, common.dtype)])
                    graph.receipts.append(receipt)
                offset += int(run.steps[-1]) + 1 - run.first
                states.append(state)
            graph.states.append(states)
    if not sink:
        graph.samples = da.block(arrays).rechunk({0: tuple(division.member_chunks)})
    return graph


@dataclass(frozen=True)
class _Block:
    """It samples from `resume` up to `frontier`, and gives the `count` frames before `stop`.

    Its part of the `run` is one node for all members, so no observation is in the graph twice.
    """

    run: Delayed
    resume: int
    frontier: int
    stop: int
    count: int

    @property
    def begin(self) -> int:
        return min(self.resume, self.stop - self.count)


def _blocks(run: Run, method: Method, frames: int) -> Iterator[_Block]:
    """Each samples `method.lag` steps beyond the frames that it gives."""
    begin, end = int(run.steps[0]), int(run.steps[-1]) + 1
    resume, first = begin, run.first
    for count in normalize_chunks(frames, (end - run.first,))[0]:
        stop = first + count
        strides = -(-(stop + method.lag - begin) // method.stride)
        frontier = min(begin + strides * method.stride, end)
        part = run.part(min(resume, first), frontier)
        part = replace(part, readings=run.readings and run.readings.between(resume, frontier))
        yield _Block(_node(part), resume, frontier, stop, count)
        resume, first = frontier, stop


def _whole(array: Any) -> Any:
    """Given a lazy array as it is, dask would repeat all its tasks for each one that takes it."""
    if not isinstance(array, da.Array):
        return array
    return array.rechunk(-1).to_delayed(optimize_graph=False).item()


def _node(value: Any) -> Delayed:
    """`value` as it is: dask would otherwise take a dataclass apart and search its contents."""
    return delayed(value, name=f"xguard-input-{uuid.uuid4().hex}", traverse=False)

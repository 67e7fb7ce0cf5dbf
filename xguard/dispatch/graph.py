"""The dask graph of an ensemble: a chain of tasks through time for each chunk of members."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from operator import call
from typing import Any

import dask
import dask.array as da
from dask.array.core import normalize_chunks
from dask.delayed import Delayed, delayed

from xguard.dispatch.devices import Weights
from xguard.dispatch.division import Division
from xguard.dispatch.run import Common, Origin, Run, Segment
from xguard.dispatch.sink import Chain, Sink, store_block
from xguard.dispatch.task import approached, sample_block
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
    workers: Sequence[str],
    division: Division,
    sink: Sink | None = None,
) -> Graph:
    """Each trajectory is one or more segments of time. `streams` holds its members' noise keys.

    Chains begin on the cluster's `workers` in turn, since dask would put them all beside the
    weights. With a `sink`, there are tasks only for the blocks that it lacks.
    """
    prior_node = delayed(weights, name=f"xguard-prior-{weights.token}", traverse=False)
    shared, sink_node = (prior_node, _node(method), _node(common)), _node(sink)
    graph, homes = Graph(), cycle(workers)
    arrays: list[list[list[Any]]] = [[[] for _ in division.batches] for _ in division.members]
    for b, batch in enumerate(division.batches):
        segments = zip(*(trajectories[i] for i in batch), strict=True)
        stretches = [_Stretch(own, method, division.frames) for own in segments]
        for m, members in enumerate(division.members):
            keys = list(zip(*(streams[i][members] for i in batch), strict=True))
            keys_node, offset, states = _node(keys), 0, []
            for stretch in stretches:
                run, chain = stretch.run, Chain(members.start, batch[0], offset)
                if done := sink.done(chain) if sink else 0:
                    state = delayed(Sink.state)(sink_node, _node(chain))
                else:
                    state = stretch.start(shared, members, keys)
                home = {"workers": [next(homes)], "allow_other_workers": True} if workers else {}
                for block in (each for each in stretch.blocks if each.stop - run.first > done):
                    known = _whole(run.known_in(block.begin, block.frontier, members))
                    given = *shared, block.run, known, state, keys_node, block.resume, block.stop
                    if sink:
                        place = sink_node, _node(chain), block.stop - run.first
                        state, receipt = _task(store_block, 2, home, *place, *given)
                    else:
                        state, values, receipt = _task(sample_block, 3, home, *given)
                        shape = (len(keys), len(batch), block.count, weights.prior.geometry.size)
                        arrays[m][b].append([da.from_delayed(values, shape, common.dtype)])
                    graph.receipts.append(receipt)
                    home = {}
                offset += int(run.steps[-1]) + 1 - run.first
                states.append(state)
            graph.states.append(states)
    if not sink:
        graph.samples = da.block(arrays).rechunk({0: tuple(division.member_chunks)})
    return graph


class _Stretch:
    """The `segments` of a batch of trajectories as one run, in `blocks` that all members share."""

    def __init__(self, segments: Sequence[Segment], method: Method, frames: int) -> None:
        self.origins = [origin for origin, _ in segments]
        self.run = Run.together([run for _, run in segments])
        self.blocks = list(_blocks(self.run, method, frames))
        first, self.approach = self.origins[0], None
        if first.approach:
            self.approach = delayed(call)(_node(first.approach), _whole(first.frames))

    def start(self, shared: Sequence[Delayed], members: slice, keys: Sequence[Any]) -> Delayed:
        if self.approach is not None:
            return delayed(approached)(*shared, self.approach, _node(members), _node(keys))
        origin = Origin.together([each.of_members(members) for each in self.origins], len(keys))
        if isinstance(origin.frames, da.Array):
            rest = _node(replace(origin, frames=None))
            return delayed(replace)(rest, frames=_whole(origin.frames))
        return _node(origin)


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


def _task(function: Callable[..., Any], results: int, home: dict[str, Any], *given: Any) -> Delayed:
    with dask.annotate(**home):
        return delayed(function, pure=False, nout=results)(*given)


def _whole(array: Any) -> Any:
    """Given a lazy array as it is, dask would repeat all its tasks for each one that takes it."""
    if not isinstance(array, da.Array):
        return array
    return array.rechunk(-1).to_delayed(optimize_graph=False).item()


def _node(value: Any) -> Delayed:
    """`value` as it is: dask would otherwise take a dataclass apart and search its contents."""
    return delayed(value, name=f"xguard-input-{uuid.uuid4().hex}", traverse=False)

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

from xguard.assimilation.method import Method
from xguard.execution.chunking import Chunking
from xguard.execution.devices import Weights
from xguard.execution.plan import InitialCondition, Run, Segment, SharedInputs
from xguard.execution.task import approached, sample_block
from xguard.execution.zarr_writer import Chain, ZarrWriter, store_block


@dataclass
class Graph:
    """The lazy `samples` (members, trajectories, steps, state), unless they go to a store.

    `states` holds the `State` after each segment, for each chain of them. Each task also gives a
    receipt, which names the devices that it used.
    """

    samples: Any = None
    states: list[list[Delayed]] = field(default_factory=list)
    receipts: list[Delayed] = field(default_factory=list)


def ensemble_graph(
    weights: Weights,
    method: Method,
    shared: SharedInputs,
    trajectories: Sequence[Sequence[Segment]],
    streams: Sequence[Sequence[int]],
    workers: Sequence[str],
    chunking: Chunking,
    writer: ZarrWriter | None = None,
) -> Graph:
    """Build the graph. Each trajectory is one or more segments, and `streams` holds its noise keys.

    Chains begin on the cluster's `workers` in turn, since dask would put them all beside the
    weights. With a `writer`, there are tasks only for the blocks that its store lacks.
    """
    prior_node = delayed(
        weights, name=f"xguard-prior-{weights.__dask_tokenize__()}", traverse=False
    )
    nodes, writer_node = (prior_node, _node(method), _node(shared)), _node(writer)
    graph, homes = Graph(), cycle(workers)
    arrays: list[list[list[Any]]] = [[[] for _ in chunking.batches] for _ in chunking.members]
    for b, batch in enumerate(chunking.batches):
        segments = zip(*(trajectories[i] for i in batch), strict=True)
        stretches = [_Stretch(own, method, chunking.frames) for own in segments]
        for m, members in enumerate(chunking.members):
            keys = list(zip(*(streams[i][members] for i in batch), strict=True))
            keys_node, offset, states = _node(keys), 0, []
            for stretch in stretches:
                run, chain = stretch.run, Chain(members.start, batch[0], offset)
                if done := writer.done(chain) if writer else 0:
                    state = delayed(ZarrWriter.state)(writer_node, _node(chain))
                else:
                    state = stretch.start(nodes, members, keys)
                home = {"workers": [next(homes)], "allow_other_workers": True} if workers else {}
                for block in (each for each in stretch.blocks if each.stop - run.first > done):
                    known = _whole(run.known_in(block.begin, block.frontier, members))
                    given = *nodes, block.run, known, state, keys_node, block.resume, block.stop
                    if writer:
                        place = writer_node, _node(chain), block.stop - run.first
                        state, receipt = _task(store_block, 2, home, *place, *given)
                    else:
                        state, values, receipt = _task(sample_block, 3, home, *given)
                        shape = (len(keys), len(batch), block.count, weights.prior.geometry.size)
                        arrays[m][b].append([da.from_delayed(values, shape, shared.dtype)])
                    graph.receipts.append(receipt)
                    home = {}
                offset += int(run.steps[-1]) + 1 - run.first
                states.append(state)
            graph.states.append(states)
    if not writer:
        graph.samples = da.block(arrays).rechunk({0: tuple(chunking.member_chunks)})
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

    def start(self, nodes: Sequence[Delayed], members: slice, keys: Sequence[Any]) -> Delayed:
        if self.approach is not None:
            return delayed(approached)(*nodes, self.approach, _node(members), _node(keys))
        origin = InitialCondition.together(
            [each.of_members(members) for each in self.origins], len(keys)
        )
        if isinstance(origin.frames, da.Array):
            rest = _node(replace(origin, frames=None))
            return delayed(replace)(rest, frames=_whole(origin.frames))
        return _node(origin)


@dataclass(frozen=True)
class _Block:
    """A task's steps: it samples from `resume` to `frontier`, and gives `count` before `stop`.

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
    """Divide a run into blocks, each of which samples `method.lag` steps beyond those it gives."""
    begin, end = int(run.steps[0]), int(run.steps[-1]) + 1
    resume, first = begin, run.first
    for count in normalize_chunks(frames, (end - run.first,))[0]:
        stop = first + count
        strides = -(-(stop + method.lag - begin) // method.stride)
        frontier = min(begin + strides * method.stride, end)
        part = run.part(min(resume, first), frontier)
        part = replace(
            part, likelihoods=run.likelihoods and run.likelihoods.between(resume, frontier)
        )
        yield _Block(_node(part), resume, frontier, stop, count)
        resume, first = frontier, stop


def _task(function: Callable[..., Any], results: int, home: dict[str, Any], *given: Any) -> Delayed:
    with dask.annotate(**home):
        return delayed(function, pure=False, nout=results)(*given)


def _whole(array: Any) -> Any:
    """Make a lazy array one node, since dask would repeat its tasks for each task that takes it."""
    if not isinstance(array, da.Array):
        return array
    return array.rechunk(-1).to_delayed(optimize_graph=False).item()


def _node(value: Any) -> Delayed:
    """Wrap `value` as it is, since dask would take a dataclass apart and search its contents."""
    return delayed(value, name=f"xguard-input-{uuid.uuid4().hex}", traverse=False)

"""Carry out a job's runs: now, lazily, or into a store."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from xguard.calls.job import Job
from xguard.calls.store import Store, inputs_of
from xguard.dispatch.division import Division
from xguard.dispatch.graph import Graph, ensemble_graph
from xguard.dispatch.progress import computed, current_client
from xguard.dispatch.run import Common, Segment
from xguard.dispatch.sink import Sink
from xguard.labels.output import field_of
from xguard.observations.quantities import Quantity
from xguard.priors.storage import digest
from xguard.sampling.method import State
from xguard.sampling.noise import stream_key

Runs = Sequence[Sequence[Segment]]
Label = Callable[[Any], xr.Dataset]
"""From samples (members, runs, steps, state) to the result."""


@dataclass
class Outcome:
    """A lazy one has only its `result`. `states` are the last, if the job keeps them."""

    result: xr.Dataset
    samples: Any = None
    states: list[State] = field(default_factory=list)
    verdicts: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))
    details: dict[str, str] = field(default_factory=dict)
    judged: bool = True  # whether the verdicts are known


def execute(
    job: Job,
    runs: Runs,
    label: Label,
    error_root: np.ndarray | None = None,
    quantities: Sequence[Quantity] = (),
) -> Outcome:
    """Each trajectory may have several `runs`, one after another."""
    gridded, options, chunks = job.gridded, job.options, job.options.chunks or {}
    threads = client.nthreads() if (client := current_client()) else {}
    workers = max(1, sum(threads.values()))
    division = Division.of(job.method, runs, len(options.members), gridded.size, chunks, workers)
    common = Common(
        job.climatology,
        np.diff(gridded.clock.phase(np.arange(2)), axis=0) % 1,
        options.seed,
        options.device,
        gridded.dtype,
        error_root,
        quantities,
        feedback=options.feedback,
        share=division.member_chunks[0] if "realization" in chunks else None,
        rivals=sum(map(len, runs)),
    )
    labels = np.repeat(gridded.trajectories, len(runs) // len(gridded.trajectories))
    streams = [[stream_key(name, member) for member in options.members] for name in labels]
    build = partial(ensemble_graph, job.weights, job.method, common, runs, streams, list(threads))
    if options.store:
        return _stored(job, options.store, runs, common, division, build, label)
    graph = build(division)
    if options.lazy:
        together = {1: chunks["trajectory"]} if "trajectory" in chunks else {}
        return Outcome(label(graph.samples.rechunk(together)), judged=False)
    last = [chain[-1] for chain in graph.states] if options.keeps_state else []
    samples, last, verdicts, receipts = computed(
        graph.receipts, graph.samples, last, _verdicts(graph)
    )
    return Outcome(label(samples), samples, last, _joined(verdicts), _devices(receipts))


def _verdicts(graph: Graph) -> list[Any]:
    return [state.verdicts for chain in graph.states for state in chain]


def _joined(verdicts: Sequence[Sequence[Any]]) -> np.ndarray:
    return np.concatenate([np.empty((0, 4)), *(part for parts in verdicts for part in parts)])


def _devices(receipts: Sequence[set[str]]) -> dict[str, str]:
    return {"ran on": ", ".join(sorted(set().union(*receipts)))} if receipts else {}


def _stored(
    job: Job,
    store: Store,
    runs: Runs,
    common: Common,
    division: Division,
    build: Callable[[Division, Sink], Graph],
    label: Label,
) -> Outcome:
    gridded, members = job.gridded, job.options.members
    lengths = [int(run.steps[-1]) + 1 - run.first for _, run in runs[0]]
    blank = da.empty(
        (len(members), len(runs), sum(lengths), gridded.size), dtype=common.dtype, chunks=-1
    )
    skeleton, names = label(blank), [str(name) for name in gridded.variables]
    identity: dict[str, Any] = {
        "seed": job.options.seed,
        "model": job.weights.token,
        "method": repr(job.method),
        "members": digest({"members": list(map(str, members))}, {}),
        "labels": digest({str(k): list(map(str, v)) for k, v in skeleton.indexes.items()}, {}),
        **inputs_of(runs, common),
    }
    earlier = store.earlier()
    repeated = identity.items() <= earlier.items()
    # A run that resumes keeps its tasks, whatever the cluster is now.
    identity["chunks"] = earlier["chunks"] if repeated else asdict(division)
    division = Division(**identity["chunks"])
    if store.holds(identity):
        details = {"store": f"{store.path} was already finished"}
        return Outcome(store.reopened(skeleton, names), details=details, judged=False)

    elements = np.arange(gridded.size).reshape(1, 1, 1, -1)
    fields, frames = {}, math.gcd(division.frames, *accumulate(lengths[:-1]))
    for name in names:
        space = [dim for dim in skeleton[name].dims if dim in gridded.axes.space]
        order = field_of(elements, gridded, name).values
        fields[name] = order.reshape(order.shape[-len(space) :])
        cases = skeleton[name].shape[1 : -1 - len(space)]
        sizes = division.member_chunks[0], *(1 for _ in cases), frames
        sizes = tuple(min(n, most) for n, most in zip(sizes, skeleton[name].shape, strict=False))
        skeleton[name].encoding["chunks"] = sizes + fields[name].shape
    store.begin(skeleton, names, identity)
    graph = build(division, Sink(store.unfinished, store.progress, fields, cases))
    _, verdicts, receipts = computed(graph.receipts, None, _verdicts(graph))
    store.finish()
    details = {"store": f"{store.path}{', resumed' * repeated}", **_devices(receipts)}
    return Outcome(store.reopened(skeleton, names), verdicts=_joined(verdicts), details=details)

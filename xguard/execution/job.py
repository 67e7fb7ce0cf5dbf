"""Carry out a call's runs: now, lazily, or into a store."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import dask.array as da
import numpy as np
import torch
import xarray as xr

from xguard.assimilation.method import Method
from xguard.assimilation.noise import stream_key
from xguard.assimilation.state import State
from xguard.assimilation.tuning import SELF_TUNING
from xguard.dynamics import Dynamics, LabelledStepper
from xguard.execution.chunking import Chunking
from xguard.execution.devices import Weights
from xguard.execution.graph import Graph, ensemble_graph
from xguard.execution.history import History
from xguard.execution.options import Options
from xguard.execution.plan import Segment, SharedInputs
from xguard.execution.progress import compute_with_progress, current_client
from xguard.execution.store import Store, inputs_of
from xguard.execution.zarr_writer import ZarrWriter
from xguard.files import locked
from xguard.grid.output import Elements
from xguard.observations.quantities import Quantity
from xguard.priors.external import Stepping
from xguard.priors.follmer import SDE
from xguard.priors.storage import digest
from xguard.transform import StateTransform

Runs = Sequence[Sequence[Segment]]
Label = Callable[[Any], xr.Dataset]
"""A function from samples (members, runs, steps, state) to the labelled result."""


@dataclass(frozen=True)
class Job:
    """What one call samples: a model on some data, by a method, with any choice of its SDE."""

    transform: StateTransform
    method: Method
    options: Options
    sde: SDE | None = None

    @property
    def method_name(self) -> str:
        return str(self.sde or self.method)

    @property
    def lazy_name(self) -> str:
        """The start of the dask name of a lazy result."""
        return f"xguard_{self.transform.model.hash[:16]}"

    @cached_property
    def stepper(self) -> LabelledStepper:
        gridded, model = self.transform.gridded, self.transform.model
        assert isinstance(model.prior.dynamics, Dynamics)
        return LabelledStepper(model.prior.dynamics, gridded, model.signature, self.options.members)

    def behaviour(self) -> str:
        """Digest what the user's model makes of one frame, since it may call unseen code."""
        gridded, model = self.transform.gridded, self.transform.model
        if not isinstance(model.prior, Stepping):
            return ""
        phase = torch.tensor(gridded.clock.phase(gridded.steps[-1:]))
        frame = torch.tensor(np.asarray(gridded.states(gridded.steps[-1:], 0))[:1, 0])
        anomalies = self.transform.climatology.encode(frame, phase).nan_to_num()
        state, first = model.prior.climatology.decode(anomalies, phase).numpy(), np.zeros(1, int)
        once, again = (
            self.stepper.advanced(state, int(gridded.steps[-1]), 0, first) for _ in range(2)
        )
        # A stochastic model shows nothing in this way.
        return (
            digest({}, {"": torch.tensor(once).float()})
            if np.array_equal(once, again, equal_nan=True)
            else ""
        )

    @cached_property
    def weights(self) -> Weights:
        model = self.transform.model
        if isinstance(prior := model.prior, Stepping):
            pace = np.diff(self.transform.gridded.clock.phase(np.arange(2)), axis=0)
            return Weights(prior.calling(self.stepper, torch.tensor(pace)), model.checksum)
        if self.sde is None:
            return Weights(model.prior, model.checksum)
        prior, schedule = self.sde.applied_to(model.prior)
        return Weights(prior, digest({model.checksum: [schedule]}, {}))


@dataclass
class Outcome:
    """What a job gave. A lazy one has only its `result`, and only a restart keeps `states`."""

    result: xr.Dataset
    samples: Any = None
    states: list[State] = field(default_factory=list)
    diagnostics: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))
    details: dict[str, str] = field(default_factory=dict)
    ran: bool = True  # This says whether the sampler ran, so that the diagnostics are known.


def execute(
    job: Job,
    runs: Runs,
    label: Label,
    error_root: np.ndarray | None = None,
    quantities: Sequence[Quantity] = (),
) -> Outcome:
    """Sample the `runs`. Each trajectory may have several segments, one after another."""
    gridded, options, chunks = job.transform.gridded, job.options, job.options.chunks or {}
    threads = client.nthreads() if (client := current_client()) else {}
    workers = max(1, sum(threads.values()))
    # Workers choose their devices later, so this machine's hardware stands for theirs.
    gpu = options.device != "cpu" if options.device else torch.cuda.is_available()
    members = len(options.members)
    chunking = Chunking.of(job.method, runs, members, gridded.size, chunks, workers, gpu=gpu)
    shared = SharedInputs(
        job.transform.climatology,
        job.transform.range_check(),
        np.diff(gridded.clock.phase(np.arange(2)), axis=0),
        options.seed,
        options.device,
        gridded.dtype,
        error_root,
        quantities,
        feedback=options.feedback,
        share=chunking.member_chunks[0] if "realization" in chunks else None,
        rivals=sum(map(len, runs)),
        start_error=options.start_error,
    )
    labels = np.repeat(gridded.trajectories, len(runs) // len(gridded.trajectories))
    streams = [[stream_key(name, member) for member in options.members] for name in labels]
    build = partial(ensemble_graph, job.weights, job.method, shared, runs, streams, list(threads))
    history = _history(job, runs, shared)

    def labelled(samples: Any) -> xr.Dataset:
        return history.named_in(label(samples), gridded.variables) if history else label(samples)

    if options.store:
        with locked(options.store.path):
            return _stored(job, options.store, runs, shared, chunking, build, labelled, history)
    graph = build(chunking)
    last = _last_states(graph) if history or options.keeps_state else []
    if options.lazy:
        samples = history.kept_with(graph.samples, chunking, last) if history else graph.samples
        together = {1: chunks["trajectory"]} if "trajectory" in chunks else {}
        return Outcome(labelled(samples.rechunk(together)), ran=False)
    samples, last, diagnostics, receipts = compute_with_progress(
        graph.receipts, graph.samples, last, _diagnostics(graph)
    )
    if history:
        history.keep(chunking, last)
    return Outcome(labelled(samples), samples, last, _joined(diagnostics), _devices(receipts))


def _identity(job: Job, runs: Runs, shared: SharedInputs) -> dict[str, Any]:
    """Return all that decides a run's samples."""
    fixed = getattr(job.method, "fixed", SELF_TUNING)
    return {
        "seed": job.options.seed,
        "model": job.weights.token,
        "method": repr(job.method) + (repr(fixed) if fixed != SELF_TUNING else ""),
        "members": digest({"members": list(map(str, job.options.members))}, {}),
        **inputs_of(runs, shared),
    }


def _history(job: Job, runs: Runs, shared: SharedInputs) -> History | None:
    """Return a history if the result has too few frames to continue from. Hindcasts have none."""
    run, transform = runs[0][-1][1], job.transform
    plain = job.method.sequential and len(runs) == len(transform.gridded.trajectories)
    if not plain or run.steps[-1] + 1 - run.first >= transform.model.prior.order:
        return None
    identity = _identity(job, runs, shared)
    return History.of(transform, job.options.members, int(run.steps[-1]), identity)


def _last_states(graph: Graph) -> list[Any]:
    return [chain[-1] for chain in graph.states]


def _diagnostics(graph: Graph) -> list[Any]:
    return [state.diagnostics for chain in graph.states for state in chain]


def _joined(diagnostics: Sequence[Sequence[Any]]) -> np.ndarray:
    return np.concatenate([np.empty((0, 4)), *(part for parts in diagnostics for part in parts)])


def _devices(receipts: Sequence[set[str]]) -> dict[str, str]:
    return {"ran on": ", ".join(sorted(set().union(*receipts)))} if receipts else {}


def _stored(
    job: Job,
    store: Store,
    runs: Runs,
    shared: SharedInputs,
    chunking: Chunking,
    build: Callable[[Chunking, ZarrWriter], Graph],
    label: Label,
    history: History | None,
) -> Outcome:
    """Sample into a store, or resume or reopen the same run there."""
    gridded, members = job.transform.gridded, job.options.members
    lengths = [int(run.steps[-1]) + 1 - run.first for _, run in runs[0]]
    blank = da.empty(
        (len(members), len(runs), sum(lengths), gridded.size), dtype=shared.dtype, chunks=-1
    )
    skeleton, names = label(blank), [str(name) for name in gridded.variables]
    labels = {str(name): list(map(str, index)) for name, index in skeleton.indexes.items()}
    identity = _identity(job, runs, shared)
    identity["labels"] = digest(labels, {})
    earlier = store.earlier()
    # The first stores did not record the user's code, so a run that one began is taken on trust.
    if (code := job.transform.model.prior.code) and (not earlier or "code" in earlier):
        identity["code"] = digest({"code": code + job.behaviour()}, {})
    repeated = identity.items() <= earlier.items()
    # A run that resumes keeps its tasks, whatever the cluster is now.
    identity["chunks"] = earlier["chunks"] if repeated else asdict(chunking)
    chunking = Chunking(**identity["chunks"])
    if store.holds(identity):
        details = {"store": f"{store.path} was already finished"}
        return Outcome(store.reopened(skeleton, names), details=details, ran=False)

    fields, frames = {}, math.gcd(chunking.frames, *accumulate(lengths[:-1]))
    for name in names:
        space = [dim for dim in skeleton[name].dims if dim in gridded.axes.space]
        fields[name] = Elements.of(gridded, name)
        cases = skeleton[name].shape[1 : -1 - len(space)]
        sizes = chunking.member_chunks[0], *(1 for _ in cases), frames
        sizes = tuple(min(n, most) for n, most in zip(sizes, skeleton[name].shape, strict=False))
        skeleton[name].encoding["chunks"] = sizes + fields[name].index.shape
    store.begin(skeleton, names, identity)
    graph = build(chunking, ZarrWriter(store.unfinished, store.progress, fields, cases))
    wanted = _last_states(graph) if history else [], _diagnostics(graph)
    _, last, diagnostics, receipts = compute_with_progress(graph.receipts, None, *wanted)
    if history:
        history.keep(chunking, last)
    store.finish()
    details = {"store": f"{store.path}{', resumed' * repeated}", **_devices(receipts)}
    result = store.reopened(skeleton, names)
    return Outcome(result, diagnostics=_joined(diagnostics), details=details)

"""An ensemble analysis of a period, from a record and observations."""

import os
from collections.abc import Hashable, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

import numpy as np

from xguard import catalogue
from xguard.arguments import positive_number, whole_number
from xguard.calls.evidence import Window, weigh
from xguard.calls.fit import default_model
from xguard.calls.forecast import Data
from xguard.calls.job import Chunks, Job, Options
from xguard.calls.methods import (
    MethodLike,
    filter_method,
    require_enough_members,
    require_plain_call,
    require_plain_readings,
    window_method,
)
from xguard.calls.period import consecutive, in_known_seasons, requested_steps, steps_after
from xguard.calls.restart import cycling, read_restart, write_restart
from xguard.labels.gridded import Gridded
from xguard.model import Model
from xguard.observations.quantities import Operators, quantities, require_observed
from xguard.observations.reading import Source, measured, open_sources
from xguard.observations.reports import Error, gather
from xguard.priors.gaussian import FEWEST_FRAMES
from xguard.sampling.coupled import Coupled
from xguard.sampling.kalman import FEWEST_MEMBERS


def assimilate(
    ds: Data,
    obs: Source | Sequence[Source] | None = None,
    *,
    time: Any = None,
    model: catalogue.ModelLike | None = None,
    error: Error = None,
    bias: Literal["station"] | None = "station",
    background: bool | float = True,
    lag: int | None = None,
    match: Mapping[Hashable, Hashable] | None = None,
    operators: Operators | None = None,
    restart: str | os.PathLike[str] | None = None,
    members: int | None = None,
    seed: int | None = None,
    method: MethodLike = None,
    chunks: Chunks = None,
    device: str | None = None,
) -> Data:
    """Sample the state, given what `ds` knows on the grid and what `obs` measured.

    NaN in `ds`, and any time beyond it, is unknown. With no `obs`, this fills the gaps in `ds`.
    `model`, `members`, `seed`, `chunks` and `device` are as for `forecast`.

    Args:
        obs: A masked field, stations, a DataFrame, a NetCDF path, or a list of these.
        time: The period to return, as a slice. By default it runs from the first to the last time
            in `obs`. Observations outside it that overlap `ds` still teach bias and error.
        error: The observations' standard deviation in the grid's units: a number, a DataArray, or
            a mapping by variable. By default the file's own, or else estimated.
        bias: By default a station's usual departure from `ds` is its own, and is removed. None
            trusts the stations.
        background: Values of `ds` inside the period are corrected by the observations. A number
            is their error, which is otherwise estimated. False ignores them altogether.
        lag: How many steps back an observation may revise; 0 is a filter.
        match: The observed name of each grid variable, as in {"air": "tas"}. By default the same
            name, or else the same standard name.
        operators: For an observed variable that the grid lacks, a function of the grid's variables
            by name, as in {"speed": lambda u, v: torch.hypot(u, v)}. It takes torch tensors in the
            grid's units, and gives the observed units.
        restart: A NetCDF file that carries a cycle from call to call. If it exists, the run
            continues from it; afterwards it is replaced.
        method: As for `forecast`, or "enkf" for the ensemble Kalman update alone.

    Returns:
        An ensemble with the dimensions (realization, [trajectory], time, *space).
    """
    if not (bias is None or (isinstance(bias, str) and bias == "station")):
        raise ValueError(f"bias={bias!r}: give 'station', or None to trust the stations.")
    switched = isinstance(background, bool | np.bool_)
    background_error = None if switched else positive_number("background", background)
    lag = None if lag is None else whole_number("lag", lag, 0)
    given = catalogue.resolve(model, ds)
    gridded = Gridded(ds, given.signature if given else None)
    chosen = window_method(method, given, gridded.size, assimilating=True)
    if chosen:
        require_plain_call(chosen, lag=lag, operators=operators, restart=restart)
    path = None if restart is None else Path(restart).expanduser()
    earlier = read_restart(path, gridded, given) if path else None
    options = Options.of(gridded, members, seed, chunks, device)
    if path:
        options = cycling(options, earlier, gridded, members=members, seed=seed, chunks=chunks)
    require_enough_members(method, len(options.members))

    sources = [] if obs is None else open_sources(obs)
    known = quantities(gridded.variables, operators)
    if sources and not earlier:  # in a cycle, an instrument may miss a day
        require_observed(known, [name for source in sources for name in measured(source)])
    reports = gather(gridded, sources, match or {}, error, known)
    labelled = reports.steps if sources or earlier else gridded.steps
    if earlier:
        steps = steps_after(earlier.last, time, gridded.clock, labelled)
    else:
        steps = requested_steps(time, gridded.clock, labelled)
    usable = gridded.steps if background else np.setdiff1d(gridded.steps, steps)

    used = given or _fit_without_peeking(gridded, usable)
    if time is None and len(labelled):
        steps = in_known_seasons(steps, labelled, used.signature, gridded.clock)
    used.signature.require_known_season(gridded.clock, steps)
    job = Job(gridded, used, chosen or Coupled(), options)
    window = Window(steps, usable, used.prior.order, None, bool(path or time is not None))
    resumed = earlier if earlier and steps[0] - earlier.last <= used.prior.memory else None
    if earlier:
        window = earlier.window(window, resumed=bool(resumed), background=bool(background))
    evidence = weigh(
        reports,
        job,
        window,
        earlier.learned if earlier else None,
        correct_bias=bias is not None,
        background_error=background_error,
    )
    if chosen:
        require_plain_readings(chosen, evidence.readings, evidence.reach)
    else:
        job = Job(gridded, used, filter_method(method, used.prior, lag, evidence.reach), options)

    runs = []
    for i, readings in enumerate(evidence.readings):
        origins = [(resumed.origin(i, job), resumed.last + 1)] if resumed else []
        runs.append(
            [
                job.segment(i, period, window.usable, readings, evidence.background, origin)
                for period, origin in zip_longest(consecutive(steps), origins)
            ]
        )
    details = evidence.summary
    if not chosen and len(options.members) < FEWEST_MEMBERS and not used.prior.nearly_linear:
        details["members"] = f"too few to share what is observed; give at least {FEWEST_MEMBERS}"
    if resumed:
        details = {"start": f"{path}, at {gridded.clock.text(resumed.last)}"} | details
    job.announce("assimilate", runs, steps, fitted_here=given is None, details=details)
    samples, states = job.samples(runs, evidence.learned.shared.root, known)
    result = job.labelled(samples, steps, other_times=reports.labels)
    if path:
        write_restart(path, job, states, int(steps[-1]), evidence.learned)
    return result


def _fit_without_peeking(gridded: Gridded, usable: np.ndarray) -> Model:
    if len(usable) < FEWEST_FRAMES <= len(gridded.steps):
        raise ValueError(
            f"With background=False, only {len(usable)} frames lie outside the period: too short "
            "a record to fit a prior that has not seen the answer. Pass model=, or a shorter time=."
        )
    return default_model(gridded, usable)

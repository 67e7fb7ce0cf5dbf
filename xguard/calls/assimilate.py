"""An ensemble analysis of a period, from a record and observations."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from xguard import catalogue
from xguard.arguments import positive_number, whole_number
from xguard.calls.evidence import Treatment, compare, require_observations, weigh
from xguard.calls.execution import execute
from xguard.calls.feedback import count_rejections, summary, table
from xguard.calls.fit import default_model, with_forcing
from xguard.calls.forecast import Data
from xguard.calls.job import Job
from xguard.calls.memory import require_room
from xguard.calls.methods import (
    MethodLike,
    filter_method,
    require_enough_members,
    require_plain_call,
    require_plain_readings,
    window_method,
)
from xguard.calls.options import Chunks, Options
from xguard.calls.period import consecutive, in_known_seasons, requested_steps, steps_after
from xguard.calls.restart import cycling, read_restart, write_restart
from xguard.calls.window import Window
from xguard.labels.forcing import Forcing
from xguard.labels.gridded import Gridded
from xguard.model import Model
from xguard.observations.bias_table import BiasTable, from_table
from xguard.observations.errors import Error
from xguard.observations.flags import GoodFlags
from xguard.observations.quantities import Operators, quantities, require_observed
from xguard.observations.reading import Source, open_sources
from xguard.observations.reports import gather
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
    bias: BiasTable | None = "station",
    background: bool | float = True,
    lag: int | None = None,
    match: Mapping[Hashable, Hashable] | None = None,
    operators: Operators | None = None,
    good_flags: GoodFlags = None,
    qc: bool = True,
    feedback: bool = False,
    forcing: xr.Dataset | xr.DataArray | None = None,
    restart: str | os.PathLike[str] | None = None,
    members: int | None = None,
    seed: int | None = None,
    method: MethodLike = None,
    chunks: Chunks = None,
    device: str | None = None,
    store: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Any:
    """Sample the state, given what `ds` knows on the grid and what `obs` measured.

    NaN in `ds`, and any time beyond it, is unknown. With no `obs`, this fills the gaps in `ds`.
    `model`, `forcing`, `members`, `seed`, `chunks`, `device`, `store` and `overwrite` are as for
    `forecast`.

    Args:
        obs: A masked field, stations, a DataFrame, a NetCDF or CSV path, or a list of these.
        time: The period to return, as a slice. By default it runs from the first to the last time
            in `obs`. Observations outside it that overlap `ds` still teach bias and error.
        error: The observations' standard deviation in the grid's units: a number, a DataArray, or
            a mapping by variable. By default the file's own, or else estimated.
        bias: By default a station's usual departure from `ds` is its own, and is removed. None
            trusts the stations. Or a table from `learn_bias`, or the path of one.
        background: Values of `ds` inside the period are corrected by the observations. A number
            is their error, which is otherwise estimated. False ignores them altogether.
        lag: How many steps back an observation may revise; 0 is a filter.
        match: The observed name of each grid variable, as in {"air": "tas"}. By default the same
            name, or else the same standard name.
        operators: For an observed variable that the grid lacks, a function of the grid's variables
            by name, as in {"speed": lambda u, v: torch.hypot(u, v)}. It takes torch tensors in the
            grid's units, and gives the observed units.
        good_flags: The quality flags' values or meanings to accept, or a mapping of them by
            variable; "all" ignores flags. By default, those whose meaning is not a fault.
        qc: False keeps gross errors, and does not check the units.
        feedback: True also returns a table of every observation, with its status, bias, error
            and departures before and after. The result is then computed at once.
        restart: A NetCDF file that carries a cycle from call to call. If it exists, the run
            continues from it; afterwards it is replaced.
        method: As for `forecast`, or "enkf" for the ensemble Kalman update alone.

    Returns:
        An ensemble with the dimensions `(realization, [trajectory], time, *space)`, and the table
        if `feedback` is asked for.
    """
    switched = isinstance(background, bool | np.bool_)
    background_error = None if switched else positive_number("background", background)
    lag = None if lag is None else whole_number("lag", lag, 0)
    given = catalogue.resolve(model, ds)
    gridded, forced = with_forcing(ds, given, forcing)
    chosen = window_method(method, given, gridded.size, assimilating=True)
    if chosen:
        require_plain_call(chosen, lag=lag, operators=operators, restart=restart)
    path = None if restart is None else Path(restart).expanduser()
    earlier = read_restart(path, gridded, given) if path else None
    options = Options.of(gridded, members, seed, chunks, device, store, overwrite)
    if options.store and (path or feedback):
        raise ValueError(
            "restart= and feedback= need the result in memory. Leave store= out, and write the "
            "result with to_zarr()."
        )
    if path:
        options = cycling(options, earlier, gridded, members=members, seed=seed, chunks=chunks)
    options = _at_once(options, chunks) if feedback else options
    require_enough_members(method, len(options.members))

    sources = [] if obs is None else open_sources(obs)
    known = quantities(gridded, operators)
    if sources and not earlier:  # in a cycle, an instrument may miss a day
        require_observed(known, [name for parts in sources for part in parts for name in part])
    reports = gather(
        gridded,
        sources,
        known,
        match=match,
        error=error,
        good_flags=good_flags,
        keep_tables=feedback,
    )
    del sources
    labelled = reports.steps if obs is not None or earlier else gridded.steps
    if earlier:
        steps = steps_after(earlier.last, time, gridded.clock, labelled)
    else:
        steps = requested_steps(time, gridded.clock, labelled)
    usable = gridded.steps if background else np.setdiff1d(gridded.steps, steps)
    lazy = not options.in_memory
    fewest = len(steps) if time is not None else min(len(steps), len(labelled))
    require_room(gridded, len(options.members), fewest, lazy=lazy, coupled=not chosen)

    used = given or _fit_without_peeking(gridded, usable, forced)
    if time is None and len(labelled):
        steps = in_known_seasons(steps, labelled, used.signature, gridded.clock)
    used.signature.require_known_season(gridded.clock, steps)
    require_room(gridded, len(options.members), len(steps), lazy=lazy, coupled=not chosen)
    job = Job(gridded, used, chosen or Coupled(), options, forced, method)
    window = Window(steps, usable, used.prior.order, None, bool(path or time is not None))
    resumed = earlier if earlier and steps[0] - earlier.last <= used.prior.memory else None
    if earlier:
        window = earlier.window(window, resumed=bool(resumed), background=bool(background))
    learns = bias is None or (isinstance(bias, str) and bias == "station")
    saved = None if bias is None or learns else from_table(bias, gridded, job.powers)
    asked = Treatment(bias is not None, saved, background_error, bool(qc), not chosen)
    comparison = compare(reports, job, window, earlier.learned if earlier else None, asked)
    if reports.pairing:
        require_observations(comparison.tally, job, window)
    evidence = weigh(comparison, job, window, asked)
    if chosen:
        require_plain_readings(chosen, evidence.readings, evidence.reach)
    else:
        job.method = filter_method(method, used.prior, lag, evidence.reach)

    runs = []
    for i, readings in enumerate(evidence.readings):
        origins = [(resumed.origin(i, job), resumed.last + 1)] if resumed else []
        runs.append(
            [
                job.segment(i, period, evidence.usable, readings, evidence.background, origin)
                for period, origin in zip_longest(consecutive(steps), origins)
            ]
        )
    label = partial(job.labelled, steps=steps, other_times=reports.labels)
    outcome = execute(job, runs, label, comparison.corrections.shared.root, comparison.quantities)
    count_rejections(evidence, outcome.verdicts)
    details = summary(evidence, reports, job, asked, judged=outcome.judged) | outcome.details
    if not chosen and len(options.members) < FEWEST_MEMBERS and not used.prior.nearly_linear:
        details["members"] = f"too few to share what is observed; give at least {FEWEST_MEMBERS}"
    if resumed:
        details = {"start": f"{path}, at {gridded.clock.text(resumed.last)}"} | details
    job.announce("assimilate", runs, steps, fitted_here=given is None, details=details)
    result = job.of_input_type(outcome.result)
    if feedback:
        result = result, table(evidence, reports, job, outcome.verdicts, outcome.samples, steps)
    if path:
        write_restart(path, job, outcome.states, int(steps[-1]), comparison.corrections.learned)
    return result


def _at_once(options: Options, chunks: Chunks) -> Options:
    if chunks is not None:
        raise ValueError(
            "The feedback table is known when the run ends, so the result cannot be lazy. Leave "
            "chunks= out, and take shorter periods if memory is short."
        )
    return replace(options, chunks=None, feedback=True)


def _fit_without_peeking(gridded: Gridded, usable: np.ndarray, forcing: Forcing | None) -> Model:
    if len(usable) < FEWEST_FRAMES <= len(gridded.steps):
        raise ValueError(
            f"With background=False, only {len(usable)} frames lie outside the period: too short "
            "a record to fit a prior that has not seen the answer. Pass model=, or a shorter time=."
        )
    return default_model(gridded, usable, forcing)

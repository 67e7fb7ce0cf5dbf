"""An ensemble forecast from the end of a record."""

import datetime as dt
import os
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from xguard import catalogue
from xguard.api.inputs import default_model, with_forcing
from xguard.api.methods import MethodChoice, MethodLike
from xguard.api.own_model import resolved
from xguard.api.period import start_steps
from xguard.api.results import announce_run, labelled_result, noise_estimate, of_input_type
from xguard.arguments import refuse
from xguard.dynamics import Deviation, Dynamics
from xguard.execution.job import Job, execute
from xguard.execution.options import MOST_STEPS, Chunks, Options, require_room
from xguard.execution.segments import plan_forecasts
from xguard.grid.axes import on_valid_times
from xguard.transform import StateTransform


def forecast[Data: (xr.Dataset, xr.DataArray)](
    ds: Data,
    lead: int | str | dt.timedelta | np.timedelta64,
    *,
    start: Any = None,
    model: catalogue.ModelLike | Dynamics | None = None,
    start_error: Deviation | None = None,
    forcing: xr.Dataset | xr.DataArray | None = None,
    members: int | None = None,
    seed: int | None = None,
    method: MethodLike = None,
    chunks: Chunks = None,
    device: str | None = None,
    store: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Data:
    """Sample the `lead` frames that follow `ds`: a number of steps, or a duration such as "5D".

    Args:
        start: Times of `ds`, or a slice of them, for a hindcast from each. No hindcast sees a
            later frame. The dimensions forecast_reference_time and forecast_period replace time.
        model: A model, a path, a shipped name or your own `Dynamics`. By default the one that `ds`
            names in its attributes; if it names none, a Gaussian prior is fitted to `ds`.
        start_error: The standard deviation of the error of the frames to start from: a number, a
            DataArray, or a mapping by variable. By default it is zero, unless they are plainly
            noisier than the model's record.
        forcing: The model's forcings for the period, where `ds` does not hold them.
        members: The ensemble size; 32, or that of `ds`, whose members each continue as themselves.
        seed: None draws one. It is recorded in the result.
        method: "coupled", the default, or the paper's "guard", "all-at-once" or "amortised".
            `xguard.Guard`, `AllAtOnce` and `Amortised` carry finer settings for those, and
            `xguard.SDE` for an interpolant prior.
        chunks: Sizes for "realization", "trajectory" and "time", or "auto". With it, or with a
            dask-backed `ds`, the result is lazy.
        device: "cpu" or "cuda"; by default each task uses CUDA if its worker has it.
        store: Stream to this Zarr store, and return it reopened. The same call resumes a run that
            was cut short.
        overwrite: Let the store replace another run's.

    Returns:
        An ensemble with the dimensions `(realization, [trajectory], time, *space)`.
    """
    ds = on_valid_times(ds) if isinstance(model, Dynamics) else ds
    given = resolved(model, ds)
    gridded, forced = with_forcing(ds, given, forcing)
    options = Options.of(gridded, members, seed, chunks, device, store, overwrite)
    options = options.with_start_error(gridded, start_error)
    if options.store:
        options.store.require_apart(ds, forcing, given and given.source)
    choice = MethodChoice.of(method, given, gridded.size, assimilating=False)

    count = gridded.clock.steps_in(lead)
    if count > MOST_STEPS:
        refuse("lead", lead, f"at most {MOST_STEPS:,} steps, and continue the result for more")
    starts = gridded.steps[-1:] if start is None else start_steps(start, gridded)
    require_room(gridded, options, len(starts) * count, coupled=False)
    steps = starts[:, None] + 1 + np.arange(count)
    past = gridded.steps[gridded.steps <= starts.min()]
    used = given or default_model(gridded, past, forced, "a later start=")
    used.signature.require_known_season(gridded.clock, np.unique(steps))

    job = Job(StateTransform(gridded, used, forced), choice.for_forecast(), options, choice.sde)
    runs = plan_forecasts(job, steps)
    if start is None:
        label, details = partial(labelled_result, job, steps=steps, reference=int(starts[0])), {}
    else:
        label = partial(labelled_result, job, steps=steps, starts=starts)
        details = {"start": f"the grid at {len(starts)} times, for {count} steps each"}
    outcome = execute(job, runs, label)

    details |= outcome.details | noise_estimate(job, outcome)
    announce_run("forecast", job, runs, np.unique(steps), details, fitted_here=given is None)
    return of_input_type(outcome.result, gridded.original)

"""An ensemble forecast from the end of a record."""

import datetime as dt
import os
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from xguard import catalogue
from xguard.calls.execution import execute
from xguard.calls.fit import default_model, with_forcing
from xguard.calls.job import Job
from xguard.calls.memory import require_room
from xguard.calls.methods import MethodLike, window_method
from xguard.calls.options import Chunks, Options
from xguard.calls.period import start_steps
from xguard.labels.forcing import Forcing
from xguard.labels.gridded import Gridded
from xguard.model import Model
from xguard.priors.gaussian import FEWEST_FRAMES
from xguard.sampling.coupled import Coupled

Data = TypeVar("Data", xr.Dataset, xr.DataArray)


def forecast(
    ds: Data,
    lead: int | str | dt.timedelta | np.timedelta64,
    *,
    start: Any = None,
    model: catalogue.ModelLike | None = None,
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
        model: A model, path or shipped name. By default the one that `ds` names in its
            attributes; if it names none, a Gaussian prior is fitted to `ds`.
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
    given = catalogue.resolve(model, ds)
    gridded, forced = with_forcing(ds, given, forcing)
    options = Options.of(gridded, members, seed, chunks, device, store, overwrite)
    chosen = window_method(method, given, gridded.size, assimilating=False)
    count = gridded.clock.steps_in(lead)
    starts = gridded.steps[-1:] if start is None else start_steps(start, gridded)
    lazy = not options.in_memory
    require_room(gridded, len(options.members), len(starts) * count, lazy=lazy, coupled=False)
    leads = 1 + np.arange(count)
    steps = starts[:, None] + leads

    used = given or _fit_before(gridded, int(starts.min()), forced)
    used.signature.require_known_season(gridded.clock, np.unique(steps))
    job = Job(gridded, used, chosen or Coupled(), options, forced, method)
    runs = [
        [job.segment(i, own, gridded.steps[gridded.steps < own[0]])]
        for i in range(len(gridded.trajectories))
        for own in steps
    ]

    def label(samples: Any) -> xr.Dataset:
        if start is None:
            return job.labelled(samples, steps[0], reference=int(starts[0]))
        samples = samples.reshape(len(samples), -1, *steps.shape, gridded.size)
        samples = samples.reshape(*samples.shape[:2], steps.size, gridded.size)
        return job.labelled(samples, steps.ravel(), starts)

    outcome = execute(job, runs, label)
    hindcasts = {"start": f"the grid at {len(starts)} times, for {len(leads)} steps each"}
    details = ({} if start is None else hindcasts) | outcome.details
    job.announce("forecast", runs, np.unique(steps), fitted_here=given is None, details=details)
    return job.of_input_type(outcome.result)


def _fit_before(gridded: Gridded, start: int, forcing: Forcing | None) -> Model:
    earlier = gridded.steps[gridded.steps <= start]
    if len(earlier) < FEWEST_FRAMES <= len(gridded.steps):
        raise ValueError(
            f"Only {len(earlier)} frames lie up to the first start: too short a record to fit a "
            "prior that has not seen the answer. Pass model=, or a later start=."
        )
    return default_model(gridded, earlier, forcing)

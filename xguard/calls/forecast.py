"""An ensemble forecast from the end of a record."""

import datetime as dt
from typing import TypeVar

import numpy as np
import xarray as xr

from xguard import catalogue
from xguard.calls.fit import default_model
from xguard.calls.job import Chunks, Job, Options
from xguard.calls.methods import MethodLike, window_method
from xguard.labels.gridded import Gridded
from xguard.sampling.coupled import Coupled

Data = TypeVar("Data", xr.Dataset, xr.DataArray)


def forecast(
    ds: Data,
    lead: int | str | dt.timedelta | np.timedelta64,
    *,
    model: catalogue.ModelLike | None = None,
    members: int | None = None,
    seed: int | None = None,
    method: MethodLike = None,
    chunks: Chunks = None,
    device: str | None = None,
) -> Data:
    """Sample the `lead` frames that follow `ds`: a number of steps, or a duration such as "5D".

    Args:
        model: A model, path or shipped name. By default the one that `ds` names in its
            attributes; if it names none, a Gaussian prior is fitted to `ds`.
        members: The ensemble size; 32, or that of `ds`, whose members each continue as themselves.
        seed: None draws one. It is recorded in the result.
        method: "coupled", the default, or the paper's "guard", "all-at-once" or "amortised".
            `xguard.Guard`, `AllAtOnce` and `Amortised` carry finer settings for those.
        chunks: Sizes for "realization", "trajectory" and "time", or "auto". With it, or with a
            dask-backed `ds`, the result is lazy.
        device: "cpu" or "cuda"; by default each task uses CUDA if its worker has it.

    Returns:
        An ensemble with the dimensions (realization, [trajectory], time, *space).
    """
    given = catalogue.resolve(model, ds)
    gridded = Gridded(ds, given.signature if given else None)
    options = Options.of(gridded, members, seed, chunks, device)
    chosen = window_method(method, given, gridded.size, assimilating=False)
    last = int(gridded.steps[-1])
    steps = last + 1 + np.arange(gridded.clock.steps_in(lead))

    used = given or default_model(gridded, gridded.steps)
    used.signature.require_known_season(gridded.clock, steps)
    job = Job(gridded, used, chosen or Coupled(), options)
    runs = [[job.segment(i, steps, gridded.steps)] for i in range(len(gridded.trajectories))]
    job.announce("forecast", runs, steps, fitted_here=given is None, details={})
    return job.ensemble(runs, steps, reference=last)

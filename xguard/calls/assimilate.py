"""An ensemble analysis of a period, from a record and observations."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from xguard import catalogue
from xguard.arguments import positive_number, whole_number
from xguard.calls.evidence import Evidence, weigh
from xguard.calls.fit import default_model
from xguard.calls.forecast import Data
from xguard.calls.job import Chunks, Job, Options
from xguard.calls.methods import MethodLike, window_method
from xguard.calls.period import consecutive, in_known_seasons, requested_steps
from xguard.labels.gridded import Gridded
from xguard.model import Model
from xguard.observations.reading import Source, open_sources
from xguard.observations.reports import Error, gather
from xguard.priors.gaussian import FEWEST_FRAMES
from xguard.sampling.coupled import Coupled

LONGEST_DEFAULT_LAG = 4  # further back, 32 members add more sampling noise than information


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
    members: int | None = None,
    seed: int | None = None,
    method: MethodLike = None,
    chunks: Chunks = None,
    device: str | None = None,
) -> Data:
    """Sample the state, given what `ds` knows on the grid and what `obs` measured.

    NaN in `ds`, and any time beyond it, is unknown. With no `obs`, this fills the gaps in `ds`.
    `model`, `members`, `seed`, `method`, `chunks` and `device` are as for `forecast`.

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
    options = Options.of(gridded, members, seed, chunks, device)
    chosen = window_method(method, given, gridded.size, assimilating=True)
    if chosen and lag is not None:
        raise ValueError(
            f"{chosen} has no lag=: observations reach the frames that are sampled with them. "
            "Leave it out, or give Guard(horizon=1, resample=False) for a filter."
        )

    reports = None if obs is None else gather(gridded, open_sources(obs), match or {}, error)
    labelled = gridded.steps if reports is None else reports.steps
    steps = requested_steps(time, gridded.clock, labelled)
    usable = gridded.steps if background else np.setdiff1d(gridded.steps, steps)

    used = given or _fit_without_peeking(gridded, usable)
    if time is None:
        steps = in_known_seasons(steps, labelled, used.signature, gridded.clock)
    used.signature.require_known_season(gridded.clock, steps)
    smoothing = min(max(used.prior.memory // 6, 1), LONGEST_DEFAULT_LAG) if lag is None else lag
    job = Job(gridded, used, chosen or Coupled(smoothing, couples=True), options)

    if reports is None:
        evidence = _grid_alone(job, background_error)
    else:
        evidence = weigh(
            reports,
            job,
            steps,
            usable,
            correct_bias=bias is not None,
            background_error=background_error,
            explicit_period=time is not None,
        )
    if chosen and any(part and np.isnan(part.variance).any() for part in evidence.readings):
        raise ValueError(f"{chosen} cannot estimate the observations' error. Give error=.")
    runs = [
        [
            job.segment(i, period, usable, readings, evidence.background)
            for period in consecutive(steps)
        ]
        for i, readings in enumerate(evidence.readings)
    ]
    job.announce("assimilate", runs, steps, fitted_here=given is None, details=evidence.summary)
    return job.ensemble(runs, steps, evidence.error_root, other_times=reports and reports.labels)


def _fit_without_peeking(gridded: Gridded, usable: np.ndarray) -> Model:
    if len(usable) < FEWEST_FRAMES <= len(gridded.steps):
        raise ValueError(
            f"With background=False, only {len(usable)} frames lie outside the period: too short "
            "a record to fit a prior that has not seen the answer. Pass model=, or a shorter time=."
        )
    return default_model(gridded, usable)


def _grid_alone(job: Job, error: float | None) -> Evidence:
    summary = {
        "background": f"the grid, with error {error:.2g}"
        if error
        else "the grid's values are kept",
        "observations": "none",
    }
    background = np.full(job.gridded.size, error) if error else None
    return Evidence([None] * len(job.gridded.trajectories), background, summary)

"""From reports to what the sampler is given: debiased readings, and the error of each source."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xguard.calls.background import estimate_background_error, split_error
from xguard.calls.job import Job
from xguard.dispatch.run import Readings
from xguard.observations.operator import interpolation
from xguard.observations.reports import PLACE, Reports
from xguard.observations.shared_errors import learn_shared_errors
from xguard.observations.stations import departures, learn_habits

SMALLEST_LEARNED = 1e-3  # error, over the climate's standard deviation


@dataclass(frozen=True)
class Evidence:
    readings: Sequence[Readings | None]  # for each trajectory
    background: np.ndarray | None  # the standard deviation (state,) of the grid inside the period
    summary: dict[str, str]
    error_root: np.ndarray | None = None  # of the correlation between stations


def weigh(
    reports: Reports,
    job: Job,
    steps: np.ndarray,
    usable: np.ndarray,
    *,
    correct_bias: bool,
    background_error: float | None,
    explicit_period: bool,
) -> Evidence:
    """The evidence for the period `steps`, given the frames of the grid at `usable` steps."""
    gridded, rows, rejected = job.gridded, reports.rows, Counter(reports.rejected)
    places = rows[PLACE[: len(gridded.grid.shape)]].to_numpy(float)
    operator = interpolation(places, rows["variable"].to_numpy(int), gridded.grid, job.domain)
    inside = np.diff(operator.indptr) > 0
    rows, operator = rows[inside].reset_index(drop=True), operator[inside]
    step, variable = rows["step"].to_numpy(int), rows["variable"].to_numpy(int)
    used = np.isin(step, steps)
    rejected.update(
        {"outside the domain": int((~inside).sum()), "outside the period": int((~used).sum())}
    )
    counts = ", ".join(f"{count:,} {reason}" for reason, count in rejected.items() if count)
    if not used.any():
        _without_observations(job, counts, fatal=not explicit_period or bool(counts and rows.empty))

    departure = departures(rows, operator, gridded, usable)
    climate = operator @ job.climatology.deviation[0].numpy()
    against_background = used & np.isfinite(departure)
    values = rows["value"].to_numpy(float)
    _refuse_copies(departure[against_background], (climate + np.abs(values))[against_background])

    habits = learn_habits(rows, departure, gridded.clock)
    bias = habits.bias if correct_bias else np.zeros(len(rows))
    given = rows["error"].to_numpy(float) ** 2
    learned = np.isnan(given)
    variance = np.where(
        learned, np.maximum(habits.variance, (SMALLEST_LEARNED * climate) ** 2), given
    )

    deviations = np.full(len(gridded.variables), background_error or 0.0)
    frame = rows.groupby(["trajectory", "step"]).ngroup().to_numpy()
    for number in np.unique(variable[against_background]):
        own = np.flatnonzero(against_background & (variable == number))
        misfit = (departure - bias)[own]
        total = np.nan_to_num(variance[own], nan=np.mean(misfit**2))
        deviations[number] = background_error or estimate_background_error(
            job.model.prior.covariance, operator[own], frame[own], misfit, total, learned[own]
        )
        variance[own] = split_error(total, learned[own], deviations[number] ** 2)

    # Against a background, what stations share was just counted as the background's error.
    alone = learned & ~against_background & ~rows["on_grid"].to_numpy(bool)
    error_root, station = None, np.full(len(rows), -1)
    if (alone & used).any():
        residual = np.where(
            learned & ~rows["on_grid"].to_numpy(bool), departure - habits.bias, np.nan
        )
        error_root, station = learn_shared_errors(rows, residual, gridded.grid)

    everything = Readings(step, operator, values - bias, variance, np.where(alone, station, -1))
    trajectory = rows["trajectory"].to_numpy(int)
    readings = [everything[used & (trajectory == i)] for i in range(len(gridded.trajectories))]
    sizes = zip(gridded.variables, deviations, strict=True)
    errors = {
        "given": ~learned,
        "learned from the overlap with the grid": learned & ~np.isnan(variance),
        "estimated from the forecasts' misses": np.isnan(variance),
    }
    summary = {
        "pairing": ", ".join(reports.pairing),
        "background": ", ".join(f"{name} with error {size:.2g}" for name, size in sizes if size),
        "observations": f"{used.sum():,} used" + f"; not used: {counts}" * bool(counts),
        "errors": "; ".join(how for how, which in errors.items() if which[used].any())
        + f"; bias removed at {habits.stations} stations" * bool(correct_bias and habits.stations),
    }
    background = np.repeat(deviations, gridded.grid.cells) if deviations.any() else None
    return Evidence(
        readings, background, {k: text or "none" for k, text in summary.items()}, error_root
    )


def _without_observations(job: Job, counts: str, *, fatal: bool) -> None:
    found = counts or "every value is missing"
    if fatal:
        raise ValueError(
            f"No usable observation: {found}. The grid is {job.gridded.grid}. Check the "
            "observations' positions, times and values, or call forecast()."
        )
    warnings.warn(
        f"No observation in the period ({found}); the result is a forecast.", stacklevel=4
    )


def _refuse_copies(departure: np.ndarray, size: np.ndarray) -> None:
    if len(departure) and (np.abs(departure) <= 1e-6 * size).all():
        raise ValueError(
            f"The {len(departure):,} observations are the grid's own values, so as a background it "
            "already holds the answer. To test against this truth, hide it with background=False."
        )

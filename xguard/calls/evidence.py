"""From reports to what the sampler is given: debiased readings, and the error of each source."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xguard.calls.background import weigh_background
from xguard.calls.job import Job
from xguard.calls.period import consecutive
from xguard.dispatch.run import Readings
from xguard.observations.footprint import averaging, steps_back
from xguard.observations.ledger import Ledger
from xguard.observations.reports import Reports
from xguard.observations.shared_errors import SharedErrors, learn_shared_errors
from xguard.observations.stations import departures, learn_habits

SMALLEST_LEARNED = 1e-3  # error, over the climate's standard deviation
HELD_VALUES = 2**27  # in the earlier frames that means over time need


@dataclass(frozen=True)
class Learned:
    """What is known of the stations."""

    ledger: Ledger
    shared: SharedErrors


@dataclass(frozen=True)
class Window:
    """Observations are used at `steps`, which follow `held` frames of history.

    The grid's frames at `usable` steps may be read. A restart has had the steps up to `done`.
    """

    steps: np.ndarray
    usable: np.ndarray
    held: int
    done: int | None
    may_be_empty: bool


@dataclass(frozen=True)
class Evidence:
    readings: Sequence[Readings]  # for each trajectory
    background: np.ndarray | None  # the standard deviation (state,) of the grid inside the period
    summary: dict[str, str]
    learned: Learned
    reach: int  # frames before its own that the longest mean covers


def weigh(
    reports: Reports,
    job: Job,
    window: Window,
    earlier: Learned | None,
    *,
    correct_bias: bool,
    background_error: float | None,
) -> Evidence:
    gridded, rows, rejected = job.gridded, reports.rows, Counter(reports.rejected)
    operator = averaging(rows, reports.quantities, gridded, job.domain)
    inside = np.diff(operator.indptr) > 0
    rejected["outside the domain"] = int((~inside).sum())
    rows, operator = rows[inside].reset_index(drop=True), operator[inside]
    step, variable, trajectory = rows[["step", "variable", "trajectory"]].to_numpy(int).T
    back = steps_back(operator, gridded.size)
    _require_affordable(reach := int(back.max(initial=0)), job)
    used = _in_window(step, back, window, rejected)
    counts = ", ".join(f"{count:,} {reason}" for reason, count in rejected.items() if count)
    if reports.pairing and not used.any():
        fatal = not window.may_be_empty or bool(counts and rows.empty)
        _without_observations(job, counts, fatal=fatal)

    departure = departures(rows, operator, reports.quantities, gridded, window.usable)
    climate = operator @ np.resize(job.climatology.deviation[0].numpy(), operator.shape[1])
    values, given = rows[["value", "error"]].to_numpy(float).T
    derived = variable >= len(gridded.variables)
    climate[derived] = rows[derived].groupby("variable")["value"].transform("std").fillna(0)
    against_background = used & np.isfinite(departure)
    _refuse_copies(departure[against_background], (climate + np.abs(values))[against_background])

    habits = learn_habits(rows, departure, gridded.clock, earlier.ledger if earlier else None)
    bias, learned = habits.bias * correct_bias, np.isnan(given)
    floor = (SMALLEST_LEARNED * climate) ** 2
    variance = np.where(learned, np.maximum(habits.variance, floor), given**2)
    overlap = rows.assign(
        misfit=departure - bias, variance=variance, learned=learned, direct=~derived & (back == 0)
    )[against_background]
    deviations, variance[against_background] = weigh_background(
        overlap, operator[against_background], reports.quantities, job, background_error
    )

    stations = learned & ~rows["on_grid"].to_numpy(bool)
    residual = np.where(stations, departure - habits.bias, np.nan)
    shared = learn_shared_errors(rows, residual, gridded.grid)
    if earlier and len(earlier.shared.sites) > len(shared.sites):
        shared = earlier.shared
    # Against a background, what stations share was just counted as the background's error.
    station = np.where(stations & ~against_background, shared.find(rows), -1)
    everything = Readings(step, operator, variable, values - bias, variance, station)

    errors = {
        "given": ~learned,
        "learned from the overlap with the grid": learned & ~np.isnan(variance),
        "estimated from the forecasts' misses": np.isnan(variance),
    }
    sizes = zip(gridded.variables, deviations, strict=True)
    summary = {
        "pairing": ", ".join(reports.pairing),
        "background": ", ".join(f"{name} with error {size:.2g}" for name, size in sizes if size)
        or ("none" if reports.pairing else "the grid's values are kept"),
        "observations": f"{used.sum():,} used" + f"; not used: {counts}" * bool(counts),
        "errors": "; ".join(how for how, which in errors.items() if which[used].any())
        + f"; bias removed at {habits.stations} stations" * bool(correct_bias and habits.stations),
    }
    return Evidence(
        [everything[used & (trajectory == i)] for i in range(len(gridded.trajectories))],
        np.repeat(deviations, gridded.grid.cells) if deviations.any() else None,
        {label: text.lstrip("; ") for label, text in summary.items() if text},
        Learned(habits.ledger, shared),
        reach,
    )


def _in_window(
    step: np.ndarray, back: np.ndarray, window: Window, rejected: Counter[str]
) -> np.ndarray:
    """Which rows can be used. The others are counted in `rejected`."""
    inside = np.isin(step, window.steps)
    done = step <= (-np.inf if window.done is None else window.done)
    firsts = np.array([stretch[0] for stretch in consecutive(window.steps)])
    first = firsts[np.searchsorted(firsts, step, "right") - 1]
    covered = step - back >= first - np.where(first == firsts[0], window.held, 0)
    rejected["not after the restart"] = int(done.sum())
    rejected["outside the period"] = int((~inside & ~done).sum())
    rejected["means that begin before the period"] = int((inside & ~covered).sum())
    return inside & covered


def _require_affordable(reach: int, job: Job) -> None:
    most = HELD_VALUES // (len(job.options.members) * job.gridded.size)
    if reach > most:
        raise ValueError(
            f"A mean over time covers {reach + 1} steps, and these members of this grid can hold "
            f"{most + 1}. Leave the longest means out, or use fewer members or a longer time step."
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

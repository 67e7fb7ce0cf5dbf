"""From reports to what the sampler is given: debiased readings, and the error of each source."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from xguard.calls.background import weigh_background, weights_of
from xguard.calls.biases import Corrections, Learned, corrections
from xguard.calls.checking import checked
from xguard.calls.job import Job
from xguard.calls.window import ON_TIME, Window, as_intervals
from xguard.dispatch.run import Doubt, Readings
from xguard.observations.bias_table import SavedHabits
from xguard.observations.fields import expected, interpolated
from xguard.observations.footprint import averaging, steps_back
from xguard.observations.merging import cell_means, cells_of
from xguard.observations.quantities import Quantity
from xguard.observations.reports import Reports
from xguard.observations.screening import outlying, unteachable
from xguard.observations.shared_errors import SharedErrors
from xguard.observations.tally import Status, Tally
from xguard.observations.timing import is_instant

SMALLEST_LEARNED = 1e-3  # error, over the climate's standard deviation
HELD_VALUES = 2**27  # in the earlier frames that means over time need
LONG_OVERLAP = 10  # memories, over which the weather averages out


@dataclass(frozen=True)
class Treatment:
    """What the caller asked for. `between_steps` says whether the method can reach two at once."""

    corrects_bias: bool = True
    saved: SavedHabits | None = None
    background_error: float | None = None
    qc: bool = True
    between_steps: bool = True


@dataclass(frozen=True)
class Comparison:
    """Checked reports beside the grid. Each has a `departure` from it, or NaN.

    `weights` and `correlations` are those of `weights_of`.
    """

    rows: pd.DataFrame
    operator: sparse.csr_array
    quantities: Sequence[Quantity]
    tally: Tally
    weights: np.ndarray
    correlations: dict[int, float]
    corrections: Corrections


@dataclass(frozen=True)
class Evidence:
    """`rows` are the reports in use, each with a `bias`, a `variance` and a `reading` number."""

    comparison: Comparison
    rows: pd.DataFrame
    operator: sparse.csr_array
    readings: Sequence[Readings]  # for each trajectory
    background: Doubt | None
    usable: np.ndarray  # the steps of the grid that are worth reading
    reach: int  # frames before its own that the longest mean covers


def compare(
    reports: Reports, job: Job, window: Window, earlier: Learned | None, asked: Treatment
) -> Comparison:
    gridded, tally = job.gridded, Tally(reports.rows["status"].to_numpy())
    known = job.with_bounds(reports.quantities)
    rows = checked(window.relevant(reports.rows, tally), tally, known, job, qc=asked.qc)
    rows = rows.assign(between=False)
    rows = window.between_steps(rows, gridded) if asked.between_steps else rows
    operator = averaging(as_intervals(rows), known, gridded, job.domain)

    members = 1 if gridded.members is None else len(gridded.members)
    terms = interpolated(
        rows, operator, job.frames, gridded.size, steps=window.usable, cost=members
    )
    guess, value = expected(rows, operator, terms, known, job.shape), rows["value"].to_numpy()
    met = rows["used"].to_numpy() & np.isfinite(guess)
    _refuse_copies((value - guess)[met], (rows["climate"] + np.abs(value))[met])
    sound = np.isfinite(guess)
    sound[sound] = ~unteachable(rows[sound], (value - guess)[sound])
    weights, correlations = weights_of(rows, np.where(sound, guess, np.nan), job, qc=asked.qc)
    if asked.background_error:
        weights[:] = 1

    weight = weights[[quantity.first_variable for quantity in known]][rows["variable"]]
    departure = value - np.where(
        weight < 1, rows["usual"] + weight * (guess - rows["usual"]), guess
    )
    # Against a free run, only a long overlap tells a station's bias from the weather.
    long = rows["step"][sound].nunique() >= LONG_OVERLAP * job.model.prior.memory
    teaching = np.where(sound & ((weight > 0) | long), departure, np.nan)
    rows = rows.assign(
        departure=np.where(weight > 0, departure, np.nan), sound=sound, weight=weight
    )
    found = corrections(rows, operator, teaching, job, earlier, asked.saved)
    return Comparison(rows, operator, known, tally, weights, correlations, found)


def weigh(comparison: Comparison, job: Job, window: Window, asked: Treatment) -> Evidence:
    found, known, tally = comparison.corrections, comparison.quantities, comparison.tally
    rows = _with_errors(comparison.rows, found, asked)
    used = rows["used"].to_numpy()
    rows, operator = rows[used].copy(), comparison.operator[used]
    _require_affordable(reach := int(steps_back(operator, job.gridded.size).max(initial=0)), job)

    met, background = rows["departure"].notna().to_numpy(), None
    weights = comparison.weights
    rows["direct"] = rows["variable"] < len(weights)
    if met.any() or asked.background_error or not weights.all():
        direct = rows["sound"] & rows["direct"]
        overlap = rows.assign(misfit=rows["departure"] - rows["bias"], direct=direct)[met]
        background, rows.loc[met, "variance"] = weigh_background(
            overlap, operator[met], known, job, asked.background_error, weights
        )
    rows["variance"] += _timing_variance(rows, operator, job)
    if job.forcing:
        forced = interpolated(rows, operator, job.response, job.gridded.size)
        plain = [replace(quantity, function=None) for quantity in known]
        rows["debiased"] -= expected(rows, operator, forced, plain, job.shape) * rows["direct"]

    cell = cells_of(rows, apart=rows["familiar"].to_numpy())
    if asked.qc and (wild := _wild_in_cell(rows, cell)).any():
        rows, operator = (
            tally.without(rows, wild, Status.FAR_FROM_THEIR_NEIGHBOURS),
            operator[~wild],
        )
        cell = pd.factorize(cell[~wild])[0]
    rows = rows.assign(reading=cell)
    readings, trajectory = _readings(rows, operator, found.shared)
    usable = window.usable if weights.any() else window.usable[:0]
    each = [readings[trajectory == i] for i in range(len(job.gridded.trajectories))]
    return Evidence(comparison, rows, operator, each, background, usable, reach)


def _with_errors(rows: pd.DataFrame, found: Corrections, asked: Treatment) -> pd.DataFrame:
    given, met = rows["error"].to_numpy(), rows["departure"].notna().to_numpy()
    learned, floor = np.isnan(given), (SMALLEST_LEARNED * rows["climate"].to_numpy()) ** 2
    # Departures from a poor grid say how poor that is, and little of the station.
    poor = (rows["weight"].to_numpy() < 1) & ~met
    variance = np.where(
        learned, np.where(poor, np.nan, np.maximum(found.variance, floor)), given**2
    )
    bias = found.bias * asked.corrects_bias
    dry = (rows["power"] < 1) & (rows["value"] <= 0)  # no bias makes a dry day wet
    # Against a background, what stations share is counted as the background's error.
    correlated = learned & ~met & ~np.isnan(variance) & ~rows["on_grid"].to_numpy(bool)
    return rows.assign(
        bias=np.where(dry, 0, bias),
        debiased=rows["value"] - np.where(dry, 0, bias),
        variance=variance + found.doubt * asked.corrects_bias,
        learned=learned,
        familiar=learned & ~np.isnan(variance) & (found.station >= 0),
        correlated=np.where(correlated, found.station, -1),
    )


def _timing_variance(rows: pd.DataFrame, operator: sparse.csr_array, job: Job) -> np.ndarray:
    """What a given error lacks for an instant off its step, if the state moves as a random walk."""
    instants = [i for i, name in enumerate(job.gridded.variables) if is_instant(job.gridded, name)]
    offset = rows["offset"].abs() * (rows["duration"] == 0) * rows["variable"].isin(instants)
    offset = offset.where(~rows["learned"] & (rows["between"] | (offset > ON_TIME)), 0).to_numpy()
    step = job.model.prior.covariance.variance().sqrt() * job.climatology.deviation[0]
    size = operator @ np.resize(step.numpy(), operator.shape[1])
    return size**2 * offset * np.where(rows["between"], 1 - offset, 1)


def _wild_in_cell(rows: pd.DataFrame, cell: np.ndarray) -> np.ndarray:
    crowded, wild = np.bincount(cell)[cell] > 2, np.zeros(len(rows), bool)
    own = rows[crowded]
    wild[crowded] = outlying(own, own["anomaly"] - own["bias"], cell[crowded])
    return wild


def _readings(
    rows: pd.DataFrame, operator: sparse.csr_array, shared: SharedErrors
) -> tuple[Readings, np.ndarray]:
    """One for each cell, and its trajectory."""
    means, variance = cell_means(rows["reading"].to_numpy(), rows["variance"].to_numpy())
    first = rows.drop_duplicates("reading")
    merged = means @ operator
    merged.sort_indices()
    station = first["correlated"].to_numpy(int)
    keys = pd.util.hash_pandas_object(shared.sites, index=False).to_numpy() >> 12  # fits a float
    at_one_step = (first["duration"] == 0) & ~first["between"] & first["direct"]
    readings = Readings(
        step=first["step"].to_numpy(int),
        operator=merged,
        quantity=first["variable"].to_numpy(int),
        value=means @ rows["debiased"].to_numpy(),
        variance=variance,
        station=station,
        number=np.arange(len(first)),
        tolerance=first["tolerance"].to_numpy(float),
        key=np.append(keys.astype(float), 0)[station],
        persistence=np.append(shared.persistence, 0)[station] * at_one_step.to_numpy(),
    )
    return readings, first["trajectory"].to_numpy()


def require_observations(tally: Tally, job: Job, window: Window) -> None:
    if tally.used:
        return
    found = tally.others or "every value is missing"
    unplaced = np.isin(tally.status, range(Status.WITHOUT_A_TIME, Status.FLAGGED))
    if not window.may_be_empty or (unplaced.size and unplaced.all()):
        raise ValueError(
            f"No usable observation: {found}. The grid is {job.gridded.grid}. Check the "
            "observations' positions, times and values, or call forecast()."
        )
    warnings.warn(
        f"No observation in the period ({found}); the result is a forecast.", stacklevel=3
    )


def _require_affordable(reach: int, job: Job) -> None:
    most = HELD_VALUES // (len(job.options.members) * job.gridded.size)
    if reach > most:
        raise ValueError(
            f"A mean over time covers {reach + 1} steps, and these members of this grid can hold "
            f"{most + 1}. Leave the longest means out, or use fewer members or a longer time step."
        )


def _refuse_copies(departure: np.ndarray, size: np.ndarray) -> None:
    if len(departure) and (np.abs(departure) <= 1e-6 * size).all():
        raise ValueError(
            f"The {len(departure):,} observations are the grid's own values, so as a background it "
            "already holds the answer. To test against this truth, hide it with background=False."
        )

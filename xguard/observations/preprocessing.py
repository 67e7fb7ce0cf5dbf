"""Take the table of observations from reading to the likelihoods that a filter is given."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from xguard.grid.gridded import Gridded
from xguard.observations.background_error import (
    Backgrounds,
    BackgroundSkill,
    background_skill,
    with_background_error,
)
from xguard.observations.bias_table import BiasTable, SavedBias, saved_bias
from xguard.observations.consistency import require_on_time
from xguard.observations.footprint import averaging, steps_back
from xguard.observations.likelihood_series import LikelihoodSeries, series_of
from xguard.observations.operator import model_equivalent, operator_terms
from xguard.observations.outliers import outlying_departures
from xguard.observations.qc import quality_controlled
from xguard.observations.quantities import with_bounds
from xguard.observations.representativeness import RepresentativenessError
from xguard.observations.stations import StationEstimates, StationStatistics, estimate_stations
from xguard.observations.superobservations import with_superobs
from xguard.observations.table import ObservationTable, Status
from xguard.observations.window import ON_TIME, AssimilationWindow, as_intervals, at_instants
from xguard.transform import StateTransform

LONG_OVERLAP = 10  # The weather averages out over this many of the prior's memories.
EPOCH_GROWTH = 1.5  # A filter's estimates are renewed each time its observed steps grow this much.


@dataclass(frozen=True)
class ObservationSettings:
    """How the caller wants observations treated.

    `between_steps` says whether the method can use an observation of two steps at once. If it is
    `causal`, nothing that is learned from a later observation may touch an earlier step.
    """

    bias: BiasTable | None = "station"
    background_error: float | None = None
    qc: bool = True
    between_steps: bool = True
    causal: bool = False


@dataclass(frozen=True)
class AnalysisInputs:
    """All that preprocessing found. `table` holds the rows that are assimilated."""

    table: ObservationTable
    likelihoods: Sequence[LikelihoodSeries]  # There is one for each trajectory.
    stations: StationEstimates
    skill: BackgroundSkill
    backgrounds: Backgrounds
    usable: np.ndarray  # These steps of the grid are worth reading.
    reach: int  # The longest mean covers this many frames before its own.


def preprocess(
    table: ObservationTable,
    transform: StateTransform,
    window: AssimilationWindow,
    settings: ObservationSettings,
    earlier: StationStatistics | None = None,
) -> AnalysisInputs:
    """Run every stage between reading the observations and assimilating them."""
    gridded, saved = transform.gridded, saved_bias(settings.bias, transform)
    table = beside_the_grid(table, transform, window, settings)
    estimate = partial(
        with_estimates, transform=transform, settings=settings, earlier=earlier, saved=saved
    )
    parts, backgrounds, kept = [], {}, None
    usable, firsts = window.usable, _epochs(table, window, settings)
    for first, stop in pairwise([*firsts, window.steps[-1] + 1]):
        own, until = (
            (table.where(table["step"] < stop), first) if settings.causal else (table, math.inf)
        )
        own, skill, stations = estimate(own, until=until, representativeness=kept)
        # The tasks share one correlation of the stations' errors, which is therefore the first.
        kept = stations.statistics.representativeness
        own = own.where(own["used"])
        own, backgrounds[first] = with_background_error(
            own, transform, skill, settings.background_error, trusted=settings.bias is None
        )
        parts.append(own.where(own["step"] >= first))
        if not skill.weights.any():  # The grid is a free run, and not worth reading.
            since = first if first > firsts[0] else -math.inf
            usable = usable[(usable < since) | (usable >= stop)]
    if (table["step"][table["used"]] > until).any():  # A restart carries on from all of the period.
        learned = estimate(table, until=window.steps[-1])[2].statistics
        stations = replace(stations, statistics=learned)

    table = _with_timing_error(ObservationTable.joined(parts), transform)
    table = _without_forced_response(table, transform)
    table = with_superobs(table, qc=settings.qc)
    likelihoods = series_of(table, stations.representativeness, len(gridded.trajectories))
    reach = int(steps_back(table.operator, gridded.size).max(initial=0))
    return AnalysisInputs(table, likelihoods, stations, skill, backgrounds, usable, reach)


def _epochs(
    table: ObservationTable, window: AssimilationWindow, settings: ObservationSettings
) -> list[int]:
    """Return the steps at which the estimates are made, each from the observations up to it."""
    firsts = {int(window.steps[0])}
    if settings.causal:
        rows = table.rows[table["used"]]
        observed = np.unique(rows["step"])
        counts = np.floor(EPOCH_GROWTH ** np.arange(40)).astype(int)
        firsts |= set(observed[counts[counts <= len(observed)] - 1].tolist())
        # A variable's background has no error until a report has met it.
        firsts |= set(rows[rows["first_guess"].notna()].groupby("variable")["step"].min().tolist())
    return sorted(firsts)


def beside_the_grid(
    table: ObservationTable,
    transform: StateTransform,
    window: AssimilationWindow,
    settings: ObservationSettings,
) -> ObservationTable:
    """Select and check the reports, and give them their operator and the grid's first guess."""
    gridded, until = transform.gridded, window.steps[0] if settings.causal else math.inf
    table = replace(table, quantities=with_bounds(table.quantities, transform))
    table = quality_controlled(window.select(table), transform, qc=settings.qc, until=until)
    table = window.between_steps(table, gridded) if settings.between_steps else table
    operator = averaging(as_intervals(table.rows), table.quantities, gridded, transform.observable)
    table = replace(table, operator=operator)
    table = table.assign(first_guess=_first_guess(table, transform, window.usable))
    if settings.qc:
        require_on_time(table, transform, window.usable)
    return table


def with_estimates(
    table: ObservationTable,
    transform: StateTransform,
    settings: ObservationSettings,
    earlier: StationStatistics | None = None,
    saved: SavedBias | None = None,
    *,
    until: float = math.inf,
    representativeness: RepresentativenessError | None = None,
) -> tuple[ObservationTable, BackgroundSkill, StationEstimates]:
    """Estimate the grid's skill and the stations' bias and error, from reports up to `until`."""
    guess, value = table["first_guess"], table["value"]
    trusted = np.isfinite(guess) & (table["step"] <= until)
    trusted[trusted] = ~outlying_departures(table.rows[trusted], (value - guess)[trusted])
    skill = background_skill(
        table.rows, np.where(trusted, guess, np.nan), transform, qc=settings.qc
    )
    if settings.background_error:
        skill = replace(skill, weights=np.ones_like(skill.weights))
    weight = skill.weights[[q.first_variable for q in table.quantities]][table["variable"]]
    mean = table["climate_mean"]
    departure = value - np.where(weight < 1, mean + weight * (guess - mean), guess)
    table = table.assign(
        departure=np.where(weight > 0, departure, np.nan), trusted=trusted, background_weight=weight
    )

    # Against a free run, only a long overlap tells a station's bias from the weather.
    long = len(np.unique(table["step"][trusted])) >= LONG_OVERLAP * transform.model.prior.memory
    table, stations = estimate_stations(
        table,
        np.where(trusted & ((weight > 0) | long), departure, np.nan),
        transform,
        earlier,
        saved,
        corrects_bias=settings.bias is not None,
        until=until,
        representativeness=representativeness,
    )
    return table, skill, stations


def _first_guess(
    table: ObservationTable, transform: StateTransform, usable: np.ndarray
) -> np.ndarray:
    """Return H(x) of the grid's own frames, which is NaN where the grid has no value."""
    gridded, rows, operator = transform.gridded, table.rows, table.operator
    members = 1 if gridded.members is None else len(gridded.members)
    terms = operator_terms(
        rows, operator, transform.frames, gridded.size, steps=usable, cost=members
    )
    guess = model_equivalent(rows, operator, terms, table.quantities, transform.shape)
    met, value = table["used"] & np.isfinite(guess), table["value"]
    copied = np.abs(value - guess) <= 1e-6 * (table["climate_std"] + np.abs(value))
    if met.any() and copied[met].all():
        raise ValueError(
            f"The {met.sum():,} observations are the grid's own values, so as a background it "
            "already holds the answer. To test against this truth, hide it with background=False."
        )
    return guess


def _with_timing_error(table: ObservationTable, transform: StateTransform) -> ObservationTable:
    """Add what a given error lacks for an instant off its step, as if the state walked randomly."""
    offset, between = (
        np.abs(table["offset"]) * at_instants(table, transform.gridded),
        table["between"],
    )
    offset = np.where(~table["estimated"] & (between | (offset > ON_TIME)), offset, 0)
    step = transform.model.prior.covariance.variance().sqrt() * transform.climatology.deviation[0]
    size = table.operator @ np.resize(step.numpy(), table.operator.shape[1])
    added = size**2 * offset * np.where(between, 1 - offset, 1)
    return table.assign(variance=table["variance"] + added)


def _without_forced_response(
    table: ObservationTable, transform: StateTransform
) -> ObservationTable:
    """Take the response to a forcing out of linear observations, since anomalies lack it."""
    if not transform.forcing:
        return table
    rows, operator = table.rows, table.operator
    terms = operator_terms(rows, operator, transform.response, transform.gridded.size)
    plain = [replace(quantity, function=None) for quantity in table.quantities]
    response = model_equivalent(rows, operator, terms, plain, transform.shape)
    return table.assign(debiased=table["debiased"] - response * table.linear)


def require_observations(table: ObservationTable, gridded: Gridded, *, may_be_none: bool) -> None:
    """Refuse sources with nothing to assimilate, or only warn if the period is known anyway."""
    flags = table.flags
    if flags.used or not table.reports.pairing:
        return
    found = flags.others or "every value is missing"
    unplaced = np.isin(flags.status, range(Status.WITHOUT_A_TIME, Status.FLAGGED))
    if not may_be_none or (unplaced.size and unplaced.all()):
        raise ValueError(
            f"No usable observation: {found}. The grid is {gridded.grid}. Check the "
            "observations' positions, times and values, or call forecast()."
        )
    warnings.warn(
        f"No observation in the period ({found}); the result is a forecast.", stacklevel=3
    )

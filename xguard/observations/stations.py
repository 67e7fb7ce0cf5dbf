"""Each report's bias and error, from the best of what is known of its station."""

import math
from dataclasses import dataclass

import numpy as np

from xguard.grid.clock import Clock
from xguard.observations.anchoring import shared_departure
from xguard.observations.bias import (
    FEWEST_FOR_STATION,
    StationBias,
    add_departures,
    bias_among_neighbours,
    cycles,
    depth_below_ground,
    fit_station_bias,
    height_bias,
    pooled_variance,
)
from xguard.observations.bias_table import SavedBias
from xguard.observations.outliers import outlying_departures
from xguard.observations.representativeness import (
    RepresentativenessError,
    fit_representativeness_error,
)
from xguard.observations.sufficient_statistics import SufficientStatistics
from xguard.observations.table import SITE, ObservationTable
from xguard.transform import StateTransform

SMALLEST_ERROR = 1e-3  # An estimated error is at least this share of the climate's deviation.


@dataclass(frozen=True)
class StationStatistics:
    """What is known of the stations, which a restart carries to the next call.

    `departures` sums their differences from the record outside a call's period, and
    `period_departures` those from a background inside it. `anomalies` sums those from the climate.
    """

    departures: SufficientStatistics
    period_departures: SufficientStatistics
    anomalies: SufficientStatistics
    representativeness: RepresentativenessError


@dataclass(frozen=True)
class StationEstimates:
    """What one call made of its stations.

    `representativeness` is the one in use, to which the column `error_site` refers. `counts` holds
    the number of stations whose bias came from each source.
    """

    biases: StationBias
    representativeness: RepresentativenessError
    counts: dict[str, int]
    statistics: StationStatistics


def estimate_stations(
    table: ObservationTable,
    departure: np.ndarray,
    transform: StateTransform,
    earlier: StationStatistics | None,
    saved: SavedBias | None,
    *,
    corrects_bias: bool,
    until: float = math.inf,
    representativeness: RepresentativenessError | None = None,
) -> tuple[ObservationTable, StationEstimates]:
    """Add each row's bias and error variance to the table.

    They come from a `saved` table, or else from the `departure` from the grid, which is NaN where
    it says nothing. Failing both, a bias follows from the station's height and its neighbours.
    Nothing is learned from after the step `until`. A `representativeness` error is kept as given.
    """
    rows, gridded, used, clock = (
        table.rows,
        transform.gridded,
        table["used"],
        transform.gridded.clock,
    )
    below = depth_below_ground(table, gridded)
    by_height = height_bias(table["variable"], below, transform)

    before = (earlier.departures, earlier.period_departures) if earlier else (None, None)
    outside = add_departures(rows, np.where(used, np.nan, departure), clock, *before)
    inside = add_departures(rows, np.where(used, departure, np.nan), clock, *before[::-1])
    sums, biases, shared = outside + inside, fit_station_bias(outside, clock), np.zeros(len(rows))
    if len(inside.sites):
        weights = shared_departure(inside, biases, table, below, by_height, gridded)
        biases = fit_station_bias(outside + inside.less(weights), clock)
        met, site = used & ~np.isnan(table["departure"]), inside.find(rows)
        met &= site >= 0
        shared[met] = (cycles(clock, table["step"][met]) * weights[site[met]]).sum(1)
    bias, variance = biases.at(rows, biases.find(rows), clock)

    learned = representativeness
    if learned is None:
        residual = np.where(rows["error"].isna(), departure - shared - np.nan_to_num(bias), np.nan)
        learned = fit_representativeness_error(rows, residual, gridded.grid, clock)
        if earlier and len(earlier.representativeness.sites) > len(learned.sites):
            learned = earlier.representativeness
    error_site, in_use, sources = learned.find(rows), learned, {"the overlap": np.isfinite(bias)}
    # An error that is learned from departures includes the background's, until that is estimated.
    added = _pooled_square(shared, used & np.isfinite(departure), table) * np.isfinite(variance)

    if saved:
        listed = (site := saved.find(rows)) >= 0
        bias[listed], own = (values[listed] for values in saved.biases.at(rows, site, clock))
        variance[listed] = np.where(np.isnan(own), variance[listed], own)
        sources = {"the table": listed, "the overlap": sources["the overlap"] & ~listed}
        if saved.shared:
            rooted = np.flatnonzero(saved.shared.root.any(1))
            error_site, in_use = np.where(np.isin(site, rooted), site, -1), saved.shared
    variance = np.where(np.isnan(variance), pooled_variance(rows, sums), variance)
    variance = variance * in_use.factor(error_site, table["step"], clock) ** 2 + added

    free = np.isnan(bias)
    bias = np.nan_to_num(np.where(free, by_height, bias))
    anomalies = _anomalies(table, bias, clock, earlier.anomalies if earlier else None, until)
    guess, uncertainty = bias_among_neighbours(rows, table.operator, free, anomalies, transform)
    sources |= {"height": free & np.isfinite(by_height), "neighbours": guess != 0}

    std = table["climate_std"]
    bias, uncertainty = (bias + std * guess) * corrects_bias, std**2 * uncertainty * corrects_bias
    counts = {name: rows["site"][own & used].nunique() for name, own in sources.items()}
    statistics = StationStatistics(outside, inside, anomalies, learned)
    estimates = StationEstimates(biases, in_use, counts, statistics)
    return _with_errors(table, bias, uncertainty, variance, error_site), estimates


def _pooled_square(values: np.ndarray, counted: np.ndarray, table: ObservationTable) -> np.ndarray:
    """Return each variable's mean square of the `counted` values, where there is a background."""
    variable, size = table["variable"], len(table.quantities)
    sums, counts = (np.bincount(variable[counted], w, size) for w in (values[counted] ** 2, None))
    return (sums / np.maximum(counts, 1))[variable] * (
        table["used"] & ~np.isnan(table["departure"])
    )


def _anomalies(
    table: ObservationTable,
    bias: np.ndarray,
    clock: Clock,
    earlier: SufficientStatistics | None,
    until: float,
) -> SufficientStatistics:
    """Add the stations' standardised anomalies, less their `bias`, to the `earlier` sums."""
    anomaly = table["anomaly"] - bias
    own = (
        (table["step"] <= until) & table["used"] & (table["climate_std"] > 0) & np.isfinite(anomaly)
    )
    own[own] = ~outlying_departures(table.rows[own], anomaly[own])
    rows, sums = table.rows[own], earlier or SufficientStatistics.empty(table.rows[SITE], 2)
    samples = np.column_stack([np.ones(len(rows)), anomaly[own] / rows["climate_std"]])
    times = clock.keys(rows["step"].to_numpy())
    return sums.adding(rows, times, samples).pruned(FEWEST_FOR_STATION)


def _with_errors(
    table: ObservationTable,
    bias: np.ndarray,
    uncertainty: np.ndarray,
    variance: np.ndarray,
    error_site: np.ndarray,
) -> ObservationTable:
    """Enter the estimates, where a given error comes first. A bias's `uncertainty` adds to it."""
    given, met = table["error"], ~np.isnan(table["departure"])
    estimated, floor = np.isnan(given), (SMALLEST_ERROR * table["climate_std"]) ** 2
    # Departures from a poor grid say how poor that is, and little of the station.
    poor = (table["background_weight"] < 1) & ~met
    variance = np.where(estimated, np.where(poor, np.nan, np.maximum(variance, floor)), given**2)
    # No bias makes a dry day wet.
    bias = np.where((table["power"] < 1) & (table["value"] <= 0), 0, bias)
    known = estimated & ~np.isnan(variance)
    return table.assign(
        bias=bias,
        debiased=table["value"] - bias,
        variance=variance + uncertainty,
        estimated=estimated,
        characterised=known & (error_site >= 0),
        # Against a background, what stations share is counted as the background's error.
        error_site=np.where(known & ~met, error_site, -1),
    )

"""Station bias: from the overlap with the grid, or else from a station's height and neighbours."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from xguard.assimilation.background import BackgroundCorrelation
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.grid.calendars import DAY
from xguard.grid.clock import Clock
from xguard.grid.gridded import Gridded
from xguard.grid.variables import ground_height, is_air_temperature
from xguard.observations.operator import operator_only
from xguard.observations.sufficient_statistics import SufficientStatistics, find_sites
from xguard.observations.table import SITE, ObservationTable
from xguard.observations.timing import ROWS_AT_ONCE
from xguard.transform import StateTransform

FEWEST_FOR_STATION = 10  # A station needs this many reports that overlap the grid.
FEWEST_FOR_VARIABLE = 3
PRIOR_REPORTS = 10  # In a station's error, the other stations weigh as much as this many reports.
CORRELATED_DAYS = 4  # Departures persist for about this long, so a day is not a new sample.
TERMS = ("mean", "year_cos", "day_cos", "year_sin", "day_sin")
TERM_GROUPS = ([0], [1, 3], [2, 4])  # These are the terms of the mean, the year and the day.
LAPSE_RATE = 6.5e-3  # This is in kelvin a metre, as in the standard atmosphere.
FEWEST_REPORTS, FEWEST_SITES, MOST_SITES = 5, 5, 1500
# The variances from here on are in units of the climate's.
BIAS_VARIANCES = np.geomspace(0.01, 30, 12)
REPORT_VARIANCE = 0.25  # This is the error of one report.
CLIMATE_VARIANCE = 0.01  # This is the drift of the climate itself.
# This is what all stations share, which is therefore never taken for their bias.
COMMON_VARIANCE = 100.0
WEATHER_VARIANCES = (0.5, 1.5, 5.0)  # The period's weather is one of these.
BIAS_EVIDENCE = 12.0  # Biases need twice their log likelihood ratio to exceed this.


@dataclass(frozen=True)
class StationBias:
    """The bias of each of `sites`, as `weights` on TERMS with their posterior `covariance`.

    `noise` is the error variance about the bias, or NaN if that is unknown.
    """

    sites: pd.DataFrame
    weights: np.ndarray
    covariance: np.ndarray
    noise: np.ndarray

    def at(
        self, rows: pd.DataFrame, site: np.ndarray, clock: Clock
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the bias and error variance of `rows` at these sites, or NaN at site -1."""
        bias, variance = np.full((2, len(rows)), np.nan)
        known, step = np.flatnonzero(site >= 0), rows["step"].to_numpy()
        for part in np.array_split(known, 1 + len(known) // ROWS_AT_ONCE):
            design, own = cycles(clock, step[part]), site[part]
            bias[part] = (design * self.weights[own]).sum(1)
            # The bias is itself uncertain, most of all in a season that the overlap did not have.
            covariance = np.einsum("rij,ri,rj->r", self.covariance[own], design, design)
            variance[part] = self.noise[own] + covariance
        return bias, variance

    def find(self, rows: pd.DataFrame) -> np.ndarray:
        return find_sites(self.sites, rows)


def add_departures(
    rows: pd.DataFrame,
    departure: np.ndarray,
    clock: Clock,
    earlier: SufficientStatistics | None,
    elsewhere: SufficientStatistics | None,
) -> SufficientStatistics:
    """Add these departures to the `earlier` sums, unless they were counted `elsewhere`.

    There are sums for each site, and for each variable as a whole.
    """
    times, wanted = clock.keys(rows["step"].to_numpy()), np.isfinite(departure)
    if elsewhere:
        wanted &= ~elsewhere.covers(rows, times)
    rows, times = rows[wanted], times[wanted]
    samples = np.column_stack([cycles(clock, rows["step"].to_numpy()), departure[wanted]])
    sums = earlier or SufficientStatistics.empty(rows[SITE], samples.shape[1])
    sums = sums.adding(_pools(rows), times, samples).adding(rows, times, samples)
    return sums.pruned(FEWEST_FOR_STATION)


def _pools(rows: pd.DataFrame) -> pd.DataFrame:
    """Give the rows a site that stands for all of their variable's, in each layer."""
    layer = rows["layer"].round().astype(int)
    nowhere = dict.fromkeys(SITE[1:-1], np.int8(-1)) | {"station": "", "layer": layer}
    return rows[["quantity"]].assign(**nowhere, site=layer * 2**16 + rows["variable"].astype(int))


def pooled_variance(rows: pd.DataFrame, sums: SufficientStatistics) -> np.ndarray:
    """Return the mean squared departure of each row's variable, or NaN if it has none."""
    count, squares = sums.products[:, 0, 0], sums.products[:, -1, -1]
    mean_square = np.where(count >= FEWEST_FOR_VARIABLE, squares, np.nan) / count
    return np.append(mean_square, np.nan)[sums.find(_pools(rows))]


def fit_station_bias(sums: SufficientStatistics, clock: Clock) -> StationBias:
    """Fit a cyclic bias and a constant error to each station, shrunk where the overlap is short."""
    placed = sums.sites["row"].to_numpy() >= 0
    regular = sums.where(placed & (sums.products[:, 0, 0] >= FEWEST_FOR_STATION))
    correlated_steps = steps_in_a_sample(clock)
    count, terms = len(regular.sites), len(TERMS)
    weights, covariance, noise = (
        np.zeros((count, terms)),
        np.zeros((count, terms, terms)),
        np.zeros(count),
    )
    for own in regular.sites.groupby("quantity", observed=True).indices.values():
        weights[own], covariance[own], noise[own] = _regress(
            regular.products[own], correlated_steps
        )
    return StationBias(regular.sites, weights, covariance, noise)


def steps_in_a_sample(clock: Clock) -> float:
    """Return how many steps of departures count as one independent sample."""
    if not clock.calendar or clock.step > CORRELATED_DAYS * DAY:
        return 1
    return CORRELATED_DAYS * DAY / min(clock.step, DAY)


def cycles(clock: Clock, steps: np.ndarray) -> np.ndarray:
    """Evaluate TERMS at these steps. Those of a cycle that the steps do not resolve are zero."""
    unique, repeats = np.unique(steps, return_inverse=True)
    resolved = np.array([clock.step < 200 * DAY, clock.step < DAY]) * bool(clock.calendar)
    angle = 2 * np.pi * clock.phase(unique)
    ones = np.ones((len(unique), 1))
    return np.concatenate([ones, resolved * np.cos(angle), resolved * np.sin(angle)], 1)[repeats]


def _regress(
    products: np.ndarray, correlated_steps: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Solve each station's ridge regression, for its weights, their covariance, and its noise."""
    gram, moments, total = products[:, :-1, :-1], products[:, :-1, -1], products[:, -1, -1]
    count = gram[:, 0, 0]
    mean = moments[:, 0] / count
    scatter = max((total - count * mean**2).sum() / count.sum(), 0)
    # The mean's prior variance comes from all stations, and a cycle's is a quarter of the scatter.
    ridge = np.full(len(TERMS), 4.0 * correlated_steps)
    ridge[0] = correlated_steps * scatter / max(np.mean(mean**2), 1e-300)
    inverse = np.linalg.inv(gram + np.diag(ridge))
    weights = np.einsum("sij,sj->si", inverse, moments)

    fitted = np.einsum("sij,sj->si", gram, weights)
    squares = (total + (weights * (fitted - 2 * moments)).sum(1)).clip(0)
    noise = (squares + PRIOR_REPORTS * squares.sum() / count.sum()) / (count - 1 + PRIOR_REPORTS)
    return weights, correlated_steps * noise[:, None, None] * inverse, noise


def ground_of(gridded: Gridded) -> np.ndarray | None:
    """Return the height of the grid's ground in metres, as (cells,), if it has one."""
    space = set(gridded.placement.dims)
    others = [n for n, v in gridded.ds.variables.items() if set(v.squeeze().dims) != space]
    ground = ground_height(gridded.ds.drop_vars(others))
    # No land lies deeper than the Dead Sea, so this leaves out the sea floor.
    return ground and np.nan_to_num(gridded.static(ground[0])).clip(-430) * ground[1]


def depth_below_ground(table: ObservationTable, gridded: Gridded) -> np.ndarray:
    """Return how many metres each station lies below the grid's ground, or NaN if unknown."""
    if np.isnan(table["altitude"]).all() or (heights := ground_of(gridded)) is None:
        return np.full(len(table), np.nan)
    below = table.operator @ np.resize(heights, table.operator.shape[1]) - table["altitude"]
    return np.where(np.abs(below) < 6000, below, np.nan)


def height_bias(variable: np.ndarray, below: np.ndarray, transform: StateTransform) -> np.ndarray:
    """Return how much warmer a thermometer is for lying so far `below` the ground, or NaN."""
    gridded, bias = transform.gridded, np.full(len(below), np.nan)
    for number, name in enumerate(gridded.variables):
        if is_air_temperature(gridded.ds[name]) and str(name) not in gridded.levels:
            own = variable == number
            bias[own] = LAPSE_RATE * transform.kelvin(number) * below[own]
    return bias


def bias_among_neighbours(
    rows: pd.DataFrame,
    operator: sparse.csr_array,
    free: np.ndarray,
    sums: SufficientStatistics,
    transform: StateTransform,
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the constant bias of the `free` rows and its variance, in units of the climate.

    `sums` holds each site's anomalies. Their mean is the period's weather, which neighbours share,
    plus a bias, which they do not. Both results are zero unless biases explain the means far
    better.
    """
    bias, variance = np.zeros((2, len(rows)))
    prior, site = transform.model.prior, sums.find(rows)
    if not prior.linearity:
        return bias, variance
    counts = np.append(sums.products[:, 0, 0], 0)
    for number in np.unique(rows["variable"][free]):
        own = np.flatnonzero((rows["variable"] == number) & (counts[site] >= FEWEST_REPORTS))
        sites, firsts, place = np.unique(site[own], return_index=True, return_inverse=True)
        unknown = free[own[firsts]]
        if not FEWEST_SITES <= len(sites) <= MOST_SITES or not unknown.any():
            continue
        entries = operator[own[firsts]].tocoo()
        columns = entries.col % transform.gridded.size
        seen = sparse.csr_array(
            (entries.data, (entries.row, columns)), (len(sites), transform.gridded.size)
        )
        correlation = ProjectedCovariance(
            operator_only(seen), BackgroundCorrelation().correlation(prior)
        ).matrix.numpy()
        count = counts[sites]
        lasting = (
            np.minimum(1, max(1, prior.memory / 2) / np.maximum.outer(count, count))
            + CLIMATE_VARIANCE
        )
        means = sums.products[sites, 0, 1] / count
        estimate, uncertainty = _posterior(
            means, correlation * lasting, REPORT_VARIANCE / count, unknown, prior.linearity
        )
        bias[own], variance[own] = estimate[place], uncertainty[place]
    return bias, variance


def _posterior(
    means: np.ndarray, weather: np.ndarray, noise: np.ndarray, unknown: np.ndarray, trust: float
) -> tuple[np.ndarray, np.ndarray]:
    """Weigh the evidence by the `trust` in `weather`. A precise prior's Q says little of that."""

    def root(choice: tuple[float, float]) -> tuple[np.ndarray, bool]:
        return linalg.cho_factor(
            COMMON_VARIANCE + choice[0] * weather + np.diag(noise + choice[1] * unknown)
        )

    def neg_log_likelihood(choice: tuple[float, float]) -> float:
        factor = root(choice)
        fit = means @ linalg.cho_solve(factor, means) + 2 * np.log(factor[0].diagonal()).sum()
        return trust**2 * fit + BIAS_EVIDENCE * (choice[1] > 0)

    best = min(product(WEATHER_VARIANCES, [0.0, *BIAS_VARIANCES]), key=neg_log_likelihood)
    inverse, size = linalg.cho_solve(root(best), np.eye(len(means))), best[1] * unknown
    return size * (inverse @ means), size - size**2 * inverse.diagonal()

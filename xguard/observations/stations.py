"""What the overlap of observations and grid teaches: each station's bias and error."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from xguard.labels.calendars import DAY
from xguard.labels.clock import Clock
from xguard.observations.ledger import Ledger, find_sites
from xguard.observations.reports import SITE
from xguard.observations.timing import BLOCK

FEWEST_FOR_STATION = 10  # overlapping reports
FEWEST_FOR_VARIABLE = 3
PRIOR_REPORTS = 10  # the weight of the other stations in a station's error
CORRELATED_DAYS = 4  # departures persist for about this long, so a day is not a new sample
TERMS = ("mean", "year_cos", "day_cos", "year_sin", "day_sin")


@dataclass(frozen=True)
class Habits:
    """For each of `sites`: the bias's `weights` on TERMS, their covariance `doubt`, and `noise`.

    The last is the error variance about the bias, or NaN if unknown.
    """

    sites: pd.DataFrame
    weights: np.ndarray
    doubt: np.ndarray
    noise: np.ndarray

    def at(
        self, rows: pd.DataFrame, site: np.ndarray, clock: Clock
    ) -> tuple[np.ndarray, np.ndarray]:
        """The bias and error variance of `rows`, which are at these sites. NaN at site -1."""
        bias, variance = np.full((2, len(rows)), np.nan)
        known, step = np.flatnonzero(site >= 0), rows["step"].to_numpy()
        for part in np.array_split(known, 1 + len(known) // BLOCK):
            design, own = cycles(clock, step[part]), site[part]
            bias[part] = (design * self.weights[own]).sum(1)
            # The bias is itself uncertain, most of all in a season that the overlap did not have.
            doubt = np.einsum("rij,ri,rj->r", self.doubt[own], design, design)
            variance[part] = self.noise[own] + doubt
        return bias, variance

    def find(self, rows: pd.DataFrame) -> np.ndarray:
        return find_sites(self.sites, rows)


def taught(
    rows: pd.DataFrame, departure: np.ndarray, clock: Clock, earlier: Ledger | None
) -> Ledger:
    """`earlier` with these departures, for each site and for each variable as a whole."""
    overlaps = np.isfinite(departure)
    rows, step = rows[overlaps], rows["step"].to_numpy()[overlaps]
    samples, times = np.column_stack([cycles(clock, step), departure[overlaps]]), clock.keys(step)
    ledger = earlier or Ledger.empty(rows[SITE], samples.shape[1])
    ledger = ledger.adding(_pools(rows), times, samples)
    stations = ~rows["on_grid"].to_numpy(bool)
    return ledger.adding(rows[stations], times[stations], samples[stations]).pruned(
        FEWEST_FOR_STATION
    )


def _pools(rows: pd.DataFrame) -> pd.DataFrame:
    """A site that stands for all of a variable's, in each layer."""
    layer = rows["layer"].round().astype(int)
    nowhere = dict.fromkeys(SITE[1:-1], np.int8(-1)) | {"station": "", "layer": layer}
    return rows[["quantity"]].assign(**nowhere, site=layer * 2**16 + rows["variable"].astype(int))


def pooled_variance(rows: pd.DataFrame, ledger: Ledger) -> np.ndarray:
    """The mean squared departure of each row's variable; NaN if it never overlapped the grid."""
    count, squares = ledger.products[:, 0, 0], ledger.products[:, -1, -1]
    mean_square = np.where(count >= FEWEST_FOR_VARIABLE, squares, np.nan) / count
    return np.append(mean_square, np.nan)[ledger.find(_pools(rows))]


def learn_habits(ledger: Ledger, clock: Clock) -> Habits:
    """A cyclic bias and a constant error for each station, shrunk where the overlap is short."""
    placed = ledger.sites["row"].to_numpy() >= 0
    regular = ledger.where(placed & (ledger.products[:, 0, 0] >= FEWEST_FOR_STATION))
    persistence = max(1, CORRELATED_DAYS * DAY / min(clock.step, DAY)) if clock.calendar else 1
    persistence = 1 if clock.calendar and clock.step > CORRELATED_DAYS * DAY else persistence
    count, terms = len(regular.sites), len(TERMS)
    weights, doubt, noise = (
        np.zeros((count, terms)),
        np.zeros((count, terms, terms)),
        np.zeros(count),
    )
    for own in regular.sites.groupby("quantity", observed=True).indices.values():
        weights[own], doubt[own], noise[own] = _regress(regular.products[own], persistence)
    return Habits(regular.sites, weights, doubt, noise)


def cycles(clock: Clock, steps: np.ndarray) -> np.ndarray:
    """TERMS at these steps. Those of a cycle that the steps do not resolve are zero."""
    unique, repeats = np.unique(steps, return_inverse=True)
    resolved = np.array([clock.step < 200 * DAY, clock.step < DAY]) * bool(clock.calendar)
    angle = 2 * np.pi * clock.phase(unique)
    ones = np.ones((len(unique), 1))
    return np.concatenate([ones, resolved * np.cos(angle), resolved * np.sin(angle)], 1)[repeats]


def _regress(products: np.ndarray, persistence: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    gram, moments, total = products[:, :-1, :-1], products[:, :-1, -1], products[:, -1, -1]
    count = gram[:, 0, 0]
    mean = moments[:, 0] / count
    scatter = max((total - count * mean**2).sum() / count.sum(), 0)
    # Prior variances: the mean's from all stations, and a cycle's a quarter of the scatter.
    ridge = np.full(len(TERMS), 4.0 * persistence)
    ridge[0] = persistence * scatter / max(np.mean(mean**2), 1e-300)
    inverse = np.linalg.inv(gram + np.diag(ridge))
    weights = np.einsum("sij,sj->si", inverse, moments)

    fitted = np.einsum("sij,sj->si", gram, weights)
    squares = (total + (weights * (fitted - 2 * moments)).sum(1)).clip(0)
    noise = (squares + PRIOR_REPORTS * squares.sum() / count.sum()) / (count - 1 + PRIOR_REPORTS)
    return weights, persistence * noise[:, None, None] * inverse, noise

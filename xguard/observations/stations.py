"""What the overlap of observations and grid teaches: each station's bias and error."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from xguard.labels.clock import DAY, Clock
from xguard.labels.gridded import Gridded
from xguard.observations.reports import SITE

FEWEST_FOR_STATION = 10  # overlapping reports
FEWEST_FOR_VARIABLE = 3
PRIOR_REPORTS = 10  # the weight of the other stations in a station's error
CORRELATED_DAYS = 4  # departures persist for about this long, so a day is not a new sample
READ_LIMIT = 2**22  # values of the grid read at once


def departures(
    rows: pd.DataFrame, operator: sparse.csr_array, gridded: Gridded, steps: np.ndarray
) -> np.ndarray:
    """Observation minus grid (its ensemble mean) at these `steps`, and NaN elsewhere."""
    result = np.full(len(rows), np.nan)
    members = 1 if gridded.members is None else len(gridded.members)
    at_once = max(1, READ_LIMIT // (members * gridded.size))
    step, value = rows["step"].to_numpy(), rows["value"].to_numpy()
    for trajectory, own in rows.groupby("trajectory").indices.items():
        shared = np.intersect1d(step[own], steps)
        for part in (shared[i : i + at_once] for i in range(0, len(shared), at_once)):
            frames = np.asarray(gridded.states(part, trajectory)).mean(0, dtype=float)
            chosen = own[np.isin(step[own], part)]
            entries = operator[chosen].tocoo()
            frame = np.searchsorted(part, step[chosen])[entries.row]
            terms = entries.data * frames[frame, entries.col]
            result[chosen] = value[chosen] - np.bincount(entries.row, terms, len(chosen))
    return result


@dataclass(frozen=True)
class Habits:
    """For each row; the variance is NaN for a variable that never overlaps the grid."""

    bias: np.ndarray
    variance: np.ndarray
    stations: int  # that have a bias of their own


def learn_habits(rows: pd.DataFrame, departure: np.ndarray, clock: Clock) -> Habits:
    """A cyclic bias and a constant error for each station, shrunk where the overlap is short.

    Other observations get no bias, and their variable's mean squared departure as their error.
    """
    bias, variance, stations = np.zeros(len(rows)), np.full(len(rows), np.nan), 0
    site = rows.groupby(SITE).ngroup().to_numpy()
    overlaps = np.isfinite(departure)
    teaching = overlaps & ~rows["on_grid"].to_numpy(bool)
    regular = np.bincount(site, teaching)[site] >= FEWEST_FOR_STATION
    for own in rows.groupby("variable").indices.values():
        if overlaps[own].sum() >= FEWEST_FOR_VARIABLE:
            variance[own] = np.nanmean(departure[own] ** 2)
        if len(own := own[regular[own]]):
            number = np.unique(site[own], return_inverse=True)[1]
            design = _cycles(clock, rows["step"].to_numpy()[own])
            persistence = CORRELATED_DAYS * max(1, DAY / clock.step) if clock.calendar else 1
            bias[own], variance[own] = _regress(number, design, departure[own], persistence)
            stations += int(number.max()) + 1
    return Habits(bias, variance, stations)


def _cycles(clock: Clock, steps: np.ndarray) -> np.ndarray:
    """A constant, and one harmonic each of the year and the day where the steps resolve them."""
    cycles = 0 if clock.calendar is None else 1 + (clock.step < DAY)
    angle = 2 * np.pi * clock.phase(steps)[:, :cycles]
    return np.concatenate([np.ones((len(steps), 1)), np.cos(angle), np.sin(angle)], 1)


def _regress(
    station: np.ndarray, design: np.ndarray, departure: np.ndarray, persistence: float
) -> tuple[np.ndarray, np.ndarray]:
    seen, values = np.isfinite(departure), np.nan_to_num(departure)
    used = design * seen[:, None]

    def by_station(weights: np.ndarray) -> np.ndarray:
        return np.bincount(station, weights)

    count = by_station(seen)
    mean = by_station(values) / count
    scatter = np.mean((values - mean[station])[seen] ** 2)
    # Prior variances: the mean's from all stations, and a cycle's a quarter of the scatter.
    ridge = np.full(design.shape[1], 4.0 * persistence)
    ridge[0] = persistence * scatter / max(np.mean(mean**2), 1e-300)
    gram = np.array([[by_station(a * b) for a in used.T] for b in used.T]).T + np.diag(ridge)
    moments = np.array([by_station(a * values) for a in used.T]).T
    inverse = np.linalg.inv(gram)
    bias = np.einsum("rij,ri,rj->r", inverse[station], design, moments[station])

    squares = by_station(seen * (values - bias) ** 2)
    noise = (squares + PRIOR_REPORTS * squares.sum() / count.sum()) / (count - 1 + PRIOR_REPORTS)
    # The bias is itself uncertain, most of all in a season that the overlap did not have.
    doubt = persistence * np.einsum("rij,ri,rj->r", inverse[station], design, design)
    return bias, noise[station] * (1 + doubt)

"""Each report's bias and error, from the best of what is known of its station."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from xguard.calls.job import Job
from xguard.calls.unmatched import bias_among_neighbours, height_bias
from xguard.observations.bias_table import SavedHabits
from xguard.observations.ledger import Ledger
from xguard.observations.reports import SITE
from xguard.observations.screening import unteachable
from xguard.observations.shared_errors import SharedErrors, learn_shared_errors
from xguard.observations.stations import (
    FEWEST_FOR_STATION,
    Habits,
    learn_habits,
    pooled_variance,
    taught,
)


@dataclass(frozen=True)
class Learned:
    """What is known of the stations: sums of their `departures` from the grid, and `anomalies`."""

    departures: Ledger
    anomalies: Ledger
    shared: SharedErrors


@dataclass(frozen=True)
class Corrections:
    """For each row. The `variance` is NaN if unknown, and `doubt` is that of a guessed bias.

    `station` is its site among the `shared` errors, or -1.
    """

    bias: np.ndarray
    variance: np.ndarray
    doubt: np.ndarray
    station: np.ndarray
    shared: SharedErrors
    counts: dict[str, int]  # of stations, by where their bias came from
    habits: Habits
    learned: Learned


def corrections(
    rows: pd.DataFrame,
    operator: sparse.csr_array,
    departure: np.ndarray,
    job: Job,
    earlier: Learned | None,
    saved: SavedHabits | None,
) -> Corrections:
    """`departure` is from the grid, and NaN where it teaches nothing."""
    clock, stations = job.gridded.clock, ~rows["on_grid"].to_numpy(bool)
    ledger = taught(rows, departure, clock, earlier.departures if earlier else None)
    habits = learn_habits(ledger, clock)
    bias, variance = habits.at(rows, np.where(stations, habits.find(rows), -1), clock)
    residual = np.where(stations & rows["error"].isna(), departure - np.nan_to_num(bias), np.nan)
    shared = learn_shared_errors(rows, residual, job.gridded.grid, clock)
    if earlier and len(earlier.shared.sites) > len(shared.sites):
        shared = earlier.shared
    station, used, origins = shared.find(rows), shared, {"the overlap": np.isfinite(bias)}

    if saved:
        listed = (site := saved.find(rows)) >= 0
        bias[listed], own = (values[listed] for values in saved.habits.at(rows, site, clock))
        variance[listed] = np.where(np.isnan(own), variance[listed], own)
        origins = {"the table": listed, "the overlap": origins["the overlap"] & ~listed}
        if saved.shared:
            rooted = np.flatnonzero(saved.shared.root.any(1))
            station, used = np.where(np.isin(site, rooted), site, -1), saved.shared
    variance = np.where(np.isnan(variance), pooled_variance(rows, ledger), variance)
    variance *= used.factor(station, rows["step"].to_numpy(), clock) ** 2

    free = stations & np.isnan(bias)
    height = height_bias(rows, operator, job)
    origins["height"] = free & np.isfinite(height)
    bias = np.nan_to_num(np.where(free, height, bias))
    anomalies = _anomalies(rows, stations, bias, job, earlier.anomalies if earlier else None)
    guess, doubt = bias_among_neighbours(rows, operator, free, anomalies, job)
    origins["neighbours"] = guess != 0
    climate = rows["climate"].to_numpy()
    counts = {origin: rows["site"][own & rows["used"]].nunique() for origin, own in origins.items()}
    learned = Learned(ledger, anomalies, shared)
    return Corrections(
        bias + climate * guess, variance, climate**2 * doubt, station, used, counts, habits, learned
    )


def _anomalies(
    rows: pd.DataFrame, stations: np.ndarray, bias: np.ndarray, job: Job, earlier: Ledger | None
) -> Ledger:
    anomaly = rows["anomaly"].to_numpy() - bias
    own = (
        stations & rows["used"].to_numpy() & (rows["climate"].to_numpy() > 0) & np.isfinite(anomaly)
    )
    own[own] = ~unteachable(rows[own], anomaly[own])
    rows, ledger = rows[own], earlier or Ledger.empty(rows[SITE], 2)
    samples = np.column_stack([np.ones(len(rows)), anomaly[own] / rows["climate"]])
    times = job.gridded.clock.keys(rows["step"].to_numpy())
    return ledger.adding(rows, times, samples).pruned(FEWEST_FOR_STATION)

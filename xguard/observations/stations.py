"""What the overlap of observations and grid teaches: each station's bias and error."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from xguard.labels.clock import DAY, Clock
from xguard.labels.gridded import Gridded
from xguard.observations.ledger import Ledger
from xguard.observations.quantities import Quantity, evaluate
from xguard.observations.reports import SITE

FEWEST_FOR_STATION = 10  # overlapping reports
FEWEST_FOR_VARIABLE = 3
PRIOR_REPORTS = 10  # the weight of the other stations in a station's error
CORRELATED_DAYS = 4  # departures persist for about this long, so a day is not a new sample
READ_LIMIT = 2**22  # values of the grid read at once
PATIENCE = 30  # steps for which a site with too few reports is kept in the ledger


def departures(
    rows: pd.DataFrame,
    operator: sparse.csr_array,
    known: Sequence[Quantity],
    gridded: Gridded,
    steps: np.ndarray,
) -> np.ndarray:
    """Observation minus grid (its ensemble mean) at these `steps`, and NaN elsewhere."""
    members = 1 if gridded.members is None else len(gridded.members)
    at_once = max(1, READ_LIMIT // (members * gridded.size))
    entries, count = operator.tocoo(), len(gridded.variables)
    back, element = np.divmod(entries.col, gridded.size)
    step, trajectory = rows[["step", "trajectory"]].to_numpy(int)[entries.row].T
    step, values = step - back, np.full(len(back), np.nan)
    overlapping = np.flatnonzero(np.isin(step, steps))
    for number, own in pd.Series(overlapping).groupby(trajectory[overlapping]):
        shared, frame = np.unique(step[own], return_inverse=True)
        for part, chosen in own.groupby(frame // at_once):
            wanted = shared[part * at_once :][:at_once]
            frames = np.asarray(gridded.states(wanted, number)).mean(0, dtype=float)
            values[chosen] = frames[np.searchsorted(wanted, step[chosen]), element[chosen]]
    slot = entries.row.astype(int) * count + element // gridded.grid.cells
    variables = np.bincount(slot, entries.data * values, len(rows) * count).reshape(-1, count)
    expected = evaluate(known, rows["variable"].to_numpy(int), variables.astype(float))
    return rows["value"].to_numpy(float) - np.where(np.isnan(variables).any(1), np.nan, expected)


@dataclass(frozen=True)
class Habits:
    """For each row; the variance is NaN for a variable that never overlaps the grid."""

    bias: np.ndarray
    variance: np.ndarray
    stations: int  # that have a bias of their own
    ledger: Ledger


def learn_habits(
    rows: pd.DataFrame, departure: np.ndarray, clock: Clock, earlier: Ledger | None = None
) -> Habits:
    """A cyclic bias and a constant error for each station, shrunk where the overlap is short.

    Other observations get no bias, and their variable's mean squared departure as their error.
    """
    step = rows["step"].to_numpy(int)
    design = _cycles(clock, step)
    samples, times = np.column_stack([design, departure]), clock.keys(step)
    everywhere = dict.fromkeys(SITE[1:-1], -1.0) | {"station": ""}
    pool, overlaps = rows[SITE].assign(**everywhere), np.isfinite(departure)
    teaching = overlaps & ~rows["on_grid"].to_numpy(bool)
    ledger = earlier or Ledger.empty(rows[SITE], samples.shape[1])
    ledger = ledger.adding(pool[overlaps], times[overlaps], samples[overlaps])
    ledger = ledger.adding(rows.loc[teaching, SITE], times[teaching], samples[teaching])

    count, placed = ledger.products[:, 0, 0], ledger.sites["row"].to_numpy() >= 0
    mean_square = np.where(count >= FEWEST_FOR_VARIABLE, ledger.products[:, -1, -1], np.nan) / count
    bias, variance = np.zeros(len(rows)), np.append(mean_square, np.nan)[ledger.find(pool)]
    persistence = CORRELATED_DAYS * max(1, DAY / clock.step) if clock.calendar else 1
    regular, stations = placed & (count >= FEWEST_FOR_STATION), 0
    for quantity in ledger.sites.loc[regular, "quantity"].unique():
        alike = ledger.where(regular & (ledger.sites["quantity"] == quantity).to_numpy())
        site = alike.find(rows)
        own = site >= 0
        bias[own], variance[own] = _regress(alike.products, site[own], design[own], persistence)
        stations += len(np.unique(site[own]))
    # A ship is a new site with each report, which would otherwise be kept for ever.
    last = ledger.taught[:, 1]
    recent = last >= last.max(initial=np.iinfo(int).min + PATIENCE) - PATIENCE
    return Habits(bias, variance, stations, ledger.where(regular | recent | ~placed))


def _cycles(clock: Clock, steps: np.ndarray) -> np.ndarray:
    """A constant, and one harmonic each of the year and the day where the steps resolve them."""
    cycles = 0 if clock.calendar is None else 1 + (clock.step < DAY)
    angle = 2 * np.pi * clock.phase(steps)[:, :cycles]
    return np.concatenate([np.ones((len(steps), 1)), np.cos(angle), np.sin(angle)], 1)


def _regress(
    products: np.ndarray, site: np.ndarray, design: np.ndarray, persistence: float
) -> tuple[np.ndarray, np.ndarray]:
    """The bias and error variance of reports with this `site` and `design`."""
    gram, moments, total = products[:, :-1, :-1], products[:, :-1, -1], products[:, -1, -1]
    count = gram[:, 0, 0]
    mean = moments[:, 0] / count
    scatter = max((total - count * mean**2).sum() / count.sum(), 0)
    # Prior variances: the mean's from all stations, and a cycle's a quarter of the scatter.
    ridge = np.full(design.shape[1], 4.0 * persistence)
    ridge[0] = persistence * scatter / max(np.mean(mean**2), 1e-300)
    inverse = np.linalg.inv(gram + np.diag(ridge))
    weights = np.einsum("sij,sj->si", inverse, moments)

    fitted = np.einsum("sij,sj->si", gram, weights)
    squares = (total + (weights * (fitted - 2 * moments)).sum(1)).clip(0)
    noise = (squares + PRIOR_REPORTS * squares.sum() / count.sum()) / (count - 1 + PRIOR_REPORTS)
    # The bias is itself uncertain, most of all in a season that the overlap did not have.
    doubt = persistence * np.einsum("rij,ri,rj->r", inverse[site], design, design)
    return (design * weights[site]).sum(1), noise[site] * (1 + doubt)

"""The bias of stations that never overlap the grid: from their height and their neighbours."""

from itertools import product

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from xguard.calls.job import Job
from xguard.dispatch.measuring import bare_measurement
from xguard.labels.variables import ground_height, is_air_temperature
from xguard.observations.ledger import Ledger
from xguard.sampling.background import Scale
from xguard.sampling.conditioning import Observed

LAPSE_RATE = 6.5e-3  # kelvin a metre, as in the standard atmosphere
FEWEST_REPORTS, FEWEST_SITES, MOST_SITES = 5, 5, 1500
# Variances, over the climate's.
BIASES = np.geomspace(0.01, 30, 12)
NOISE = 0.25  # of a report
DRIFT = 0.01  # of the climate itself
COMMON = 100.0  # of what all stations share, which is therefore never taken for their bias
WILDNESS = (0.5, 1.5, 5.0)  # of the period's weather
EVIDENT = 12.0  # twice the log likelihood ratio


def height_bias(rows: pd.DataFrame, operator: sparse.csr_array, job: Job) -> np.ndarray:
    """How much warmer each station is for lying below the grid's ground; NaN if unknown."""
    gridded, bias = job.gridded, np.full(len(rows), np.nan)
    flat = [
        n
        for n, v in gridded.ds.variables.items()
        if {*v.squeeze().dims} == {*gridded.placement.dims}
    ]
    ground = ground_height(gridded.ds.drop_vars(set(gridded.ds.variables) - set(flat)))
    if ground is None or rows["altitude"].isna().all():
        return bias
    heights = np.nan_to_num(gridded.static(ground[0])).clip(-430) * ground[1]  # not the sea floor
    below = operator @ np.resize(heights, operator.shape[1]) - rows["altitude"].to_numpy()
    for number, name in enumerate(gridded.variables):
        if is_air_temperature(gridded.ds[name]) and str(name) not in gridded.levels:
            own = (rows["variable"].to_numpy() == number) & (np.abs(below) < 6000)
            bias[own] = LAPSE_RATE * job.kelvin(number) * below[own]
    return bias


def bias_among_neighbours(
    rows: pd.DataFrame, operator: sparse.csr_array, free: np.ndarray, ledger: Ledger, job: Job
) -> tuple[np.ndarray, np.ndarray]:
    """The constant bias of the `free` rows and its variance, in the climate's standard deviations.

    `ledger` sums each site's anomalies. Their mean is the period's weather, which neighbours share,
    plus a bias, which they do not. Both are zero unless biases explain the means far better.
    """
    bias, variance = np.zeros((2, len(rows)))
    prior, site = job.model.prior, ledger.find(rows)
    if not prior.nearly_linear:  # whose covariance says nothing of the weather's
        return bias, variance
    counts = np.append(ledger.products[:, 0, 0], 0)
    for number in np.unique(rows["variable"][free]):
        own = np.flatnonzero((rows["variable"] == number) & (counts[site] >= FEWEST_REPORTS))
        sites, firsts, place = np.unique(site[own], return_index=True, return_inverse=True)
        unknown = free[own[firsts]]
        if not FEWEST_SITES <= len(sites) <= MOST_SITES or not unknown.any():
            continue
        entries = operator[own[firsts]].tocoo()
        columns = entries.col % job.gridded.size
        seen = sparse.csr_array(
            (entries.data, (entries.row, columns)), (len(sites), job.gridded.size)
        )
        correlation = Observed(bare_measurement(seen), Scale().correlation(prior)).matrix.numpy()
        count = counts[sites]
        lasting = np.minimum(1, max(1, prior.memory / 2) / np.maximum.outer(count, count)) + DRIFT
        means = ledger.products[sites, 0, 1] / count
        estimate, doubt = _posterior(means, correlation * lasting, NOISE / count, unknown)
        bias[own], variance[own] = estimate[place], doubt[place]
    return bias, variance


def _posterior(
    means: np.ndarray, weather: np.ndarray, noise: np.ndarray, unknown: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    def root(choice: tuple[float, float]) -> tuple[np.ndarray, bool]:
        return linalg.cho_factor(
            COMMON + choice[0] * weather + np.diag(noise + choice[1] * unknown)
        )

    def surprise(choice: tuple[float, float]) -> float:
        factor = root(choice)
        fit = means @ linalg.cho_solve(factor, means) + 2 * np.log(factor[0].diagonal()).sum()
        return fit + EVIDENT * (choice[1] > 0)

    best = min(product(WILDNESS, [0.0, *BIASES]), key=surprise)
    inverse, size = linalg.cho_solve(root(best), np.eye(len(means))), best[1] * unknown
    return size * (inverse @ means), size - size**2 * inverse.diagonal()

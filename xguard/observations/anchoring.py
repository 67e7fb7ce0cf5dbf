"""Keep station bias from absorbing the error of a background, so that the stations anchor it.

Inside the period, a station's lasting departure from the background is m = g + b + e. The bias b
is its own, but the background's error g is a smooth field that neighbours share. g is estimated
by kriging, with a free mean, and with a length and variances of maximum likelihood. It is taken
out of the departures before any bias is learned from them, and so is left for the filter.
"""

from itertools import product

import numpy as np
from scipy import linalg, sparse
from scipy.spatial.distance import cdist

from xguard.grid.gridded import Gridded
from xguard.grid.structured import Grid
from xguard.observations.bias import TERMS, StationBias, steps_in_a_sample
from xguard.observations.sufficient_statistics import SufficientStatistics
from xguard.observations.table import PLACE, ObservationTable

MOST_GROUPS = 400  # More sites than this are averaged in blocks of cells.
FEWEST_FOR_FIELD = 5  # Fewer sites show only the mean of g.
VARIANCE_RATIOS = (0.0, 0.01, 0.1, 0.3, 1.0, 3.0)  # The variances are these shares of that of m.
FREE = 1e4  # This share stands for a flat prior.


def shared_departure(
    sums: SufficientStatistics,
    known: StationBias,
    table: ObservationTable,
    below: np.ndarray,
    by_height: np.ndarray,
    gridded: Gridded,
) -> np.ndarray:
    """Return g at each site of `sums`, as weights (sites, terms) on the bias's terms.

    What is `known` of a station's bias is no part of m, and nor is what its height explains.
    `below` and `by_height` are each row's depth below the ground, and the bias expected from it.
    """
    sites, site = sums.sites, sums.find(table.rows)
    shared = np.zeros((len(sites), len(TERMS)))
    # The extra element takes the rows that have no site.
    present, depth, expected = np.zeros((3, len(sites) + 1))
    present[site], depth[site], expected[site] = 1, np.nan_to_num(below), np.nan_to_num(by_height)

    earlier = known.find(sites.assign(site=np.arange(len(sites))))
    weights = np.append(known.weights, np.zeros((1, len(TERMS))), 0)[earlier]
    weights[earlier < 0, 0] = expected[:-1][earlier < 0]
    uncertainty = np.append(known.covariance[:, 0, 0], 0)[earlier]
    products, correlated = sums.less(weights).products, steps_in_a_sample(gridded.clock)
    ridge = np.diag([1e-9, *[4.0 * correlated] * (len(TERMS) - 1)])

    placed = sites[sites["row"] >= 0]
    for own in placed.groupby(["quantity", placed["layer"].round()]).groups.values():
        own = own.to_numpy()[present[own] > 0]
        if not len(own):
            continue
        sums_of, count = products[own], products[own, 0, 0]
        lasting = np.linalg.solve(sums_of[:, :-1, :-1] + ridge, sums_of[:, :-1, -1:])[..., 0]
        scatter = (sums_of[:, -1, -1] - sums_of[:, 0, -1] ** 2 / count).sum() / count.sum()
        noise = max(scatter, 0) * np.minimum(1, correlated / count) + uncertainty[own]
        cells = sites.loc[own, PLACE[: gridded.grid.indices]].to_numpy()
        shared[own] = _kriged(lasting, noise, earlier[own] < 0, depth[own], cells, gridded.grid)
    return shared


def _kriged(
    values: np.ndarray,
    noise: np.ndarray,
    biased: np.ndarray,
    depth: np.ndarray,
    cells: np.ndarray,
    grid: Grid,
) -> np.ndarray:
    """Return the smooth part of `values` (sites, terms), whose first term chooses the smoother.

    That has the variance `noise`, an unknown bias where `biased`, and any slope on `depth`.
    """
    points, group, size = grid.points()[grid.nearest(cells)], np.arange(len(values)), 1.0
    while group.max() >= MOST_GROUPS:
        group, size = np.unique(cells // size, axis=0, return_inverse=True)[1].ravel(), 1.5 * size
    count = np.bincount(group)
    mean = sparse.csr_array((1 / count[group], (group, np.arange(len(group)))))
    centres, means, depth = mean @ points, mean @ values, mean @ (biased * (depth - depth.mean()))
    scale = max(float(means[:, 0].var()), float(noise.mean()), 1e-300)
    noise, biased = mean @ noise / count / scale + 1e-6, mean @ biased.astype(float) / count

    enough, apart = len(centres) >= FEWEST_FOR_FIELD, cdist(centres, centres)
    slope = np.outer(depth, depth) / max(depth.var(), 1e-300) * enough
    # A field that neighbours do not share could not be told from their biases.
    shortest = 2 * np.median(np.where(apart > 0, apart, np.inf).min(1))
    lengths = (
        np.geomspace(shortest, 8 * shortest, 4) if enough and np.isfinite(shortest) else [np.inf]
    )

    def field(distance: np.ndarray, length: float, variance: float) -> np.ndarray:
        """Return a Matérn covariance of order 3/2, about the free mean."""
        reach = np.sqrt(3) * distance / length
        return FREE + variance * (1 + reach) * np.exp(-reach)

    def root(length: float, variance: float, bias: float) -> tuple[np.ndarray, bool]:
        own = np.diag(noise + bias * biased)
        return linalg.cho_factor(field(apart, length, variance) + FREE * slope + own)

    centre = means.mean(0)
    means = means - centre

    def neg_log_likelihood(choice: tuple[float, float, float]) -> float:
        factor = root(*choice)
        fit = means[:, 0] @ linalg.cho_solve(factor, means[:, 0]) / scale
        return fit + 2 * np.log(factor[0].diagonal()).sum()

    best = min(product(lengths, VARIANCE_RATIOS, VARIANCE_RATIOS), key=neg_log_likelihood)
    weights = linalg.cho_solve(root(*best), means)
    parts = np.array_split(points, 1 + len(points) // 10**4)
    return centre + np.concatenate([field(cdist(p, centres), *best[:2]) @ weights for p in parts])

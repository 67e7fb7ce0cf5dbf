"""Tests of a report against others of its own site or cell, by robust statistics."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from xguard.observations.table import PLACE

OUTLIER_LIMIT = 7.0  # An outlier is this many robust standard deviations from the median.
FEWEST_FOR_MEDIAN = 3
MAD = 1.4826  # This turns a median absolute deviation into a Gaussian's standard deviation.
SHORTEST_STUCK = 6  # A stuck sensor repeats itself at least this many times.
UNLIKELY = 1e-9
FINE = 0.1  # A station that reports many digits repeats itself less often than this.
BUDDIES = 3
BORNE_OUT = 1 / 3  # A departure is no outlier if most of its buddies show this share of it.


def outlying(rows: pd.DataFrame, values: pd.Series, group: np.ndarray) -> np.ndarray:
    """Find the `values` that are far from the median of their `group`. Rain never is."""
    groups = values.groupby(group)
    distance = (values - groups.transform("median")).abs()
    scatter = np.maximum(
        MAD * distance.groupby(group).transform("median"), 0.5 * rows["climate_std"]
    )
    enough = (groups.transform("count") >= FEWEST_FOR_MEDIAN) & (rows["power"] == 1)
    scatter = np.maximum(scatter, rows["error"].fillna(0))
    return (enough & (distance > OUTLIER_LIMIT * scatter)).to_numpy()


def stuck(rows: pd.DataFrame, watched: pd.Series, *, causal: bool = False) -> np.ndarray:
    """Find runs of one value that are too long for chance, given how often their station repeats.

    `rows` are in order of time. A station that reports finely loses that value wherever it recurs.
    A `causal` test judges each report by those up to it alone.
    """
    order = np.flatnonzero(watched)
    site = rows["site"].to_numpy(int)[order] * (1 + rows["trajectory"].to_numpy(int).max(initial=0))
    site += rows["trajectory"].to_numpy()[order]
    order, site = order[by_site := site.argsort(kind="stable")], site[by_site]
    value, found = rows["value"].to_numpy()[order], np.zeros(len(rows), bool)
    same = np.append(False, (np.diff(site) == 0) & (np.diff(value) == 0))[: len(order)]
    if np.bincount(run := np.cumsum(~same)).max(initial=0) < SHORTEST_STUCK:
        return found

    def total(counted: np.ndarray, *keys: np.ndarray) -> np.ndarray:
        groups = pd.Series(counted, dtype=int).groupby(list(keys))
        return groups.transform("cumsum" if causal else "sum").to_numpy()

    length = total(np.ones(len(run)), run)
    # A long run counts as one repeat, or it would excuse itself.
    first_repeat = same & ~np.roll(same, 1)
    chance = (total(first_repeat, site) + 1) / (total(~same, site) + 1)
    long = (length >= SHORTEST_STUCK) & (chance ** (length - 1) < UNLIKELY)
    found[order] = long | ((total(long, site, value) > 0) & (chance < FINE))
    return found


def outlying_departures(rows: pd.DataFrame, departure: np.ndarray) -> np.ndarray:
    """Find departures from the grid so unlike their site's that nothing is learned from them.

    One that neighbours share is not among them, since that is weather which the grid missed.
    """
    values = pd.Series(departure, rows.index)
    at_site = values.groupby(rows["site"])
    regular = at_site.transform("count") >= 2 * FEWEST_FOR_MEDIAN
    centre = at_site.transform("median").where(
        regular, values.groupby(rows["variable"]).transform("median")
    )
    distance = (values - centre).abs()
    own, pooled = (distance.groupby(rows[key]).transform("median") for key in ("site", "variable"))
    scatter = np.maximum(MAD * np.maximum(own * regular, pooled), 0.25 * rows["climate_std"])
    far = (distance > OUTLIER_LIMIT * rows["tolerance"] * scatter).to_numpy(copy=True)
    if far.any():
        far[far] = ~_borne_out(rows, (values - centre).to_numpy(), far)
    return far


def _borne_out(rows: pd.DataFrame, departure: np.ndarray, suspect: np.ndarray) -> np.ndarray:
    """Apply a buddy check: do the nearest reports of its step share each `suspect` departure?"""
    frame = rows.groupby(["variable", "trajectory", "step"]).ngroup().to_numpy()
    near = np.isin(frame, frame[suspect])
    places = np.nan_to_num(rows.loc[near, PLACE].to_numpy(float))
    # Frames are set so far apart that no search reaches from one to another.
    reach = 2 * np.ptp(places, axis=0).sum() + 1
    points = np.column_stack([places, 2 * reach * frame[near]])
    ranks = list(range(2, 2 + BUDDIES))  # The nearest report is the suspect itself.
    buddies = KDTree(points).query(points[suspect[near]], ranks, distance_upper_bound=reach)[1]
    shares = np.append(departure[near], 0)[buddies] / departure[suspect, None]
    return np.median(shares, axis=1) > BORNE_OUT

"""Checks that need no ensemble: against the climate, and against like reports.

They take rows with an `anomaly` from the climate's mean, its standard deviation `climate`, and a
`tolerance` that multiplies every limit.
"""

import numpy as np
import pandas as pd

GROSS = 10.0  # standard deviations
OUTLYING = 7.0  # robust standard deviations
FEWEST_FOR_MEDIAN = 3
FEWEST_FOR_UNITS, FEWEST_FOR_FACTOR = 5, 30
TERRAIN = 20.0  # kelvin by which a station can differ from its cell, mostly through height
MAD = 1.4826
SHORTEST_STUCK = 6  # reports
UNLIKELY = 1e-9
FINE = 0.1  # the share of repeats at a station that reports many digits


def far_from_climate(rows: pd.DataFrame, allowance: float) -> np.ndarray:
    """For the reports of one variable from one source. `allowance` is for a station's bias."""
    anomaly, noise = rows["anomaly"].to_numpy(), np.nan_to_num(rows["error"].to_numpy(float))
    climate = np.maximum(rows["climate"], np.sqrt(np.mean(rows["climate"] ** 2))).to_numpy()
    limit = GROSS * rows["tolerance"].to_numpy() * np.hypot(climate, noise) + allowance
    if len(rows) >= FEWEST_FOR_UNITS and (near := np.abs(anomaly) < 100 * limit).mean() > 0.5:
        typical = np.quantile(np.abs(anomaly[near]), 0.4)  # stations may be far noisier than cells
        limit = np.maximum(limit, GROSS * typical)
    return ~(np.abs(anomaly) <= limit)


def units_fault(rows: pd.DataFrame, extent: float, allowance: float) -> str | None:
    """How most reports of one variable from one source are off, if they are.

    `extent` is the standard deviation of the grid's values over all places and seasons.
    """
    values, counts = np.unique(
        rows["value"].to_numpy()[:: 1 + len(rows) // 10**5], return_counts=True
    )
    if len(values) > 1 and counts.max() > 0.2 * counts.sum():  # a dry day, or a mark for missing
        rows = rows[rows["value"] != values[counts.argmax()]]
    if len(rows) < FEWEST_FOR_UNITS:
        return None
    anomaly, usual = rows["anomaly"], rows["value"] - rows["anomaly"]
    noise, climate = np.nan_to_num(rows["error"].median()), np.sqrt(np.mean(rows["climate"] ** 2))
    limit = max(allowance, 4 * climate) if allowance else 8 * extent
    off = anomaly.abs() > np.hypot(limit, 4 * noise)
    if off.mean() > 0.5:
        return "far from"
    # Values that vary, but far less than the grid's.
    spread = rows["value"].std() / np.hypot(climate, usual.std())
    flat = len(rows) >= FEWEST_FOR_FACTOR and rows["step"].nunique() > 5 and spread > 0
    return "far smaller than" if flat and spread ** (1 / rows["power"].iloc[0]) < 0.01 else None


def outlying(rows: pd.DataFrame, values: pd.Series, group: np.ndarray) -> np.ndarray:
    """Whether each of `values` is far from the median of its `group`. Rain never is."""
    groups = values.groupby(group)
    miss = (values - groups.transform("median")).abs()
    scatter = np.maximum(MAD * miss.groupby(group).transform("median"), 0.5 * rows["climate"])
    enough = (groups.transform("count") >= FEWEST_FOR_MEDIAN) & (rows["power"] == 1)
    scatter = np.maximum(scatter, rows["error"].fillna(0))
    return (enough & (miss > OUTLYING * scatter)).to_numpy()


def stuck(rows: pd.DataFrame, watched: pd.Series) -> np.ndarray:
    """Runs of one value that are too long for chance, given how often their station repeats itself.

    `rows` are in order of time. A station that reports finely loses that value wherever it recurs.
    """
    order = np.flatnonzero(watched & ~rows["on_grid"])
    site = rows["site"].to_numpy(int)[order] * (1 + rows["trajectory"].to_numpy(int).max(initial=0))
    site += rows["trajectory"].to_numpy()[order]
    order, site = order[by_site := site.argsort(kind="stable")], site[by_site]
    value, found = rows["value"].to_numpy()[order], np.zeros(len(rows), bool)
    same = np.append(False, (np.diff(site) == 0) & (np.diff(value) == 0))[: len(order)]
    length = np.bincount(run := np.cumsum(~same))[run]
    if length.max(initial=0) < SHORTEST_STUCK:
        return found
    site = np.unique(site, return_inverse=True)[1]
    # A long run counts as one repeat, or it would excuse itself.
    runs = np.bincount(site, ~same)
    chance = ((np.bincount(site, ~same & (length > 1)) + 1) / (runs + 1))[site]
    long = (length >= SHORTEST_STUCK) & (chance ** (length - 1) < UNLIKELY)
    pairs = pd.MultiIndex.from_arrays([site, value])
    found[order] = long | (pairs.isin(pairs[long]) & (chance < FINE))
    return found


def unteachable(rows: pd.DataFrame, departure: np.ndarray) -> np.ndarray:
    """Departures from the grid so unlike their site's that nothing is learned from them."""
    values = pd.Series(departure, rows.index)
    at_site = values.groupby(rows["site"])
    regular = at_site.transform("count") >= 2 * FEWEST_FOR_MEDIAN
    centre = at_site.transform("median").where(
        regular, values.groupby(rows["variable"]).transform("median")
    )
    miss = (values - centre).abs()
    own, pooled = (miss.groupby(rows[key]).transform("median") for key in ("site", "variable"))
    scatter = np.maximum(MAD * np.maximum(own * regular, pooled), 0.25 * rows["climate"])
    return (miss > OUTLYING * rows["tolerance"] * scatter).to_numpy()

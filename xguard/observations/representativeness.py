"""Representativeness error: weather too fine for the grid, which stations share and which lasts."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from xguard.grid.clock import Clock
from xguard.grid.geometry import Geometry
from xguard.grid.structured import Grid
from xguard.observations.bias import cycles
from xguard.observations.sufficient_statistics import find_sites, site_keys
from xguard.observations.table import PLACE, SITE
from xguard.priors.frames import FOLDS
from xguard.priors.tapering import DENSE_LIMIT, fit_covariance

FEWEST_FOR_CORRELATION, MOST_FRAMES = 60, 4000
# In a station's cycle, the other stations weigh as much as this many reports.
POOLED_CYCLE_REPORTS = 60
LEAST_FACTOR = 0.5
# A serial correlation below the first is not worth following, and none exceeds the second.
PERSISTENCE = (0.1, 0.9)


@dataclass(frozen=True)
class RepresentativenessError:
    """The correlations of the errors at `sites`, in space and in time.

    `root` is a factor of their localised correlation. `persistence` is each one's serial
    correlation, a step apart. `cycle` holds the weights of its size on the bias's harmonics, beside
    a mean of one.
    """

    sites: pd.DataFrame
    root: np.ndarray
    persistence: np.ndarray
    cycle: np.ndarray

    def find(self, rows: pd.DataFrame) -> np.ndarray:
        return find_sites(self.sites, rows)

    def of(self, site: np.ndarray, sites: pd.DataFrame) -> RepresentativenessError:
        """Reorder for other `sites`, which are these. One that is -1 has independent errors."""
        arrays = (self.root, self.persistence, self.cycle)
        return RepresentativenessError(sites, *(np.insert(a, len(a), 0, 0)[site] for a in arrays))

    def factor(self, site: np.ndarray, steps: np.ndarray, clock: Clock) -> np.ndarray:
        """Return the seasonal factor on the errors' size, at these sites and steps."""
        factor, known = np.ones(len(site)), site >= 0
        factor[known] += (cycles(clock, steps[known])[:, 1:] * self.cycle[site[known]]).sum(1)
        return factor.clip(LEAST_FACTOR)


def fit_representativeness_error(
    rows: pd.DataFrame, residual: np.ndarray, grid: Grid, clock: Clock
) -> RepresentativenessError:
    """Fit to the `residual`, which is the departure less its bias, or NaN where it says nothing.

    Treated as independent, a cluster of stations or a run of days would count for too much.
    """
    informative = np.isfinite(residual) & (residual != 0)
    site = rows["site"].to_numpy()
    informative[informative] = (
        np.bincount(site[informative])[site[informative]] >= FEWEST_FOR_CORRELATION
    )
    rows, residual = rows[informative], residual[informative]
    _, firsts, station = np.unique(rows["site"], return_index=True, return_inverse=True)
    if not 0 < len(firsts) <= DENSE_LIMIT:
        return RepresentativenessError(
            site_keys(rows[SITE][:0]), np.empty((0, 1), np.float32), np.empty(0), np.empty((0, 4))
        )

    residual = residual / np.sqrt(np.bincount(station, residual**2) / np.bincount(station))[station]
    design, cycle = cycles(clock, rows["step"].to_numpy()), np.zeros((len(firsts), 4))
    persistence = np.zeros(len(firsts))
    for own in rows.groupby("variable").indices.values():
        members, local = np.unique(station[own], return_inverse=True)
        cycle[members] = _cycle(np.abs(residual[own]), design[own], local)
        persistence[members] = _persistence(rows.iloc[own], residual[own])
    root = _root(rows, residual, station, firsts, grid)
    return RepresentativenessError(site_keys(rows[SITE].iloc[firsts]), root, persistence, cycle)


def _cycle(size: np.ndarray, design: np.ndarray, station: np.ndarray) -> np.ndarray:
    """Fit each station's cycle, shrunk towards that of all. Inversions enlarge winter errors."""
    size, waves = size / size.mean() - 1, design[:, 1:]
    ridge = POOLED_CYCLE_REPORTS + 0.02 * len(size)  # Part of a year says little of the rest.
    common = np.linalg.solve(waves.T @ waves + ridge * np.eye(waves.shape[1]), waves.T @ size)
    size = size - waves @ common
    own = [
        np.bincount(station, size * w) / (np.bincount(station, w**2) + POOLED_CYCLE_REPORTS)
        for w in waves.T
    ]
    return common + np.transpose(own)


def _persistence(rows: pd.DataFrame, residual: np.ndarray) -> float:
    """Estimate one serial correlation for all stations, which predicts better than each one's."""
    keys = [rows[key].to_numpy() for key in ("step", "trajectory", "site")]
    order = np.lexsort(keys)
    step, trajectory, site = (np.diff(key[order]) for key in keys)
    follows = (step == 1) & (trajectory == 0) & (site == 0)
    now, before = residual[order][1:][follows], residual[order][:-1][follows]
    correlation = now @ before / (np.linalg.norm(now) * np.linalg.norm(before) + 1e-300)
    evident = correlation > max(PERSISTENCE[0], 3 / np.sqrt(1 + len(now)))
    return min(correlation, PERSISTENCE[1]) * evident


def _root(
    rows: pd.DataFrame, residual: np.ndarray, station: np.ndarray, firsts: np.ndarray, grid: Grid
) -> np.ndarray:
    points = grid.points()[grid.nearest(rows[PLACE].to_numpy(float)[firsts])]
    # The stations are all in one cell, so they are put along a line.
    if len(np.unique(points, axis=0)) < 2:
        points = np.arange(len(firsts), dtype=float)[:, None]
    if len(firsts) < 2:
        return np.ones((1, 1), np.float32)
    frame = rows.groupby(["trajectory", "step"]).ngroup().to_numpy()
    thinning = frame.max() // MOST_FRAMES + 1
    samples, kept = np.zeros((frame.max() // thinning + 1, len(firsts))), frame % thinning == 0
    samples[frame[kept] // thinning, station[kept]] = residual[kept]
    fold = torch.arange(len(samples)) * (4 * FOLDS) // len(samples) % FOLDS
    everywhere = torch.ones(1, len(firsts), dtype=torch.bool)
    line = Geometry((1, len(firsts)), (False, False), torch.tensor(points).float(), everywhere)
    root = fit_covariance(torch.tensor(samples).float(), fold, line).whole().factor[0]
    return torch.nn.functional.normalize(root, dim=1).numpy()

"""Errors that stations share, and keep from step to step: weather that is too fine for the grid."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from xguard.labels.clock import Clock
from xguard.labels.grid import Grid
from xguard.observations.footprint import PLACE
from xguard.observations.ledger import find_sites, plain
from xguard.observations.reports import SITE
from xguard.observations.stations import cycles
from xguard.priors.frames import FOLDS
from xguard.priors.geometry import Geometry
from xguard.priors.localisation import DENSE_LIMIT, fit_covariance

FEWEST_FRAMES, MOST_FRAMES = 60, 4000
PRIOR_REPORTS = 60  # the weight of the other stations in a station's cycle
LEAST_FACTOR = 0.5
PERSISTENCE = (0.1, 0.9)  # below the first it is not worth following


@dataclass(frozen=True)
class SharedErrors:
    """`root` is a factor of the localised correlation between the errors at `sites`.

    `persistence` is each one's correlation with its error a step before. `cycle` holds the weights
    of its size on the bias's harmonics, beside a mean of one.
    """

    sites: pd.DataFrame
    root: np.ndarray
    persistence: np.ndarray
    cycle: np.ndarray

    def find(self, rows: pd.DataFrame) -> np.ndarray:
        return find_sites(self.sites, rows)

    def of(self, site: np.ndarray, sites: pd.DataFrame) -> "SharedErrors":
        """For other `sites`, which are these. One that is -1 has independent errors."""
        arrays = (self.root, self.persistence, self.cycle)
        return SharedErrors(sites, *(np.insert(a, len(a), 0, 0)[site] for a in arrays))

    def factor(self, site: np.ndarray, steps: np.ndarray, clock: Clock) -> np.ndarray:
        """On the standard deviation of the errors at these sites and steps."""
        factor, known = np.ones(len(site)), site >= 0
        factor[known] += (cycles(clock, steps[known])[:, 1:] * self.cycle[site[known]]).sum(1)
        return factor.clip(LEAST_FACTOR)


def learn_shared_errors(
    rows: pd.DataFrame, residual: np.ndarray, grid: Grid, clock: Clock
) -> SharedErrors:
    """`residual` is the departure less its bias, and NaN for rows that teach nothing.

    Treated as independent, a cluster of stations or a run of days would count for too much.
    """
    teaching = np.isfinite(residual) & (residual != 0)
    site = rows["site"].to_numpy()
    teaching[teaching] = np.bincount(site[teaching])[site[teaching]] >= FEWEST_FRAMES
    rows, residual = rows[teaching], residual[teaching]
    _, firsts, station = np.unique(rows["site"], return_index=True, return_inverse=True)
    if not 0 < len(firsts) <= DENSE_LIMIT:
        return SharedErrors(
            plain(rows[SITE][:0]), np.empty((0, 1), np.float32), np.empty(0), np.empty((0, 4))
        )

    residual = residual / np.sqrt(np.bincount(station, residual**2) / np.bincount(station))[station]
    design, cycle = cycles(clock, rows["step"].to_numpy()), np.zeros((len(firsts), 4))
    persistence = np.zeros(len(firsts))
    for own in rows.groupby("variable").indices.values():
        members, local = np.unique(station[own], return_inverse=True)
        cycle[members] = _cycle(np.abs(residual[own]), design[own], local)
        persistence[members] = _persistence(rows.iloc[own], residual[own])
    root = _root(rows, residual, station, firsts, grid)
    return SharedErrors(plain(rows[SITE].iloc[firsts]), root, persistence, cycle)


def _cycle(size: np.ndarray, design: np.ndarray, station: np.ndarray) -> np.ndarray:
    """Each station's, shrunk towards that of all. Inversions make a winter's errors the larger."""
    size, waves = size / size.mean() - 1, design[:, 1:]
    ridge = PRIOR_REPORTS + 0.02 * len(size)  # part of a year says little of the rest
    common = np.linalg.solve(waves.T @ waves + ridge * np.eye(waves.shape[1]), waves.T @ size)
    size = size - waves @ common
    own = [
        np.bincount(station, size * w) / (np.bincount(station, w**2) + PRIOR_REPORTS)
        for w in waves.T
    ]
    return common + np.transpose(own)


def _persistence(rows: pd.DataFrame, residual: np.ndarray) -> float:
    """Of all stations together, which predicts better than each one's own."""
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
    cells = rows[PLACE[: len(grid.shape)]].to_numpy(float)[firsts].round().astype(int)
    points = grid.points()[np.ravel_multi_index(tuple(cells.T), grid.shape, mode="wrap")]
    if len(np.unique(points, axis=0)) < 2:  # distances along a line of stations stand in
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
    root = fit_covariance(torch.tensor(samples).float(), fold, line).patches[0].factor[0]
    return torch.nn.functional.normalize(root, dim=1).numpy()

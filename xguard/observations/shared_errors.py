"""Errors that stations share: weather that is near the ground, or too fine for the grid."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from xguard.labels.grid import Grid
from xguard.observations.footprint import PLACE
from xguard.observations.ledger import find_sites, plain
from xguard.observations.reports import SITE
from xguard.priors.frames import FOLDS
from xguard.priors.geometry import Geometry
from xguard.priors.localisation import DENSE_LIMIT, fit_covariance

FEWEST_FRAMES, MOST_FRAMES = 60, 4000


@dataclass(frozen=True)
class SharedErrors:
    """`root` is a factor of the localised correlation between the errors at `sites`."""

    sites: pd.DataFrame
    root: np.ndarray

    def find(self, rows: pd.DataFrame) -> np.ndarray:
        return find_sites(self.sites, rows)


def learn_shared_errors(rows: pd.DataFrame, residual: np.ndarray, grid: Grid) -> SharedErrors:
    """`residual` is the departure less its bias, and NaN for rows that teach nothing.

    Treated as independent, a cluster of stations would count for more than it knows.
    """
    teaching = np.isfinite(residual) & (residual != 0)
    rows, residual = rows[teaching], residual[teaching]
    site = np.unique(rows["site"], return_inverse=True)[1]
    members = np.flatnonzero(np.bincount(site) >= FEWEST_FRAMES)
    station = pd.Index(members).get_indexer(site)
    teaching = station >= 0
    first_rows = np.unique(site, return_index=True)[1][members]
    cells = rows[PLACE[: len(grid.shape)]].to_numpy(float)[first_rows].round().astype(int)
    points = grid.points()[np.ravel_multi_index(tuple(cells.T), grid.shape, mode="wrap")]
    if len(members) > DENSE_LIMIT or len(np.unique(points, axis=0)) < 2:
        return SharedErrors(plain(rows[SITE].iloc[:0]), np.empty((0, 0), np.float32))

    frame = rows[teaching].groupby(["trajectory", "step"]).ngroup().to_numpy()
    thinning = frame.max() // MOST_FRAMES + 1
    samples = np.zeros((frame.max() // thinning + 1, len(members)))
    row, kept = frame // thinning, frame % thinning == 0
    samples[row[kept], station[teaching][kept]] = residual[teaching][kept]
    samples /= np.sqrt(np.mean(samples**2, 0)) + 1e-300
    fold = torch.arange(len(samples)) * (4 * FOLDS) // len(samples) % FOLDS
    everywhere = torch.ones(1, len(members), dtype=torch.bool)
    line = Geometry((1, len(members)), (False, False), torch.tensor(points).float(), everywhere)
    root = fit_covariance(torch.tensor(samples).float(), fold, line).patches[0].factor[0]
    return SharedErrors(
        plain(rows[SITE].iloc[first_rows]), torch.nn.functional.normalize(root, dim=1).numpy()
    )

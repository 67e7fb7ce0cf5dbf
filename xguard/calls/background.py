"""How far to trust values of the grid inside the period, judged by the observations."""

import numpy as np
import torch
from scipy import sparse

from xguard.priors.covariance import Covariance
from xguard.sampling.conditioning import Observed
from xguard.sampling.measurement import Measurement

MOST_FRAMES, MOST_ROWS = 24, 256
SHARES = np.geomspace(0.01, 1.5, 20)  # of the departures' variance
LEAST_OWN = 0.1  # of a learned error variance stays with the observation


def split_error(total: np.ndarray, learned: np.ndarray, background_variance: float) -> np.ndarray:
    """The observations' own variance: one `learned` from departures includes the background's."""
    return np.where(learned, np.maximum(total - background_variance, LEAST_OWN * total), total)


def estimate_background_error(
    covariance: Covariance,
    operator: sparse.csr_array,
    frame: np.ndarray,
    departure: np.ndarray,
    variance: np.ndarray,
    learned: np.ndarray,
) -> float:
    """The most likely standard deviation of one variable's background, for these rows.

    The background's error is correlated in space like `covariance`, and the observations' is not,
    so what neighbours share is the background's. `frame` numbers each row's frame.
    """
    size = float(np.mean(departure**2))
    correlation = covariance.scaled(covariance.variance().clamp_min(1e-24).rsqrt())
    frames = np.unique(frame)
    surprise = np.zeros(len(SHARES))
    for number in frames[:: -(-len(frames) // MOST_FRAMES)]:
        rows = np.flatnonzero(frame == number)
        rows = rows[:: -(-len(rows) // MOST_ROWS)]
        shared = Observed(_measurement(operator[rows]), correlation).matrix
        misfit = torch.tensor(departure[rows])[:, None]
        for i, share in enumerate(SHARES):
            own = split_error(variance[rows], learned[rows], share * size)
            root = torch.linalg.cholesky(
                share * size * shared + torch.tensor(own + 1e-9 * size).diag()
            )
            whitened = torch.linalg.solve_triangular(root, misfit, upper=False)
            surprise[i] += float(whitened.square().sum() + 2 * root.diagonal().log().sum())
    return float(np.sqrt(SHARES[surprise.argmin()] * size))


def _measurement(operator: sparse.csr_array) -> Measurement:
    entries, (count, size) = operator.tocoo(), operator.shape
    rows, columns = torch.tensor(entries.row).long(), torch.tensor(entries.col).long()
    nothing = torch.zeros(count)
    weights = torch.tensor(entries.data).float()
    return Measurement(
        rows, columns, weights, size, nothing[None], nothing, nothing.long(), torch.zeros(count, 0)
    )

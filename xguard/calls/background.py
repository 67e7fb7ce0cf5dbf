"""How far to trust values of the grid inside the period, judged by the observations."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from xguard.calls.job import Job
from xguard.dispatch.measuring import bare_measurement
from xguard.observations.quantities import Quantity
from xguard.priors.covariance import Covariance
from xguard.sampling.conditioning import Observed

MOST_FRAMES, MOST_ROWS = 24, 256
SHARES = np.geomspace(0.01, 1.5, 20)  # of the departures' variance
LEAST_OWN = 0.1  # of a learned error variance stays with the observation


def weigh_background(
    rows: pd.DataFrame,
    operator: sparse.csr_array,
    quantities: Sequence[Quantity],
    job: Job,
    given: float | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Each variable's background error, and the own error variance of the `rows` that meet it.

    Beside a report's columns, they have its `misfit`, its `variance`, whether that was `learned`,
    and whether it is `direct`: of one variable at one step.
    """
    deviations = np.full(len(job.gridded.variables), given or 0.0)
    variable, frame = rows["variable"].to_numpy(), rows.groupby(["trajectory", "step"]).ngroup()
    variance, learned = rows["variance"].to_numpy(copy=True), rows["learned"].to_numpy()
    for number in np.unique(variable[rows["direct"]]):
        own = np.flatnonzero(rows["direct"] & (variable == number))
        misfit, seen = rows["misfit"].to_numpy()[own], operator[own][:, : job.gridded.size]
        total = np.nan_to_num(variance[own], nan=np.mean(misfit**2))
        deviations[number] = given or estimate_background_error(
            job.model.prior.covariance, seen, frame.to_numpy()[own], misfit, total, learned[own]
        )
        variance[own] = split_error(total, learned[own], deviations[number] ** 2)
    for quantity in (quantities[number] for number in np.unique(variable)):
        if not deviations[list(quantity.arguments.values())].all():
            raise ValueError(
                f"The grid has values in the period, and their error cannot be estimated from "
                f"{quantity.name!r}, which is a function or a mean over time. Give it as a number "
                "in background=, or ignore them with background=False."
            )
    return deviations, variance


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
        shared = Observed(bare_measurement(operator[rows]), correlation).matrix
        misfit = torch.tensor(departure[rows])[:, None]
        for i, share in enumerate(SHARES):
            own = split_error(variance[rows], learned[rows], share * size)
            root = torch.linalg.cholesky(
                share * size * shared + torch.tensor(own + 1e-9 * size).diag()
            )
            whitened = torch.linalg.solve_triangular(root, misfit, upper=False)
            surprise[i] += float(whitened.square().sum() + 2 * root.diagonal().log().sum())
    return float(np.sqrt(SHARES[surprise.argmin()] * size))

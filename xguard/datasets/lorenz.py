"""The Lorenz-96 system, du_i/dt = (u_{i+1} - u_{i-2}) u_{i-1} - u_i + F."""

import numpy as np
import xarray as xr

from xguard.datasets.simulation import cached, generator, labelled

POINTS, FORCING, FRAME_STEP = 40, 8.0, 0.05
BURN_IN = 500  # This many frames are dropped.


def tendency(u: np.ndarray) -> np.ndarray:
    ring = np.concatenate([u[..., -2:], u, u[..., :1]], -1)
    return (ring[..., 3:] - ring[..., :-3]) * ring[..., 1:-2] - u + FORCING


def integrate(start: np.ndarray, frames: int, *, skip: int = 0, substeps: int = 1) -> np.ndarray:
    """Return the path (..., frames, points) from `start`, after `skip` dropped frames, by RK4."""
    u, dt = start, FRAME_STEP / substeps
    path = np.empty((*start.shape[:-1], frames, start.shape[-1]))
    for frame in range(-skip, frames):
        for _ in range(substeps):
            first = tendency(u)
            second = tendency(u + dt / 2 * first)
            third = tendency(u + dt / 2 * second)
            u = u + dt / 6 * (first + 2 * (second + third) + tendency(u + dt * third))
        if frame >= 0:
            path[..., frame, :] = u
    return path


def lorenz96(frames: int = 2000, *, trajectories: int | None = None, seed: int = 0) -> xr.Dataset:
    """Chaotic trajectories of 40 variables on a ring, with F = 8 and frames 0.05 apart.

    A frame is one Runge-Kutta step, as in the assimilation literature. Each trajectory starts
    near u = F, and its first 500 frames are dropped. No model is shipped for it: fit one with
    `periodic="x"`. Without `trajectories` there is one, and no such dimension.
    """
    rng = generator(frames, trajectories, seed)
    start = FORCING + rng.standard_normal((trajectories or 1, POINTS))
    return labelled(
        cached("lorenz96", start, frames, lambda: integrate(start, frames, skip=BURN_IN)),
        frame_step=FRAME_STEP,
        length=POINTS,
        title="Lorenz-96 simulation",
        long_name="state",
        model=None,
        single=trajectories is None,
    )

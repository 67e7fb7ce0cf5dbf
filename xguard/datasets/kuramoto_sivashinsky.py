"""The Kuramoto-Sivashinsky equation, u_t + u u_x + u_xx + u_xxxx = 0, as GUARD sets it up."""

import numpy as np
import xarray as xr

from xguard.datasets.simulation import cached, generator, labelled
from xguard.datasets.time_stepping import advected_path

LENGTH, POINTS, FRAME_STEP = 64.0, 256, 0.2
BURN_IN = 360  # This many frames are dropped.
WAVES = 10


def integrate(start: np.ndarray, frames: int, *, skip: int = 0, substeps: int = 4) -> np.ndarray:
    """Return the path (..., frames, points) from `start`, after `skip` dropped frames."""
    return advected_path(
        start,
        LENGTH,
        lambda k: k**2 - k**4,
        frame_step=FRAME_STEP,
        frames=frames,
        skip=skip,
        substeps=substeps,
    )


def ks(frames: int = 140, *, trajectories: int | None = None, seed: int = 0) -> xr.Dataset:
    """Chaotic trajectories of `u` on 256 points of a ring of length 64, with frames 0.2 apart.

    Each starts from ten random sines, and its first 360 frames are dropped. The result names the
    shipped "ks" model, which was trained on seed 1000 alone. Without `trajectories` there is one,
    and no such dimension.
    """
    x = np.arange(POINTS) * LENGTH / POINTS
    draws = generator(frames, trajectories, seed).random((trajectories or 1, 3, WAVES, 1))
    amplitude, wavenumber, shift = draws[:, 0] - 0.5, 1 + (draws[:, 1] < 0.5), draws[:, 2]
    start = (amplitude * np.sin(2 * np.pi * (wavenumber * x / LENGTH + shift))).sum(1)
    return labelled(
        cached("ks", start, frames, lambda: integrate(start, frames, skip=BURN_IN)),
        frame_step=FRAME_STEP,
        length=LENGTH,
        title="Kuramoto-Sivashinsky simulation",
        long_name="velocity",
        model="ks",
        single=trajectories is None,
    )

"""Kolmogorov flow: turbulence on [0, 2π]² that the steady force sin 4y drives along x."""

import numpy as np
import xarray as xr
from scipy import fft

from xguard.datasets.simulation import cached, generator, labelled
from xguard.datasets.stochastic_navier_stokes import DRAG, VISCOSITY, coarsened, vorticity_step

POINTS, SOLVED_ON, FRAME_STEP, SUBSTEPS = 64, 128, 0.2, 20
WAVENUMBER = 4
BURN_IN = 80  # This many frames are dropped, while the flow turns turbulent.


def integrate(start: np.ndarray, frames: int, *, skip: int = 0) -> np.ndarray:
    """Return the path (cases, frames, 64, 64) from `start` (cases, n, n), after `skip` frames."""
    size = start.shape[-1]
    y = 2 * np.pi * np.arange(size)[:, None] / size + np.zeros(size)
    curl = -WAVENUMBER * np.cos(WAVENUMBER * y)
    step = vorticity_step(start, FRAME_STEP / SUBSTEPS, VISCOSITY, DRAG, curl)
    path = np.empty((len(start), frames, POINTS, POINTS), start.dtype)
    for case, modes in enumerate(fft.rfft2(start)):
        for frame in range(-skip, frames):
            for _ in range(SUBSTEPS):
                modes = step(modes)
            if frame >= 0:
                path[case, frame] = coarsened(fft.irfft2(modes), POINTS)
    return path


def kolmogorov(frames: int = 100, *, trajectories: int | None = None, seed: int = 0) -> xr.Dataset:
    """Vorticity at a Reynolds number of 1,000, on 64 by 64 points, with frames 0.2 apart.

    It is solved on a grid twice as fine. The result names the shipped "kolmogorov" model, which was
    trained on seed 1000 alone. Without `trajectories` there is one, and no such dimension.
    """
    shape = trajectories or 1, SOLVED_ON, SOLVED_ON
    noise = generator(frames, trajectories, seed).standard_normal(shape, np.float32)
    start = 30 * (noise - noise.mean((1, 2), keepdims=True))
    return labelled(
        cached("kolmogorov", start, frames, lambda: integrate(start, frames, skip=BURN_IN)),
        frame_step=FRAME_STEP,
        length=2 * np.pi,
        title="Kolmogorov flow simulation",
        name="vorticity",
        long_name="vorticity",
        model="kolmogorov",
        single=trajectories is None,
    )

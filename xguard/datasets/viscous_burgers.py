"""Burgers' equation, u_t + u u_x = ν u_xx, as GUARD sets it up."""

import numpy as np
import xarray as xr

from xguard.datasets.simulation import cached, generator, labelled
from xguard.datasets.time_stepping import advected_path

VISCOSITY, POINTS, FRAME_STEP = 0.01, 128, 0.01
REFINEMENT = 2  # The steepest shocks would alias on the grid that is returned.


def integrate(start: np.ndarray, frames: int, *, substeps: int = 8) -> np.ndarray:
    """Return the `frames` (..., frames, points) that follow `start` (..., points), on [0, 1)."""
    return advected_path(
        start,
        1.0,
        lambda k: -VISCOSITY * k**2,
        frame_step=FRAME_STEP,
        frames=frames,
        skip=0,
        substeps=substeps,
    )


def burgers(frames: int = 101, *, trajectories: int | None = None, seed: int = 0) -> xr.Dataset:
    """Waves of `u` that steepen and decay, on 128 points of [0, 1), with frames 0.01 apart.

    The viscosity is 0.01. The first frame is drawn from N(0, 625² (25 - Δ)⁻⁴), less its mean. The
    result names the shipped "burgers" model, which was trained on seed 1000 alone. Without
    `trajectories` there is one, and no such dimension.
    """
    k = 2 * np.pi * np.arange(1, POINTS // 2)
    draws = generator(frames, trajectories, seed).standard_normal((trajectories or 1, 2, len(k)))
    cosines, sines = (np.sqrt(2) * 625 / (k**2 + 25) ** 2 * draws).swapaxes(0, 1)
    angle = np.outer(k, np.linspace(0, 1, REFINEMENT * POINTS, endpoint=False))
    start = cosines @ np.cos(angle) + sines @ np.sin(angle)

    def run() -> np.ndarray:
        return np.concatenate([start[:, None], integrate(start, frames - 1)], 1)[..., ::REFINEMENT]

    return labelled(
        cached("burgers", start, frames, run),
        frame_step=FRAME_STEP,
        length=1.0,
        title="Burgers simulation",
        long_name="velocity",
        model="burgers",
        single=trajectories is None,
    )

"""The Kuramoto-Sivashinsky equation, u_t + u u_x + u_xx + u_xxxx = 0, as GUARD sets it up."""

import numpy as np
import xarray as xr
from scipy import fft

from xguard.datasets.spectral import etdrk4

LENGTH, POINTS, FRAME_STEP = 64.0, 256, 0.2
BURN_IN = 360  # frames
WAVES = 10


def integrate(start: np.ndarray, frames: int, *, skip: int = 0, substeps: int = 4) -> np.ndarray:
    """The path (..., frames, points) from `start` (..., points), after `skip` dropped frames."""
    k = 2 * np.pi * fft.rfftfreq(start.shape[-1], LENGTH / start.shape[-1])

    def advection(modes: np.ndarray) -> np.ndarray:
        return -0.5j * k * fft.rfft(fft.irfft(modes) ** 2)

    step, modes = etdrk4(k**2 - k**4, advection, FRAME_STEP / substeps), fft.rfft(start)
    path = np.empty((*start.shape[:-1], frames, start.shape[-1]))
    for frame in range(-skip, frames):
        for _ in range(substeps):
            modes = step(modes)
        if frame >= 0:
            path[..., frame, :] = fft.irfft(modes)
    return path


def ks(frames: int = 140, *, trajectories: int | None = None, seed: int = 0) -> xr.Dataset:
    """Chaotic trajectories of `u` on 256 points of a ring of length 64, with frames 0.2 apart.

    Each starts from ten random sines, and its first 360 frames are dropped. The result names the
    shipped "ks" model, which was trained on seed 1000 alone. Without `trajectories` there is one,
    and no such dimension.
    """
    if frames < 1 or (trajectories is not None and trajectories < 1):
        raise ValueError(f"frames={frames} and trajectories={trajectories} must be at least 1.")
    x = np.arange(POINTS) * LENGTH / POINTS
    draws = np.random.default_rng(seed).random((trajectories or 1, 3, WAVES, 1))
    amplitude, wavenumber, shift = draws[:, 0] - 0.5, 1 + (draws[:, 1] < 0.5), draws[:, 2]
    start = (amplitude * np.sin(2 * np.pi * (wavenumber * x / LENGTH + shift))).sum(1)
    u = integrate(start, frames, skip=BURN_IN).astype(np.float32)

    model = {"xguard_model": "ks"}
    ds = xr.Dataset(
        {"u": (("trajectory", "time", "x"), u, {"long_name": "velocity", "units": "1", **model})},
        {
            "trajectory": np.arange(len(u)),
            "time": ("time", np.arange(frames) * FRAME_STEP, {"long_name": "time", "units": "1"}),
            "x": ("x", x, {"long_name": "position", "units": "1"}),
        },
        {"title": "Kuramoto-Sivashinsky simulation", **model},
    )
    return ds if trajectories else ds.isel(trajectory=0, drop=True)

"""Forced two-dimensional turbulence, dω + v·∇ω dt = (nu Δω - drag ω) dt + dη, on [0, 2π]²."""

import numpy as np
import xarray as xr
from scipy import fft

from xguard.datasets.simulation import cached, generator, labelled
from xguard.datasets.time_stepping import Stepper, etdrk4

VISCOSITY, DRAG, FRAME_STEP = 1e-3, 0.1, 0.5
# These are wavenumbers along y and x. Each has a sine and a cosine.
FORCED = ((0, 6), (0, 7), (5, 5), (8, 8))
SOLVED_ON = {32: 96, 64: 128, 128: 256}  # These are points along a side.
POINTS_PER_SUBSTEP = 6
BURN_IN = 60  # This many frames, six times the memory of the energy, are dropped.
SHIPPED_POINTS = 32


def vorticity_step(
    like: np.ndarray, dt: float, viscosity: float, drag: float, forcing: np.ndarray | None = None
) -> Stepper:
    """Return a step of the Fourier modes of fields `like` this one, with any steady `forcing`.

    It is pseudo-spectral, with the two-thirds rule.
    """
    size, source = like.shape[-1], 0 if forcing is None else fft.rfft2(forcing.astype(like.dtype))
    ky, kx = np.meshgrid(fft.fftfreq(size, 1 / size), fft.rfftfreq(size, 1 / size), indexing="ij")
    squared, kept = kx**2 + ky**2, np.maximum(abs(kx), abs(ky)) < size / 3
    spectral = np.result_type(like.dtype, np.complex64)
    velocity = (np.stack([1j * ky, -1j * kx]) / np.maximum(squared, 1)).astype(spectral)
    shear, strain = ((kept * k).astype(like.dtype) for k in (kx**2 - ky**2, kx * ky))

    def advection(modes: np.ndarray) -> np.ndarray:
        """Advect in the form of Basdevant (1983), which takes four transforms."""
        u, v = fft.irfft2(velocity * modes, overwrite_x=True)
        return shear * fft.rfft2(u * v) + strain * fft.rfft2((v - u) * (v + u)) + source

    step = etdrk4((-viscosity * squared - drag).astype(like.dtype), advection, dt)
    return lambda modes: step(kept * modes)


def integrate(
    start: np.ndarray,
    frames: int,
    rng: np.random.Generator | None,
    *,
    points: int | None = None,
    skip: int = 0,
    viscosity: float = VISCOSITY,
    drag: float = DRAG,
) -> np.ndarray:
    """The path (cases, frames, points, points) from `start` (cases, n, n), after `skip` frames.

    Half of a substep's forcing comes before it and half after. Without `rng` there is none.
    """
    size = start.shape[-1]
    substeps, forced = size // POINTS_PER_SUBSTEP, tuple(np.transpose(FORCED))
    step = vorticity_step(start, FRAME_STEP / substeps, viscosity, drag)

    def kicked(modes: np.ndarray, own: np.random.Generator | None) -> np.ndarray:
        if own:
            increments = own.standard_normal((len(FORCED), 2)) @ [1, 1j]
            modes[forced] += size**2 / 2 * np.sqrt(FRAME_STEP / substeps / 2) * increments
        return modes

    path = np.empty((len(start), frames, points or size, points or size), start.dtype)
    # One case at a time stays in the processor's cache.
    for case, own in enumerate(rng.spawn(len(start)) if rng else [None] * len(start)):
        modes = fft.rfft2(start[case])
        for frame in range(-skip, frames):
            for _ in range(substeps):
                modes = kicked(step(kicked(modes, own)), own)
            if frame >= 0:
                path[case, frame] = coarsened(fft.irfft2(modes), points or size)
    return path


def coarsened(fields: np.ndarray, points: int) -> np.ndarray:
    """Resample to `points` by `points`, keeping the wavenumbers below half of that."""
    half = points // 2
    modes = fft.rfft2(fields, norm="forward")[..., np.r_[:half, -half:0], :half]
    modes[..., half, :] = 0
    return fft.irfft2(modes, (points, points), norm="forward")


def navier_stokes(
    frames: int = 100, *, trajectories: int | None = None, points: int = 32, seed: int = 0
) -> xr.Dataset:
    """Vorticity under random forcing, as in Chen et al. (2024), with frames 0.5 apart.

    It is solved on a finer grid and coarsened to `points` (32, 64 or 128) along each side. The
    shipped model "navier-stokes" is for 32. Without `trajectories` there is one, and no such
    dimension.
    """
    if points not in SOLVED_ON:
        raise ValueError(f"points={points!r}: give 32, 64 or 128.")
    rng, size = generator(frames, trajectories, seed), SOLVED_ON[points]
    start = rng.standard_normal((trajectories or 1, size, size), np.float32)

    def run() -> np.ndarray:
        return integrate(start, frames, rng, points=points, skip=BURN_IN)

    return labelled(
        cached("navier-stokes", start, frames, run),
        frame_step=FRAME_STEP,
        length=2 * np.pi,
        title="Stochastic Navier-Stokes simulation",
        name="vorticity",
        long_name="vorticity",
        model="navier-stokes" if points == SHIPPED_POINTS else None,
        single=trajectories is None,
    )

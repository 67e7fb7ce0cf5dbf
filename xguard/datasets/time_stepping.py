"""Time stepping for stiff equations dv/dt = L v + N(v) with diagonal, real L."""

from collections.abc import Callable

import numpy as np
from scipy import fft

Stepper = Callable[[np.ndarray], np.ndarray]


def advected_path(
    start: np.ndarray,
    length: float,
    growth: Stepper,
    *,
    frame_step: float,
    frames: int,
    skip: int,
    substeps: int,
) -> np.ndarray:
    """Solve u_t + u u_x = L u on a ring, where L multiplies wavenumber k by `growth(k)`.

    Returns (..., frames, points) from `start` (..., points), after `skip` dropped frames.
    """
    k = 2 * np.pi * fft.rfftfreq(start.shape[-1], length / start.shape[-1])

    def advection(modes: np.ndarray) -> np.ndarray:
        return -0.5j * k * fft.rfft(fft.irfft(modes) ** 2)

    step, modes = etdrk4(growth(k), advection, frame_step / substeps), fft.rfft(start)
    path = np.empty((*start.shape[:-1], frames, start.shape[-1]))
    for frame in range(-skip, frames):
        for _ in range(substeps):
            modes = step(modes)
        if frame >= 0:
            path[..., frame, :] = fft.irfft(modes)
    return path


def etdrk4(linear: np.ndarray, nonlinear: Stepper, dt: float) -> Stepper:
    """One step of fourth-order exponential time differencing (Cox and Matthews, 2002)."""
    z = dt * linear
    phi1, phi2, phi3 = _phi_functions(z)
    decay, half_decay, half_gain = np.exp(z), np.exp(z / 2), dt / 2 * _phi_functions(z / 2)[0]
    first = dt * (phi1 - 3 * phi2 + 4 * phi3)
    middle = dt * (2 * phi2 - 4 * phi3)
    last = dt * (4 * phi3 - phi2)

    def step(state: np.ndarray) -> np.ndarray:
        at_start, drifted = nonlinear(state), half_decay * state
        midpoint = drifted + half_gain * at_start
        at_middle = nonlinear(midpoint)
        at_middle_again = nonlinear(drifted + half_gain * at_middle)
        at_end = nonlinear(half_decay * midpoint + half_gain * (2 * at_middle_again - at_start))
        forcing = first * at_start + middle * (at_middle + at_middle_again) + last * at_end
        return decay * state + forcing

    return step


def _phi_functions(z: np.ndarray) -> list[np.ndarray]:
    """φ₁, φ₂, φ₃, where φ₀ = exp and φₖ₊₁(z) = (φₖ(z) - 1/k!) / z.

    The recurrence cancels badly near zero, so each is averaged over a circle round z instead.
    """
    circle = z[..., None] + np.exp(2j * np.pi * (np.arange(48) + 0.5) / 48)
    phi, means = np.exp(circle), []
    for factorial in (1, 1, 2):
        phi = (phi - 1 / factorial) / circle
        means.append(phi.mean(-1).real.astype(z.dtype))
    return means

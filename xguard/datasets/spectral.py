"""Time stepping for stiff equations dv/dt = L v + N(v) with diagonal, real L."""

from collections.abc import Callable

import numpy as np

Step = Callable[[np.ndarray], np.ndarray]


def etdrk4(linear: np.ndarray, nonlinear: Step, dt: float) -> Step:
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
        means.append(phi.mean(-1).real)
    return means

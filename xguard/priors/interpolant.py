"""The stochastic interpolant of Chen et al. (2024): I = α x₀ + β x₁ + σ W, for s from 0 to 1.

Given x₀, it is the same as Y = (I - α x₀) / β = x₁ + τ z, with z standard normal and the noise
level τ = σ √s / β. The drift of their equation 2 follows from the denoiser D = E[x₁ | Y, x₀], which
has no singular end:

    b = α' x₀ + β' D + σ' β (Y - D) / σ.

Under the SDE of their equation 6, with any coefficient g, z forgets its past at the rate
g² / (2 s σ²). So an SDE is a sequence of levels τ, and of correlations between their z.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from numpy.polynomial import Chebyshev

from xguard.priors.sampler import NoiseSchedule

type Coefficient = Callable[[float], float]
type Diffusion = Literal["follmer", "sigma", "ode"] | float | Coefficient

DEGREE = 40
ROUNDING = 1e-6
PROBES = np.linspace(0, 1, 501)
ENDS = {"alpha": (1, 0), "beta": (0, 1), "sigma": (None, 0)}
MIDDLE_LEVEL, LEVEL_SPAN = 0.9, 1.3  # These place the noise levels of an SDE's steps; see `times`.
DEFAULT_STEPS = 32


class Interpolant:
    """A choice of the path from the current frame to the next. The defaults are the paper's.

    Each coefficient is a smooth function of s, with α(0) = β(1) = 1 and α(1) = β(0) = σ(1) = 0.
    The noise level σ √s / β must fall throughout.
    """

    def __init__(
        self,
        alpha: Coefficient = lambda s: 1 - s,
        beta: Coefficient = lambda s: s**2,
        sigma: Coefficient = lambda s: 1 - s,
    ) -> None:
        self.alpha, self.beta, self.sigma = map(_series, ENDS, (alpha, beta, sigma), strict=True)
        inside = PROBES[5:-5]
        for name in ("beta", "sigma"):
            if (getattr(self, name)(inside) <= 0).any():
                raise ValueError(f"Interpolant({name}=): give one that is positive for 0 < s < 1.")
        if (rising := np.diff(self.level(inside)) >= 0).any():
            raise ValueError(
                f"The interpolant's noise level, sigma √s / beta, does not fall at s = "
                f"{inside[rising.argmax()]:.2f}. Give a beta that rises faster, or a sigma that "
                "falls faster."
            )

    @property
    def terms(self) -> list[list[float]]:
        """The Chebyshev coefficients, which a file can hold where it cannot hold code."""
        return [np.real(series.coef).tolist() for series in (self.alpha, self.beta, self.sigma)]

    @classmethod
    def from_terms(cls, terms: Sequence[Sequence[float]]) -> Interpolant:
        return cls(*(Chebyshev(own, domain=[0, 1]) for own in terms))

    def level(self, s: np.ndarray) -> np.ndarray:
        """Return the noise level τ = σ √s / β."""
        return np.maximum(self.sigma(s), 1e-12) * np.sqrt(s) / np.maximum(self.beta(s), 1e-12)

    def sensitivity(self, s: np.ndarray) -> np.ndarray:
        """Return ∂b/∂D, which turns a denoiser's error into that of the drift."""
        slopes = self.beta.deriv()(s), self.sigma.deriv()(s)
        return slopes[0] - self.beta(s) * slopes[1] / np.maximum(self.sigma(s), 1e-12)

    def follmer(self, s: np.ndarray) -> np.ndarray:
        """Return the coefficient g of equation 9, for 0 < s < 1."""
        return self.sigma(s) * np.sqrt(np.abs(2 * s * self.sensitivity(s) / self.beta(s) - 1))

    def times(self, steps: int) -> np.ndarray:
        """Return the times s between `steps` steps. More steps reach further towards both ends."""
        share = np.arange(1, steps) / steps
        levels = MIDDLE_LEVEL * ((1 - share) / share) ** LEVEL_SPAN
        low, high = np.zeros(len(levels)), np.ones(len(levels))
        for _ in range(50):
            middle = (low + high) / 2
            early = self.level(middle) > levels
            low, high = np.where(early, middle, low), np.where(early, high, middle)
        return high

    def schedule(
        self, diffusion: Diffusion = "follmer", steps: int = DEFAULT_STEPS
    ) -> NoiseSchedule:
        """Discretise the SDE with this coefficient g, avoiding its singular ends."""
        times = self.times(steps)
        nodes, weights = np.polynomial.legendre.leggauss(16)
        half = np.diff(times)[:, None] / 2
        s = times[:-1, None] + half * (1 + nodes)
        rate = self._coefficient(diffusion, s) ** 2 / (2 * s * self.sigma(s) ** 2)
        kept = np.append(0, np.exp(-(half * rate) @ weights))
        return list(zip(self.level(times).tolist(), kept.tolist(), strict=False))

    def _coefficient(self, diffusion: Diffusion, s: np.ndarray) -> np.ndarray:
        if isinstance(diffusion, str):
            return {"follmer": self.follmer(s), "sigma": self.sigma(s), "ode": 0 * s}[diffusion]
        g = _values(diffusion, s) if callable(diffusion) else np.full(s.shape, float(diffusion))
        if not np.isfinite(g).all():
            raise ValueError(
                f"The diffusion coefficient is {g[~np.isfinite(g)][0]} at s = "
                f"{s[~np.isfinite(g)][0]:.3g}. Give one that is finite for 0 < s < 1."
            )
        return g

    def __repr__(self) -> str:
        middle = (f"{name}(0.5)={getattr(self, name)(0.5):.3g}" for name in ENDS)
        return f"<xguard.Interpolant {', '.join(middle)}>"


def _values(function: Coefficient, s: np.ndarray) -> np.ndarray:
    return np.array([float(function(each)) for each in s.ravel().tolist()]).reshape(s.shape)


def _series(name: str, function: Coefficient) -> Chebyshev:
    if not callable(function):
        raise ValueError(f"Interpolant({name}={function!r}): give a function of s.")
    values = _values(function, PROBES)
    for s, wanted in enumerate(ENDS[name]):
        if wanted is not None and not abs(values[-s] - wanted) < ROUNDING:
            raise ValueError(
                f"The interpolant's {name} is {values[-s]:.3g} at s = {s}, and must be {wanted}, "
                "for the path to run from the current frame to the next."
            )
    series = function
    if not (isinstance(series, Chebyshev) and series.domain.tolist() == [0, 1]):
        series = Chebyshev.interpolate(lambda s: _values(function, s), DEGREE, [0, 1]).trim(1e-13)
    if not np.abs(series(PROBES) - values).max() < ROUNDING:
        raise ValueError(
            f"The interpolant's {name} is not smooth from 0 to 1. Give one without a kink or an "
            "infinite slope, such as a polynomial, a sine or an exponential."
        )
    return series

"""Gaussian conditioning in observation space, without any state-sized matrix."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from xguard.priors.covariance import Covariance, Normal
from xguard.priors.frames import pieces
from xguard.priors.prior import Guide
from xguard.sampling.measurement import Measurement

DIRECT_LIMIT = 1500  # observations in a frame up to which their covariance is formed and factored
JITTER = 1e-9  # of the diagonal, so that near-perfect neighbouring observations still factor
TOLERANCE = 1e-3
MOST_ITERATIONS = 1000


class Observed:
    """A C Aᵀ: the covariance C as a measurement sees it."""

    def __init__(self, measurement: Measurement, covariance: Covariance) -> None:
        self.measurement, self.covariance = measurement, covariance

    def __call__(self, values: Tensor) -> Tensor:
        return self.measurement(self.spread(values))

    def spread(self, values: Tensor) -> Tensor:
        """C Aᵀ v."""
        return self.covariance(self.measurement.adjoint(values))

    @cached_property
    def matrix(self) -> Tensor:
        """(count, count), in float64."""
        measurement, covariance = self.measurement, self.covariance
        identity = torch.eye(len(measurement), device=measurement.weights.device)
        factors, white = [], []
        for part in pieces(identity, covariance.cost):
            rows = measurement.adjoint(part)
            factors.append(torch.cat([level.project(rows) for level in covariance.patches], 1))
            if covariance.white:
                white.append(measurement(rows * covariance.nugget**2))
        factor = torch.cat(factors).double()
        return factor @ factor.T + (torch.cat(white) if white else 0)


Terms = Sequence[tuple[float, Observed]]
"""A weighted sum of covariances seen by one measurement, whose own error R is added to it."""


def cholesky(terms: Terms) -> Tensor:
    total = terms[0][1].measurement.variance.double().diag()
    for weight, term in terms:
        total = total + weight * term.matrix
    total.diagonal().mul_(1 + JITTER)
    return torch.linalg.cholesky(total)


def solve(terms: Terms, misfit: Tensor) -> Tensor:
    """(R + Σ w A C Aᵀ)⁻¹ times each row of `misfit` (batch, count)."""
    variance = terms[0][1].measurement.variance
    if len(variance) <= DIRECT_LIMIT:
        return torch.cholesky_solve(misfit.T.double(), cholesky(terms)).T

    def product(values: Tensor) -> Tensor:
        return sum((weight * term(values) for weight, term in terms), variance * values)

    typical = sum(weight * term.covariance.variance().mean() for weight, term in terms)
    return conjugate_gradients(product, misfit.double(), variance + typical)


def conjugate_gradients(
    product: Callable[[Tensor], Tensor], target: Tensor, diagonal: Tensor
) -> Tensor:
    """Solve for each row of `target`. A row stops on its own, so no row affects another."""

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(1, keepdim=True)

    solution, residual = torch.zeros_like(target), target
    direction = residual / diagonal
    size = first_size = dot(residual, direction)
    for _ in range(MOST_ITERATIONS):
        unfinished = size > TOLERANCE**2 * first_size
        if not bool(unfinished.any()):
            return solution
        image = product(direction)
        length = torch.where(unfinished, size / dot(direction, image), 0)
        solution, residual = solution + length * direction, residual - length * image
        previous, size = size, dot(residual, residual / diagonal)
        direction = residual / diagonal + torch.where(unfinished, size / previous, 0) * direction
    if bool((size > 0.03**2 * first_size).any()):
        raise FloatingPointError(
            f"The update from {target.shape[1]} observations of one frame did not converge. They "
            "are too dense for so small an error: thin them, or give a larger error=."
        )
    return solution


def gaussian_guide(seen: Observed, normal: Normal) -> Guide:
    """Matheron's rule: x + v Q Aᵀ (R + v A Q Aᵀ)⁻¹ (y + e - A x), with e ~ N(0, R).

    If x is a draw from N(m, v Q), this is exactly a draw given y.
    """
    measurement = seen.measurement

    def guide(frame: Tensor, share: float) -> Tensor:
        perturbed = measurement.values + measurement.variance.sqrt() * normal(len(measurement))
        return frame + share * seen.spread(solve([(share, seen)], perturbed - measurement(frame)))

    return guide

"""Linear algebra in observation space: products and solves with R + A C Aᵀ.

No state-sized matrix is formed. Few observations are solved by Cholesky factors, and many by
conjugate gradients with a block-diagonal preconditioner.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor

from xguard.assimilation.likelihood import Likelihood
from xguard.krylov import conjugate_gradients
from xguard.priors.covariance import Covariance, Normal

# Up to this many observations in a frame, their covariance is formed and factored.
DIRECT_LIMIT = 3000
BLOCK = 512  # Beyond that, one block of the preconditioner has this many.
# The diagonal grows by this share, so that nearly perfect neighbouring observations still factor.
JITTER = 1e-9


class CovarianceTerm(Protocol):
    """A covariance in observation space."""

    likelihood: Likelihood

    @property
    def matrix(self) -> Tensor: ...

    def __call__(self, values: Tensor) -> Tensor: ...


class ObservedCovariance:
    """A covariance of the observations in a `likelihood`, as the operator `observed`."""

    def __init__(self, likelihood: Likelihood, observed: Covariance) -> None:
        self.likelihood, self.observed = likelihood, observed

    def __call__(self, values: Tensor) -> Tensor:
        return self.observed(values.double())

    @cached_property
    def matrix(self) -> Tensor:
        """The covariance as (count, count), in float64."""
        return self.observed.dense()

    @cached_property
    def blocks(self) -> list["ObservedCovariance"]:
        """The diagonal blocks. Observations are sorted by place, so neighbours mostly share one."""
        likelihood = self.likelihood
        block = torch.arange(len(likelihood), device=likelihood.values.device) // BLOCK
        rows = (block == k for k in range(-(-len(likelihood) // BLOCK)))
        return [
            ObservedCovariance(likelihood.where(own), self.observed.among(own.nonzero()[:, 0]))
            for own in rows
        ]

    def divide(self, share: float, values: Tensor) -> Tensor:
        """Multiply each row by the inverse of R plus this `share` of the covariance."""
        if share == 1:
            return _divided(self.root, values)
        signal, basis = self.spectrum
        return values @ basis / (1 - (1 - share) * signal) @ basis.T

    @cached_property
    def spectrum(self) -> tuple[Tensor, Tensor]:
        """Λ and W, where Wᵀ (R + A C Aᵀ) W is the identity and Wᵀ A C Aᵀ W is diag(Λ)."""
        half = torch.linalg.solve_triangular(self.root, self.matrix, upper=False)
        signal, turn = torch.linalg.eigh(
            torch.linalg.solve_triangular(self.root, half.T, upper=False)
        )
        return signal.clamp(0, 1), torch.linalg.solve_triangular(self.root.T, turn, upper=True)

    @cached_property
    def root(self) -> Tensor:
        """The Cholesky factor of R + A C Aᵀ."""
        return cholesky([(1.0, self)])


class ProjectedCovariance(ObservedCovariance):
    """A C Aᵀ: a `covariance` C in observation space. Earlier frames, which C lacks, have none."""

    def __init__(self, likelihood: Likelihood, covariance: Covariance) -> None:
        self.likelihood, self.covariance = likelihood.of_frame(0, covariance.size), covariance

    def __call__(self, values: Tensor) -> Tensor:
        if self.likelihood.weights.ndim > 1:  # Each member has its own A.
            return self.likelihood(self.cross_covariance(values))
        return self.observed(values.double())

    @cached_property
    def observed(self) -> Covariance:  # type: ignore[override]
        """A C Aᵀ as an operator, whose cost follows the observations and not the cells."""
        own = self.likelihood
        return self.covariance.observed(own.rows, own.columns, own.weights, len(own))

    def cross_covariance(self, values: Tensor) -> Tensor:
        """Return C Aᵀ v, from (batch, count) to (batch, state)."""
        return self.covariance(self.likelihood.adjoint(values))

    def errors(self, normal: Normal) -> Tensor:
        """Draw (members, count) from N(0, R + A C Aᵀ)."""
        return self.likelihood.errors(normal) + self.likelihood(self.covariance.sample(normal))

    def variance_bound(self) -> Tensor:
        """Return an upper bound on the diagonal of R + A C Aᵀ, which is close for points."""
        likelihood = self.likelihood
        return likelihood.variance + likelihood.shared.square().sum(1) + self.own_variance_bound()

    def own_variance_bound(self) -> Tensor:
        """Return the same bound without R."""
        positive = replace(self.likelihood, weights=self.likelihood.weights.abs())
        return positive(self.covariance.variance().sqrt()[None])[0] ** 2

    def with_variance(self, variance: Tensor) -> "ProjectedCovariance":
        """Return the same for observations with another error `variance`."""
        other = ProjectedCovariance(replace(self.likelihood, variance=variance), self.covariance)
        other.observed = self.observed
        if len(variance) <= DIRECT_LIMIT:
            other.matrix = self.matrix
        return other

    def times(self, factor: float) -> "ProjectedCovariance":
        """Return the same for a multiple of C."""
        if factor == 1:
            return self
        other = ProjectedCovariance(self.likelihood, self.covariance.times(factor))
        other.observed = self.observed.times(factor)
        if len(self.likelihood) <= DIRECT_LIMIT:
            other.matrix = factor * self.matrix
        return other

    def solve(self, share: float, innovation: Tensor) -> Tensor:
        """Multiply each row by (R + share A C Aᵀ)⁻¹, without factoring anew for each share."""
        if innovation.shape[1] <= DIRECT_LIMIT:
            return self.divide(share, innovation.double())
        precondition = _by_block([partial(block.divide, share) for block in self.blocks])
        return conjugate_gradients(product([(share, self)]), precondition, innovation.double())


CovarianceSum = Sequence[tuple[float, CovarianceTerm]]
"""R + Σ w A C Aᵀ, as pairs of a weight and a term. R is that of the first term's likelihood."""


def cholesky(terms: CovarianceSum) -> Tensor:
    likelihood = terms[0][1].likelihood
    shared = likelihood.shared.double()
    total = likelihood.variance.double().diag().addmm_(shared, shared.T)
    for weight, term in terms:
        total.add_(term.matrix, alpha=weight)
    total.diagonal().mul_(1 + JITTER)
    return torch.linalg.cholesky(total)


def solve(terms: CovarianceSum, innovation: Tensor) -> Tensor:
    """Multiply each row of `innovation` (batch, count) by (R + Σ w A C Aᵀ)⁻¹."""
    if innovation.shape[1] <= DIRECT_LIMIT:
        return preconditioner(terms)(innovation.double())
    return conjugate_gradients(product(terms), preconditioner(terms), innovation.double())


def product(terms: CovarianceSum, *, formed: bool = False) -> Callable[[Tensor], Tensor]:
    """Return the product with R + Σ w A C Aᵀ, through the matrices if they are `formed` anyway."""
    likelihood = terms[0][1].likelihood
    shared = likelihood.shared.double()

    def multiply(values: Tensor) -> Tensor:
        error = likelihood.variance * values + values @ shared @ shared.T
        return sum((w * (values @ t.matrix if formed else t(values)) for w, t in terms), error)

    return multiply


def preconditioner(terms: CovarianceSum) -> Callable[[Tensor], Tensor]:
    """Return the inverse of `product`: exact for few observations, and block by block for many."""
    (weight, first), count = terms[0], len(terms[0][1].likelihood)
    if count <= DIRECT_LIMIT:
        alone = len(terms) == 1 and weight == 1
        root = first.root if alone and isinstance(first, ProjectedCovariance) else cholesky(terms)
        return partial(_divided, root)

    local = [(w, term) for w, term in terms if isinstance(term, ObservedCovariance)]
    blocks = zip(*([(w, block) for block in term.blocks] for w, term in local), strict=True)
    return _by_block([partial(_divided, cholesky(own)) for own in blocks])


def _divided(root: Tensor, values: Tensor) -> Tensor:
    return torch.cholesky_solve(values.T, root).T


def _by_block(solvers: Sequence[Callable[[Tensor], Tensor]]) -> Callable[[Tensor], Tensor]:
    def precondition(values: Tensor) -> Tensor:
        pairs = zip(solvers, values.split(BLOCK, 1), strict=True)
        return torch.cat([solver(part) for solver, part in pairs], 1)

    return precondition

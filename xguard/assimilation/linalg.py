"""Linear algebra in observation space: products and solves with R + A C Aᵀ.

No state-sized matrix is formed. Few observations are solved by Cholesky factors, and many by
conjugate gradients with local solves as the preconditioner.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor

from xguard.assimilation.likelihood import Likelihood
from xguard.grid.neighbourhoods import neighbourhoods
from xguard.krylov import conjugate_gradients
from xguard.priors.covariance import Covariance, Normal

# Up to this many observations in a frame, their covariance is formed and factored.
DIRECT_LIMIT = 3000
MATRIX_SHARE = 1 / 24  # On a card, one such matrix may take this share of the memory.
# The diagonal grows by this share, so that nearly perfect neighbouring observations still factor.
JITTER = 1e-9


def is_direct(likelihood: Likelihood) -> bool:
    """Return whether these observations are solved by Cholesky factors, and not by iteration.

    A card factors a large matrix faster than it can start the many small operations of a local
    solve, so it takes as many as its memory holds.
    """
    if len(likelihood) <= DIRECT_LIMIT or not likelihood.variance.is_cuda:
        return len(likelihood) <= DIRECT_LIMIT
    memory = torch.cuda.get_device_properties(likelihood.variance.device).total_memory
    return 8 * len(likelihood) ** 2 <= MATRIX_SHARE * memory


class CovarianceTerm(Protocol):
    """A covariance in observation space."""

    likelihood: Likelihood

    @property
    def matrix(self) -> Tensor: ...

    def among(self, rows: Tensor) -> Tensor: ...

    def __call__(self, values: Tensor) -> Tensor: ...


class ObservedCovariance:
    """A covariance of the observations in a `likelihood`, as the operator `observed`."""

    likelihood: Likelihood
    observed: Covariance

    def __call__(self, values: Tensor) -> Tensor:
        # The increments are in single precision, so an iterative solve gains nothing from more.
        iterative = len(self.likelihood) > DIRECT_LIMIT
        return self.observed(values.float() if iterative else values.double()).double()

    @cached_property
    def matrix(self) -> Tensor:
        """The covariance as (count, count), in float64."""
        return self.observed.dense()

    def among(self, rows: Tensor) -> Tensor:
        """Return the matrix of these observations alone."""
        if is_direct(self.likelihood):
            return self.matrix[rows[:, None], rows]
        return self.observed.among(rows).dense()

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
        self._is_small = covariance.is_whole and likelihood.weights.ndim == 1
        self._is_small &= len(likelihood) <= DIRECT_LIMIT

    @cached_property
    def _small(self) -> tuple[Tensor, Tensor]:
        """A C and A C Aᵀ without the multiple, for a covariance that is small enough to form."""
        own = self.likelihood

        def form() -> tuple[Tensor, Tensor]:
            cross = own.of_table(self.covariance.unscaled())
            return cross, own.of_table(cross.T)

        return self.covariance.through(
            "matrices", (own.rows, own.columns, own.weights), len(own), form
        )

    @cached_property
    def matrix(self) -> Tensor:
        return (
            self.covariance.multiple * self._small[1] if self._is_small else self.observed.dense()
        )

    def __call__(self, values: Tensor) -> Tensor:
        if self.likelihood.weights.ndim > 1:  # Each member has its own A.
            return self.likelihood(self.cross_covariance(values))
        return super().__call__(values)

    @cached_property
    def observed(self) -> Covariance:  # type: ignore[override]
        """A C Aᵀ as an operator, whose cost follows the observations and not the cells."""
        own = self.likelihood
        return self.covariance.observed(own.rows, own.columns, own.weights, len(own))

    def cross_covariance(self, values: Tensor) -> Tensor:
        """Return C Aᵀ v, from (batch, count) to (batch, state)."""
        if self._is_small:
            return (self.covariance.multiple * values.double() @ self._small[0]).float()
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

    def with_variance(self, variance: Tensor) -> ProjectedCovariance:
        """Return the same for observations with another error `variance`."""
        other = ProjectedCovariance(replace(self.likelihood, variance=variance), self.covariance)
        return self._sharing(other, 1)

    def with_values(self, values: Tensor) -> ProjectedCovariance:
        """Return the same for other observed `values`, with all that has been factored."""
        other = copy(self)
        other.likelihood = replace(self.likelihood, values=values)
        return other

    def times(self, factor: float) -> ProjectedCovariance:
        """Return the same for a multiple of C."""
        if factor == 1:
            return self
        other = ProjectedCovariance(self.likelihood, self.covariance.times(factor))
        return self._sharing(other, factor)

    def _sharing(self, other: ProjectedCovariance, factor: float) -> ProjectedCovariance:
        """Spare `other`, which is `factor` times this one, the work of forming its own."""
        if self._is_small:
            other._small = self._small
        else:
            other.observed = self.observed.times(factor)
        return other

    def solve(self, share: float, innovation: Tensor) -> Tensor:
        """Multiply each row by (R + share A C Aᵀ)⁻¹, without factoring anew for each share."""
        if innovation.shape[1] <= DIRECT_LIMIT:
            return self.divide(share, innovation.double())
        return solve([(share, self)], innovation)


CovarianceSum = Sequence[tuple[float, CovarianceTerm]]
"""R + Σ w A C Aᵀ, as pairs of a weight and a term. R is that of the first term's likelihood."""


def cholesky(terms: CovarianceSum) -> Tensor:
    total = terms[0][1].likelihood.error.clone()
    for weight, term in terms:
        total.add_(term.matrix, alpha=weight)
    total.diagonal().mul_(1 + JITTER)
    return torch.linalg.cholesky(total)


def solve(terms: CovarianceSum, innovation: Tensor) -> Tensor:
    """Multiply each row of `innovation` (batch, count) by (R + Σ w A C Aᵀ)⁻¹."""
    if is_direct(terms[0][1].likelihood):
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
    """Return the inverse of `product`: exact for few observations, and by local solves for many."""
    (weight, first), count = terms[0], len(terms[0][1].likelihood)
    if is_direct(first.likelihood):
        alone = len(terms) == 1 and weight == 1
        root = first.root if alone and isinstance(first, ProjectedCovariance) else cholesky(terms)
        return partial(_divided, root)

    likelihood = first.likelihood
    in_order = torch.arange(count, device=likelihood.variance.device)[:, None]
    index, own = likelihood.neighbourhoods or neighbourhoods(in_order)
    local = [(w, term.observed) for w, term in terms if isinstance(term, ObservedCovariance)]
    blocks = [(w * observed.multiple, observed.blocks(index)) for w, observed in local]
    whitening = []
    for number, (rows, new) in enumerate(zip(index, own.sum(1).tolist(), strict=True)):
        total = likelihood.error_among(rows)
        for factor, matrices in blocks:
            total.add_(matrices[number], alpha=factor)
        total.diagonal().mul_(1 + JITTER)
        # These last rows of the inverse factor give the innovations of the block's own.
        last = torch.eye(len(rows), dtype=total.dtype, device=total.device)[-new:]
        root = torch.linalg.cholesky(total)
        # A preconditioner need not be exact, and single precision takes half the time.
        whitening.append(torch.linalg.solve_triangular(root, last, upper=False, left=False).float())

    def precondition(values: Tensor) -> Tensor:
        table = values.T.float().contiguous()
        total = torch.zeros_like(table)
        for rows, whiten in zip(index, whitening, strict=True):
            total.index_add_(0, rows, whiten.T @ (whiten @ table.index_select(0, rows)))
        return total.T.to(values.dtype)

    return precondition


def _divided(root: Tensor, values: Tensor) -> Tensor:
    return torch.cholesky_solve(values.T, root).T

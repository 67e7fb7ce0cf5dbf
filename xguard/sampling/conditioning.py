"""Gaussian conditioning in observation space, without any state-sized matrix."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xguard.priors.covariance import Covariance, Normal, Patches
from xguard.priors.krylov import conjugate_gradients
from xguard.sampling.measurement import Measurement

DIRECT_LIMIT = 3000  # observations in a frame up to which their covariance is formed and factored
BLOCK = 512  # beyond that, observations in one block of the preconditioner
JITTER = 1e-9  # of the diagonal, so that near-perfect neighbouring observations still factor


class Term(Protocol):
    """A covariance in observation space."""

    measurement: Measurement

    @property
    def matrix(self) -> Tensor: ...

    def __call__(self, values: Tensor) -> Tensor: ...


class Observed:
    """A C Aᵀ: the covariance C as a measurement sees it. Frames that C lacks have none."""

    def __init__(self, measurement: Measurement, covariance: Covariance) -> None:
        self.measurement, self.covariance = measurement.of_frame(0, covariance.size), covariance

    def __call__(self, values: Tensor) -> Tensor:
        if self.measurement.weights.ndim > 1:  # each member has its own A
            return self.measurement(self.spread(values))
        return self._product(values)

    @cached_property
    def _product(self) -> Callable[[Tensor], Tensor]:
        """Through A F, so that it costs by the number of observations, and not of cells."""
        seen, nugget = self.measurement, self.covariance.nugget
        levels = []
        for level in self.covariance.patches:
            if tiles := list(_observed_tiles(seen, level)):
                rows, factors = map(list, zip(*tiles, strict=True))
                levels.append(Patches(pad_sequence(rows, True), pad_sequence(factors, True)))
        tiled = Covariance(levels, nugget.new_zeros(len(seen)))
        elements, columns = seen.columns.unique(return_inverse=True)
        weights = seen.weights * nugget[seen.columns]
        white = replace(seen, columns=columns, weights=weights, size=len(elements))
        return lambda values: tiled(values.double()) + white(white.adjoint(values))

    def spread(self, values: Tensor) -> Tensor:
        """C Aᵀ v."""
        return self.covariance(self.measurement.adjoint(values))

    def errors(self, normal: Normal) -> Tensor:
        """Draws from N(0, R + A C Aᵀ)."""
        return self.measurement.errors(normal) + self.measurement(self.covariance.sample(normal))

    def variance_bound(self) -> Tensor:
        """At least the diagonal of R + A C Aᵀ, and near it for points."""
        seen = self.measurement
        return seen.variance + seen.shared.square().sum(1) + self.own_variance_bound()

    def own_variance_bound(self) -> Tensor:
        """The same without R."""
        positive = replace(self.measurement, weights=self.measurement.weights.abs())
        return positive(self.covariance.variance().sqrt()[None])[0] ** 2

    def with_variance(self, variance: Tensor) -> "Observed":
        """For observations with another error."""
        other = Observed(replace(self.measurement, variance=variance), self.covariance)
        if len(variance) <= DIRECT_LIMIT:
            other.matrix = self.matrix
        return other

    def solve(self, share: float, misfit: Tensor) -> Tensor:
        """(R + share A C Aᵀ)⁻¹ times each row of `misfit`, without factoring for each share."""
        if misfit.shape[1] <= DIRECT_LIMIT:
            return self._divide(share, misfit.double())
        precondition = _by_block([partial(block._divide, share) for block in self.blocks])
        return conjugate_gradients(product([(share, self)]), precondition, misfit.double())

    def _divide(self, share: float, values: Tensor) -> Tensor:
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
    def blocks(self) -> list["Observed"]:
        """Observations come sorted by place, so a block holds most of each one's neighbours."""
        seen = self.measurement
        block = torch.arange(len(seen), device=seen.values.device) // BLOCK
        return [
            Observed(seen.where(block == k), self.covariance) for k in range(-(-len(seen) // BLOCK))
        ]

    @cached_property
    def root(self) -> Tensor:
        """The Cholesky factor of R + A C Aᵀ."""
        return cholesky([(1.0, self)])

    @cached_property
    def matrix(self) -> Tensor:
        """(count, count), in float64."""
        seen, nugget = self.measurement, self.covariance.nugget
        total = nugget.new_zeros(len(seen), len(seen), dtype=torch.float64)
        for level in self.covariance.patches:
            for rows, factor in _observed_tiles(seen, level):
                if len(rows) == len(seen):
                    total.addmm_(factor, factor.T)
                else:
                    total[rows[:, None], rows] += factor @ factor.T
        if self.covariance.white:
            a, b = _matches(seen.columns, seen.columns, seen.size)
            terms = seen.weights[a] * seen.weights[b] * nugget[seen.columns[a]] ** 2
            total.index_put_((seen.rows[a], seen.rows[b]), terms.double(), accumulate=True)
        return total


def _observed_tiles(seen: Measurement, level: Patches) -> Iterator[tuple[Tensor, Tensor]]:
    """For each tile that is observed: which observations reach it, and their rows of A F."""
    slot, entry = _matches(level.index.flatten(), seen.columns, seen.size)
    tile = slot // level.index.shape[1]
    keys, group = (tile * len(seen) + seen.rows[entry]).unique(return_inverse=True)
    terms = level.factor.flatten(0, 1)[slot] * seen.weights[entry, None]
    factor = terms.new_zeros(len(keys), terms.shape[1]).index_add_(0, group, terms).double()
    counts = (keys // len(seen)).unique_consecutive(return_counts=True)[1].tolist()
    if counts:
        yield from zip((keys % len(seen)).split(counts), factor.split(counts), strict=True)


def _matches(left: Tensor, right: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """All positions (i, j) with left[i] == right[j], for values below `size`."""
    counts = torch.bincount(right, minlength=size)
    repeats = counts[left]
    i = torch.repeat_interleave(repeats)
    rank = torch.arange(len(i), device=i.device) - (repeats.cumsum(0) - repeats)[i]
    return i, right.argsort(stable=True)[(counts.cumsum(0) - counts)[left[i]] + rank]


Terms = Sequence[tuple[float, Term]]
"""A weighted sum of covariances, plus the error R of the first one's measurement."""


def cholesky(terms: Terms) -> Tensor:
    measurement = terms[0][1].measurement
    shared = measurement.shared.double()
    total = measurement.variance.double().diag().addmm_(shared, shared.T)
    for weight, term in terms:
        total.add_(term.matrix, alpha=weight)
    total.diagonal().mul_(1 + JITTER)
    return torch.linalg.cholesky(total)


def solve(terms: Terms, misfit: Tensor) -> Tensor:
    """(R + Σ w A C Aᵀ)⁻¹ times each row of `misfit` (batch, count)."""
    if misfit.shape[1] <= DIRECT_LIMIT:
        return preconditioner(terms)(misfit.double())
    return conjugate_gradients(product(terms), preconditioner(terms), misfit.double())


def product(terms: Terms, *, formed: bool = False) -> Callable[[Tensor], Tensor]:
    """With R + Σ w A C Aᵀ. If the terms' matrices are `formed` anyway, those are quicker."""
    measurement = terms[0][1].measurement
    shared = measurement.shared.double()

    def multiply(values: Tensor) -> Tensor:
        error = measurement.variance * values + values @ shared @ shared.T
        return sum((w * (values @ t.matrix if formed else t(values)) for w, t in terms), error)

    return multiply


def preconditioner(terms: Terms) -> Callable[[Tensor], Tensor]:
    """The inverse of `product`: exact for few observations, and block by block for many."""
    (weight, first), count = terms[0], len(terms[0][1].measurement)
    if count <= DIRECT_LIMIT:
        alone = len(terms) == 1 and weight == 1
        root = first.root if alone and isinstance(first, Observed) else cholesky(terms)
        return partial(_divided, root)

    local = [(w, term) for w, term in terms if isinstance(term, Observed)]
    blocks = zip(*([(w, block) for block in term.blocks] for w, term in local), strict=True)
    return _by_block([partial(_divided, cholesky(own)) for own in blocks])


def _divided(root: Tensor, values: Tensor) -> Tensor:
    return torch.cholesky_solve(values.T, root).T


def _by_block(solvers: Sequence[Callable[[Tensor], Tensor]]) -> Callable[[Tensor], Tensor]:
    def precondition(values: Tensor) -> Tensor:
        pairs = zip(solvers, values.split(BLOCK, 1), strict=True)
        return torch.cat([solver(part) for solver, part in pairs], 1)

    return precondition

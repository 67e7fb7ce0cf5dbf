"""The likelihood of one step's observations: y = A x + e, with a sparse A and e ~ N(0, R)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xguard.grid.neighbourhoods import Neighbourhoods
from xguard.priors.covariance import Normal
from xguard.priors.covariance_levels import SparseMatrix

Function = Callable[[Tensor], Tensor]
"""A map from the variables at some places (..., variables), in the data's units, to values."""


@dataclass(frozen=True)
class NonlinearOperator:
    """The user's functions from the interpolated variables to what an instrument measures.

    `function` (count,) numbers each observation's function, or is -1 if it is linear. A function
    takes the interpolated anomalies plus `offset` (count, variables), and its result is divided by
    `unit` (count,).
    """

    functions: Sequence[Function]
    cells: int
    function: Tensor
    offset: Tensor
    unit: Tensor

    def __call__(self, anomalies: Tensor) -> Tensor:
        """Map (batch, count, variables) to (batch, count), in float64."""
        values = anomalies.sum(-1)
        for number, function in enumerate(self.functions):
            if bool((rows := self.function == number).any()):
                values[:, rows] = function(anomalies[:, rows] + self.offset[rows]) / self.unit[rows]
        return values

    def where(self, keep: Tensor) -> NonlinearOperator | None:
        function, offset, unit = self.function[keep], self.offset[keep], self.unit[keep]
        kept = replace(self, function=function, offset=offset, unit=unit)
        return kept if bool((function >= 0).any()) else None

    def after(self, count: int) -> NonlinearOperator:
        """Put `count` linear observations in front."""
        return replace(
            self,
            function=F.pad(self.function, (count, 0), value=-1),
            offset=F.pad(self.offset, (0, 0, count, 0)),
            unit=F.pad(self.unit, (count, 0), value=1),
        )


class Provenance(NamedTuple):
    """Where each observation comes from. Every array is (count,), in float64.

    `number` is its superobservation, or -1, and `unit` is what it was divided by. `tolerance`
    multiplies the limit for a gross error. `persistence` is the correlation of its error with that
    of its `station` a step before.
    """

    number: Tensor
    unit: Tensor
    tolerance: Tensor
    station: Tensor
    persistence: Tensor

    def after(self, count: int) -> Provenance:
        """Put `count` values of the grid in front."""
        pairs = zip(self, (-1, 1, torch.inf, 0, 0), strict=True)
        return Provenance(*(F.pad(column, (count, 0), value=value) for column, value in pairs))


@dataclass(frozen=True)
class Likelihood:
    """The operator A, the `values` y, and their error covariance R.

    A has `weights` at (`rows`, `columns`), and `size` columns: the step's own frame, then any
    earlier ones from the latest back. `weights` may have a row for each member. If it is
    `nonlinear`, y is a function of each variable's part of A x. y is (1 or members, count).

    R = diag(`variance`) + S Sᵀ, where S is `shared` (count, sources). Where `unknown` (count,)
    holds a variable's number and not -1, the variance is only the unit in which to estimate it.
    """

    rows: Tensor
    columns: Tensor
    weights: Tensor
    size: int
    values: Tensor
    variance: Tensor
    unknown: Tensor
    shared: Tensor
    nonlinear: NonlinearOperator | None = None
    provenance: Provenance | None = None
    neighbourhoods: Neighbourhoods | None = None  # A crowded frame is solved by these.

    @classmethod
    def of_elements(cls, elements: Tensor, frame: Tensor, variance: Tensor) -> Likelihood:
        """Observe `elements` of `frame` (1 or members, state), with the `variance` (state,)."""
        rows = torch.arange(len(elements), device=elements.device)
        ones = torch.ones(len(elements), device=elements.device)
        given = torch.full_like(rows, -1)
        return cls(
            rows,
            elements,
            ones,
            len(variance),
            frame[:, elements],
            variance[elements],
            given,
            ones.new_zeros(len(elements), 0),
        )

    @classmethod
    def of_frames(cls, frames: Sequence[Likelihood | None]) -> Likelihood | None:
        """Join the likelihoods of consecutive frames, as one with independent errors."""
        parts = {i: part for i, part in enumerate(frames) if part}
        if not parts:
            return None
        likelihoods = list(parts.values())
        firsts = accumulate(map(len, likelihoods), initial=0)
        return cls(
            torch.cat(
                [part.rows + first for part, first in zip(likelihoods, firsts, strict=False)]
            ),
            torch.cat([part.columns + i * part.size for i, part in parts.items()]),
            torch.cat([part.weights for part in likelihoods]),
            len(frames) * likelihoods[0].size,
            torch.cat([part.values for part in likelihoods], 1),
            torch.cat([part.variance + part.shared.square().sum(1) for part in likelihoods]),
            torch.cat([part.unknown for part in likelihoods]),
            torch.cat([part.shared[:, :0] for part in likelihoods]),
        )

    def __len__(self) -> int:
        return len(self.variance)

    def __call__(self, states: Tensor) -> Tensor:
        """Return A x, from (batch, state) to (batch, count). It is differentiable."""
        terms = states.index_select(1, self.columns) * self.weights
        return terms.new_zeros(len(states), len(self)).index_add(1, self.rows, terms)

    def of_table(self, table: Tensor) -> Tensor:
        """Return A X, from (state, batch) to (count, batch). Rows are quicker to gather."""
        return SparseMatrix(self.rows, self.columns, self.weights, len(self))(table)

    def adjoint(self, values: Tensor) -> Tensor:
        """Return Aᵀ v, from (batch, count) to (batch, state)."""
        terms = values.to(self.weights)[:, self.rows] * self.weights
        return terms.new_zeros(len(values), self.size).index_add(1, self.columns, terms)

    def cells(self, count: int) -> Tensor:
        """Return a cell that each observation touches, on a grid of `count` cells."""
        cells = self.columns % count
        return torch.zeros_like(self.unknown).scatter_reduce(0, self.rows, cells, "amax")

    def error_among(self, rows: Tensor | slice) -> Tensor:
        """Return the part of R in these `rows`, in float64."""
        shared = self.shared[rows].double()
        return self.variance[rows].double().diag().addmm_(shared, shared.T)

    @cached_property
    def error(self) -> Tensor:
        """R as a matrix."""
        return self.error_among(slice(None))

    def errors(self, normal: Normal) -> Tensor:
        """Draw (members, count) from N(0, R)."""
        own = self.variance.sqrt() * normal(len(self))
        return own + normal(self.shared.shape[1]) @ self.shared.T if self.shared.numel() else own

    def where(self, keep: Tensor) -> Likelihood:
        """Select the observations for which `keep` (count,) is True."""
        entries = keep[self.rows]
        return Likelihood(
            (keep.cumsum(0) - 1)[self.rows[entries]],
            self.columns[entries],
            self.weights[entries],
            self.size,
            self.values[:, keep],
            self.variance[keep],
            self.unknown[keep],
            self.shared[keep],
            self.nonlinear and self.nonlinear.where(keep),
            self.provenance and Provenance(*(column[keep] for column in self.provenance)),
        )

    def of_frame(self, back: int, size: int) -> Likelihood:
        """Keep the part of A that takes the `size` columns from `back * size` on."""
        if size >= self.size:
            return self
        own = self.columns // size == back
        columns = self.columns[own] % size
        return replace(
            self, rows=self.rows[own], columns=columns, weights=self.weights[own], size=size
        )

    def given_earlier(self, past: Sequence[Tensor], *, unrevised: bool = False) -> Likelihood:
        """Return the likelihood of the step's own frame, for members with this `past`.

        The past runs from the oldest frame. If it is `unrevised` by these observations, its spread
        counts as their error.
        """
        size = past[-1].shape[1]
        if size == self.size:
            return self
        frames = [torch.zeros_like(past[-1]), *past[::-1]][: self.size // size]
        earlier, variance = self(torch.cat(frames, 1)), self.variance
        if unrevised:
            variance = variance + earlier.var(0, correction=0)
            earlier = earlier.mean(0)
        return replace(self.of_frame(0, size), values=self.values - earlier, variance=variance)

    def with_errors_of(self, estimated: Likelihood) -> Likelihood:
        """Take the unknown variances from `estimated`."""
        variance = torch.where(self.unknown < 0, self.variance, estimated.variance)
        return replace(self, variance=variance, unknown=estimated.unknown)

    def __add__(self, other: Likelihood) -> Likelihood:
        assert self.nonlinear is None
        members = max(len(self.values), len(other.values))
        return Likelihood(
            torch.cat([self.rows, other.rows + len(self)]),
            torch.cat([self.columns, other.columns]),
            torch.cat([self.weights, other.weights]),
            max(self.size, other.size),
            torch.cat([part.values.expand(members, -1) for part in (self, other)], 1),
            torch.cat([self.variance, other.variance]),
            torch.cat([self.unknown, other.unknown]),
            torch.block_diag(self.shared, other.shared),
            other.nonlinear and other.nonlinear.after(len(self)),
            other.provenance and other.provenance.after(len(self)),
        )

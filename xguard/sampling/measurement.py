"""The observations of one step: y = A x + e, with a sparse A."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xguard.priors.covariance import Normal
from xguard.sampling.link import Link


class Origins(NamedTuple):
    """For each observation, in float64: its `number` or -1, and the `unit` that it is scaled by.

    `tolerance` multiplies the limit for a gross error. `persistence` is the correlation of its
    error with that of its `station` a step before.
    """

    number: Tensor
    unit: Tensor
    tolerance: Tensor
    station: Tensor
    persistence: Tensor

    def after(self, count: int) -> "Origins":
        """With `count` values of the grid in front."""
        pairs = zip(self, (-1, 1, torch.inf, 0, 0), strict=True)
        return Origins(*(F.pad(column, (count, 0), value=value) for column, value in pairs))


@dataclass(frozen=True)
class Measurement:
    """A has `weights` at (`rows`, `columns`), and `size` columns.

    The columns are the step's own frame, then any earlier ones, from the latest back. `weights`
    may have a row for each member. With a `link`, y is a function of each variable's part of A x.

    `values` is (1 or members, count). The error covariance is R = diag(`variance`) + S Sᵀ, with
    S the factor `shared` (count, sources). Where `unknown` (count,) holds a
    variable's number and not -1, the variance is only the unit in which to estimate it.
    """

    rows: Tensor
    columns: Tensor
    weights: Tensor
    size: int
    values: Tensor
    variance: Tensor
    unknown: Tensor
    shared: Tensor
    link: Link | None = None
    origins: Origins | None = None

    @classmethod
    def of_elements(cls, elements: Tensor, frame: Tensor, variance: Tensor) -> "Measurement":
        """These elements of `frame` (1 or members, state), with the error `variance` (state,)."""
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
    def of_frames(cls, frames: Sequence["Measurement | None"]) -> "Measurement | None":
        """Those of consecutive frames as one, of their states in a row, with independent errors."""
        parts = {i: part for i, part in enumerate(frames) if part}
        if not parts:
            return None
        seen = list(parts.values())
        firsts = accumulate(map(len, seen), initial=0)
        return cls(
            torch.cat([part.rows + first for part, first in zip(seen, firsts, strict=False)]),
            torch.cat([part.columns + i * part.size for i, part in parts.items()]),
            torch.cat([part.weights for part in seen]),
            len(frames) * seen[0].size,
            torch.cat([part.values for part in seen], 1),
            torch.cat([part.variance + part.shared.square().sum(1) for part in seen]),
            torch.cat([part.unknown for part in seen]),
            torch.cat([part.shared[:, :0] for part in seen]),
        )

    def to(self, device: torch.device) -> "Measurement":
        """A copy for a draw, which needs no origins."""

        def moved(part: Any) -> Any:
            tensors = {k: v for k, v in vars(part).items() if isinstance(v, Tensor)}
            return replace(part, **{k: v.to(device, copy=True) for k, v in tensors.items()})

        return replace(moved(self), link=self.link and moved(self.link), origins=None)

    def __len__(self) -> int:
        return len(self.variance)

    def __call__(self, states: Tensor) -> Tensor:
        """A x, from (batch, state) to (batch, count). Differentiable."""
        terms = states[:, self.columns] * self.weights
        return terms.new_zeros(len(states), len(self)).index_add(1, self.rows, terms)

    def adjoint(self, values: Tensor) -> Tensor:
        """Aᵀ v, from (batch, count) to (batch, state)."""
        terms = values.to(self.weights)[:, self.rows] * self.weights
        return terms.new_zeros(len(values), self.size).index_add(1, self.columns, terms)

    def errors(self, normal: Normal) -> Tensor:
        """Draws from N(0, R)."""
        own = self.variance.sqrt() * normal(len(self))
        return own + normal(self.shared.shape[1]) @ self.shared.T if self.shared.numel() else own

    def where(self, keep: Tensor) -> "Measurement":
        """The observations for which `keep` (count,) is True."""
        entries = keep[self.rows]
        return Measurement(
            (keep.cumsum(0) - 1)[self.rows[entries]],
            self.columns[entries],
            self.weights[entries],
            self.size,
            self.values[:, keep],
            self.variance[keep],
            self.unknown[keep],
            self.shared[keep],
            self.link and self.link.where(keep),
            self.origins and Origins(*(column[keep] for column in self.origins)),
        )

    def of_frame(self, back: int, size: int) -> "Measurement":
        """The part of A that takes the `size` columns from `back * size` on."""
        if size >= self.size:
            return self
        own = self.columns // size == back
        columns = self.columns[own] % size
        return replace(
            self, rows=self.rows[own], columns=columns, weights=self.weights[own], size=size
        )

    def given_earlier(self, past: Sequence[Tensor], *, unrevised: bool = False) -> "Measurement":
        """A measurement of the step's own frame, for members with this `past`, oldest first.

        If the observations cannot revise it, its spread counts as their error.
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

    def with_errors_of(self, estimated: "Measurement") -> "Measurement":
        """With the unknown variances taken from `estimated`."""
        variance = torch.where(self.unknown < 0, self.variance, estimated.variance)
        return replace(self, variance=variance, unknown=estimated.unknown)

    def __add__(self, other: "Measurement") -> "Measurement":
        assert self.link is None
        members = max(len(self.values), len(other.values))
        return Measurement(
            torch.cat([self.rows, other.rows + len(self)]),
            torch.cat([self.columns, other.columns]),
            torch.cat([self.weights, other.weights]),
            max(self.size, other.size),
            torch.cat([part.values.expand(members, -1) for part in (self, other)], 1),
            torch.cat([self.variance, other.variance]),
            torch.cat([self.unknown, other.unknown]),
            torch.block_diag(self.shared, other.shared),
            other.link and other.link.after(len(self)),
            other.origins and other.origins.after(len(self)),
        )

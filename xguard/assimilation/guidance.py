"""Guidance: condition a prior's draws on their frame's observations, also through a decoder."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

import torch
from torch import Tensor

from xguard.assimilation import linalg
from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.assimilation.nonlinear import (
    MOST_NEWTON_STEPS,
    Linearised,
    gauss_newton,
    linearised,
    most_likely,
    tangent,
)
from xguard.assimilation.observed_path import SpectralPath, krylov_step
from xguard.krylov import conjugate_gradients
from xguard.priors.base import Conditioner, ObservedPath
from xguard.priors.covariance import Covariance, Normal

# Each pair is a number of Gauss-Newton rounds through a decoder, and of Krylov steps in each. A
# frame's first draw has the furthest to go.
FIRST_EFFORT, LATER_EFFORT = (5, 6), (1, 2)


Decoder = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class MatheronConditioner:
    """Matheron's rule: x + v Q Aᵀ (R + v A Q Aᵀ)⁻¹ (y + e - A x), with e ~ N(0, R).

    If x is a draw from N(m, v Q), this is exactly a draw given y. `moment_correction` turns it into
    the moment matching of Rozet et al. (2024).
    """

    projected: ProjectedCovariance
    normal: Normal

    def __call__(self, frame: Tensor, share: float) -> Tensor:
        projected, likelihood = self.projected, self.projected.likelihood
        if likelihood.nonlinear:
            return most_likely(likelihood, projected.covariance, share, frame, self.normal)
        innovation = likelihood.values + likelihood.errors(self.normal) - likelihood(frame)
        return frame + share * projected.cross_covariance(projected.solve(share, innovation))

    def moment_correction(
        self, estimate: Tensor, share: float, covariance: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Return (V - v Q) Aᵀ w, where w is one Krylov step towards (R + A V Aᵀ)⁻¹ (y - A D).

        With the exact w, the guided mean is the moment-matched D + V Aᵀ w. With any other, it still
        fits the observations, so a Jacobian that is no covariance does little harm.
        """
        projected, likelihood = self.projected, self.projected.likelihood
        if likelihood.nonlinear:
            return torch.zeros_like(estimate)
        innovation = likelihood.values - likelihood(estimate)
        weights = projected.solve(share, innovation)
        excess = covariance(likelihood.adjoint(weights)) - share * projected.cross_covariance(
            weights
        )
        return krylov_step(excess, weights, likelihood(excess), innovation)

    def as_path(self) -> ObservedPath | None:
        likelihood = self.projected.likelihood
        direct = not likelihood.nonlinear and len(likelihood) <= linalg.DIRECT_LIMIT
        return SpectralPath(self.projected, self.normal) if direct else None

    def under(self, covariance: Covariance) -> Conditioner:
        return MatheronConditioner(
            ProjectedCovariance(self.projected.likelihood, covariance), self.normal
        )

    def through(self, decode: Decoder, covariance: Covariance, lost: Covariance) -> Conditioner:
        return LatentConditioner(self.projected, self.normal, decode, covariance, lost)


@dataclass(frozen=True)
class LatentConditioner(MatheronConditioner):
    """Matheron's rule for codes with the `covariance` C, by the decoder's Jacobian J at each draw.

    J C Jᵀ stands for Q, and what is `lost` adds to R. The grid's own Q preconditions the solve.
    """

    decode: Decoder
    covariance: Covariance
    lost: Covariance
    draws: Iterator[int] = field(default_factory=count)

    @cached_property
    def _lost(self) -> ProjectedCovariance:
        return ProjectedCovariance(self.projected.likelihood, self.lost)

    def moment_correction(
        self, estimate: Tensor, share: float, covariance: Callable[[Tensor], Tensor]
    ) -> Tensor:
        return torch.zeros_like(estimate)  # A second solve through the decoder would cost too much.

    def as_path(self) -> None:
        return None

    def __call__(self, frame: Tensor, share: float) -> Tensor:
        """Move the codes `frame` to the most likely ones, given perturbed observations."""
        likelihood, projected, lost = self.projected.likelihood, self.projected, self._lost
        targets = likelihood.values + likelihood.errors(self.normal)
        detail = self.lost.sample(self.normal)
        if likelihood.nonlinear:
            linear = linearised(likelihood, self.decode(frame))
            projected, lost = (
                ProjectedCovariance(linear, projected.covariance),
                ProjectedCovariance(linear, self.lost),
            )
        precondition = linalg.preconditioner([(share, projected), (1.0, lost)])
        fixed = linalg.product([(1.0, lost)], formed=len(likelihood) <= linalg.DIRECT_LIMIT)
        weigh = linalg.preconditioner([(1.0, lost.with_variance(likelihood.variance))])

        first = next(self.draws) == 0
        rounds, steps = FIRST_EFFORT if first else LATER_EFFORT
        solved: Tensor | None = None  # Each round carries on from the last one's solution.

        def times_covariance(pull: Tensor) -> Tensor:
            return share * self.covariance(pull)

        def linearise(codes: Tensor) -> Linearised:
            nonlocal solved
            near, errors = _Jacobian(likelihood, self.decode, codes, detail), fixed
            if likelihood.nonlinear:
                errors = linalg.product([(1.0, ProjectedCovariance(near.local, self.lost))])

            def product(values: Tensor) -> Tensor:
                return near.push(times_covariance(near.pull(values))) + errors(values)

            innovation = (targets - near.predicted).nan_to_num().double()
            if solved is not None:
                innovation += near.push(codes - frame) - product(solved)
            change = conjugate_gradients(product, precondition, innovation, steps)
            solved = change if solved is None else solved + change
            return Linearised(near.predicted, near.pull(solved))

        def predict(codes: Tensor) -> Tensor:
            return tangent(likelihood, self.decode(codes) + detail)[1]

        def neg_log_likelihood(predicted: Tensor, defined: Tensor) -> Tensor:
            innovation = torch.where(defined, targets - predicted, 0).double()
            return (innovation * weigh(innovation)).sum(1)

        rounds = MOST_NEWTON_STEPS if likelihood.nonlinear and first else rounds
        return gauss_newton(frame, times_covariance, linearise, predict, neg_log_likelihood, rounds)


class _Jacobian:
    """The Jacobian J of the observations of decode(codes) + `detail`, with respect to the codes.

    `local` is the tangent of the observation operator alone.
    """

    def __init__(
        self, likelihood: Likelihood, decode: Decoder, codes: Tensor, detail: Tensor
    ) -> None:
        with torch.enable_grad():
            self.codes = codes.detach().requires_grad_()
            decoded = decode(self.codes)
            self.local, self.predicted = tangent(likelihood, decoded.detach() + detail)
            self.image = self.local(decoded)
            self.weights = torch.zeros_like(self.image, requires_grad=True)
            self.pulled = torch.autograd.grad(
                self.image, self.codes, self.weights, create_graph=True
            )

    def pull(self, values: Tensor) -> Tensor:
        """Return Jᵀ v."""
        return torch.autograd.grad(self.image, self.codes, values.float(), retain_graph=True)[0]

    def push(self, change: Tensor) -> Tensor:
        """Return J d."""
        return torch.autograd.grad(self.pulled, self.weights, change, retain_graph=True)[0]

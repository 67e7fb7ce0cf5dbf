"""Condition a prior's draws on the observations of their frame, also through a decoder."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

import torch
from torch import Tensor

from xguard.priors.covariance import Covariance, Normal
from xguard.priors.krylov import conjugate_gradients
from xguard.priors.prior import Guide
from xguard.sampling import conditioning
from xguard.sampling.conditioning import Observed
from xguard.sampling.measurement import Measurement
from xguard.sampling.nonlinear import (
    MOST_STEPS,
    Linearised,
    gauss_newton,
    linearised,
    most_likely,
    tangent,
)

# Rounds through a decoder, and Krylov steps in each. A frame's first draw has the furthest to go.
FIRST_EFFORT, LATER_EFFORT = (5, 6), (1, 2)
LONGEST_STEP = 4.0  # over the Gaussian's

Decoder = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Matheron:
    """x + v Q Aᵀ (R + v A Q Aᵀ)⁻¹ (y + e - A x), with e ~ N(0, R).

    If x is a draw from N(m, v Q), this is exactly a draw given y.
    `tilt` turns it into the moment matching of Rozet et al. (2024).
    """

    seen: Observed
    normal: Normal

    def __call__(self, frame: Tensor, share: float) -> Tensor:
        seen, measurement = self.seen, self.seen.measurement
        if measurement.link:
            return most_likely(measurement, seen.covariance, share, frame, self.normal)
        misfit = measurement.values + measurement.errors(self.normal) - measurement(frame)
        return frame + share * seen.spread(seen.solve(share, misfit))

    def tilt(self, estimate: Tensor, share: float, spread: Callable[[Tensor], Tensor]) -> Tensor:
        """(V - v Q) Aᵀ w, where w is one Krylov step towards (R + A V Aᵀ)⁻¹ (y - A D).

        With the exact w, the guided mean is the moment-matched D + V Aᵀ w. With any other, it
        still fits the observations, so a Jacobian that is no covariance does little harm.
        """
        seen, measurement = self.seen, self.seen.measurement
        if measurement.link:
            return torch.zeros_like(estimate)
        misfit = measurement.values - measurement(estimate)
        weights = seen.solve(share, misfit)
        excess = spread(measurement.adjoint(weights)) - share * seen.spread(weights)
        curvature = (weights * measurement(excess)).sum(1) / (weights * misfit).sum(1)
        return excess / (1 + curvature.nan_to_num()).clamp_min(1 / LONGEST_STEP).float()[:, None]

    def under(self, covariance: Covariance) -> Guide:
        return Matheron(Observed(self.seen.measurement, covariance), self.normal)

    def through(self, decode: Decoder, covariance: Covariance, lost: Covariance) -> Guide:
        return Decoded(self.seen, self.normal, decode, covariance, lost)


@dataclass(frozen=True)
class Decoded(Matheron):
    """Matheron's rule for codes with the `covariance` C, by the decoder's Jacobian J at each draw.

    J C Jᵀ stands for Q, and what is `lost` adds to R. The grid's own Q preconditions the solve.
    """

    decode: Decoder
    covariance: Covariance
    lost: Covariance
    draws: Iterator[int] = field(default_factory=count)

    @cached_property
    def _lost(self) -> Observed:
        return Observed(self.seen.measurement, self.lost)

    def tilt(self, estimate: Tensor, share: float, spread: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.zeros_like(estimate)  # a second solve through the decoder costs too much

    def __call__(self, frame: Tensor, share: float) -> Tensor:
        """The most likely codes."""
        measurement, seen, lost = self.seen.measurement, self.seen, self._lost
        targets = measurement.values + measurement.errors(self.normal)
        detail = self.lost.sample(self.normal)
        if measurement.link:
            linear = linearised(measurement, self.decode(frame))
            seen, lost = Observed(linear, seen.covariance), Observed(linear, self.lost)
        precondition = conditioning.preconditioner([(share, seen), (1.0, lost)])
        fixed = conditioning.product(
            [(1.0, lost)], formed=len(measurement) <= conditioning.DIRECT_LIMIT
        )
        weigh = conditioning.preconditioner([(1.0, lost.with_variance(measurement.variance))])

        first = next(self.draws) == 0
        rounds, steps = FIRST_EFFORT if first else LATER_EFFORT
        solved: Tensor | None = None  # each round carries on from the last one's

        def spread(pull: Tensor) -> Tensor:
            return share * self.covariance(pull)

        def linearise(codes: Tensor) -> Linearised:
            nonlocal solved
            near, errors = _Jacobian(measurement, self.decode, codes, detail), fixed
            if measurement.link:
                errors = conditioning.product([(1.0, Observed(near.local, self.lost))])

            def product(values: Tensor) -> Tensor:
                return near.push(spread(near.pull(values))) + errors(values)

            misfit = (targets - near.predicted).nan_to_num().double()
            if solved is not None:
                misfit += near.push(codes - frame) - product(solved)
            change = conjugate_gradients(product, precondition, misfit, steps)
            solved = change if solved is None else solved + change
            return Linearised(near.predicted, near.pull(solved))

        def predict(codes: Tensor) -> Tensor:
            return tangent(measurement, self.decode(codes) + detail)[1]

        def surprise(predicted: Tensor, defined: Tensor) -> Tensor:
            misfit = torch.where(defined, targets - predicted, 0).double()
            return (misfit * weigh(misfit)).sum(1)

        rounds = MOST_STEPS if measurement.link and first else rounds
        return gauss_newton(frame, spread, linearise, predict, surprise, rounds)


class _Jacobian:
    """Of what is `seen` of decode(codes) + `detail`. `local` is that of the measurement alone."""

    def __init__(self, seen: Measurement, decode: Decoder, codes: Tensor, detail: Tensor) -> None:
        with torch.enable_grad():
            self.codes = codes.detach().requires_grad_()
            decoded = decode(self.codes)
            self.local, self.predicted = tangent(seen, decoded.detach() + detail)
            self.image = self.local(decoded)
            self.weights = torch.zeros_like(self.image, requires_grad=True)
            self.pulled = torch.autograd.grad(
                self.image, self.codes, self.weights, create_graph=True
            )

    def pull(self, values: Tensor) -> Tensor:
        """Jᵀ v."""
        return torch.autograd.grad(self.image, self.codes, values.float(), retain_graph=True)[0]

    def push(self, change: Tensor) -> Tensor:
        """J d."""
        return torch.autograd.grad(self.pulled, self.weights, change, retain_graph=True)[0]

"""Condition a prior's draws on the observations of their frame, also through a decoder."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from xguard.priors.covariance import Covariance, Normal
from xguard.priors.prior import Guide
from xguard.sampling import conditioning
from xguard.sampling.conditioning import Observed
from xguard.sampling.nonlinear import linearised, most_likely

# Krylov steps through a decoder. The first draw of a frame has the furthest to go.
FIRST_STEPS, LATER_STEPS = 16, 3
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
        return frame + share * seen.spread(conditioning.solve([(share, seen)], misfit))

    def tilt(self, estimate: Tensor, share: float, spread: Callable[[Tensor], Tensor]) -> Tensor:
        """(V - v Q) Aᵀ w, where w is one Krylov step towards (R + A V Aᵀ)⁻¹ (y - A D).

        With the exact w, the guided mean is the moment-matched D + V Aᵀ w. With any other, it
        still fits the observations, so a Jacobian that is no covariance does little harm.
        """
        seen, measurement = self.seen, self.seen.measurement
        if measurement.link:
            return torch.zeros_like(estimate)
        misfit = measurement.values - measurement(estimate)
        weights = conditioning.solve([(share, seen)], misfit)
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

    @cached_property
    def _lost(self) -> Observed:
        return Observed(self.seen.measurement, self.lost)

    def tilt(self, estimate: Tensor, share: float, spread: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.zeros_like(estimate)  # a second solve through the decoder costs too much

    def __call__(self, frame: Tensor, share: float) -> Tensor:
        with torch.enable_grad():
            codes = frame.detach().requires_grad_()
            decoded, seen, lost = self.decode(codes), self.seen, self._lost
            if seen.measurement.link:
                linear = linearised(seen.measurement, decoded.detach())
                seen, lost = Observed(linear, seen.covariance), Observed(linear, self.lost)
            predicted = seen.measurement(decoded)
            weights = torch.zeros_like(predicted, requires_grad=True)
            (pulled,) = torch.autograd.grad(predicted, codes, weights, create_graph=True)

        def change(values: Tensor) -> Tensor:
            (pull,) = torch.autograd.grad(predicted, codes, values.float(), retain_graph=True)
            return share * self.covariance(pull)

        def product(values: Tensor) -> Tensor:
            (pushed,) = torch.autograd.grad(pulled, weights, change(values), retain_graph=True)
            return pushed + conditioning.product([(1.0, lost)])(values)

        misfit = seen.measurement.values + lost.errors(self.normal) - predicted.detach()
        precondition = conditioning.preconditioner([(share, seen), (1.0, lost)])
        steps = FIRST_STEPS if share == 1 else LATER_STEPS
        solved = conditioning.conjugate_gradients(product, precondition, misfit.double(), steps)
        return frame + change(solved)

"""Give the denoiser the observations themselves, so that each branch gets its right weight.

Ancestral sampling measures its own draw ever more precisely, and denoises the mean of those
measurements. An observation is one more such measurement, of a few directions. So there the real
one is used up before any is made up, as in DDRM (Kawar et al., 2022). Guidance alone would judge it
by a Gaussian, which shares the weight between two branches far too evenly.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from xguard.assimilation.linalg import ProjectedCovariance
from xguard.priors.covariance import Normal

LONGEST_STEP = 4.0  # The Krylov step is at most this multiple of the Gaussian's.
LEAST_SIGNAL = 1e-9  # A direction that Q hardly reaches is left out.


def krylov_step(excess: Tensor, weights: Tensor, observed: Tensor, innovation: Tensor) -> Tensor:
    """Scale the `excess` of a covariance times `weights`, which looks like `observed`, to fit."""
    curvature = (weights * observed).sum(1) / (weights * innovation).sum(1)
    return excess / (1 + curvature.nan_to_num()).clamp_min(1 / LONGEST_STEP).float()[:, None]


class SpectralPath:
    """The observations in coordinates in which both R and A Q Aᵀ are diagonal, and Q is one.

    What is left of them has these `values` (1 or members, directions) and this `precision`.
    """

    def __init__(self, projected: ProjectedCovariance, normal: Normal) -> None:
        signal, basis = projected.spectrum
        # Directions are left out by zeros, since selecting them makes the host wait for a card.
        signal, basis = signal * (signal > LEAST_SIGNAL), basis * (signal > LEAST_SIGNAL)
        self.projected, self.normal = projected, normal
        self.basis = basis / signal.clamp_min(LEAST_SIGNAL).sqrt()
        self.precision = signal / (1 - signal).clamp_min(1e-12)
        self.values = projected.likelihood.values.double() @ self.basis
        self.fed, self.turn = torch.zeros_like(signal), projected.root.T @ basis

    def _coordinates(self, frames: Tensor) -> Tensor:
        return self.projected.likelihood(frames).double() @ self.basis

    def _frames(self, coordinates: Tensor) -> Tensor:
        return self.projected.cross_covariance(coordinates @ self.basis.T)

    def _draws(self) -> Tensor:
        """Draw standard normal coordinates, in a way that the basis's signs do not affect."""
        return self.normal(len(self.turn)).double() @ self.turn

    def __call__(self, frame: Tensor, share: float) -> Tensor:
        innovation = self.precision * (self.values - self._coordinates(frame))
        pull = innovation + self.precision.sqrt() * self._draws()
        return frame + self._frames(share * pull / (1 + share * self.precision))

    def moment_correction(
        self, estimate: Tensor, share: float, covariance: Callable[[Tensor], Tensor]
    ) -> Tensor:
        innovation = self.values - self._coordinates(estimate)
        weights = innovation * self.precision / (1 + share * self.precision)
        adjoint = self.projected.likelihood.adjoint(weights @ self.basis.T)
        excess = covariance(adjoint) - share * self._frames(weights)
        return krylov_step(excess, weights, self._coordinates(excess), innovation)

    def feed(self, frame: Tensor, noise: Tensor, precision: float) -> Tensor:
        taken = self.precision.clamp_max(precision)
        left = self.precision - taken
        # This splits each observation into two with independent errors, of those two precisions.
        split = (taken * left / self.precision.clamp_min(1e-300)).sqrt() * self._draws()
        unused = precision**0.5 - (precision - taken).sqrt()
        change = (
            taken * (self.values - self._coordinates(frame))
            + split
            - unused * self._coordinates(noise)
        )
        self.values = self.values - split / left.clamp_min(1e-300)
        self.precision, self.fed = left, taken / precision
        return self._frames(change / precision)

    def unfed(self, change: Tensor) -> Tensor:

        return change - self._frames(self.fed * self._coordinates(change))

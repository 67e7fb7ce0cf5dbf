"""The interpolant prior: an SDE from the current frame to the next."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xguard.priors.corrected import Architecture, CorrectedPrior
from xguard.priors.descent import Descent
from xguard.priors.gaussian import GaussianPrior
from xguard.priors.interpolant import DEFAULT_STEPS, Diffusion, Interpolant


class InterpolantPrior(CorrectedPrior):
    """The interpolant's Wiener process has the `covariance` of a step, so units do not matter.

    The learned mean gives the drift at s = 0, and the residual's denoiser gives it after. Unless
    that is `learned`, the drift is a Gaussian's, and the SDE is solved exactly.
    """

    kind = "interpolant"

    def __init__(
        self,
        base: GaussianPrior,
        architecture: Architecture,
        coarse_shape: Sequence[int],
        interpolant: Interpolant,
    ) -> None:
        super().__init__(base, architecture, coarse_shape)
        self.interpolant, self.learned = interpolant, False
        self.residual = self._denoiser(self.order + 1, architecture.width)
        self.follow()

    def follow(self, diffusion: Diffusion = "follmer", steps: int = DEFAULT_STEPS) -> None:
        """Draw by this SDE from now on."""
        self._descent = self.interpolant.descent(diffusion, steps)

    @property
    def descent(self) -> Descent:
        return self._descent if self.learned else ()

    def context(self, history: Tensor, mean: Tensor) -> Tensor:
        return torch.cat([history, mean[:, None]], 1)

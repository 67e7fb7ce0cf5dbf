"""The diffusion prior: a learned mean, and a residual drawn by diffusion."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from xguard.priors.corrected import Architecture, CorrectedPrior
from xguard.priors.descent import Descent
from xguard.priors.gaussian import GaussianPrior
from xguard.priors.learned import WindowDenoiser

NOISE_LEVELS = (4.0, 2.3, 1.4, 0.9, 0.55, 0.33, 0.19, 0.1, 0.05, 0.025)


class DiffusionPrior(CorrectedPrior):
    """`levels` are the noise levels at which the residual's denoiser beat the Gaussian one."""

    kind = "diffusion"

    def __init__(
        self, base: GaussianPrior, architecture: Architecture, coarse_shape: Sequence[int]
    ) -> None:
        super().__init__(base, architecture, coarse_shape)
        self.levels: tuple[float, ...] = ()
        self.window = window = architecture.window
        # It runs once for each noise level, so it is the one that must be small.
        self.residual = self._denoiser(2, min(architecture.width, 16))
        joint = self._network(2 * window, window, 2 * window, architecture.width)
        self.joint = WindowDenoiser(joint, base.geometry.variables, window)

    @property
    def descent(self) -> Descent:
        """Ancestral sampling."""
        return [(level, level / before) for before, level in pairwise([math.inf, *self.levels])]

    def context(self, history: Tensor, mean: Tensor) -> Tensor:
        return torch.stack([history[:, -1], mean], 1)

    def denoise(self, noisy: Tensor, sigma: Tensor, phase: Tensor) -> Tensor:
        return self.joint(noisy, sigma, phase)[0]

    def require_window_denoiser(self) -> None:
        # Untrained, it knows nothing of space, and would fill the grid with white noise.
        if not bool(self.joint.network.layers.last.weight.any()):
            raise ValueError(
                "This method needs the model's joint network, which was not trained or gained "
                "nothing on held-out data. Use the default method, or fit with more steps for it, "
                "as in steps={'mean': 5000, 'joint': 20000}."
            )

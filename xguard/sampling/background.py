"""Values of the grid that have an error, and the covariance of that error."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from xguard.priors.covariance import Covariance, Patches
from xguard.priors.prior import Prior
from xguard.sampling.kalman import candidate_tilings

LEAST_COMMON = 0.1  # of an ensemble's error variance, that all its members share


@dataclass(frozen=True)
class Scale:
    """How errors are correlated: as the prior's one-step errors, but for a `share` that is smooth.

    That share has the length of the candidate tiling number `length`.
    """

    length: int = 0
    share: float = 0.0

    def correlation(self, prior: Prior) -> Covariance:
        own = prior.covariance.variance().clamp_min(1e-24).rsqrt() * prior.geometry.active.flatten()
        rough = prior.covariance.scaled(math.sqrt(1 - self.share) * own)
        if not self.share:
            return rough
        tiling = candidate_tilings(prior.geometry)[self.length].by_variable(
            prior.geometry.variables
        )
        weight = tiling.weight * prior.geometry.active.flatten()[tiling.index]
        smooth = Patches(tiling.index, math.sqrt(self.share) * weight[..., None])
        return Covariance([*rough.patches, smooth], rough.nugget)


@dataclass(frozen=True)
class Background:
    """The standard `deviation` (state,) of its error, or of its mean's if it is an ensemble."""

    deviation: Tensor
    scale: Scale

    def beyond_spread(self, prior: Prior, members: Tensor) -> Covariance:
        """The covariance of the error that the spread of `members` (members, state) leaves out."""
        known, shape = members.isfinite().all(0), prior.geometry.active.shape
        deviation = self.deviation * known
        if len(members) > 1:
            spread = (members.var(0).nan_to_num() * (deviation > 0)).view(shape).sum(1)
            covered = spread / deviation.square().view(shape).sum(1).clamp_min(1e-30)
            left = (1 - covered).clamp_min(LEAST_COMMON).sqrt()
            deviation = deviation * torch.repeat_interleave(left, shape[1])
        return self.scale.correlation(prior).scaled(deviation)

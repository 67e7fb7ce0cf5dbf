"""The covariance B of a background's error."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from xguard.assimilation.gain import candidate_tilings
from xguard.priors.base import Prior
from xguard.priors.covariance import Covariance
from xguard.priors.covariance_levels import Patches

LEAST_COMMON = 0.1  # All members of an ensemble share at least this part of its error variance.


@dataclass(frozen=True)
class BackgroundCorrelation:
    """The correlation of the prior's one-step errors, blended with a `share` that is smooth.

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
class BackgroundCovariance:
    """The standard `deviation` (state,) of a background's error, or of an ensemble mean's."""

    deviation: Tensor
    scale: BackgroundCorrelation
    estimated: bool = False

    def beyond_spread(self, prior: Prior, members: Tensor, *, whole: bool = False) -> Covariance:
        """Return the part of B that `members` (members, state) leave out, or the `whole` of it."""
        known, shape = members.isfinite().all(0), prior.geometry.active.shape
        deviation = self.deviation * known
        if len(members) > 1 and not whole:
            spread = (members.var(0).nan_to_num() * (deviation > 0)).view(shape).sum(1)
            covered = spread / deviation.square().view(shape).sum(1).clamp_min(1e-30)
            left = (1 - covered).clamp_min(LEAST_COMMON).sqrt()
            deviation = deviation * torch.repeat_interleave(left, shape[1])
        return self.scale.correlation(prior).scaled(deviation)

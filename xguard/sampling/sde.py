"""The choice, after training, of the SDE by which an interpolant prior draws."""

import numbers
from copy import deepcopy
from dataclasses import dataclass

from xguard.priors.follmer import InterpolantPrior
from xguard.priors.interpolant import DEFAULT_STEPS, Diffusion
from xguard.priors.prior import Prior
from xguard.sampling.settings import Settings


@dataclass(frozen=True, repr=False)
class SDE(Settings):
    """The default method, with these settings for an interpolant prior.

    Args:
        diffusion: The coefficient g. "follmer" is the least sensitive to errors of the drift, and
            "sigma" is the interpolant's own. "ode" has none, and starts from a Gaussian. Or a
            number, or a function of s. All give the same law if the drift is exact.
        steps: Each costs one call of a network.
    """

    diffusion: Diffusion = "follmer"
    steps: int = DEFAULT_STEPS

    def __post_init__(self) -> None:
        self.require_whole(steps=1)
        if isinstance(self.diffusion, numbers.Real):
            self.require_positive("diffusion", or_zero=True)
        elif not callable(self.diffusion) and self.diffusion not in ("follmer", "sigma", "ode"):
            self.refuse("diffusion", "'follmer', 'sigma', 'ode', a number or a function of s")

    def applied_to(self, prior: Prior) -> Prior:
        """A copy of `prior`, with the same tensors, that draws in this way."""
        copy = deepcopy(prior, {id(t): t for t in (*prior.parameters(), *prior.buffers())})
        for part in copy.modules():
            if isinstance(part, InterpolantPrior):
                part.follow(self.diffusion, self.steps)
        return copy

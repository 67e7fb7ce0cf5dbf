"""The interpolant prior, which draws by an SDE from the current frame to the next."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from xguard.arguments import Settings, positive_number, refuse, whole_number
from xguard.nn.network import Architecture
from xguard.priors.base import PRIORS, Prior
from xguard.priors.gaussian import GaussianPrior
from xguard.priors.interpolant import DEFAULT_STEPS, Diffusion, Interpolant
from xguard.priors.learned import LearnedPrior, Objective
from xguard.priors.sampler import NoiseSchedule
from xguard.priors.storage import Header
from xguard.priors.transport_step import Regime

NEAR_AN_END = 1e-3  # Training keeps the interpolant's time s this far from 0 and 1.


@PRIORS.register("interpolant")
class InterpolantPrior(LearnedPrior):
    """The interpolant's Wiener process has the `covariance` of a step, so units do not matter.

    The learned mean gives the drift at s = 0, and the residual's denoiser gives it after. Unless
    that is `learned`, the drift is a Gaussian's, and the SDE is solved exactly.
    """

    kind = "interpolant"
    networks = MappingProxyType({"mean": 0.5, "drift": 0.5})

    def __init__(
        self,
        base: GaussianPrior,
        architecture: Architecture,
        coarse_shape: Sequence[int],
        interpolant: Interpolant,
        regime: Regime | None = None,
        drivers: Sequence[int] = (),
    ) -> None:
        super().__init__(base, architecture, coarse_shape, regime, drivers)
        self.interpolant, self.learned = interpolant, False
        self.residual = self._denoiser(self.order + 1)
        self.follow()

    @classmethod
    def on_base(cls, base: GaussianPrior, **design: Any) -> Self:
        return cls(base, **design)

    def header(self) -> Header:
        return super().header() | {"interpolant": self.interpolant.terms, "learned": self.learned}

    @classmethod
    def restore(
        cls, header: Header, tensors: Mapping[str, Tensor], code: Any = None, **design: Any
    ) -> Self:
        interpolant = Interpolant.from_terms(header["interpolant"])
        prior = super().restore(header, tensors, interpolant=interpolant)
        prior.learned = header["learned"]
        return prior

    def use_denoiser(self, useful: bool, levels: tuple[float, ...]) -> None:
        self.learned = useful

    def follow(self, diffusion: Diffusion = "follmer", steps: int = DEFAULT_STEPS) -> NoiseSchedule:
        self._schedule = self.interpolant.schedule(diffusion, steps)
        return self.schedule

    def each_schedule(self) -> Iterator[NoiseSchedule]:
        for diffusion in ("ode", "sigma", "follmer"):
            yield self.follow(diffusion)

    @property
    def schedule(self) -> NoiseSchedule:
        return self._schedule if self.learned else ()

    def context(self, history: Tensor, mean: Tensor) -> Tensor:
        return torch.cat([history, mean[:, None]], 1)

    def objectives(self) -> dict[str, Objective]:
        return {"drift": Objective(self.residual, self._drift_errors, self.order + 1)}

    def _drift_errors(self, windows: Tensor, phase: Tensor, rng: np.random.Generator) -> Tensor:
        """Return b - R, of equation 2 of Chen et al., at times s spread evenly over the batch."""
        s = (rng.permutation(len(windows)) + rng.random(len(windows)))[:, None] / len(windows)
        s = s.clip(NEAR_AN_END, 1 - NEAR_AN_END)
        level = self.interpolant.level(s)
        size = torch.from_numpy(self.interpolant.sensitivity(s) * level / np.hypot(1, level))
        return size.to(windows)[..., None] * self.denoising_errors(windows, phase, rng, level)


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
        self.check("steps", whole_number, 1)
        if isinstance(self.diffusion, numbers.Real):
            self.check("diffusion", positive_number, or_zero=True)
        elif not callable(self.diffusion) and self.diffusion not in ("follmer", "sigma", "ode"):
            self.check(
                "diffusion", refuse, "'follmer', 'sigma', 'ode', a number or a function of s"
            )

    def applied_to(self, prior: Prior) -> tuple[Prior, NoiseSchedule]:
        """Copy `prior`, sharing its tensors, to draw by this SDE. Also return its schedule."""
        copy = deepcopy(prior, {id(t): t for t in (*prior.parameters(), *prior.buffers())})
        return copy, copy.follow(self.diffusion, self.steps)

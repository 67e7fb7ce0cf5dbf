"""The ensemble Kalman update alone, as a baseline."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from xguard.priors.covariance import Covariance
from xguard.priors.prior import Prior
from xguard.sampling.conditioning import Observed
from xguard.sampling.filtering import Filter
from xguard.sampling.measurement import Measurement
from xguard.sampling.method import State, Step
from xguard.sampling.noise import Noise
from xguard.sampling.propagation import Draws
from xguard.sampling.revision import Revision


@dataclass(frozen=True)
class EnsembleKalman(Filter):
    """Draws each next frame unguided, and updates it with the frames before.

    It uses the sample covariance only, with the default method's localisation and inflation.
    """

    def __str__(self) -> str:
        return "enkf"

    def _sample(
        self, prior: Prior, state: State, step: Step, seen: Measurement | None, noise: Noise
    ) -> tuple[State, Tensor]:
        frame = self.crew(
            prior, Draws(state.history[:, -prior.order :], step.phase, step.time, noise)
        )
        if not seen:
            return state, frame
        nothing = Covariance([], torch.zeros_like(frame[0]))
        revision = Revision(prior, [*state.past(self.lag), frame], nothing, step.time, noise)
        _, linear, state = revision.prepared(seen, state)
        if not linear:
            return state, frame
        observed = Observed(linear, nothing)
        (*past, frame), experience = revision(linear, observed, None, state.experience)
        return replace(state.revised(past, self.lag), experience=experience), frame

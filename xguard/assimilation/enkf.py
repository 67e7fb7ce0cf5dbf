"""The ensemble Kalman update alone, as a baseline."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from xguard.assimilation.filter import UPDATES, Filter
from xguard.assimilation.gain import FEWEST_MEMBERS
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.assimilation.noise import Noise
from xguard.assimilation.propagation import MemberExecutor, SampledForecast
from xguard.assimilation.square_root import SquareRootUpdate
from xguard.assimilation.state import State, Step
from xguard.priors.base import Prior
from xguard.priors.covariance import Covariance


@UPDATES.register("enkf")
@dataclass(frozen=True)
class EnsembleKalman(Filter):
    """Draws each next frame unguided, and updates it with the frames before.

    It uses the sample covariance only, with the default method's localisation and inflation.
    """

    fewest_members = FEWEST_MEMBERS

    def update(
        self, prior: Prior, state: State, step: Step, noise: Noise, executor: MemberExecutor
    ) -> tuple[State, Tensor]:
        history = state.history[:, -prior.order :]
        frame = executor(prior, SampledForecast(history, step.phase, step.time, noise))
        if not step.likelihood:
            return state, frame
        zero = Covariance([], torch.zeros_like(frame[0]))
        update = SquareRootUpdate(prior, [*state.past(self.lag), frame], zero, step.time, noise)
        _, linear, state = update.prepared(step.likelihood, state)
        if not linear:
            return state, frame
        (*past, frame), adaptive = update(
            linear, ProjectedCovariance(linear, zero), None, state.adaptive
        )
        return replace(state.revised(past, self.lag), adaptive=adaptive), frame

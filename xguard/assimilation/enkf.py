"""The ensemble Kalman update alone, as a baseline."""

from dataclasses import dataclass

from torch import Tensor

from xguard.assimilation.filter import UPDATES, Filter
from xguard.assimilation.gain import FEWEST_MEMBERS
from xguard.assimilation.noise import Noise
from xguard.assimilation.propagation import MemberExecutor, SampledForecast
from xguard.assimilation.state import State, Step
from xguard.priors.base import Prior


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
        return self._by_ensemble(prior, state, step, frame, noise)

"""The losses of the mean's network and of an autoencoder. See `Objective` for their form.

A denoiser's loss defines its prior, and so is in that prior's file.
"""

import numpy as np
import torch
from torch import Tensor

from xguard.nn.autoencoder import Codec
from xguard.nn.spectral import GaussianSmoother
from xguard.priors.autoregression import shifted
from xguard.priors.learned import LearnedPrior, normal_like
from xguard.training.data import TrainingData

# The least input noise is this multiple of the mean's own RMSE. More costs precision.
INPUT_NOISE = 3.0
# A noisy record needs no more than this share of the climate's standard deviation.
ENOUGH_INPUT_NOISE = 0.02
LARGEST_INPUT_NOISE = 0.2  # This is the noise of a rough start, in the same unit.
# Above this share of the linear forecast's RMSE, large scales are too few to learn from.
PRECISE = 0.1
# Above this share of the linear forecast's RMSE, the network is only a small correction.
NOISY = 0.5
ROLLOUT = 3  # A short, noisy record trains on forecasts of this many steps.
SHORT_RECORD = 2**13  # A record with fewer frames than this is short.
CODE_NOISE = 0.05  # Codes are perturbed by this share of their standard deviation.


def masked(errors: Tensor, weights: Tensor | None) -> Tensor:
    """Weigh `errors`, which are of the last frames of some windows or of all their frames twice."""
    if weights is None:
        return errors
    return errors * weights.repeat(1, 2, 1)[:, -errors.shape[1] :]


def mean_error(
    prior: LearnedPrior, windows: Tensor, phase: Tensor, rng: np.random.Generator
) -> Tensor:
    """Return the one-step errors of the mean, on which it is validated."""
    error = prior.mean(windows[:, :-1], phase) - windows[:, -1]
    return (error / prior.correction.error)[:, None]


def rollout_errors(prior: LearnedPrior, windows: Tensor, phase: Tensor, pace: Tensor) -> Tensor:
    """Return the errors of the mean forecast from the first frames of `windows` to the others."""
    history, errors_by_lead = windows[:, : prior.order], []
    for ahead in range(prior.order - windows.shape[1], 0):
        history = shifted(history, prior.mean(history, phase + (ahead + 1) * pace))
        errors_by_lead.append(history[:, -1] - windows[:, ahead])
    return torch.stack(errors_by_lead, 1) / prior.correction.error


class MeanTraining:
    """What the mean minimises, which depends on how predictable the record turns out to be.

    `rmse` is the mean's recent error over the linear forecast's. A noisy record tempts the network
    to learn its weather by heart, which forecasts of several steps expose. In a predictable one,
    small errors decide the forecast.
    """

    def __init__(self, prior: LearnedPrior, data: TrainingData) -> None:
        self.prior, self.pace = prior, data.pace
        self.error, self.active = prior.correction.error, prior.geometry.active.flatten()
        self.smoothers = [
            GaussianSmoother(prior.geometry, prior.truncation, width) for width in (0.5, 1, 2, 4)
        ]
        runs = (len(data.training().ends(prior.order + leads)) for leads in (ROLLOUT, 1))
        short = sum(data.record.block_lengths) < SHORT_RECORD
        self.rollout = ROLLOUT if short and 2 * next(runs) >= next(runs) else 1

    def length(self, rmse: float) -> int:
        """Return the length of the windows that `errors` takes."""
        return self.prior.order + (self.rollout if rmse > NOISY else 1)

    def errors(
        self,
        windows: Tensor,
        phase: Tensor,
        rmse: float,
        rng: np.random.Generator,
        seen: Tensor | None = None,
    ) -> list[Tensor]:
        """Return the one-step errors, then others to minimise too. Odd rows get no input noise."""
        weights, order = torch.ones_like(windows[:, :1]), self.prior.order
        windows[::2, :order], weights[::2] = self._perturbed(windows[::2, :order], rmse, rng)
        errors = masked(weights * rollout_errors(self.prior, windows, phase, self.pace), seen)
        # Smoothed errors count too, since those at large scales are the ones that last.
        smoothed = [smoother(errors) for smoother in self.smoothers] if rmse < PRECISE else []
        return [*errors.split(1, 1), *smoothed]

    def _perturbed(
        self, history: Tensor, rmse: float, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Add small-scale input noise to `history`, and return a weight for each one's error too.

        A deterministic record never shows how a disturbance dies out. Without input noise, a
        precise network keeps or amplifies its own errors and an analysis's increments, and blows
        up. The noise runs from a few times the mean's own `rmse` to that of a rough start, and the
        weights undo its size. Noise at large scales would persist, and so only blur the target.
        """
        noise = normal_like(history, rng, tuple(history.shape))
        for _ in range(2):
            noise = noise - self.smoothers[2](noise)
        least = (INPUT_NOISE * rmse * self.error).clamp_max(ENOUGH_INPUT_NOISE)
        power = torch.from_numpy(rng.random((len(history), 1, 1))).to(history) * (rmse < PRECISE)
        growth = (LARGEST_INPUT_NOISE / least) ** power
        return history + least * growth * self.active * noise, 1 / growth


def reconstruction_error(
    codec: Codec, windows: Tensor, phase: Tensor, rng: np.random.Generator
) -> Tensor:
    """Return the errors of frames decoded from slightly wrong codes, such as a forecast's.

    The noise also keeps the codes from hiding detail in their last digits.
    """
    codes = codec.encode(windows[:, -1], phase)
    size = codes.std((0, 2, 3), keepdim=True)
    codes = codes + CODE_NOISE * size * normal_like(codes, rng, tuple(codes.shape))
    return codec.decode(codes, phase)[:, None] - windows

"""The losses of the mean's network and of an autoencoder. See `Objective` for their form.

A denoiser's loss defines its prior, and so is in that prior's file.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from xguard.nn.autoencoder import Codec
from xguard.nn.spectral import GaussianSmoother
from xguard.priors.autoregression import shifted
from xguard.priors.learned import LearnedPrior, Objective, normal_like
from xguard.priors.transport_step import WHOLE, Region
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
# A noisy record trains on forecasts of this many steps. A long one first spends the second figure's
# share of the budget on single steps, which are cheaper.
ROLLOUT, SINGLE_STEPS = 3, 0.7
SHORT_RECORD = 2**13  # A record with fewer frames than this is short.
SPREAD_SHARE = 0.25  # The spread's loss has this weight beside the mean's.
CROP, GPU_CROPS = 96, 2  # A crop has this side, or that multiple of it on a GPU.
CODE_NOISE = 0.05  # Codes are perturbed by this share of their standard deviation.


def masked(errors: Tensor, weights: Tensor | None) -> Tensor:
    """Weigh `errors`, which are of the last frames of some windows or of all their frames twice."""
    if weights is None:
        return errors
    return errors * weights.repeat(1, 2, 1)[:, -errors.shape[1] :]


def mean_squares(errors: Tensor, variables: int) -> Tensor:
    """Average the squares of `errors` (batch, frames, state), to (batch, variables)."""
    return _by_variable(errors.square(), variables)


def _by_variable(values: Tensor, variables: int) -> Tensor:
    return values.unflatten(-1, (variables, -1)).mean((1, 3))


def log_error(squares: Tensor) -> Tensor:
    """The log keeps gradients alive at high precision, and weighs variables alike."""
    return (squares.mean(0) + 1e-14).log().mean()


def _rollout(
    prior: LearnedPrior, windows: Tensor, phase: Tensor, data: TrainingData, region: Region
) -> tuple[Tensor, Tensor]:
    """Forecast the mean from the start of `windows`, and return its errors and first moments."""
    history, moments = windows[:, : prior.order], []
    for ahead in range(prior.order - windows.shape[1], 0):
        moments.append(prior.moments(history, data.earlier(phase, ahead + 1), region))
        history = shifted(history, moments[-1][:, 0])
    errors = torch.stack([own[:, 0] for own in moments], 1) - windows[:, prior.order :]
    return errors / prior.correction.error, moments[0]


def random_region(data: TrainingData, rng: np.random.Generator, side: int | None = None) -> Region:
    """Choose a crop of a large map, so that a training step costs the same on any grid."""
    side = (side or CROP) * (1 if data.device.type == "cpu" else GPU_CROPS)
    firsts = (int(rng.integers(max(1, size - side + 1))) for size in data.geometry.shape)
    rows, columns = (
        slice(first, first + side) if size > 1.2 * side else slice(None)
        for first, size in zip(firsts, data.geometry.shape, strict=True)
    )
    return rows, columns


class Loss(ABC):
    """What a network minimises, on a `batch` of windows, and how it is validated.

    `rmse` is the mean's recent error over the linear forecast's, and `used` the share of the budget
    that is spent. `seen` weighs the frames of a record with holes.
    """

    batch: int
    held_out_length: int
    validate_every = 25  # It is validated after this many steps, and later less often.
    largest_decay = 0.0  # A noisy record gets at most this weight decay.

    @abstractmethod
    def length(self, rmse: float, used: float) -> int:
        """Return the length of the windows that a call takes."""

    @abstractmethod
    def __call__(
        self,
        windows: Tensor,
        phase: Tensor,
        rmse: float,
        rng: np.random.Generator,
        seen: Tensor | None,
    ) -> tuple[Tensor, float | Tensor]:
        """Return the loss, and the `rmse` of this batch."""

    @abstractmethod
    def held_out(
        self, windows: Tensor, phase: Tensor, rng: np.random.Generator, seen: Tensor | None
    ) -> Tensor:
        """Return a positive error for each window and variable."""


class ObjectiveLoss(Loss):
    """The log of the squared errors that an `Objective` gives."""

    def __init__(self, objective: Objective, data: TrainingData) -> None:
        self.errors, self.variables = objective.errors, data.geometry.variables
        self.batch, self.held_out_length = data.batch // objective.copies, objective.length

    def length(self, rmse: float, used: float) -> int:
        return self.held_out_length

    def __call__(
        self,
        windows: Tensor,
        phase: Tensor,
        rmse: float,
        rng: np.random.Generator,
        seen: Tensor | None,
    ) -> tuple[Tensor, float]:
        return log_error(self.held_out(windows, phase, rng, seen)), rmse

    def held_out(
        self, windows: Tensor, phase: Tensor, rng: np.random.Generator, seen: Tensor | None
    ) -> Tensor:
        return mean_squares(masked(self.errors(windows, phase, rng), seen), self.variables)


class SquaredErrors(Loss):
    """The log of the squared error, with terms that depend on how predictable the record is.

    A noisy record tempts the network
    to learn its weather by heart, which forecasts of several steps expose. In a predictable one,
    small errors decide the forecast.
    """

    largest_decay = 0.3

    def __init__(self, prior: LearnedPrior, data: TrainingData) -> None:
        self.prior, self.data = prior, data
        self.batch, self.held_out_length = data.batch, prior.order + 1
        geometry = prior.geometry
        self.validate_every *= 4 if prior.regime else 1
        areas = geometry.areas() if prior.regime else torch.ones_like(geometry.points[:, 0])
        self.area = areas.sqrt().repeat(geometry.variables)
        self.error, self.active = prior.correction.error, prior.geometry.active.flatten()
        self.smoothers = [
            GaussianSmoother(prior.geometry, prior.truncation, width) for width in (0.5, 1, 2, 4)
        ]
        runs = (len(data.training().ends(prior.order + leads)) for leads in (ROLLOUT, 1))
        short = sum(data.record.block_lengths) < SHORT_RECORD
        self.rollout = ROLLOUT if 2 * next(runs) >= next(runs) else 1
        self.single_steps = 0 if short else SINGLE_STEPS

    def length(self, rmse: float, used: float) -> int:
        return self.prior.order + (
            self.rollout if rmse > NOISY and used >= self.single_steps else 1
        )

    def held_out(
        self, windows: Tensor, phase: Tensor, rng: np.random.Generator, seen: Tensor | None
    ) -> Tensor:
        """Return the variance that has the same likelihood as the errors, with their spread."""
        errors, moments = _rollout(self.prior, windows, phase, self.data, WHOLE)
        factor, variables = moments[:, 1:].prod(1, keepdim=True), self.prior.geometry.variables
        weights = masked((self.area * self.active).expand_as(errors), seen)
        level = _by_variable(weights**2 * factor.log(), variables)
        level = level / mean_squares(weights, variables).clamp_min(1e-30)
        return mean_squares(weights * errors / factor, variables) * (2 * level).exp()

    def relative_rmse(self) -> float:
        """Return the mean's held-out RMSE over the linear forecast's, averaged over variables."""
        prior, data, squares = self.prior, self.data, []
        for windows, phase in data.sweep(data.held_out, self.held_out_length, 24 * data.batch):
            means = prior.mean(windows[:, :-1], phase), prior.linear(windows[:, :-1])
            errors = self.area * (torch.stack(means) - windows[:, -1]) / self.error
            squares.append(errors.unflatten(2, prior.geometry.active.shape).square().mean(3))
        own, linear = map(log_error, torch.cat(squares, 1))
        return float(((own - linear) / 2).exp())

    def __call__(
        self,
        windows: Tensor,
        phase: Tensor,
        rmse: float,
        rng: np.random.Generator,
        seen: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Only the even rows get input noise, so the odd ones show the error of a clean step."""
        prior, geometry = self.prior, self.prior.geometry
        weights, order = torch.ones_like(windows[:, :1]), prior.order
        # The linear forecast that a noisy map leans on already damps what is disturbed.
        if rmse < NOISY or not prior.regime:
            windows[::2, :order], weights[::2] = self._perturbed(windows[::2, :order], rmse, rng)
        region = random_region(self.data, rng) if prior.regime else WHOLE
        inside = torch.zeros_like(geometry.active, dtype=torch.float32)
        inside.view(-1, *geometry.shape)[:, *region] = 1
        area = self.area * (inside / inside.mean().sqrt()).flatten()
        errors, moments = _rollout(prior, windows, phase, self.data, region)
        errors = masked(area * weights * errors, seen)
        # Smoothed errors count too, since those at large scales are the ones that last.
        smoothed = [smoother(errors) for smoother in self.smoothers] if rmse < PRECISE else []
        squares = [
            mean_squares(own, geometry.variables) for own in (*errors.split(1, 1), *smoothed)
        ]
        loss = log_error(torch.cat(squares, 1))
        if moments.shape[1] > 1:
            counted = masked((area * self.active).expand_as(errors), seen)[1::2, 0]
            misfit = spread_misfit(
                errors[1::2, 0].detach(), moments[1::2, 1], counted, geometry.variables
            )
            loss = loss + SPREAD_SHARE * misfit
        return loss, squares[0][1::2].detach().mean().sqrt()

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


def spread_misfit(errors: Tensor, factor: Tensor, weights: Tensor, variables: int) -> Tensor:
    """Return twice the negative log-likelihood of `errors` whose spread follows the `factor`.

    The size of the spread is left free, since Q has that. The errors have had their `weights`
    applied. All are (batch, state). The last term keeps the factor about one.
    """

    def mean(values: Tensor) -> Tensor:
        return values.unflatten(1, (variables, -1)).mean((0, 2))

    level = mean(weights**2 * factor.log()) / mean(weights**2).clamp_min(1e-30)
    return ((mean((errors / factor) ** 2) + 1e-14).log() + 2 * level + 0.1 * level**2).mean()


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

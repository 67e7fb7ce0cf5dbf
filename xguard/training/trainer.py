"""Train one network within a budget, keeping the weights that do best on held-out data."""

import math
import time
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
lazy from pytorch_optimizer import SOAP

from xguard.training.data import TrainingData
from xguard.training.losses import NOISY, Loss, log_error
from xguard.training.settings import Budget
from xguard.trees import to_device

LEARNING_RATE = 3e-3
WARM_UP = 50  # The learning rate rises over this many steps.
# Training stalls after this many steps without a gain, beyond the number that the last gain took.
PATIENCE = 600
DECAY_PASSES = 3.0  # Weight decay forgets a gradient over this many passes through a noisy record.
# Less than this share of the squared error is not worth leaving the Gaussian estimate for.
SMALLEST_GAIN = 1e-3


class Trainer:
    """Minimises a loss by SOAP, at a rate that decays to zero.

    What is validated, and kept, is a running average of the weights. Every batch depends only on
    `key` and the step, so a resumed run repeats an uninterrupted one, to rounding.
    """

    def __init__(
        self,
        network: nn.Module,
        loss: Loss,
        data: TrainingData,
        key: tuple[int, int],
    ) -> None:
        self.loss, self.data, self.key = loss, data, key
        self.weights = list(network.parameters())
        steps_per_pass = sum(data.record.block_lengths) / data.batch
        self.decay = min(loss.largest_decay, 1 / (LEARNING_RATE * DECAY_PASSES * steps_per_pass))
        self.optimiser = SOAP(
            self.weights,
            lr=LEARNING_RATE,
            betas=(0.95, 0.99),
            weight_decay=0,
            precondition_frequency=40,
            max_precondition_dim=512,
        )
        self.average, self.best = self._copy(), self._copy()
        self.untrained = self._held_out_squares()
        self.step, self.seconds = 0, 0.0
        self.rmse = 1.0  # This is a running mean over training windows without input noise.
        # Each point is a step, and the held-out log error after it.
        self.curve: list[tuple[int, float]] = []
        self.best_at = 0  # This is an index into the curve.

    @property
    def stalled(self) -> bool:
        return bool(self.curve) and self.curve[-1][0] >= 2 * self.curve[self.best_at][0] + PATIENCE

    @property
    def relative_error(self) -> float:
        """The best held-out RMSE, over that of the untrained network."""
        return math.exp((self.curve[self.best_at][1] - self.curve[0][1]) / 2) if self.curve else 1.0

    def run(self, budget: Budget, carry_on: Callable[[], bool]) -> None:
        """Train until the budget is spent, validation stalls, or `carry_on` says no."""
        if not self.curve:
            self.validate()
        while (used := budget.used(self.seconds, self.step)) < 1 and not self.stalled:
            began = time.perf_counter()
            self._update(LEARNING_RATE * min(1, (self.step + 1) / WARM_UP) * (1 - used), used)
            interval = min(max(self.loss.validate_every, self.step // 10), 1000)
            if self.step - self.curve[-1][0] >= interval:
                self.validate()
            self.seconds += time.perf_counter() - began
            if not carry_on():
                break

    def keep_best(self) -> None:
        if self.curve and self.curve[-1][0] < self.step:
            self.validate()
        self._assign(self.best)

    def _update(self, rate: float, used: float) -> None:
        rng = np.random.default_rng([*self.key, self.step + 1])
        self.optimiser.param_groups[0]["lr"] = rate
        self.optimiser.param_groups[0]["weight_decay"] = self.decay * (self.rmse > NOISY)
        self.optimiser.zero_grad()
        length = self.loss.length(self.rmse, used)
        windows, phase, seen = self.data.random(self.loss.batch, length, self.step, rng)
        with torch.enable_grad():
            loss, rmse = self.loss(windows, phase, self.rmse, rng, seen)
            loss.backward()
        if bool(nn.utils.clip_grad_norm_(self.weights, 1.0).isfinite()):
            self.optimiser.step()
            self.rmse += 0.1 * (float(rmse) - self.rmse)
        self.step += 1
        update_average = get_ema_multi_avg_fn(1 - max(0.01, 10 / (self.step + 9)))
        update_average(self.average, self.weights, self.step)

    def validate(self) -> None:
        current = self._copy()
        self._assign(self.average)
        squares = self._held_out_squares()
        self._assign(current)
        score = float(log_error(squares))
        self.curve.append((self.step, score))
        # The best of many tries gains a little by luck, so a gain must stand out from its noise.
        gains = ((self.untrained - squares) / (self.untrained.mean(0) + 1e-14)).mean(1)
        luck = 2 * float(gains.std()) / math.sqrt(len(gains)) if len(gains) >= 8 else math.inf
        if score < self.curve[self.best_at][1] and float(gains.mean()) > max(luck, SMALLEST_GAIN):
            self.best, self.best_at = deepcopy(self.average), len(self.curve) - 1

    @torch.no_grad()
    def _held_out_squares(self) -> Tensor:
        """Return the mean squared errors (windows, variables), always with the same noise."""
        rng = np.random.default_rng([*self.key, 0])
        data, squares = self.data, []
        chosen = data.held_out, self.loss.held_out_length, 24 * data.batch
        for batch, ends in zip(data.sweep(*chosen), data.batches(*chosen), strict=True):
            seen = data.weights(data.held_out, ends, self.loss.held_out_length)
            squares.append(self.loss.held_out(*batch, rng, seen))
        return torch.cat(squares)

    def _copy(self) -> list[Tensor]:
        return [weight.detach().clone() for weight in self.weights]

    @torch.no_grad()
    def _assign(self, values: list[Tensor]) -> None:
        for weight, value in zip(self.weights, values, strict=True):
            weight.copy_(value)

    def state(self) -> dict[str, Any]:
        """Take a snapshot of everything that `restore` needs."""
        return deepcopy(
            {
                "weights": self._copy(),
                "average": self.average,
                "best": self.best,
                "optimiser": [self.optimiser.state[weight] for weight in self.weights],
                "optimiser_step": self.optimiser.param_groups[0].get("step", 0),
                "step": self.step,
                "seconds": self.seconds,
                "rmse": self.rmse,
                "curve": self.curve,
                "best_at": self.best_at,
            }
        )

    def restore(self, state: dict[str, Any]) -> None:
        state = to_device(state, self.data.device, copy=True)
        self._assign(state["weights"])
        self.average, self.best = state["average"], state["best"]
        self.optimiser.state.update(zip(self.weights, state["optimiser"], strict=True))
        self.optimiser.param_groups[0]["step"] = state["optimiser_step"]
        self.step, self.seconds, self.best_at = state["step"], state["seconds"], state["best_at"]
        self.rmse = state["rmse"]
        self.curve = [(step, score) for step, score in state["curve"]]

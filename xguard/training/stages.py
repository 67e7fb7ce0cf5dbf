"""Train a prior's networks in turn, within one budget and with one checkpoint."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from xguard.nn.network import Architecture
from xguard.priors import storage
from xguard.priors.learned import Objective
from xguard.training.data import TrainingData
from xguard.training.losses import Loss, ObjectiveLoss
from xguard.training.settings import Budget, TrainingPlan
from xguard.training.trainer import Trainer
from xguard.trees import map_leaves

CHECKPOINT_SECONDS = 30
CALIBRATION_SHARE = 0.05  # This share of the minutes is kept for the work after training.
# These were learned from a network's results, and so are void once it trains further.
DEPENDENTS = {
    "autoencoder": ("latent base", "mean", "residual", "drift"),
    "mean": ("residual", "drift"),
}

Progress = Callable[[float, str, float], None]
"""A callback that takes the fraction spent, the stage, and its RMSE over the Gaussian's."""


class Stages:
    """The training of all of one prior's networks.

    `states` is all that a checkpoint holds, and `identity` names the run that it belongs to.
    """

    def __init__(self, plan: TrainingPlan, identity: dict[str, Any], progress: Progress) -> None:
        self.plan, self.identity, self.progress = plan, identity, progress
        self.shares, self.budget = plan.shares, plan.budget
        self.states: dict[str, Any] = {}
        if plan.checkpoint and plan.checkpoint.exists():
            self.states = read_checkpoint(plan.checkpoint, identity)
        self.report: dict[str, Any] = {}
        self.interrupted = False
        self.saved_at, self.trained_for = time.monotonic(), 0.0

    def _for_training(self) -> float:
        """Return the seconds of the budget that fitting the base and calibrating leave."""
        others = time.monotonic() - self.plan.began - self.trained_for
        return max(self.budget.seconds * (1 - CALIBRATION_SHARE) - others, self.budget.seconds / 4)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Ctrl-C ends training after the current step, never within it. A second one aborts."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def request_stop(*_: object) -> None:
            if self.interrupted:
                raise KeyboardInterrupt
            self.interrupted = True

        previous = signal.signal(signal.SIGINT, request_stop)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    def train_objective(self, name: str, objective: Objective, data: TrainingData) -> None:
        if objective.prepare:
            batches = data.sweep(data.training(), objective.length, 64 * data.batch)
            objective.prepare(windows for windows, _ in batches)
        self.train(name, objective.network, ObjectiveLoss(objective, data), data)

    def train(self, name: str, network: nn.Module, loss: Loss, data: TrainingData) -> None:
        """Train the network `name` for its share of what is left, and keep its best weights."""
        names, own_steps = list(self.shares), self.plan.own_steps
        key = (self.plan.seed, names.index(name))
        trainer = Trainer(network, loss, data, key)
        if name in self.states:
            trainer.restore(self.states[name])
        seconds = sum(stage["seconds"] for stage in self.report.values())
        steps = sum(stage["steps"] for stage in self.report.values())
        own, shares = Budget(0, 0), own_steps or self.shares
        if shares[name]:
            share = shares[name] / sum(shares[later] for later in names[key[1] :])
            most = own_steps.get(name, share * (self.budget.steps - steps))
            own = Budget(share * (self._for_training() - seconds), most)

        def save() -> None:
            for dependent in DEPENDENTS.get(name, ()):
                self.states.pop(dependent, None)
            self.states[name], self.saved_at = trainer.state(), time.monotonic()
            if self.plan.checkpoint:
                write_checkpoint(self.plan.checkpoint, self.identity, self.states)

        def carry_on() -> bool:
            used = self.budget.used(seconds + trainer.seconds, steps + trainer.step)
            self.progress(used, name, trainer.relative_error)
            if time.monotonic() - self.saved_at > CHECKPOINT_SECONDS:
                save()
            return not self.interrupted

        resumed_at, before = trainer.step, trainer.seconds
        if not self.interrupted:
            trainer.run(own, carry_on)
        self.trained_for += trainer.seconds - before
        if trainer.step > resumed_at:
            save()
        trainer.keep_best()
        self.report[name] = {
            "steps": trainer.step,
            "seconds": trainer.seconds,
            "relative_error": trainer.relative_error,
            "curve": trainer.curve,
        }


def write_checkpoint(path: Path, identity: dict[str, Any], states: dict[str, Any]) -> None:
    """Write `states`, a nest of dicts, lists, numbers and tensors, for the run `identity`."""
    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor) -> dict[str, str]:
        tensors[name := str(len(tensors))] = tensor
        return {"tensor": name}

    header = {"identity": identity, "states": map_leaves(set_aside, states, torch.is_tensor)}
    storage.write(path, "checkpoint", header, tensors)


def read_checkpoint(path: Path, identity: dict[str, Any]) -> dict[str, Any]:
    """Read the states that were written, provided that they belong to this run."""
    header, tensors = storage.read(path, "checkpoint")
    theirs = _current(header["identity"])
    if differing := [key for key in identity | theirs if identity.get(key) != theirs.get(key)]:
        raise ValueError(
            f"The checkpoint {path} is from a run with other {' and '.join(differing)}. Repeat "
            "that run's call, or give a new checkpoint= path."
        )

    return map_leaves(
        lambda node: tensors[node["tensor"]],
        header["states"],
        lambda node: isinstance(node, dict) and "tensor" in node,
    )


def checkpoint_identity(path: Path) -> dict[str, Any]:
    """Describe the run that wrote `path`."""
    return _current(storage.read(path, "checkpoint")[0]["identity"])


def _current(identity: dict[str, Any]) -> dict[str, Any]:
    """Migrate an identity. Up to version 3, a map was not transported."""
    kind = identity.get("kind", "diffusion")
    architecture = Architecture.from_header(identity["architecture"], kind).header()
    return {"transport": False} | identity | {"architecture": architecture}

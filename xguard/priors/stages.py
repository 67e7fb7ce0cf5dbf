"""Train a prior's networks in turn, within one budget and with one checkpoint."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from xguard.priors.checkpoint import read_checkpoint, write_checkpoint
from xguard.priors.feed import Feed
from xguard.priors.objectives import MeanTraining
from xguard.priors.plan import Budget, Plan, shares_of
from xguard.priors.trainer import Objective, Trainer

CHECKPOINT_SECONDS = 30
# What is void once a network trains further, since it was learned from that network's results.
DEPENDENTS = {
    "autoencoder": ("latent base", "mean", "residual", "drift"),
    "mean": ("residual", "drift"),
}

Progress = Callable[[float, str, float], None]
"""Told the fraction of the budget spent, the stage, and its held-out RMSE over the Gaussian's."""


class Stages:
    """`states` is all that a checkpoint holds, and `identity` names the run that it belongs to."""

    def __init__(self, plan: Plan, identity: dict[str, Any], progress: Progress) -> None:
        self.plan, self.identity, self.progress = plan, identity, progress
        self.shares, self.budget = shares_of(plan.kind, plan.latent), plan.budget
        self.states: dict[str, Any] = {}
        if plan.checkpoint and plan.checkpoint.exists():
            self.states = read_checkpoint(plan.checkpoint, identity)
        self.report: dict[str, Any] = {}
        self.interrupted = False
        self.saved_at = time.monotonic()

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

    def train(
        self,
        name: str,
        network: nn.Module,
        objective: Objective,
        feed: Feed,
        length: int,
        mean: MeanTraining | None = None,
    ) -> None:
        names, own_steps = list(self.shares), self.plan.own_steps
        key = (self.plan.seed, names.index(name))
        trainer = Trainer(
            network,
            objective,
            feed,
            batch=feed.batch // 2 if name == "joint" else feed.batch,  # it pairs them
            length=length,
            variables=feed.geometry.variables,
            key=key,
            mean=mean,
        )
        if name in self.states:
            trainer.restore(self.states[name])
        seconds = sum(stage["seconds"] for stage in self.report.values())
        steps = sum(stage["steps"] for stage in self.report.values())
        own, shares = Budget(0, 0), own_steps or self.shares
        if shares[name]:
            share = shares[name] / sum(shares[later] for later in names[key[1] :])
            most = own_steps.get(name, share * (self.budget.steps - steps))
            own = Budget(share * (self.budget.seconds - seconds), most)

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

        resumed_at = trainer.step
        if not self.interrupted:
            trainer.run(own, carry_on)
        if trainer.step > resumed_at:
            save()
        trainer.keep_best()
        self.report[name] = {
            "steps": trainer.step,
            "seconds": trainer.seconds,
            "relative_error": trainer.relative_error,
            "curve": trainer.curve,
        }

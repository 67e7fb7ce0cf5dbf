"""Fit a diffusion prior: the Gaussian base, then its three networks in turn."""

import hashlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from xguard.priors import calibration, storage
from xguard.priors.band import sufficient_shape
from xguard.priors.checkpoint import read_checkpoint, write_checkpoint
from xguard.priors.diffusion import SHARES, Architecture, DiffusionPrior
from xguard.priors.feed import Feed, spread
from xguard.priors.frames import Record, affordable
from xguard.priors.gaussian import Layout, fit_gaussian
from xguard.priors.objectives import MeanTraining, joint_error, mean_error, residual_error
from xguard.priors.symmetry import Mirror
from xguard.priors.trainer import Budget, Objective, Trainer

CHECKPOINT_SECONDS = 30

Progress = Callable[[float, str, float], None]
"""Told the fraction of the budget spent, the stage, and its held-out RMSE over the Gaussian's."""


@torch.no_grad()
def fit_diffusion(
    record: Record,
    layout: Layout,
    *,
    order: int | None,
    architecture: Architecture,
    mirrors: Sequence[Mirror],
    budget: Budget,
    own_steps: Mapping[str, int],
    seed: int,
    device: torch.device,
    checkpoint: Path | None,
    progress: Progress,
) -> tuple[DiffusionPrior, dict[str, Any]]:
    """The prior, on the CPU, and a report. Ctrl-C ends training and keeps the best so far.

    `own_steps`, unless empty, holds each network's steps, in place of a share of the budget's.
    """
    # The base is the one that kind="gaussian" fits, so networks that gain nothing lose nothing.
    frames = record.read(affordable(record, range(len(record.block_lengths))))
    identity = {
        "data": hashlib.sha256(frames.values.numpy().data).hexdigest(),
        "history": order,
        "periodic": list(layout.periodic),
        "architecture": asdict(architecture),
        "symmetries": [storage.digest({}, asdict(mirror)) for mirror in mirrors],
        "seed": seed,
    }
    given = {"forcing": frames.drivers, "static": layout.static}
    identity |= {k: storage.digest({}, {k: v}) for k, v in given.items() if v is not None}
    if checkpoint and checkpoint.exists():
        states = read_checkpoint(checkpoint, identity)
    else:
        # The networks correct this very base, so a checkpoint keeps it instead of refitting it.
        fitted = fit_gaussian(frames, layout, order)
        states = {"base": {"header": storage.describe(fitted), "tensors": fitted.state_dict()}}
    base = storage.rebuild_gaussian(**states["base"])
    del frames
    if not all(mirror.keeps(base.climatology) for mirror in mirrors):
        raise ValueError(
            "The record lacks a symmetry that was declared: in the mirror, its mean or its domain "
            "is another. Check which variables are odd=, or leave the symmetry out."
        )
    points = 2**12 if device.type == "cpu" else 2**17
    batch = min(max(points // base.geometry.cells, 4), 128)
    feed = Feed(record, base, device, batch, mirrors)
    longest = max(base.order + 1, architecture.window)
    if not (len(feed.held_out.ends(longest)) and len(feed.training().ends(longest))):
        raise ValueError(
            f"The record is too short for a diffusion prior: its {sum(record.block_lengths)} "
            f"frames leave no run of {longest} complete ones both to train and to validate on. "
            'Give a longer record, or use kind="gaussian".'
        )

    probe = feed.training().values[spread(torch.arange(len(feed.training())), 16 * batch)]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed ^ (seed >> 32))
        prior = DiffusionPrior(base, architecture, sufficient_shape(probe, base.geometry))
    prior.to(device)
    calibration.measure_scales(prior, feed)

    def save() -> None:
        if checkpoint:
            write_checkpoint(checkpoint, identity, states)

    stages = _Stages(feed, base.geometry.variables, budget, own_steps, seed, states, save, progress)
    with stages.interruptible():
        stages.train(
            "mean",
            prior.correction,
            partial(mean_error, prior),
            prior.order + 1,
            MeanTraining(prior, feed),
        )
        optimism = torch.ones_like(prior.deviation)
        gained = stages.report["mean"]["relative_error"] < 1
        stages.report["mean"]["weight"] = calibration.weigh_correction(prior, feed) if gained else 0
        if stages.report["mean"]["weight"]:  # or else the base's covariance holds
            optimism = calibration.fit_residual_covariance(prior, feed)
        stages.train("residual", prior.residual, partial(residual_error, prior), prior.order + 1)
        stages.train("joint", prior.joint, partial(joint_error, prior), prior.window)

        calibration.calibrate(prior, feed, optimism, stages.report["residual"]["relative_error"])
    report = {"seed": seed, "interrupted": stages.interrupted, "stages": stages.report}
    return prior.cpu().requires_grad_(False), report


class _Stages:
    """Shares the budget between the networks, and keeps their `states` current for `write`."""

    def __init__(
        self,
        feed: Feed,
        variables: int,
        budget: Budget,
        own_steps: Mapping[str, int],
        seed: int,
        states: dict[str, Any],
        write: Callable[[], None],
        progress: Progress,
    ) -> None:
        self.feed, self.budget, self.seed, self.progress = feed, budget, seed, progress
        self.variables, self.states, self.write = variables, states, write
        self.own_steps = own_steps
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
        length: int,
        mean: MeanTraining | None = None,
    ) -> None:
        names = list(SHARES)
        key = (self.seed, names.index(name))
        trainer = Trainer(
            network,
            objective,
            self.feed,
            batch=self.feed.batch // 2 if name == "joint" else self.feed.batch,  # it pairs them
            length=length,
            variables=self.variables,
            key=key,
            mean=mean,
        )
        if name in self.states:
            trainer.restore(self.states[name])
        seconds = sum(stage["seconds"] for stage in self.report.values())
        steps = sum(stage["steps"] for stage in self.report.values())
        own, shares = Budget(0, 0), self.own_steps or SHARES
        if shares[name]:
            share = shares[name] / sum(shares[later] for later in names[key[1] :])
            most = self.own_steps.get(name, share * (self.budget.steps - steps))
            own = Budget(share * (self.budget.seconds - seconds), most)

        def save() -> None:
            if name == "mean":  # the residual is about the mean, so its training is now void
                self.states.pop("residual", None)
            self.states[name], self.saved_at = trainer.state(), time.monotonic()
            self.write()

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

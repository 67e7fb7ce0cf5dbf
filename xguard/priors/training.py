"""Fit a learned prior: the Gaussian base, and then its networks in turn."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from xguard.priors import calibration, storage
from xguard.priors.autoencoder import Autoencoder, Codec, Latent
from xguard.priors.band import sufficient_shape
from xguard.priors.corrected import CorrectedPrior
from xguard.priors.diffusion import DiffusionPrior
from xguard.priors.feed import Feed, spread
from xguard.priors.follmer import InterpolantPrior
from xguard.priors.frames import Frames, Record, affordable
from xguard.priors.gaussian import GaussianPrior, Layout, fit_gaussian
from xguard.priors.latent import EncodedRecord, LatentPrior
from xguard.priors.objectives import (
    MeanTraining,
    drift_error,
    joint_error,
    mean_error,
    reconstruction_error,
    residual_error,
)
from xguard.priors.plan import Plan
from xguard.priors.prior import Prior
from xguard.priors.stages import Progress, Stages


@torch.no_grad()
def fit_learned(
    record: Record, layout: Layout, plan: Plan, progress: Progress
) -> tuple[Prior, dict[str, Any]]:
    """The prior, on the CPU, and a report. Ctrl-C ends training and keeps the best so far."""
    # The base is the one that kind="gaussian" fits, so networks that gain nothing lose nothing.
    frames = _sample(record)
    stages = Stages(plan, _identity(frames, layout, plan), progress)
    base = _base(stages, "base", partial(fit_gaussian, frames, layout, plan.order))
    del frames
    if not all(mirror.keeps(base.climatology) for mirror in plan.mirrors):
        raise ValueError(
            "The record lacks a symmetry that was declared: in the mirror, its mean or its domain "
            "is another. Check which variables are odd=, or leave the symmetry out."
        )
    feed = _feed(record, base, plan)
    with stages.interruptible():
        prior = (
            _latent(base, feed, layout, stages) if plan.latent else _corrected(base, feed, stages)
        )
    report = {"seed": plan.seed, "interrupted": stages.interrupted, "stages": stages.report}
    return prior.cpu().requires_grad_(False), report


def _sample(record: Record) -> Frames:
    return record.read(affordable(record, range(len(record.block_lengths))))


def _identity(frames: Frames, layout: Layout, plan: Plan) -> dict[str, Any]:
    identity: dict[str, Any] = {
        "data": hashlib.sha256(frames.values.numpy().data).hexdigest(),
        "history": plan.order,
        "periodic": list(layout.periodic),
        "architecture": asdict(plan.architecture),
        "symmetries": [storage.digest({}, asdict(mirror)) for mirror in plan.mirrors],
        "seed": plan.seed,
    }
    given = {"forcing": frames.drivers, "static": layout.static}
    identity |= {k: storage.digest({}, {k: v}) for k, v in given.items() if v is not None}
    if plan.kind != "diffusion":
        identity |= {"kind": plan.kind, "interpolant": plan.interpolant.terms}
    if isinstance(plan.latent, Latent):
        identity["latent"] = asdict(plan.latent)
    elif plan.latent:
        identity["latent"] = storage.digest({}, plan.latent.module.state_dict())
    return identity


def _base(stages: Stages, name: str, fit: Callable[[], GaussianPrior]) -> GaussianPrior:
    """The networks correct this very base, so a checkpoint keeps it instead of refitting it."""
    if name not in stages.states:
        fitted = fit()
        stages.states[name] = {"header": storage.describe(fitted), "tensors": fitted.state_dict()}
    return storage.rebuild_gaussian(**stages.states[name])


def _feed(record: Record, base: GaussianPrior, plan: Plan) -> Feed:
    points = 2**12 if plan.device.type == "cpu" else 2**17
    batch = min(max(points // base.geometry.cells, 4), 128)
    feed = Feed(record, base, plan.device, batch, plan.mirrors)
    joint = plan.kind == "diffusion" and not plan.latent
    longest = max(base.order + 1, plan.architecture.window * joint)
    if not (len(feed.held_out.ends(longest)) and len(feed.training().ends(longest))):
        raise ValueError(
            f"The record is too short to train networks on: its {sum(record.block_lengths)} "
            f"frames leave no run of {longest} complete ones both to train and to validate on. "
            'Give a longer record, or use kind="gaussian".'
        )
    return feed


def _probe(feed: Feed, batches: int) -> torch.Tensor:
    return feed.training().values[spread(torch.arange(len(feed.training())), batches * feed.batch)]


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed ^ (seed >> 32))
        yield


def _corrected(base: GaussianPrior, feed: Feed, stages: Stages) -> CorrectedPrior:
    plan, length = stages.plan, base.order + 1
    parts = base, plan.architecture, sufficient_shape(_probe(feed, 16), base.geometry)
    with _seeded(plan.seed):
        diffuses = plan.kind == "diffusion"
        prior = DiffusionPrior(*parts) if diffuses else InterpolantPrior(*parts, plan.interpolant)
    prior.to(plan.device)
    calibration.measure_scales(prior, feed)

    mean = MeanTraining(prior, feed)
    stages.train("mean", prior.correction, partial(mean_error, prior), feed, length, mean)
    optimism = torch.ones_like(prior.deviation)
    gained = stages.report["mean"]["relative_error"] < 1
    stages.report["mean"]["weight"] = calibration.weigh_correction(prior, feed) if gained else 0
    if stages.report["mean"]["weight"]:  # or else the base's covariance holds
        optimism = calibration.fit_residual_covariance(prior, feed)

    if isinstance(prior, InterpolantPrior):
        stages.train(name := "drift", prior.residual, partial(drift_error, prior), feed, length)
    else:
        stages.train(
            name := "residual", prior.residual, partial(residual_error, prior), feed, length
        )
    if isinstance(prior, DiffusionPrior) and "joint" in stages.shares:
        calibration.measure_window(prior, feed)
        stages.train("joint", prior.joint, partial(joint_error, prior), feed, prior.window)
    if stages.report["mean"]["weight"]:
        calibration.limit_correction(prior, feed)
    calibration.calibrate(prior, feed, optimism, stages.report[name]["relative_error"])
    return prior


def _latent(base: GaussianPrior, feed: Feed, layout: Layout, stages: Stages) -> LatentPrior:
    plan, codec = stages.plan, _codec(base, feed, stages)
    codes = EncodedRecord(feed, codec)

    def fit() -> GaussianPrior:
        return fit_gaussian(_sample(codes), codes.layout(layout), plan.order)

    inner: Prior
    inner = inner_base = _base(stages, "latent base", fit)
    if plan.kind != "gaussian":
        inner = _corrected(inner_base, _feed(codes, inner_base, plan), stages)
    lost = calibration.fit_loss(codec, base, feed)
    prior = LatentPrior(base, codec, inner, lost, feed.pace).to(plan.device)
    optimism = calibration.fit_residual_covariance(prior, feed)
    prior.set_covariance(prior.covariance.scaled(optimism))
    return prior


def _codec(base: GaussianPrior, feed: Feed, stages: Stages) -> Codec:
    plan = stages.plan
    if not isinstance(plan.latent, Latent):
        assert plan.latent is not None
        return plan.latent.on(base.to(plan.device)).to(plan.device)
    with _seeded(plan.seed):
        codec = Autoencoder(base, plan.latent)
    codec.measure(_probe(feed, 64))
    stages.train(
        "autoencoder", codec.to(plan.device), partial(reconstruction_error, codec), feed, 1
    )
    return codec

"""Fit a prior: the Gaussian base, then any autoencoder, then the prior's networks in turn."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, cast

import torch

from xguard.nn.autoencoder import Autoencoder, Codec, Latent
from xguard.nn.spectral import sufficient_shape
from xguard.priors import storage
from xguard.priors.base import PRIORS, Prior
from xguard.priors.climatology import Climatology
from xguard.priors.frames import Frames, Record, affordable, remaining
from xguard.priors.gaussian import GaussianPrior, Layout, fit_gaussian
from xguard.priors.hybrid import ErrorNetwork, HybridPrior
from xguard.priors.latent import LatentPrior, UserCodec
from xguard.priors.learned import LearnedPrior, Objective
from xguard.priors.tapering import fit_covariance
from xguard.priors.transport_step import TransportStep
from xguard.training import calibration
from xguard.training.data import EncodedRecord, HeldRecord, TrainingData, batch_size, evenly_spaced
from xguard.training.losses import SquaredErrors, reconstruction_error
from xguard.training.scored_rollouts import ScoredRollouts, hold_out_wet_and_dry, regime_of
from xguard.training.settings import TrainingPlan
from xguard.training.stages import Progress, Stages


def fit_untrained(record: Record, layout: Layout, kind: str, order: int | None) -> Prior:
    """Fit a kind of prior that has no network, such as the Gaussian one."""
    return PRIORS[kind].on_base(
        fit_gaussian(_sample(record), layout, order, partial(remaining, record))
    )


@torch.no_grad()
def fit_learned(
    record: Record, layout: Layout, plan: TrainingPlan, progress: Progress
) -> tuple[Prior, dict[str, Any]]:
    """Train a prior, and return it on the CPU with a report. Ctrl-C keeps the best so far."""
    # The base is the one that kind="gaussian" fits, so networks that gain nothing lose nothing.
    frames = _sample(record)
    stages = Stages(plan, _identity(frames, layout, plan), progress)
    base = _base(
        stages,
        "base",
        partial(fit_gaussian, frames, layout, plan.order, partial(remaining, record)),
    )
    del frames
    if not all(mirror.keeps(base.climatology) for mirror in plan.mirrors):
        raise ValueError(
            "The record lacks a symmetry that was declared: in the mirror, its mean or its domain "
            "is another. Check which variables are odd=, or leave the symmetry out."
        )
    data = _training_data(record, base, plan)
    with stages.interruptible():
        prior = _latent(base, data, layout, stages) if plan.latent else _trained(base, data, stages)
    report = {"seed": plan.seed, "interrupted": stages.interrupted, "stages": stages.report}
    return prior.cpu().requires_grad_(False), report


@torch.no_grad()
def fit_error_network(
    prior: HybridPrior, cases: Frames, layout: Layout, plan: TrainingPlan, progress: Progress
) -> tuple[Prior, dict[str, Any]]:
    """Train a network on what the linear correction of the user's model leaves in its `cases`."""
    stages, geometry = Stages(plan, _identity(cases, layout, plan), progress), prior.geometry
    stages.shares = {"mean": 1.0}
    # The cases are anomalies already, so the data are given a climate that leaves them alone.
    plain = GaussianPrior.on_base(prior.base)
    ones = torch.ones(1, geometry.size).double()
    plain.climatology = Climatology(0 * ones[None], ones)
    data = _training_data(HeldRecord(cases), plain, plan)
    with _seeded(plan.seed):
        network = ErrorNetwork(prior.base, plan.architecture)
    runs = cases.values.unflatten(0, (-1, 3))

    def size(values: torch.Tensor) -> torch.Tensor:
        squares = values.square().mean(0).view(geometry.active.shape)
        mean = squares.sum(1, keepdim=True) / geometry.active.sum(1, keepdim=True).clamp_min(1)
        return mean.sqrt().clamp_min(1e-12).expand_as(squares).flatten()

    network.change, network.error = size(runs[:, 1] - runs[:, 0]), size(runs[:, 2])

    def errors(windows: torch.Tensor, phase: torch.Tensor, _: object = None) -> torch.Tensor:
        return ((windows[:, 2] - network(windows[:, :2], phase)) / network.error)[:, None]

    with stages.interruptible():
        stages.train_objective("mean", Objective(network.to(plan.device), errors, 3), data)
    if stages.report["mean"]["relative_error"] < 1:
        left, held = (
            torch.cat(
                [errors(*batch)[:, 0] * network.error for batch in data.sweep(own, 3, len(own))]
            ).cpu()
            for own in (data.training(), data.held_out)
        )
        fold, widened = data.training().fold[2::3], left * (size(held) / size(left)).clamp_min(1)
        prior.covariance = fit_covariance(
            widened, fold, geometry, stationary=prior.base.homogeneous
        )
        prior.network = network
    report = {"seed": plan.seed, "interrupted": stages.interrupted, "stages": stages.report}
    return prior.cpu().requires_grad_(False), report


def _sample(record: Record) -> Frames:
    return record.read(affordable(record, range(len(record.block_lengths))))


def _identity(frames: Frames, layout: Layout, plan: TrainingPlan) -> dict[str, Any]:
    """Describe the run, so that no checkpoint is resumed with other data or settings."""
    identity: dict[str, Any] = {
        "data": hashlib.sha256(frames.values.numpy().data).hexdigest(),
        "history": plan.order,
        "periodic": list(layout.periodic),
        "architecture": plan.architecture.header(),
        "symmetries": [storage.digest({}, asdict(mirror)) for mirror in plan.mirrors],
        "seed": plan.seed,
        "transport": plan.transport,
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
    """Fit a Gaussian base, or take the checkpoint's, since the networks correct that very one."""
    if name not in stages.states:
        fitted = fit()
        stages.states[name] = {"header": fitted.header(), "tensors": fitted.state_dict()}
    return GaussianPrior.restore(**stages.states[name])


def _training_data(record: Record, base: GaussianPrior, plan: TrainingPlan) -> TrainingData:
    batch = batch_size(
        base.geometry.cells, plan.device, on_map=plan.transports(base.geometry.shape)
    )
    # Neither codes nor mirror images have a forcing that goes with them.
    forced = plan.transport and not (plan.latent or plan.mirrors)
    data = TrainingData(record, base, plan.device, batch, plan.mirrors, forced=forced)
    longest = max(base.order + 1, (plan.architecture.window or 0) * ("joint" in plan.shares))
    if not (len(data.held_out.ends(longest)) and len(data.training().ends(longest))):
        raise ValueError(
            f"The record is too short to train networks on: its {sum(record.block_lengths)} "
            f"frames leave no run of {longest} complete ones both to train and to validate on. "
            'Give a longer record, or use kind="gaussian".'
        )
    return data


def _probe(data: TrainingData, batches: int) -> torch.Tensor:
    return data.training().values[
        evenly_spaced(torch.arange(len(data.training())), batches * data.batch)
    ]


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed ^ (seed >> 32))
        yield


def _trained(base: GaussianPrior, data: TrainingData, stages: Stages) -> LearnedPrior:
    """Train the mean, fit Q to what it leaves, train the denoisers, and calibrate."""
    plan, geometry = stages.plan, base.geometry
    design: dict[str, Any] = {"architecture": plan.architecture, "interpolant": plan.interpolant}
    design["drivers"] = data.drivers
    if plan.transports(geometry.shape):
        design |= {"regime": regime_of(base.to(plan.device), data), "coarse_shape": geometry.shape}
    else:
        design |= {"regime": None, "coarse_shape": sufficient_shape(_probe(data, 16), geometry)}
    with _seeded(plan.seed):
        prior = cast(LearnedPrior, PRIORS[plan.kind].on_base(base.cpu(), **design))
    calibration.measure_scales(prior.to(plan.device), data)
    if prior.intermittent:
        return _trained_intermittent(prior, data, stages)

    stages.train("mean", prior.correction, loss := SquaredErrors(prior, data), data)
    report = stages.report["mean"]
    calibration.find_conserved(prior, data)
    gained = report["relative_error"] < 1
    if gained and prior.regime:  # Its validation also counted the gain from the spread.
        report["relative_error"] = loss.relative_rmse()
    report["weight"] = weight = calibration.weigh_correction(prior, data, report["relative_error"])
    spreads = calibration.weigh_spread(prior, data, gained=gained)
    # If the network adds nothing, the base's covariance holds.
    ratio = (
        calibration.fit_residual_covariance(prior, data)
        if weight or spreads
        else torch.ones_like(prior.deviation)
    )

    objectives = {k: v for k, v in prior.objectives().items() if k in stages.shares}
    for name, objective in objectives.items():
        stages.train_objective(name, objective, data)
    if weight:
        calibration.limit_correction(prior, data)
    denoiser = stages.report[next(iter(objectives))]
    calibration.calibrate(prior, data, ratio, denoiser["relative_error"])
    return prior


def _trained_intermittent(prior: LearnedPrior, data: TrainingData, stages: Stages) -> LearnedPrior:
    """Train by a score of the whole law, which leaves nothing for a residual's denoiser."""
    stages.shares = {k: v for k, v in stages.shares.items() if k not in ("residual", "drift")}
    hold_out_wet_and_dry(step := cast(TransportStep, prior.correction), data)
    loss = ScoredRollouts(prior, data)
    stages.train("mean", prior.correction, loss, data)
    ratio = loss.calibrate()
    stages.report["mean"] |= {"relative_error": min(ratio, 1), "score": "CRPS"}
    if not ratio < 1:
        step.weight = step.spread_weight = 0.0
    if "joint" in stages.shares:
        stages.train_objective("joint", prior.objectives()["joint"], data)
    return prior


def _latent(base: GaussianPrior, data: TrainingData, layout: Layout, stages: Stages) -> LatentPrior:
    plan, codec = stages.plan, _codec(base, data, stages)
    codes = EncodedRecord(data, codec)

    def fit() -> GaussianPrior:
        return fit_gaussian(_sample(codes), codes.layout(layout), plan.order)

    inner_base, kind = _base(stages, "latent base", fit), PRIORS[plan.kind]
    inner = (
        _trained(inner_base, _training_data(codes, inner_base, plan), stages)
        if kind.networks
        else kind.on_base(inner_base)
    )
    lost = calibration.fit_loss(codec, base, data)
    prior = LatentPrior(base, codec, inner, lost, data.pace).to(plan.device)
    held_out_ratio = calibration.fit_residual_covariance(prior, data)
    prior.set_covariance(prior.covariance.scaled(held_out_ratio))
    return prior


def _codec(base: GaussianPrior, data: TrainingData, stages: Stages) -> Codec:
    """Wrap the user's autoencoder, or train one."""
    plan = stages.plan
    if not isinstance(plan.latent, Latent):
        assert plan.latent is not None
        return UserCodec(base.to(plan.device), plan.latent).to(plan.device)
    with _seeded(plan.seed):
        codec = Autoencoder(base.geometry, plan.latent)
    codec.measure(_probe(data, 64))
    errors = partial(reconstruction_error, codec.to(plan.device))
    stages.train_objective("autoencoder", Objective(codec, errors, 1), data)
    return codec

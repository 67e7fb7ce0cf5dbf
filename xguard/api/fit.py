"""Learn a prior from a gridded record."""

import datetime as dt
import math
import os
import time
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from torch import nn

from xguard.api.inputs import open_record, untrained_model
from xguard.api.own_model import hybrid_prior
from xguard.arguments import chosen_seed, instance_of, one_of, positive_number, refuse, whole_number
from xguard.dynamics import Dynamics
from xguard.execution.allocator import reusing_memory
from xguard.execution.devices import check_device, choose_device, precision
from xguard.execution.progress import training_bar
from xguard.grid.gridded import Gridded
from xguard.model import Model
from xguard.nn.autoencoder import Latent
from xguard.nn.network import USUAL_WINDOW, Architecture
from xguard.priors.base import PRIORS
from xguard.priors.interpolant import Interpolant
from xguard.summary import announce
from xguard.training.pipeline import fit_error_network, fit_learned
from xguard.training.record import Bounds
from xguard.training.settings import Budget, TrainingPlan, autoencoder_of, shares_of, step_budget
from xguard.training.stages import checkpoint_identity
from xguard.training.symmetry import Reflection, mirrors_of

DEFAULT_MINUTES = 10
SECONDS_PER_STEP = 0.05  # A budget in steps is taken to be worth this, when networks are sized.


def fit(
    ds: xr.Dataset | xr.DataArray,
    kind: str = "diffusion",
    *,
    minutes: float | None = None,
    steps: int | Mapping[str, int] | None = None,
    periodic: Hashable | Sequence[Hashable] = (),
    symmetries: Reflection | Sequence[Reflection] = (),
    forcing: Hashable | Sequence[Hashable] = (),
    bounds: Bounds | None = None,
    history: int | None = None,
    lag: int | str | dt.timedelta | np.timedelta64 = 1,
    architecture: Architecture | None = None,
    interpolant: Interpolant | None = None,
    latent: bool | Latent | nn.Module | None = None,
    dynamics: Dynamics | None = None,
    seed: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    device: str | None = None,
) -> Model:
    """Fit a prior to the record `ds`, which may be dask-backed and larger than memory.

    Args:
        kind: "gaussian" takes seconds. "diffusion" and "interpolant" train networks on top of that,
            and keep the weights that do best on held-out time. Ctrl-C returns the best so far.
        minutes: The budget of the whole fit; 10 if `steps` is not given either. Training ends
            sooner once the held-out error stops falling.
        steps: A budget in optimiser steps, which unlike `minutes` gives repeatable weights. A
            mapping gives each network its own: "mean", then "drift" for an interpolant, or
            "residual" and (for GUARD's methods) "joint" for a diffusion prior; and "autoencoder".
            One that is left out is not trained.
        periodic: Dimensions that wrap. A global longitude is recognised.
        symmetries: Mirror images that the networks also train on, as `Reflection("x", odd="u")`.
        forcing: Variables of `ds` that are known, not sampled: static fields such as height, and
            fields or series that vary in time. Later calls need those that vary for their period.
        bounds: Limits by variable, as in {"snow": (0, None)}. By default zero, and one or 100, are
            limits where the record keeps to them and the attributes or the values show that.
        history: Frames that a step depends on; cross-validated by default. Give 1 where one frame
            is the whole state of a deterministic system.
        lag: The model's step, as a number of the record's steps or a duration. All pairs of frames
            that far apart are learned from.
        architecture: The kind and size of the networks; chosen by default.
        interpolant: The coefficients α, β and σ, for that kind.
        latent: Model the codes of an autoencoder. True or an `xguard.Latent` trains one. Or give a
            torch module with encode() and decode() for `(batch, fields, *space)`, in their units.
        dynamics: Your own forecast model. The prior's mean is then its step plus a correction,
            which is linear for kind="gaussian", and its noise is what the correction leaves.
        seed: Sets the first weights and the order of the data. None draws one and records it.
        checkpoint: A file that receives the state of training every half minute. If it exists,
            training resumes from it, and the budget includes what was spent before.
        device: Where to train; CUDA if there is one.
    """
    one_of("kind", kind, [name for name in PRIORS if name not in ("latent", "hybrid")])
    if dynamics is not None:
        others = {"forcing": forcing, "symmetries": symmetries, "latent": latent, "lag": lag != 1}
        _require_correctable(ds, kind, dynamics, others | {"history": history not in (None, 1)})
        periodic, history = periodic or dynamics.periodic, 1
    if interpolant is not None and not (
        kind == "interpolant" and isinstance(interpolant, Interpolant)
    ):
        raise ValueError("interpolant= takes an xguard.Interpolant, with kind='interpolant'.")
    minutes = DEFAULT_MINUTES if minutes is None and steps is None else minutes
    seconds = math.inf if minutes is None else 60 * positive_number("minutes", minutes)
    order = None if history is None else whole_number("history", history, 1)
    check_device(device)

    record, layout = open_record(ds, periodic, forcing, bounds, lag)
    if record.grid.mesh and (PRIORS[kind].networks or latent or symmetries):
        raise ValueError(
            "Networks need rows and columns, and this is a mesh. Give kind='gaussian', or your own "
            "model as xguard.Dynamics, or regrid the record to latitude and longitude."
        )
    mirrors = mirrors_of(symmetries, record.gridded)
    autoencoder = autoencoder_of(latent, record, mirrored=bool(mirrors))
    most_steps, own_steps = step_budget(steps, shares_of(kind, autoencoder))
    began = time.monotonic()
    if dynamics is not None:
        dynamics.require_kind_of_time(record.gridded)
        base = untrained_model(record, layout, "gaussian", 1)
        hybrid, cases = hybrid_prior(record, layout, base, dynamics)
        if not PRIORS[kind].networks:
            return Model(hybrid, base.signature, {})
    elif not PRIORS[kind].networks and autoencoder is None:
        return untrained_model(record, layout, kind, order)

    path = None if checkpoint is None else Path(checkpoint).expanduser()
    earlier = checkpoint_identity(path) if path and path.exists() else {}
    design, chosen = architecture or Architecture(), choose_device(device)
    if own_steps.get("joint"):
        design = design.filled_from(Architecture(window=USUAL_WINDOW))
    if earlier:  # A run that resumes with another budget keeps the size that the first one chose.
        design = design.filled_from(Architecture(**earlier["architecture"]))
    effort = min(seconds, SECONDS_PER_STEP * most_steps) / 60
    sizes = layout.shape, record.state_size // len(layout.points), sum(record.block_lengths)
    plan = TrainingPlan(
        kind=kind,
        order=order,
        architecture=design.suited_to(
            *sizes, effort, gpu=chosen.type != "cpu", small_denoiser=kind == "diffusion"
        ),
        interpolant=interpolant or Interpolant(),
        latent=autoencoder,
        mirrors=mirrors,
        budget=Budget(seconds, most_steps),
        own_steps=own_steps,
        seed=earlier["seed"] if earlier and seed is None else chosen_seed(seed),
        device=chosen,
        checkpoint=path,
        transport=earlier.get("transport", True),
        began=began,
    )
    with training_bar() as progress, reusing_memory(), precision(plan.device):
        if dynamics is None:
            prior, training = fit_learned(record, layout, plan, progress)
        else:
            prior, training = fit_error_network(hybrid, cases, layout, plan, progress)
    model = Model(prior, record.signature(), training)
    stopped = {"interrupted": "this is the best model so far"} if training["interrupted"] else {}
    announce(repr(model), stopped)
    return model


def _require_correctable(
    ds: xr.Dataset | xr.DataArray, kind: str, dynamics: Dynamics, others: Mapping[str, Any]
) -> None:
    instance_of("dynamics", dynamics, Dynamics)
    if kind not in ("gaussian", "diffusion"):
        refuse("kind", kind, "'diffusion' or 'gaussian' with dynamics=")
    if given := [name for name, value in others.items() if value]:
        raise ValueError(
            f"dynamics= takes no {given[0]}=. Your model's step has all that it needs."
        )
    Gridded(ds, step=dynamics.step_length)  # This refuses a record that has another step.

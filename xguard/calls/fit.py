"""Learn a prior from a gridded record."""

import datetime as dt
import math
import os
from collections.abc import Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from torch import nn

from xguard.arguments import chosen_seed, positive_number, whole_number
from xguard.calls.latent import autoencoder_of
from xguard.dispatch.devices import check_device, choose_device, precision
from xguard.dispatch.heap import reusing_memory
from xguard.dispatch.progress import training_bar
from xguard.labels.axes import as_dataset, bounds_names, listed
from xguard.labels.forcing import Forcing, split_names
from xguard.labels.gridded import Gridded
from xguard.labels.lag import steps_of_lag, thinned
from xguard.labels.record import Bounds, GriddedRecord
from xguard.labels.reflection import Reflection
from xguard.model import Model
from xguard.priors.autoencoder import Latent
from xguard.priors.checkpoint import checkpoint_seed
from xguard.priors.corrected import Architecture
from xguard.priors.frames import affordable
from xguard.priors.gaussian import Layout, fit_gaussian
from xguard.priors.interpolant import Interpolant
from xguard.priors.plan import SHARES, Budget, Plan, shares_of
from xguard.priors.symmetry import Mirror

DEFAULT_MINUTES = 10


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
    seed: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    device: str | None = None,
) -> Model:
    """Fit a prior to the record `ds`, which may be dask-backed and larger than memory.

    Args:
        kind: "gaussian" takes seconds. "diffusion" and "interpolant" train networks on top of that,
            and keep the weights that do best on held-out time. Ctrl-C returns the best so far.
        minutes: The training budget; 10 if `steps` is not given either. Training ends sooner
            once the held-out error stops falling.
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
        architecture: The size of the networks.
        interpolant: The coefficients α, β and σ, for that kind.
        latent: Model the codes of an autoencoder. True or an `xguard.Latent` trains one. Or give a
            torch module with encode() and decode() for `(batch, fields, *space)`, in their units.
        seed: Sets the first weights and the order of the data. None draws one and records it.
        checkpoint: A file that receives the state of training every half minute. If it exists,
            training resumes from it, and the budget includes what was spent before.
        device: Where to train; CUDA if there is one.
    """
    if kind not in SHARES:
        raise ValueError(f"kind={kind!r} is not a kind of prior. Give one of {listed(SHARES)}.")
    if interpolant is not None and not (
        kind == "interpolant" and isinstance(interpolant, Interpolant)
    ):
        raise ValueError("interpolant= takes an xguard.Interpolant, with kind='interpolant'.")
    if minutes is None and steps is None:
        minutes = DEFAULT_MINUTES
    seconds = math.inf if minutes is None else 60 * positive_number("minutes", minutes)
    order = None if history is None else whole_number("history", history, 1)
    check_device(device)

    names = list(forcing) if isinstance(forcing, list | tuple | set) else [forcing]
    varying, static = split_names(as_dataset(ds), names)
    gridded = Gridded(ds, forcing=varying)
    grid, forced = (
        gridded.placement.wrapping(periodic or ()),
        _forcing(gridded, varying, [as_dataset(ds)]),
    )
    record = GriddedRecord(gridded, grid, gridded.steps, forced, steps_of_lag(lag, gridded, forced))
    layout, mirrors = record.layout(bounds, static), _mirrors(symmetries, gridded)
    autoencoder = autoencoder_of(latent, gridded, grid, mirrored=bool(mirrors), forced=bool(forced))
    most_steps, own_steps = _step_budget(steps, shares_of(kind, autoencoder))
    if kind == "gaussian" and autoencoder is None:
        return _gaussian_model(record, layout, order)

    # Imported here, since the optimiser's package is slow to load and sampling does not need it.
    from xguard.priors.training import fit_learned

    path = None if checkpoint is None else Path(checkpoint).expanduser()
    if seed is None and path and path.exists():
        seed = checkpoint_seed(path)
    plan = Plan(
        kind=kind,
        order=order,
        architecture=architecture or Architecture(),
        interpolant=interpolant or Interpolant(),
        latent=autoencoder,
        mirrors=mirrors,
        budget=Budget(seconds, most_steps),
        own_steps=own_steps,
        seed=chosen_seed(seed),
        device=choose_device(device),
        checkpoint=path,
    )
    with training_bar() as progress, reusing_memory(), precision(plan.device):
        prior, training = fit_learned(record, layout, plan, progress)
    model = Model(prior, record.signature(), training)
    print(model)
    if training["interrupted"]:
        print("Training was interrupted; this is the best model so far.")
    return model


def _step_budget(
    steps: int | Mapping[str, int] | None, networks: Collection[str]
) -> tuple[float, dict[str, int]]:
    """The most steps in all, and each network's own, if given."""
    if not isinstance(steps, Mapping):
        return math.inf if steps is None else whole_number("steps", steps, 1), {}
    own = {name: whole_number(f"steps[{name!r}]", steps.get(name, 0), 0) for name in networks}
    if networks and (set(steps) - set(networks) or not any(own.values())):
        raise ValueError(f"steps={steps!r}: give steps for one or more of {listed(networks)}.")
    return sum(own.values()), own


def _mirrors(symmetries: Reflection | Sequence[Reflection], gridded: Gridded) -> list[Mirror]:
    declared: Sequence[Any] = symmetries if isinstance(symmetries, list | tuple) else [symmetries]
    if not all(isinstance(symmetry, Reflection) for symmetry in declared):
        raise ValueError(f"symmetries={symmetries!r}: give one or more xguard.Reflection.")
    return [symmetry.on(gridded) for symmetry in declared]


def with_forcing(
    ds: xr.Dataset | xr.DataArray, model: Model | None, given: xr.Dataset | xr.DataArray | None
) -> tuple[Gridded, Forcing | None]:
    """`ds` for a call with this `model`, and its forcing: what is `given`, or else in `ds`."""
    if not isinstance(given, xr.Dataset | xr.DataArray | None):
        raise ValueError(f"forcing={given!r}: give a Dataset. Names are for fit().")
    sources = [as_dataset(part) for part in (given, ds) if part is not None]
    offered = [] if given is None else list(set(sources[0].data_vars) - bounds_names(sources[0]))
    names = split_names(sources[0], offered)[0]
    if model is None:
        gridded = Gridded(ds, forcing=names)
        return gridded, _forcing(gridded, names, sources)
    gridded = Gridded(thinned(ds, model.signature), model.signature)
    units = model.signature.forcing
    if names and not units:
        raise ValueError("The model takes no forcing that varies. Name it in fit(forcing=).")
    return gridded, Forcing(gridded, units, sources) if units else None


def _forcing(gridded: Gridded, names: list[str], sources: list[xr.Dataset]) -> Forcing | None:
    units = {name: sources[0][name].attrs.get("units") for name in names}
    return Forcing(gridded, units, sources) if units else None


def default_model(gridded: Gridded, steps: np.ndarray, forcing: Forcing | None) -> Model:
    """The Gaussian prior of a call that was given no model, fitted to the frames at `steps`."""
    record = GriddedRecord(gridded, gridded.grid, steps, forcing)
    return _gaussian_model(record, record.layout(), None)


def _gaussian_model(record: GriddedRecord, layout: Layout, order: int | None) -> Model:
    blocks = affordable(record, range(len(record.blocks)))
    with reusing_memory():
        prior = fit_gaussian(record.read(blocks), layout, order)
    return Model(prior, record.signature(), {})

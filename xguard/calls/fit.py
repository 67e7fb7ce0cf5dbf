"""Learn a prior from a gridded record."""

import math
import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from xguard.arguments import chosen_seed, positive_number, whole_number
from xguard.dispatch.devices import check_device, choose_device, full_precision
from xguard.dispatch.progress import training_bar
from xguard.labels.axes import as_dataset, bounds_names, listed
from xguard.labels.forcing import Forcing, split_names
from xguard.labels.gridded import Gridded
from xguard.labels.record import Bounds, GriddedRecord
from xguard.labels.reflection import Reflection
from xguard.model import Model
from xguard.priors.checkpoint import checkpoint_seed
from xguard.priors.diffusion import SHARES, Architecture
from xguard.priors.frames import affordable
from xguard.priors.gaussian import Layout, fit_gaussian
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
    architecture: Architecture | None = None,
    seed: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    device: str | None = None,
) -> Model:
    """Fit a prior to the record `ds`, which may be dask-backed and larger than memory.

    Args:
        kind: "gaussian" takes seconds. "diffusion" trains networks on top of that, keeping the
            weights that do best on held-out blocks of time. Ctrl-C returns the best so far.
        minutes: The training budget; 10 if `steps` is not given either. Training ends sooner
            once the held-out error stops falling.
        steps: A budget in optimiser steps, which unlike `minutes` gives repeatable weights. A
            mapping gives each network its own: "mean" and "residual" for the default method, and
            "joint" for the paper's. One that is left out is not trained.
        periodic: Dimensions that wrap. A global longitude is recognised.
        symmetries: Mirror images that the networks also train on, as `Reflection("x", odd="u")`.
        forcing: Variables of `ds` that are known, not sampled: static fields such as height, and
            fields or series that vary in time. Later calls need those that vary for their period.
        bounds: Limits by variable, as in {"snow": (0, None)}. By default zero, and one or 100, are
            limits where the record keeps to them and the attributes or the values show that.
        history: Frames that a step depends on; cross-validated by default. Give 1 where one frame
            is the whole state of a deterministic system.
        architecture: The size of the networks.
        seed: Sets the first weights and the order of the data. None draws one and records it.
        checkpoint: A file that receives the state of training every half minute. If it exists,
            training resumes from it, and the budget includes what was spent before.
        device: Where to train; CUDA if there is one.
    """
    if kind not in ("gaussian", "diffusion"):
        raise ValueError(f"kind={kind!r} is not a kind of prior. Give 'gaussian' or 'diffusion'.")
    if minutes is None and steps is None:
        minutes = DEFAULT_MINUTES
    seconds = math.inf if minutes is None else 60 * positive_number("minutes", minutes)
    most_steps, own_steps = _step_budget(steps)
    order = None if history is None else whole_number("history", history, 1)
    check_device(device)

    names = list(forcing) if isinstance(forcing, list | tuple | set) else [forcing]
    varying, static = split_names(as_dataset(ds), names)
    gridded = Gridded(ds, forcing=varying)
    grid = gridded.placement.wrapping(periodic or ())
    record = GriddedRecord(
        gridded, grid, gridded.steps, _forcing(gridded, varying, [as_dataset(ds)])
    )
    layout = record.layout(bounds, static)
    mirrors = _mirrors(symmetries, gridded)
    if kind == "gaussian":
        return _gaussian_model(record, layout, order)

    # Imported here, since the optimiser's package is slow to load and sampling does not need it.
    from xguard.priors.trainer import Budget
    from xguard.priors.training import fit_diffusion

    path = None if checkpoint is None else Path(checkpoint).expanduser()
    if seed is None and path and path.exists():
        seed = checkpoint_seed(path)
    where = choose_device(device)
    with training_bar() as progress, full_precision(where):
        prior, training = fit_diffusion(
            record,
            layout,
            order=order,
            architecture=architecture or Architecture(),
            mirrors=mirrors,
            budget=Budget(seconds, most_steps),
            own_steps=own_steps,
            seed=chosen_seed(seed),
            device=where,
            checkpoint=path,
            progress=progress,
        )
    model = Model(prior, record.signature(), training)
    print(model)
    if training["interrupted"]:
        print("Training was interrupted; this is the best model so far.")
    return model


def _step_budget(steps: int | Mapping[str, int] | None) -> tuple[float, dict[str, int]]:
    """The most steps in all, and each network's own, if given."""
    if not isinstance(steps, Mapping):
        return math.inf if steps is None else whole_number("steps", steps, 1), {}
    own = {name: whole_number(f"steps[{name!r}]", steps.get(name, 0), 0) for name in SHARES}
    if set(steps) - set(SHARES) or not any(own.values()):
        raise ValueError(f"steps={steps!r}: give steps for one or more of {listed(SHARES)}.")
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
    gridded, units = Gridded(ds, model.signature), model.signature.forcing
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
    prior = fit_gaussian(record.read(blocks), layout, order)
    return Model(prior, record.signature(), {})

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
from xguard.labels.axes import listed
from xguard.labels.gridded import Gridded
from xguard.labels.record import GriddedRecord
from xguard.labels.reflection import Reflection
from xguard.model import Model
from xguard.priors.checkpoint import checkpoint_seed
from xguard.priors.diffusion import SHARES, Architecture
from xguard.priors.frames import affordable
from xguard.priors.gaussian import fit_gaussian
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

    gridded = Gridded(ds)
    record = GriddedRecord(gridded, gridded.placement.wrapping(periodic or ()), gridded.steps)
    mirrors = _mirrors(symmetries, gridded)
    if kind == "gaussian":
        return _gaussian_model(record, order)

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
            record.layout(),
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


def default_model(gridded: Gridded, steps: np.ndarray) -> Model:
    """The Gaussian prior of a call that was given no model, fitted to the frames at `steps`."""
    return _gaussian_model(GriddedRecord(gridded, gridded.grid, steps), None)


def _gaussian_model(record: GriddedRecord, order: int | None) -> Model:
    blocks = affordable(record, range(len(record.blocks)))
    prior = fit_gaussian(record.read(blocks), record.layout(), order)
    return Model(prior, record.signature(), {})

"""The settings of a fit: which networks and autoencoder to train, and within what budget."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import xarray as xr

from xguard.arguments import listed, refuse, whole_number
from xguard.grid.gridded import Gridded
from xguard.grid.structured import Grid
from xguard.nn.autoencoder import Latent
from xguard.nn.network import Architecture
from xguard.priors.base import PRIORS
from xguard.priors.interpolant import Interpolant
from xguard.priors.latent import UserAutoencoder
from xguard.training.record import GriddedRecord
from xguard.training.symmetry import Mirror

AUTOENCODER_SHARE = 0.35  # This stands beside the shares of the prior's own networks.


def shares_of(kind: str, latent: object) -> dict[str, float]:
    """Return the networks to train, in order, with their shares of the budget.

    What a network leaves, having stalled, goes to the later ones. Codes get no joint model.
    """
    own = {k: v for k, v in PRIORS[kind].networks.items() if k != "joint" or latent is None}
    return {"autoencoder": AUTOENCODER_SHARE} | own if isinstance(latent, Latent) else own


def step_budget(
    steps: int | Mapping[str, int] | None, networks: Collection[str]
) -> tuple[float, dict[str, int]]:
    """Read `steps=` as the most steps in all, and each network's own if it gives them."""
    if not isinstance(steps, Mapping):
        return math.inf if steps is None else whole_number("steps", steps, 1), {}
    own = {name: whole_number(f"steps[{name!r}]", steps.get(name, 0), 0) for name in networks}
    if networks and (set(steps) - set(networks) or not any(own.values())):
        refuse("steps", steps, f"steps for one or more of {listed(networks)}")
    return sum(own.values()), own


@dataclass(frozen=True)
class Budget:
    """Training stops when either runs out."""

    seconds: float = math.inf
    steps: float = math.inf

    def used(self, seconds: float, steps: int) -> float:
        """Return the fraction of the budget that has been spent."""
        if min(self.seconds, self.steps) <= 0:
            return 1.0
        return min(1.0, max(seconds / self.seconds, steps / self.steps))


@dataclass(frozen=True)
class TrainingPlan:
    """The checked arguments of `fit`.

    `own_steps`, unless it is empty, holds each network's steps in place of its share.
    """

    kind: str
    order: int | None
    architecture: Architecture
    interpolant: Interpolant
    latent: Latent | UserAutoencoder | None
    mirrors: Sequence[Mirror]
    budget: Budget
    own_steps: Mapping[str, int]
    seed: int
    device: torch.device
    checkpoint: Path | None
    transport: bool = True  # A checkpoint up to version 3 has no transport, nor a forced network.
    began: float = field(default_factory=time.monotonic)

    def transports(self, shape: Sequence[int]) -> bool:
        """Whether a grid of this `shape` is moved before it is corrected."""
        return self.transport and min(shape) > 1 and self.architecture.network != "gated"

    @property
    def shares(self) -> dict[str, float]:
        shares = shares_of(self.kind, self.latent)
        return {k: v for k, v in shares.items() if k != "joint" or self.architecture.window}


def autoencoder_of(
    latent: object, record: GriddedRecord, *, mirrored: bool
) -> Latent | UserAutoencoder | None:
    if latent is None or latent is False:
        return None
    if mirrored:
        raise ValueError("Codes have no known mirror image. Leave out symmetries= or latent=.")
    if latent is True or isinstance(latent, Latent):
        return Latent() if latent is True else latent
    methods = (getattr(latent, name, None) for name in ("encode", "decode"))
    if not isinstance(latent, torch.nn.Module) or not all(map(callable, methods)):
        raise ValueError(
            f"latent={latent!r}: give True, an xguard.Latent, or a torch module with the methods "
            "encode and decode."
        )
    if record.gridded.turns:
        raise ValueError("Your own autoencoder takes no directions. Give latent=True.")
    if record.forcing:
        raise ValueError("Your own autoencoder takes no forcing that varies. Give latent=True.")
    return _in_own_layout(
        deepcopy(latent).float().requires_grad_(False), record.gridded, record.grid
    )


def _in_own_layout(module: torch.nn.Module, gridded: Gridded, grid: Grid) -> UserAutoencoder:
    """Record how to reorder a state, which is canonical, into the dataset's own layout."""
    placement, ds = gridded.placement, gridded.ds
    space = [dim for dim in ds[gridded.variables[0]].dims if dim in placement.dims]
    if np.prod([ds.sizes[dim] for dim in space]) != grid.cells:
        raise ValueError("The last meridian repeats the first. Drop it, for your own autoencoder.")
    cells = xr.Variable(placement.dims, np.arange(grid.cells).reshape(grid.shape))
    cells = cells[placement.inverse].transpose(*space)
    by_name = dict(zip(gridded.variables, gridded.channels, strict=True))
    channels = [
        own[level]
        for own in (by_name[name] for name in ds.data_vars if name in by_name)
        for level in (gridded.level_inverse if len(own) > 1 else [0])
    ]
    source = np.add.outer(np.array(channels) * grid.cells, cells.values)
    wraps = [False, *(grid.periodic[placement.dims.index(dim)] for dim in space)]
    return UserAutoencoder(
        module, source.shape, torch.tensor(source.ravel()), (wraps[-2], wraps[-1])
    )

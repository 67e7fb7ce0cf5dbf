"""Settle `latent=` for a fit."""

from copy import deepcopy

import numpy as np
import torch
import xarray as xr

from xguard.labels.grid import Grid
from xguard.labels.gridded import Gridded
from xguard.priors.autoencoder import Latent, UsersAutoencoder


def autoencoder_of(
    latent: object, gridded: Gridded, grid: Grid, *, mirrored: bool, forced: bool
) -> Latent | UsersAutoencoder | None:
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
    if forced:
        raise ValueError("Your own autoencoder takes no forcing that varies. Give latent=True.")
    return _in_own_layout(deepcopy(latent).float().requires_grad_(False), gridded, grid)


def _in_own_layout(module: torch.nn.Module, gridded: Gridded, grid: Grid) -> UsersAutoencoder:
    """A state is in canonical order, and the user's module knows the dataset's."""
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
    return UsersAutoencoder(
        module, source.shape, torch.tensor(source.ravel()), (wraps[-2], wraps[-1])
    )

"""Run networks on the Fourier modes that hold variance, where a periodic grid has far more."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from xguard.priors.geometry import Geometry

NEGLIGIBLE = 2e-11  # of the variance


class Band(nn.Module):
    """Spectral resampling between a grid and a coarser one, under a smooth low-pass."""

    def __init__(self, fine: Sequence[int], coarse: Sequence[int]) -> None:
        super().__init__()
        self.fine, self.coarse = (fine[0], fine[1]), (coarse[0], coarse[1])
        self.rows = nn.Buffer(_low_pass(fine[0], coarse[0]), persistent=False)
        self.columns = nn.Buffer(_low_pass(fine[1], coarse[1]), persistent=False)
        self.share = math.prod(coarse) / math.prod(fine)

    def down(self, fields: Tensor) -> Tensor:
        """From (..., *fine) to (..., *coarse)."""
        if self.rows.numel():
            fields = self.rows @ fields
        return fields.contiguous() @ self.columns.T if self.columns.numel() else fields

    def up(self, fields: Tensor) -> Tensor:
        if self.share == 1:
            return fields
        if self.rows.numel():
            fields = self.rows.T @ fields
        return (fields.contiguous() @ self.columns if self.columns.numel() else fields) / self.share

    def forward(self, states: Tensor) -> Tensor:
        """The part of `states` (..., state) inside the band."""
        return self.up(self.down(states.unflatten(-1, (-1, *self.fine)))).flatten(-3)


def _low_pass(fine: int, coarse: int) -> Tensor:
    """The (coarse, fine) matrix that filters and resamples; empty if there is nothing to do."""
    if fine == coarse:
        return torch.empty(0)
    modes = torch.fft.rfft(torch.eye(fine, dtype=torch.float64), dim=0, norm="forward")
    wavenumber = torch.linspace(0, 1, coarse // 2 + 1, dtype=torch.float64)[:, None]
    kept = modes[: len(wavenumber)] * torch.exp(-36 * wavenumber**36)
    return torch.fft.irfft(kept, coarse, dim=0, norm="forward").float()


def sufficient_shape(states: Tensor, geometry: Geometry) -> tuple[int, int]:
    """The coarsest grid that holds all but a negligible share of the variance of `states`."""
    shape = list(geometry.shape)
    fields = states.double().unflatten(-1, (geometry.variables, *geometry.shape))
    for axis, size in enumerate(geometry.shape):
        if not (geometry.periodic[axis] and bool(geometry.active.all())):
            continue
        power = torch.fft.rfft(fields.movedim(axis - 2, -1)).abs().square().sum((0, 2))
        tail = (power.flip(1).cumsum(1).flip(1) / power.sum(1, keepdim=True)).amax(0)
        needed = 8 * math.ceil(2 * int((tail > NEGLIGIBLE).sum()) / 8)
        if needed <= 0.75 * size:
            shape[axis] = needed
    return shape[0], shape[1]

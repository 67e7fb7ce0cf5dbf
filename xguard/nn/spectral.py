"""Spectral truncation and Gaussian smoothing of states.

A smooth periodic field has far more grid points than Fourier modes with any variance. Networks run
on the coarser grid that holds just those modes.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from xguard.grid.geometry import Geometry

NEGLIGIBLE = 2e-11  # Modes that together hold less than this share of the variance are dropped.


class SpectralTruncation(nn.Module):
    """Resampling between the `fine` grid and a `coarse` one, under a smooth low-pass filter.

    `share` is the fraction of the modes that is kept.
    """

    def __init__(self, fine: Sequence[int], coarse: Sequence[int]) -> None:
        super().__init__()
        self.fine, self.coarse = (fine[0], fine[1]), (coarse[0], coarse[1])
        self.rows = nn.Buffer(_low_pass(fine[0], coarse[0]), persistent=False)
        self.columns = nn.Buffer(_low_pass(fine[1], coarse[1]), persistent=False)
        self.share = math.prod(coarse) / math.prod(fine)

    def down(self, fields: Tensor) -> Tensor:
        """Resample (..., *fine) to (..., *coarse)."""
        if self.rows.numel():
            fields = self.rows @ fields
        return fields.contiguous() @ self.columns.T if self.columns.numel() else fields

    def up(self, fields: Tensor) -> Tensor:
        """Resample (..., *coarse) to (..., *fine)."""
        if self.share == 1:
            return fields
        if self.rows.numel():
            fields = self.rows.T @ fields
        return (fields.contiguous() @ self.columns if self.columns.numel() else fields) / self.share

    def forward(self, states: Tensor) -> Tensor:
        """Keep only the retained modes of `states` (..., state)."""
        return self.up(self.down(states.unflatten(-1, (-1, *self.fine)))).flatten(-3)


def _low_pass(fine: int, coarse: int) -> Tensor:
    """Return the (coarse, fine) matrix that filters and resamples, or an empty one if equal."""
    if fine == coarse:
        return torch.empty(0)
    modes = torch.fft.rfft(torch.eye(fine, dtype=torch.float64), dim=0, norm="forward")
    wavenumber = torch.linspace(0, 1, coarse // 2 + 1, dtype=torch.float64)[:, None]
    kept = modes[: len(wavenumber)] * torch.exp(-36 * wavenumber**36)
    return torch.fft.irfft(kept, coarse, dim=0, norm="forward").float()


def sufficient_shape(states: Tensor, geometry: Geometry) -> tuple[int, int]:
    """Find the coarsest grid that holds all but a negligible share of the variance of `states`."""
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


class GaussianSmoother:
    """Smooths (..., state) over `width` cells of the truncated grid, with zero beyond an edge."""

    def __init__(self, geometry: Geometry, truncation: SpectralTruncation, width: float) -> None:
        self.shape, self.padded, decays = geometry.shape, [], []
        for fine, coarse, wraps in zip(
            truncation.fine, truncation.coarse, geometry.periodic, strict=True
        ):
            self.padded.append(fine if wraps or fine == 1 else fine + math.ceil(4 * width))
            frequency = torch.fft.fftfreq(self.padded[-1], device=geometry.points.device)
            decays.append(2 * (math.pi * width * fine / coarse * frequency) ** 2)
        decay = decays[0][:, None] + decays[1][: self.padded[1] // 2 + 1]
        # The cap keeps out subnormal numbers, which are slow.
        self.gain = (-decay.clamp_max(30)).exp()

    def __call__(self, states: Tensor) -> Tensor:
        modes = torch.fft.rfft2(states.unflatten(-1, (-1, *self.shape)), self.padded)
        fields = torch.fft.irfft2(modes * self.gain, self.padded)
        return fields[..., : self.shape[0], : self.shape[1]].flatten(-3)

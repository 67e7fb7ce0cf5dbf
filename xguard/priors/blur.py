"""Gaussian smoothing of states, to tell their large scales from their small ones."""

import torch
from torch import Tensor

from xguard.priors.band import Band
from xguard.priors.geometry import Geometry


class Blur:
    """Smooths (..., state) over `width` cells of the band's coarse grid."""

    def __init__(self, geometry: Geometry, band: Band, width: float) -> None:
        self.shape = geometry.shape
        self.rows, self.columns = (
            _weights(fine, wraps, width * fine / coarse).to(geometry.points.device)
            for fine, coarse, wraps in zip(band.fine, band.coarse, geometry.periodic, strict=True)
        )

    def __call__(self, states: Tensor) -> Tensor:
        fields = states.unflatten(-1, (-1, *self.shape)) @ self.columns.T
        return (self.rows @ fields if self.shape[0] > 1 else fields).flatten(-3)


def _weights(size: int, wraps: bool, width: float) -> Tensor:
    apart = (torch.arange(size)[:, None] - torch.arange(size)).abs()
    if wraps:
        apart = torch.minimum(apart, size - apart)
    # The cut keeps out subnormal numbers, which are slow.
    weights = torch.exp(-((apart / width) ** 2) / 2) * (apart < 6 * width)
    return weights / weights.sum(1, keepdim=True)

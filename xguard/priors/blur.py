"""Gaussian smoothing of states, to tell their large scales from their small ones."""

import math

import torch
from torch import Tensor

from xguard.priors.band import Band
from xguard.priors.geometry import Geometry


class Blur:
    """Smooths (..., state) over `width` cells of the band's grid, with zero beyond an edge."""

    def __init__(self, geometry: Geometry, band: Band, width: float) -> None:
        self.shape, self.padded, decays = geometry.shape, [], []
        for fine, coarse, wraps in zip(band.fine, band.coarse, geometry.periodic, strict=True):
            self.padded.append(fine if wraps or fine == 1 else fine + math.ceil(4 * width))
            frequency = torch.fft.fftfreq(self.padded[-1], device=geometry.points.device)
            decays.append(2 * (math.pi * width * fine / coarse * frequency) ** 2)
        decay = decays[0][:, None] + decays[1][: self.padded[1] // 2 + 1]
        self.gain = (-decay.clamp_max(30)).exp()  # the cap keeps out slow, subnormal numbers

    def __call__(self, states: Tensor) -> Tensor:
        modes = torch.fft.rfft2(states.unflatten(-1, (-1, *self.shape)), self.padded)
        fields = torch.fft.irfft2(modes * self.gain, self.padded)
        return fields[..., : self.shape[0], : self.shape[1]].flatten(-3)

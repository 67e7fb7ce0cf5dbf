"""The error of the frames that a run starts from."""

from math import comb
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from xguard.grid.geometry import Geometry
from xguard.priors.base import Prior

ORDERS = (4, 6)  # Differences of these orders leave little of a field but its noise.
PLAINLY = 4.0  # A start is noisy if it is this many times as rough as the climate, in amplitude.
WHITE = 0.75  # White noise looks as large to the higher order as to the lower, to this ratio.
MEDIAN_SIZE = 0.6745  # This is the median size of a standard normal number.
FEWEST_DIFFERENCES, CLIMATE_DRAWS = 30, 4

_climates: WeakKeyDictionary[Geometry, Tensor] = WeakKeyDictionary()


def excess_noise(prior: Prior, frames: Tensor, phase: Tensor) -> Tensor | None:
    """Return the standard deviation of white noise in anomalies `frames` (members, count, state).

    It is (members, 1, state), or None unless some frames are plainly noisier than the record was.
    """
    if not prior.has_climate:
        return None
    base, geometry = getattr(prior, "base", prior), prior.geometry
    generator = torch.Generator().manual_seed(0)

    def normal(count: int) -> Tensor:
        return torch.randn(CLIMATE_DRAWS, count, generator=generator).to(frames.device)

    low, high = (_roughness(frames[:, -1], geometry, order) for order in ORDERS)
    # One step's noise is no rougher than the climate, and far cheaper to draw.
    step = _roughness(base.covariance.sample(normal), geometry, ORDERS[1]).mean(0)
    noisy = (high > PLAINLY * step) & (high > WHITE * low)
    if not bool(noisy.any()):
        return None
    if geometry not in _climates:
        draws = base.start(phase[:1], normal)[:, -1]
        _climates[geometry] = _roughness(draws, geometry, ORDERS[1]).mean(0)
    usual = _climates[geometry]
    if not bool((noisy := noisy & (high > PLAINLY * usual)).any()):
        return None
    excess = torch.where(noisy, high**2 - usual**2, 0).sqrt()
    return (excess[..., None] * geometry.active).flatten(1)[:, None]


def _roughness(states: Tensor, geometry: Geometry, order: int) -> Tensor:
    """Return the white noise that has such differences along rows, as (members, variables)."""
    fields = states.where(geometry.active.flatten(), torch.nan).unflatten(1, (-1, *geometry.shape))
    if (
        geometry.adjacent is not None
    ):  # A mesh has no rows, so a short one is walked from each cell.
        cells = [torch.arange(geometry.cells, device=states.device)]
        for _ in range(order):
            cells.append(geometry.adjacent[1, 2, cells[-1]].long())
        fields = fields[:, :, 0, torch.stack(cells, 1)]
    sizes = fields.diff(n=order).abs().flatten(2)
    if sizes.shape[2] < FEWEST_DIFFERENCES:
        return fields.new_full(fields.shape[:2], torch.nan)
    typical = sizes.nanmedian(2).values / MEDIAN_SIZE / comb(2 * order, order) ** 0.5
    return typical.where(sizes.isfinite().sum(2) >= FEWEST_DIFFERENCES, torch.nan)

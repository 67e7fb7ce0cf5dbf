"""Gaussian anamorphosis of variables that cannot pass a limit, such as rain.

The prior describes (x - lower) ** power, and what it puts beyond a limit lies on that limit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

POWERS = torch.linspace(1, 0.25, 31).tolist()
ROUNDING = 1e-4  # Packing can leave a zero off by this share of the largest value.
PILE = 0.005  # Values pile up at a limit if this share of them lies NEAR it.
NEAR = 0.02  # This is in standard deviations.
UNDERSHOOT = 0.5  # So is this.
FEWEST_EXPECTED = 100
WHOLES = (1.0, 100.0)  # A fraction ends at one of these.
MOST_SAMPLES = 2**20


@dataclass(frozen=True)
class Limits:
    """What is known of the variable in these `channels`, before its record is seen."""

    channels: range
    given: tuple[float, float] | None = None
    never_negative: bool = False
    fraction: bool = False


def anamorphosis(values: Tensor, bounds: Tensor | None) -> Tensor:
    """Transform `values` to the variable that the prior describes.

    `bounds` (3, ...) holds the lower limits, upper limits and powers, which broadcast with
    `values`.
    """
    if bounds is None:
        return values
    lower, _, power = bounds.to(values)
    return torch.where(power < 1, (values - lower).clamp_min(0) ** power, values)


def inverse_anamorphosis(values: Tensor, bounds: Tensor | None) -> Tensor:
    """Transform `values` back, and keep them within their limits."""
    if bounds is None:
        return values
    lower, upper, power = bounds.to(values)
    raised = torch.where(power < 1, lower, 0) + values.clamp_min(0) ** (1 / power)
    return torch.where(power < 1, raised, values).clamp(lower, upper)


def find_bounds(values: Tensor, cells: int, limits: Sequence[Limits]) -> Tensor | None:
    """Choose the bounds (3, state) of a record `values` (frames, state), or None if it has none."""
    bounds = torch.tensor([-math.inf, math.inf, 1]).double()[:, None].repeat(1, values.shape[1])
    for own in limits:
        elements = slice(own.channels.start * cells, own.channels.stop * cells)
        columns = values[:, elements]
        sample = columns[:, :: 1 + columns.numel() // MOST_SAMPLES].double()
        lower, upper = own.given or _kept_limits(columns, sample[sample.isfinite()], own)
        power = _power(sample - lower) if math.isfinite(lower) and math.isinf(upper) else 1
        bounds[:, elements] = torch.tensor([[lower], [upper], [power]], dtype=torch.float64)
    return bounds if bool(bounds[:2].isfinite().any()) else None


def _kept_limits(columns: Tensor, sample: Tensor, own: Limits) -> tuple[float, float]:
    """Return the limits that the record keeps to, if it is known to or if it piles up at them.

    The candidates are zero below, and one or a hundred above.
    """
    if len(sample) < 2:
        return -math.inf, math.inf
    slack, near = ROUNDING * float(sample.abs().max()), NEAR * float(sample.std())

    def piles_at(limit: float) -> bool:
        return float(((sample - limit).abs() < near).double().mean()) > PILE

    # A model's numerics leave small negative values in what cannot be negative.
    allowed = max(slack, UNDERSHOOT * float(sample.std()) * own.never_negative)
    # A Gaussian like the record would have this many values below zero, where the record has none.
    expected = len(sample) * float(torch.special.ndtr(-sample.mean() / sample.std()))
    bounded = own.never_negative or piles_at(0) or expected > FEWEST_EXPECTED
    if bool((columns < -allowed).any()) or not bounded:
        return -math.inf, math.inf
    whole = next((w for w in WHOLES if not bool((columns > w + slack).any())), math.inf)
    return 0.0, whole if own.fraction or piles_at(whole) else math.inf


def _power(excess: Tensor) -> float:
    """Find the largest power at which a Gaussian in each cell, cut off at zero, keeps the mean."""
    excess = excess[:, excess.isfinite().any(0)].clamp_min(0)
    normal = torch.special.ndtri((torch.arange(200).double() + 0.5) / 200)[:, None]
    for power in POWERS:
        mean = (raised := excess**power).nanmean(0)
        deviation = (raised - mean).square().nanmean(0).sqrt()
        implied = ((mean + deviation * normal).clamp_min(0) ** (1 / power)).mean(0)
        if implied.sum() <= 1.005 * excess.nanmean(0).sum():
            break
    return power

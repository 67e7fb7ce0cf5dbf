"""Bring back members that have run away, and an ensemble that has lost the state."""

import math

import torch
from torch import Tensor

RUNAWAY = 5.0  # standard deviations of the climate


def survivors(frame: Tensor) -> Tensor:
    """For each member, the one that carries on in its place: itself, unless it has run away.

    An update can push a member beyond all that a network was trained on, where it grows for ever.
    """
    size, members = frame.abs().amax(1), torch.arange(len(frame), device=frame.device)
    sound = size <= (2 * size.median()).clamp_min(RUNAWAY)
    if not bool(sound.any()):  # NaN, which the caller reports
        return members
    return torch.where(sound, members, members[sound][(~sound).cumsum(0) % sound.sum()])


def scattered(history: Tensor, climate: Tensor, share: float) -> Tensor:
    """`history` with this `share` of its variance replaced by draws from the `climate`."""
    return math.sqrt(1 - share) * history + math.sqrt(share) * climate

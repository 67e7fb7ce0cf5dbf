"""What to fit, and within what budget."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from xguard.priors.autoencoder import Latent, UsersAutoencoder
from xguard.priors.corrected import Architecture
from xguard.priors.interpolant import Interpolant
from xguard.priors.symmetry import Mirror

# Of a budget. What a network leaves, having stalled, goes to the later ones.
SHARES: dict[str, dict[str, float]] = {
    "gaussian": {},
    "diffusion": {"mean": 0.7, "residual": 0.15, "joint": 0.15},
    "interpolant": {"mean": 0.5, "drift": 0.5},
}
AUTOENCODER_SHARE = 0.35  # beside all the others


def shares_of(kind: str, latent: object) -> dict[str, float]:
    """The networks to train, in order."""
    own = {k: v for k, v in SHARES[kind].items() if k != "joint" or latent is None}
    return {"autoencoder": AUTOENCODER_SHARE} | own if isinstance(latent, Latent) else own


@dataclass(frozen=True)
class Budget:
    """Training stops when either runs out."""

    seconds: float = math.inf
    steps: float = math.inf

    def used(self, seconds: float, steps: int) -> float:
        """The fraction spent."""
        if min(self.seconds, self.steps) <= 0:
            return 1.0
        return min(1.0, max(seconds / self.seconds, steps / self.steps))


@dataclass(frozen=True)
class Plan:
    """`own_steps`, unless empty, holds each network's steps, in place of its share."""

    kind: str
    order: int | None
    architecture: Architecture
    interpolant: Interpolant
    latent: Latent | UsersAutoencoder | None
    mirrors: Sequence[Mirror]
    budget: Budget
    own_steps: Mapping[str, int]
    seed: int
    device: torch.device
    checkpoint: Path | None

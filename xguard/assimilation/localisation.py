"""Adaptive localisation in space and time, and the ensemble's weight in the gain.

A quarter of the members play the truth, and are observed through a gain from the others. This
weighs sampling noise against lost information, for this ensemble and these observations.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from xguard.assimilation.gain import Gain, candidate_tilings
from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance, solve
from xguard.assimilation.reduced_rank import MOST_OBSERVED, ProjectedModes
from xguard.assimilation.state import AdaptiveState
from xguard.grid.geometry import Geometry
from xguard.grid.tiling import Tiling
from xguard.priors.covariance import Normal

BLEND_WEIGHTS = (0.0, 0.2, 0.5, 1.0)
TUNE_EVERY = 8  # After the first few updates, one in this many is used for tuning.
RETENTION = 0.9
# Far more members than this have less sampling noise than the estimate of their localisation in
# time.
NOISY_MEMBERS = 100
TUNING_OBSERVATIONS = 1000  # A crowded frame is judged on this many neighbouring observations.


def best(scores: Tensor | None) -> int:
    return 0 if scores is None else int(scores.argmin())


def time_localisation(adaptive: AdaptiveState, members: int) -> list[float]:
    """Return the factor on the ensemble's increment to each frame, from the forecast back.

    `agreement` (frames, 2) sums increment times truth, and increment squared. Their ratio is the
    factor that would have left the least error.
    """
    if adaptive.agreement is None:
        return []
    factors = adaptive.agreement[:, 0] / adaptive.agreement[:, 1].clamp_min(1e-30)
    least = max(0, 1 - NOISY_MEMBERS / members)
    return (factors / factors[0].clamp_min(1e-3)).clamp(least, 1).tolist()


def tune(
    adaptive: AdaptiveState,
    likelihood: Likelihood,
    forecast: Tensor,
    noise: ProjectedCovariance,
    geometry: Geometry,
    exact: ProjectedModes | None,
    normal: Normal,
    frames: Sequence[Tensor] = (),
) -> AdaptiveState:
    """Add this frame's evidence to the running scores, if it is time to. See `Gain.of`.

    `frames`, which end in the forecast, are those to localise in time.
    """
    updates = adaptive.updates
    unscored = adaptive.localisation is None or (exact and adaptive.blend is None)
    if not (unscored or updates < 4 or updates % TUNE_EVERY == 0):
        return adaptive
    turn, inside = updates + updates // TUNE_EVERY, torch.ones_like(forecast[0, 0])
    if len(likelihood) > MOST_OBSERVED:
        near, inside = _district(likelihood, geometry, turn)
        likelihood = likelihood.where(near)
        noise = ProjectedCovariance(noise.likelihood.where(near), noise.covariance)
    held = torch.arange(len(forecast), device=forecast.device) % 4 == turn % 4
    rest = forecast[~held]
    # Signal and noise go through the gain apart, which spares the score their cross term.
    signals = likelihood((forecast[held] - rest.mean(0)).flatten(1))
    innovations = torch.cat([signals, noise.errors(normal)[held]])

    def truth(frame: Tensor) -> Tensor:
        return torch.cat([frame[held] - frame[~held].mean(0), 0 * frame[held]]) * inside

    def estimates(frames: Sequence[Tensor], tiling: Tiling, share: float = 1.0) -> list[Tensor]:
        gain = Gain.of(likelihood, rest, noise, tiling, exact, share)
        changes = gain.increments(
            solve(gain.terms, innovations), [frame[~held] for frame in frames]
        )
        return [change * inside for change in changes]

    target = truth(forecast[:, 0])

    def error(tiling: Tiling, share: float = 1.0) -> Tensor:
        return (estimates([forecast[:, 0]], tiling, share)[0] - target).square().sum()

    def added(scores: Tensor | None, latest: list[Tensor]) -> Tensor:
        total = torch.stack(latest) / target.square().sum().clamp_min(1e-30)
        if scores is not None:
            total[: len(scores)] += RETENTION * scores[: len(total)]
        return total

    tilings = candidate_tilings(geometry)
    localisation = added(adaptive.localisation, [error(tiling) for tiling in tilings])
    blend, agreement, tiling = adaptive.blend, adaptive.agreement, tilings[best(localisation)]
    if exact:
        blend = added(blend, [error(tiling, share) for share in BLEND_WEIGHTS])
    if frames:
        pairs = zip(estimates(frames, tiling)[::-1], map(truth, frames[::-1]), strict=True)
        agreement = added(agreement, [torch.stack([a * b, a * a]).sum((1, 2)) for a, b in pairs])
    return replace(adaptive, localisation=localisation, blend=blend, agreement=agreement)


def _district(likelihood: Likelihood, geometry: Geometry, turn: int) -> tuple[Tensor, Tensor]:
    """Select the observations nearest to one of them, and the state elements that lie as near."""
    cells = likelihood.columns % geometry.cells
    cell = torch.zeros_like(likelihood.unknown).scatter_reduce(0, likelihood.rows, cells, "amax")
    centre = geometry.points[cell[int(turn * 0.6180339887 % 1 * len(likelihood))]]
    distance = (geometry.points - centre).norm(dim=1)
    nearest = distance[cell].argsort(stable=True)[:TUNING_OBSERVATIONS]
    near = torch.zeros_like(cell, dtype=torch.bool).index_fill(0, nearest, True)
    return near, (distance <= distance[cell[nearest[-1]]]).repeat(geometry.variables)

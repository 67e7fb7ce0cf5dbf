"""Choose the localisation in space and time, and the ensemble's share in the gain.

A quarter of the members play the truth, and are observed through a gain from the others. This
weighs sampling noise against lost information for this ensemble and these observations.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from xguard.priors.covariance import Normal
from xguard.priors.geometry import Geometry
from xguard.priors.tiling import Tiling
from xguard.sampling.companion import MOST_OBSERVED, Projected
from xguard.sampling.conditioning import Observed, solve
from xguard.sampling.experience import Experience
from xguard.sampling.kalman import Gain, candidate_tilings
from xguard.sampling.measurement import Measurement

SHARES = (0.0, 0.2, 0.5, 1.0)
TUNE_EVERY = 8  # updates, after the first few
RETENTION = 0.9
NOISY_MEMBERS = 100  # far more have less sampling noise than the estimate of their fading
DISTRICT = 1000  # observations on which a crowded frame is judged


def best(scores: Tensor | None) -> int:
    return 0 if scores is None else int(scores.argmin())


def fading(experience: Experience, members: int) -> list[float]:
    """How far to trust the ensemble's increment to each frame, from the forecast back.

    `agreement` (frames, 2) sums increment times truth, and increment squared. Their ratio is the
    factor that would have left the least error.
    """
    if experience.agreement is None:
        return []
    factors = experience.agreement[:, 0] / experience.agreement[:, 1].clamp_min(1e-30)
    least = max(0, 1 - NOISY_MEMBERS / members)
    return (factors / factors[0].clamp_min(1e-3)).clamp(least, 1).tolist()


def tuned(
    experience: Experience,
    seen: Measurement,
    forecast: Tensor,
    noise: Observed,
    geometry: Geometry,
    exact: Projected | None,
    normal: Normal,
    frames: Sequence[Tensor] = (),
) -> Experience:
    """With this frame's evidence added to the scores, if it is time to. See `Gain.of`.

    `frames`, which end in the forecast, are those whose increments may fade.
    """
    updates = experience.updates
    unscored = experience.localisation is None or (exact and experience.blend is None)
    if not (unscored or updates < 4 or updates % TUNE_EVERY == 0):
        return experience
    turn, judged = updates + updates // TUNE_EVERY, torch.ones_like(forecast[0, 0])
    if len(seen) > MOST_OBSERVED:
        near, judged = _district(seen, geometry, turn)
        seen = seen.where(near)
        noise = Observed(noise.measurement.where(near), noise.covariance)
    held = torch.arange(len(forecast), device=forecast.device) % 4 == turn % 4
    rest = forecast[~held]
    # Signal and noise go through the gain apart, which spares the score their cross term.
    signals = seen((forecast[held] - rest.mean(0)).flatten(1))
    misfits = torch.cat([signals, noise.errors(normal)[held]])

    def truth(frame: Tensor) -> Tensor:
        return torch.cat([frame[held] - frame[~held].mean(0), 0 * frame[held]]) * judged

    def estimates(frames: Sequence[Tensor], tiling: Tiling, share: float = 1.0) -> list[Tensor]:
        gain = Gain.of(seen, rest, noise, tiling, exact, share)
        changes = gain.increments(solve(gain.terms, misfits), [frame[~held] for frame in frames])
        return [change * judged for change in changes]

    target = truth(forecast[:, 0])

    def error(tiling: Tiling, share: float = 1.0) -> Tensor:
        return (estimates([forecast[:, 0]], tiling, share)[0] - target).square().sum()

    def added(scores: Tensor | None, latest: list[Tensor]) -> Tensor:
        total = torch.stack(latest) / target.square().sum().clamp_min(1e-30)
        if scores is not None:
            total[: len(scores)] += RETENTION * scores[: len(total)]
        return total

    tilings = candidate_tilings(geometry)
    localisation = added(experience.localisation, [error(tiling) for tiling in tilings])
    blend, agreement, tiling = experience.blend, experience.agreement, tilings[best(localisation)]
    if exact:
        blend = added(blend, [error(tiling, share) for share in SHARES])
    if frames:
        pairs = zip(estimates(frames, tiling)[::-1], map(truth, frames[::-1]), strict=True)
        agreement = added(agreement, [torch.stack([a * b, a * a]).sum((1, 2)) for a, b in pairs])
    return replace(experience, localisation=localisation, blend=blend, agreement=agreement)


def _district(seen: Measurement, geometry: Geometry, turn: int) -> tuple[Tensor, Tensor]:
    """The observations nearest to one of them, and the state elements that lie as near."""
    cells = seen.columns % geometry.cells
    cell = torch.zeros_like(seen.unknown).scatter_reduce(0, seen.rows, cells, "amax")
    centre = geometry.points[cell[int(turn * 0.6180339887 % 1 * len(seen))]]
    distance = (geometry.points - centre).norm(dim=1)
    nearest = distance[cell].argsort(stable=True)[:DISTRICT]
    near = torch.zeros_like(cell, dtype=torch.bool).index_fill(0, nearest, True)
    return near, (distance <= distance[cell[nearest[-1]]]).repeat(geometry.variables)

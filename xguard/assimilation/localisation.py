"""Adaptive localisation in space and time, and the ensemble's weight in the gain.

A quarter of the members play the truth, and are observed through a gain from the others. This
weighs sampling noise against lost information, for this ensemble and these observations.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from xguard.assimilation.gain import Gain, Localisation, candidate_layers
from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance, solve
from xguard.assimilation.reduced_rank import ProjectedModes
from xguard.assimilation.state import AdaptiveState
from xguard.grid.geometry import Geometry
from xguard.grid.tiling import Tiling
from xguard.priors.base import Prior
from xguard.priors.covariance import Normal

# After the first few updates, one in this many is used for tuning, and fewer once it has settled.
TUNE_EVERY, SETTLED = 8, 48
RETENTION = 0.97
FEWEST_FOR_QUARTERS = 16
STRAINED = 0.3
BALANCE = 0.45  # At most this share of an update's gain is given up for a longer length.
SMALL_ERROR = 0.2  # Below this share of the climate's deviation, errors grow about linearly.
# Far more members than this have less sampling noise than the estimate of their localisation in
# time.
NOISY_MEMBERS = 100
TUNING_OBSERVATIONS = 1000  # A crowded frame is judged on this many neighbouring observations.


def best(scores: Tensor | None) -> int:
    return 0 if scores is None else int(scores.argmin())


def chosen(adaptive: AdaptiveState, tilings: Sequence[Tiling], geometry: Geometry) -> Localisation:
    number = best(adaptive.localisation) if adaptive.length is None else adaptive.length
    layers = candidate_layers(geometry)[best(adaptive.vertical)]
    return Localisation(tilings[min(number, len(tilings) - 1)], layers)


def _longest_good(scores: Tensor, lasting: float) -> int:
    """Return the longest length that removes nearly as much error in one step as the best does.

    Tight tapers also disturb the members' balance. That costs in later steps, and the more so the
    larger the share of their error that is `lasting`, and not fresh noise.
    """
    tolerance = BALANCE * lasting**2 * (-scores.min()).clamp_min(0)
    return int((scores <= scores.min() + tolerance).byte().argmax())


def time_localisation(adaptive: AdaptiveState, members: int, prior: Prior) -> list[float]:
    """Return the factor on the ensemble's increment to each frame, from the forecast back.

    `agreement` (frames, 2) sums increment times truth, and increment squared. Their ratio is the
    factor that would have left the least error.
    """
    if adaptive.agreement is None:
        return []
    factors = adaptive.agreement[:, 0] / adaptive.agreement[:, 1].clamp_min(1e-30)
    least = max(1 - prior.linearity, 1 - NOISY_MEMBERS / members)
    return (factors / factors[0].clamp_min(1e-3)).clamp(least, 1).tolist()


def tune(
    adaptive: AdaptiveState,
    likelihood: Likelihood,
    forecast: Tensor,
    noise: ProjectedCovariance,
    geometry: Geometry,
    tilings: Sequence[Tiling],
    exact: ProjectedModes | None,
    normal: Normal,
    frames: Sequence[Tensor] = (),
) -> AdaptiveState:
    """Add this frame's evidence to the running scores, if it is time to. See `Gain.of`.

    `frames`, which end in the forecast, are those to localise in time.
    """
    updates = adaptive.updates
    unscored = adaptive.localisation is None or (exact and adaptive.blend is None)
    every = min(TUNE_EVERY, len(forecast) // 2) * min(1 + updates // SETTLED, 3)
    if not (unscored or updates < 4 or updates % every == 0):
        return adaptive
    turn, inside = updates + updates // every, torch.ones_like(forecast[0, 0])
    if len(likelihood) > TUNING_OBSERVATIONS:
        near, inside = _district(likelihood, geometry, turn)
        likelihood, exact = likelihood.where(near), exact and exact.where(near)
        noise = ProjectedCovariance(noise.likelihood.where(near), noise.covariance)
    # A small ensemble spares only one member, or its length would suit a still smaller one.
    folds = 4 if len(forecast) >= FEWEST_FOR_QUARTERS else len(forecast)
    held = torch.arange(len(forecast), device=forecast.device) % folds == turn % folds
    rest = forecast[~held]
    # Signal and noise go through the gain apart, which spares the score their cross term.
    signals = likelihood((forecast[held] - rest.mean(0)).flatten(1))
    innovations = torch.cat([signals, noise.errors(normal)[held]])

    def truth(frame: Tensor) -> Tensor:
        return torch.cat([frame[held] - frame[~held].mean(0), 0 * frame[held]]) * inside

    def estimates(frames: Sequence[Tensor], own: Localisation, share: float = 1.0) -> list[Tensor]:
        gain = Gain.of(likelihood, rest, noise, own, exact, share)
        changes = gain.increments(
            solve(gain.terms, innovations), [frame[~held] for frame in frames]
        )
        return [change * inside for change in changes]

    target = truth(forecast[:, 0])
    # Scores are over the error to be expected. Over the held members' own, a frame in which they
    # happen to lie near the mean would outweigh many others.
    expected = held.sum() * (forecast[:, 0].var(0) * inside).sum() * (1 + 1 / len(rest))

    scored: dict[tuple[int, int, float], Tensor] = {}

    def error(own: Localisation, share: float = 1.0) -> Tensor:
        # Each search below passes through the setting that the one before it chose.
        if (key := (id(own.tiling), own.layers.shape[1], share)) not in scored:
            scored[key] = (estimates([forecast[:, 0]], own, share)[0] - target).square().sum()
        return scored[key]

    def added(scores: Tensor | None, latest: list[Tensor]) -> Tensor:
        total = torch.stack(latest) / expected.clamp_min(1e-30)
        if scores is not None:
            total[: len(scores)] += RETENTION * scores[: len(total)]
        return total

    layers = chosen(adaptive, tilings, geometry).layers
    changes = [error(Localisation(tiling, layers)) - target.square().sum() for tiling in tilings]
    localisation = added(adaptive.localisation, changes)
    spread = signals.square().mean(0).sum()
    lasting = spread / (spread + noise.own_variance_bound().sum())
    # On a map, a longer length takes in so many more observations that their sampling noise can
    # lose the state while errors are still large.
    if min(geometry.sides) > 1:
        lasting = lasting / (1 + (spread / len(likelihood) / SMALL_ERROR**2) ** 2)
    length = _longest_good(localisation, float(lasting))
    adaptive = replace(adaptive, localisation=localisation, length=length)
    if len(candidates := candidate_layers(geometry)) > 1:
        errors = [error(Localisation(tilings[length], layers)) for layers in candidates]
        adaptive = replace(adaptive, vertical=added(adaptive.vertical, errors))
    blend, agreement, own = adaptive.blend, adaptive.agreement, chosen(adaptive, tilings, geometry)
    if exact:
        blend = added(blend, [error(own, share) for share in exact.shares])
    if frames:
        pairs = zip(estimates(frames, own)[::-1], map(truth, frames[::-1]), strict=True)
        agreement = added(agreement, [torch.stack([a * b, a * a]).sum((1, 2)) for a, b in pairs])
    return replace(adaptive, blend=blend, agreement=agreement)


def _district(likelihood: Likelihood, geometry: Geometry, turn: int) -> tuple[Tensor, Tensor]:
    """Select the observations nearest to one of them, and the state elements that lie as near."""
    cell = likelihood.cells(geometry.cells)
    centre = geometry.points[cell[int(turn * 0.6180339887 % 1 * len(likelihood))]]
    distance = (geometry.points - centre).norm(dim=1)
    nearest = distance[cell].argsort(stable=True)[:TUNING_OBSERVATIONS]
    near = torch.zeros_like(cell, dtype=torch.bool).index_fill(0, nearest, True)
    return near, (distance <= distance[cell[nearest[-1]]]).repeat(geometry.variables)

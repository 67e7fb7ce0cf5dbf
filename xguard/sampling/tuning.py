"""Choose the localisation, and the ensemble's share in the gain, by cross-validation.

A quarter of the members play the truth, and are observed through a gain from the others. This
weighs sampling noise against lost information for this ensemble and these observations.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from xguard.priors.covariance import Normal
from xguard.priors.tiling import Tiling
from xguard.sampling.companion import Projected
from xguard.sampling.conditioning import Observed, solve
from xguard.sampling.experience import Experience
from xguard.sampling.kalman import Gain
from xguard.sampling.measurement import Measurement

SHARES = (0.0, 0.2, 0.5, 1.0)
TUNE_EVERY = 8  # updates, after the first few
RETENTION = 0.9


def best(scores: Tensor | None) -> int:
    return 0 if scores is None else int(scores.argmin())


def tuned(
    experience: Experience,
    seen: Measurement,
    forecast: Tensor,
    noise: Observed,
    tilings: Sequence[Tiling],
    exact: Projected | None,
    normal: Normal,
) -> Experience:
    """With this frame's evidence added to the scores, if it is time to. See `Gain.of`."""
    updates = experience.updates
    unscored = experience.localisation is None or (exact and experience.blend is None)
    if not (unscored or updates < 4 or updates % TUNE_EVERY == 0):
        return experience
    held = torch.arange(len(forecast), device=forecast.device) % 4
    held = held == (updates + updates // TUNE_EVERY) % 4
    rest = forecast[~held]
    truths = forecast[held] - rest.mean(0)
    # Signal and noise go through the gain apart, which spares the score their cross term.
    misfits = torch.cat([seen(truths.flatten(1)), noise.errors(normal)[held]])
    targets = torch.cat([truths[:, 0], torch.zeros_like(truths[:, 0])])

    def error(tiling: Tiling, share: float = 1.0) -> Tensor:
        gain = Gain.of(seen, rest, noise, tiling, exact, share)
        (estimates,) = gain.increments(solve(gain.terms, misfits), [rest[:, 0]])
        return (estimates - targets).square().sum() / targets.square().sum().clamp_min(1e-30)

    def added(scores: Tensor | None, errors: list[Tensor]) -> Tensor:
        return torch.stack(errors) + (0 if scores is None else RETENTION * scores)

    localisation = added(experience.localisation, [error(tiling) for tiling in tilings])
    blend, tiling = experience.blend, tilings[best(localisation)]
    if exact:
        blend = added(blend, [error(tiling, share) for share in SHARES])
    return replace(experience, localisation=localisation, blend=blend)

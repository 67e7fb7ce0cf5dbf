"""Fill a frame's holes from the rest of it, by universal kriging on the patterns of other frames.

A frame is x = m + X b + σ r. The columns of X are a constant, the mean pattern m, the frame before
and the departures of other frames from m, and r has a multiscale covariance. Both b and σ are
inferred from the frame itself, so a calm day is filled differently from a patchy one.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from xguard.grid.geometry import Geometry
from xguard.priors.covariance import Normal
from xguard.priors.frames import Frames
from xguard.priors.multiscale import Multiscale
from xguard.priors.vecchia import Regressions, Vecchia

MOST_PATTERNS = 64
MOST_USED = 4096  # The coefficients are inferred from at most this many values of a frame.
# The covariance of r and the spread are fitted to this many frames, with so many members.
TRIAL_FRAMES, TRIAL_MEMBERS = 16, 8
SAME = 1e-3  # A pattern that differs from a frame by less than this share is that very frame.
FEWEST_SEEN = 50  # Fewer values say less about a frame than the dynamics do.
PRIOR_COUNT = 8  # The usual σ counts as much as this many values.


@dataclass(frozen=True)
class Posterior:
    """For each member, b is normal with this `mean` and the precision `root` `root`ᵀ.

    The last column of X is the member's own, and the others are `shared`.
    """

    centre: Tensor
    shared: Tensor
    own: Tensor
    mean: Tensor
    root: Tensor
    sigma: Tensor

    def regression(self, draws: Tensor | None = None) -> Tensor:
        """Return m + X b as (members, cells), for the mean b or for standard normal `draws`."""
        b = self.mean
        if draws is not None:
            b = b + torch.linalg.solve_triangular(
                self.root.mT, draws[..., None].double(), upper=True
            )
        b = b[..., 0].float()
        return self.centre + b[:, :-1] @ self.shared + b[:, -1:] * self.own


class PatternKriging(nn.Module):
    """Holds complete `patterns` (frames, variables, cells), and each variable's kernel `variances`.

    Each variable's draws are widened by its `inflation`. The work is done on the CPU.
    """

    def __init__(
        self, geometry: Geometry, patterns: Tensor, variances: Tensor, inflation: Tensor
    ) -> None:
        super().__init__()
        self.inflation = nn.Buffer(inflation)
        self.patterns, self.variances = nn.Buffer(patterns), nn.Buffer(variances)
        self.points, self.active = geometry.points.detach().cpu(), geometry.active.detach().cpu()
        self.finest = Multiscale.flat(geometry).finest

    @cached_property
    def vecchia(self) -> Vecchia:
        return Vecchia(self.points)

    def suits(self, seen: Tensor) -> bool:
        """Return whether enough is `seen` (state,) of each variable that has holes."""
        count = (seen.cpu().view(self.active.shape) & self.active).sum(1)
        return bool((count >= self.active.sum(1).clamp_max(FEWEST_SEEN)).all())

    def forward(self, frame: Tensor, before: Tensor, normal: Normal) -> Tensor:
        """Draw the NaN in `frame` (state,), for members whose last frames were `before`, or NaN."""
        fields, before = frame.cpu().view(self.active.shape), before.cpu()
        earlier, drawn = before.unflatten(1, self.active.shape), []
        for variable, (field, active) in enumerate(zip(fields, self.active, strict=True)):
            seen, holes = field.isfinite() & active, field.isnan() & active
            if not bool(holes.any()):
                drawn.append(field.expand(len(before), -1))
                continue
            kernel = Multiscale(self.variances[variable].cpu(), self.finest)
            posterior = self._posterior(variable, kernel, field, earlier[:, variable])
            inflation = float(self.inflation[variable])
            regression = posterior.regression(inflation * normal(posterior.mean.shape[1]).cpu())
            residual = torch.where(seen, field - regression, 0).T.contiguous()
            noise = inflation * posterior.sigma[:, None] * normal(int(holes.sum())).cpu()
            self.vecchia.fill(
                self.vecchia.of_holes(kernel.among(self.points), seen, holes), residual, noise.T
            )
            drawn.append(torch.where(holes, regression + residual.T, field))
        return torch.cat(drawn, 1).to(frame.device)

    def fill(self, frames: Frames) -> Frames:
        """Draw the holes of a record, one frame after another."""
        holes, generator = (
            frames.values.isnan() & self.active.flatten(),
            torch.Generator().manual_seed(0),
        )
        values = frames.values.clone()
        follows = set(frames.ends(2).tolist())
        for i in holes.any(1).nonzero()[:, 0].tolist():
            before = values[i - 1] if i in follows else values[i] * torch.nan
            values[i] = self(
                values[i], before[None], lambda n: torch.randn(1, n, generator=generator)
            )
        return frames.replacing(values=values, seen=~holes)

    def _posterior(
        self, variable: int, kernel: Multiscale, field: Tensor, before: Tensor
    ) -> Posterior:
        patterns, active = self.patterns[:, variable].cpu(), self.active[variable]
        seen = field.isfinite() & active
        # A frame's own pattern would hand back the guess that its holes were filled with.
        distance = (patterns[:, seen] - field[seen]).norm(dim=1)
        patterns = patterns[distance >= SAME * distance.mean()]
        centre = patterns.mean(0)
        departures = (patterns - centre) / len(patterns) ** 0.5
        level = active * departures[:, active].square().sum(0).mean().sqrt()
        contrast = (centre - centre[active].mean()) * active
        shared = torch.cat([level[None], contrast[None] / 2, departures])
        own = (before - centre).nan_to_num() * active / 2
        used = self.vecchia.among_seen(kernel.among(self.points), seen, MOST_USED)
        return _inferred(used, torch.where(seen, field - centre, 0), centre, shared, own)


def _inferred(
    used: Regressions, target: Tensor, centre: Tensor, shared: Tensor, own: Tensor
) -> Posterior:
    """Infer b ~ N(0, I) by generalised least squares, and σ by expectation-maximisation."""
    white = used.whitened(torch.cat([target[None], shared, own]).T.contiguous()).double()
    # Each member takes the target, the shared columns and its own one.
    count, common = len(shared) + 1, torch.arange(len(shared) + 1).expand(len(own), -1)
    taken = torch.cat([common, count + torch.arange(len(own))[:, None]], 1)
    moments = (white.T @ white)[taken[:, :, None], taken[:, None]]
    square, cross, gram = moments[:, :1, :1], moments[:, 1:, :1], moments[:, 1:, 1:]
    variance = torch.ones_like(square)
    for _ in range(4):
        root = torch.linalg.cholesky(gram / variance + torch.eye(count))
        inverse = torch.cholesky_inverse(root)
        mean = inverse @ cross / variance
        left = square + mean.mT @ (gram @ mean - 2 * cross) + (inverse * gram).sum((1, 2), True)
        variance = (left + PRIOR_COUNT) / (len(white) + PRIOR_COUNT)
    return Posterior(centre, shared, own, mean, root, variance.flatten().sqrt().float())


def fit_pattern_kriging(frames: Frames, geometry: Geometry) -> PatternKriging:
    """Complete the best-seen frames as patterns, and fit the covariance of what they leave."""
    fields = frames.values.unflatten(1, geometry.active.shape)
    present = (fields.isfinite() & geometry.active).sum((1, 2))
    # The best frame of each stretch is taken, so that every season has its patterns.
    stretches = torch.arange(len(frames)).tensor_split(min(MOST_PATTERNS, len(frames)))
    chosen = torch.stack([own[present[own].argmax()] for own in stretches])
    # A frame that is mostly hidden would give a pattern that is mostly guessed.
    chosen = chosen[present[chosen] >= min(present[chosen].median(), present.max() // 2)]
    flat = Multiscale.flat(geometry)
    patterns = torch.zeros(len(chosen), *geometry.active.shape)
    variances = flat.variances.repeat(geometry.variables, 1)
    model = PatternKriging(geometry, patterns, variances, torch.ones(geometry.variables))
    follows, samples = set(frames.ends(2).tolist()), max(48, 192 // geometry.variables)
    trials = chosen[present[chosen].argsort(descending=True, stable=True)[:TRIAL_FRAMES]].tolist()
    for variable in geometry.active.any(1).nonzero()[:, 0].tolist():
        active = geometry.active[variable]
        own = fields[:, variable].where(active, torch.nan)
        departures = own[chosen] - (mean := _mean_pattern(own))
        levels = departures.nanmean(1, keepdim=True).nan_to_num()
        kernel = flat.fitted(geometry.points, departures - levels, samples)
        for pattern, departure, level in zip(patterns, departures - levels, levels, strict=True):
            seen, residual = departure.isfinite(), departure.nan_to_num()[:, None]
            model.vecchia.fill(
                model.vecchia.of_holes(kernel.among(model.points), seen, active & ~seen), residual
            )
            pattern[variable] = torch.where(active, mean + level + residual[:, 0], 0)

        residuals = []
        for i in trials:
            whole = i in follows and bool(own[i - 1, active].isfinite().all())
            before = own[i - 1] if whole else own[i] * torch.nan
            posterior = model._posterior(variable, kernel, own[i], before[None])
            residuals.append((own[i] - posterior.regression()) / posterior.sigma)
        model.variances[variable] = kernel.fitted(
            geometry.points, torch.cat(residuals), samples
        ).variances
    model.inflation.copy_(_held_out_ratio(model, frames, trials))
    return model


def _held_out_ratio(model: PatternKriging, frames: Frames, trials: list[int]) -> Tensor:
    """Hide the `trials` under other frames' holes, and return each variable's error over spread."""
    generator, active = torch.Generator().manual_seed(0), model.active.flatten()
    holes, sums = frames.values.isnan() & active, torch.full((2, len(model.active)), 1e-30)
    masks = [i for i, own in enumerate(holes) if own.any() and model.suits(~own)]
    unknown = torch.full((TRIAL_MEMBERS, len(active)), torch.nan)
    normal = partial(torch.randn, TRIAL_MEMBERS, generator=generator)
    for turn, trial in enumerate(trials if masks else ()):
        truth, hidden = frames.values[trial], holes[masks[int(turn * 0.618 % 1 * len(masks))]]
        drawn = model(truth.where(~hidden, torch.nan), unknown, normal)
        variance = drawn.var(0)
        error = (drawn.mean(0) - truth) ** 2 - variance / TRIAL_MEMBERS
        scored = torch.stack([error, variance]).where(hidden & ~holes[trial], 0)
        sums += scored.view(2, *model.active.shape).sum(2)
    return (sums[0] / sums[1]).clamp(0.25, 4).sqrt()


def _mean_pattern(fields: Tensor) -> Tensor:
    """Average `fields` (frames, cells) after removing each one's level, which clouds would bias."""
    mean = fields.nanmean(0)
    for _ in range(5):
        mean = (fields - (fields - mean).nanmean(1, keepdim=True)).nanmean(0)
    return mean

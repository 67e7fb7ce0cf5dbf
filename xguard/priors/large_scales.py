"""Dynamics that no stencil can hold: a regression on the leading patterns of the whole state."""

import math

import torch
from torch import Tensor, nn

from xguard.grid.geometry import Geometry
from xguard.priors.frames import Frames, pieces

MOST_MODES, MOST_LAGS = 1024, 2
FRAMES_PER_MODE = 4
WEIGHT_LIMIT = 2**24
PROBE = 256  # The ridge is judged on about this many state elements.
# These are shares of the variance of one state element.
RIDGES = (*(10 ** (k / 2) for k in range(-8, 5)), math.inf)
LEAST_GAIN = 0.005  # The term must save this share of error, beyond the scatter between folds.


class LargeScales(nn.Module):
    """Projects the latest frames on `modes` (modes, state), and applies `weights`.

    Those are (lags, modes, state), oldest first.
    """

    def __init__(self, modes: Tensor, weights: Tensor) -> None:
        super().__init__()
        self.modes, self.weights = nn.Buffer(modes.contiguous()), nn.Buffer(weights.contiguous())

    def forward(self, history: Tensor) -> Tensor:
        # A copy is laid out alike in a run and in one that resumes it, so that sums round alike.
        amplitudes = history[:, -len(self.weights) :].contiguous() @ self.modes.T
        return amplitudes.flatten(1) @ self.weights.flatten(0, 1)


def fit_large_scales(
    frames: Frames, order: int, residuals: Tensor, geometry: Geometry
) -> tuple[LargeScales | None, Tensor]:
    """Regress a stencil's `residuals` on the modes, with a ridge cross-validated for each variable.

    With as many modes as cells, this is the full regression, shrunk towards the stencil. It also
    returns each variable's ratio of held-out to in-sample squared error.
    """
    ends, lags, unchanged = (
        frames.ends(order + 1),
        min(order, MOST_LAGS),
        torch.ones(geometry.variables),
    )
    affordable = WEIGHT_LIMIT // ((lags + 1) * geometry.size)
    rank = min(MOST_MODES, len(ends) // FRAMES_PER_MODE, int(geometry.active.sum()), affordable)
    if not rank:
        return None, unchanged
    modes = _leading_modes(frames.values, rank)
    amplitudes = frames.replacing(values=frames.values @ modes.T)
    predictors = amplitudes.windows(ends - 1, lags).flatten(1)

    probe = geometry.elements(geometry.some_cells(max(8, PROBE // geometry.variables)))
    fold, targets = frames.fold[ends], residuals[:, probe].double()
    parts = [(predictors[fold == k].double(), targets[fold == k]) for k in fold.unique()]
    grams, crosses = (torch.stack([x.T @ (x, y)[i] for x, y in parts]) / len(ends) for i in (0, 1))
    gram, cross = grams.sum(0), crosses.sum(0)

    def relative_errors(fitted: tuple[Tensor, Tensor], scored: tuple[Tensor, Tensor]) -> Tensor:
        """Return the change in squared error, as (ridges, variables)."""
        values, vectors = torch.linalg.eigh(fitted[0])
        own, other, pull = (
            vectors.T @ fitted[1],
            vectors.T @ scored[1],
            vectors.T @ scored[0] @ vectors,
        )
        weights = (own / (values.clamp_min(0) + ridge)[:, None] for ridge in RIDGES)
        changes = torch.stack([(w * (pull @ w - 2 * other)).sum(0) for w in weights])
        return changes.unflatten(1, (geometry.variables, -1)).sum(2) / before

    before = targets.square().mean(0).view(geometry.variables, -1).sum(1).clamp_min(1e-30)
    pairs = zip(grams, crosses, strict=True)
    held_out = torch.stack([relative_errors((gram - g, cross - c), (g, c)) for g, c in pairs])
    change, choice = held_out.sum(0).min(0)
    by_fold = held_out[:, choice, torch.arange(geometry.variables)].mean(1)
    if change.mean() + by_fold.std() * len(by_fold) ** 0.5 > -LEAST_GAIN:
        return None, unchanged

    values, vectors = torch.linalg.eigh(gram)
    ridge = torch.tensor(RIDGES)[choice].repeat_interleave(geometry.cells)
    weights = torch.empty(lags * rank, geometry.size)
    for own in pieces(torch.arange(geometry.size), len(ends)):
        turned = vectors.T @ (predictors.T @ residuals[:, own]).double() / len(ends)
        weights[:, own] = (vectors @ (turned / (values.clamp_min(0)[:, None] + ridge[own]))).float()
    left = (targets - (predictors @ weights[:, probe]).double()).square().mean(0)
    in_sample = left.view(geometry.variables, -1).sum(1) / before
    ratio = (1 + change) / in_sample.clamp_min(1e-12)
    return LargeScales(modes, weights.view(lags, rank, -1)), ratio


def _leading_modes(values: Tensor, rank: int) -> Tensor:
    """Span the leading patterns of `values` (frames, state), by one round of subspace iteration.

    Any orthonormal basis of that span will do, because a ridge treats all directions alike.
    """
    mixtures = torch.randn(rank, len(values), generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.qr((mixtures @ values).T).Q
    return torch.linalg.qr(values.T @ (values @ basis)).Q.T

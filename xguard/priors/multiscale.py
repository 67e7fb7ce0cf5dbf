"""A parametric covariance that needs only positions: white noise, and a Gaussian for each octave.

Free variances at lengths that double can follow any spectrum that falls with the wavenumber, such
as a Matérn's of any range and smoothness.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from xguard.grid.geometry import Geometry
from xguard.grid.tiling import bumps
from xguard.priors.covariance_levels import Separable

FINEST = 0.75  # The shortest length is this share of the spacing.
SAMPLE = 48  # The likelihood is that of independent samples of this many cells.
ITERATIONS, CONVERGED = 30, 1e-5
NEGLIGIBLE = 1e-4  # A term with less than this share of the variance is left out.
LEAST_WHITE = 1e-6  # This share of white noise keeps the covariance of a smooth field regular.


class Multiscale:
    """k(d) = Σ_j v_j exp(-d² / 2 ℓ_j²), plus white noise.

    `variances` holds the white noise and then each v_j. The lengths double from `finest` on.
    """

    def __init__(self, variances: Tensor, finest: float) -> None:
        self.variances, self.finest = variances, finest

    @classmethod
    def flat(cls, geometry: Geometry) -> Multiscale:
        """Return equal variances, at all the lengths that a grid resolves."""
        finest = FINEST * geometry.spacing
        count = max(1, math.ceil(math.log2(geometry.extent / finest)))
        return cls(torch.full((count + 1,), 1 / (count + 1), dtype=torch.float64), finest)

    @property
    def lengths(self) -> list[float]:
        return [self.finest * 2**octave for octave in range(len(self.variances) - 1)]

    def __call__(self, points: Tensor) -> Tensor:
        """Return the covariance matrices of `points` (..., count, d)."""
        white, *variances = self.variances.tolist()
        term = squared_distances(points).mul_(-0.5 / self.lengths[-1] ** 2).exp_()
        total = variances[-1] * term
        for variance in variances[-2::-1]:
            # Halving the length raises a Gaussian to the fourth power. The floor avoids subnormal
            # numbers, which are slow.
            total.add_(term.clamp_min_(1e-30).square_().square_(), alpha=variance)
        total.diagonal(dim1=-2, dim2=-1).add_(white + LEAST_WHITE * sum(variances) + 1e-300)
        return total

    def among(self, points: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the covariance as a function of rows of `points`."""
        return lambda rows: self(points[rows])

    def fitted(self, points: Tensor, fields: Tensor, samples: int = 192) -> Multiscale:
        """Maximise the likelihood of `fields` (frames, cells), which have mean zero or are NaN."""
        generator, seen = torch.Generator().manual_seed(0), fields.isfinite()
        frames = (seen.sum(1) > 1).nonzero()[:, 0]
        if not len(frames) or not bool(fields.nan_to_num().any()):
            return self
        frames = frames[torch.randint(len(frames), (samples,), generator=generator)]
        cells = torch.stack([round_one_cell(points, seen[i], SAMPLE, generator) for i in frames])
        real, values = seen[frames[:, None], cells], fields[frames[:, None], cells].nan_to_num()
        squared = squared_distances(points[cells])
        gaussians = [(squared * (-0.5 / length**2)).clamp_min(-60).exp() for length in self.lengths]
        terms = torch.stack([torch.eye(cells.shape[1]).expand_as(squared), *gaussians])
        terms *= real[:, :, None] & real[:, None]

        first = self.variances * values.square().mean() / self.variances.sum()
        moments = values.double()[:, :, None] * values[:, None]
        padding = torch.diag_embed((~real).double())
        return Multiscale(likeliest_weights(terms, moments, first, padding), self.finest)


def likeliest_weights(
    terms: Tensor, moments: Tensor, first: Tensor, fixed: Tensor | float = 0
) -> Tensor:
    """Fit the covariance `fixed` + Σ_j w_j `terms`_j to samples with these second `moments`.

    The terms are (j, samples, count, count). Each update multiplies the weights, from the `first`
    on, so they stay positive. It has no effect where the likelihood is at its maximum.
    """
    weights = first
    for _ in range(ITERATIONS):
        total = torch.tensordot(weights, terms, 1) + fixed
        total.diagonal(dim1=1, dim2=2).add_(LEAST_WHITE * weights.sum())
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(total))
        observed = terms.flatten(1) @ (inverse @ moments @ inverse).flatten()
        expected = terms.flatten(1) @ inverse.flatten()
        change = weights * ((observed / expected).nan_to_num().clamp_min(0) ** 0.8 - 1)
        weights = weights + change
        # This is the gain in the log likelihood of one value, to first order.
        if float(change @ (observed - expected)) < CONVERGED * total.shape[:2].numel():
            break
    return weights


def fit_separable(samples: Tensor, geometry: Geometry) -> list[Separable]:
    """Fit a level for white noise and for each octave to `samples` that have unit variance.

    The variables are turned into uncorrelated modes, as in a variational analysis, and modes of
    about the same rank share a kernel.
    """
    fields = samples[:: 1 + samples.numel() // 2**22].unflatten(1, geometry.active.shape)
    inside, flat = geometry.active.any(0), Multiscale.flat(geometry)
    # One more octave stands for what is the same all over the domain.
    lengths = [0, *flat.lengths, math.inf]
    flat = Multiscale(torch.ones(len(lengths)).double(), flat.finest)
    series = F.normalize(fields.transpose(0, 1).flatten(1).double())
    sizes, modes = (part.flip(-1) for part in torch.linalg.eigh(series @ series.T))
    sizes, octave = sizes.clamp_min(0), torch.arange(1, len(sizes) + 1).log2().ceil()
    amplitudes = F.normalize(modes.T @ series).view(len(sizes), -1, geometry.cells)
    shares = torch.empty(len(flat.variances), len(sizes), dtype=torch.float64)
    for own in (octave == each for each in octave.unique()):
        pooled = amplitudes[own].flatten(0, 1).where(inside, torch.nan)
        variances = flat.fitted(geometry.points, pooled, 64).variances
        shares[:, own] = (variances / variances.sum())[:, None]
    scale = geometry.active.flatten().float()
    return [
        Separable(*bumps(geometry, length), (modes * (sizes * share).sqrt()).float(), scale)
        for length, share in zip(lengths, shares, strict=True)
        if length == 0 or share.max() > NEGLIGIBLE
    ]


def round_one_cell(points: Tensor, seen: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Choose `seen` cells round a random one, with about as many in each octave of distance."""
    chance = torch.rand(len(points), generator=generator)
    centre = points[torch.where(seen, chance, -1).argmax()]
    distance = (points - centre).norm(dim=1) * chance.sqrt()
    return torch.where(seen, distance, math.inf).topk(min(count, len(points)), largest=False)[1]


def squared_distances(points: Tensor) -> Tensor:
    near = (points - points[..., :1, :]).double()
    norms = near.square().sum(-1)
    return (near @ near.mT).mul_(-2).add_(norms[..., None]).add_(norms[..., None, :]).clamp_min_(0)

"""Estimate a non-stationary covariance from few samples, by tapering it with distance.

The leading patterns are kept whole, because a taper would roughen them, and only the rest is
tapered. A large grid is tapered by overlapping tiles. With weights W_j whose squares sum to one in
every cell, Σ_j W_j C W_j keeps the variances of C, stays positive semi-definite, and vanishes
beyond two radii.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice, repeat

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xguard.grid.geometry import Geometry
from xguard.priors.covariance import Circulant, Covariance, Patches
from xguard.priors.frames import pieces

DENSE_LIMIT = 2048  # Up to this many state elements, the tapered covariance is kept whole.
LEVEL_LIMIT = 2**24  # One level of patches holds at most this many values.
MOST_LEVELS = 5
UNEXPLAINED = 0.002  # Less than this share of the variance is not worth another level.
# A taper is judged on this many state elements, which may lie in this many clusters.
PROBE, CLUSTERS = 256, 4
PROBED_VARIABLES = 6
NUGGETS = (1e-6, 1e-4, 1e-3, 1e-2, 0.1, 0.5)
WHOLE_PATTERNS = (0, 4, 16, 64)
MOST_PATTERNS = 64  # A tile keeps at most this many.
RADIUS_PER_LENGTH = 1.8  # Tiles of this radius taper about like a Gaussian of length one.


@dataclass(frozen=True)
class Taper:
    """Keeps some leading `patterns`, tapers the rest over a `length`, and adds a white `nugget`."""

    patterns: int
    length: float
    nugget: float

    def __call__(self, correlation: Tensor, leading: Tensor, distances: Tensor) -> Tensor:
        """Regularise a `correlation`, whose `leading` patterns are columns, largest first."""
        whole = leading[:, : self.patterns] @ leading[:, : self.patterns].T
        weight = torch.exp(-0.5 * (distances / self.length) ** 2)
        tapered = (1 - self.nugget) * torch.lerp(whole, correlation, weight)
        tapered.diagonal().add_(self.nugget)
        return tapered


@dataclass(frozen=True)
class Tiling:
    """State indices and weights, both (tiles, size). Padding has weight zero."""

    index: Tensor
    weight: Tensor

    def by_variable(self, variables: int) -> "Tiling":
        shape = variables * len(self.index), -1
        return Tiling(self.index.view(shape), self.weight.reshape(shape))


def tile(geometry: Geometry, length: float) -> Tiling:
    """Cover the domain with tiles whose taper has about this `length`, which may be infinite."""
    inside = geometry.active.any(0).nonzero()[:, 0]
    if math.isinf(length):
        index = geometry.elements(inside)[None]
        return Tiling(index, torch.ones(index.shape, device=index.device))

    radius, points = RADIUS_PER_LENGTH * length, geometry.points[inside].cpu().numpy()
    tree, covered, members, bumps = KDTree(points), np.zeros(len(points), bool), [], []
    total = np.zeros(len(points), np.float32)
    # Each cell that no tile covers well yet becomes the centre of one.
    for centre in np.random.default_rng(0).permutation(len(points)):
        if not covered[centre]:
            near = np.array(tree.query_ball_point(points[centre], radius, return_sorted=True))
            squared = ((points[near] - points[centre]) ** 2).sum(1) / np.float32(radius**2)
            covered[near[squared <= 0.6**2]] = True
            members.append(torch.from_numpy(near))
            bumps.append(torch.from_numpy(bump := (1 - squared) ** 2))
            total[near] += bump**2
    cells = pad_sequence(members, batch_first=True)
    weight = pad_sequence(bumps, batch_first=True) / torch.from_numpy(total)[cells].sqrt()
    cells, weight = inside[cells.to(inside.device)], weight.to(inside.device)
    return Tiling(geometry.elements(cells), weight.repeat(1, geometry.variables))


def fit_covariance(
    samples: Tensor,
    fold: Tensor,
    geometry: Geometry,
    given: Taper | None = None,
    *,
    stationary: bool = False,
    filled: bool = False,
) -> Covariance:
    """Estimate the tapered second moment of `samples` (samples, state).

    A large grid keeps the leading patterns of overlapping tiles, at several scales. A `stationary`
    system is the same everywhere, so a small map of one needs no taper.
    """
    if stationary and min(geometry.shape) > 1 and geometry.size <= DENSE_LIMIT:
        return _averaged_over_shifts(samples, geometry)
    deviation = _deviation(samples, geometry)
    taper = given or choose_taper(samples, fold, geometry, filled=filled)
    inside = geometry.active.flatten().nonzero()[:, 0]
    if len(inside) <= DENSE_LIMIT:
        parts = (part[:, inside].double() / deviation[inside] for part in pieces(samples))
        correlation = torch.as_tensor(sum(part.T @ part for part in parts)) / len(samples)
        leading = _leading(correlation) if taper.patterns else correlation[:, :0]
        tapered = taper(correlation, leading, _distances(geometry, inside))
        factor = torch.linalg.cholesky(tapered).float()
        whole = Patches(inside[None], factor[None])
        return Covariance([whole], torch.zeros(geometry.size)).scaled(deviation)

    nugget = taper.nugget
    if given is None:  # Scattered cells of a large grid cannot tell fine structure from noise.
        nugget = min(nugget, choose_taper(samples, fold, geometry, clustered=True).nugget)
    remainder = samples[:: math.ceil(len(samples) / 1024)] / deviation.clamp_min(1e-7)
    left, levels = (1 - nugget) * geometry.active.flatten(), []
    whole_domain = [(tile(geometry, math.inf), taper.patterns)] if taper.patterns else []
    tilings = islice(_ever_finer(geometry, taper.length), MOST_LEVELS)
    for tiling, most in chain(whole_domain, zip(tilings, repeat(MOST_PATTERNS))):
        # Overlapping tiles take more from the samples than they explain. That is smooth, and
        # would otherwise end as white noise.
        remainder *= left.sqrt() / torch.linalg.vector_norm(remainder, dim=0).clamp_min(1e-6)
        level, remainder = _leading_patterns(remainder, tiling, most)
        levels.append(level)
        left = (left - Covariance([level], torch.zeros(geometry.size)).variance()).clamp_min(0)
        if left.sum() < UNEXPLAINED * len(inside):
            break
    return Covariance(levels, (left + nugget).sqrt()).scaled(deviation)


def _ever_finer(geometry: Geometry, length: float) -> Iterator[Tiling]:
    """Yield finer and finer tilings. Every second one gives each variable its own patterns."""
    finest = 2 * geometry.spacing
    for apart in cycle((False, True)):
        tiling = tile(geometry, length)
        yield tiling.by_variable(geometry.variables) if apart else tiling
        if length <= finest:
            return
        length = max(min(length, geometry.extent) / 2, finest)


def _averaged_over_shifts(samples: Tensor, geometry: Geometry) -> Covariance:
    """Estimate a stationary covariance, whose factor is the root of the mean cross-spectrum."""
    fields = (part.double().unflatten(1, (-1, *geometry.shape)) for part in pieces(samples))
    products = (torch.einsum("bvyx,bwyx->yxvw", s, s.conj()) for s in map(torch.fft.fft2, fields))
    power = torch.as_tensor(sum(products)) / (len(samples) * geometry.cells)
    white = NUGGETS[1] * power.diagonal(dim1=2, dim2=3).mean((0, 1))
    values, vectors = torch.linalg.eigh(power + white.diag())
    root = vectors * values.clamp_min(0).sqrt()[..., None, :] @ vectors.mH
    kernel = torch.fft.ifft2(root.permute(2, 3, 0, 1)).real.float()
    level = Circulant(kernel, geometry.active.flatten().float())
    return Covariance([level], torch.zeros(geometry.size))


def _deviation(samples: Tensor, geometry: Geometry) -> Tensor:
    variance = sum(part.double().square().sum(0) for part in pieces(samples)) / len(samples)
    return torch.as_tensor(variance).sqrt().clamp_min(1e-7).float() * geometry.active.flatten()


def _distances(geometry: Geometry, elements: Tensor) -> Tensor:
    points = geometry.points[elements % geometry.cells].double()
    return torch.cdist(points, points)


def _leading(correlation: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(correlation)
    return (vectors * values.clamp_min(0).sqrt()[..., None, :]).flip(-1)


def choose_taper(
    samples: Tensor,
    fold: Tensor,
    geometry: Geometry,
    *,
    clustered: bool = False,
    filled: bool = False,
) -> Taper:
    """Choose the length and the nugget that make held-out folds most likely, and then the patterns.

    It is judged on a few hundred state elements, which are scattered or in a few clusters.
    """
    deviation = _deviation(samples, geometry)
    variables = torch.arange(
        0, geometry.variables, math.ceil(geometry.variables / PROBED_VARIABLES)
    )
    count = PROBE // len(variables)
    cells = geometry.some_cells(CLUSTERS if clustered else count)
    if clustered:
        away = (geometry.points[cells, None] - geometry.points).norm(dim=2)
        away[:, ~geometry.active.any(0)] = math.inf
        cells = away.argsort(stable=True)[:, : count // CLUSTERS].unique()
    probe = geometry.elements(cells).view(geometry.variables, -1)[variables].flatten()
    probe = probe[deviation[probe] > 0]
    distances, values = _distances(geometry, probe), samples[:, probe].double() / deviation[probe]
    folds = [values[fold == k] for k in fold.unique()]
    held = torch.stack([part.T @ part for part in folds])
    counts = torch.tensor([len(part) for part in folds], dtype=torch.float64)
    rest = (held.sum(0) - held) / (len(samples) - counts)[:, None, None]

    leading = _leading(rest)

    def neg_log_likelihood(taper: Taper) -> float:
        total = 0.0
        for others, patterns, own, count in zip(rest, leading, held, counts, strict=True):
            root = torch.linalg.cholesky(taper(others, patterns, distances))
            quadratic = (torch.cholesky_inverse(root) * own).sum()
            total += float(quadratic + 2 * count * root.diagonal().log().sum())
        return total

    def squared_error(taper: Taper) -> float:
        parts = zip(rest, leading, held / counts[:, None, None], strict=True)
        return sum(float((taper(a, b, distances) - own).square().sum()) for a, b, own in parts)

    best = min(
        (Taper(0, a, b) for a in geometry.lengths(1.5) for b in NUGGETS), key=neg_log_likelihood
    )
    # If holes were `filled`, whole patterns would be fitted to their own draws, and narrow them.
    if math.isinf(best.length) or filled:
        return best
    # The likelihood is ruled by the many fine patterns, and hardly notices harm to the few large.
    return min((replace(best, patterns=count) for count in WHOLE_PATTERNS), key=squared_error)


def _leading_patterns(samples: Tensor, tiling: Tiling, most: int) -> tuple[Patches, Tensor]:
    """Find each tile's leading patterns by subspace iteration, and remove them from the samples."""
    tiles, size = tiling.index.shape
    rank = min(len(samples), size, most, max(8, LEVEL_LIMIT // (tiles * size)))
    start = torch.randn(len(samples), rank, generator=torch.Generator().manual_seed(0))
    factor, by_element = torch.empty(tiles, size, rank), samples.T.contiguous()
    remainder = by_element.clone()
    for j, (index, weight) in enumerate(zip(tiling.index, tiling.weight, strict=True)):
        local, basis = by_element[index].mul_(weight[:, None]), start
        for _ in range(2):
            basis = torch.linalg.qr(local.T @ (local @ basis)).Q
        factor[j] = local @ basis
        remainder.index_add_(0, index, (weight[:, None] * factor[j]) @ basis.T, alpha=-1)
    return Patches(tiling.index, factor), remainder.T

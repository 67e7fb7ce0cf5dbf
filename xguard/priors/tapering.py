"""Estimate a non-stationary covariance from few samples.

The sample covariance is tapered with distance, by overlapping tiles on a large grid. Its leading
patterns are kept whole, because a taper would roughen them. It is then blended with a parametric
covariance, with the weights that make held-out samples most likely.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle

import torch
from torch import Tensor

from xguard.grid.geometry import Geometry
from xguard.priors.covariance import DENSE_LIMIT, Covariance
from xguard.priors.covariance_levels import Circulant, FourierCirculant, Level, Patches
from xguard.priors.frames import pieces
from xguard.priors.linear_systems import invert
from xguard.priors.multiscale import NEGLIGIBLE, fit_separable, likeliest_weights, round_one_cell
from xguard.priors.search import descend
from xguard.priors.tile_patterns import TileEstimate

MOST_SAMPLES = 1024  # Tiles take at most this many samples of one load.
LEAST_WORTHWHILE = 0.05  # Tiles are costly, so they are dropped if they get less weight than this.
# A taper is judged on this many state elements, of at most so many variables.
PROBE = 256
PROBED_VARIABLES = 6
CONVOLVED_LIMIT = 2**13  # An observation of a convolution costs a row as long as the state.
NUGGETS = (1e-6, 1e-4, 1e-3, 1e-2, 0.1, 0.5)
WHOLE_PATTERNS = (0, 4, 16, 64)
BLEND_PROBES, BLEND_SIZE = 5, 192  # The blend is judged on this many sets of so many elements.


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


def fit_covariance(
    samples: Tensor,
    fold: Tensor,
    geometry: Geometry,
    more: Iterable[Tensor] = (),
    *,
    stationary: bool = False,
    filled: bool = False,
) -> Covariance:
    """Estimate the second moment of `samples` (samples, state), and of `more` that are streamed.

    A `stationary` system is the same everywhere, so a small map of one needs no taper. See
    `choose_taper` for `filled`.
    """
    if stationary and min(geometry.shape) > 1 and geometry.size <= DENSE_LIMIT:
        kernel = _stationary_kernel(chain([samples], more), geometry)
        level = Circulant(kernel, geometry.active.flatten().float())
        return Covariance([level], torch.zeros(geometry.size))
    taper = choose_taper(samples, fold, geometry, filled=filled)
    deviation = _deviation(samples, geometry).clamp_min(1e-7)
    parametric = fit_separable(samples[:: math.ceil(len(samples) / 256)] / deviation, geometry)
    if int(geometry.active.sum()) > DENSE_LIMIT:
        return _tiled(samples, fold, geometry, more, taper, parametric)

    inside = geometry.active.flatten().nonzero()[:, 0]
    correlation, scale, count = _correlation(chain([samples], more), geometry)
    terms, moments = [], []
    for k, probe in zip(cycle(fold.unique()), _probes(geometry)):
        place = torch.searchsorted(inside, probe)
        held = samples[fold == k][:, inside].double() / scale[inside]
        rest = (count * correlation - held.T @ held) / (count - len(held))
        leading = _leading(rest, taper.patterns)[place]
        own = taper(rest[place][:, place], leading, _distances(geometry, probe))
        terms.append(torch.stack([own, *_matrices(parametric, probe, geometry)]))
        moments.append(held[:, place].T @ held[:, place] / len(held))
    weight, levels, nugget = _blend(terms, moments, parametric, geometry)
    total = weight * taper(
        correlation, _leading(correlation, taper.patterns), _distances(geometry, inside)
    )
    total += Covariance(levels, nugget).among(inside).dense()
    size = total.diagonal().sqrt()
    return _whole(total / size / size[:, None], scale)


def tapered_covariance(samples: Tensor, geometry: Geometry, taper: Taper) -> Covariance:
    """Apply a `taper` that keeps no patterns to the covariance of a small grid."""
    correlation, scale, _ = _correlation([samples], geometry)
    distances = _distances(geometry, scale.nonzero()[:, 0])
    return _whole(taper(correlation, correlation[:, :0], distances), scale)


def _correlation(loads: Iterable[Tensor], geometry: Geometry) -> tuple[Tensor, Tensor, int]:
    """Return the correlation of the active elements, all deviations, and the number of samples."""
    active, count = geometry.active.flatten(), 0
    total = torch.zeros(2 * [int(active.sum())], dtype=torch.float64)
    for part in (part[:, active].double() for load in loads for part in pieces(load)):
        total, count = total.addmm_(part.T, part), count + len(part)
    size = (total.diagonal() / count).sqrt().clamp_min(1e-7)
    scale = torch.zeros(geometry.size).masked_scatter(active, size.float())
    return total / count / size / size[:, None], scale, count


def _whole(correlation: Tensor, scale: Tensor) -> Covariance:
    whole = Patches(scale.nonzero().T, torch.linalg.cholesky(correlation).float()[None])
    return Covariance([whole], torch.zeros_like(scale)).scaled(scale)


def _probes(geometry: Geometry) -> list[Tensor]:
    """Choose a few sets of state elements, with pairs at all distances and of all variables."""
    generator, active = torch.Generator().manual_seed(0), geometry.active.flatten()
    points, count = (
        geometry.points.repeat(geometry.variables, 1),
        min(BLEND_SIZE, int(active.sum())),
    )
    return [round_one_cell(points, active, count, generator) for _ in range(BLEND_PROBES)]


def _matrices(levels: Sequence[Level], probe: Tensor, geometry: Geometry) -> list[Tensor]:
    """Return each level's covariance of the elements in `probe`, and then white noise."""
    alone = (Covariance([level], torch.zeros(geometry.size)) for level in levels)
    return [*(each.among(probe).dense() for each in alone), torch.eye(len(probe)).double()]


def _blend(
    terms: list[Tensor], moments: list[Tensor], parametric: Sequence[Level], geometry: Geometry
) -> tuple[float, list[Level], Tensor]:
    """Return the weight of the first of `terms`, and the parametric levels and nugget to add."""
    stacked, active = torch.stack(terms, 1), geometry.active.flatten()
    first = torch.tensor([0.7, *[0.3] * len(parametric), 0.01], dtype=torch.float64)
    weights = likeliest_weights(stacked, held_out := torch.stack(moments), first)

    def misfit(weights: Tensor) -> float:
        total = torch.tensordot(weights, stacked, 1)
        return float(torch.linalg.eigvalsh(total).log().sum() + (invert(total) * held_out).sum())

    if any(isinstance(level, FourierCirculant) for level in parametric):
        # Tiles then say much the same, and the iteration is slow to find that they add nothing.
        first[0] = 0
        weights = min(likeliest_weights(stacked, held_out, first), weights, key=misfit)
    shares = weights * stacked.diagonal(dim1=2, dim2=3).mean((1, 2))
    own, *others, white = (weights / shares.sum()).tolist()
    kept = zip(parametric, others, shares[1:] > NEGLIGIBLE * shares.sum(), strict=False)
    levels = [level.scaled(active * weight**0.5) for level, weight, keep in kept if keep]
    return own, levels, active * max(white, NUGGETS[0]) ** 0.5


def _tiled(
    samples: Tensor,
    fold: Tensor,
    geometry: Geometry,
    more: Iterable[Tensor],
    taper: Taper,
    parametric: Sequence[Level],
) -> Covariance:
    """Keep the leading patterns of overlapping tiles, at several scales, one load at a time."""
    deviation, held = _deviation(samples, geometry).clamp_min(1e-7), fold == fold[len(fold) // 2]
    tiles, last = TileEstimate(geometry, taper.patterns, taper.length), samples[held]
    probes = _probes(geometry)
    if all(geometry.periodic) and min(geometry.shape) > 1 and geometry.size <= CONVOLVED_LIMIT:
        # On a torus, every shift of a sample is a sample too, if the correlation is stationary.
        kernel = _stationary_kernel([samples[~held] / deviation], geometry)
        parametric = [*parametric, FourierCirculant(kernel, geometry.active.flatten().float())]
    others = [torch.stack(_matrices(parametric, probe, geometry)) for probe in probes]
    probed = ((last[:, probe] / deviation[probe]).double() for probe in probes)
    moments = [values.T @ values / len(values) for values in probed]

    def blend() -> tuple[float, list[Level], Tensor]:
        own = (tiles.covariance().among(probe).dense()[None] for probe in probes)
        return _blend(
            list(map(torch.cat, zip(own, others, strict=True))), moments, parametric, geometry
        )

    def add(load: Tensor) -> None:
        tiles.add(load[:: math.ceil(max(len(load), len(samples)) / MOST_SAMPLES)] / deviation)

    add(samples[~held])
    weight, levels, nugget = blend()
    squares, count = torch.linalg.vector_norm(samples, dim=0) ** 2, len(samples)
    for load in more:
        squares, count = squares + torch.linalg.vector_norm(load, dim=0) ** 2, count + len(load)
        if weight > LEAST_WORTHWHILE:
            add(load)
    if weight > LEAST_WORTHWHILE:
        weight, levels, nugget = blend() if count > len(samples) else (weight, levels, nugget)
        add(last)
        estimate = tiles.covariance().scaled(geometry.active.flatten() * weight**0.5)
        levels = [*estimate.patches, *levels]
    total, variance = Covariance(levels, nugget), squares / count
    return total.scaled(
        (variance.clamp_min(1e-14) / total.variance().clamp_min(1e-30)).sqrt()
        * geometry.active.flatten()
    )


def _stationary_kernel(loads: Iterable[Tensor], geometry: Geometry) -> Tensor:
    """Estimate the factor of a stationary covariance, as the root of the mean cross-spectrum."""
    power, count = torch.zeros(1), 0
    for part in (part for load in loads for part in pieces(load)):
        spectra = torch.fft.fft2(part.double().unflatten(1, (-1, *geometry.shape)))
        power = power + torch.einsum("bvyx,bwyx->yxvw", spectra, spectra.conj())
        count += len(part)
    power = power / (count * geometry.cells)
    white = NUGGETS[1] * power.diagonal(dim1=2, dim2=3).mean((0, 1))
    values, vectors = torch.linalg.eigh(power + white.diag())
    root = vectors * values.clamp_min(0).sqrt()[..., None, :] @ vectors.mH
    return torch.fft.ifft2(root.permute(2, 3, 0, 1)).real.float()


def _deviation(samples: Tensor, geometry: Geometry) -> Tensor:
    variance = sum(part.double().square().sum(0) for part in pieces(samples)) / len(samples)
    return torch.as_tensor(variance).sqrt().clamp_min(1e-7).float() * geometry.active.flatten()


def _distances(geometry: Geometry, elements: Tensor) -> Tensor:
    points = geometry.points[elements % geometry.cells].double()
    return torch.cdist(points, points)


def _leading(correlation: Tensor, count: int) -> Tensor:
    """Return the `count` leading patterns as columns, by subspace iteration."""
    size, generator = len(correlation), torch.Generator().manual_seed(0)
    if not count:
        return correlation[:, :0]
    basis = torch.randn(size, min(size, 2 * count + 8), generator=generator).double()
    for _ in range(3):
        basis = torch.linalg.qr(correlation @ basis).Q
    # This is Nyström's approximation, which leaves a remainder that is still a covariance.
    values, vectors = torch.linalg.eigh(basis.T @ (image := correlation @ basis))
    values = values.clamp_min(1e-9 * values[-1])
    return (image @ vectors / values.sqrt()).flip(1)[:, :count]


def choose_taper(
    samples: Tensor, fold: Tensor, geometry: Geometry, *, filled: bool = False
) -> Taper:
    """Choose the length and the nugget that make held-out folds most likely, and then the patterns.

    It is judged on a few hundred scattered state elements. If holes were `filled`, no pattern is
    kept whole, since it would be fitted to its own draws, and narrow them.
    """
    deviation = _deviation(samples, geometry)
    variables = torch.arange(
        0, geometry.variables, math.ceil(geometry.variables / PROBED_VARIABLES)
    )
    cells = geometry.some_cells(PROBE // len(variables))
    probe = geometry.elements(cells).view(geometry.variables, -1)[variables].flatten()
    probe = probe[deviation[probe] > 0]
    distances, values = _distances(geometry, probe), samples[:, probe].double() / deviation[probe]
    folds = [values[fold == k] for k in fold.unique()]
    held = torch.stack([part.T @ part for part in folds])
    counts = torch.tensor([len(part) for part in folds], dtype=torch.float64)
    rest = (held.sum(0) - held) / (len(samples) - counts)[:, None, None]

    leading = [_leading(others, WHOLE_PATTERNS[-1]) for others in rest]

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

    lengths = geometry.lengths(1.5)
    length, nugget = descend(
        lambda i, j: neg_log_likelihood(Taper(0, lengths[i], NUGGETS[j])),
        (len(lengths), len(NUGGETS)),
    )
    best = Taper(0, lengths[length], NUGGETS[nugget])
    if math.isinf(best.length) or filled:
        return best
    # The likelihood is ruled by the many fine patterns, and hardly notices harm to the few large.
    return min((replace(best, patterns=count) for count in WHOLE_PATTERNS), key=squared_error)

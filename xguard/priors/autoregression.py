"""Linear dynamics: a regression on a stencil in the last few frames, and on the large scales."""

import math
from collections.abc import Iterable, Mapping
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xguard.grid.geometry import Geometry
from xguard.priors.frames import Frames, pieces
from xguard.priors.large_scales import WEIGHT_LIMIT, LargeScales, fit_large_scales
from xguard.priors.linear_systems import solve
from xguard.priors.search import descend
from xguard.priors.storage import section

ORDERS = (1, 2, 4)
# A longer history costs time in every later call, so each frame must save this share of error.
ORDER_COST = 0.005
KEPT_MOMENTS = 3 * 2**24  # This many values are kept, since another ridge may be tried.
RIDGES = tuple(10 ** (k / 2) for k in range(-10, 5))
SHARED_RIDGE = 1e-3  # The stencil that all cells share has far more data, and so far less ridge.
# Up to this many variables and levels, each is regressed on the whole stencil of all. Beyond that,
# each has its own stencil, and the same cell of this many others.
MOST_COUPLED = 4
LARGEST_GROWTH = 0.999
# One lasting mode would keep about 1 / √size of a random start, and so far more than this share of
# that. A start that has grown by as much as the second figure is plainly unstable.
DIED_OUT, BLOWN_UP = 1e-3, 1e8
LONGEST_MEMORY = 1000


class Autoregression(nn.Module):
    """Gives the mean of the next frame from a `history` (batch, order, state), oldest first.

    `weights` is (variables, cells, order, variables, offsets), with one cell if all share it. With
    `partners` (variables, count), the last two axes are instead (1, offsets + count); see
    `_sources`.
    """

    def __init__(
        self,
        geometry: Geometry,
        offsets: Tensor,
        weights: Tensor,
        large_scales: LargeScales | None = None,
        partners: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.large_scales = large_scales
        self.offsets = nn.Buffer(offsets)
        self.weights = nn.Buffer(weights)
        self.register_buffer("partners", partners)
        self.order = weights.shape[2]
        sources = _sources(geometry, offsets, partners)
        sources = torch.cat([sources + lag * geometry.size for lag in range(self.order)], 2)
        self.sources = nn.Buffer(sources, persistent=False)
        self.active = nn.Buffer(geometry.active.flatten(), persistent=False)

    def forward(self, history: Tensor) -> Tensor:

        table = history.flatten(1).T.contiguous()
        sources = self.sources.expand(len(self.weights), -1, -1)
        rows = [
            _weighted_sums(table, *own)
            for own in zip(sources, self.weights.flatten(2), strict=True)
        ]
        local = torch.cat(rows).T
        return (local + self.large_scales(history) if self.large_scales else local) * self.active

    @classmethod
    def restore(cls, geometry: Geometry, tensors: Mapping[str, Tensor]) -> Autoregression:
        large_scales = LargeScales(**own) if (own := section(tensors, "large_scales")) else None
        return cls(
            geometry, tensors["offsets"], tensors["weights"], large_scales, tensors.get("partners")
        )

    def residuals(self, frames: Frames) -> Tensor:
        """Return the error of each step of `frames` that has a whole history."""
        ends, size = frames.ends(self.order + 1), frames.values.shape[1]
        errors = torch.empty(len(ends), size)
        for rows in pieces(torch.arange(len(ends)), self.order * size):
            windows = frames.windows(ends[rows], self.order + 1)
            errors[rows] = windows[:, -1] - self(windows[:, :-1])
        return errors

    def towards_persistence(self, share: Tensor, geometry: Geometry) -> None:
        """Blend each variable's forecast with a `share` of its last frame, and stay stable."""
        self.weights.mul_((1 - share).view(-1, 1, 1, 1, 1))
        for variable, own in enumerate(share):
            self.weights[variable, :, -1, variable % self.weights.shape[3], 0] += own
        if large := self.large_scales:
            large.weights.unflatten(2, (len(share), -1)).mul_(1 - share[:, None])
        _damp(self, _growth(self, geometry))


def _weighted_sums(table: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """Multiply `table` by a sparse matrix that has a fixed number of entries in each row."""
    if table.shape[1] == 1:  # An embedding bag is several times slower for a single column.
        taken = table[:, 0].index_select(0, sources.flatten()).view(sources.shape)
        return taken.mul_(weights).sum(1, keepdim=True)
    return F.embedding_bag(
        sources, table, mode="sum", per_sample_weights=weights.expand(sources.shape)
    )


def fit_autoregression(
    frames: Frames, geometry: Geometry, *, order: int | None, homogeneous: bool
) -> tuple[Autoregression, Tensor]:
    """Fit stable dynamics, and return their residuals too, at the size of held-out ones."""
    dynamics, ratio = fit_stencil(frames, geometry, order, homogeneous)
    residuals = dynamics.residuals(frames)
    if not homogeneous:  # Modes would make one place differ from another.
        dynamics.large_scales, more = fit_large_scales(frames, dynamics.order, residuals, geometry)
        if dynamics.large_scales:
            _damp(dynamics, _growth(dynamics, geometry))
            residuals, ratio = dynamics.residuals(frames), ratio * more
    ratio = ratio.sqrt().clamp(1, 10).float().repeat_interleave(geometry.cells)
    return dynamics, residuals.mul_(ratio)


def fit_stencil(
    frames: Frames, geometry: Geometry, order: int | None, homogeneous: bool, *, stable: bool = True
) -> tuple[Autoregression, Tensor]:
    """Fit the local dynamics, and return each variable's ratio of held-out to in-sample error.

    Each cell's stencil is shrunk towards one shared by all cells, the more so the farther and older
    the predictor. The ridge, and `order` if None, are cross-validated. Dynamics that are to be run
    on their own are made `stable`.
    """
    offsets, partners = _stencil(geometry), _partners(frames, geometry)
    sources = _sources(geometry, offsets, partners)
    per_lag = sources.shape[2]
    orders = (
        [order]
        if order
        else [1]
        + [
            p
            for p in ORDERS[1:]
            if p * per_lag * geometry.size <= WEIGHT_LIMIT
            and len(frames.ends(p + 1)) >= 0.6 * len(frames)
        ]
    )
    problem = _Regression(frames, geometry, offsets, sources, max(orders), homogeneous)
    errors = cache(problem.held_out_error)

    def score(order: int, step: int) -> float:
        return float(errors(order, RIDGES[step]).log().mean()) + ORDER_COST * order

    choices: list[tuple[int, int]] = []
    for p in orders:
        choices.append((p, descend(partial(score, p), [len(RIDGES)])[0]))
        # If a second frame adds nothing at all, the costly longer histories are not tried.
        if p == 2 and len(choices) > 1 and score(*choices[1]) > score(*choices[0]) + ORDER_COST:
            break
    order, step = min(choices, key=lambda choice: score(*choice))

    # A weak ridge may leave growth in fine patterns that the record never shows.
    for stronger in RIDGES[step::2]:
        dynamics = Autoregression(geometry, offsets, problem.solve(order, stronger), None, partners)
        growth = _growth(dynamics, geometry, rough=stronger < RIDGES[-2]) if stable else 0
        if growth < 1.01:
            break
    _damp(dynamics, growth)
    return dynamics, errors(order, stronger) / problem.in_sample_error(order, stronger)


def _damp(dynamics: Autoregression, growth: float) -> None:
    """Scale every eigenvalue alike, so that the largest, `growth`, is below one."""
    if growth > LARGEST_GROWTH:
        damping = ((LARGEST_GROWTH / growth) ** torch.arange(dynamics.order, 0, -1))[:, None, None]
        dynamics.weights.mul_(damping)
        if large := dynamics.large_scales:
            large.weights.mul_(damping[-len(large.weights) :])


def memory(dynamics: Autoregression, history: Tensor) -> int:
    """Count the steps after which a forecast from `history` keeps under 3% of its amplitude."""
    floor = 0.03 * float(history[:, -1].norm())
    for step in range(1, LONGEST_MEMORY):
        history = shifted(history, dynamics(history))
        if float(history.norm()) <= floor:
            return step
    return LONGEST_MEMORY


def shifted(history: Tensor, frame: Tensor) -> Tensor:
    """Return `history` one step later, ending in `frame`."""
    return torch.cat([history[:, 1:], frame[:, None]], 1)


def _stencil(geometry: Geometry) -> Tensor:
    """Return offsets on rings of growing radius, so that a few predictors reach far."""
    longest = max(geometry.sides)
    if min(geometry.sides) == 1:
        radii = [r for r in (1, 2, 3, 4, 6, 8, 12, 16) if r <= max(1, longest // 4)]
    else:
        radii = [r for r in (1, 2, 4, 8, 16) if r <= max(2, longest // 12)]
    rows, columns = ((-1, 0, 1) if size > 1 else (0,) for size in geometry.sides)
    rings = [(r * i, r * j) for r in radii for i in rows for j in columns if i or j]
    return torch.tensor([(0, 0), *rings])


def _partners(frames: Frames, geometry: Geometry) -> Tensor | None:
    """Choose for each variable those that go most closely with it, if there are many."""
    if geometry.variables <= MOST_COUPLED:
        return None
    probe = frames.values[:, geometry.elements(geometry.some_cells(256))]
    series = F.normalize(probe.unflatten(1, (geometry.variables, -1)).transpose(0, 1).flatten(1))
    return (series @ series.T).abs().fill_diagonal_(-1).topk(MOST_COUPLED).indices


def _sources(geometry: Geometry, offsets: Tensor, partners: Tensor | None) -> Tensor:
    """Index each cell's predictors in one frame, as (1 or variables, cells, predictors)."""
    neighbours = geometry.neighbours(offsets).int()
    if partners is None:
        return geometry.elements(neighbours)[None]
    firsts = (geometry.cells * torch.arange(geometry.variables)).int()
    own, others = firsts[:, None, None] + neighbours, firsts[partners][:, None] + neighbours[:, :1]
    return torch.cat([own, others], 2)


def _growth(
    dynamics: Autoregression, geometry: Geometry, steps: int = 200, *, rough: bool = False
) -> float:
    """Estimate the spectral radius by power iteration, and only roughly if it is well below one.

    If `rough`, one that is well above one is only rough too.
    """
    generator = torch.Generator().manual_seed(0)
    history, rate = torch.randn(1, dynamics.order, geometry.size, generator=generator), 0.0
    history, left = history / history.norm(), 1.0
    for step in range(2 * steps):
        history = shifted(history, dynamics(history))
        size = max(float(history.norm()), 1e-30)
        history /= size
        rate += math.log(size) * (step >= steps)
        if (
            not DIED_OUT / geometry.size**0.5
            < (left := left * size)
            < (BLOWN_UP if rough else math.inf)
        ):
            return left ** (1 / (step + 1))
    return math.exp(rate / steps)


class _Regression:
    """The normal equations. Predictors run from the latest frame back, so orders are nested.

    Variables that have the same `sources` form a group, and are solved for together.
    """

    def __init__(
        self,
        frames: Frames,
        geometry: Geometry,
        offsets: Tensor,
        sources: Tensor,
        order: int,
        homogeneous: bool,
    ) -> None:
        self.geometry, self.homogeneous, self.sources = geometry, homogeneous, sources
        self.series = frames.values.T.contiguous()
        self.ends = frames.ends(order + 1)
        groups, _, self.per_lag = sources.shape
        self.targets = geometry.variables // groups
        reach = (1 + offsets.abs().amax(1)).repeat(self.targets).double()
        reach = F.pad(reach, (0, self.per_lag - len(reach)), value=2)
        self.penalty = torch.cat([reach * lag / 2 for lag in range(1, order + 1)])

        width = order * self.per_lag
        count = min(100, 2**21 // (groups * width**2), 2**26 // (groups * width * len(self.ends)))
        probe, fold = geometry.some_cells(max(8, count)), frames.fold[self.ends]
        self.held = torch.stack(
            [self._moments(probe, order, self.ends[fold == k]) for k in fold.unique()]
        )
        self.total = self.held.sum(0)
        self._kept: list[Tensor] = []

    def _moments(self, cells: Tensor, order: int, ends: Tensor) -> Tensor:
        """Return the moments (groups, cells, k, k) of the targets and then the predictors."""
        moments, groups, span = [], len(self.sources), torch.arange(int(ends[0]), int(ends[-1]) + 1)
        # Slices are far quicker than an index, so a span with few gaps is taken whole.
        whole = 2 * len(ends) > len(span)
        times = [
            slice(span[0] - lag, span[-1] + 1 - lag) if whole else ends - lag
            for lag in range(order + 1)
        ]
        gaps = (~torch.isin(span, ends) & whole).nonzero()[:, 0]
        for part in pieces(cells, 4 * groups * order * self.per_lag * self.series.shape[1]):
            around = F.embedding(self.sources[:, part], self.series)
            own = self.geometry.elements(part[:, None]).view(len(part), groups, -1).transpose(0, 1)
            columns = [self.series[own][..., times[0]], *(around[..., t] for t in times[1:])]
            data = torch.cat(columns, 2).double().index_fill_(3, gaps, 0)
            moments.append(data @ data.mT)
        return torch.cat(moments, 1) / len(self.ends)

    def _split(self, moments: Tensor, order: int) -> tuple[Tensor, Tensor]:
        predictors = slice(self.targets, self.targets + order * self.per_lag)
        return moments[..., predictors, predictors], moments[..., predictors, : self.targets]

    def _shared(self, pooled: Tensor, order: int, ridge: float) -> Tensor:
        gram, cross = self._split(pooled.mean(1, keepdim=True), order)
        penalty = ridge * self.penalty[: order * self.per_lag].diag()
        return solve(gram + SHARED_RIDGE * penalty, cross)

    def _weights(self, moments: Tensor, shared: Tensor, order: int, ridge: float) -> Tensor:
        if self.homogeneous:
            return shared
        gram, cross = self._split(moments, order)
        root = torch.linalg.cholesky(gram + ridge * self.penalty[: order * self.per_lag].diag())
        return shared + torch.cholesky_solve(cross - gram @ shared, root)

    def _error(self, fitted: Tensor, scored: Tensor, order: int, ridge: float) -> Tensor:
        """Return each variable's squared error in the moments `scored`."""
        weights = self._weights(fitted, self._shared(fitted, order, ridge), order, ridge)
        gram, cross = self._split(scored, order)
        square = scored.diagonal(dim1=-2, dim2=-1)[..., : self.targets]
        error = square + (weights * (gram @ weights - 2 * cross)).sum(-2)
        return error.sum(1).flatten().clamp_min(1e-12)

    def held_out_error(self, order: int, ridge: float) -> Tensor:
        return torch.stack([self._error(self.total - h, h, order, ridge) for h in self.held]).sum(0)

    def in_sample_error(self, order: int, ridge: float) -> Tensor:
        return self._error(self.total, self.total, order, ridge)

    def solve(self, order: int, ridge: float) -> Tensor:
        """Return the weights of every cell, laid out for `Autoregression`."""
        cells = torch.arange(1 if self.homogeneous else self.geometry.cells)
        width = len(self.sources) * (order * self.per_lag) ** 2
        moments: Iterable[Tensor] = self._kept or (
            self._moments(part, order, self.ends) for part in pieces(cells, width)
        )
        if len(cells) * width <= KEPT_MOMENTS:
            moments = self._kept = list(moments)
        shared = self._shared(self.total, order, ridge)
        parts = [self._weights(own, shared, order, ridge).float() for own in moments]
        weights = torch.cat(parts, 1).permute(0, 3, 1, 2).flatten(0, 1)
        return weights.unflatten(2, (order, self.targets, -1)).flip(2).contiguous()

"""Complete a record that has holes with draws, which keep the variance that a mean would lose.

A long record of a small grid gets stochastic expectation-maximisation: holes are drawn given all
that was seen round them in space and time, and the covariance is fitted to the result, in turns.
Any other has too few frames to pin that covariance down, so it would be fitted to its own draws.
There `PatternKriging` fills the holes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from xguard.grid.geometry import Geometry
from xguard.priors.covariance import Covariance
from xguard.priors.frames import Frames, pieces
from xguard.priors.pattern_kriging import PatternKriging, fit_pattern_kriging
from xguard.priors.tapering import DENSE_LIMIT, choose_taper, tapered_covariance

ROUNDS = 16  # Fewer rounds leave a smooth field too rough, and its ensemble too wide.
RETUNE_EVERY = 3  # The taper is chosen anew after this many rounds.
SWEEPS = 6  # A finished model fills other frames in this many Gibbs sweeps.

LARGEST_PERSISTENCE = 0.95
CELLS_PER_FRAME = 8  # With more cells than this for each frame, kriging is the more accurate.


@dataclass(frozen=True)
class GapFiller:
    """The model z_t = `persistence` z_{t-1} + q, with q ~ N(0, `covariance`), for anomalies."""

    geometry: Geometry
    covariance: Covariance
    persistence: float

    def fill(self, frames: Frames) -> Frames:
        holes, generator = frames.values.isnan(), torch.Generator().manual_seed(0)
        values = frames.values.nan_to_num()
        for _ in range(SWEEPS):
            self.sweep(values, holes, frames.position, generator)
        return frames.replacing(values=values, seen=~holes)

    def sweep(
        self, values: Tensor, holes: Tensor, position: Tensor, generator: torch.Generator
    ) -> None:
        """Draw the `holes` of `values` anew, in place: even frames given the odd, and back."""
        rho, joined = self.persistence, (position.diff() == 1).float()
        before, after = (torch.nn.functional.pad(joined, pad) for pad in ((1, 0), (0, 1)))
        precision = (1 - rho**2 * (1 - before - after))[:, None]
        condition, count = self._exactly(), holes.sum(1)
        for parity in (0, 1):
            wanted = ((position % 2 == parity) & (count > 0)).nonzero()[:, 0]
            wanted = wanted[count[wanted].argsort(stable=True)]
            cost = max(int(count.max()) ** 2, values.shape[1])
            for rows in pieces(wanted, cost) if len(wanted) else ():
                mean = before[rows, None] * values[rows - 1]
                mean += after[rows, None] * values[(rows + 1) % len(values)]
                mean *= rho / precision[rows]
                root = precision[rows].sqrt()
                draws = condition((values[rows] - mean) * root, holes[rows], generator)
                values[rows] = torch.where(holes[rows], mean + draws / root, values[rows])

    def _exactly(self) -> _Dense:
        whole = self.covariance.whole()
        inverse = torch.zeros(self.covariance.size, self.covariance.size, dtype=torch.float64)
        index = whole.index[0]
        inverse[index[:, None], index] = torch.cholesky_inverse(whole.factor[0].double())
        return _Dense(inverse)


@dataclass(frozen=True)
class _Dense:
    """Draws the holes exactly, from the `inverse` of the covariance."""

    inverse: Tensor

    def __call__(self, values: Tensor, holes: Tensor, generator: torch.Generator) -> Tensor:
        index = (~holes).byte().argsort(dim=1, stable=True)[:, : int(holes.sum(1).max())]
        real = holes.gather(1, index)
        local = self.inverse[index[:, :, None], index[:, None]]
        local *= real[:, :, None] & real[:, None]
        local.diagonal(dim1=1, dim2=2).add_(~real)
        root = torch.linalg.cholesky(local)
        pull = ((values * ~holes).double() @ self.inverse).gather(1, index) * real
        whitened = torch.linalg.solve_triangular(root, -pull[..., None], upper=False)
        whitened += torch.randn(whitened.shape, generator=generator)
        draws = torch.linalg.solve_triangular(root.mT, whitened, upper=True)[..., 0]
        return values.scatter(1, index, draws.float())


def completed(
    frames: Frames, geometry: Geometry, cycles: tuple[Tensor, Tensor] | None = None
) -> tuple[Frames, GapFiller | PatternKriging]:
    """Fill the holes in the active cells of `frames`, and also return the model that did it.

    The frames are anomalies, unless `cycles` gives a design matrix and the smoother that fits it.
    """
    active = geometry.active.flatten()
    if int(active.sum()) > min(DENSE_LIMIT, CELLS_PER_FRAME * len(frames)):
        kriging = fit_pattern_kriging(frames, geometry)
        return kriging.fill(frames), kriging
    holes, generator = frames.values.isnan() & active, torch.Generator().manual_seed(0)
    level = frames.values.nanmean(0)
    size = (frames.values - level).square().nanmean(0).sqrt()
    # A cell that was hardly seen starts with the usual size of its variable.
    typical = size.where(size > 0, torch.nan).view(geometry.active.shape).nanmedian(1).values
    size = size.where((size > 0) | ~active, typical.repeat_interleave(geometry.cells))
    values = torch.where(active, (frames.values - level) / size, torch.nan)
    # The first guess is the frame's own mean, which has the season and the day's weather.
    usual = values.unflatten(1, geometry.active.shape).nanmean(2).nan_to_num()
    values = torch.where(holes, usual.repeat_interleave(geometry.cells, 1), values).nan_to_num()

    ends, cycle = frames.ends(2), torch.zeros(1)
    for turn in range(ROUNDS):
        if cycles:
            cycle = cycles[0].float() @ (cycles[1].float() @ values)
        values -= cycle
        persistence = _persistence(values, ends, active)
        residuals, fold = values[ends] - persistence * values[ends - 1], frames.fold[ends]
        if turn % RETUNE_EVERY == 0:
            taper = choose_taper(residuals, fold, geometry, filled=True)
        filler = GapFiller(geometry, tapered_covariance(residuals, geometry, taper), persistence)
        filler.sweep(values, holes, frames.position, generator)
        values += cycle
    values = torch.where(holes, level + size * values, frames.values)
    scaled = GapFiller(geometry, filler.covariance.scaled(size.nan_to_num()), persistence)
    return frames.replacing(values=values, seen=~holes), scaled


def _persistence(values: Tensor, ends: Tensor, active: Tensor) -> float:
    """Estimate the lag-one correlation of the differences between neighbours.

    Those are what matters, since a hole's surroundings give the larger scales.
    """
    ends = ends[:: 1 + len(ends) * len(active) // 2**22]
    now, then = (values[ends - back][:, active].diff() for back in (0, 1))
    ratio = (now * then).sum() / (now.norm() * then.norm()).clamp_min(1e-30)
    return float(ratio.clamp(0, LARGEST_PERSISTENCE))

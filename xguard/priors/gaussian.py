"""The Gaussian prior: a cycle and a trend, plus a vector autoregression."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from xguard.grid.geometry import Geometry
from xguard.priors.anamorphosis import Limits, anamorphosis, find_bounds
from xguard.priors.autoregression import Autoregression, fit_autoregression, memory, shifted
from xguard.priors.base import PRIORS, Conditioner, NoiseBelief, Prior
from xguard.priors.climatology import Climatology, fit_climatology, is_homogeneous, plain_cycles
from xguard.priors.covariance import Covariance, Normal
from xguard.priors.forced_response import Response, fit_response
from xguard.priors.frames import FOLDS, Frames, pieces
from xguard.priors.gaps import GapFiller, completed
from xguard.priors.parameter_error import ParameterError, lost_persistence, parameter_error
from xguard.priors.pattern_kriging import PatternKriging
from xguard.priors.storage import Header, section
from xguard.priors.tapering import fit_covariance
from xguard.priors.trend import Trend, fit_trend

FEWEST_FRAMES, FEWEST_STEPS = 16, 10
FEWEST_FOR_CONSTANT = 3
EXACT_WINDOW_LIMIT = 4096  # The covariance of a window is formed whole, up to this many values.


@PRIORS.register("gaussian")
class GaussianPrior(Prior):
    """The autoregression z_t = Φ (z_{t-order}, ..., z_{t-1}) + q_t, with q_t ~ N(0, Q).

    `correlation` (order, variables) is that of each frame of a history with its last. `static`
    (fields, cells) is kept for networks, since here each cell has its own parameters already.
    """

    kind = "gaussian"
    window = 9
    noise_belief = NoiseBelief(1.0, 0.2)  # Some spells of weather are calmer than others.
    static: Tensor | None

    def __init__(
        self,
        geometry: Geometry,
        climatology: Climatology,
        dynamics: Autoregression,
        covariance: Covariance,
        correlation: Tensor,
        memory: int,
        static: Tensor | None = None,
        parameter_error: ParameterError | None = None,
        kriging: PatternKriging | None = None,
    ) -> None:
        super().__init__()
        self.parameter_error, self.kriging = parameter_error, kriging
        self.register_buffer("static", static)
        self.geometry, self.climatology = geometry, climatology
        self.dynamics, self.covariance = dynamics, covariance
        self.correlation = nn.Buffer(correlation)
        self.order, self.memory = dynamics.order, memory
        self._window_covariance: Tensor | None = None

    @classmethod
    def on_base(cls, base: GaussianPrior, **design: Any) -> GaussianPrior:
        parts = base.geometry, base.climatology, base.dynamics, base.covariance, base.correlation
        return cls(*parts, base.memory, base.static, base.parameter_error, base.kriging)

    def header(self) -> Header:
        grid = {"shape": self.geometry.shape, "periodic": self.geometry.periodic}
        return {"kind": self.kind, **grid, "memory": self.memory}

    @classmethod
    def restore(
        cls, header: Header, tensors: Mapping[str, Tensor], code: Any = None
    ) -> GaussianPrior:
        geometry = Geometry(header["shape"], header["periodic"], **section(tensors, "geometry"))
        climate = section(tensors, "climatology")
        response = Response(**forced) if (forced := section(climate, "response")) else None
        trend = Trend(**own) if (own := section(climate, "trend")) else None
        return cls(
            geometry,
            Climatology(
                climate["cycle"], climate["deviation"], climate.get("bounds"), response, trend
            ),
            Autoregression.restore(geometry, section(tensors, "dynamics")),
            Covariance.restore(section(tensors, "covariance")),
            tensors["correlation"],
            header["memory"],
            tensors.get("static"),
            ParameterError(**own) if (own := section(tensors, "parameter_error")) else None,
            PatternKriging(geometry, **own) if (own := section(tensors, "kriging")) else None,
        )

    @property
    def homogeneous(self) -> bool:
        return self.dynamics.weights.shape[1] == 1

    def mean(self, history: Tensor, phase: Tensor) -> Tensor:
        return self.dynamics(history)

    def linear(self, history: Tensor) -> Tensor:
        return self.dynamics(history)

    @property
    def linearity(self) -> float:
        return 1.0

    def draw(
        self, history: Tensor, phase: Tensor, normal: Normal, conditioner: Conditioner | None = None
    ) -> Tensor:
        frame = self.dynamics(history) + self.covariance.sample(normal)
        return conditioner(frame, 1.0) if conditioner else frame

    def lasting_error(self, phase: Tensor, normal: Normal) -> Tensor | None:
        return self.parameter_error(phase, normal) if self.parameter_error else None

    def kriges(self, seen: Tensor) -> bool:
        return self.kriging is not None and self.kriging.suits(seen)

    def kriged(self, known: Tensor, last: Tensor, phases: Tensor, normal: Normal) -> Tensor:
        assert self.kriging is not None
        mean, scale = self.climatology.mean(phases), self.climatology.scale(phases)
        before, frame = (mean[0] + scale[0] * last).float(), (mean[1] + scale[1] * known).float()
        drawn = (self.kriging(frame[0], before, normal) - mean[1]) / scale[1]
        return torch.where(known.isnan(), drawn.float(), known)

    def start(self, phase: Tensor, normal: Normal, last: Tensor | None = None) -> Tensor:
        history = self.covariance.sample(normal)[:, None].repeat(1, self.order, 1)
        for _ in range(self.memory):
            history = shifted(history, self.draw(history, phase, normal))
        return self.ending_in(history, last)

    def ending_in(self, history: Tensor, last: Tensor | None) -> Tensor:
        """Move `history` to end in `last` where that is known, by regression in each cell."""
        if last is None:
            return history
        gap = (last - history[:, -1]).nan_to_num()[:, None]
        return history + self.correlation.repeat_interleave(self.geometry.cells, 1) * gap

    def denoise(self, noisy: Tensor, sigma: Tensor, phase: Tensor) -> Tensor:
        """Return exactly C (C + Σ)⁻¹ x, where C is the stationary covariance of a window."""
        covariance = self.window_covariance().to(noisy.device)
        denoised = torch.empty_like(noisy)
        for levels in sigma.unique(dim=0):
            rows = (sigma == levels).all(1).expand(len(noisy))
            variance = levels.double().repeat_interleave(self.geometry.size) ** 2 + 1e-12
            root = torch.linalg.cholesky(covariance + variance.diag())
            weights = torch.cholesky_solve(noisy[rows].flatten(1).T.double(), root)
            denoised[rows] = (weights.T @ covariance).float().view(-1, *noisy.shape[1:])
        return denoised

    def require_window_denoiser(self) -> None:
        require_small_window(self.geometry.size, max(self.window, self.order))

    def window_covariance(self) -> Tensor:
        """Return the stationary covariance of `window` consecutive frames, for small grids only."""
        size, frames = self.geometry.size, max(self.window, self.order)
        if self._window_covariance is None:
            basis = torch.eye(size * frames, device=self.geometry.points.device)
            windows = basis.view(-1, frames, size)
            step = shifted(windows, self.dynamics(windows[:, -self.order :])).flatten(1).T.double()
            total = torch.zeros_like(step)
            total[-size:, -size:] = self.covariance(basis[:size, :size])
            # Each pass doubles the number of terms of the Lyapunov series.
            for _ in range((4 * self.memory + frames).bit_length()):
                total, step = total + step @ total @ step.T, step @ step
            kept = size * self.window
            self._window_covariance = total[-kept:, -kept:]
        return self._window_covariance


def require_small_window(state_size: int, frames: int = GaussianPrior.window) -> None:
    if state_size * frames > EXACT_WINDOW_LIMIT:
        raise ValueError(
            f"A Gaussian prior denoises windows of at most {EXACT_WINDOW_LIMIT} values, and this "
            f"method's have {state_size * frames}. Use the default method, or pass a diffusion "
            "prior as model=."
        )


@dataclass(frozen=True)
class Layout:
    """What the labels of a record say about it. See `Geometry` for what it shares with that."""

    shape: tuple[int, int]
    periodic: tuple[bool, bool]
    points: Tensor
    annual: bool  # It has a seasonal cycle.
    daily: int  # The time step resolves this many harmonics of the day.
    limits: Sequence[Limits] = ()
    static: Tensor | None = None  # These are static fields, as (fields, cells).
    adjacent: Tensor | None = None

    def geometry(self, active: Tensor) -> Geometry:
        return Geometry(self.shape, self.periodic, self.points, active, self.adjacent)


def fit_gaussian(
    frames: Frames,
    layout: Layout,
    order: int | None = None,
    more: Callable[[], Iterable[Frames]] = tuple,
) -> GaussianPrior:
    """Fit the prior to `frames` in the record's units, which may have holes.

    The anamorphosis, the forced response, the trend, the cycles, the dynamics and Q are fitted in
    turn. Q is widened by the ratio of held-out to in-sample error. The cycles and Q also see the
    rest of a long record, which `more` reads one load at a time.
    """
    domain = torch.stack([part.isfinite().any(0) for part in pieces(frames.values)]).any(0)
    if not bool(domain.any()):
        raise ValueError("The record has no value: it is all NaN. Give one that has, or a model=.")
    offered, (frames, holed) = len(frames), frames.usable(domain)
    length = (order or 1) + 1
    usable = frames.ends(length)
    short = len(frames) < FEWEST_FRAMES or len(usable) < FEWEST_STEPS
    if short or len(frames.fold[usable].unique()) < FOLDS - 1:
        raise ValueError(
            f"The record is too short to fit a prior: {len(frames)} of its {offered} frames have "
            f"values, and they form {len(usable)} runs of {length} consecutive steps. Give at "
            f"least {FEWEST_FRAMES} consecutive frames, or pass a fitted model=."
        )

    variables, response = len(domain) // len(layout.points), None
    bounds = find_bounds(frames.values, len(layout.points), layout.limits)
    frames = frames.replacing(values=anamorphosis(frames.values, bounds))
    periods: dict[str, Any] = {"annual": layout.annual, "daily": layout.daily}
    cycles = plain_cycles(frames.phase, **periods)
    if frames.drivers is not None:
        response = fit_response(frames, cycles[0])
        frames = frames.replacing(values=frames.values - response(frames.drivers).float())
    frames, filler = _without_holes(frames, layout, cycles) if holed else (frames, None)
    kriging = filler if isinstance(filler, PatternKriging) else None
    constants = frames.values[0].clone()
    trend, slopes = fit_trend(frames, cycles, variables) or (None, torch.empty(0, len(domain)))
    if trend:
        frames = frames.replacing(values=frames.values - trend(frames.phase).float())

    def others() -> Iterator[Frames]:
        for load in more():
            load, patchy = load.usable(domain)
            values = anamorphosis(load.values.where(domain, torch.nan), bounds)
            load = load.replacing(
                values=values - response(load.drivers).float() if response else values
            )
            if patchy and kriging:
                # Only the constants are still missing once the holes are filled.
                filled = kriging.fill(load).values
                load = load.replacing(values=filled.where(filled.isfinite(), constants))
            elif patchy and len(load):
                load = _without_holes(load, layout, plain_cycles(load.phase, **periods))[0]
                load = load.where((load.values.isfinite() == domain).all(1))
            if len(load):
                yield (
                    load.replacing(values=load.values - trend(load.phase).float())
                    if trend
                    else load
                )

    wraps = all(w or size == 1 for w, size in zip(layout.periodic, layout.shape, strict=True))
    homogeneous = wraps and layout.static is None and is_homogeneous(frames, variables)
    climate = fit_climatology(frames, variables, homogeneous=homogeneous, **periods)
    climate = climate if homogeneous else climate.extended(frames, others())
    climatology, posterior = climate.climatology, climate.posterior
    active = (climatology.deviation[0] > 0).view(variables, -1)
    if not bool(active.any()):
        raise ValueError("Nothing in the record changes with time. Give one that varies.")
    geometry = layout.geometry(active)

    frames = climatology.standardise(frames)
    dynamics, residuals = fit_autoregression(frames, geometry, order=order, homogeneous=homogeneous)
    if not homogeneous:
        dynamics.towards_persistence(lost_persistence(frames, residuals, posterior), geometry)
    residuals *= climate.held_out_ratio.repeat_interleave(geometry.cells)
    ends = frames.ends(dynamics.order + 1)
    starts = frames.windows(ends[:: max(1, len(ends) // 24)], dynamics.order)
    series = starts.unflatten(2, active.shape).permute(1, 2, 0, 3).flatten(2)
    correlation = torch.cosine_similarity(series, series[-1:], dim=2)
    correlation[-1] = 1
    fold, centre = frames.fold[ends], frames.phase[:, 0].mean()
    del frames  # They are as large as the residuals, and no longer needed.
    streamed = filter(
        len, (dynamics.residuals(climate.climatology.standardise(f)) for f in others())
    )
    covariance = fit_covariance(
        residuals, fold, geometry, streamed, stationary=homogeneous, filled=holed
    )
    remembered = memory(dynamics, starts[::4])
    slopes = torch.where(active.flatten(), slopes / climatology.deviation[0], 0).float()
    # The mean of a homogeneous system has the data of every cell, and so next to no error.
    error = (
        None if homogeneous else parameter_error(dynamics, covariance, posterior, slopes, centre)
    )

    climatology = Climatology(climatology.cycle, climatology.deviation, bounds, response, trend)
    return GaussianPrior(
        geometry,
        climatology,
        dynamics,
        covariance,
        correlation,
        remembered,
        layout.static,
        error,
        kriging,
    )


def _without_holes(
    frames: Frames, layout: Layout, cycles: tuple[Tensor, Tensor]
) -> tuple[Frames, GapFiller | PatternKriging | None]:
    """Fill the holes with draws. A cell that was seen often, and never changed, stays constant."""
    highest, seen = frames.values.nan_to_num(-torch.inf).amax(0), frames.values.isfinite().sum(0)
    varies = highest > frames.values.nan_to_num(torch.inf).amin(0)
    varies |= (seen > 0) & (seen < FEWEST_FOR_CONSTANT)
    constants = torch.where(seen > 0, highest, torch.nan)
    frames = frames.replacing(values=torch.where(varies, frames.values, constants))
    if not bool(varies.any()):
        return frames, None
    active = varies.view(-1, len(layout.points))
    return completed(frames, layout.geometry(active), cycles)

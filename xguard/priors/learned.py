"""What the learned priors share: the Gaussian prior, with a learned correction of its mean."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from xguard.nn.denoisers import MeanCorrection, ResidualDenoiser, StateNetwork
from xguard.nn.network import Architecture
from xguard.nn.spectral import SpectralTruncation
from xguard.priors.autoregression import shifted
from xguard.priors.base import Conditioner, NoiseBelief, Prior
from xguard.priors.covariance import Covariance, Normal, modulated
from xguard.priors.gaussian import GaussianPrior
from xguard.priors.sampler import NoiseSchedule, reverse_diffusion, stochasticity
from xguard.priors.storage import Header, section
from xguard.priors.transport_step import WHOLE, Regime, Region, TransportStep

# The linear dynamics stand in fully for a mean that leaves this share of their one-step RMSE.
AS_GOOD_AS_LINEAR = 0.5
TF32_ROUNDING = 1e-3
# The correction fades over this share of an extreme, and this many cells round it.
FADING, REACH = 0.2, 2
SPIN_UP = 200  # The networks get at most this many steps to turn a Gaussian start into their own.


@dataclass(frozen=True)
class Objective:
    """What one `network` minimises: the mean square of `errors` on windows of `length` frames.

    `errors` maps windows (batch, length, state), the phase of their last frame and a source of
    randomness to (batch, frames, state), scaled so that the Gaussian estimate's have about unit
    variance. It uses each window `copies` times. `prepare` is first shown some training windows.
    """

    network: nn.Module
    errors: Callable[[Tensor, Tensor, np.random.Generator], Tensor]
    length: int
    copies: int = 1
    prepare: Callable[[Iterable[Tensor]], None] | None = None


class BuiltOnGaussian(Prior):
    """A prior with the grid, climate and linear dynamics of its `base`, and a Q of its own."""

    def __init__(self, base: GaussianPrior) -> None:
        super().__init__()
        self.base, self.order = base, base.order
        # Chaos keeps its start for longer than the best linear forecast can tell.
        self.memory = 2 * base.memory
        self.covariance: Covariance = base.covariance
        self.deviation: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        self.share_left: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        self.set_covariance(base.covariance)

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        # The base owns these; registering them here too would save them twice.
        if name in ("geometry", "climatology"):
            return getattr(self.base, name)
        return super().__getattr__(name)

    def set_covariance(self, covariance: Covariance) -> None:
        self.covariance = covariance
        self.deviation = covariance.variance().sqrt().clamp_min(1e-12)
        # The error of a fit is in proportion to the noise that the fit leaves.
        linear = self.base.covariance.variance().sqrt().clamp_min(1e-12)
        self.share_left = self.deviation / linear.to(self.deviation.device)
        self.error_left = float(self.deviation.norm()) / float(linear.norm())

    def header(self) -> Header:
        return self.base.header() | {"kind": self.kind}

    def _loaded(self, tensors: Mapping[str, Tensor]) -> Self:
        self.set_covariance(Covariance.restore(section(tensors, "covariance")))
        self.load_state_dict(tensors)
        return self

    def linear(self, history: Tensor) -> Tensor:
        return self.base.dynamics(history[:, -self.base.order :])

    def lasting_error(self, phase: Tensor, normal: Normal) -> Tensor | None:
        error = self.base.lasting_error(phase, normal)
        return None if error is None else error * self.share_left

    @property
    def linearity(self) -> float:
        return min(1.0, self.error_left / AS_GOOD_AS_LINEAR)


class LearnedPrior(BuiltOnGaussian):
    """The next frame is a learned mean, plus a residual that a denoiser draws along a `schedule`.

    A subclass builds the denoiser `residual`, and gives the `objectives` of its networks.
    """

    residual: ResidualDenoiser
    stored_architecture: Header | None = None
    # Each pair is a `stochasticity`, and the variance scale that gives draws the size of Q there.
    residual_scales: Sequence[Sequence[float]] = ()

    optional_levels: tuple[float, ...] = ()
    """Noise levels that calibration may leave out, where the denoiser gains nothing."""

    def __init__(
        self,
        base: GaussianPrior,
        architecture: Architecture,
        coarse_shape: Sequence[int],
        regime: Regime | None = None,
        drivers: Sequence[int] = (),
    ) -> None:
        """A map with a `regime` gets a `TransportStep`, and a line a plain correction."""
        super().__init__(base)
        self.architecture, self.network_cells = architecture, base.geometry.cells
        self.truncation = SpectralTruncation(base.geometry.shape, coarse_shape)
        self.regime, self.drivers = regime, tuple(drivers)
        self.extremes: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        self.surroundings: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        self.correction: MeanCorrection | TransportStep
        if regime is None:
            self.correction = MeanCorrection(self._network(self.order, 1, 0, drivers=drivers))
        else:
            # The base's order is kept, so that the prior can fall back on it.
            self.order = max(self.order, regime.order(base))
            inputs, outputs, maps = regime.channels(regime.order(base))
            network = self._network(
                inputs, outputs, 0, maps=maps, placed=not regime.carried, drivers=drivers
            )
            self.correction = TransportStep(base, regime, network)

    def header(self) -> Header:
        sizes = {"architecture": self.architecture.header(), "coarse_shape": self.truncation.coarse}
        optional: Header = {"stretches": self.residual_scales, "extremes": self.extremes.tolist()}
        optional["drivers"] = self.drivers
        if isinstance(step := self.correction, TransportStep):
            optional |= {
                "regime": asdict(step.regime),
                "weights": [step.weight, step.spread_weight],
                "conserved": step.conserved.tolist(),
            }
        header = super().header() | sizes | {key: value for key, value in optional.items() if value}
        # An earlier file keeps its own words, since its hash names it in restarts and stores.
        return header | {"architecture": self.stored_architecture or header["architecture"]}

    @classmethod
    def restore(
        cls, header: Header, tensors: Mapping[str, Tensor], code: Any = None, **design: Any
    ) -> Self:
        prior: Any = cls.on_base(
            GaussianPrior.restore(header, section(tensors, "base")),
            architecture=Architecture.from_header(header["architecture"], cls.kind),
            coarse_shape=header["coarse_shape"],
            regime=Regime(**header["regime"]) if "regime" in header else None,
            drivers=header.get("drivers", ()),
            **design,
        )
        prior.residual_scales = header.get("stretches", ())
        prior.stored_architecture = header["architecture"]
        if "weights" in header:
            prior.correction.weight, prior.correction.spread_weight = header["weights"]
            prior.correction.conserved = torch.tensor(header.get("conserved", []))
        if "extremes" in header:
            prior.fade_beyond(torch.tensor(header["extremes"]))
        return prior._loaded(tensors)

    @property
    def intermittent(self) -> bool:
        step = self.correction
        return isinstance(step, TransportStep) and step.regime.intermittent and step.weight > 0

    def floor(self, phase: Tensor) -> Tensor:
        assert isinstance(self.correction, TransportStep)
        fields = self.correction.fields
        mean, scale = fields.climate(phase[:1])
        return fields.anomalies(torch.zeros_like(mean), mean, scale)[:, 0]

    def lasting_error(self, phase: Tensor, normal: Normal) -> Tensor | None:
        # Its noise was scored on whole forecasts, and so already holds the errors that last.
        return None if self.intermittent else super().lasting_error(phase, normal)

    @abstractmethod
    def objectives(self) -> dict[str, Objective]:
        """Return those of the `networks` after the mean, beginning with the residual's denoiser."""

    @abstractmethod
    def use_denoiser(self, useful: bool, levels: tuple[float, ...]) -> None:
        """Record whether the denoiser beat the Gaussian one, and at which `optional_levels`."""

    def each_schedule(self) -> Iterator[NoiseSchedule]:
        """Follow in turn each schedule that needs a variance scale, and end on the default."""
        yield self.schedule

    @property
    def noise_belief(self) -> NoiseBelief | None:  # type: ignore[override]
        """Without a denoiser, a map or a noisy line is filtered as its base is."""
        if self.intermittent:  # One heavy cell would pass for a wilder spell everywhere.
            return NoiseBelief(1.0, 0.0)
        additive = not self.schedule and (self.regime is not None or self.linearity == 1)
        return self.base.noise_belief if additive else None

    @property
    def tolerates_tf32(self) -> bool:
        return self.error_left > 100 * TF32_ROUNDING

    def _network(
        self, inputs: int, outputs: int, conditions: int, *, placed: bool = True, **options: Any
    ) -> StateNetwork:
        """Make a network. Unless it is `placed`, it knows neither the place nor the season."""
        return StateNetwork(
            self.geometry,
            self.truncation,
            position_maps(self.base) if placed else torch.empty(0, *self.geometry.shape),
            self.climatology.season if placed else _no_season,
            self.architecture,
            inputs=inputs,
            outputs=outputs,
            conditions=conditions,
            **options,
        )

    def _denoiser(self, context: int) -> ResidualDenoiser:
        denoiser = ResidualDenoiser(self._network(1 + context, 1, 3, denoiser=True))
        denoiser.network.layers.start_nonlinear(self.geometry.variables)
        return denoiser

    @property
    @abstractmethod
    def schedule(self) -> NoiseSchedule:
        """The noise levels of a draw. There are none where the residual is as good as Gaussian."""

    @property
    def residual_scale(self) -> float:
        """The variance scale: the factor on a drawn residual that gives it the size of Q."""
        if not (self.residual_scales and self.schedule):
            return 1.0
        return float(np.interp(stochasticity(self.schedule), *np.transpose(self.residual_scales)))

    @abstractmethod
    def context(self, history: Tensor, mean: Tensor) -> Tensor:
        """Return the frames (batch, k, state) that the residual's denoiser is given."""

    def mean(self, history: Tensor, phase: Tensor) -> Tensor:
        return self.moments(history, phase)[:, 0]

    def moments(self, history: Tensor, phase: Tensor, region: Region = WHOLE) -> Tensor:
        step = self.correction
        if not isinstance(step, TransportStep):
            return self._faded(history, self.linear(history), phase)[:, None]
        # A carried field gives the linear forecast no weight, so any frame can stand in for it.
        unused = step.regime.carried and step.weight == 1
        linear = history[:, -1] if unused else self.linear(history)
        if not (step.weight or step.spread_weight):
            return linear[:, None]
        moments = step(history[:, -step.regime.order(self.base) :], linear, phase, region)
        return moments if step.spread_weight else moments[:, :1]

    def gaussian_draw(self, history: Tensor, phase: Tensor, normal: Normal) -> Tensor:
        """Draw the next frame without the denoiser."""
        moments = self.moments(history, phase)
        return moments[:, 0] + modulated(self.covariance, moments).sample(normal)

    def _faded(self, history: Tensor, linear: Tensor, phase: Tensor) -> Tensor:
        mean = self.correction(history, linear, phase)
        if not len(self.extremes):
            return mean
        # Among extremes that it has hardly seen, a network can feed on itself until it blows up.
        sizes = torch.maximum(history[:, -1].abs(), mean.abs())
        sizes = sizes.unflatten(1, (len(self.extremes), -1)) / self.extremes[:, None]
        near = sizes.amax(1)[:, self.surroundings].amax(2)
        return torch.lerp(
            mean, linear, ((near - 1) / FADING).clamp(0, 1).repeat(1, len(self.extremes))
        )

    def fade_beyond(self, extremes: Tensor) -> None:
        """Fade to the linear mean near any value larger than these (variables,)."""
        self.extremes = extremes
        spans = (
            torch.arange(-REACH, REACH + 1) if size > 1 else torch.zeros(1).long()
            for size in self.geometry.shape
        )
        self.surroundings = self.geometry.neighbours(torch.cartesian_prod(*spans)).to(
            extremes.device
        )

    def draw(
        self, history: Tensor, phase: Tensor, normal: Normal, conditioner: Conditioner | None = None
    ) -> Tensor:
        moments = self.moments(history, phase)
        mean, factor = moments[:, 0], moments[:, 1:].prod(1)
        context, covariance = self.context(history, mean), modulated(self.covariance, moments)

        def denoise(noisy: Tensor, level: float) -> Tensor:
            angle = mean.new_full((1, 1), math.atan(level))
            standard = noisy * angle.cos() / factor
            return factor * self.residual(standard, angle, context, self.deviation, phase)

        return reverse_diffusion(
            self.schedule, mean, covariance, denoise, normal, conditioner, self.residual_scale
        )

    def start(self, phase: Tensor, normal: Normal, last: Tensor | None = None) -> Tensor:
        def lengthened(history: Tensor) -> Tensor:
            return torch.cat([history[:, :1]] * (self.order - history.shape[1]) + [history], 1)

        history = lengthened(self.base.start(phase, normal))
        whole = last is not None and bool(last.isfinite().all())
        # A Gaussian draw has peaks that no real state has, on which a precise network can blow up.
        # So it is shrunk, and regains its size in the spin-up. A map's step is bounded anyway.
        if not (whole or self.regime):
            history = history * (1 + self.linearity) / 2
        for _ in range(0 if whole else min(self.base.memory, SPIN_UP)):
            history = shifted(history, self.gaussian_draw(history, phase, normal))
        return lengthened(self.base.ending_in(history[:, -self.base.order :], last))

    def denoising_errors(
        self,
        windows: Tensor,
        phase: Tensor,
        rng: np.random.Generator,
        sigma: float | np.ndarray,
        shrink: Tensor | float = 1.0,
    ) -> Tensor:
        """Return the denoiser's errors at the noise level `sigma`, as an `Objective` gives them.

        The residuals are first multiplied by `shrink`.
        """
        batch = len(windows)
        with torch.no_grad():
            moments = self.moments(windows[:, :-1], phase)
        mean, residual = moments[:, 0], standardised(windows[:, -1], moments) * shrink
        angle = torch.from_numpy(np.arctan(sigma) * np.ones((batch, 1))).to(windows)
        noise = self.covariance.sample(lambda count: normal_like(windows, rng, (batch, count)))
        noisy = angle.cos() * residual + angle.sin() * noise
        context = self.context(windows[:, :-1], mean)
        estimate = self.residual(noisy, angle, context, self.deviation, phase)
        return ((estimate - residual) / (angle.sin() * self.deviation))[:, None]


def standardised(frames: Tensor, moments: Tensor) -> Tensor:
    """Return the residuals of `frames` from their `Prior.moments`, which have the covariance Q."""
    return (frames - moments[:, 0]) / moments[:, 1:].prod(1)


def _no_season(phase: Tensor) -> Tensor:
    return phase[:, :0].float()


def normal_like(like: Tensor, rng: np.random.Generator, shape: Sequence[int]) -> Tensor:
    """Draw training noise on the CPU, so that it is the same on every device."""
    return torch.from_numpy(rng.standard_normal(tuple(shape), dtype=np.float32)).to(like)


def position_maps(base: GaussianPrior) -> Tensor:
    """Return the maps that tell a network where it is: coordinates, climate, and the domain."""
    geometry, climate = base.geometry, base.climatology
    if base.homogeneous:
        return torch.empty(0, *geometry.shape)
    local = [climate.cycle[0, 0], climate.deviation[0], base.covariance.variance().sqrt()]
    maps = torch.cat([geometry.points.T.double(), torch.stack(local).view(-1, geometry.cells)])
    maps = maps if base.static is None else torch.cat([maps, base.static])
    level = maps.nanmean(1, keepdim=True)
    maps = (maps - level).nan_to_num()
    # The term in `level` keeps the rounding of a flat map from being magnified.
    maps = maps / (maps.std(1, keepdim=True) + 1e-4 * level.abs() + 1e-30)
    return torch.cat([maps.float(), geometry.active.float()]).unflatten(1, geometry.shape)

"""Priors whose mean comes from outside: the user's forecast model, or the user's ensemble."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from xguard.grid.geometry import Geometry
from xguard.priors.base import Cases, Conditioner, NoiseBelief, Prior
from xguard.priors.climatology import Climatology
from xguard.priors.covariance import Covariance, Normal
from xguard.priors.multiscale import fit_separable
from xguard.priors.storage import Header

NEVER_FORGETS = 10**6
# A model error of unknown size starts from this share of the state's standard deviation.
NOISE_UNIT = 0.1

Stepper = Callable[[Tensor, Cases], Tensor]
"""The user's model for one call. It takes and gives (members, state), in the model's units."""


class UserCode(Protocol):
    """See `xguard.Dynamics`."""

    @property
    def identity(self) -> str: ...


class ExternalPrior(Prior):
    """The next frame is a mean that depends on the `cases`, plus a multiple of noise from Q."""

    order = window = 1
    cases: Cases

    @classmethod
    def on_base(cls, base: Any, **design: Any) -> Prior:
        raise TypeError(f"a {cls.kind} prior is not fitted to a record")

    @classmethod
    def restore(cls, header: Header, tensors: Mapping[str, Tensor], code: Any = None) -> Prior:
        raise TypeError(f"a {cls.kind} prior has no file")

    def header(self) -> Header:
        assert self.noise_belief is not None
        return {"kind": self.kind, "noise": [self.noise_belief.usual, str(self.noise_belief.width)]}

    def of(self, cases: Cases) -> Self:
        other = copy(self)
        other.cases = cases
        return other

    def linear(self, history: Tensor) -> Tensor:
        return history[:, -1]

    def draw(
        self, history: Tensor, phase: Tensor, normal: Normal, conditioner: Conditioner | None = None
    ) -> Tensor:
        assert self.noise_belief is not None
        usual = self.noise_belief.usual
        frame = self.mean(history, phase) + self.covariance.times(usual).sample(normal)
        return conditioner(frame, usual) if conditioner else frame


class RecordlessPrior(ExternalPrior):
    """One that has seen no record. Its `parameters` are channels with one value everywhere."""

    has_climate = False
    memory = NEVER_FORGETS

    def __init__(
        self,
        geometry: Geometry,
        climatology: Climatology,
        covariance: Covariance,
        noise_belief: NoiseBelief,
        parameters: Sequence[int],
    ) -> None:
        super().__init__()
        self.geometry, self.climatology, self.covariance = geometry, climatology, covariance
        self.noise_belief, self.parameter_channels = noise_belief, list(parameters)

    def tied(self, frames: Tensor) -> Tensor:
        """Average the local estimates, as Aksoy, Zhang and Nielsen-Gammon (2006) do."""
        if not self.parameter_channels:
            return frames
        fields = frames.unflatten(-1, self.geometry.active.shape).clone()
        for channel in self.parameter_channels:
            own = fields[..., channel, self.geometry.active[channel]]
            fields[..., channel, :] = own.double().mean(-1, keepdim=True).float()
        return fields.flatten(-2)

    def start(self, phase: Tensor, normal: Normal, last: Tensor | None = None) -> Tensor:
        """Return a placeholder, since a run without a start begins at a frame that is given."""
        return normal(1).new_zeros(1, 1, self.geometry.size).expand(len(normal(1)), -1, -1)


class Stepping(ExternalPrior):
    """Runs the user's `dynamics`, through the `stepper` that each call sets."""

    dynamics: UserCode
    stepper: Stepper
    pace: Tensor

    @property
    def code(self) -> str:
        return self.dynamics.identity + str(getattr(self, "stepper", ""))

    def calling(self, stepper: Stepper, pace: Tensor) -> Self:
        """Return this prior for a call in which the phase moves by `pace` in a step."""
        other = copy(self)
        other.stepper, other.pace = stepper, pace
        return other

    def stepped(self, history: Tensor, phase: Tensor) -> Tensor:
        values = self.climatology.decode(history[:, -1], phase - self.pace.to(phase.device))
        later = self.stepper(values.cpu(), self.cases).to(history.device)
        return self.climatology.encode(later, phase)


class DynamicsPrior(RecordlessPrior, Stepping):
    """The user's forecast model as it is."""

    kind = "dynamics"

    def mean(self, history: Tensor, phase: Tensor) -> Tensor:
        return self.stepped(history, phase)


class EnsemblePrior(RecordlessPrior):
    """The user's members themselves, whatever came before them."""

    kind = "ensemble"
    places: dict[int, int]
    streams: dict[int, int]

    def hold(self, frames: Tensor, streams: Sequence[int], times: Sequence[int]) -> None:
        """Keep the anomalies `frames`, which are (streams, times, state)."""
        self.frames = nn.Buffer(frames)
        self.streams, self.places = (
            {key: i for i, key in enumerate(own)} for own in (streams, times)
        )

    @property
    def code(self) -> str:
        return f"{self.streams} {self.places}"

    def mean(self, history: Tensor, phase: Tensor) -> Tensor:
        rows = torch.tensor([self.streams[key] for key in self.cases.streams])
        return self.frames[rows, torch.tensor([self.places[key] for key in self.cases.times])]


def scaling_of(frames: Tensor, geometry: Geometry, bounds: Tensor | None) -> Climatology:
    """Give each channel of `frames` (count, state) one mean and scale, in place of a climate."""
    active = geometry.active
    fields = frames.double().unflatten(1, active.shape).where(active, torch.nan)
    mean = fields.nanmean((0, 2), keepdim=True)
    scale = (fields - mean).square().nanmean((0, 2), keepdim=True).sqrt()
    # A uniform start says nothing of how much the field is going to vary.
    scale = scale.where(scale > 1e-6 * mean.abs(), mean.abs().where(mean != 0, 1))
    cycle, deviation = mean.where(active, torch.nan).flatten(), scale.where(active, 0).flatten()
    return Climatology(cycle[None, None], deviation[None], bounds)


def noise_like(samples: Tensor, geometry: Geometry, parameters: Sequence[int]) -> Covariance:
    """Return a Q with the scales of `samples` (count, state), so that it does not shock a model."""
    fields = samples.unflatten(1, geometry.active.shape)
    white = torch.randn(fields.shape, generator=torch.Generator().manual_seed(0))
    uniform = (fields.amax(2) == fields.amin(2)).all(0)[:, None]
    samples = (torch.where(uniform, white, fields) * geometry.active).flatten(1)
    shape = Covariance(fit_separable(samples, geometry), torch.zeros(geometry.size))
    moving = geometry.active.clone()
    moving[list(parameters)] = False
    return shape.scaled(NOISE_UNIT * moving.flatten() / shape.variance().clamp_min(1e-30).sqrt())


def unknown_noise(usual: float = 0.0) -> NoiseBelief:
    return NoiseBelief(usual, math.inf)

"""The learned parts of a prior. Each adds a network's correction to a Gaussian estimate."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from xguard.grid.geometry import Geometry
from xguard.nn.edges import edges_of, set_edges
from xguard.nn.network import Architecture
from xguard.nn.spectral import SpectralTruncation

UNFAMILIAR = 4.0  # Beyond this many standard deviations, a residual is taken to be Gaussian again.
JOINT_NOISE = (1e-3, 30.0)  # A `WindowDenoiser` is trained on this range of σ.


class DriverMaps(nn.Module):
    """Turns the forcings at the end of a phase into standardised maps.

    There are `features` of them, each with one value or with one for each of the `cells`. A phase
    that has none, as when a climate is spun up, gives their mean.
    """

    def __init__(self, features: int, cells: int, shape: tuple[int, int]) -> None:
        super().__init__()
        self.features, self.cells, self.shape = features, cells, shape
        self.centre: Tensor = nn.Buffer(torch.zeros(features, 1))
        self.scale: Tensor = nn.Buffer(torch.ones(features, 1))

    def measure(self, drivers: Tensor) -> None:
        """Set the centre and the scale from a record's `drivers` (frames, features, cells)."""
        centre = drivers.nanmean((0, 2))[:, None].nan_to_num()
        scale = (drivers - centre).square().nanmean((0, 2))[:, None].sqrt().nan_to_num()
        self.centre, self.scale = centre.to(self.centre), scale.where(scale > 0, 1).to(self.scale)

    def forward(self, phase: Tensor) -> Tensor:
        maps = self.centre.new_zeros(len(phase), self.features, math.prod(self.shape))
        if phase.shape[1] > 2:
            drivers = phase[:, -self.features * self.cells :].unflatten(1, (self.features, -1))
            maps += ((drivers - self.centre) / self.scale).nan_to_num().float()
        return maps.unflatten(2, self.shape)


class StateNetwork(nn.Module):
    """A `Network` between stacks of states (batch, k, state), which knows position and season.

    `position` (fields, *shape) holds static maps. `season` turns a phase into the network's inputs.
    `drivers` holds the first two sizes of any `DriverMaps`, and `maps` counts further inputs.
    """

    def __init__(
        self,
        geometry: Geometry,
        truncation: SpectralTruncation,
        position: Tensor,
        season: Callable[[Tensor], Tensor],
        architecture: Architecture,
        *,
        inputs: int,
        outputs: int,
        conditions: int,
        maps: int = 0,
        denoiser: bool = False,
        drivers: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.drivers = DriverMaps(drivers[0], drivers[1], geometry.shape) if drivers else None
        maps += drivers[0] if drivers else 0
        self.truncation, self.season = truncation, season
        self.active = nn.Buffer(geometry.active.flatten(), persistent=False)
        self.position = nn.Buffer(truncation.down(position), persistent=False)
        self.layers = architecture.build(
            inputs * geometry.variables + maps + len(self.position),
            outputs * geometry.variables,
            conditions + season(torch.zeros(1, 2)).shape[1],
            truncation.coarse,
            geometry.periodic,
            denoiser=denoiser,
        )
        if architecture.network != "gated":
            set_edges(self.layers, edges_of(geometry.periodic, polar=geometry.polar))

    def surroundings(self, phase: Tensor, batch: int) -> Tensor:
        """Return the maps of position and of any forcing."""
        forced = [self.truncation.down(self.drivers(phase))] if self.drivers else []
        return torch.cat([own.expand(batch, -1, -1, -1) for own in (self.position, *forced)], 1)

    def forward(self, states: Tensor, phase: Tensor, conditions: Tensor | None = None) -> Tensor:
        batch = len(states)
        fields = self.truncation.down(states.reshape(batch, -1, *self.truncation.fine))
        fields = torch.cat([fields, self.surroundings(phase, batch)], 1)
        numbers = self.season(phase).expand(batch, -1)
        if conditions is not None:
            numbers = torch.cat([numbers, conditions.expand(batch, -1)], 1)
        result = self.truncation.up(self.layers(fields, numbers))
        return result.reshape(batch, -1, len(self.active)) * self.active


class MeanCorrection(nn.Module):
    """The mean of the next frame: the linear forecast plus a learned multiple of its error.

    `change` (state,) is the typical step-to-step change, and `error` that of the linear forecast.
    """

    def __init__(self, network: StateNetwork) -> None:
        super().__init__()
        self.network = network
        self.change: Tensor = nn.Buffer(torch.ones(len(network.active)))
        self.error: Tensor = nn.Buffer(torch.ones(len(network.active)))

    def forward(self, history: Tensor, linear: Tensor, phase: Tensor) -> Tensor:
        inputs = torch.cat([history[:, -1:], history.diff(dim=1) / self.change], 1)
        return self.network.truncation(linear) + self.error * self.network(inputs, phase)[:, 0]


class ResidualDenoiser(nn.Module):
    """E[r | u] for the residual r about the mean, where u = r cos θ + q sin θ and q ~ N(0, Q).

    The noise has the residual's own covariance, so a Gaussian residual gives exactly u cos θ and
    the network adds only what is not Gaussian. It works in units of the residual's standard
    deviation, `deviation`.
    """

    def __init__(self, network: StateNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, noisy: Tensor, angle: Tensor, context: Tensor, deviation: Tensor, phase: Tensor
    ) -> Tensor:
        """Denoise `noisy` (batch, state) at the `angle` θ (batch or 1, 1).

        `context` (batch, k, state) holds past frames and the mean.
        """
        inputs = torch.cat([(noisy / deviation)[:, None], context], 1)
        level = torch.cat([angle.cos(), angle.sin(), angle.sin().log() / 2], 1)
        # In a state more extreme than the record's, a correction can feed on itself.
        familiar = (UNFAMILIAR - context.abs().amax(1)).clamp(0, 1)
        correction = familiar * self.network(inputs, phase, level)[:, 0]
        return angle.cos() * noisy + angle.sin() * deviation * correction


class WindowDenoiser(nn.Module):
    """E[x | x + σ ε] for a window of frames, each with its own level σ of white noise.

    Equal levels give GUARD's joint model; zeros on the first C frames give the amortised model for
    any H|C. The Gaussian estimate that it corrects knows only the covariance in time,
    `covariance` (variables, window, window).
    """

    def __init__(self, network: StateNetwork, variables: int, window: int) -> None:
        super().__init__()
        self.network = network
        self.covariance: Tensor = nn.Buffer(
            torch.eye(window, dtype=torch.float64).repeat(variables, 1, 1)
        )

    def measure(self, batches: Iterable[Tensor], active: Tensor) -> None:
        """Set the covariance in time from batches of windows, over the `active` cells."""
        total, count = 1e-9 * self.covariance, 0
        for windows in batches:
            series = windows.double().unflatten(2, active.shape)
            total = total + torch.einsum("bivc,bjvc->vij", series, series)
            count += len(series)
        total = total / (count * active.sum(1).clamp_min(1)[:, None, None])
        self.covariance = total + 1e-9 * self.covariance

    def forward(self, noisy: Tensor, sigma: Tensor, phase: Tensor) -> tuple[Tensor, Tensor]:
        """Return the estimate and the Gaussian one's standard error, both shaped as `noisy`."""
        truncation, variables = self.network.truncation, len(self.covariance)
        noise = torch.diag_embed(truncation.share * sigma.double() ** 2)[:, None]
        root = torch.linalg.cholesky(self.covariance + noise)
        identity = torch.eye(sigma.shape[1], dtype=root.dtype, device=root.device)
        whiten = torch.linalg.solve_triangular(root, identity, upper=False)
        gain = self.covariance @ whiten.mT @ whiten
        error = (gain @ noise).diagonal(dim1=-2, dim2=-1).clamp_min(0).sqrt().float()
        error = error.mT.repeat_interleave(noisy.shape[-1] // variables, -1)

        def across_time(matrix: Tensor) -> Tensor:
            series = noisy.unflatten(-1, (variables, -1))
            return torch.einsum("bvij,bjvc->bivc", matrix.float(), series).flatten(-2)

        gaussian = across_time(gain)
        trained = sigma.clamp_max(JOINT_NOISE[1])
        level = torch.cat([(trained + 1e-4).log() / 4, trained.atan()], 1)
        correction = self.network(torch.cat([gaussian, across_time(whiten)], 1), phase, level)
        estimate = truncation(gaussian) * self.network.active + error * correction
        return torch.where(sigma[..., None] > 0, estimate, noisy), error

"""The learned parts of a prior. Each corrects a Gaussian estimate."""

import torch
from torch import Tensor, nn

from xguard.priors.band import Band
from xguard.priors.gaussian import GaussianPrior
from xguard.priors.network import Network

UNFAMILIAR = 4.0  # standard deviations, at which the residual is Gaussian again
JOINT_NOISE = (1e-3, 30.0)  # the range of σ on which a `WindowDenoiser` is trained


class StateNetwork(nn.Module):
    """A `Network` between stacks of states, (batch, k, state), that knows position and season."""

    def __init__(
        self,
        base: GaussianPrior,
        band: Band,
        *,
        inputs: int,
        outputs: int,
        conditions: int,
        width: int,
        depth: int,
    ) -> None:
        super().__init__()
        geometry = base.geometry
        self.band, self.season = band, base.climatology.season
        self.active = nn.Buffer(geometry.active.flatten(), persistent=False)
        self.position = nn.Buffer(band.down(_position(base)), persistent=False)
        self.layers = Network(
            inputs * geometry.variables + len(self.position),
            outputs * geometry.variables,
            conditions + self.season(torch.zeros(1, 2)).shape[1],
            band.coarse,
            geometry.periodic,
            width=width,
            depth=depth,
        )

    def forward(self, states: Tensor, phase: Tensor, conditions: Tensor | None = None) -> Tensor:
        batch = len(states)
        fields = self.band.down(states.reshape(batch, -1, *self.band.fine))
        fields = torch.cat([fields, self.position.expand(batch, -1, -1, -1)], 1)
        numbers = self.season(phase).expand(batch, -1)
        if conditions is not None:
            numbers = torch.cat([numbers, conditions.expand(batch, -1)], 1)
        result = self.band.up(self.layers(fields, numbers))
        return result.reshape(batch, -1, len(self.active)) * self.active


def _position(base: GaussianPrior) -> Tensor:
    """Fields that tell a network where it is: coordinates, the domain, climate, static ones."""
    geometry, climate = base.geometry, base.climatology
    if base.homogeneous:
        return torch.empty(0, *geometry.shape)
    local = [climate.cycle[0, 0], climate.deviation[0], base.covariance.variance().sqrt()]
    maps = torch.cat([geometry.points.T.double(), torch.stack(local).view(-1, geometry.cells)])
    maps = maps if base.static is None else torch.cat([maps, base.static])
    level = maps.nanmean(1, keepdim=True)
    maps = (maps - level).nan_to_num()
    maps = maps / (maps.std(1, keepdim=True) + 1e-4 * level.abs() + 1e-30)  # flat stays flat
    return torch.cat([maps.float(), geometry.active.float()]).unflatten(1, geometry.shape)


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
        return self.network.band(linear) + self.error * self.network(inputs, phase)[:, 0]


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
        """`angle` is (batch or 1, 1). `context` (batch, k, state): past frames, and the mean."""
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

    def forward(self, noisy: Tensor, sigma: Tensor, phase: Tensor) -> tuple[Tensor, Tensor]:
        """The estimate, and the Gaussian one's standard error, both (batch, window, state)."""
        band, variables = self.network.band, len(self.covariance)
        noise = torch.diag_embed(band.share * sigma.double() ** 2)[:, None]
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
        estimate = band(gaussian) * self.network.active + error * correction
        return torch.where(sigma[..., None] > 0, estimate, noisy), error

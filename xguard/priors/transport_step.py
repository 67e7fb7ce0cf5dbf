"""The learned step of a map: move the field, then correct it and say how uncertain it is."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from xguard.nn.denoisers import StateNetwork
from xguard.nn.edges import Edges, edges_of, set_edges
from xguard.nn.transport import Advection, entering, motion, warp
from xguard.priors.gaussian import GaussianPrior

MOTION_FRAMES = 3  # A hidden wind is found from this many frames.
LEARNED_MAPS = 4
# An intermittent field's noise is white noise plus noise that is smoothed over each of these cells.
NOISE_WIDTHS = (0.8, 2.0, 5.0)
# A forecast stays within this multiple of the record's largest value, whatever the network gives.
HEADROOM = 2.0
WIDEST = 2.0  # The log of the factor on a Gaussian's spread is at most this, either way.

Region = tuple[slice, slice]
WHOLE: Region = slice(None), slice(None)


@dataclass(frozen=True)
class Regime:
    """What a record of maps turned out to be.

    It is `intermittent` if much of it lies at a lower bound, as rain does. It is also `carried` if
    it moves with a wind that it does not hold, so that its past motion beats the linear forecast.
    """

    intermittent: bool = False
    carried: bool = False

    def order(self, base: GaussianPrior) -> int:
        return MOTION_FRAMES if self.carried else base.order

    def channels(self, order: int) -> tuple[int, int, int]:
        """Count the network's input and output frames, and the further maps that it is given."""
        return (order, 4, 2) if self.carried else (order + 1, 2, 2 + LEARNED_MAPS)


class Fields(nn.Module):
    """Turns anomalies into fields (..., variables, rows, columns) that a flow can carry.

    Anomalies have each cell's own mean and scale. Fields have one `unit` for each variable, and are
    measured from one `centre`, which for an intermittent variable is its lower bound.
    """

    def __init__(self, base: GaussianPrior, *, intermittent: bool) -> None:
        super().__init__()
        geometry, climate = base.geometry, base.climatology
        self._base = [base]  # The list hides the base from torch, which would save it twice.
        self.shape = (geometry.variables, *geometry.shape)
        self.active = nn.Buffer(geometry.active.view(self.shape), persistent=False)
        mean = climate.cycle[0, 0].view(self.shape).where(self.active, torch.nan)
        centre = mean.nanmean((1, 2), keepdim=True).nan_to_num()
        if intermittent:
            assert climate.bounds is not None
            lower, _, power = climate.bounds.view(3, *self.shape)[..., :1, :1]
            centre = lower * (power == 1)
        deviation = climate.deviation[0].view(self.shape)
        self.centre = nn.Buffer(centre, persistent=False)
        self.unit = nn.Buffer(self.pooled(deviation), persistent=False)
        self.deviation = nn.Buffer((deviation / self.unit).float(), persistent=False)
        self.pace: Tensor = nn.Buffer(torch.zeros(2, dtype=torch.float64))

    def pooled(self, fields: Tensor) -> Tensor:
        """Return each variable's root mean square over the domain."""
        squares = (fields * self.active).square().sum((-2, -1), keepdim=True)
        count = self.active.sum((1, 2), keepdim=True).clamp_min(1)
        return (squares / count).sqrt().clamp_min(1e-30)

    def typical(self, size: Tensor) -> Tensor:
        """Turn a `size` (state,) of anomalies into one of fields, and pool it."""
        return self.pooled(size.view(self.shape) * self.deviation)

    def climate(self, phase: Tensor, frames: int = 1) -> tuple[Tensor, Tensor]:
        """Return the mean and the scale, as fields, of so many `frames` that end at `phase`."""
        climate, back = self._base[0].climatology, torch.arange(1 - frames, 1).to(self.pace)
        phases = phase[:, None, :2] + back[:, None] * self.pace
        mean, scale = climate.mean(phases), climate.scale(phases).unflatten(2, self.shape)
        mean = (mean.unflatten(2, self.shape) - self.centre) / self.unit
        return mean.where(self.active, 0).float(), (scale / self.unit).float()

    def forward(self, windows: Tensor, phase: Tensor) -> Tensor:
        """Convert `windows` (batch, frames, state) that end at `phase`."""
        mean, scale = self.climate(phase, windows.shape[1])
        return mean + scale * windows.unflatten(2, self.shape)

    def anomalies(self, fields: Tensor, mean: Tensor | float, scale: Tensor) -> Tensor:
        return ((fields - mean) / scale.where(self.active, 1) * self.active).flatten(-3)


class TransportStep(nn.Module):
    """Gives the next frame's mean, and a factor on the standard deviation of its noise.

    A field that holds its own wind is blended with the linear forecast, and then advected. The
    blend starts as the linear forecast itself, and a turbulent flow soon leaves that out. A carried
    field keeps the motion of its last frames. For an intermittent one, the result is the mean of a
    Gaussian that is cut off at the bound, and so lies below that where it is likely to stay dry.

    `change` (state,) is the typical change in a step, and `error` that of the linear forecast.
    """

    def __init__(self, base: GaussianPrior, regime: Regime, network: StateNetwork) -> None:
        super().__init__()
        geometry, count = base.geometry, base.geometry.variables
        self.regime, self.network = regime, network
        self.fields = Fields(base, intermittent=regime.intermittent)
        self.edges: Edges = edges_of(geometry.periodic, polar=geometry.polar)
        self.change: Tensor = nn.Buffer(torch.ones(geometry.size))
        self.error: Tensor = nn.Buffer(torch.ones(geometry.size))
        self.largest: Tensor = nn.Buffer(torch.full((count, 1, 1), 100.0))
        # Calibration weighs the correction of the mean, and the log of the factor.
        self.weight = self.spread_weight = 1.0
        areas = (geometry.areas() * geometry.active).view(self.fields.shape).float()
        areas = areas / areas.sum((1, 2), keepdim=True).clamp_min(1e-30)
        self.areas: Tensor = nn.Buffer(areas, persistent=False)
        # Each row is 1 for a variable that is conserved, and then a slope and an intercept.
        self.conserved: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        if regime.intermittent:
            self.spectrum = nn.Parameter(torch.zeros(1 + len(NOISE_WIDTHS)))
            self.growth: Tensor = nn.Buffer(torch.zeros(count, 1, 1))  # Calibration sets this.
        if not regime.carried:
            shape = (1, 1) if base.homogeneous else geometry.shape
            self.advection = Advection(count, self.edges)
            self.nonlinearity = nn.Parameter(torch.full((count, 1, 1), 1e-6))
            self.source = nn.Parameter(torch.zeros(count, *shape))
            self.maps = nn.Parameter(torch.zeros(LEARNED_MAPS, *shape))

    @property
    def noise_shares(self) -> Tensor:
        """The shares of an intermittent field's noise that are white, and that have each width."""
        return (3 * self.spectrum).softmax(0)

    def forward(
        self, history: Tensor, linear: Tensor, phase: Tensor, region: Region = WHOLE
    ) -> Tensor:
        """Return the mean and the factor, as (batch, 2, state). Only a `region` is corrected."""
        fields = self.fields
        climate, scale = fields.climate(phase, history.shape[1] + 1)
        known = torch.cat([history, linear[:, None]], 1).unflatten(2, fields.shape) * scale
        if self.regime.carried:
            mean, factor = self.carried((known + climate)[:, :-1], phase)
        else:
            mean, factor = self._advected(known, climate, phase, region)
        if len(self.conserved):
            used, slope, intercept = self.conserved.T
            last, own = (self.domain_mean(x) for x in (known[:, -2], mean - climate[:, -1]))
            mean = mean + (used * (slope * last + intercept - own))[..., None, None]
        if self.regime.intermittent:  # Its noise has one size all year, and anomalies do not.
            factor = factor * (fields.deviation / scale[:, -1]).where(fields.active, 1)
        mean = torch.lerp(linear, fields.anomalies(mean, climate[:, -1], scale[:, -1]), self.weight)
        return torch.stack([mean, factor.flatten(1) ** self.spread_weight], 1)

    def domain_mean(self, fields: Tensor) -> Tensor:
        return (fields * self.areas).sum((-2, -1))

    def _advected(
        self, known: Tensor, climate: Tensor, phase: Tensor, region: Region
    ) -> tuple[Tensor, Tensor]:
        """Step the departures from the `climate`, of which the last `known` is a linear guess."""
        fields, (batch, _, _, rows, columns) = self.fields, known.shape
        # Folding keeps the blend between its two ends, and never leaves it without a gradient.
        share = 1 - (1 - 3 * self.nonlinearity.abs()).abs()
        known = known.maximum(-climate) if self.regime.intermittent else known
        past, change = known[:, :-1] + share * climate[:, :-1], fields.typical(self.change)
        blend = torch.lerp(known[:, -1], past[:, -1], share)
        moved, wind = self.advection(blend, 0.3 * self.source * fields.active)
        # A flow that needs no linear forecast is its own whole state, and needs no history either.
        trends = (1 - share) * past.diff(dim=1), (moved - past[:, -1])[:, None]
        frames = torch.cat([moved[:, None], torch.cat(trends, 1) / change], 1) * fields.active
        maps = (3 * self.maps).expand(batch, -1, rows, columns)
        inputs = torch.cat([frames.flatten(1, 2), wind, maps], 1)
        out = inputs.new_zeros(batch, 2, *fields.shape)
        out[..., *region] = self._corrections(inputs[..., *region], phase, region)
        mean, limit = moved + (1 - share) * climate[:, -1], HEADROOM * self.largest
        if self.regime.intermittent:
            return self._cut_off(mean, mean, out)
        local = self.error.view(fields.shape) * fields.deviation
        mean = mean + torch.lerp(local, fields.typical(self.error) / 4, share) * out[:, 0]
        return mean.clamp(-limit, limit), (WIDEST * (out[:, 1] / WIDEST).tanh()).exp()

    def carried(self, past: Tensor, phase: Tensor, region: Region = WHOLE) -> tuple[Tensor, Tensor]:
        """Step the fields `past` (batch, frames, variables, ...), which cover the `region`."""
        edges, past = self._edges(region), past.clamp_min(0)
        displacement, frames = motion(past.asinh(), edges), past[:, 0]
        # Each frame is moved up to the next time, so that their differences show growth and decay.
        for later in past.unbind(1)[1:]:
            frames = torch.cat([warp(frames, displacement, edges), later], 1)
        frames = warp(frames, displacement, edges).unflatten(1, past.shape[1:3])
        sizes = frames.asinh()
        growth = 2 * (sizes[:, -1:] - sizes[:, :-1]).flatten(1, 2)
        maps = torch.stack([displacement.norm(dim=1) / 2, entering(displacement, edges)], 1)
        out = self._corrections(torch.cat([sizes[:, -1], growth, maps], 1), phase, region)
        moved = warp(past[:, -1], displacement + out[:, 2:].mean(2), edges, sharp=True)
        return self._cut_off(moved, frames[:, -1], out)

    def _cut_off(self, mean: Tensor, amount: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        """Correct an intermittent `mean`, whose errors grow with the `amount`."""
        error, size = self.fields.typical(self.error), 1 + amount.clamp_min(0)
        mean = mean + error * (size * (out[:, 0] + self.growth) - 0.3)
        mean = mean.minimum(HEADROOM * self.largest)
        return mean, (size * out[:, 1].clamp(-4, 2).exp() / 2).minimum(self.largest / error / 2)

    def _edges(self, region: Region) -> Edges:
        """Return the edges of a `region`, which are open wherever it cuts the grid."""
        rows, columns = (part == WHOLE[0] for part in region)
        rows &= columns or self.edges[0] != "polar"
        return self.edges[0] if rows else "open", self.edges[1] if columns else "open"

    def _corrections(self, inputs: Tensor, phase: Tensor, region: Region) -> Tensor:
        """Run the network on a `region`, and return (batch, frames, variables, ...)."""
        network, batch = self.network, len(inputs)
        inputs = torch.cat([inputs, network.surroundings(phase, batch)[..., *region]], 1)
        training = torch.is_grad_enabled() and next(network.parameters()).requires_grad
        if region != WHOLE:
            set_edges(network, self._edges(region))
        # Three digits suffice for a gradient, and take half the time where a device has them.
        quick = training and (inputs.is_cuda or (inputs.is_cpu and _has_bfloat16()))
        with torch.autocast(inputs.device.type, torch.bfloat16) if quick else nullcontext():
            out = network.layers(inputs, network.season(phase).expand(batch, -1)).float()
        if region != WHOLE:
            set_edges(network, self.edges)
        return out.unflatten(1, (-1, self.fields.shape[0]))


def _has_bfloat16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))

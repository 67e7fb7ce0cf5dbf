"""The state transform: between one dataset's values and the variables that its model describes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from xguard.grid.clock import Clock
from xguard.grid.forcing import Forcing
from xguard.grid.gridded import Gridded
from xguard.grid.placeholders import refuse_blank_frame, require_no_marks
from xguard.grid.units import conversion, is_temperature
from xguard.model import Model
from xguard.priors.anamorphosis import anamorphosis, inverse_anamorphosis
from xguard.priors.climatology import Climatology

TERRAIN = 20.0  # A temperature can differ from the climate by this many kelvin, as through height.
FAR = 8.0  # Values whose units are right mostly lie within this many times a variable's `extent`.
IMPOSSIBLE = 30.0  # No value lies this many standard deviations from the climate.
UNBOUNDED = np.array([[-np.inf], [np.inf], [1.0]])


@dataclass(frozen=True)
class RangeCheck:
    """Refuses frames of the grid that the model's climate rules out. It is light enough to send.

    `names` and `units` are each channel's. Most cells of a channel must lie within `typical` of
    the climate's mean, and all within `largest` (channels, cells).
    """

    climatology: Climatology
    clock: Clock
    names: list[str]
    units: list[str]
    typical: np.ndarray
    largest: np.ndarray

    def __call__(self, values: np.ndarray, phase: Tensor, where: str) -> None:
        """Check `values` (..., state), whose `phase` broadcasts with them."""
        bounds, shape = self.climatology.bounds, (-1, *self.largest.shape)
        mean = self.climatology.mean(phase)
        distances = (anamorphosis(torch.tensor(values), bounds) - mean).abs().numpy()
        values = np.where(np.isnan(distances), np.nan, values).reshape(shape)
        distances, varies = distances.reshape(shape), np.isfinite(self.largest)
        for i, name in enumerate(self.names):
            own, distance = values[:, i, varies[i]], distances[:, i, varies[i]]
            require_no_marks(own, name, where)
            seen, bounded = (
                np.isfinite(own).sum(1),
                bounds is not None and bounds[0].view(shape)[0, i, 0].isfinite(),
            )
            if self.clock.calendar and not bounded and ((own == 0).sum(1) == seen)[seen > 3].any():
                refuse_blank_frame(name, where)
            mostly = (2 * (distance > self.typical[i]).sum(1) > seen)[:, None] & np.isfinite(own)
            if (off := mostly | (distance > self.largest[i, varies[i]])).any():
                usual = inverse_anamorphosis(mean, bounds).numpy().reshape(shape)[:, i]
                raise ValueError(
                    f"The grid's {name!r} is about {np.median(own[off]):.4g} {self.units[i]} in "
                    f"{off.sum():,} place(s) {where}, and the model's climate has "
                    f"{np.nanmean(usual):.4g}. Check its 'units' attribute, mask wrong values as "
                    "NaN, or fit a model on data like these."
                )


class StateTransform:
    """A `model` in the units of `gridded`, with its anamorphosis and its response to `forcing`.

    `forward` and `inverse` apply the anamorphosis. They take a `variable` number for each value,
    among the call's quantities. `bounds` (3, variables + 1) are as in `priors.anamorphosis`, and
    the last is for functions of the variables. `shape` is (channels, cells). Methods that take
    `steps` and a `trajectory` return (steps, state).
    """

    def __init__(self, gridded: Gridded, model: Model, forcing: Forcing | None) -> None:
        self.gridded, self.model, self.forcing = gridded, model, forcing
        units = torch.tensor(gridded.from_model_units(model.signature))
        self.climatology = model.prior.climatology.converted(*units)
        self.domain = self.climatology.domain.numpy()
        self.shape = len(gridded.variable_of), gridded.grid.cells
        self.observable = self.domain & ~self._land()
        self.bounds = UNBOUNDED.repeat(len(gridded.variables) + 1, 1)
        if self.climatology.bounds is not None:
            firsts = [own.start * gridded.grid.cells for own in gridded.channels]
            self.bounds[:, :-1] = self.climatology.bounds[:, firsts].numpy()
        self.powers = dict(zip(map(str, gridded.variables), self.bounds[2], strict=False))

    def _land(self) -> np.ndarray:
        """Find cells that are always zero, in a field for which that is no natural value."""
        climate = self.climatology
        mean, scale = (
            own.numpy().reshape(self.shape) for own in (climate.cycle[0, 0], climate.deviation[0])
        )
        original = self.model.prior.climatology.cycle[0, 0].numpy().reshape(self.shape)
        zero, varies = (scale == 0) & ((mean == 0) | (original == 0)), scale > 0
        # Rain, snow and ice are often near zero, and may really be so for good.
        near_zero = (np.abs(np.where(varies, mean, 0)) - 2 * scale).sum(1, keepdims=True) < 0
        bounded = climate.bounds is not None and climate.bounds[0].isfinite().numpy().reshape(
            self.shape
        )
        return (zero & varies.any(1, keepdims=True) & ~(bounded & near_zero)).ravel()

    def phase(
        self, steps: np.ndarray, trajectory: int, needed: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the phase with the response to any forcing, which the `needed` steps must have.

        The forcing itself comes last, if the prior's networks take it.
        """
        phase = self.gridded.clock.phase(steps)
        if self.forcing is None or not len(steps):
            return phase
        drivers = self.forcing.drivers(steps, trajectory, steps[:0] if needed is None else needed)
        phase = self.climatology.forced(torch.tensor(phase), torch.tensor(drivers)).numpy()
        return (
            np.hstack([phase, drivers.reshape(len(steps), -1)])
            if self.model.prior.drivers
            else phase
        )

    def response(self, steps: np.ndarray, trajectory: int) -> np.ndarray:
        """Return the response to the forcing."""
        return self.phase(steps, trajectory)[:, 2 : 2 + self.gridded.size]

    def climate(self, steps: np.ndarray, trajectory: int) -> np.ndarray:
        """Return the climate's mean, after the anamorphosis."""
        return self.climatology.mean(torch.tensor(self.phase(steps, trajectory))).numpy()

    def season(self, steps: np.ndarray, trajectory: int) -> np.ndarray:
        """Return the climate's standard deviation, over its mean for the year."""
        scale = self.climatology.scale(torch.tensor(self.gridded.clock.phase(steps)))
        return (scale / self.climatology.deviation[0]).nan_to_num(1).numpy()

    def frames(self, steps: np.ndarray, trajectory: int) -> np.ndarray:
        """Return the dataset's own frames after the anamorphosis, averaged over any members."""
        return self.forward_frames(self.gridded.states(steps, trajectory)).mean(0, dtype=float)

    def forward_frames(self, frames: np.ndarray) -> np.ndarray:
        return anamorphosis(torch.tensor(np.asarray(frames)), self.climatology.bounds).numpy()

    def mean_of(self, number: int) -> float:
        """Return a variable's mean over all cells and seasons, after the anamorphosis."""
        return float(
            self.climatology.cycle[0, 0].view(self.shape)[self.gridded.channels[number]].nanmean()
        )

    def kelvin(self, number: int) -> float:
        """Return one kelvin in the units of a temperature."""
        return conversion("K", self.gridded.units(self.gridded.variables[number]), "")[0]

    def extent(self, channels: range) -> float:
        """Return the standard deviation of these `channels` over all places and seasons."""
        own = slice(channels.start * self.shape[1], channels.stop * self.shape[1])
        cycle, deviation = self.climatology.cycle[..., own], self.climatology.deviation[0, own]
        inside, terms = cycle[0, 0].isfinite(), cycle.flatten(0, 1)
        if not bool(inside.any()):
            return 0.0
        spread = terms[0, inside].var(correction=0) + deviation[inside].square().mean()
        return float((spread + terms[1:, inside].square().sum(0).mean() / 2).sqrt())

    def range_check(self) -> RangeCheck:
        gridded, deviation = self.gridded, self.climatology.deviation[0].numpy().reshape(self.shape)
        usual = np.sqrt((deviation**2).sum(1) / np.maximum((deviation > 0).sum(1), 1))
        names, typical = [gridded.variables[number] for number in gridded.variable_of], []
        for i, number in enumerate(gridded.variable_of.tolist()):
            warm = is_temperature(gridded.units(names[i]))
            far = FAR * self.extent(range(i, i + 1))
            typical.append(max(FAR * usual[i], TERRAIN * self.kelvin(number)) if warm else far)
        largest = np.maximum(IMPOSSIBLE * np.maximum(deviation, usual[:, None]), np.c_[typical])
        if not self.model.prior.has_climate:
            largest = np.full_like(largest, np.inf)
        return RangeCheck(
            self.climatology,
            gridded.clock,
            list(map(str, names)),
            [gridded.units(name) or "" for name in names],
            np.array(typical),
            np.where(deviation > 0, largest, np.inf),
        )

    def power(self, variable: np.ndarray) -> np.ndarray:
        return self.bounds[2].take(variable, mode="clip")

    def forward(self, values: np.ndarray, variable: np.ndarray) -> np.ndarray:
        if (self.bounds[2] == 1).all():
            return values
        return anamorphosis(
            torch.tensor(values), torch.tensor(self.bounds.take(variable, 1, mode="clip"))
        ).numpy()

    def inverse(self, values: np.ndarray, variable: np.ndarray) -> np.ndarray:
        if self.climatology.bounds is None:
            return values
        return inverse_anamorphosis(
            torch.tensor(values), torch.tensor(self.bounds.take(variable, 1, mode="clip"))
        ).numpy()

    def forward_error(
        self, values: np.ndarray, error: np.ndarray, variable: np.ndarray
    ) -> np.ndarray:
        """Transform the `error` of `values`, by the slope over one error either side."""
        if (self.bounds[2] == 1).all():
            return error
        low = np.maximum(values - error, self.bounds[0].take(variable, mode="clip"))
        rise = self.forward(low + 2 * error, variable) - self.forward(low, variable)
        return np.where(self.power(variable) < 1, rise / 2, error)

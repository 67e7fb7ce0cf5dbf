"""The state transform: between one dataset's values and the variables that its model describes."""

import numpy as np
import torch

from xguard.grid.forcing import Forcing
from xguard.grid.gridded import Gridded
from xguard.grid.units import conversion
from xguard.model import Model
from xguard.priors.anamorphosis import anamorphosis, inverse_anamorphosis

UNBOUNDED = np.array([[-np.inf], [np.inf], [1.0]])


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
        self.bounds = UNBOUNDED.repeat(len(gridded.variables) + 1, 1)
        if self.climatology.bounds is not None:
            firsts = [own.start * gridded.grid.cells for own in gridded.channels]
            self.bounds[:, :-1] = self.climatology.bounds[:, firsts].numpy()
        self.powers = dict(zip(map(str, gridded.variables), self.bounds[2], strict=False))

    def phase(
        self, steps: np.ndarray, trajectory: int, needed: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the phase with the response to any forcing, which the `needed` steps must have."""
        phase = self.gridded.clock.phase(steps)
        if self.forcing is None or not len(steps):
            return phase
        drivers = self.forcing.drivers(steps, trajectory, steps[:0] if needed is None else needed)
        return self.climatology.forced(torch.tensor(phase), torch.tensor(drivers)).numpy()

    def response(self, steps: np.ndarray, trajectory: int) -> np.ndarray:
        """Return the response to the forcing."""
        return self.phase(steps, trajectory)[:, 2:]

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

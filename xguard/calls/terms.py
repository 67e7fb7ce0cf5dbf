"""A model in the terms of one dataset: its units, its limits and its forcing."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from xguard.labels.forcing import Forcing
from xguard.labels.gridded import Gridded
from xguard.labels.units import conversion
from xguard.model import Model
from xguard.observations.quantities import Quantity
from xguard.priors.bounds import unwarped, warped

UNBOUNDED = np.array([[-np.inf], [np.inf], [1.0]])


class Terms:
    """`bounds` (3, variables + 1) are as in `priors.bounds`; the last is for functions.

    Methods that take a `variable` take one number for each value, among the call's quantities.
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
        """With the response to any forcing, which must be known at the `needed` steps."""
        phase = self.gridded.clock.phase(steps)
        if self.forcing is None or not len(steps):
            return phase
        drivers = self.forcing.drivers(steps, trajectory, steps[:0] if needed is None else needed)
        return self.climatology.forced(torch.tensor(phase), torch.tensor(drivers)).numpy()

    def response(self, steps: np.ndarray, trajectory: int) -> np.ndarray:
        return self.phase(steps, trajectory)[:, 2:]

    def climate(self, steps: np.ndarray, trajectory: int) -> np.ndarray:
        """The mean of the warped frames."""
        return self.climatology.mean(torch.tensor(self.phase(steps, trajectory))).numpy()

    def season(self, steps: np.ndarray, trajectory: int) -> np.ndarray:
        """The climate's standard deviation, over its mean for the year."""
        scale = self.climatology.scale(torch.tensor(self.gridded.clock.phase(steps)))
        return (scale / self.climatology.deviation[0]).nan_to_num(1).numpy()

    def frames(self, steps: np.ndarray, trajectory: int) -> np.ndarray:
        """The dataset's own, warped, and averaged over any members."""
        return self.warp_frames(self.gridded.states(steps, trajectory)).mean(0, dtype=float)

    def warp_frames(self, frames: np.ndarray) -> np.ndarray:
        return warped(torch.tensor(np.asarray(frames)), self.climatology.bounds).numpy()

    def mean_of(self, number: int) -> float:
        """Of a warped variable, over all cells and seasons."""
        return float(
            self.climatology.cycle[0, 0].view(self.shape)[self.gridded.channels[number]].nanmean()
        )

    def kelvin(self, number: int) -> float:
        """One kelvin, in the units of a temperature."""
        return conversion("K", self.gridded.units(self.gridded.variables[number]), "")[0]

    def power(self, variable: np.ndarray) -> np.ndarray:
        return self.bounds[2].take(variable, mode="clip")

    def warp(self, values: np.ndarray, variable: np.ndarray) -> np.ndarray:
        if (self.bounds[2] == 1).all():
            return values
        return warped(
            torch.tensor(values), torch.tensor(self.bounds.take(variable, 1, mode="clip"))
        ).numpy()

    def unwarp(self, values: np.ndarray, variable: np.ndarray) -> np.ndarray:
        if self.climatology.bounds is None:
            return values
        return unwarped(
            torch.tensor(values), torch.tensor(self.bounds.take(variable, 1, mode="clip"))
        ).numpy()

    def warp_error(self, values: np.ndarray, error: np.ndarray, variable: np.ndarray) -> np.ndarray:
        """The standard deviation of warped `values`, by the slope over one `error` either side."""
        if (self.bounds[2] == 1).all():
            return error
        low = np.maximum(values - error, self.bounds[0].take(variable, mode="clip"))
        rise = self.warp(low + 2 * error, variable) - self.warp(low, variable)
        return np.where(self.power(variable) < 1, rise / 2, error)

    def with_bounds(self, known: Sequence[Quantity]) -> list[Quantity]:
        """So that a user's function gets its arguments in the grid's units."""
        limits = zip(self.powers, torch.tensor(self.bounds).T, strict=False)
        bounds = {name: own for name, own in limits if own[2] < 1}
        return [replace(q, bounds=bounds) if q.function else q for q in known]

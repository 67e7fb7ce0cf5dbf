"""A gridded dataset, read as flat states in canonical order."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from xguard.labels.axes import UNNAMED, as_dataset, bounds_of, find, find_axes, listed, time_method
from xguard.labels.clock import DAY, calendar_of, find_clock, to_numbers
from xguard.labels.grid import place
from xguard.labels.signature import Signature
from xguard.labels.units import conversion


class Gridded:
    """`data`, checked against a model's `signature` if there is one.

    Frames are named by their index on `clock`; `steps` holds those that exist, ascending.
    Without a signature, `step` is the time step that the data must have, if any.
    """

    def __init__(
        self,
        data: xr.Dataset | xr.DataArray,
        signature: Signature | None = None,
        step: float | None = None,
    ) -> None:
        self.original = data
        self.ds = as_dataset(data)
        self.axes = find_axes(self.ds)
        self.placement = place(self.ds, self.axes)
        self.grid = self.placement.grid
        self.variables = self.axes.variables
        labels = self.ds[self.axes.time].values
        if signature:
            self._require_same_kind(signature, labels)
            self.grid = signature.grid
        self.clock, index = find_clock(labels, signature.step if signature else step)
        self._rows = np.argsort(index)
        self.steps = index[self._rows]
        self.size = len(self.variables) * self.grid.cells

    def _require_same_kind(self, signature: Signature, labels: np.ndarray) -> None:
        names, known = [str(v) for v in self.variables], list(signature.variables)
        if names != known and not (len(names) == len(known) == 1 and UNNAMED in names + known):
            raise ValueError(
                f"The data have the variables {listed(names)}, and the model has {listed(known)}. "
                "Select or rename them to match, or fit a model on these."
            )
        self.grid.require_same(signature.grid)
        if labels.size and (calendar_of(labels) is None) != (signature.calendar is None):
            kinds = ["plain numbers", "dates"][:: 1 if signature.calendar else -1]
            raise ValueError(
                f"The data's times are {kinds[0]}, and the model's are {kinds[1]}. Label time as "
                "in the training record."
            )

    def units(self, variable: Hashable) -> str | None:
        units = self.ds[variable].attrs.get("units")
        return None if units is None else str(units)

    def from_model_units(self, signature: Signature) -> np.ndarray:
        """Factors and offsets, (2, state), that take the model's units to this dataset's."""
        pairs = [
            conversion(units, self.units(variable), f"The model's {name!r}")
            for variable, (name, units) in zip(
                self.variables, signature.variables.items(), strict=True
            )
        ]
        return np.repeat(np.transpose(pairs), self.grid.cells, 1)

    @property
    def position_names(self) -> list[Hashable]:
        found = (find(self.ds, role) for role in ("latitude", "longitude"))
        return [name for name in found if name is not None]

    @property
    def lazy(self) -> bool:
        return any(self.ds[v].chunks is not None for v in self.variables)

    @property
    def members(self) -> np.ndarray | None:
        return None if self.axes.member is None else self.ds[self.axes.member].values

    @property
    def trajectories(self) -> np.ndarray:
        """Their labels; a dataset without the dimension is one trajectory."""
        if self.axes.trajectory or "trajectory" in self.ds.coords:
            return np.atleast_1d(self.ds["trajectory"].values)
        return np.zeros(1, int)

    def labels(self, steps: np.ndarray) -> np.ndarray:
        """The dataset's own labels of `steps`, which must exist."""
        return self.ds[self.axes.time].values[self._rows[np.searchsorted(self.steps, steps)]]

    def interval_centre(self, variable: Hashable) -> float:
        """Steps from a frame's label to the middle of the time that it stands for."""
        if time_method(self.ds[variable].attrs) in (None, "point"):
            return 0.0
        time = self.ds[self.axes.time]
        if (bounds := bounds_of(time)) in self.ds.variables:
            edges = to_numbers(self.ds[bounds].isel({self.axes.time_dim: 0}).values)
            return float(edges.mean() - to_numbers(time.values[:1])[0]) / self.clock.step
        whole_days = self.clock.step % DAY == 0 and self.clock.origin % DAY == 0
        return 0.5 if self.clock.calendar and whole_days else 0.0

    def states(self, steps: np.ndarray, trajectory: int, member: int | None = None) -> Any:
        """The frames at `steps`, which must exist, as (members, steps, state).

        A dask array if the dataset is one. Without an ensemble dimension there is one member.
        """
        axes, rows = self.axes, self._rows[np.searchsorted(self.steps, steps)]
        contiguous = len(rows) and (np.diff(rows) == 1).all()
        chosen: dict[Hashable, Any] = {
            axes.time_dim: slice(rows[0], rows[-1] + 1) if contiguous else rows,
            axes.trajectory: trajectory,
            **{d: 0 for d in axes.space if d not in self.placement.dims},
        }
        members = 1 if self.members is None or member is not None else len(self.members)
        if member is not None:
            chosen[axes.member] = [member]
        blocks = []
        for name in self.variables:
            field = self.ds[name].variable.isel(chosen, missing_dims="ignore")
            field = field if field.chunks else field.compute()
            dims = (axes.member or "realization", axes.time_dim, *self.placement.dims)
            sizes = (members, len(rows), *self.grid.shape)
            values = field.set_dims(dict(zip(dims, sizes, strict=True))).transpose(*dims).data
            for axis, order in enumerate(self.placement.order):
                if (np.diff(order) != 1).any():
                    values = values[(slice(None),) * (2 + axis) + (order,)]
            values = values.reshape(members, len(rows), self.grid.cells)
            blocks.append(values.astype(np.result_type(values.dtype, np.float32)))
        states = np.concatenate(blocks, 2)
        return np.where(np.isinf(states), np.nan, states)

"""A gridded dataset, read as flat states in canonical order."""

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import xarray as xr

from xguard.arguments import listed
from xguard.grid.axes import (
    UNNAMED,
    as_dataset,
    bounds_of,
    find,
    find_axes,
    time_method,
    with_standard_axes,
)
from xguard.grid.calendars import DAY, calendar_of, to_numbers
from xguard.grid.cleaning import Cleaner
from xguard.grid.clock import find_clock
from xguard.grid.directions import components, full_turn
from xguard.grid.intervals import Interval, interval_of
from xguard.grid.placeholders import require_no_marks
from xguard.grid.signature import Signature
from xguard.grid.structured import Grid, place_grid
from xguard.grid.units import ALIASES, conversion_between
from xguard.grid.variables import is_rain
from xguard.grid.vertical import Vertical

ASSIMILATION_WINDOW = DAY / 4  # A lone instant takes the observations within half of this.
UNMASKED_FILL = 9e36  # NetCDF leaves more than this in floats that were never written.


class Gridded:
    """The user's `data`, checked against a model's `signature` if there is one.

    Frames are named by their index on `clock`, and `steps` holds those that exist, ascending.
    Without a signature, `step` is the time step that the data must have, if any, and a mesh
    takes the order of the grid that it is `like`.

    A state is a row of channels, each a field on the grid: one for each level of each variable.
    `channels` holds each variable's. The variables named in `forcing` are no part of it. Each of
    the `parameters`, which has no space dimension, is a channel with one value everywhere. A
    direction, whose whole turn is in `turns`, has channels for its cosine and then for its sine.
    """

    def __init__(
        self,
        data: xr.Dataset | xr.DataArray,
        signature: Signature | None = None,
        step: float | None = None,
        forcing: Collection[Hashable] = (),
        parameters: Collection[Hashable] = (),
        like: Grid | None = None,
    ) -> None:
        self.original = data
        forcing = signature.forcing if signature else forcing
        self.ds = as_dataset(data).drop_vars(forcing, errors="ignore")
        like = signature.grid if signature else like
        self.axes = find_axes(self.ds, like.mesh is not None if like else None)
        wanted = signature.parameters if signature else parameters
        self.parameters = [name for name in self.ds.data_vars if name in wanted]
        self.axes = self.axes.with_variables(self.parameters)
        self.placement = place_grid(self.ds, self.axes, like)
        self.grid = self.placement.grid
        self.variables = self.axes.variables
        self._level_order, heights = np.zeros(1, int), np.zeros(1)
        if self.axes.level:
            heights = Vertical.of(self.ds[self.axes.level]).values
            heights, self._level_order = np.unique(heights, return_index=True)
            if len(heights) < self.ds.sizes[self.axes.level] or np.isnan(heights).any():
                raise ValueError(
                    f"The levels {self.axes.level!r} repeat or are missing. Drop those."
                )
        layered = [v for v in self.variables if self.axes.level in self.ds[v].dims]
        self.levels = {str(variable): heights.tolist() for variable in layered}
        # A model from before directions were known keeps them as plain numbers.
        turns = {v: full_turn(self.ds[v]) for v in self.variables if v not in self.parameters}
        known = {v: turn for v, turn in turns.items() if not signature or v in signature.directions}
        self.turns = {v: turn or 360.0 for v, turn in known.items() if turn or signature}
        counts = [
            (len(heights) if v in layered else 1) * (1 + (v in self.turns)) for v in self.variables
        ]
        self._cleaners = {v: Cleaner(self.ds, v, self.axes.time_dim) for v in self.variables}
        self.channels = [range(sum(counts[:i]), sum(counts[: i + 1])) for i in range(len(counts))]
        # This holds each channel's variable.
        self.variable_of = np.repeat(np.arange(len(counts)), counts)
        labels = self.ds[self.axes.time].values
        if signature:
            self._require_same_kind(signature, labels)
            self.grid = signature.grid
        self.clock, index = find_clock(labels, signature.step if signature else step, self.edges)
        self._rows = np.argsort(index)
        self.steps = index[self._rows]
        self.size = len(self.variable_of) * self.grid.cells

    def _require_same_kind(self, signature: Signature, labels: np.ndarray) -> None:
        names, known = [str(v) for v in self.variables], list(signature.variables)
        if names != known and not (len(names) == len(known) == 1 and UNNAMED in names + known):
            raise ValueError(
                f"The data have the variables {listed(names)}, and the model has {listed(known)}. "
                "Select or rename them to match, or fit a model on these."
            )
        self.grid.require_same(signature.grid)
        own, theirs = (np.array([*levels.values()]) for levels in (self.levels, signature.levels))
        if own.shape != theirs.shape or not np.allclose(own, theirs, rtol=1e-5):
            raise ValueError(
                f"The data's levels ({own.shape[-1]} for {listed(self.levels)}) are not the "
                f"model's ({theirs.shape[-1]} for {listed(signature.levels)}). Interpolate to "
                "those, or fit a model on these."
            )
        if labels.size and (calendar_of(labels) is None) != (signature.calendar is None):
            kinds = ["plain numbers", "dates"][:: 1 if signature.calendar else -1]
            raise ValueError(
                f"The data's times are {kinds[0]}, and the model's are {kinds[1]}. Label time as "
                "in the training record."
            )

    def field(self, variable: Hashable) -> xr.DataArray:
        """Return a variable, with its time called "time" in `cell_methods`."""
        names = dict.fromkeys((self.axes.time, self.axes.time_dim), "time")
        attrs = with_standard_axes(self.ds[variable].attrs, names)
        # ECMWF's monthly means of daily totals keep the units of a total.
        if attrs.get("GRIB_stepType") == "avgad" and "units" in attrs:
            attrs["units"] = f"({ALIASES.get(attrs['units'], attrs['units'])}) day-1"
        return self.ds[variable].assign_attrs(attrs)

    def units(self, variable: Hashable) -> str | None:
        units = self.ds[variable].attrs.get("units")
        return None if units is None else str(units)

    def from_model_units(self, signature: Signature) -> np.ndarray:
        """Return the factors and offsets, (2, state), that take the model's units to these."""
        pairs = [
            (1.0, 0.0)
            if variable in self.turns
            else conversion_between(
                self.ds[variable].assign_attrs(units=units),
                self.ds[variable],
                f"The model's {name!r}",
            )
            for variable, (name, units) in zip(
                self.variables, signature.variables.items(), strict=True
            )
        ]
        return np.repeat(np.transpose(pairs)[:, self.variable_of], self.grid.cells, 1)

    @property
    def level_labels(self) -> xr.DataArray:
        """The levels, in the order of a variable's channels."""
        return self.ds[self.axes.level][self._level_order]

    @property
    def level_inverse(self) -> np.ndarray:
        """The channel, within a variable, of each of the dataset's levels."""
        return np.argsort(self._level_order)

    @property
    def edges(self) -> np.ndarray | None:
        """The bounds of the dataset's first time."""
        bounds = bounds_of(self.ds[self.axes.time])
        if bounds not in self.ds.variables or not self.ds[bounds].size:
            return None
        return self.ds[bounds].isel({self.axes.time_dim: 0}).values

    @property
    def position_names(self) -> list[Hashable]:
        found = (find(self.ds, role) for role in ("latitude", "longitude"))
        return [name for name in found if name is not None]

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(np.float32, *(self.ds[v].dtype for v in self.variables))

    @property
    def lazy(self) -> bool:
        return any(self.ds[v].chunks is not None for v in self.variables)

    @property
    def members(self) -> np.ndarray | None:
        return None if self.axes.member is None else self.ds[self.axes.member].values

    @property
    def trajectories(self) -> np.ndarray:
        """The trajectories' labels. A dataset without the dimension is one trajectory."""
        if self.axes.trajectory or "trajectory" in self.ds.coords:
            return np.atleast_1d(self.ds["trajectory"].values)
        return np.zeros(1, int)

    def labels(self, steps: np.ndarray) -> np.ndarray:
        """Return the dataset's own labels of `steps`, which must exist."""
        return self.ds[self.axes.time].values[self._rows[np.searchsorted(self.steps, steps)]]

    def interval(self, variable: Hashable) -> Interval:
        """Say what time the frames of a variable stand for."""
        label = self.ds[self.axes.time].values[:1]
        return interval_of(self.field(variable), self.clock, label, self.edges)

    def time_method(self, variable: Hashable) -> str | None:
        return self.interval(variable).method

    def states(self, steps: np.ndarray, trajectory: int, member: int | None = None) -> Any:
        """Read the frames at `steps`, which must exist, as (members, steps, state).

        The result is a dask array if the dataset is one. Without an ensemble dimension there is one
        member.
        """
        axes, rows = self.axes, self._rows[np.searchsorted(self.steps, steps)]
        contiguous = len(rows) and (np.diff(rows) == 1).all()
        chosen: dict[Hashable, Any] = {
            axes.time_dim: slice(rows[0], rows[-1] + 1) if contiguous else rows,
            axes.trajectory: trajectory,
            **{d: 0 for d in axes.space if d not in (*self.placement.dims, axes.level)},
        }
        members = 1 if self.members is None or member is not None else len(self.members)
        if member is not None:
            chosen[axes.member] = [member]
        blocks: list[Any] = []
        for name in self.variables:
            sizes = {axes.member or "realization": members, axes.time_dim: len(rows)}
            values = self.flat(self._cleaners[name](chosen), sizes)
            values = np.where(abs(values) < UNMASKED_FILL, values, np.nan)
            blocks += components(values, self.turns[name]) if name in self.turns else [values]
        return np.concatenate(blocks, 2)

    def static(self, name: Hashable) -> np.ndarray:
        """Read a field that does not change, as (cells,)."""
        field = self.ds[name].variable.compute().squeeze()
        if not field.dims or set(field.dims) - set(self.placement.dims):
            raise ValueError(
                f"{name!r} is on {listed(field.dims)}, and the grid on "
                f"{listed(self.placement.dims)}. Give it as one field on the grid."
            )
        return require_no_marks(self.flat(field, {}), name, "of the grid")

    def flat(self, field: xr.Variable, leading: dict[Hashable, int]) -> Any:
        """Flatten `field` to (*leading, channels * cells), in canonical order."""
        orders = dict(zip(self.placement.dims, self.placement.order, strict=True))
        if self.axes.level in field.dims:
            orders = {self.axes.level: self._level_order} | orders
        sizes = leading | {dim: self.ds.sizes[dim] for dim in orders}
        values = field.set_dims(sizes).transpose(*sizes).data
        for axis, order in enumerate(orders.values(), len(leading)):
            if not np.array_equal(order, np.arange(values.shape[axis])):
                values = values[(slice(None),) * axis + (order,)]
        values = values.reshape(*leading.values(), int(np.prod(values.shape[len(leading) :])))
        return values.astype(np.result_type(values.dtype, np.float32))


def window_of(ds: xr.Dataset) -> float:
    """Return the span of time that the one frame of `ds` stands for, in place of a step."""
    axes = find_axes(ds)
    labels, bounds = ds[axes.time].values, bounds_of(ds[axes.time])
    if bounds in ds.variables and (span := float(np.ptp(to_numbers(ds[bounds].values.ravel())))):
        return span
    if calendar_of(labels) is None and labels.dtype.kind != "m":
        return 1.0 if labels.dtype.kind in "iu" else 1e-4 * max(1.0, abs(float(labels[0])))
    means = (
        time_method(ds[v].attrs) not in (None, "point") or is_rain(ds[v]) for v in axes.variables
    )
    return DAY if any(means) else ASSIMILATION_WINDOW

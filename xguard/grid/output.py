"""From sampled arrays back to a dataset that is labelled like the input."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from xguard.grid.axes import MEMBER_DIMS, bounds_names, bounds_of, holds_dates
from xguard.grid.calendars import to_labels, to_numbers
from xguard.grid.clock import STEP_TOLERANCE, CalendarClock
from xguard.grid.directions import angle, components
from xguard.grid.gridded import Gridded
from xguard.version import __version__

PROVENANCE_PREFIX = "xguard_"
# These attributes are true of the input's values or its file, and false or harmful for new ones.
STALE = {"actual_range", "valid_range", "valid_min", "valid_max", "ancillary_variables"} | {
    f"time_coverage_{part}" for part in ("start", "end", "duration")
}
FORECAST_COORDINATES = ("forecast_period", "forecast_reference_time")
# The rest of an encoding says how one format stored the input, which another format may refuse.
CF_ENCODING = {"units", "calendar", "dtype", "scale_factor", "add_offset", "grid_mapping", "bounds"}
CF_ENCODING |= {"_FillValue", "missing_value"}
CONVENTIONS = "CF-1.11"


def label_ensemble(
    samples: Any,
    gridded: Gridded,
    *,
    members: np.ndarray,
    steps: np.ndarray,
    provenance: Mapping[str, Any],
    reference: int | None = None,
    other_times: np.ndarray | None = None,
) -> xr.Dataset:
    """Label `samples` (members, trajectories, steps, state).

    `reference` is the step that a forecast starts from. `other_times` are labels that the result
    should share to the last bit, so that it aligns with the data that they came from.
    """
    ds, axes = gridded.ds, gridded.axes
    provenance = {PROVENANCE_PREFIX + key: value for key, value in provenance.items()}
    varying = [v for v in ds.variables if {axes.time_dim, axes.member} & set(ds[v].dims)]
    replaced = [v for v in (*MEMBER_DIMS, *FORECAST_COORDINATES) if v in ds.variables]
    result = ds.drop_vars({*varying, *replaced}).copy(deep=True)
    result.attrs, result.encoding = fresh_attributes(ds.attrs) | provenance, {}
    for variable in result.variables.values():
        variable.encoding = {k: v for k, v in variable.encoding.items() if k in CF_ENCODING}
    numbered = {"standard_name": "realization", "units": "1"}
    described = numbered if members.dtype.kind in "fiu" else {"long_name": "ensemble member"}
    result = result.assign_coords(realization=("realization", members, described))
    result = _with_time(result, gridded, steps, reference, other_times)

    for name in (v for v in ds.data_vars if v in gridded.variables):
        dtype = ds[name].dtype if ds[name].dtype.kind == "f" else np.dtype(np.float32)
        field = field_of(samples, gridded, name).astype(dtype, copy=False)
        own = {
            k: v for k, v in fresh_attributes(ds[name].attrs).items() if not k.startswith("flag_")
        }
        field.attrs = own | provenance
        field.encoding = {k: v for k, v in ds[name].encoding.items() if k == "grid_mapping"}
        result[name] = field
    return result


@dataclass(frozen=True)
class Elements:
    """Where a variable lies in a state. `index` is laid out as the input's space is.

    The sine of a direction, which wraps after a `turn`, lies `sines` elements after its cosine.
    """

    index: xr.Variable
    turn: float | None
    sines: int

    @classmethod
    def of(cls, gridded: Gridded, name: Hashable) -> Elements:
        elements = np.arange(gridded.size).reshape(1, 1, 1, -1)
        index = _laid_out(elements[..., _span(gridded, name)[0]], gridded, name)
        index = index.isel({dim: 0 for dim in index.dims if dim not in gridded.axes.space})
        first, second = _span(gridded, name)
        return cls(index, gridded.turns.get(name), second.start - first.start)

    def take(self, states: np.ndarray) -> np.ndarray:
        values = states.take(self.index.values, -1)
        if self.turn is None:
            return values
        return angle(values, states.take(self.index.values + self.sines, -1), self.turn)

    def put(self, states: np.ndarray, values: np.ndarray) -> None:
        if self.turn:
            values, states[..., self.index.values + self.sines] = components(values, self.turn)
        states[..., self.index.values] = values


def _span(gridded: Gridded, name: Hashable) -> tuple[slice, slice]:
    """Return the elements of a variable twice, or those of a direction's cosine and sine."""
    channels, cells = gridded.channels[gridded.variables.index(name)], gridded.grid.cells
    size = cells * len(channels) // (1 + (name in gridded.turns))
    first, stop = channels.start * cells, channels.stop * cells
    return slice(first, first + size), slice(stop - size, stop)


def field_of(samples: Any, gridded: Gridded, name: Hashable) -> xr.Variable:
    """Lay out one variable of `samples` (members, trajectories, steps, state) as the input is."""
    values, sines = (samples[..., own] for own in _span(gridded, name))
    turn = gridded.turns.get(name)
    return _laid_out(angle(values, sines, turn) if turn else values, gridded, name)


def _laid_out(values: Any, gridded: Gridded, name: Hashable) -> xr.Variable:
    axes, placement, grid, own = (
        gridded.axes,
        gridded.placement,
        gridded.grid,
        gridded.ds[name].dims,
    )
    leading = ("realization", "trajectory", axes.time_dim)
    if name in gridded.parameters:
        # Every cell of the domain has the value, and the others have NaN.
        field = xr.Variable(leading, np.nanmax(values, -1))
        return field if axes.trajectory else field.isel(trajectory=0)
    inverses, shape = dict(zip(placement.dims, placement.inverse, strict=True)), grid.shape
    if axes.level in own:
        inverses, shape = (
            {axes.level: gridded.level_inverse} | inverses,
            (values.shape[-1] // grid.cells, *shape),
        )
    field = xr.Variable((*leading, *inverses), values.reshape(*values.shape[:3], *shape))
    for dim, inverse in inverses.items():
        field = field.isel({dim: _as_slice(inverse)})
    if axes.trajectory is None:
        field = field.isel(trajectory=0)
    dims = [*(d for d in leading if d in field.dims), *(d for d in own if d in axes.space)]
    return field.set_dims(dims).transpose(*dims)


def as_hindcasts(result: xr.Dataset, gridded: Gridded, starts: np.ndarray) -> xr.Dataset:
    """Put `result`, whose times hold one forecast after another, on their start and their lead."""
    time, time_dim = gridded.axes.time, gridded.axes.time_dim
    lead = result.sizes[time_dim] // len(starts)
    reference, period = dims = FORECAST_COORDINATES[::-1]
    variables = {}
    for name, field in result.variables.items():
        if time_dim in field.dims:
            axis = field.dims.index(time_dim)
            shape = (*field.shape[:axis], len(starts), lead, *field.shape[axis + 1 :])
            split = (*field.dims[:axis], *dims, *field.dims[axis + 1 :])
            variables[name] = xr.Variable(
                split, field.data.reshape(shape), field.attrs, field.encoding
            )
    variables[time].attrs.pop("axis", None)  # A time on two dimensions is no longer an axis.
    labels = {reference: gridded.labels(starts), period: _periods(gridded, 1 + np.arange(lead))}
    coords = {name: (name, values, {"standard_name": name}) for name, values in labels.items()}
    rest = result.drop_vars(variables).assign_coords(coords)
    return rest.assign(variables).set_coords(set(variables) & set(result.coords))


def _periods(gridded: Gridded, leads: np.ndarray) -> np.ndarray:
    clock = gridded.clock
    like = np.zeros(1, "timedelta64[ns]") if clock.calendar else clock.like
    return to_labels(leads * clock.step, like)


def fresh_attributes(attrs: Mapping[Hashable, Any]) -> dict[Any, Any]:
    stale = STALE | {key for key in attrs if str(key).startswith(PROVENANCE_PREFIX)}
    return {key: value for key, value in attrs.items() if key not in stale}


def _as_slice(index: np.ndarray) -> slice | np.ndarray:
    steps = set(np.diff(index).tolist())
    return slice(None, None, steps.pop()) if steps in ({1}, {-1}) else index


def _in_step_with(time: xr.DataArray, ds: xr.Dataset) -> dict[Hashable, xr.DataArray]:
    """Find other times that keep their distance from `time`, as GRIB's start time or lead does."""
    others = set(ds.coords) - {time.name, *FORECAST_COORDINATES}
    timed = (ds[name] for name in others if holds_dates(ds[name]) or ds[name].dtype.kind == "m")
    along = (other for other in timed if other.dims == time.dims)
    return {t.name: t for t in along if not np.ptp(to_numbers(t.values) - to_numbers(time.values))}


def _with_time(
    result: xr.Dataset,
    gridded: Gridded,
    steps: np.ndarray,
    reference: int | None,
    other_times: np.ndarray | None,
) -> xr.Dataset:
    ds, axes, clock = gridded.ds, gridded.axes, gridded.clock
    source, (steps, repeats) = ds[axes.time], np.unique(steps, return_inverse=True)
    labels = clock.labels(steps)
    for given in (other_times, source.values):
        if given is not None and given.dtype == labels.dtype and labels.dtype.kind == "f":
            position = clock.position(given)
            nearest = np.searchsorted(steps, position - STEP_TOLERANCE).clip(max=len(steps) - 1)
            same = np.abs(steps[nearest] - position) < STEP_TOLERANCE / 10
            labels[nearest[same]] = given[same]
    if isinstance(clock, CalendarClock):  # A monthly record's labels may follow no simple rule.
        own = np.isin(steps, gridded.steps)
        labels[own] = gridded.labels(steps[own])
    steps, labels = steps[repeats], labels[repeats]
    attrs = {k: v for k, v in fresh_attributes(source.attrs).items() if k != "bounds"}
    result = result.assign_coords({axes.time: (axes.time_dim, labels, attrs)})

    later = steps - round(clock.index_of(source.values[:1])[0])
    for name, other in _in_step_with(source, ds).items():
        values = clock.moved(other.values[:1], later)[:, 0]
        result = result.assign_coords(
            {name: (axes.time_dim, values, fresh_attributes(other.attrs))}
        )

    if (bounds := bounds_of(source)) in ds.variables:
        edges = ds[bounds].isel({axes.time_dim: 0})
        values = clock.moved(edges.values, later)
        result = result.assign_coords({bounds: ((axes.time_dim, *edges.dims), values)})
        result[axes.time].attrs["bounds"] = bounds
        if clock.calendar:  # Without units of its own, a time's bounds would be given other ones.
            result[axes.time].encoding = {"units": "seconds since 1970-01-01", "dtype": "float64"}

    if reference is not None:
        period, start = _periods(gridded, steps - reference), gridded.labels(np.array([reference]))
        if isinstance(clock, CalendarClock):
            period = to_labels(to_numbers(labels) - to_numbers(start), period)
        for name, dims, data in zip(
            FORECAST_COORDINATES, ((axes.time_dim,), ()), (period, start[0]), strict=True
        ):
            result = result.assign_coords({name: (dims, data, {"standard_name": name})})
    return result


def conforming(ds: xr.Dataset, title: str) -> xr.Dataset:
    """Add the global attributes that CF asks for, and encodings that all its versions allow."""
    defaults = {
        "Conventions": CONVENTIONS,
        "title": title,
        "history": f"Made by xguard {__version__}",
    }
    ds, bounds = ds.copy(), bounds_names(ds)
    ds.attrs = ds.attrs | {key: text for key, text in defaults.items() if not ds.attrs.get(key)}
    for name, variable in ds.variables.items():
        if name in ds.dims or name in bounds:
            variable.encoding["_FillValue"] = None
            variable.encoding.pop("missing_value", None)
        if name in ds.coords and (holds_dates(ds[name]) or variable.dtype.kind == "m"):
            variable.encoding.setdefault("dtype", "float64")
        elif name in ds.indexes and variable.dtype == "int64" and (abs(variable) < 2**31).all():
            variable.encoding.setdefault("dtype", "int32")
    return ds

"""The user's own forecast model, and how it is called with a labelled state."""

import datetime as dt
import hashlib
import uuid
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from numbers import Real
from types import CodeType, FunctionType, LazyImportType, MethodType
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from dask.base import tokenize
from torch import Tensor

from xguard.arguments import listed, positive_number, refuse
from xguard.assimilation.noise import stream_key
from xguard.grid.gridded import Gridded
from xguard.grid.output import Elements
from xguard.grid.signature import Signature
from xguard.priors.base import Cases

Deviation = float | xr.DataArray | Mapping[Hashable, float | xr.DataArray]


@dataclass(frozen=True, eq=False)
class Dynamics:
    """A forecast model of your own, to give as `model=`, or to `fit` as `dynamics=`.

    Args:
        step: Takes a Dataset with the dimensions `(realization, *space)` and a scalar time, and
            returns it one step later. It may be given any subset of the members. A variable that
            has `realization` and no space dimension is a parameter, which a filter estimates.
        time_step: A duration such as "6h", or a number if time is in plain numbers. By default it
            is the step of the data.
        periodic: Dimensions that wrap. A global longitude is recognised.
        noise: The standard deviation of the model's error in a step, which is independent between
            cells: a number, a DataArray, or a mapping by variable. Zero says that the model is
            perfect. By default a filter estimates a smooth error from the innovations.
    """

    step: Callable[[xr.Dataset], xr.Dataset]
    time_step: float | str | dt.timedelta | np.timedelta64 | None = None
    periodic: Hashable | Sequence[Hashable] = ()
    noise: Deviation | None = None

    def __post_init__(self) -> None:
        if not callable(self.step):
            refuse("step", self.step, "a function that takes a Dataset and returns it a step later")
        if self.time_step is not None:
            positive_number("time_step", self.step_length)

    @property
    def step_length(self) -> float | None:
        """The time step in seconds, or in the plain numbers of the time axis."""
        if self.time_step is None or _is_plain(self.time_step):
            return None if self.time_step is None else float(self.time_step)  # type: ignore[arg-type]
        length = pd.to_timedelta(self.time_step, errors="coerce")
        if pd.isna(length):
            refuse("time_step", self.time_step, "a duration such as '6h', or a number")
        return length.total_seconds()

    def require_kind_of_time(self, gridded: Gridded) -> None:
        plain = gridded.clock.like.dtype.kind in "fiu"
        if self.time_step is not None and plain != _is_plain(self.time_step):
            remedy = "a number, since time is in plain numbers" if plain else "a duration like '6h'"
            refuse("time_step", self.time_step, remedy)

    @property
    def identity(self) -> str:
        """A digest of the code and constants of `step`, and of what it calls in its own module."""
        return hashlib.sha256(repr(list(_ingredients(self.step, set()))).encode()).hexdigest()


def _is_plain(time_step: Any) -> bool:
    return isinstance(time_step, Real) and not isinstance(time_step, np.timedelta64)


def _ingredients(thing: Any, seen: set[int]) -> Iterator[Any]:
    """Yield what decides a function's results, without its name, its file or its line numbers.

    Lists and dictionaries are left out, since a step may keep a log or a cache in them.
    """
    parts: list[Any] = []
    if isinstance(thing, str | bytes | Real):
        yield thing
    elif isinstance(thing, Tensor):
        yield tokenize(thing.detach().cpu().resolve_conj().flatten().view(torch.uint8).numpy())
    elif isinstance(thing, np.ndarray | xr.DataArray | xr.Dataset):
        yield tokenize(thing)
    elif isinstance(thing, tuple):
        parts = list(thing)
    elif isinstance(thing, CodeType):
        parts = [thing.co_code, thing.co_names, thing.co_consts]
    elif callable(thing) and id(thing) not in seen:
        seen.add(id(thing))
        parts = _parts_of(thing)
    for part in parts:
        yield from _ingredients(part, seen)


def _parts_of(function: Any) -> list[Any]:
    if isinstance(function, partial):
        return [function.func, function.args, tuple(function.keywords.items())]
    if isinstance(function, MethodType):
        return [function.__func__, tuple(getattr(function.__self__, "__dict__", {}).items())]
    if not isinstance(function, FunctionType):
        return [
            type(function).__qualname__,
            *([function.__call__] if isinstance(function.__call__, MethodType) else []),
        ]
    codes = [function.__code__]
    for code in codes:  # Inner functions use globals too.
        codes += [own for own in code.co_consts if isinstance(own, CodeType)]
    used = [function.__globals__.get(name) for code in codes for name in code.co_names]
    # A name that is imported lazily must count the same before its first use as after.
    used = [own.resolve() if isinstance(own, LazyImportType) else own for own in used]
    home = function.__module__
    used = [own for own in used if not callable(own) or getattr(own, "__module__", home) == home]
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
    return [function.__code__, *defaults, *cells, *used]


class LabelledStepper:
    """Calls `dynamics` on flat states of `gridded`, and checks what comes back.

    It keeps only one frame of the data, so it is light enough to send.
    """

    def __init__(
        self, dynamics: Dynamics, gridded: Gridded, signature: Signature, members: np.ndarray
    ) -> None:
        self.step, self.clock, self.axes = dynamics.step, gridded.clock, gridded.axes
        ds, axes, self.token = gridded.ds, gridded.axes, uuid.uuid4().hex
        varying = [v for v in ds.variables if axes.time_dim in ds[v].dims or v in gridded.variables]
        rest = ds.drop_vars(varying).drop_encoding().compute()
        rest = (
            rest.rename({axes.member: "realization"})
            if axes.member not in (None, "realization")
            else rest
        )
        self.rest, self.members = rest.assign_coords(realization=members), members
        cases = product(enumerate(gridded.trajectories), enumerate(members))
        self._last: tuple[Any, xr.Dataset | None] = None, None
        self.indexes = {dim: self.rest.indexes.get(dim) for dim in axes.space}
        self.rows = {stream_key(case, member): (i, j) for (i, case), (j, member) in cases}

        self.layouts = {name: Elements.of(gridded, name) for name in gridded.variables}
        for name, units in zip(gridded.variables, signature.variables.values(), strict=True):
            self.layouts[name].index.attrs = ds[name].attrs | ({"units": units} if units else {})
        self.dtypes = {name: np.result_type(ds[name].dtype, np.float32) for name in self.layouts}
        first = gridded.grid.cells
        self.parameters = {
            name: slice(own.start * first, own.stop * first)
            for name, own in zip(gridded.variables, gridded.channels, strict=True)
            if name in gridded.parameters
        }

    def __str__(self) -> str:
        return self.token  # A cluster must not take one call's stepper for another's.

    def __call__(self, values: Tensor, cases: Cases) -> Tensor:
        states, rows = values.numpy(), np.array([self.rows[key] for key in cases.streams])
        groups, later = defaultdict(list), np.empty_like(states)
        for row, group in enumerate(zip(cases.times, rows[:, 0].tolist(), strict=True)):
            groups[group].append(row)
        for (key, case), own in groups.items():
            later[own] = self.advanced(states[own], self.clock.step_of(key) - 1, case, rows[own, 1])
        return torch.from_numpy(later)

    def advanced(self, states: np.ndarray, step: int, case: int, members: np.ndarray) -> np.ndarray:
        """Run the model from `step`. `case` and `members` number the trajectory and the rows."""

        def at(rows: Any) -> str:
            labels = self.members[members[rows]]
            more = f" and {len(labels) - 1} more" if len(labels) > 1 else ""
            own = (
                f" of trajectory {self.rest.trajectory.values[case]}"
                if self.axes.trajectory
                else ""
            )
            return f"for member {labels[0]}{more}{own} at time {self.clock.text(step)}"

        state = self._labelled(states, step, case, members)
        try:
            result = self.step(state)
        except Exception as error:
            culprit = self._culprit(states, step, case, members)
            raise RuntimeError(f"step raised {error!r} {at(culprit)}.") from error
        try:
            later = self._flattened(result, states, self.members[members])
        except ValueError as error:
            raise ValueError(f"step returned {error}, {at(slice(None))}.") from error
        if (lost := (~np.isfinite(later) & np.isfinite(states)).any(1)).any():
            raise FloatingPointError(
                f"step returned NaN or infinity {at(lost)}. The model may need a shorter internal "
                "step, or limits on what it is given."
            )
        return later

    def _culprit(self, states: np.ndarray, step: int, case: int, members: np.ndarray) -> slice:
        """Find a member on which the model fails, by halving. All are named if none fails alone."""
        if len(members) == 1:
            return slice(0, 1)
        middle = len(members) // 2
        for half in (slice(0, middle), slice(middle, len(members))):
            try:
                self.step(self._labelled(states[half], step, case, members[half]))
            except Exception:
                inner = self._culprit(states[half], step, case, members[half])
                return slice(half.start + inner.start, half.start + inner.stop)
        return slice(0, len(members))

    def _labelled(
        self, states: np.ndarray, step: int, case: int, members: np.ndarray
    ) -> xr.Dataset:
        fields = {}
        for name, layout in self.layouts.items():
            own = self.parameters.get(name)
            values = np.nanmax(states[:, own], 1) if own else layout.take(states)
            dims = ("realization", *layout.index.dims)
            fields[name] = xr.Variable(dims, values.astype(self.dtypes[name]), layout.index.attrs)
        time = xr.Variable((), self.clock.labels(np.array([step]))[0])
        # Building a Dataset takes longer than a small model's step, so the last one is copied.
        key, like = self._last
        if key != (case, *members) or like is None:
            rest = self.rest.isel(realization=members, trajectory=case, missing_dims="ignore")
            like = rest.assign(fields).assign_coords({self.axes.time: time})
            self._last = (case, *members), like
        state = like.copy()
        for name, variable in (fields | {self.axes.time: time}).items():
            state.variables[name].data = variable.data
        return state

    def _flattened(self, result: Any, states: np.ndarray, labels: np.ndarray) -> np.ndarray:
        fields = [name for name in self.layouts if name not in self.parameters]
        if isinstance(result, xr.DataArray) and len(fields) == 1:
            result = result.to_dataset(name=fields[0])
        if not isinstance(result, xr.Dataset):
            raise ValueError(f"a {type(result).__name__} in place of a Dataset")
        if missing := [name for name in fields if name not in result]:
            raise ValueError(f"a Dataset without {listed(missing)}")
        indexes = result.indexes
        for dim, index in (self.indexes | {"realization": pd.Index(labels)}).items():
            own = indexes.get(dim)
            if own is not None and index is not None and not own.equals(index):
                if len(own) != len(index) or not np.allclose(
                    own.sort_values(), index.sort_values()
                ):
                    raise ValueError(f"another grid, with other labels along {dim!r}")
                result = result.isel({dim: own.argsort()[index.argsort().argsort()]})
        for name in (name for name in self.rest.data_vars if name in result):
            if "realization" in set(result[name].dims) - set(self.rest[name].dims):
                raise ValueError(f"members of {name!r}, which the start holds as a static field")
        later = states.copy()
        for name, layout in self.layouts.items():
            if name not in result:
                continue
            field, sizes = (
                result.variables[name],
                {"realization": len(labels), **layout.index.sizes},
            )
            if field.sizes != sizes:
                raise ValueError(
                    f"another grid, with {name!r} on {dict(field.sizes)} and not {sizes}"
                )
            values, own = field.transpose(*sizes).values, self.parameters.get(name)
            if own:
                later[:, own] = values[:, None]
            else:
                layout.put(later, values)
        return later

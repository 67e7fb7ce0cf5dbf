"""An ensemble to verify or interpolate, as one row of frames, whether or not it holds hindcasts."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xarray as xr

from xguard import catalogue
from xguard.arguments import listed
from xguard.dynamics import Dynamics
from xguard.grid.axes import MEMBER_DIMS, as_dataset, find
from xguard.grid.calendars import to_numbers
from xguard.grid.clock import find_clock
from xguard.grid.gridded import Gridded, window_of
from xguard.grid.output import FORECAST_COORDINATES
from xguard.transform import StateTransform

LEAD, START = FORECAST_COORDINATES


class ScoredEnsemble:
    """An ensemble whose `frames` hold its `cases` one after another.

    `gridded` is the earliest frame. `steps` and `starts` are each frame's, on its clock.
    `transform` is None unless the ensemble's model is known and has its grid.
    """

    def __init__(
        self, data: xr.Dataset | xr.DataArray, model: catalogue.ModelLike | None, fewest: int = 2
    ) -> None:
        ds = as_dataset(data)
        member = next((dim for dim in MEMBER_DIMS if ds.sizes.get(dim, 0) >= fewest), None)
        if member is None and fewest > 1:
            raise ValueError(
                f"verify() needs at least two members along one of {listed(MEMBER_DIMS)}, but the "
                f"sizes are {dict(ds.sizes)}. Call it on the result of forecast() or assimilate()."
            )
        self.member = member
        if member is None:
            ds = ds.drop_vars(MEMBER_DIMS, errors="ignore").assign_coords(realization=[0])
        elif member != "realization":
            ds = ds.rename({member: "realization"})
        # The user's own dynamics have no climate to score against.
        self.model = (
            None if model is None or isinstance(model, Dynamics) else catalogue.resolve(model, ds)
        )
        with suppress(FileNotFoundError, ValueError):  # Scores do not need the model.
            self.model = self.model or catalogue.resolve(None, ds)
        self.cases = _cases(ds)
        time = find(self.cases[0], "time") or "time"
        (self.dim,) = self.cases[0][time].dims
        along: dict[str, Any] = {
            "data_vars": "minimal",
            "coords": "minimal",
            "compat": "override",
            "join": "exact",
        }
        self.frames = xr.concat(self.cases, self.dim, **along) if self.cases[1:] else self.cases[0]

        times = self.frames[time].values
        first = self.frames.isel({"realization": [0], self.dim: [times.argmin()]})
        self.gridded = Gridded(
            first.drop_vars([LEAD, START], errors="ignore"), step=self._step(times)
        )
        self.steps = self.gridded.clock.index_of(times).round().astype(int)
        self.transform: StateTransform | None = None
        self.starts = None
        if START in self.frames.coords:
            self.starts = self.gridded.clock.index_of(self.frames[START].values).round().astype(int)
        if self.model and self.model.prior.has_climate:
            # The ensemble may be only part of the model's grid, or of its variables.
            with suppress(ValueError):
                whole = Gridded(self.gridded.ds, self.model.signature)
                self.transform, self.gridded = StateTransform(whole, self.model, None), whole

    def _step(self, times: np.ndarray) -> float:
        """Find the time step, which is the model's even if only some of its frames were kept."""
        distinct, step = np.unique(times), self.model.signature.step if self.model else 0
        own = find_clock(distinct)[0].step if len(distinct) > 1 else step
        own = own or window_of(self.frames)
        return step if step and abs(own / step - round(own / step)) < 1e-3 else own

    @cached_property
    def states(self) -> Any:
        """The values, as (members, trajectories, frames, state)."""
        step, rows = self.gridded.clock.step, range(len(self.gridded.trajectories))
        parts = []
        for case in self.cases:
            own = Gridded(
                case.drop_vars([LEAD, START], errors="ignore"),
                step=step if case.sizes[self.dim] == 1 else None,
                like=self.gridded.grid,
            )
            parts.append(np.stack([own.states(own.steps, row) for row in rows], 1))
        return np.concatenate(parts, 2)

    @cached_property
    def climate(self) -> np.ndarray | None:
        """The model's mean (frames, state) in the data's units, by quadrature if it is skewed."""
        if self.transform is None:
            return None
        climatology, phase = (
            self.transform.climatology,
            torch.tensor(self.gridded.clock.phase(self.steps)),
        )
        nodes, weights = np.polynomial.hermite_e.hermegauss(1 if climatology.bounds is None else 31)
        terms = (
            w * climatology.decode(torch.tensor(z), phase)
            for z, w in zip(nodes, weights, strict=True)
        )
        return np.asarray(sum(terms)) / weights.sum()

    @property
    def trained(self) -> np.ndarray | None:
        """Whether each frame's time lies in the model's record."""
        dated = bool(self.gridded.clock.calendar)
        if self.model is None or dated != bool(self.model.signature.calendar):
            return None
        read: Callable[[str], Any] = str if dated else float
        first, last = map(read, self.model.signature.period)
        return np.array([first <= read(self.gridded.clock.text(s)) <= last for s in self.steps])


def _cases(ds: xr.Dataset) -> list[xr.Dataset]:
    """Split hindcasts into cases, each in order of time and with its start and lead along that."""
    time = find(ds, "time") if "time" not in ds.coords else "time"
    if time is None:
        raise ValueError(f"The ensemble has no time among {listed(ds.coords)}. Name it 'time'.")
    if START in ds.dims:
        return [case for i in range(ds.sizes[START]) for case in _cases(ds.isel({START: i}))]
    if not ds[time].ndim:
        ds = ds.expand_dims(time)
    (dim,) = ds[time].dims
    ds = ds.swap_dims({dim: time}) if dim == LEAD else ds
    ds = ds if (np.diff(to_numbers(ds[time].values)) > 0).all() else ds.sortby(time)
    spread = {n: ds[n].variable.set_dims(ds[time].sizes) for n in (LEAD, START) if n in ds.coords}
    return [ds.assign_coords(spread)]

"""Fields and series that are known at all times, and condition the prior."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import xarray as xr
lazy from scipy import signal

from xguard.arguments import listed
from xguard.grid.axes import as_dataset, find
from xguard.grid.clock import STEP_TOLERANCE
from xguard.grid.gridded import Gridded
from xguard.grid.placeholders import require_no_marks
from xguard.grid.units import conversion_between

TIME_SCALES = (0.0, 1.5, 5.0, 16.0)  # A response fades over one of these numbers of steps.
REMEMBERED = 64  # A forcing is forgotten after this many steps.


class Forcing:
    """The variables `units` of the datasets `sources`. Where both have a time, the first counts."""

    def __init__(
        self, gridded: Gridded, units: Mapping[str, str | None], sources: Sequence[xr.Dataset]
    ) -> None:
        self.gridded, self.units = gridded, units
        self.parts = {
            name: [self._part(ds, name) for ds in map(as_dataset, sources) if name in ds]
            for name in units
        }
        if absent := [name for name, parts in self.parts.items() if not parts]:
            raise ValueError(
                f"The model is forced by {listed(absent)}, which the data lack. Give a Dataset "
                "that has them for the whole period as forcing=."
            )

    def _part(self, ds: xr.Dataset, name: str) -> tuple[np.ndarray, xr.DataArray]:
        """Return each time's step, and the values as (time, [trajectory], *the grid's dims)."""
        time, clock = find(ds, "time") or "time", self.gridded.clock
        if time not in ds or not set(ds[time].dims) <= set(ds[name].dims) or ds[time].ndim != 1:
            raise ValueError(f"The forcing {name!r} has no time axis. Give it the grid's.")
        index = clock.index_of(ds[time].values)
        steps = np.where(np.abs(index - index.round()) < STEP_TOLERANCE, index.round(), np.nan)
        field = ds[name]
        if len(set(field.dims) - {"trajectory"}) > 1:
            own = Gridded(ds[[name]], step=clock.step, like=self.gridded.grid)
            if difference := own.grid.difference(self.gridded.grid) or own.axes.level:
                raise ValueError(
                    f"The forcing {name!r} is not on the grid {self.gridded.grid} ({difference}). "
                    "Give it on that grid with no levels, or as a series in time alone."
                )
            field = field.isel(dict(zip(own.placement.dims, own.placement.order, strict=True)))
            field = field.transpose(..., *own.placement.dims)
        return steps, field.transpose(ds[time].dims[0], ...)

    def drivers(self, steps: np.ndarray, trajectory: int, needed: np.ndarray) -> np.ndarray:
        """Return fading means of each forcing up to `steps`, as (steps, features, 1 or cells).

        The forcing must cover the `needed` steps. Any other that it lacks takes the next one's.
        """
        wanted = np.unique(steps[:, None] - np.arange(REMEMBERED + 1))
        features = []
        for name in self.units:
            values = self._read(name, wanted, trajectory, needed)
            for scale in TIME_SCALES:
                weights = np.exp(-np.arange(REMEMBERED + 1) / scale) if scale else np.ones(1)
                faded = signal.lfilter(weights / weights.sum(), 1, values, axis=0)
                features.append(faded[np.searchsorted(wanted, steps)].astype(np.float32))
        return np.stack(np.broadcast_arrays(*features), 1)

    def _read(
        self, name: str, steps: np.ndarray, trajectory: int, needed: np.ndarray
    ) -> np.ndarray:
        width = self.gridded.grid.cells if any(f.ndim > 1 for _, f in self.parts[name]) else 1
        values = np.full((len(steps), width), np.nan)
        for own_steps, field in self.parts[name][::-1]:
            rows = np.flatnonzero(np.isin(own_steps, steps))
            if "trajectory" in field.dims:
                field = field.sel(trajectory=self.gridded.trajectories[trajectory])
            factor, offset = conversion_between(
                field, field.assign_attrs(units=self.units[name]), repr(name)
            )
            raw = require_no_marks(field[rows].values, name, "of the forcing")
            read = factor * raw.reshape(len(rows), field[0].size) + offset
            given = ~np.isnan(read).all(1)
            values[np.searchsorted(steps, own_steps[rows])[given]] = read[given]
        known = ~np.isnan(values).all(1)
        if len(lacking := np.setdiff1d(needed, steps[known])) or not known.any():
            raise ValueError(
                f"The forcing {name!r} has no value at "
                f"{self.gridded.clock.text(lacking[0] if len(lacking) else steps[-1])}. Give it "
                "for every step of the period, as a Dataset in forcing=."
            )
        later = np.searchsorted(steps[known], steps).clip(max=known.sum() - 1)
        return values[known][later]


def split_names(ds: xr.Dataset, names: Sequence[Hashable]) -> tuple[list[str], list[Hashable]]:
    """Divide `names` into those that vary in time and the static ones."""
    if absent := [name for name in names if name not in ds.variables]:
        raise ValueError(
            f"forcing= names {listed(absent)}, but the record has {listed(ds.data_vars)}. Merge "
            "them into the record."
        )
    time = find(ds, "time") if names else None
    along = set(ds[time].dims) if time else {"time"}
    varying = sorted(str(name) for name in names if along & set(ds[name].dims))
    return varying, sorted((name for name in names if name not in varying), key=str)

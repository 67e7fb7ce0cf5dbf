"""Observations and the places to krige them to, where there is no grid to set them against."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import pandas as pd
import xarray as xr
from scipy.spatial import KDTree

from xguard.arguments import listed
from xguard.grid.axes import find
from xguard.grid.calendars import calendar_of, to_numbers
from xguard.grid.clock import Clock, find_clock
from xguard.grid.flags import GoodFlags, is_flag
from xguard.grid.placeholders import require_no_marks
from xguard.grid.positions import unit_vectors
from xguard.grid.variables import ground_height
from xguard.observations.given_errors import Error, given_for, require_positive, standard_error
from xguard.observations.io.dataframes import UNREAD
from xguard.observations.io.flattening import flatten, joined
from xguard.observations.io.provider_flags import passes, require_flags
from xguard.observations.io.roles import error_variable, vertical_variable
from xguard.observations.io.sources import Source, open_sources
from xguard.observations.io.tables import Columns
from xguard.observations.places import Places

ALTITUDE = "altitude"


@dataclass(frozen=True)
class KrigingTargets:
    """The `places` of an answer. Only those that are `inside` have all of their `features`.

    Those are a position of so many `dimensions`, from the coordinates `axes`, and then the
    covariates `names`. A covariate has had the first row of `scaling` taken off, and has been
    divided by the second. The answer has a time axis if it is `timed`, with these `steps` if any.
    """

    places: Places
    axes: tuple[Hashable, ...]
    names: list[Hashable]
    features: np.ndarray
    scaling: np.ndarray
    inside: np.ndarray
    timed: bool = False
    steps: np.ndarray | None = None

    @property
    def dimensions(self) -> int:
        return self.features.shape[1] - len(self.names)

    def without(self, unwanted: np.ndarray) -> KrigingTargets:
        return replace(self, inside=self.inside & ~unwanted)

    @classmethod
    def of(
        cls, places: Places, ds: xr.Dataset, axes: Sequence[Hashable], *, heights: bool = True
    ) -> KrigingTargets:
        """Take the static fields of `ds` as covariates, and as a mask where they are NaN.

        The altitude of single places counts only if the stations' `heights` are known too.
        """
        axes = ("lat", "lon") if "lat" in places.table else tuple(axes)
        ground = ground_height(ds) if ALTITUDE in places.table else None
        fields: dict[Hashable, np.ndarray] = {
            name: require_no_marks(places.flat(own).astype(float), name, "of the grid")
            for name, own in ds.data_vars.variables.items()
            if own.dtype.kind in "fiub" and own.ndim and set(own.dims) == set(places.sizes)
            if name not in places.labels.variables and not is_flag(name, own)
        }
        points = points_of(places.table, axes)
        inside = np.isfinite(np.column_stack([points, *fields.values()])).all(1)
        if ground and (heights or len(places.sizes) > 1):
            fields[ALTITUDE] = places.table[ALTITUDE].values.astype(float)
            inside &= np.isfinite(fields[ALTITUDE])
        if not inside.any():
            raise ValueError(f"No place has a position and all of {listed(fields)}. Drop those.")
        fields = {name: own for name, own in fields.items() if np.ptp(own[inside])}
        covariates = np.column_stack([points[:, :0], *fields.values()])
        scaling = np.stack([covariates[inside].mean(0), covariates[inside].std(0)])
        features = np.hstack([points, (covariates - scaling[0]) / scaling[1]])
        return cls(places, axes, list(fields), features, scaling, inside)

    def features_at(self, table: xr.Dataset) -> np.ndarray:
        """Return the reports' features. A covariate that they lack is the nearest cell's."""
        points = points_of(table, self.axes)
        given = [table[n].values if n in table else np.nan * points[:, 0] for n in self.names]
        covariates = (np.column_stack([points[:, :0], *given]) - self.scaling[0]) / self.scaling[1]
        if (lacking := np.isnan(covariates).any(1) & np.isfinite(points).all(1)).any():
            cells = self.features[self.inside]
            tree = KDTree(cells[:, : self.dimensions])
            distance, cell = tree.query(points[lacking])
            near = distance <= 2 * tree.query(tree.data[cell], [min(5, tree.n)])[0][:, 0]
            taken = np.where(near[:, None], cells[cell, self.dimensions :], np.nan)
            covariates[lacking] = np.where(
                np.isnan(covariates[lacking]), taken, covariates[lacking]
            )
        return np.hstack([points, covariates])


def points_of(table: xr.Dataset, axes: Sequence[Hashable]) -> np.ndarray:
    columns = [table[axis].values.astype(float) for axis in axes]
    # Rounding makes a place the same in either convention for longitude.
    return unit_vectors(*columns).round(12) if axes[0] == "lat" else np.stack(columns, 1)


@dataclass(frozen=True)
class ScatteredVariable:
    """The `rows` of a variable in order of time: features, and a "step", "value" and "error".

    `field` has its name and attributes, and `dropped` counts the other reports by reason.
    """

    field: xr.DataArray
    rows: pd.DataFrame
    dropped: dict[str, int]


def read_scattered(
    ds: xr.Dataset,
    obs: Source | Sequence[Source],
    *,
    match: Mapping[Hashable, Hashable] | None,
    error: Error,
    columns: Columns,
    good_flags: GoodFlags,
) -> tuple[KrigingTargets, Clock, list[ScatteredVariable]]:
    """Read each observed variable, or those in `match` under their new names."""
    parts = [part for own in open_sources(obs, columns, timeless=True) for part in own]
    require_flags(parts, good_flags)
    time = find(ds, "time")
    static = ds.drop_dims(ds[time].dims).drop_vars([time], errors="ignore") if time else ds
    time = time if time and ds[time].ndim else None  # A scalar is only left over from a selection.
    shared = [dim for dim in static.indexes if all(dim in part.variables for part in parts)]
    shared = [dim for dim in shared if static[dim].dtype.kind in "fiu"]
    if not shared and not all("lat" in part and "lon" in part for part in parts):
        raise ValueError(
            "The observations have no position: they need 'lat' and 'lon', or "
            f"{listed(static.dims)}. Name those in columns=, or pass a list of the stations too."
        )
    places = Places.of(static, shared)
    fields = {n: set(own.squeeze().dims) for n, own in static.data_vars.variables.items()}
    if layered := [name for name, dims in fields.items() if dims > set(places.sizes)]:
        raise ValueError(
            f"No time axis among the dimensions {listed(fields[layered[0]])} of {layered[0]!r}. "
            "Name it, as in ds.rename(step='time'), or drop that variable to use stations alone."
        )
    heights = all(ground_height(part) for part in parts)
    if not all("lat" in part for part in parts) and "lat" in places.table:
        places = replace(places, table=places.table.drop_vars(["lat", "lon"]))
    targets = KrigingTargets.of(places, static, shared, heights=heights)

    measured = {name: name for part in parts for name in _measured(part, targets)}
    if stray := set((match or {}).values()) - set(measured):
        raise ValueError(f"match= names {listed(stray)}, but there are {listed(measured)}.")
    wanted = dict(match or measured)
    if isinstance(error, Mapping) and (stray := set(error) - {*wanted, *wanted.values()}):
        raise ValueError(f"error= names {listed(stray)}, but the variables are {listed(wanted)}.")
    if not wanted or set(wanted) & set(places.labels.variables):
        _refuse_shared_names([*targets.names, *set(wanted) & set(places.labels.variables)])
    tables = {
        new: joined(
            [
                _reports(part, name, given_for(error, new, name), good_flags, targets)
                for part in parts
                if name in part.data_vars
            ]
        )
        for new, name in wanted.items()
    }
    labels = np.concatenate([table["time"].values for table in tables.values()])
    own = np.atleast_1d(ds[time].values) if time else None
    clock = _clock(labels[~pd.isna(labels)], own)
    steps = None if own is None else np.unique(clock.index_of(own).round().astype(int))
    targets = replace(targets, timed="timeless" not in parts[0].attrs, steps=steps)
    variables = [_variable(tables[new], new, name, targets, clock) for new, name in wanted.items()]
    return targets, clock, variables


def _refuse_shared_names(names: Sequence[Hashable]) -> NoReturn:
    raise ValueError(
        f"The observations measure {listed(names)}, which `ds` holds with no time axis. To take "
        "such a field as a covariate, rename it, as in ds.rename(tas='background'). To correct it "
        "as a background, give a record or a model=."
    )


def _measured(part: xr.Dataset, targets: KrigingTargets) -> list[Hashable]:
    others = {error_variable(part, name) for name in part.data_vars}
    others |= {*targets.names, *targets.axes, (ground_height(part) or [None])[0]}
    readable = [name for name in part.data_vars if UNREAD not in part[name].attrs]
    return [name for name in readable if name not in others]


def _reports(
    part: xr.Dataset,
    name: Hashable,
    error: float | xr.DataArray | None,
    good: GoodFlags,
    targets: KrigingTargets,
) -> xr.Dataset:
    """Flatten the values of `name`, with their time, place, covariates, error and flag."""
    added = {"_error": standard_error(part, name, error), "_good": passes(part, name, good)}
    require_positive(added["_error"].values, name, added["_error"].shape)
    others = {"time", *targets.axes, *targets.names} & set(part.variables) - {name}
    added |= {str(other): part.variables[other].to_base_variable() for other in others}
    ground = ground_height(part.drop_vars([name]))
    if ground:
        added[ALTITUDE] = part.variables[ground[0]].to_base_variable() * ground[1]
    vertical = vertical_variable(part, besides=name)
    placed = {dim for other in ("time", *targets.axes) for dim in added[str(other)].dims}
    extra = [dim for dim in part[name].dims if dim not in placed and part.sizes[dim] > 1]
    if vertical and vertical != (ground or [None])[0] and np.nanstd(part[vertical].values) > 0:
        extra.append(vertical)
    if extra:
        raise ValueError(
            f"The observed {name!r} also varies along {listed(extra)}, and without a gridded "
            "record only a surface is analysed. Select one level."
        )
    coords = xr.Coordinates(added, indexes={})
    return flatten(xr.Dataset({name: part.variables[name]}, coords))


def _clock(labels: np.ndarray, own: np.ndarray | None) -> Clock:
    """Use the step that the reports keep. If they keep none, use that of the `own` times."""
    if not len(labels):
        raise ValueError("No usable observation: every value is missing, or has no time.")
    if own is not None and bool(calendar_of(own)) != bool(calendar_of(labels)):
        raise ValueError(
            "The times of `ds` and of the observations must both be dates, or numbers."
        )
    times, counts = np.unique(labels, return_counts=True)
    # A few reports at odd times do not set the step.
    typical = np.median(np.repeat(counts, counts))
    usual = times[counts >= typical / 2]
    if len(usual) > 1 and typical > 2:
        gaps = np.diff(to_numbers(usual))
        clock = find_clock(usual)[0] if np.median(gaps) < 2 * gaps.min() else None
        index = clock.index_of(own) if clock and own is not None else np.zeros(1)
        if clock and np.abs(index - index.round()).max() < 0.01:
            return clock
    if own is not None and len(own) > 1:
        return find_clock(own)[0]
    if len(times) == 1:
        return Clock(float(to_numbers(times)[0]), 1.0, times)
    raise ValueError(
        "The reports keep to no regular step. Give `ds` the times that you want, as in "
        "ds.assign_coords(time=pandas.date_range(start, end, freq='1D'))."
    )


def _variable(
    table: xr.Dataset, new: Hashable, name: Hashable, targets: KrigingTargets, clock: Clock
) -> ScatteredVariable:
    """Keep one value for each place and step: the mean of those that are nearest to it in time."""
    features, dated = targets.features_at(table), ~pd.isna(table["time"].values)
    position = np.full(len(dated), np.nan)
    position[dated] = clock.index_of(table["time"].values[dated])
    faults = {
        "without a time": np.isnan(position),
        "without a position": np.isnan(features[:, : targets.dimensions]).any(1),
        "off the grid": np.isnan(features).any(1),
        "flagged": ~table["_good"].values | np.isinf(table[name].values),
    }
    for column, covariate in enumerate(targets.names, targets.dimensions):
        if covariate != ALTITUDE and covariate in table:
            at_places = pd.Series(features[:, column]).groupby(
                list(features.T[: targets.dimensions])
            )
            if (at_places.nunique() > 1).any():  # It is measured, and no property of the place.
                _refuse_shared_names([covariate])
    kept, dropped = np.ones(len(dated), bool), {}
    for reason, fault in faults.items():
        dropped[reason], kept = int((kept & fault).sum()), kept & ~fault
    values = require_no_marks(table[name].values[kept].astype(float), name, "of the observations")
    rows = pd.DataFrame(features[kept]).add_prefix("feature")
    keys, rows["step"] = ["step", *rows], np.floor(position[kept] + 0.5).astype(int)
    rows = rows.assign(value=values, error=np.nan_to_num(table["_error"].values[kept]))
    offset = (rows["step"] - position[kept]).abs()
    if offset.any():
        rows = rows[offset == offset.groupby([rows[key] for key in keys]).transform("min")]
    rows = rows.groupby(keys, as_index=False).mean()
    dropped["beside another at their place and step"] = int(kept.sum()) - len(rows)
    return ScatteredVariable(xr.DataArray(name=new, attrs=table[name].attrs), rows, dropped)

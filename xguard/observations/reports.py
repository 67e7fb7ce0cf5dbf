"""Observations in the grid's terms: one row for each value, with its step, place and error."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from xguard.labels.axes import listed, time_method
from xguard.labels.gridded import Gridded
from xguard.labels.variables import ground_height
from xguard.observations.amounts import Amount
from xguard.observations.argo import best_estimates
from xguard.observations.columns import as_rows, columns_of
from xguard.observations.errors import Error, given_for, standard_error
from xguard.observations.flags import GoodFlags, passes, require_flags
from xguard.observations.footprint import PLACE, SIZES
from xguard.observations.layouts import SIDES
from xguard.observations.pairing import pair_all
from xguard.observations.quantities import Quantity
from xguard.observations.reading import flatten
from xguard.observations.roles import vertical_variable
from xguard.observations.timing import (
    labelled_steps,
    require_same_kind,
    spans_time,
    steps_within,
    with_intervals,
)

SITE = ["quantity", *PLACE, "layer", *SIZES, "duration", "station"]


@dataclass(frozen=True)
class Reports:
    """`rows` has the columns SITE and `columns.TYPES`, and is labelled by place in the `tables`.

    `variable` is the number among `quantities` of the name `quantity`. `error` is NaN if not given.
    `on_grid` marks values from a field on the grid's own dimensions, which belong to no station.
    A mean over `duration` steps belongs to the step in which it ends. `layer` counts the grid's
    levels, and `level` is the source's own. Only rows whose `status` is zero have a place and step.
    """

    rows: pd.DataFrame
    quantities: list[Quantity]
    pairing: list[str]  # for the summary; empty if there is no source
    steps: np.ndarray  # of every time label, with or without a value
    labels: np.ndarray | None
    tables: list[xr.Dataset]  # empty unless asked for


def gather(
    gridded: Gridded,
    sources: list[list[xr.Dataset]],
    known: list[Quantity],
    *,
    match: Mapping[Hashable, Hashable] | None = None,
    error: Error = None,
    good_flags: GoodFlags = None,
    keep_tables: bool = False,
) -> Reports:
    sources = [[best_estimates(part) for part in parts] for parts in sources]
    require_flags([part for parts in sources for part in parts], good_flags)
    derived = {quantity.name: quantity for quantity in known if quantity.function}
    wanted = {*gridded.variables, *derived, *(match or {}).values()}
    homes = [_homes(parts, wanted) for parts in sources]
    offered = [{name: part[name] for name, part in home.items()} for home in homes]
    pairs = pair_all(gridded, offered, match or {}, derived)
    names = {*gridded.variables, *derived, *(name for found in pairs for name in found.values())}
    if isinstance(error, Mapping) and (stray := set(error) - names):
        raise ValueError(
            f"error= names {listed(stray)}, but the variables are {listed(names)}. Use those."
        )

    columns: list[dict[str, Any]] = []
    tables, pairing, steps = [], [], [np.empty(0)]
    for home, found in zip(homes, pairs, strict=True):
        observed = [(known[gridded.variables.index(v)], name) for v, name in found.items()]
        for quantity, name in observed + [(derived[n], n) for n in home if n in derived]:
            part, variable = home[name], gridded.variables[quantity.first_variable]
            require_same_kind(part["time"].values, gridded)
            amount = (
                Amount(1, 0)
                if quantity.function
                else Amount.between(part[name], gridded.ds[variable])
            )
            given = given_for(error, quantity.name, name)
            table = _table(gridded, part, name, standard_error(part, name, given), good_flags)
            on_grid = set(gridded.placement.dims) <= set(part[name].dims)
            alike = on_grid and time_method(part[name].attrs) == time_method(
                gridded.ds[variable].attrs
            )
            if (spans_time(part[name]) or amount.observed_sum) and not alike:
                table = with_intervals(table, name, gridded)
            own = columns_of(gridded, quantity, table, name, amount, own_error=given is None)
            own |= {"variable": np.int16(known.index(quantity)), "on_grid": np.bool_(on_grid)}
            own["source"] = np.int16(len(columns))
            columns.append(own)
            tables += [table] * keep_tables
            steps += [labelled_steps(gridded, variable, part, name), _covered_steps(own)]
            pairing.append(_pairing(gridded, quantity, part[name], amount))

    labelled = np.unique(np.concatenate(steps))
    labelled = labelled[np.isfinite(labelled)].astype(int)
    labels = sources[0][0]["time"].values.ravel() if sources else None
    rows = as_rows(columns, [str(quantity.name) for quantity in known])
    return Reports(rows, known, list(dict.fromkeys(pairing)), labelled, labels, tables)


def _homes(parts: list[xr.Dataset], wanted: set[Hashable]) -> dict[Hashable, xr.Dataset]:
    """The part that holds each measurement. One that is `wanted` may be named like a height."""
    homes = {name: part for part in parts for name in part.data_vars}
    for part in parts:
        if (name := vertical_variable(part)) in wanted - set(homes):
            homes[name] = part.reset_coords([name])
    return homes


def _pairing(gridded: Gridded, quantity: Quantity, observed: xr.DataArray, amount: Amount) -> str:
    if quantity.function:
        return f"{quantity.name} as a function of {' and '.join(quantity.arguments)}"
    units = observed.attrs.get("units"), gridded.units(quantity.name)
    converted = (amount.factor, amount.offset) != (1, 0) or amount.observed_sum != amount.grid_sum
    return f"{quantity.name} from {observed.name}" + converted * " ({} to {})".format(*units)


def _table(
    gridded: Gridded, part: xr.Dataset, name: Hashable, error: xr.Variable, good: GoodFlags
) -> xr.Dataset:
    """The values of `name`, with all that is needed to place and weigh them."""
    vertical, ground = vertical_variable(part, besides=name), ground_height(part.drop_vars([name]))
    axes = ("time", "lat", "lon", *gridded.grid.dims)
    sides = [f"{axis}_{side}" for axis in axes for side in SIDES]
    needed = set(part.variables) & {*axes, *sides, "station", "trajectory", vertical}
    covered = {dim for label in needed for dim in part.variables[label].dims}
    covered |= {"trajectory", *gridded.placement.dims}
    extra = [d for d in part[name].dims if d not in covered and part.sizes[d] > 1]
    if extra and len(needed) > 1:
        raise ValueError(
            f"The observed {name!r} also varies along {listed(extra)}, which the grid has not. "
            "Select one with .sel()."
        )
    added = {"_error": error, "_good": passes(part, name, good)}
    if ground:
        added["_altitude"] = part.variables[ground[0]].astype(np.float32) * ground[1]
    chosen = part.drop_vars(set(part.variables) - {name, *needed}).set_coords(needed - {name})
    table = flatten(chosen.assign_coords({k: v for k, v in added.items() if v.ndim}))
    table = table.assign_coords({k: v for k, v in added.items() if not v.ndim})
    table.attrs = {"name": name, "vertical": vertical}
    return table


def _covered_steps(columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """The first and last steps of the means over several."""
    if not np.any(columns["duration"]):
        return np.empty(0)
    step, offset, duration = np.broadcast_arrays(
        *(columns[k] for k in ("step", "offset", "duration"))
    )
    long = duration > 0
    return np.unique(steps_within(step[long] + offset[long], duration[long]))

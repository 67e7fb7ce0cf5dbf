"""Read the user's sources into the table of observations, in the grid's steps, cells and units."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from xguard.arguments import listed
from xguard.grid.axes import is_vertical, time_method
from xguard.grid.directions import components, turn_in
from xguard.grid.flags import GoodFlags
from xguard.grid.gridded import Gridded
from xguard.grid.variables import ground_height
from xguard.grid.vertical import along_levels
from xguard.observations.consistency import require_distinct_rows
from xguard.observations.footprint import boxes
from xguard.observations.given_errors import Error, given_for, require_positive, standard_error
from xguard.observations.io.argo import best_estimates
from xguard.observations.io.cf import SIDES
from xguard.observations.io.dataframes import UNREAD
from xguard.observations.io.flattening import flatten
from xguard.observations.io.provider_flags import passes, require_flags
from xguard.observations.io.roles import vertical_variable
from xguard.observations.io.sources import Source, open_sources
from xguard.observations.io.tables import Columns
from xguard.observations.operator import locate, placing_axes
from xguard.observations.pairing import EXTREMES, Amount, pair_all
from xguard.observations.quantities import Operators, Quantity, quantities, require_observed
from xguard.observations.table import (
    CORNER,
    PLACE,
    SIZES,
    ObservationTable,
    QCFlags,
    Reports,
    Status,
)
from xguard.observations.timing import (
    ROWS_AT_ONCE,
    labelled_steps,
    lengths,
    require_same_kind,
    spans_time,
    steps_within,
    timings,
    with_intervals,
)

TYPES = {
    **dict.fromkeys([*PLACE, "layer", *SIZES, *CORNER, "duration", "value", "error"], np.float64),
    **dict.fromkeys(["offset", "level", "altitude"], np.float32),
    **{"step": np.int64, "trajectory": np.int32, "status": np.int8},
}


def ingest(
    gridded: Gridded,
    obs: Source | Sequence[Source] | None,
    *,
    operators: Operators | None = None,
    match: Mapping[Hashable, Hashable] | None = None,
    error: Error = None,
    good_flags: GoodFlags = None,
    columns: Columns = None,
    keep_places: bool = False,
    may_lack: bool = True,
) -> ObservationTable:
    """Make the table, with a row for each value that has a place and a step.

    The arguments are those of `assimilate`. `keep_places` keeps each report's own time and place,
    for feedback. Unless the sources `may_lack` one, every name in `operators` must be observed.
    """
    sources = [] if obs is None else open_sources(obs, columns)
    known = quantities(gridded, operators)
    if sources and not may_lack:
        require_observed(known, [name for parts in sources for part in parts for name in part])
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

    blocks: list[dict[str, Any]] = []
    unitless: set[int] = set()
    tables, pairing, steps = [], [], [np.empty(0)]
    for home, found in zip(homes, pairs, strict=True):
        observed = [(known[gridded.variables.index(v)], name) for v, name in found.items()]
        for quantity, name in observed + [(derived[n], n) for n in home if n in derived]:
            part, variable = home[name], gridded.variables[quantity.first_variable]
            require_same_kind(part["time"].values, gridded)
            amount = (
                Amount(1, 0)
                if quantity.function or variable in gridded.turns
                else Amount.between(part[name], gridded.field(variable))
            )
            given = given_for(error, quantity.name, name)
            table = _table(gridded, part, name, standard_error(part, name, given), good_flags)
            on_grid = set(gridded.placement.dims) <= set(part[name].dims)
            alike = on_grid and time_method(part[name].attrs) == time_method(
                gridded.field(variable).attrs
            )
            if (spans_time(part[name]) or amount.observed_sum) and not alike:
                table = with_intervals(table, name, gridded)
            for component, values in enumerate(_components(gridded, quantity, table, given)):
                own = columns_of(gridded, quantity, values, name, amount, own_error=given is None)
                own["layer"] = own["layer"] + component * (len(quantity.channels) // 2)
                own |= {
                    "variable": np.int16(known.index(quantity)),
                    "source": np.int16(len(blocks)),
                }
                unitless |= set() if part[name].attrs.get("units") else {len(blocks)}
                blocks.append(own)
                tables += [values] * keep_places
            steps += [labelled_steps(gridded, variable, part, name, table), _covered_steps(own)]
            pairing.append(_pairing(gridded, quantity, part[name], amount))

    labelled = np.unique(np.concatenate(steps))
    labelled = labelled[np.isfinite(labelled)].astype(int)
    labels = sources[0][0]["time"].values.ravel() if sources else None
    rows = as_rows(blocks, [str(quantity.name) for quantity in known])
    flags, read = QCFlags(rows.pop("status").to_numpy()), rows[["variable", "value"]]
    variables, values = (read[name].to_numpy() for name in read)
    reports = Reports(
        variables,
        values,
        list(dict.fromkeys(pairing)),
        labelled,
        labels,
        tables,
        unitless=frozenset(unitless),
    )
    return ObservationTable(rows, known, flags, reports).where(flags.status == Status.USED)


def _components(
    gridded: Gridded, quantity: Quantity, table: xr.Dataset, given: Error
) -> list[xr.Dataset]:
    """Return the `table` itself, or one each for the cosine and the sine of a direction."""
    name, variable = table.attrs["name"], gridded.variables[quantity.first_variable]
    if quantity.function or variable not in gridded.turns:
        return [table]
    turn = turn_in(table[name].attrs.get("units")) or gridded.turns[variable]
    # Codes such as 999 stand for a calm or a variable wind.
    angles = table[name].values.astype(float)
    possible = table["_good"].variable & xr.Variable("obs", np.abs(angles) <= turn * 1.001)
    error = (
        table["_error"].variable * math.tau / (turn if given is None else gridded.turns[variable])
    )
    table = table.assign_coords(_error=error, _good=possible)
    return [table.assign({name: table[name].copy(data=own)}) for own in components(angles, turn)]


def _homes(parts: list[xr.Dataset], wanted: set[Hashable]) -> dict[Hashable, xr.Dataset]:
    """Find the part that holds each measurement. A `wanted` one may be named like a height."""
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
    """Flatten the values of `name`, with all that is needed to place and weigh them."""
    vertical, ground = vertical_variable(part, besides=name), ground_height(part.drop_vars([name]))
    axes = ("time", "lat", "lon", *gridded.grid.dims)
    sides = [f"{axis}_{side}" for axis in axes for side in SIDES]
    needed = set(part.variables) & {*axes, *sides, "station", "trajectory", vertical}
    if fault := part[name].attrs.get(UNREAD):
        raise ValueError(fault)
    require_distinct_rows(part, name, needed)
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
    """Return the first and last steps of the means over several."""
    if not np.any(columns["duration"]):
        return np.empty(0)
    step, offset, duration = np.broadcast_arrays(
        *(columns[k] for k in ("step", "offset", "duration"))
    )
    long = duration > 0
    return np.unique(steps_within(step[long] + offset[long], duration[long]))


def columns_of(
    gridded: Gridded,
    quantity: Quantity,
    table: xr.Dataset,
    name: Hashable,
    amount: Amount,
    *,
    own_error: bool,
) -> dict[str, Any]:
    """Make one variable's columns, a block of rows at a time so that little memory is needed.

    A column that is the same in all rows may be a scalar.
    """
    count, columns = table.sizes["obs"], dict[str, np.ndarray]()
    require_positive(table["_error"].values, name, count)
    for start in range(0, max(count, 1), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        block = _block(gridded, quantity, table.isel(obs=rows), name, amount, own_error)
        for key, values in block.items():
            values = np.asarray(values).astype(TYPES[key])
            if values.ndim and (key in columns or values.any()):
                columns.setdefault(key, np.zeros(count, TYPES[key]))[rows] = values
    for key in set(TYPES) - set(columns):
        constant = np.ndim(block[key]) == 0 and block[key] != 0
        columns[key] = np.array(block[key], TYPES[key]) if constant else np.zeros((), np.int8)
    columns["value"] = np.broadcast_to(columns["value"], count).astype(float, copy=False)
    if "station" in table.variables:
        codes, names = pd.factorize(table["station"].values)
        text = pd.Index(
            [*(str(n).removesuffix(".0") if isinstance(n, float) else str(n) for n in names), ""]
        )
        columns["station"] = pd.Categorical(text).take(codes % len(text))
    return columns


def _block(
    gridded: Gridded,
    quantity: Quantity,
    table: xr.Dataset,
    name: Hashable,
    amount: Amount,
    own_error: bool,
) -> dict[str, np.ndarray | float]:
    variable = gridded.variables[quantity.first_variable]
    timing = timings(gridded, variable, table, name)
    table, index, located = placed(table, gridded)
    area, vertical = boxes(table, name, gridded.grid), layers(table, gridded, quantity)
    _require_supported(quantity, table[name], timing["duration"], area)
    trajectory = trajectories(table, gridded)

    status = np.zeros(table.sizes["obs"], np.int8)
    for fault, reason in (
        (~table["_good"].values, Status.FLAGGED),
        (np.isnan(index[:, 0] + vertical["layer"]), Status.OFF_THE_GRID),
        (np.isnan(trajectory), Status.OF_ANOTHER_TRAJECTORY),
        (~located, Status.WITHOUT_A_POSITION),
        (np.isnan(timing["step"]), Status.ON_A_DAY_THAT_THE_CALENDAR_LACKS),
        (pd.isna(table["time"].values), Status.WITHOUT_A_TIME),
    ):
        status[np.broadcast_to(fault, status.shape)] = reason
    timing["step"] = np.nan_to_num(timing["step"])
    factor: np.ndarray | float = amount.factor
    if amount.observed_sum or amount.grid_sum:
        factor = amount.factors(
            lengths(table, name), gridded.clock.seconds(timing["step"].astype(int))
        )
    return {
        **timing,
        **area,
        **vertical,
        "trajectory": np.nan_to_num(trajectory),
        "row": index[:, 0],
        "column": index[:, 1] if index.shape[1] == 2 else 0.0,
        "altitude": table["_altitude"].values if "_altitude" in table else np.nan,
        "value": table[name].values.astype(float) * factor + amount.offset,
        "error": table["_error"].values * (factor if own_error else 1.0),
        "status": status,
    }


def _require_supported(
    quantity: Quantity, values: xr.DataArray, duration: np.ndarray, area: Mapping[str, np.ndarray]
) -> None:
    if quantity.function and np.any([duration, *(area[size] for size in SIZES)]):
        raise ValueError(
            f"The observed {values.name!r} is a mean over several steps or cells, and an operator "
            "takes one place and step. Give its values at points, or means of the grid's own "
            "variables."
        )
    if (method := time_method(values.attrs)) in EXTREMES and duration.any():
        raise ValueError(
            f"The observed {values.name!r} is a {method} over several of the grid's steps, and "
            f"only means and sums can be. Resample the grid to its {method} over those intervals."
        )


def as_rows(parts: list[dict[str, np.ndarray]], names: list[str]) -> pd.DataFrame:
    """Join the columns of all variables. One that holds nothing takes one byte for each row."""
    counts = [len(part["value"]) for part in parts]
    columns = {}
    for key in [*TYPES, "variable", "source"]:
        pieces = [np.broadcast_to(part.pop(key), n) for part, n in zip(parts, counts, strict=True)]
        empty = np.empty(0, float if key in ("value", "error") else np.int8)
        columns[key] = (
            pieces[0]
            if len(pieces) == 1 and pieces[0].strides[0]
            else np.concatenate([empty, *pieces])
        )
    columns["step"] = columns["step"].astype(np.int64, copy=False)
    anonymous = pd.Categorical([""])
    stations = [
        p.get("station", anonymous.take(np.zeros(n, np.int8)))
        for p, n in zip(parts, counts, strict=True)
    ]
    columns["station"] = pd.api.types.union_categoricals(
        [anonymous[:0], *stations], sort_categories=True
    )
    columns["quantity"] = pd.Categorical(names).take(columns["variable"])
    return pd.DataFrame(columns, copy=False)


def placed(table: xr.Dataset, gridded: Gridded) -> tuple[xr.Dataset, np.ndarray, np.ndarray]:
    """Return `table` with the grid's axes, its fractional indices, and which rows have a place."""
    grid, vertical = gridded.grid, table.attrs.get("vertical")
    for axis, dim in zip(grid.dims, gridded.placement.dims, strict=True):
        labels = gridded.ds[dim]  # A section or a column has its levels as an axis.
        if (
            vertical
            and is_vertical(labels)
            and "units" in {*labels.attrs} & {*table[vertical].attrs}
        ):
            position = along_levels(labels, table[vertical], _latitude(table))
            values = np.interp(position, np.arange(len(labels)), labels.values)
            table = table.assign_coords(
                {axis: ("obs", np.where(np.isnan(position), np.inf, values))}
            )
        elif vertical and is_vertical(labels) and axis not in table:
            table = table.assign_coords({axis: table.variables[vertical]})
    located = ~np.any([pd.isna(table[axis].values) for axis in placing_axes(table, grid)], 0)
    # Rounding makes the indices the same in either convention for longitude.
    return table, locate(table, grid).round(6), located


def _latitude(table: xr.Dataset) -> np.ndarray | float:
    return table["lat"].values if "lat" in table else 45.0


def layers(
    table: xr.Dataset, gridded: Gridded, quantity: Quantity
) -> dict[str, np.ndarray | float]:
    """Find the fractional `layer` among the grid's levels, or else the source's own `level`."""
    vertical, name = table.attrs.get("vertical"), table.attrs.get("name")
    if not any(argument in gridded.levels for argument in quantity.arguments):
        on_an_axis = any(is_vertical(gridded.ds[dim]) for dim in gridded.placement.dims)
        own = np.nan_to_num(table[vertical].values) if vertical and not on_an_axis else 0.0
        return {"layer": 0.0, "level": own}
    if vertical is None:
        raise ValueError(
            f"The grid's {quantity.name!r} has the levels {gridded.axes.level!r}, and the observed "
            f"{name!r} has no vertical coordinate. Give it one, or select a level of the grid."
        )
    layer = along_levels(gridded.level_labels, table[vertical], _latitude(table))
    return {"layer": layer.round(5), "level": 0.0}


def trajectories(table: xr.Dataset, gridded: Gridded) -> np.ndarray | float:
    """Find the position of each row's trajectory among the grid's."""
    labels = gridded.trajectories
    if "trajectory" in table and ("trajectory" in gridded.ds.coords or gridded.axes.trajectory):
        position = pd.Index(labels).get_indexer(table["trajectory"].values)
        return np.where(position < 0, np.nan, position)
    if len(labels) > 1:
        raise ValueError(
            f"The grid has {len(labels)} trajectories, but the observations do not say which they "
            "belong to. Give them a 'trajectory' coordinate."
        )
    if "trajectory" in table and "lat" not in table and len(np.unique(table["trajectory"])) > 1:
        raise ValueError(
            "The observations have several trajectories, and the grid has none. Select one."
        )
    return 0.0

"""The columns of reports: from a source's table, a block of rows at a time, in little memory."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from xguard.labels.axes import time_method
from xguard.labels.gridded import Gridded
from xguard.observations.amounts import Amount
from xguard.observations.errors import require_positive
from xguard.observations.footprint import CORNER, PLACE, SIZES, boxes
from xguard.observations.pairing import EXTREMES
from xguard.observations.placing import layers, placed, trajectories
from xguard.observations.quantities import Quantity
from xguard.observations.tally import Status
from xguard.observations.timing import (
    BLOCK,
    lengths,
    timings,
)

TYPES = {
    **dict.fromkeys([*PLACE, "layer", *SIZES, *CORNER, "duration", "value", "error"], np.float64),
    **dict.fromkeys(["offset", "level", "altitude"], np.float32),
    **{"step": np.int64, "trajectory": np.int32, "status": np.int8},
}


def columns_of(
    gridded: Gridded,
    quantity: Quantity,
    table: xr.Dataset,
    name: Hashable,
    amount: Amount,
    *,
    own_error: bool,
) -> dict[str, Any]:
    """A column that is the same in all rows may be a scalar."""
    count, columns = table.sizes["obs"], dict[str, np.ndarray]()
    require_positive(table["_error"].values, name, count)
    for start in range(0, max(count, 1), BLOCK):
        rows = slice(start, start + BLOCK)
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
    """Columns that hold nothing take one byte for each row."""
    counts = [len(part["value"]) for part in parts]
    columns = {}
    for key in [*TYPES, "variable", "on_grid", "source"]:
        pieces = [np.broadcast_to(part.pop(key), n) for part, n in zip(parts, counts, strict=True)]
        empty = np.empty(0, {"on_grid": bool, "value": float, "error": float}.get(key, np.int8))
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

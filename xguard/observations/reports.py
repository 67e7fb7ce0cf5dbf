"""Observations in the grid's terms: one row for each value, with its step, place and error."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from xguard.labels.axes import find, listed, time_method
from xguard.labels.clock import calendar_of
from xguard.labels.gridded import Gridded
from xguard.labels.units import conversion
from xguard.observations.footprint import CORNER, PLACE, SIZES, boxes
from xguard.observations.operator import locate
from xguard.observations.pairing import EXTREMES_AND_SUMS, error_variable, pair_all
from xguard.observations.quantities import Quantity
from xguard.observations.reading import flatten, measured
from xguard.observations.timing import labelled_steps, timings

Error: TypeAlias = float | xr.DataArray | Mapping[Hashable, float | xr.DataArray] | None
SITE = ["quantity", *PLACE, *SIZES, "duration", "station"]
REPORT = ["trajectory", "step", *SITE]
DETAILS = {"variable": int, "value": float, "error": float, "on_grid": bool, "end": float}
DETAILS |= dict.fromkeys(CORNER, float)


@dataclass(frozen=True)
class Reports:
    """`rows` has the columns of REPORT and DETAILS, in an order that the sources do not affect.

    `variable` is the number among `quantities` of the name `quantity`. `error` is NaN if not given.
    `on_grid` marks values from a field on the grid's own dimensions, which belong to no station.
    A mean over `duration` steps belongs to the step in which it ends.
    """

    rows: pd.DataFrame
    quantities: list[Quantity]
    rejected: Counter[str]
    pairing: list[str]  # for the summary; empty if there is no source
    steps: np.ndarray  # of every time label, with or without a value
    labels: np.ndarray | None


def gather(
    gridded: Gridded,
    sources: list[xr.Dataset],
    match: Mapping[Hashable, Hashable],
    error: Error,
    known: list[Quantity],
) -> Reports:
    derived = {quantity.name: quantity for quantity in known if quantity.function}
    pairs = pair_all(gridded, sources, match, derived)
    names = {*gridded.variables, *derived, *(name for found in pairs for name in found.values())}
    if isinstance(error, Mapping) and (stray := set(error) - names):
        raise ValueError(
            f"error= names {listed(stray)}, but the variables are {listed(names)}. Use those."
        )
    parts, pairing, steps = [], [], [np.empty(0)]
    for source, found in zip(sources, pairs, strict=True):
        _require_same_calendar(source, gridded)
        observed = [(known[gridded.variables.index(v)], name) for v, name in found.items()]
        for quantity, name in observed + [
            (derived[n], n) for n in measured(source) if n in derived
        ]:
            given = error
            if isinstance(given, Mapping):
                given = given.get(quantity.name, given.get(name))
            parts.append(_rows(gridded, quantity, source, name, given))
            parts[-1]["variable"] = known.index(quantity)
            steps.append(labelled_steps(gridded, quantity, source, name))
            pairing.append(_pairing(gridded, quantity, source[name]))

    columns = dict.fromkeys(REPORT, float) | {"quantity": str, "station": str} | DETAILS
    rows = pd.concat(parts or [pd.DataFrame(columns=[*columns])], ignore_index=True)
    rejected: Counter[str] = Counter()
    for reason, needed in (
        ("without a time", ["step"]),
        ("of another trajectory", ["trajectory"]),
        ("off the grid", PLACE),
    ):
        unusable = rows[needed].isna().any(axis=1)
        rejected[reason], rows = int(unusable.sum()), rows[~unusable]
    rows = rows.astype(columns | {"step": int, "trajectory": int})
    single = _one_for_each_step(rows, gridded, known)
    rejected["repeated within a step"] = len(rows) - len(single)
    labelled = np.unique(np.concatenate(steps))
    labelled = labelled[np.isfinite(labelled)].astype(int)
    labels = sources[0]["time"].values.ravel() if sources else None
    return Reports(single, known, rejected, list(dict.fromkeys(pairing)), labelled, labels)


def _pairing(gridded: Gridded, quantity: Quantity, observed: xr.DataArray) -> str:
    if quantity.function:
        return f"{quantity.name} as a function of {' and '.join(quantity.arguments)}"
    units = observed.attrs.get("units"), gridded.units(quantity.name)
    converted = conversion(*units, "") != (1, 0)
    return f"{quantity.name} from {observed.name}" + converted * " ({} to {})".format(*units)


def _require_same_calendar(source: xr.Dataset, gridded: Gridded) -> None:
    times, own = source["time"].values, gridded.clock.calendar
    if times.size and (theirs := calendar_of(times)) != own:
        observed, grid = (f"{c} dates" if c else "plain numbers" for c in (theirs, own))
        remedy = f"Use obs.convert_calendar({own!r})." if own and theirs else "Label both alike."
        raise ValueError(f"The observations' times are {observed}, and the grid's {grid}. {remedy}")


def _rows(
    gridded: Gridded,
    quantity: Quantity,
    source: xr.Dataset,
    name: Hashable,
    error: float | xr.DataArray | None,
) -> pd.DataFrame:
    own_units = source[name].attrs.get("units")
    units = own_units if quantity.function else gridded.units(quantity.name)
    factor, offset = conversion(own_units, units, f"The observed {name!r}")
    deviation = _standard_error(source, name, error, units)
    along: list[Hashable] = [
        v for v in source.data_vars if v in gridded.grid.dims or v == "trajectory"
    ]
    level = find(source.drop_vars(str(name)), "vertical")
    along += [level] if level in source.data_vars else []
    chosen = source.set_coords(along).drop_vars(set(source.data_vars) - {name, *along})
    _require_one_value_per_point(chosen, name, gridded)
    table = flatten(chosen.assign_coords(_error=deviation))

    errors = table["_error"].values.astype(float)
    if (bad := (errors <= 0) | np.isinf(errors)).any():
        raise ValueError(
            f"The error of {name!r} is {errors[bad][0]:g} for {bad.sum()} observations. Give a "
            "positive standard deviation in error=, a small one for exact values."
        )
    index = locate(table, gridded.grid).round(6)  # the same in either longitude convention
    timing = timings(gridded, quantity, table, name)
    area = boxes(table, name, gridded.grid)
    if quantity.function and np.any([timing["duration"], *(area[size] for size in SIZES)]):
        raise ValueError(
            f"The observed {name!r} is a mean over several steps or cells, and an operator takes "
            "one place and step. Give its values at points, or means of the grid's own variables."
        )
    levelled = (
        level in table and level not in gridded.grid.dims and table[level].dtype.kind in "fiu"
    )
    return pd.DataFrame(
        {
            "trajectory": _trajectories(table, gridded),
            **timing,
            **area,
            "quantity": str(quantity.name),
            "row": index[:, 0],
            "column": index[:, 1] if index.shape[1] == 2 else 0.0,
            "station": table["station"].values.astype(str) if "station" in source.coords else "",
            "level": table[level].values if levelled else 0.0,
            "time": gridded.clock.position(table["time"].values),
            "value": table[name].values.astype(float) * factor + offset,
            "error": errors,
            "on_grid": set(gridded.placement.dims) <= set(source[name].dims),
        }
    )


def _standard_error(
    source: xr.Dataset, name: Hashable, given: float | xr.DataArray | None, units: str | None
) -> xr.Variable:
    """In the grid's `units`, on some of the dimensions of `name`; NaN where unknown."""
    if isinstance(given, xr.DataArray):
        if stray := set(given.dims) - set(source[name].dims):
            raise ValueError(
                f"error= has the dimensions {listed(stray)}, which {name!r} has not: it is on "
                f"{listed(source[name].dims)}."
            )
        labels = {d: source[d].values for d in given.indexes if d in source.coords}
        return given.reindex(labels).variable
    if given is not None:
        if not 0 < given < np.inf:
            raise ValueError(
                f"error={given!r} is not a standard deviation. Give a positive number, a small "
                "one for exact values."
            )
        return xr.Variable((), float(given))
    if (own := error_variable(source, name)) is None:
        return xr.Variable((), np.nan)
    its_units = source[own].attrs.get("units", source[name].attrs.get("units"))
    return source[own].variable * conversion(its_units, units, repr(own))[0]


def _require_one_value_per_point(source: xr.Dataset, name: Hashable, gridded: Gridded) -> None:
    placing = [c for c in ("time", "lat", "lon", "station", *gridded.grid.dims) if c in source]
    covered = {"trajectory", *gridded.placement.dims, *(d for c in placing for d in source[c].dims)}
    extra = [d for d in source[name].dims if d not in covered and source.sizes[d] > 1]
    if extra and len(placing) > 1:
        raise ValueError(
            f"The observed {name!r} also varies along {listed(extra)}, which the grid has not. "
            "Select one with .sel()."
        )


def _trajectories(table: xr.Dataset, gridded: Gridded) -> np.ndarray | float:
    """The position of each row's trajectory among the grid's."""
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


def _one_for_each_step(rows: pd.DataFrame, gridded: Gridded, known: list[Quantity]) -> pd.DataFrame:
    """Reports of one site in one step are not independent: keep the nearest, or their mean."""
    repeated = rows.duplicated(REPORT, keep=False)
    merged = [rows[~repeated]]
    for number, part in rows[repeated].drop_duplicates().groupby("variable"):
        variable = gridded.variables[min(known[number].arguments.values())]
        method, groups = time_method(gridded.ds[variable].attrs), part.groupby(REPORT)
        if (part.groupby([*REPORT, "time"])["level"].nunique() > 1).any():
            raise ValueError(
                f"The observations of {variable!r} are profiles, and the grid has no levels. "
                "Select the level that it stands for."
            )
        if method in EXTREMES_AND_SUMS and (groups["time"].nunique() > 1).any():
            raise ValueError(
                f"The grid's {variable!r} is a {method} over each step, and the observations come "
                "more often. Resample them to the grid's step."
            )
        if method != "mean":
            part = part[part["distance"] == groups["distance"].transform("min")]
        how = dict.fromkeys(DETAILS, "min") | {"value": "mean", "error": "mean"}
        merged.append(part.sort_values("value").groupby(REPORT, as_index=False).agg(how))
    columns = [*REPORT, *DETAILS]
    return pd.concat([part[columns] for part in merged]).sort_values(REPORT, ignore_index=True)

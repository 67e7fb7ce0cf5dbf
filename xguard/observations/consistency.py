"""Refuse a source that contradicts itself or the grid as a whole, before it can mislead."""

from collections.abc import Collection, Hashable

import numpy as np
import pandas as pd
import xarray as xr

from xguard.grid.intervals import require_no_running_total
from xguard.grid.variables import is_rain
from xguard.observations.operator import operator_terms
from xguard.observations.table import ObservationTable
from xguard.transform import StateTransform

SAMPLED_TIMES = 40  # A test looks at about this many times.
CLASHING = 0.05  # More than this share of clashing rows is no longer a few corrections.
FEWEST_STEPS, FEWEST_WET_STEPS, FEWEST_WET = 8, 4, 3
# Reports are misdated if another step leaves less than this share of the squared difference.
BETTER_FIT = 0.4
# Amounts are in other units beyond these ratios to the climate's. Where a source states none,
# tenths are likelier than not from √10 on. Units that it does state get the benefit of the doubt.
UNSTATED_RATIOS, STATED_RATIOS = (1 / 12, 10**0.5), (1 / 100, 20.0)


def require_distinct_rows(part: xr.Dataset, name: Hashable, keys: Collection[Hashable]) -> None:
    """Refuse rows of one place and time whose values differ, if another column tells them apart.

    `keys` are the variables that say where and when a row is.
    """
    dims = part[name].dims
    alike = {n: v for n, v in part.variables.items() if v.dims == dims and n != name}
    labels = [
        n for n, v in alike.items() if n not in keys and n not in dims and v.dtype.kind in "Oiuf"
    ]
    if len(dims) != 1 or "time" not in alike or not labels:
        return
    times = alike["time"].values
    sampled = pd.Series(times).isin(times[:: 1 + len(times) // SAMPLED_TIMES]).to_numpy()
    rows = pd.DataFrame({n: v.values[sampled] for n, v in (alike | {name: part[name]}).items()})
    rows = rows[rows[name].notna()]
    report = rows.groupby([n for n in alike if n in keys], dropna=False).ngroup()

    def clashing(*groups: pd.Series) -> float:
        return float(
            (rows[name].groupby(list(groups), dropna=False).transform("nunique") > 1).mean()
        )

    if not (share := clashing(report)) > CLASHING:
        return
    # Another measurement also differs between such rows, but does not sort them into a few kinds.
    kinds = [n for n in labels if rows[n].dtype.kind != "f" or (rows[n].dropna() % 1 == 0).all()]
    telling = [
        n
        for n in kinds
        if rows[n].nunique() < len(rows) / 2 and clashing(report, rows[n]) < share / 2
    ]
    if telling:
        column = min(telling, key=lambda n: rows[n].nunique())
        raise ValueError(
            f"Rows of one place and time have different values of {name!r}, and differ in the "
            f"column {column!r}. Select the rows that you want, or say what that column is, as in "
            f"columns={{'variable': {column!r}}} or columns={{'station': {column!r}}}. To average "
            "such rows, drop the column."
        )


def require_amounts_in_step(table: ObservationTable, transform: StateTransform) -> None:
    """Refuse gauges that report a running total."""
    gridded = transform.gridded
    for number in (i for i, name in enumerate(gridded.variables) if is_rain(gridded.ds[name])):
        rows = table.rows[table["variable"] == number].head(10**5)
        rows = rows.sort_values(["step", "offset"], kind="stable")
        before = rows.groupby(["trajectory", "row", "column", "station"], observed=True)[
            "value"
        ].shift()
        what = f"The observed {gridded.variables[number]!r}"
        require_no_running_total(before.to_numpy(), rows["value"].to_numpy(), what)


def require_like_amounts(rows: pd.DataFrame, transform: StateTransform, *, stated: bool) -> None:
    """Refuse one source of a skewed variable, if its amounts are unlike the climate's.

    Most such values are near zero in any units, so only those above it are compared.
    """
    variable, lower = rows["variable"].to_numpy(), transform.bounds[0, rows["variable"].iloc[0]]
    draws = rows["climate_mean"] + rows["climate_std"] * np.random.default_rng(0).normal(
        size=len(rows)
    )
    usual = transform.inverse(draws.to_numpy(), variable) - lower
    wet = (rows["value"] - lower)[rows["value"] > lower].groupby(rows["step"])
    amounts = wet.median()[wet.size() >= FEWEST_WET]
    if len(amounts) < FEWEST_WET_STEPS or (usual > 0).sum() < FEWEST_STEPS:
        return
    ratio = amounts.median() / np.median(usual[usual > 0])
    # A gauge has fewer and heavier showers than a cell has, so the total must be too large as well.
    total = (rows["value"] - lower).clip(0, 10 * amounts.max()).mean() / usual.mean()
    low, high = STATED_RATIOS if stated else UNSTATED_RATIOS
    if ratio < low or min(ratio, total) > high:
        name = transform.gridded.variables[variable[0]]
        remedy = "Check their 'units'" if stated else "State their units, as in 'pr (0.1 mm)'"
        raise ValueError(
            f"The observed amounts of {name!r} are typically {ratio:.2g} times those of the "
            f"grid's climate, in {transform.gridded.units(name)}. {remedy}. If they are right, "
            "give qc=False."
        )


def require_on_time(table: ObservationTable, transform: StateTransform, usable: np.ndarray) -> None:
    """Refuse reports that follow the grid much better one step earlier or later."""
    steps = table["step"]
    met = np.isin(steps - 1, usable) & np.isin(steps + 1, usable) & table.linear
    chosen = np.unique(steps[met & np.isfinite(table["first_guess"])])
    if len(chosen) < FEWEST_STEPS:
        return
    table = table.where(met & np.isin(steps, chosen[:: 1 + len(chosen) // SAMPLED_TIMES]))
    rows, gridded = table.rows, transform.gridded
    entries = np.repeat(np.arange(len(rows)), np.diff(table.operator.indptr))
    members = 1 if gridded.members is None else len(gridded.members)
    misfits = {0: rows["value"] - rows["first_guess"]}
    for shift in (-1, 1):
        moved = rows.assign(step=rows["step"] + shift)
        terms = operator_terms(
            moved, table.operator, transform.frames, gridded.size, steps=usable, cost=members
        )
        misfits[shift] = rows["value"] - np.bincount(entries, terms, len(rows))
    both = pd.DataFrame(misfits).dropna()
    both -= both.groupby(rows["site"]).transform("mean")
    for number, own in (both**2).groupby(rows["variable"]):
        errors = own.mean()
        by_step = own.groupby(rows["step"]).mean()
        shift = errors.idxmin()
        steady = len(by_step) >= FEWEST_STEPS and (by_step[shift] <= by_step[0]).mean() > 0.75
        if steady and errors[shift] < BETTER_FIT * errors[0]:
            raise ValueError(
                f"The observations of {gridded.variables[number]!r} fit the grid much better one "
                f"step {'earlier' if shift < 0 else 'later'}, as when totals bear the end of their "
                "time. Shift their times, or give each its interval as time_lower and time_upper. "
                "If they are right, give qc=False."
            )

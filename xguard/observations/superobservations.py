"""Thinning and superobservations: merge the reports of a site in a step, and those in a cell."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from xguard.grid.gridded import Gridded
from xguard.grid.variables import is_restless
from xguard.observations.outliers import outlying, stuck
from xguard.observations.pairing import EXTREMES
from xguard.observations.table import CORNER, PLACE, SITE, SIZES, ObservationTable, QCFlags, Status

# Reports must cover this share of a step, by what a frame stands for.
LEAST_COVERED = {"mean": 0.5, "sum": 0.75, "minimum": 0.75, "maximum": 0.75}
REGULAR_REPORTS = 4  # With this many in a step, a station's mean is plainly not its nearest report.
# Reports in one cell share this much of their error variance, unless better is known.
SHARED_IN_A_CELL = 0.5


def one_for_each_step(
    table: ObservationTable, gridded: Gridded, *, checked: bool, causal: bool = False
) -> ObservationTable:
    """Keep a site's nearest report to an instant, and for an interval its mean or extreme.

    The rows get a `site` number, and an order that their sources do not affect.
    """
    rows, flags, known = table.rows, table.flags, table.quantities
    site = rows.groupby([*SITE, *CORNER], observed=True).ngroup()
    rows = rows.assign(site=site.astype(np.int32))
    keys = ["trajectory", "step", "site", "offset", "level", "value", "error"]
    rows = rows.iloc[np.lexsort([rows[key].to_numpy() for key in keys[::-1]])]
    rows = flags.without(rows, _repeats(rows, keys[:-1]), Status.DUPLICATED)
    if (profiles := _repeats(rows, keys[:4]) & ~_repeats(rows, keys[:5])).any():
        raise ValueError(
            f"The observations of {rows['quantity'].iloc[profiles.argmax()]!r} are profiles, and "
            "the grid has no levels. Select the level that it stands for."
        )
    if checked:
        restless = [i for i, name in enumerate(gridded.variables) if is_restless(gridded.ds[name])]
        rows = flags.without(
            rows, stuck(rows, rows["variable"].isin(restless), causal=causal), Status.STUCK
        )
    if not (repeated := _repeats(rows, keys[:3])).any():
        return replace(table, rows=rows)

    rows = rows.assign(group=np.cumsum(~repeated))
    frequent = rows["site"].isin(rows["site"][repeated])
    parts = [rows[~frequent]]
    for number, own in rows[frequent].groupby("variable"):
        name = gridded.variables[known[number].first_variable]
        interval = gridded.interval(name)
        unsure = interval.method is None and not interval.instant
        if unsure and own.groupby("group")["offset"].nunique().median() >= REGULAR_REPORTS:
            raise ValueError(
                f"Stations report several times in each step of the grid, whose {name!r} does not "
                "say whether it holds means or instants. Say so, as with "
                f"ds[{name!r}].attrs['cell_methods'] = 'time: mean', or 'time: point'."
            )
        parts.append(_merged(own, flags, interval.method, checked))
    return replace(table, rows=pd.concat(parts).sort_values("group").drop(columns="group"))


def _repeats(rows: pd.DataFrame, keys: list[str]) -> np.ndarray:
    """Return whether each row has the `keys` of the one before."""
    same = np.ones(len(rows), bool)
    for key in keys:
        values = rows[key].to_numpy()
        same[1:] &= values[1:] == values[:-1]
    same[:1] = False
    return same


def _merged(rows: pd.DataFrame, flags: QCFlags, method: str | None, checked: bool) -> pd.DataFrame:
    if method in (None, "point"):
        distance = rows["offset"].abs()
        further = distance > distance.groupby(rows["group"]).transform("min")
        rows = flags.without(rows, further.to_numpy(), Status.NOT_NEAREST_TO_A_STEP)
    else:
        if checked:
            wild = outlying(rows, rows["value"], rows["group"].to_numpy())
            rows = flags.without(rows, wild, Status.FAR_FROM_THEIR_NEIGHBOURS)
        short = _coverage(rows) < LEAST_COVERED.get(method, 0.5)
        rows = flags.without(rows, short, Status.COVERING_TOO_LITTLE_OF_A_STEP)
    groups, merged = rows.groupby("group"), rows.drop_duplicates("group").copy()
    flags.merge(rows.index, merged.index[groups.ngroup()])
    merged["value"] = groups["value"].agg(method[:3] if method in EXTREMES else "mean").to_numpy()
    for key in ("error", "offset"):
        merged[key] = groups[key].mean().to_numpy()
    return merged


def _coverage(rows: pd.DataFrame) -> np.ndarray:
    """Return the share of its step that each row's group fills, at the pace of its site."""
    gaps = rows.groupby("group")["offset"].diff()
    pace = gaps.where(gaps > 0).groupby(rows["site"]).transform("median").fillna(1)
    count = rows.groupby("group")["offset"].transform("nunique")
    usual = count.groupby(rows["site"]).transform("median")  # Some stations never report at night.
    return np.maximum(count * pace, count / usual * (usual * pace >= 0.4)).to_numpy() + 1e-3


def cells_of(rows: pd.DataFrame, apart: np.ndarray) -> np.ndarray:
    """Number each step, cell and kind of report. Rows that stay `apart` get their own number.

    Numbers rise in the order of their first rows.
    """
    keys = rows[["trajectory", "step", "variable", *SIZES, "duration"]].assign(
        **{axis: np.floor(rows[axis] + 0.5) for axis in (*PLACE, "layer")},
        estimated=rows["variance"].isna(),
        apart=np.where(apart, np.arange(len(rows)), -1),
    )
    return keys.groupby(list(keys), sort=False).ngroup().to_numpy()


def cell_means(cell: np.ndarray, variance: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the matrix that averages each `cell`'s reports, and the averages' error variance.

    What the grid cannot resolve is much the same for all of them, so only part averages out.
    """
    weight = np.where(np.isnan(variance), 1, 1 / variance)
    weight /= np.bincount(cell, weight)[cell]
    own, shared = np.bincount(cell, weight**2 * variance), np.bincount(cell, weight * variance**0.5)
    means = sparse.csr_array((weight, (cell, np.arange(len(cell)))), (len(own), len(cell)))
    return means, (1 - SHARED_IN_A_CELL) * own + SHARED_IN_A_CELL * shared**2


def with_superobs(table: ObservationTable, *, qc: bool) -> ObservationTable:
    """Assign each row to a superobservation, after rejecting the outliers of crowded cells."""
    cell = cells_of(table.rows, apart=table["characterised"])
    if qc:
        crowded, wild = np.bincount(cell)[cell] > 2, np.zeros(len(table), bool)
        own = table.rows[crowded]
        wild[crowded] = outlying(own, own["anomaly"] - own["bias"], cell[crowded])
        table = table.rejecting(wild, Status.FAR_FROM_THEIR_NEIGHBOURS)
        cell = pd.factorize(cell[~wild])[0]
    return table.assign(superob=cell)

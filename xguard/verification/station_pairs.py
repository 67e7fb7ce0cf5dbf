"""Pair an ensemble with observations, at their times and places."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from xguard.observations.bias_table import BiasTable, from_table
from xguard.observations.feedback import places
from xguard.observations.footprint import averaging, steps_back
from xguard.observations.ingest import ingest
from xguard.observations.io.sources import Source
from xguard.observations.qc import quality_controlled
from xguard.observations.superobservations import one_for_each_step
from xguard.observations.table import PLACE, ObservationTable, Status
from xguard.verification.ensemble import LEAD, START, ScoredEnsemble
from xguard.verification.grid_pairs import on_the_grid


def station_pairs(
    ensemble: ScoredEnsemble,
    obs: Source | Sequence[Source],
    bias: BiasTable | None,
    regions: Mapping[Hashable, xr.DataArray],
    *,
    qc: bool = True,
    **reading: Any,
) -> tuple[dict[Hashable, xr.Dataset], dict[str, str]]:
    """Return each variable's pairs, as `score_pairs` takes them, and lines for the summary."""
    gridded = ensemble.gridded
    table = _checked(ingest(gridded, obs, keep_places=True, **reading), ensemble, qc)
    rows, flags, known, reports = table.rows, table.flags, table.quantities, table.reports
    if turning := [
        known[i].name for i in np.unique(table["variable"]) if known[i].name in gridded.turns
    ]:
        raise ValueError(
            f"The direction {turning[0]!r} is scored only against a field on the grid. Drop it "
            "from the observations."
        )
    details = {"pairing": ", ".join(reports.pairing)}
    if isinstance(bias, str) and bias == "station":
        raise ValueError(
            "bias='station' would learn from the ensemble, and so hide its errors. Leave bias= "
            "out, or give bias=record.guard.learn_bias(obs)."
        )
    if bias is None:
        details["bias"] = (
            "none removed; for the stations' own, give bias=record.guard.learn_bias(obs)"
        )
    else:
        rows, count = _debiased(rows, ensemble, bias)
        details["bias"] = f"removed at {count} stations by the table"

    domain = ensemble.transform.observable if ensemble.transform else np.ones(gridded.size, bool)
    operator = averaging(rows, known, gridded, domain)
    row, frame = _meetings(rows, operator, ensemble)
    flags.mark(rows.index.difference(rows.index[row]), Status.OUTSIDE_THE_PERIOD)
    details["observations"] = flags.counted()
    if not len(row):
        raise ValueError(
            f"No observation meets the ensemble ({flags.others}). Check their times and places."
        )
    labels, pairs = places(reports), {}
    for number in np.unique(rows["variable"].to_numpy()[row]):
        own = rows["variable"].to_numpy()[row] == number
        met = rows.iloc[row[own]]
        pair = _paired(ensemble, rows, met, operator[row[own]], frame[own])

        for name in ("station", "lat", "lon"):
            if name in labels.variables:
                pair.coords[name] = "pair", labels[name].values[met.index]
        for label, region in regions.items():
            pair.coords[label] = "pair", _region_of(met, region, ensemble)
        pairs[gridded.variables[number]] = pair
    return pairs, details


def _checked(table: ObservationTable, ensemble: ScoredEnsemble, qc: bool) -> ObservationTable:
    """Keep one row for each site and step, at the frames and their starts, with its `truth`."""
    wanted = np.union1d(ensemble.steps, [] if ensemble.starts is None else ensemble.starts)
    table = table.assign(truth_error=table["error"])
    table = table.rejecting(~np.isin(table["step"], wanted), Status.OUTSIDE_THE_PERIOD)
    if ensemble.transform and len(table):
        table = quality_controlled(table, ensemble.transform, qc=qc)
        return table.assign(truth=table["measured"])
    table = one_for_each_step(table, ensemble.gridded, checked=False)
    return table.assign(truth=table["value"])


def _debiased(
    rows: pd.DataFrame, ensemble: ScoredEnsemble, table: BiasTable
) -> tuple[pd.DataFrame, int]:
    transform, gridded = ensemble.transform, ensemble.gridded
    saved = from_table(
        table,
        gridded,
        transform.powers if transform else dict.fromkeys(map(str, gridded.variables), 1.0),
    )
    site = saved.find(rows)
    bias, variance = saved.biases.at(rows, site, gridded.clock)
    low = rows["value"].to_numpy() - np.nan_to_num(bias)
    high, variable = low + np.sqrt(variance), rows["variable"].to_numpy()
    if transform:  # The table holds for values after the anamorphosis.
        skewed = rows["power"].to_numpy() < 1
        low, high = (np.where(skewed, transform.inverse(v, variable), v) for v in (low, high))
    noise = rows["truth_error"].where(rows["truth_error"].notna(), high - low)
    return rows.assign(truth=low, truth_error=noise), len(np.unique(site[site >= 0]))


def _meetings(
    rows: pd.DataFrame, operator: sparse.csr_array, ensemble: ScoredEnsemble
) -> tuple[np.ndarray, np.ndarray]:
    """Match each row with each frame at its step, if the frames that a mean covers come before."""
    frames = pd.DataFrame({"step": ensemble.steps, "frame": np.arange(len(ensemble.steps))})
    present = np.flatnonzero(np.diff(operator.indptr))
    met = pd.DataFrame({"step": rows["step"].to_numpy()[present], "row": present}).merge(frames)
    row, frame = met["row"].to_numpy(), met["frame"].to_numpy()
    if not len(row):
        return row, frame
    back = steps_back(operator[row], ensemble.gridded.size)
    first = (frame - back).clip(0)
    whole = ensemble.steps[frame] - ensemble.steps[first] == back
    if ensemble.starts is not None:
        whole &= ensemble.starts[frame] == ensemble.starts[first]
    return row[whole], frame[whole]


def _paired(
    ensemble: ScoredEnsemble,
    rows: pd.DataFrame,
    met: pd.DataFrame,
    operator: sparse.csr_array,
    frame: np.ndarray,
) -> xr.Dataset:
    counts = np.diff(operator.indptr)[:, None]
    slots = np.arange(counts.max())
    entry = operator.indptr[:-1, None] + np.minimum(slots, counts - 1)
    back, element = np.divmod(operator.indices[entry], ensemble.gridded.size)
    index = {
        "trajectory": xr.Variable("pair", met["trajectory"].to_numpy()),
        "frame": xr.Variable(("pair", "term"), frame[:, None] - back),
        "element": xr.Variable(("pair", "term"), element),
    }
    weights = xr.Variable(("pair", "term"), operator.data[entry] * (slots < counts))

    def seen(values: Any, *dims: str) -> xr.Variable:
        """Interpolate `values`, with weights renormalised over the cells that have any."""
        terms = xr.Variable((*dims, "frame", "element"), values).isel(index, missing_dims="ignore")
        inside = (terms.notnull() * weights).sum("term")
        return (terms * weights).sum("term") / inside.where(inside > 0.1)

    truth, site = met["truth"], [met["trajectory"], met["site"]]
    pair = xr.Dataset(
        {
            "members": seen(ensemble.states, "realization", "trajectory"),
            "truth": ("pair", truth.to_numpy(float)),
            "error": ("pair", met["truth_error"].fillna(0).to_numpy(float)),
            "weight": 1.0,
        }
    )
    own_mean = "pair", truth.groupby(site).transform("mean").to_numpy()
    pair["climate"] = own_mean if ensemble.climate is None else seen(ensemble.climate)

    if ensemble.starts is not None:
        values = rows.set_index(["trajectory", "site", "step"])["truth"]
        earlier = pd.MultiIndex.from_arrays([*site, ensemble.starts[frame]])
        pair["persistence"] = "pair", values.reindex(earlier).to_numpy(float)
    if ensemble.trained is not None:
        pair["trained"] = "pair", ensemble.trained[frame]
    for name in (ensemble.gridded.axes.time, LEAD, START):
        if name in ensemble.frames.coords:
            pair.coords[name] = "pair", ensemble.frames[name].values[frame]
    if ensemble.gridded.axes.trajectory:
        pair.coords["trajectory"] = "pair", ensemble.gridded.trajectories[met["trajectory"]]
    return pair


def _region_of(met: pd.DataFrame, region: xr.DataArray, ensemble: ScoredEnsemble) -> np.ndarray:
    """Return the region of the nearest cell."""
    placement, labels = ensemble.gridded.placement, on_the_grid(region, ensemble).variable
    grid = placement.grid
    nearest = np.unravel_index(grid.nearest(met[PLACE].to_numpy(float)), grid.shape)
    cells = {
        dim: xr.Variable("pair", order[index])
        for dim, order, index in zip(placement.dims, placement.order, nearest, strict=True)
    }
    return labels.isel(cells, missing_dims="ignore").values

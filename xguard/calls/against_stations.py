"""An ensemble beside observations, at their times and places."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from xguard.calls.against_grid import on_the_grid
from xguard.calls.checking import checked
from xguard.calls.feedback import places
from xguard.calls.judged import LEAD, START, Judged
from xguard.observations.bias_table import BiasTable, from_table
from xguard.observations.footprint import PLACE, averaging, steps_back
from xguard.observations.merging import one_for_each_step
from xguard.observations.quantities import quantities
from xguard.observations.reading import Source, open_sources
from xguard.observations.reports import Reports, gather
from xguard.observations.tally import Status, Tally

FEWEST_FOR_BIAS = 30  # times; in fewer, a mean departure is mostly the ensemble's own error


def station_pairs(
    judged: Judged,
    obs: Source | Sequence[Source],
    bias: BiasTable | None,
    regions: Mapping[Hashable, xr.DataArray],
    *,
    qc: bool = True,
    **reading: Any,
) -> tuple[dict[Hashable, xr.Dataset], dict[str, str]]:
    """See `scored`. Also gives lines for the summary."""
    gridded, known = judged.gridded, quantities(judged.gridded, None)
    reports = gather(gridded, open_sources(obs), known, keep_tables=True, **reading)
    rows, tally = _screened(judged, reports, qc)
    own_bias = isinstance(bias, str) and bias == "station"
    details = {"pairing": ", ".join(reports.pairing)}
    if bias is not None and not own_bias:
        rows, count = _debiased(rows, judged, bias)
        details["bias"] = f"removed at {count} stations by the table"

    domain = judged.job.domain if judged.job else np.ones(gridded.size, bool)
    operator = averaging(rows, known, gridded, domain)
    row, frame = _meetings(rows, operator, judged)
    tally.mark(rows.index.difference(rows.index[row]), Status.OUTSIDE_THE_PERIOD)
    details["observations"] = f"{tally.used:,} used" + f"; not used: {tally.others}" * bool(
        tally.others
    )
    if not len(row):
        raise ValueError(
            f"No observation meets the ensemble ({tally.others}). Check their times and places."
        )
    labels, pairs, relieved = places(reports), {}, 0
    for number in np.unique(rows["variable"].to_numpy()[row]):
        own = rows["variable"].to_numpy()[row] == number
        met = rows.iloc[row[own]]
        pair = _paired(judged, rows, met, operator[row[own]], frame[own])
        if own_bias:
            pair, count = _less_own_bias(pair, met)
            relieved += count
        for name in ("station", "lat", "lon"):
            if name in labels.variables:
                pair.coords[name] = "pair", labels[name].values[met.index]
        for label, region in regions.items():
            pair.coords[label] = "pair", _region_of(met, region, judged)
        pairs[gridded.variables[number]] = pair
    if own_bias:
        details["bias"] = (
            f"their mean departure from the ensemble removed at {relieved} stations"
            if relieved
            else "none removed, for too few times; give bias=record.guard.learn_bias(obs)"
        )
    return pairs, details


def _screened(judged: Judged, reports: Reports, qc: bool) -> tuple[pd.DataFrame, Tally]:
    """One row for each site and step, at the frames and at their starts, with its `truth`."""
    tally, rows = Tally(reports.rows["status"].to_numpy()), reports.rows
    rows = rows[rows["status"] == Status.USED].assign(noise=rows["error"])
    wanted = np.union1d(judged.steps, [] if judged.starts is None else judged.starts)
    rows = tally.without(rows, ~np.isin(rows["step"], wanted), Status.OUTSIDE_THE_PERIOD)
    if judged.job and len(rows):
        rows = checked(rows, tally, reports.quantities, judged.job, qc=qc)
        return rows.assign(truth=rows["measured"]), tally
    rows = one_for_each_step(rows, tally, judged.gridded, reports.quantities, checked=False)
    return rows.assign(truth=rows["value"]), tally


def _debiased(rows: pd.DataFrame, judged: Judged, table: BiasTable) -> tuple[pd.DataFrame, int]:
    job, gridded = judged.job, judged.gridded
    saved = from_table(
        table, gridded, job.powers if job else dict.fromkeys(map(str, gridded.variables), 1.0)
    )
    site = saved.find(rows)
    bias, variance = saved.habits.at(rows, site, gridded.clock)
    low = rows["value"].to_numpy() - np.nan_to_num(bias)
    high, variable = low + np.sqrt(variance), rows["variable"].to_numpy()
    if job:  # the table is for warped values
        warps = rows["power"].to_numpy() < 1
        low, high = (np.where(warps, job.unwarp(v, variable), v) for v in (low, high))
    noise = rows["noise"].where(rows["noise"].notna(), high - low)
    return rows.assign(truth=low, noise=noise), len(np.unique(site[site >= 0]))


def _meetings(
    rows: pd.DataFrame, operator: sparse.csr_array, judged: Judged
) -> tuple[np.ndarray, np.ndarray]:
    """Each row with each frame at its step, if the frames that a mean covers come just before."""
    frames = pd.DataFrame({"step": judged.steps, "frame": np.arange(len(judged.steps))})
    present = np.flatnonzero(np.diff(operator.indptr))
    met = pd.DataFrame({"step": rows["step"].to_numpy()[present], "row": present}).merge(frames)
    row, frame = met["row"].to_numpy(), met["frame"].to_numpy()
    if not len(row):
        return row, frame
    back = steps_back(operator[row], judged.gridded.size)
    first = (frame - back).clip(0)
    whole = judged.steps[frame] - judged.steps[first] == back
    if judged.starts is not None:
        whole &= judged.starts[frame] == judged.starts[first]
    return row[whole], frame[whole]


def _paired(
    judged: Judged,
    rows: pd.DataFrame,
    met: pd.DataFrame,
    operator: sparse.csr_array,
    frame: np.ndarray,
) -> xr.Dataset:
    counts = np.diff(operator.indptr)[:, None]
    slots = np.arange(counts.max())
    entry = operator.indptr[:-1, None] + np.minimum(slots, counts - 1)
    back, element = np.divmod(operator.indices[entry], judged.gridded.size)
    index = {
        "trajectory": xr.Variable("pair", met["trajectory"].to_numpy()),
        "frame": xr.Variable(("pair", "term"), frame[:, None] - back),
        "element": xr.Variable(("pair", "term"), element),
    }
    weights = xr.Variable(("pair", "term"), operator.data[entry] * (slots < counts))

    def seen(values: Any, *dims: str) -> xr.Variable:
        """Renormalised over the cells that have values."""
        terms = xr.Variable((*dims, "frame", "element"), values).isel(index, missing_dims="ignore")
        inside = (terms.notnull() * weights).sum("term")
        return (terms * weights).sum("term") / inside.where(inside > 0.1)

    truth, site = met["truth"], [met["trajectory"], met["site"]]
    pair = xr.Dataset(
        {
            "members": seen(judged.states, "realization", "trajectory"),
            "truth": ("pair", truth.to_numpy(float)),
            "error": ("pair", met["noise"].fillna(0).to_numpy(float)),
            "weight": 1.0,
        }
    )
    own_mean = "pair", truth.groupby(site).transform("mean").to_numpy()
    pair["climate"] = own_mean if judged.climate is None else seen(judged.climate)
    pair.attrs["own_climate"] = judged.climate is None
    if judged.starts is not None:
        values = rows.set_index(["trajectory", "site", "step"])["truth"]
        earlier = pd.MultiIndex.from_arrays([*site, judged.starts[frame]])
        pair["persistence"] = "pair", values.reindex(earlier).to_numpy(float)
    if judged.trained is not None:
        pair["trained"] = "pair", judged.trained[frame]
    for name in (judged.gridded.axes.time, LEAD, START):
        if name in judged.frames.coords:
            pair.coords[name] = "pair", judged.frames[name].values[frame]
    if judged.gridded.axes.trajectory:
        pair.coords["trajectory"] = "pair", judged.gridded.trajectories[met["trajectory"]]
    return pair


def _less_own_bias(pair: xr.Dataset, met: pd.DataFrame) -> tuple[xr.Dataset, int]:
    site = np.unique(met["site"], return_inverse=True)[1]
    enough = (met["step"].groupby(site).nunique() >= FEWEST_FOR_BIAS) & ~met["on_grid"].groupby(
        site
    ).any()
    if not enough.any():
        return pair, 0

    def site_means(departure: np.ndarray) -> np.ndarray:
        means = pd.Series(departure).groupby(site).mean()
        return means.where(enough, 0).fillna(0).to_numpy()[site]

    departure = pair.truth - pair.members.mean("realization")
    whole = departure.data.rechunk(-1) if departure.chunks else None
    bias = (
        site_means(departure.values) if whole is None else whole.map_blocks(site_means, meta=whole)
    )
    shifted = ["truth", "persistence", *["climate"] * pair.attrs["own_climate"]]
    return pair.assign({n: pair[n] - xr.Variable("pair", bias) for n in shifted if n in pair}), int(
        enough.sum()
    )


def _region_of(met: pd.DataFrame, region: xr.DataArray, judged: Judged) -> np.ndarray:
    """That of the nearest cell."""
    placement, labels = judged.gridded.placement, on_the_grid(region, judged).variable
    cells = {
        dim: xr.Variable("pair", order[met[axis].round().to_numpy(int) % len(order)])
        for dim, order, axis in zip(placement.dims, placement.order, PLACE, strict=False)
    }
    return labels.isel(cells, missing_dims="ignore").values

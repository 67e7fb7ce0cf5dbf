"""What an analysis made of its observations: the summary's lines, and a table of every report."""

from typing import Any

import numpy as np
import xarray as xr

from xguard.calls.evidence import Evidence, Treatment
from xguard.calls.job import Job
from xguard.observations.fields import expected, interpolated
from xguard.observations.reading import joined
from xguard.observations.reports import Reports
from xguard.observations.tally import Status


def count_rejections(evidence: Evidence, verdicts: np.ndarray) -> None:
    """`verdicts` are the sampler's; see `State.verdicts`."""
    rejected = evidence.rows["reading"].isin(verdicts[verdicts[:, 3] > 0, 0].astype(int))
    evidence.comparison.tally.mark(evidence.rows.index[rejected], Status.FAR_FROM_THE_ENSEMBLE)


def summary(
    evidence: Evidence, reports: Reports, job: Job, asked: Treatment, *, judged: bool
) -> dict[str, str]:
    tally, rows = evidence.comparison.tally, evidence.rows
    errors = {
        "given": ~rows["learned"],
        "learned from the overlap with the grid": rows["learned"] & rows["variance"].notna(),
        "estimated from the forecasts' misses": rows["variance"].isna(),
    }
    counts = evidence.comparison.corrections.counts.items()
    biases = ", ".join(f"at {count} stations by {origin}" for origin, count in counts if count)
    pending = asked.qc and not judged and tally.used > 0
    lines = {
        "pairing": ", ".join(reports.pairing),
        "background": _background(evidence, job)
        or ("none" if reports.pairing else "the grid's values are kept"),
        "observations": f"{tally.used:,} used"
        + " unless the ensemble rejects them" * pending
        + f"; not used: {tally.others}" * bool(tally.others),
        "errors": "; ".join(how for how, which in errors.items() if which.any()),
        "bias": f"removed {biases}" * bool(asked.corrects_bias and biases),
    }
    return {label: text for label, text in lines.items() if text}


def _background(evidence: Evidence, job: Job) -> str:
    comparison, cells, parts = evidence.comparison, job.gridded.grid.cells, []
    for number, name in enumerate(job.gridded.variables if evidence.background else ()):
        assert evidence.background is not None
        own, weight = job.gridded.channels[number], comparison.weights[number]
        size = evidence.background.deviation[own.start * cells : own.stop * cells].mean()
        which, mean = np.array([number]), job.mean_of(number)
        size = np.diff(job.unwarp(mean + np.array([0, size]), which.repeat(2)))[0]
        correlation = comparison.correlations.get(number)
        why = "" if correlation is None else f" (correlation {correlation:.2f})"
        if weight == 0:
            parts.append(f"{name} is uncorrelated with the observations{why} and gets no weight")
        elif size:
            shrunk = f" and a weight of {weight:.2f}{why}" * bool(weight < 1)
            parts.append(f"{name} with error {size:.2g}{shrunk}")
    return ", ".join(parts)


def table(
    evidence: Evidence,
    reports: Reports,
    job: Job,
    verdicts: np.ndarray,
    samples: Any,
    steps: np.ndarray,
) -> xr.Dataset:
    """`samples` (members, trajectories, steps, state) are the result."""
    rows, comparison = evidence.rows, evidence.comparison
    variable, reading = rows["variable"].to_numpy(), rows["reading"].to_numpy()
    judged = np.full((reading.max(initial=-1) + 1, 2), np.nan)
    judged[verdicts[:, 0].astype(int)] = verdicts[:, 1:3]
    misfit, estimated = judged[reading].T

    def analysis(wanted: np.ndarray, trajectory: int) -> np.ndarray:
        return job.warp_frames(samples[:, trajectory, np.searchsorted(steps, wanted)]).mean(0)

    members, size = len(samples), job.gridded.size
    terms = interpolated(rows, evidence.operator, analysis, size, steps=steps, cost=members)
    after = expected(rows, evidence.operator, terms, comparison.quantities, job.shape)
    value, anomaly = (rows[key] - rows["bias"] for key in ("value", "anomaly"))
    before = value - misfit - (anomaly - anomaly.groupby(reading).transform("mean")).fillna(0)
    deviation = np.sqrt(rows["variance"].where(rows["variance"].notna(), estimated))
    debiased, high, before, after = (
        job.unwarp(np.asarray(values), variable)
        for values in (value, value + deviation, before, after)
    )
    warped = rows["power"].to_numpy() < 1
    debiased = np.where(warped, debiased, value)
    columns = {
        "bias": rows["measured"].to_numpy() - debiased,
        "error": np.where(warped, high - debiased, deviation),
        "departure_before": debiased - before,
        "departure_after": debiased - after,
    }

    tally, names = comparison.tally, [str(quantity.name) for quantity in reports.quantities]
    row = rows.index.get_indexer(tally.owner)
    variables = {
        "variable": np.array(names, object)[reports.rows["variable"]],
        "value": reports.rows["value"].to_numpy(),
        "status": np.array([status.text for status in Status], object)[tally.status],
        **{name: np.append(values, np.nan)[row] for name, values in columns.items()},
    }
    result = places(reports).assign({name: ("obs", values) for name, values in variables.items()})
    units = {
        job.gridded.units(names[i]) if i < len(job.gridded.variables) else None
        for i in set(reports.rows["variable"])
    }
    if len(units) == 1 and None not in units:
        for name in ("value", *columns):
            result[name].attrs["units"] = next(iter(units))
    return result


def places(reports: Reports) -> xr.Dataset:
    """The time, place and station of each report, as its source gave them."""
    labels = [
        t.drop_vars([n for n in t.variables if n in t.data_vars or str(n)[0] == "_"])
        for t in reports.tables
    ]
    try:
        return joined(labels).drop_attrs(deep=False) if labels else xr.Dataset()
    except ValueError:  # sources in calendars that cannot share a column
        return joined(
            [
                t.assign_coords(
                    {n: t[n].astype(str) for n in t.coords if str(n).startswith("time")}
                )
                for t in labels
            ]
        ).drop_attrs(deep=False)

"""What an analysis made of its observations: the summary's lines, and a table of every report."""

from dataclasses import replace

import numpy as np
import xarray as xr

from xguard.observations.background_error import BackgroundSkill
from xguard.observations.bias_table import to_table
from xguard.observations.io.flattening import joined
from xguard.observations.operator import model_equivalent, operator_terms
from xguard.observations.preprocessing import AnalysisInputs, ObservationSettings
from xguard.observations.stations import StationEstimates
from xguard.observations.table import ObservationTable, Reports, Status
from xguard.transform import StateTransform


def flag_rejections(table: ObservationTable, diagnostics: np.ndarray) -> None:
    """Flag what the filter's buddy check rejected. See `State.diagnostics`."""
    rejected = np.isin(table["superob"], diagnostics[diagnostics[:, 3] > 0, 0].astype(int))
    table.flags.mark(table.rows.index[rejected], Status.FAR_FROM_THE_ENSEMBLE)


def summary_lines(
    inputs: AnalysisInputs, transform: StateTransform, settings: ObservationSettings, *, ran: bool
) -> dict[str, str]:
    """Describe the pairing, the background, and the observations. A lazy call has not `ran`."""
    table, pairing = inputs.table, inputs.table.reports.pairing
    unknown = np.isnan(table["variance"])
    errors = {
        "given": ~table["estimated"],
        "learned from the overlap with the grid": table["estimated"] & ~unknown,
        "estimated from the innovations": unknown,
    }
    counts = inputs.stations.counts.items()
    biases = ", ".join(f"at {count} stations by {source}" for source, count in counts if count)
    pending = settings.qc and not ran and table.flags.used > 0
    lines = {
        "pairing": ", ".join(pairing),
        "background": _background(inputs, transform)
        or ("none" if pairing else "the grid's values are kept"),
        "observations": table.flags.counted(" unless the ensemble rejects them" if pending else ""),
        "errors": "; ".join(how for how, which in errors.items() if which.any()),
        "bias": f"removed {biases}{_sizes(table, transform)}"
        if settings.bias is not None and biases
        else "",
    }
    return {label: text for label, text in lines.items() if text}


def _sizes(table: ObservationTable, transform: StateTransform) -> str:
    """Give the mean and the RMS of the bias that was removed, in each variable's units."""
    variable = table["variable"]
    removed = table["measured"] - transform.inverse(table["value"] - table["bias"], variable)
    removed, text = np.where(table["power"] < 1, removed, table["bias"]), ""
    for number in np.unique(variable[removed != 0]):
        quantity, own = table.quantities[number], removed[variable == number]
        units = "" if quantity.function else transform.gridded.units(quantity.name) or ""
        mean, rms = (f"{size:.2g} {units}".strip() for size in (own.mean(), np.mean(own**2) ** 0.5))
        text += f"; in {quantity.name} its mean is {mean} and its RMS {rms}"
    return text


def _background(inputs: AnalysisInputs, transform: StateTransform) -> str:
    if (background := inputs.backgrounds[max(inputs.backgrounds)]) is None:
        return ""
    gridded, parts = transform.gridded, []
    for number, name in enumerate(gridded.variables):
        own, weight = gridded.channels[number], inputs.skill.weights[number]
        size = background.deviation.reshape(transform.shape)[own].mean()
        ends = transform.mean_of(number) + np.array([0, size])
        size = np.diff(transform.inverse(ends, np.full(2, number)))[0]
        correlation = inputs.skill.correlations.get(number)
        why = "" if correlation is None else f" (correlation {correlation:.2f})"
        if weight == 0:
            parts.append(f"{name} is uncorrelated with the observations{why} and gets no weight")
        elif size:
            shrunk = f" and a weight of {weight:.2f}{why}" if weight < 1 else ""
            parts.append(f"{name} with error {size:.2g}{shrunk}")
    return ", ".join(parts)


def feedback_table(
    table: ObservationTable,
    transform: StateTransform,
    diagnostics: np.ndarray,
    samples: np.ndarray,
    steps: np.ndarray,
) -> xr.Dataset:
    """Tabulate every report. `samples` (members, trajectories, steps, state) are the result."""
    rows, gridded, reports = table.rows, transform.gridded, table.reports
    variable, superob = table["variable"], table["superob"]
    of_superobs = np.full((superob.max(initial=-1) + 1, 2), np.nan)
    of_superobs[diagnostics[:, 0].astype(int)] = diagnostics[:, 1:3]
    innovation, estimated = of_superobs[superob].T

    def analysis(wanted: np.ndarray, trajectory: int) -> np.ndarray:
        frames = samples[:, trajectory, np.searchsorted(steps, wanted)]
        return transform.forward_frames(frames).mean(0)

    terms = operator_terms(
        rows, table.operator, analysis, gridded.size, steps=steps, cost=len(samples)
    )
    after = model_equivalent(rows, table.operator, terms, table.quantities, transform.shape)
    value, anomaly = (rows[key] - rows["bias"] for key in ("value", "anomaly"))
    before = value - innovation - (anomaly - anomaly.groupby(superob).transform("mean")).fillna(0)
    deviation = np.sqrt(rows["variance"].where(rows["variance"].notna(), estimated))
    debiased, high, before, after = (
        transform.inverse(np.asarray(values), variable)
        for values in (value, value + deviation, before, after)
    )
    skewed = table["power"] < 1
    debiased = np.where(skewed, debiased, value)
    columns = {
        "bias": table["measured"] - debiased,
        "error": np.where(skewed, high - debiased, deviation),
        "departure_before": debiased - before,
        "departure_after": debiased - after,
    }

    names = [str(quantity.name) for quantity in table.quantities]
    row = rows.index.get_indexer(table.flags.owner)
    variables = {
        "variable": np.array(names, object)[reports.variable],
        "value": reports.value,
        "status": np.array([status.text for status in Status], object)[table.flags.status],
        **{name: np.append(values, np.nan)[row] for name, values in columns.items()},
    }
    result = places(reports).assign({name: ("obs", values) for name, values in variables.items()})
    units = {
        gridded.units(names[i])
        if i < len(gridded.variables) and names[i] not in gridded.turns
        else None
        for i in np.unique(reports.variable)
    }
    if len(units) == 1 and None not in units:
        for name in ("value", *columns):
            result[name].attrs["units"] = next(iter(units))
    return result


def places(reports: Reports) -> xr.Dataset:
    """Return the time, place and station of each report, as its source gave them."""
    labels = [
        t.drop_vars([n for n in t.variables if n in t.data_vars or str(n)[0] == "_"])
        for t in reports.places
    ]
    try:
        return joined(labels).drop_attrs(deep=False) if labels else xr.Dataset()
    except ValueError:  # The sources are in calendars that cannot share a column.
        return joined(
            [
                t.assign_coords(
                    {n: t[n].astype(str) for n in t.coords if str(n).startswith("time")}
                )
                for t in labels
            ]
        ).drop_attrs(deep=False)


def bias_table_of(
    table: ObservationTable,
    stations: StationEstimates,
    skill: BackgroundSkill,
    transform: StateTransform,
) -> xr.Dataset:
    """Tabulate the stations' biases and errors, for `learn_bias`."""
    gridded, biases = transform.gridded, stations.biases
    # Departures from a poor grid are not the stations' errors.
    poor = [str(name) for name, w in zip(gridded.variables, skill.weights, strict=True) if w < 1]
    biases = replace(
        biases, noise=np.where(biases.sites["quantity"].isin(poor), np.nan, biases.noise)
    )
    site = biases.find(table.rows)
    reported = table.rows.index[site >= 0][np.unique(site[site >= 0], return_index=True)[1]]
    labels = places(table.reports).isel(obs=reported).reset_coords()
    labels = labels.drop_vars(
        [n for n in labels if n == "station" or str(n).startswith(("time", "traj"))]
    )
    power = transform.power(np.arange(len(table.quantities)))
    units = {
        str(q.name): ("" if q.function else gridded.units(q.name) or "", power[i])
        for i, q in enumerate(table.quantities)
    }
    return to_table(biases, stations.statistics.representativeness, labels, units)

"""Quality control that needs no ensemble: against the climate, and against similar reports."""

import math

import numpy as np
import pandas as pd

from xguard.grid.variables import is_air_temperature
from xguard.observations.consistency import require_amounts_in_step, require_like_amounts
from xguard.observations.footprint import averaging
from xguard.observations.operator import model_equivalent, operator_terms
from xguard.observations.superobservations import one_for_each_step
from xguard.observations.table import ObservationTable, Status
from xguard.observations.timing import ROWS_AT_ONCE
from xguard.transform import FAR, TERRAIN, StateTransform

GROSS = 10.0  # The range check rejects what is this many standard deviations from the climate.
FEWEST_FOR_UNITS, FEWEST_FOR_FACTOR = 5, 30
# The limits are this much wider for a function, or for a skewed variable such as rain.
HEAVY_TAILS = 2.0


def quality_controlled(
    table: ObservationTable, transform: StateTransform, *, qc: bool, until: float = math.inf
) -> ObservationTable:
    """Keep one plausible value for each site and step, and apply the anamorphosis to it.

    Without `qc`, only what cannot be used at all is rejected. No limit is learned from a report
    after the step `until`.
    """
    table = _beside_climate(table, transform, until)
    table = table.rejecting(np.isnan(table["climate_std"]), Status.OUTSIDE_THE_DOMAIN)
    wild, rows, linear = ~np.isfinite(table["value"]), table.rows, table.linear
    for source, own in rows.groupby("source").indices.items() if qc else ():
        if linear[own[0]]:
            part = rows if len(own) == len(rows) else rows.iloc[own]
            wild[own] |= _implausible(part, transform, until)
            if part["power"].iloc[0] < 1 and transform.model.prior.has_climate:
                require_like_amounts(part, transform, stated=source not in table.reports.unitless)
    if qc:
        require_amounts_in_step(table, transform)
    table = table.rejecting(wild, Status.FAR_FROM_THE_CLIMATE)
    table = one_for_each_step(table, transform.gridded, checked=qc, causal=until < math.inf)
    measured, error = (table[name].astype(float, copy=False) for name in ("value", "error"))
    value = transform.forward(measured, table["variable"])
    return table.assign(
        measured=measured,
        value=value,
        error=transform.forward_error(measured, error, table["variable"]),
        anomaly=value - table["climate_mean"],
        tolerance=table["tolerance"] if qc else np.inf,
    )


def _beside_climate(
    table: ObservationTable, transform: StateTransform, until: float
) -> ObservationTable:
    """Add the climate's mean, and its standard deviation, which is NaN outside the domain."""
    gridded, deviation = transform.gridded, transform.climatology.deviation[0].numpy()
    mean, std = np.empty(len(table)), np.empty(len(table), np.float32)
    for start in range(0, len(table), ROWS_AT_ONCE):
        block = table.rows.iloc[own := slice(start, start + ROWS_AT_ONCE)]
        operator = averaging(block, table.quantities, gridded, transform.observable)
        terms = operator_terms(block, operator, transform.climate, gridded.size)
        mean[own] = model_equivalent(block, operator, terms, table.quantities, transform.shape)
        sizes = operator @ np.resize(deviation, operator.shape[1])
        std[own] = np.where(np.diff(operator.indptr) > 0, sizes, np.nan)
    variable = table["variable"]
    for number in (i for i, quantity in enumerate(table.quantities) if quantity.function):
        if (own := (variable == number) & ~np.isnan(std)).any():
            early = own & (table["step"] <= max(until, table["step"][own].min()))
            std[own] = np.subtract(*np.percentile(table["value"][early], [84, 16])) / 2
    power = transform.power(variable).astype(np.float32)
    tolerance = np.where((power < 1) | ~table.linear, np.float32(HEAVY_TAILS), np.float32(1))
    return table.assign(climate_mean=mean, climate_std=std, power=power, tolerance=tolerance)


def far_from_climate(rows: pd.DataFrame, allowance: float, until: float) -> np.ndarray:
    """Apply the range check to one variable from one source, with an `allowance` for bias."""
    anomaly, noise = rows["anomaly"].to_numpy(), np.nan_to_num(rows["error"].to_numpy(float))
    climate_std = np.maximum(
        rows["climate_std"], np.sqrt(np.mean(rows["climate_std"] ** 2))
    ).to_numpy()
    limit = GROSS * rows["tolerance"].to_numpy() * np.hypot(climate_std, noise) + allowance
    early = rows["step"].to_numpy() <= max(until, rows["step"].min())
    near = early & (np.abs(anomaly) < 100 * limit)
    if early.sum() >= FEWEST_FOR_UNITS and 2 * near.sum() > early.sum():
        typical = np.quantile(np.abs(anomaly[near]), 0.4)  # Stations may be far noisier than cells.
        limit = np.maximum(limit, GROSS * typical)
    return ~(np.abs(anomaly) <= limit)


def units_fault(rows: pd.DataFrame, extent: float, allowance: float) -> str | None:
    """Say how most reports of one variable from one source are off, if they are.

    `extent` is the standard deviation of the grid's values over all places and seasons.
    """
    values, counts = np.unique(
        rows["value"].to_numpy()[:: 1 + len(rows) // 10**5], return_counts=True
    )
    # One value that is very common is a dry day, or a mark for missing.
    if len(values) > 1 and counts.max() > 0.2 * counts.sum():
        rows = rows[rows["value"] != values[counts.argmax()]]
    if len(rows) < FEWEST_FOR_UNITS:
        return None
    anomaly, climate_mean = rows["anomaly"], rows["value"] - rows["anomaly"]
    noise, climate_std = (
        np.nan_to_num(rows["error"].median()),
        np.sqrt(np.mean(rows["climate_std"] ** 2)),
    )
    limit = max(allowance, 4 * climate_std) if allowance else FAR * extent
    off = anomaly.abs() > np.hypot(limit, 4 * noise)
    if off.mean() > 0.5:
        return "far from"
    # Values may also vary, but far less than the grid's.
    spread = rows["value"].std() / np.hypot(climate_std, climate_mean.std())
    flat = len(rows) >= FEWEST_FOR_FACTOR and rows["step"].nunique() > 5 and spread > 0
    return "far smaller than" if flat and spread ** (1 / rows["power"].iloc[0]) < 0.01 else None


def _implausible(rows: pd.DataFrame, transform: StateTransform, until: float) -> np.ndarray:
    """Find the impossible values of one variable from one source. If most are, blame the units."""
    number, measured = int(rows["variable"].iloc[0]), rows["value"].to_numpy()
    variable, name = rows["variable"].to_numpy(), transform.gridded.variables[number]
    value = transform.forward(measured, variable)
    error = transform.forward_error(measured, rows["error"].to_numpy(float), variable)
    rows = rows.assign(value=value, error=error, anomaly=value - rows["climate_mean"])

    extent = transform.extent(transform.gridded.channels[number])
    allowance = (
        transform.kelvin(number) * TERRAIN
        if is_air_temperature(transform.gridded.ds[name])
        else 0.0
    )
    # A state without a climate says how large the values are only for a while.
    known = transform.model.prior.has_climate
    near = rows if known else rows[rows["step"] == rows["step"].min()]
    if extent and (fault := units_fault(near, extent, allowance)):
        typical = transform.inverse(np.array([rows["climate_mean"].median()]), variable[:1])[0]
        raise ValueError(
            f"Most observations of {name!r} are {fault} the grid's values: their median is "
            f"{np.median(measured):.4g} {transform.gridded.units(name) or ''} once converted, "
            f"where the grid's climate has {typical:.4g}. Check their 'units' attribute, as for "
            "kelvin labelled Celsius. If they are right, give qc=False."
        )
    lower, upper, _ = transform.bounds[:, number]
    slack = 3 * np.nan_to_num(rows["error"]) + transform.inverse(
        rows["climate_std"].to_numpy(float), variable
    )
    beyond = (measured < lower - 3 * np.abs(slack)) | (measured > upper + 3 * np.abs(slack))
    return (far_from_climate(rows, allowance, until) & known) | beyond

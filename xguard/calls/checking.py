"""From reports to one plausible value for each site and step, in the prior's terms."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from xguard.calls.job import Job
from xguard.labels.variables import is_air_temperature
from xguard.observations.fields import expected, interpolated
from xguard.observations.footprint import averaging
from xguard.observations.merging import one_for_each_step
from xguard.observations.quantities import Quantity
from xguard.observations.screening import TERRAIN, far_from_climate, units_fault
from xguard.observations.tally import Status, Tally
from xguard.observations.timing import BLOCK

HEAVY_TAILS = 2.0  # how much wider the limits are for a function, or a warped variable such as rain


def checked(
    rows: pd.DataFrame, tally: Tally, known: Sequence[Quantity], job: Job, *, qc: bool
) -> pd.DataFrame:
    """Their `value` and `error` are warped as the prior's are, and `measured` is as it came.

    They also get the columns that `screening` describes.
    """
    rows = _beside_climate(rows, known, job)
    rows = tally.without(rows, np.isnan(rows["climate"].to_numpy()), Status.OUTSIDE_THE_DOMAIN)
    wild = ~np.isfinite(rows["value"].to_numpy())
    for own in rows.groupby("source").indices.values() if qc else ():
        if not known[rows["variable"].iloc[own[0]]].function:
            wild[own] |= _implausible(rows if len(own) == len(rows) else rows.iloc[own], job)
    rows = tally.without(rows, wild, Status.FAR_FROM_THE_CLIMATE)

    rows = one_for_each_step(rows, tally, job.gridded, list(known), checked=qc)
    measured, error = rows["value"].to_numpy(float), rows["error"].to_numpy(float)
    variable = rows["variable"].to_numpy()
    value = job.warp(measured, variable)
    return rows.assign(
        measured=measured,
        value=value,
        error=job.warp_error(measured, error, variable),
        anomaly=value - rows["usual"],
        tolerance=rows["tolerance"] if qc else np.inf,
    )


def _beside_climate(rows: pd.DataFrame, known: Sequence[Quantity], job: Job) -> pd.DataFrame:
    """With the climate's mean, `usual`, and its standard deviation, which is NaN off the domain."""
    gridded, deviation = job.gridded, job.climatology.deviation[0].numpy()
    usual, climate = np.empty(len(rows)), np.empty(len(rows), np.float32)
    for start in range(0, len(rows), BLOCK):
        block = rows.iloc[own := slice(start, start + BLOCK)]
        operator = averaging(block, known, gridded, job.domain)
        terms = interpolated(block, operator, job.climate, gridded.size)
        usual[own] = expected(block, operator, terms, known, job.shape)
        sizes = operator @ np.resize(deviation, operator.shape[1])
        climate[own] = np.where(np.diff(operator.indptr) > 0, sizes, np.nan)
    variable = rows["variable"].to_numpy()
    for number in (i for i, quantity in enumerate(known) if quantity.function):
        if (own := (variable == number) & ~np.isnan(climate)).any():
            climate[own] = np.subtract(*np.percentile(rows["value"][own], [84, 16])) / 2
    power = job.power(variable).astype(np.float32)
    skewed = (power < 1) | np.array([bool(quantity.function) for quantity in known])[variable]
    return rows.assign(
        usual=usual,
        climate=climate,
        power=power,
        tolerance=np.where(skewed, np.float32(HEAVY_TAILS), np.float32(1)),
    )


def _implausible(rows: pd.DataFrame, job: Job) -> np.ndarray:
    """Of one variable from one source. If most are, the fault is in the units."""
    number, measured = int(rows["variable"].iloc[0]), rows["value"].to_numpy()
    variable, name = rows["variable"].to_numpy(), job.gridded.variables[number]
    value = job.warp(measured, variable)
    error = job.warp_error(measured, rows["error"].to_numpy(float), variable)
    rows = rows.assign(value=value, error=error, anomaly=value - rows["usual"])

    channels, cells = job.gridded.channels[number], job.gridded.grid.cells
    own = slice(channels.start * cells, channels.stop * cells)
    cycle, deviation = job.climatology.cycle[..., own], job.climatology.deviation[0, own]
    inside, terms = cycle[0, 0].isfinite(), cycle.flatten(0, 1)
    spread = terms[0, inside].var(correction=0) + deviation[inside].square().mean()
    extent = float((spread + terms[1:, inside].square().sum(0).mean() / 2).sqrt())
    allowance = job.kelvin(number) * TERRAIN if is_air_temperature(job.gridded.ds[name]) else 0.0
    if extent and (fault := units_fault(rows, extent, allowance)):
        typical = job.unwarp(np.array([rows["usual"].median()]), variable[:1])[0]
        raise ValueError(
            f"Most observations of {name!r} are {fault} the grid's values: their median is "
            f"{np.median(measured):.4g} {job.gridded.units(name) or ''} once converted, where the "
            f"grid's climate has {typical:.4g}. Check their 'units' attribute, as for kelvin "
            "labelled Celsius. If they are right, give qc=False."
        )
    lower, upper, _ = job.bounds[:, number]
    slack = 3 * np.nan_to_num(rows["error"]) + job.unwarp(rows["climate"].to_numpy(float), variable)
    beyond = (measured < lower - 3 * np.abs(slack)) | (measured > upper + 3 * np.abs(slack))
    return far_from_climate(rows, allowance) | beyond

"""Reports that come before their step, which a restart holds for the call that reaches it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from xguard.grid.calendars import DAY
from xguard.grid.clock import Clock
from xguard.observations.feedback import places
from xguard.observations.sufficient_statistics import site_keys
from xguard.observations.table import SITE, ObservationTable, QCFlags, Status

EARLY_STEPS, EARLY_DAYS = 2, 2  # A report that is earlier than both has a wrong date.
PLACE_PREFIX = "place_"
SAME_REPORT = [*SITE, "trajectory", "step", "offset", "level"]


def early_reports(
    table: ObservationTable, last: int, clock: Clock, *, new: bool
) -> xr.Dataset | None:
    """Flag and return the rows, as they were read, that lie just after the step `last`.

    Those that were held already always count, and this call's own only if `new`.
    """
    reach = max(EARLY_STEPS, EARLY_DAYS * DAY / clock.step if clock.calendar else 0)
    held = table.rows.index >= len(table.reports.value) - table.reports.held
    rows = table.rows[(table["step"] > last) & (table["step"] <= last + reach) & (held | new)]
    if rows.empty:
        return None
    table.flags.mark(rows.index, Status.HELD_FOR_THE_NEXT_CALL)
    text = {"station": str, "quantity": str}
    columns = {name: ("obs", rows[name].to_numpy(text.get(name))) for name in rows}
    labels = places(table.reports).isel(obs=rows.index).variables
    return xr.Dataset(
        columns | {f"{PLACE_PREFIX}{n}": ("obs", v.values) for n, v in labels.items()}
    )


def with_early_reports(table: ObservationTable, early: xr.Dataset | None) -> ObservationTable:
    """Add the reports that were held, unless they have come again."""
    if early is None:
        return table
    labels = {
        n: str(n).removeprefix(PLACE_PREFIX) for n in early if str(n).startswith(PLACE_PREFIX)
    }
    rows, reports = early.drop_vars(labels).to_dataframe(), table.reports
    numbers = {str(quantity.name): i for i, quantity in enumerate(table.quantities)}
    again = pd.MultiIndex.from_frame(site_keys(rows[SAME_REPORT])).isin(
        pd.MultiIndex.from_frame(site_keys(table.rows[SAME_REPORT]))
    )
    keep = ~again & rows["quantity"].isin(numbers).to_numpy()
    rows = rows[keep].set_axis(len(reports.value) + np.arange(keep.sum()))
    variable = rows["quantity"].map(numbers).to_numpy(np.int16)
    rows = rows.assign(variable=variable, source=-1 - variable)
    place = xr.Dataset(coords={new: early[old].variable[keep] for old, new in labels.items()})
    reports = replace(
        reports,
        variable=np.append(reports.variable, variable),
        value=np.append(reports.value, rows["value"]),
        places=[*reports.places, place],
        held=len(rows),
    )
    flags = QCFlags(np.pad(table.flags.status, (0, len(rows))))
    rows = pd.concat([table.rows, rows]).astype({"station": "category", "quantity": "category"})
    return ObservationTable(rows, table.quantities, flags, reports)

"""Stations' biases and errors, to look at or to use in later calls."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import xarray as xr

from xguard import catalogue
from xguard.calls.evidence import Treatment, compare
from xguard.calls.feedback import places
from xguard.calls.fit import default_model, with_forcing
from xguard.calls.job import Job
from xguard.calls.options import Options
from xguard.calls.window import Window
from xguard.observations.bias_table import to_table
from xguard.observations.flags import GoodFlags
from xguard.observations.quantities import Operators, quantities
from xguard.observations.reading import Source, open_sources
from xguard.observations.reports import gather
from xguard.observations.stations import FEWEST_FOR_STATION, Habits
from xguard.sampling.coupled import Coupled


def learn_bias(
    ds: xr.Dataset | xr.DataArray,
    obs: Source | Sequence[Source],
    *,
    model: catalogue.ModelLike | None = None,
    match: Mapping[Hashable, Hashable] | None = None,
    operators: Operators | None = None,
    good_flags: GoodFlags = None,
    qc: bool = True,
) -> xr.Dataset:
    """Each station's seasonal bias and its error, from where `obs` overlaps the record `ds`.

    The arguments are those of `assimilate`, whose `bias=` takes the result or its NetCDF file.
    """
    given = catalogue.resolve(model, ds)
    gridded, forcing = with_forcing(ds, given, None)
    known = quantities(gridded, operators)
    reports = gather(
        gridded, open_sources(obs), known, match=match, good_flags=good_flags, keep_tables=True
    )
    used = given or default_model(gridded, gridded.steps, forcing)
    job = Job(gridded, used, Coupled(), Options.of(gridded, None, 0, None, "cpu"), forcing)
    window = Window(gridded.steps[:0], gridded.steps, 0, None, may_be_empty=True)
    comparison = compare(reports, job, window, None, Treatment(qc=qc))
    habits, rows = comparison.corrections.habits, comparison.rows
    if habits.sites.empty:
        raise ValueError(
            f"No station has {FEWEST_FOR_STATION} reports at times and places that the record "
            "has. Give observations that overlap it."
        )

    if not comparison.weights.all():  # such a grid's departures are not the stations' errors
        poor = [
            str(name)
            for name, w in zip(gridded.variables, comparison.weights, strict=True)
            if w < 1
        ]
        noise = np.where(habits.sites["quantity"].isin(poor), np.nan, habits.noise)
        habits = Habits(habits.sites, habits.weights, habits.doubt, noise)
    site = habits.find(rows)
    reported = rows.index[site >= 0][np.unique(site[site >= 0], return_index=True)[1]]
    labels = places(reports).isel(obs=reported).reset_coords()
    labels = labels.drop_vars(
        [n for n in labels if n == "station" or str(n).startswith(("time", "traj"))]
    )
    power = job.power(np.arange(len(known)))
    units = {
        str(q.name): ("" if q.function else gridded.units(q.name) or "", power[i])
        for i, q in enumerate(known)
    }
    return to_table(habits, comparison.corrections.learned.shared, labels, units)

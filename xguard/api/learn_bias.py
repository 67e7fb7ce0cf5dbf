"""Stations' biases and errors, to look at or to use in later calls."""

from collections.abc import Hashable, Mapping, Sequence

import xarray as xr

from xguard import catalogue
from xguard.api.inputs import default_model, with_forcing
from xguard.grid.flags import GoodFlags
from xguard.observations.bias import FEWEST_FOR_STATION
from xguard.observations.feedback import bias_table_of
from xguard.observations.ingest import ingest
from xguard.observations.io.sources import Source
from xguard.observations.io.tables import Columns
from xguard.observations.preprocessing import ObservationSettings, beside_the_grid, with_estimates
from xguard.observations.quantities import Operators
from xguard.observations.window import AssimilationWindow
from xguard.transform import StateTransform


def learn_bias(
    ds: xr.Dataset | xr.DataArray,
    obs: Source | Sequence[Source],
    *,
    model: catalogue.ModelLike | None = None,
    match: Mapping[Hashable, Hashable] | None = None,
    columns: Columns = None,
    operators: Operators | None = None,
    good_flags: GoodFlags = None,
    qc: bool = True,
) -> xr.Dataset:
    """Each station's seasonal bias and its error, from where `obs` overlaps the record `ds`.

    The arguments are those of `assimilate`, whose `bias=` takes the result or its NetCDF file.
    """
    given = catalogue.resolve(model, ds)
    gridded, forcing = with_forcing(ds, given, None)
    table = ingest(
        gridded,
        obs,
        operators=operators,
        match=match,
        columns=columns,
        good_flags=good_flags,
        keep_places=True,
    )
    used = given or default_model(gridded, gridded.steps, forcing)
    transform = StateTransform(gridded, used, forcing)
    overlap = AssimilationWindow(gridded.steps[:0], gridded.steps)
    settings = ObservationSettings(qc=qc)
    table = beside_the_grid(table, transform, overlap, settings)
    table, skill, stations = with_estimates(table, transform, settings)
    if stations.biases.sites.empty:
        raise ValueError(
            f"No station has {FEWEST_FOR_STATION} reports at times and places that the record "
            "has. Give observations that overlap it."
        )
    return bias_table_of(table, stations, skill, transform)

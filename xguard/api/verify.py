"""Score an ensemble against a grid or against observations."""

import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

import xarray as xr

from xguard import catalogue
from xguard.grid.flags import GoodFlags
from xguard.grid.thresholds import Thresholds
from xguard.observations.bias_table import BiasTable
from xguard.observations.given_errors import Error
from xguard.observations.io.sources import Source
from xguard.observations.io.tables import Columns
from xguard.verification.ensemble import ScoredEnsemble
from xguard.verification.grid_pairs import as_grid, grid_pairs
from xguard.verification.scores import By, regions_in, score_and_report
from xguard.verification.station_pairs import station_pairs


def verify(
    ensemble: xr.Dataset | xr.DataArray,
    reference: Source | Sequence[Source],
    *,
    by: By = None,
    thresholds: Thresholds | Mapping[Hashable, Thresholds] | None = None,
    interval: float = 0.9,
    error: Error = None,
    bias: BiasTable | None = None,
    match: Mapping[Hashable, Hashable] | None = None,
    columns: Columns = None,
    good_flags: GoodFlags = None,
    qc: bool = True,
    model: catalogue.ModelLike | None = None,
) -> xr.Dataset:
    """Scores over the times and places that both have; lazy if the ensemble is.

    A variable `air` gives `air_rmse`, `air_bias`, `air_crps`, `air_spread_skill` and so on. Cells
    are weighted by area. `match`, `columns`, `good_flags` and `qc` are as for `assimilate`.

    Args:
        reference: A field on the ensemble's grid, or any observations that `assimilate` takes.
        by: What to keep apart: "lead", "time", "station", any other dimension or coordinate, a
            DataArray of region labels on the grid, or a list of these.
        thresholds: For Brier scores and reliability diagrams, as for `stats`.
        interval: The probability of the central interval whose coverage is scored.
        error: The reference's standard deviation. By default its own or that in `bias`, else zero.
        bias: A table of the stations' own biases from `learn_bias`, or its path. By default the
            stations are trusted. No correction is ever learned from the ensemble.
        model: Gives the climate and the period of training. By default the ensemble's own.
    """
    scored, regions = ScoredEnsemble(ensemble, model), regions_in(by)
    if isinstance(reference, str | os.PathLike) and Path(reference).is_dir():
        reference = xr.open_dataset(reference, engine="zarr")
    grid = as_grid(reference, scored, match or {})
    details: dict[str, str] = {}
    if grid is not None and not isinstance(error, xr.DataArray):
        pairs = grid_pairs(scored, grid, error, regions)
    else:
        pairs, details = station_pairs(
            scored,
            reference,
            bias,
            regions,
            error=error,
            match=match,
            columns=columns,
            good_flags=good_flags,
            qc=qc,
        )
    return score_and_report("verify", scored, pairs, details, by, thresholds, interval)

"""Score an ensemble against a grid or against observations."""

import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from xguard import catalogue
from xguard.calls.against_grid import as_grid, grid_pairs
from xguard.calls.against_stations import station_pairs
from xguard.calls.judged import LEAD, Judged
from xguard.diagnostics.scoring import scored
from xguard.diagnostics.statistics import Thresholds, by_variable
from xguard.labels.axes import UNNAMED, listed
from xguard.labels.conventions import conforming
from xguard.observations.bias_table import BiasTable
from xguard.observations.errors import Error
from xguard.observations.flags import GoodFlags
from xguard.observations.reading import Source

By: TypeAlias = Hashable | xr.DataArray | Sequence[Hashable | xr.DataArray] | None


def verify(
    ensemble: xr.Dataset | xr.DataArray,
    reference: Source | Sequence[Source],
    *,
    by: By = None,
    thresholds: Thresholds | Mapping[Hashable, Thresholds] | None = None,
    interval: float = 0.9,
    error: Error = None,
    bias: BiasTable | None = "station",
    match: Mapping[Hashable, Hashable] | None = None,
    good_flags: GoodFlags = None,
    qc: bool = True,
    model: catalogue.ModelLike | None = None,
) -> xr.Dataset:
    """Scores over the times and places that both have; lazy if the ensemble is.

    A variable `air` gives `air_rmse`, `air_bias`, `air_crps`, `air_spread_skill` and so on. Cells
    are weighted by area. `match`, `good_flags` and `qc` are as for `assimilate`.

    Args:
        reference: A field on the ensemble's grid, or any observations that `assimilate` takes.
        by: What to keep apart: "lead", "time", "station", any other dimension or coordinate, a
            DataArray of region labels on the grid, or a list of these.
        thresholds: For Brier scores; a mapping by name where there are several variables.
        interval: The probability of the central interval whose coverage is scored.
        error: The reference's standard deviation. By default its own or that in `bias`, else zero.
        bias: By default, a station with 30 or more times is relieved of its mean departure from the
            ensemble. None trusts the stations. Best is a table from `learn_bias`, or its path.
        model: Gives the climate and the period of training. By default the ensemble's own.
    """
    judged, regions = Judged(ensemble, model), regions_in(by)
    if isinstance(reference, str | os.PathLike) and Path(reference).is_dir():
        reference = xr.open_dataset(reference, engine="zarr")
    grid = as_grid(reference, judged, match or {})
    details: dict[str, str] = {}
    if grid is not None and not isinstance(error, xr.DataArray):
        pairs = grid_pairs(judged, grid, error, regions)
    else:
        pairs, details = station_pairs(
            judged, reference, bias, regions, error=error, match=match, good_flags=good_flags, qc=qc
        )
    return reported("verify", judged, pairs, details, by, thresholds, interval)


def _items(by: By) -> list[Any]:
    return [] if by is None else list(by) if isinstance(by, list | tuple) else [by]


def regions_in(by: By) -> dict[Hashable, xr.DataArray]:
    return {item.name or "region": item for item in _items(by) if isinstance(item, xr.DataArray)}


def reported(
    call: str,
    judged: Judged,
    pairs: Mapping[Hashable, xr.Dataset],
    details: Mapping[str, str],
    by: By,
    thresholds: Thresholds | Mapping[Hashable, Thresholds] | None,
    interval: float,
) -> xr.Dataset:
    """The scores of each variable's `pairs`. Prints the call's summary."""
    if not 0 < interval < 1:
        raise ValueError(f"interval={interval!r}: give a probability, such as 0.9.")
    names = [(i.name or "region") if isinstance(i, xr.DataArray) else i for i in _items(by)]
    names = [LEAD if name == "lead" else name for name in names]
    limits, parts = by_variable(thresholds, list(pairs)), []
    for variable, own in pairs.items():
        offered = {*own.coords, *own.dims} - {"realization", "pair", "frame"}
        if stray := set(names) - offered:
            raise ValueError(
                f"by= names {listed(stray)}. Give some of {listed(sorted(offered, key=str))}."
            )
        wanted = np.atleast_1d(limits.get(variable, [])).tolist()
        part = scored(
            own, names, thresholds=wanted, interval=interval, units=judged.gridded.units(variable)
        )
        prefix = "" if variable == UNNAMED else f"{variable}_"
        parts.append(
            part.rename({n: f"{prefix}{n}" for n in (*part, "threshold") if n in part.variables})
        )

    known = judged.job is not None
    lines = {**details, "climate": "the model's" if known else "the reference's mean at each place"}
    if (trained := judged.trained) is not None and trained.any():
        lines["warning"] = (
            f"{trained.mean():.0%} of the frames are at times that the model was fitted on"
        )
    print(
        f"xguard.{call}: {judged.frames.sizes['realization']} members, {len(judged.steps)} frames",
        *(f"  {label + ':':<14}{text}" for label, text in lines.items()),
        sep="\n",
    )
    result = xr.merge(parts, join="outer", compat="override")
    result.attrs = {f"xguard_{label}": text for label, text in lines.items()}
    return conforming(result, "Scores of an ensemble")

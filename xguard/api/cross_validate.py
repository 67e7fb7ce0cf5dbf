"""Score analyses at stations that they did not see."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from xguard.api.assimilate import assimilate
from xguard.api.learn_bias import learn_bias
from xguard.api.stations_alone import has_no_record
from xguard.arguments import chosen_seed, listed, whole_number
from xguard.grid.axes import as_dataset
from xguard.grid.thresholds import Thresholds
from xguard.observations.io.sources import Source, read_observations
from xguard.summary import quietly
from xguard.verification.ensemble import ScoredEnsemble
from xguard.verification.folds import outside_of, spatial_folds
from xguard.verification.scores import By, regions_in, score_and_report
from xguard.verification.station_pairs import station_pairs

BLOCKS_IN_A_FOLD = 8
NOT_FOR_FOLDS = ("restart", "feedback", "store", "chunks", "operators")


def cross_validate(
    ds: xr.Dataset | xr.DataArray,
    obs: Source | Sequence[Source],
    *,
    folds: int = 4,
    blocks: int | None = None,
    by: By = None,
    thresholds: Thresholds | Mapping[Hashable, Thresholds] | None = None,
    interval: float = 0.9,
    **options: Any,
) -> xr.Dataset:
    """Run an analysis for each fold without its observations, and `verify` it against those.

    Stations cluster, so withholding single ones would flatter any method. `options` are those of
    `assimilate`. The scores are pooled, unless `by` includes "fold".

    Args:
        blocks: The number of compact groups that are dealt out to the folds; 8 for each by
            default. The stations in one cell always stay together.
    """
    if stray := set(options) & set(NOT_FOR_FOLDS):
        raise ValueError(f"cross_validate() takes no {listed(stray)}. Leave it out.")
    folds = whole_number("folds", folds, 2)
    table = read_observations(
        obs, **{name: options.pop(name, None) for name in ("columns", "good_flags")}
    )
    fold = spatial_folds(
        table, ds, folds, whole_number("blocks", blocks or BLOCKS_IN_A_FOLD * folds, folds)
    )
    if isinstance(options.get("error"), xr.DataArray):
        raise ValueError(
            "Give error= as numbers, or as a variable of the observations, like 'tas_error'."
        )
    options["seed"] = chosen_seed(options.get("seed"))
    reading = {name: options[name] for name in ("match", "qc") if name in options}
    bias, parts = options.get("bias", "station"), []
    for number in range(folds):
        with quietly():
            analysis = assimilate(as_dataset(ds), table.isel(obs=fold != number), **options)
        scored, withheld = (
            ScoredEnsemble(analysis, options.get("model")),
            table.isel(obs=fold == number),
        )
        options["model"] = scored.model  # A default model is fitted only once.
        own = None if (learns := isinstance(bias, str) and bias == "station") else bias
        if learns and not has_no_record(ds, observed=True):
            with contextlib.suppress(ValueError):  # The stations may not overlap the record.
                own = learn_bias(outside_of(ds, scored), withheld, model=scored.model, **reading)
        error = options.get("error")
        pairs, _ = station_pairs(scored, withheld, own, regions_in(by), error=error, **reading)
        parts.append(
            {
                name: pair.assign_coords(fold=("pair", np.full(pair.sizes["pair"], number)))
                for name, pair in pairs.items()
            }
        )
    names = dict.fromkeys(name for part in parts for name in part)
    pooled = {
        n: xr.concat(
            [p[n] for p in parts if n in p],
            "pair",
            data_vars="minimal",
            coords="minimal",
            compat="override",
        )
        for n in names
    }
    details = {"withheld": f"{folds} folds in turn, with seed {options['seed']}"}
    return score_and_report("cross_validate", scored, pooled, details, by, thresholds, interval)

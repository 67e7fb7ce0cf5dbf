"""Score analyses at stations that they did not see."""

import contextlib
import io
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from scipy.cluster.vq import kmeans2

from xguard.arguments import chosen_seed, whole_number
from xguard.calls.against_stations import station_pairs
from xguard.calls.assimilate import assimilate
from xguard.calls.judged import Judged
from xguard.calls.learn_bias import learn_bias
from xguard.calls.verify import By, regions_in, reported
from xguard.diagnostics.statistics import Thresholds
from xguard.labels.axes import as_dataset, find_axes, listed
from xguard.labels.grid import place
from xguard.observations.operator import locate
from xguard.observations.reading import Source, read_observations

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
    table = read_observations(obs, good_flags=options.pop("good_flags", None))
    fold = _folds(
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
        with contextlib.redirect_stdout(io.StringIO()):
            analysis = assimilate(as_dataset(ds), table.isel(obs=fold != number), **options)
        judged, withheld = Judged(analysis, options.get("model")), table.isel(obs=fold == number)
        options["model"], own = judged.model, bias  # a default one is fitted only once
        if isinstance(bias, str) and bias == "station":
            with contextlib.suppress(ValueError):  # if they do not overlap the record
                own = learn_bias(_outside(ds, judged), withheld, model=judged.model, **reading)
        error = options.get("error")
        pairs, _ = station_pairs(judged, withheld, own, regions_in(by), error=error, **reading)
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
    return reported("cross_validate", judged, pooled, details, by, thresholds, interval)


def _outside(ds: xr.Dataset | xr.DataArray, judged: Judged) -> xr.Dataset | xr.DataArray:
    """So that no scored report teaches its own bias."""
    axes = find_axes(as_dataset(ds))
    steps = judged.gridded.clock.index_of(as_dataset(ds)[axes.time].values).round()
    return ds.isel({axes.time_dim: ~np.isin(steps, judged.steps)})


def _folds(table: xr.Dataset, ds: xr.Dataset | xr.DataArray, folds: int, blocks: int) -> np.ndarray:
    """Each row's, or -1 if it is off the grid."""
    whole = as_dataset(ds)
    grid = place(whole, find_axes(whole)).grid
    index = locate(table, grid)
    placed, fold = np.isfinite(index).all(1), np.full(len(index), -1)
    nearest = np.ravel_multi_index(tuple(index[placed].round().astype(int).T), grid.shape, "wrap")
    cells, cell = np.unique(nearest, return_inverse=True)
    if len(cells) < folds:
        raise ValueError(f"The observations lie in {len(cells)} cells. Give at most as many folds.")
    points = np.asarray(grid.points(), float)[cells]
    _, block = kmeans2(points, min(blocks, len(cells)), minit="++", seed=0)
    # Largest first, each to the fold that has the fewest cells so far.
    sizes, totals, home = np.bincount(block), np.zeros(folds), np.zeros(block.max() + 1, int)
    for each in np.argsort(-sizes, kind="stable"):
        home[each] = totals.argmin()
        totals[home[each]] += sizes[each]
    fold[placed] = home[block][cell]
    return fold

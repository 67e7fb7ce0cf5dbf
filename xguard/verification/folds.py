"""Divide observations into spatial folds, for cross-validation."""

import numpy as np
import xarray as xr
from scipy.cluster.vq import kmeans2

from xguard.grid.axes import as_dataset, find, find_axes
from xguard.grid.structured import place_grid
from xguard.observations.operator import locate
from xguard.observations.places import Places
from xguard.verification.ensemble import ScoredEnsemble


def spatial_folds(
    table: xr.Dataset, ds: xr.Dataset | xr.DataArray, folds: int, blocks: int
) -> np.ndarray:
    """Return each row's fold, or -1 if it is off the grid."""
    whole = as_dataset(ds)
    if not any(find(whole, "time") in own.coords for own in whole.data_vars.values() if own.ndim):
        # With no record, a field of zeros shows which dimensions are the grid's.
        whole = whole.drop_dims("time", errors="ignore")
        shape = {"time": 1, **Places.of(whole, list(whole.indexes)).sizes}
        whole["zeros"] = tuple(shape), np.broadcast_to(0.0, tuple(shape.values()))
    grid = place_grid(whole, find_axes(whole)).grid
    index = locate(table, grid)
    placed, fold = np.isfinite(index).all(1), np.full(len(index), -1)
    nearest = grid.nearest(index[placed])
    cells, cell = np.unique(nearest, return_inverse=True)
    if len(cells) < folds:
        raise ValueError(f"The observations lie in {len(cells)} cells. Give at most as many folds.")
    points = np.asarray(grid.points(), float)[cells]
    _, block = kmeans2(points, min(blocks, len(cells)), minit="++", seed=0)
    # The largest block comes first, and each goes to the fold with the fewest cells so far.
    sizes, totals, home = np.bincount(block), np.zeros(folds), np.zeros(block.max() + 1, int)
    for each in np.argsort(-sizes, kind="stable"):
        home[each] = totals.argmin()
        totals[home[each]] += sizes[each]
    fold[placed] = home[block][cell]
    return fold


def outside_of(ds: xr.Dataset | xr.DataArray, scored: ScoredEnsemble) -> xr.Dataset | xr.DataArray:
    """Drop the scored frames from `ds`, so that no scored report helps to estimate its own bias."""
    axes = find_axes(as_dataset(ds))
    steps = scored.gridded.clock.index_of(as_dataset(ds)[axes.time].values).round()
    return ds.isel({axes.time_dim: ~np.isin(steps, scored.steps)})

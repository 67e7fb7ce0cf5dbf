"""An ensemble at stations, along a track or on another grid."""

from collections.abc import Hashable
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import torch
import xarray as xr
from scipy import sparse

from xguard.api.results import of_input_type
from xguard.arguments import listed, whole_number
from xguard.grid.axes import as_dataset
from xguard.grid.directions import angle, components
from xguard.grid.gridded import Gridded
from xguard.grid.output import PROVENANCE_PREFIX, conforming
from xguard.observations.bias_table import BiasTable, from_table, open_table, powers_in
from xguard.observations.io.tables import Columns
from xguard.observations.operator import LEAST_SUPPORT, interpolation, locate
from xguard.observations.places import Places, PlacesLike, open_places
from xguard.observations.site_errors import SiteErrors, site_errors
from xguard.observations.timing import timings
from xguard.priors.anamorphosis import anamorphosis, inverse_anamorphosis
from xguard.summary import announce
from xguard.training.record import limits_of
from xguard.verification.ensemble import ScoredEnsemble

PLACE, MEMBER = "xguard_place", "realization"


def at(
    ensemble: xr.Dataset | xr.DataArray,
    places: PlacesLike,
    *,
    bias: BiasTable | None = None,
    columns: Columns = None,
    seed: int | None = None,
) -> Any:
    """The members at `places`, interpolated as observations are; lazy if the ensemble is.

    A place off the grid or outside the domain is NaN. Any levels are kept.

    Args:
        places: Stations, a track or another grid, as a Dataset, a DataFrame, a file, or a mapping
            such as {"lat": 48.9, "lon": 2.3}. A track has a time for each place, and gets the value
            at that time alone.
        bias: A table from `learn_bias`, or its path. Each member then gets the station's bias and a
            draw of its error, and so is what an instrument there might read. A place that is not
            in the table gets both from its `altitude` and its neighbours, with their uncertainty.
        columns: As for `assimilate`.
        seed: For those draws; by default the ensemble's own.

    Returns:
        An ensemble with the places' dimensions instead of the grid's.
    """
    ds = as_dataset(ensemble)
    scored = ScoredEnsemble(ds, None, fewest=1)
    gridded, grid = scored.gridded, scored.gridded.grid
    member = scored.member or MEMBER
    wanted = Places.of(open_places(places, columns), () if grid.mesh else grid.dims)
    index = locate(wanted.table, grid).round(6)
    if bias is not None and not scored.member:
        raise ValueError("bias= draws an error for each member, and there are none. Leave it out.")
    if isinstance(bias, str) and bias == "station":
        raise ValueError("at() learns no bias. Give bias=record.guard.learn_bias(stations).")
    powers, saved = dict.fromkeys(map(str, gridded.variables), 1.0), None
    if bias is not None:
        powers |= powers_in(table := open_table(bias))
        saved = from_table(table, gridded, powers)

    space = [dim for dim in gridded.axes.space if dim != gridded.axes.level]
    result = ds.drop_dims(space).drop_vars(wanted.labels.variables, errors="ignore")
    if clash := set(wanted.sizes) & set(result.dims) - {scored.dim}:
        raise ValueError(f"The places and the ensemble both have {listed(clash)}. Rename one.")
    fields, empty, lines = {}, np.zeros(len(wanted), bool), {}
    for number, name in enumerate(gridded.variables):
        domain = np.ones(grid.cells, bool)
        if scored.transform:
            own = scored.transform.observable.reshape(-1, grid.cells)[gridded.channels[number]]
            domain = own.any(0)
        operator = _operator(index, gridded, domain)
        field = _interpolated(ds[name], operator, gridded, name)
        empty |= (
            np.diff(operator.indptr) == 0
            if field.chunks
            else field.isnull().all(field.dims[:-1]).values
        )
        if saved and str(name) not in gridded.levels and name not in gridded.turns:
            seed = ds[name].attrs.get(PROVENANCE_PREFIX + "seed", 0) if seed is None else seed
            key = whole_number("seed", seed, 0)
            errors = site_errors(saved, name, wanted, index, gridded, ds[member].values, key)
            if errors:
                bounds = _bounds(scored, number, powers[str(name)])
                field = _with_errors(field, errors, bounds, scored, member)
                lines[str(name)] = (
                    f"bias and error from the table at {errors.listed.sum():,} places, and from "
                    f"height and neighbours at {(~errors.listed & ~empty).sum():,}"
                )
        if "time" in wanted.table:
            field, missed = _along_track(field, wanted, scored, name)
            empty |= missed
        fields[name] = _laid_out(field.variable, wanted, ds[name].attrs)
    if saved and not lines:
        raise ValueError(
            f"The table in bias= has {listed(set(saved.biases.sites['quantity']))}, and no surface "
            "variable of the ensemble. Give one from learn_bias on this record."
        )

    if "time" in wanted.table:
        result = result.drop_dims([scored.dim], errors="ignore")
    result = result.assign_coords(wanted.labels.coords).assign(fields)
    result.attrs = ds.attrs | {PROVENANCE_PREFIX + "places_without_a_value": int(empty.sum())}
    result.attrs |= {"featureType": wanted.feature} if wanted.feature else {}
    off = f", of which {empty.sum():,} lie outside the ensemble and are NaN" * bool(empty.any())
    announce(f"xguard.at: {len(wanted):,} places{off}", lines)
    return of_input_type(conforming(result, "Ensemble"), ensemble)


def _operator(index: np.ndarray, gridded: Gridded, domain: np.ndarray) -> sparse.csr_array:
    """Build A (places, cells), with the cells in the dataset's own order."""
    placed, placement = np.isfinite(index[:, 0]), gridded.placement
    operator = interpolation(
        index[placed], np.zeros(placed.sum(), int), gridded.grid, domain
    ).tocoo()
    cells = np.unravel_index(operator.col, gridded.grid.shape)
    shape = [gridded.ds.sizes[dim] for dim in placement.dims]
    own = [order[cell] for order, cell in zip(placement.order, cells, strict=True)]
    entries = np.flatnonzero(placed)[operator.row], np.ravel_multi_index(own, shape)
    return sparse.csr_array((operator.data, entries), (len(index), int(np.prod(shape))))


def _interpolated(
    field: xr.DataArray, operator: sparse.csr_array, gridded: Gridded, name: Hashable
) -> xr.DataArray:
    dims, turn = gridded.placement.dims, gridded.turns.get(name)
    used, dtype = np.unique(operator.indices), np.result_type(field.dtype, np.float32)
    weights = operator[:, used].astype(dtype)

    def apply(values: np.ndarray) -> np.ndarray:
        leading = values.shape[: -len(dims)]
        values = values.reshape(-1, operator.shape[1])[:, used].astype(dtype, copy=False).T
        missing, parts = np.isnan(values), components(values, turn) if turn else [values]
        # Weights are renormalised over the cells that have a value, as at a coast.
        support = weights @ ~missing if missing.any() else weights.sum(1)[:, None]
        support = np.where(support >= LEAST_SUPPORT, support, np.nan)
        means = [weights @ np.where(missing, 0, part) / support for part in parts]
        return (angle(means[0], means[1], turn) if turn else means[0]).T.reshape(*leading, -1)

    single = [dim for dim in gridded.axes.space if dim not in (*dims, gridded.axes.level)]
    field = field.squeeze([dim for dim in single if dim in field.dims], drop=True)
    return xr.apply_ufunc(
        apply,
        field.chunk(dict.fromkeys(dims, -1)) if field.chunks else field,
        input_core_dims=[dims],
        output_core_dims=[[PLACE]],
        dask="parallelized",
        output_dtypes=[dtype],
        dask_gufunc_kwargs={"output_sizes": {PLACE: operator.shape[0]}},
    )


def _bounds(scored: ScoredEnsemble, number: int, power: float) -> torch.Tensor:
    """Return the limits of a variable, and the `power` of it that its table describes."""
    if scored.transform:
        return torch.tensor([*scored.transform.bounds[:2, number], power])
    field = scored.gridded.ds[scored.gridded.variables[number]]
    positive = power < 1 or limits_of(field, range(0), None).never_negative
    return torch.tensor([0 if positive else -np.inf, np.inf, power]).double()


def _with_errors(
    field: xr.DataArray,
    errors: SiteErrors,
    bounds: torch.Tensor,
    scored: ScoredEnsemble,
    member: Hashable,
) -> xr.DataArray:
    clock, time = scored.gridded.clock, field[scored.gridded.axes.time]
    steps, frame = np.unique(
        clock.index_of(time.values.ravel()).round().astype(int), return_inverse=True
    )
    members, shape = range(field.sizes[member]), (len(steps), field.sizes[PLACE])
    if field.chunks:
        shared = dask.delayed(errors, traverse=False)
        draw = dask.delayed(SiteErrors.drawn)
        drawn = da.stack(
            [da.from_delayed(draw(shared, i, steps, clock), shape, "f4") for i in members]
        )
    else:
        drawn = np.stack([errors.drawn(i, steps, clock) for i in members])
    added = xr.Variable((member, "step", PLACE), drawn)
    added = added.isel(step=xr.Variable(time.dims, frame.reshape(time.shape)))

    def read(values: np.ndarray, added: np.ndarray) -> np.ndarray:
        raised = anamorphosis(torch.tensor(values), bounds)
        # No bias makes a dry day wet.
        moved = (raised + torch.tensor(added)).where((raised > 0) | (bounds[2] == 1), raised)
        return inverse_anamorphosis(moved, bounds).numpy()

    added = added.chunk({d: field.chunksizes[d] for d in added.dims}) if field.chunks else added
    return xr.apply_ufunc(read, field, added, dask="parallelized", output_dtypes=[field.dtype])


def _along_track(
    field: xr.DataArray, track: Places, scored: ScoredEnsemble, name: Hashable
) -> tuple[xr.DataArray, np.ndarray]:
    """Take each place at its own time, and say which the ensemble does not reach.

    Instants are interpolated linearly, and a mean over a step holds throughout it.
    """
    gridded, times = scored.gridded, track.table["time"].values
    if len(scored.cases) > 1:
        raise ValueError("A track has one time for each place. Select one start of the hindcasts.")
    clock, interval, dated = gridded.clock, gridded.interval(name), ~pd.isna(times)
    position = np.full(len(times), np.nan)
    position[dated] = clock.position(times[dated])
    if not interval.instant or name in gridded.turns:
        position[dated] = timings(gridded, name, track.table.isel(obs=dated), "time")["step"]
    time = field[gridded.axes.time]
    frames = pd.Index(clock.index_of(np.atleast_1d(time.values)).round())
    field = field if time.ndim else field.expand_dims(scored.dim)
    position, place = position.round(6), xr.Variable(PLACE, np.arange(len(times)))
    rows = [frames.get_indexer(side(position)) for side in (np.floor, np.ceil)]
    dim = time.dims[0] if time.ndim else scored.dim
    before, after = (
        field.variable.isel({dim: xr.Variable(PLACE, own), PLACE: place}) for own in rows
    )
    missed = (rows[0] < 0) | (rows[1] < 0)
    share = xr.Variable(PLACE, np.where(missed, np.nan, position % 1).astype(field.dtype))
    return xr.DataArray((before + (after - before) * share).transpose(..., PLACE)), missed


def _laid_out(field: xr.Variable, places: Places, attrs: dict) -> xr.Variable:
    values = field.data.reshape(*field.shape[:-1], *places.sizes.values())
    attrs = {
        key: value for key, value in attrs.items() if key not in ("grid_mapping", "cell_measures")
    }
    return xr.Variable((*field.dims[:-1], *places.sizes), values, attrs)

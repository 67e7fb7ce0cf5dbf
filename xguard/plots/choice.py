"""Choose the picture that suits the data."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from xguard.arguments import listed
from xguard.grid.axes import MEMBER_DIMS, as_dataset, find, is_mesh
from xguard.grid.thresholds import in_units_of
from xguard.grid.units import conversion_between
from xguard.observations.io.sources import Source, read_observations
from xguard.plots import curves, ensembles


def plot(
    data: xr.Dataset | xr.DataArray,
    kind: str | None = None,
    *,
    variable: Hashable | None = None,
    time: Any = None,
    obs: Source | Sequence[Source] | None = None,
    reference: xr.Dataset | xr.DataArray | None = None,
    threshold: float | str | None = None,
) -> Figure:
    """Draw an ensemble, the result of `verify`, or a feedback table.

    An ensemble gives its mean and spread: in space and time on a line, as maps on a grid, and as a
    fan chart at a point. Select from any other dimension first.

    Args:
        kind: For an ensemble, "stamps" draws its members, "exceedance" the probability of passing
            `threshold`, and "increments" its mean less that of `reference`. Scores give "skill"
            along the dimension that they keep, "ranks", or "reliability" if they have thresholds.
        variable: Needed where there are several.
        time: That of a map; by default the last.
        obs: Observations whose places to mark.
        reference: Values at the point of a fan chart, or the background of increments.
        threshold: A number in the variable's units, or text with its own, as in "10 mm/day".
    """
    ds = as_dataset(data)
    if "departure_before" in ds:
        _require_kind(kind, "departures")
        name = _one_of(np.unique(ds["variable"].values).tolist(), variable)
        return curves.departures(ds.isel(obs=ds["variable"].values == name))
    scored = [
        str(n).removesuffix("rank_histogram") for n in ds if str(n).endswith("rank_histogram")
    ]
    if scored:
        name = _one_of([prefix[:-1] for prefix in scored], variable)
        return _plot_scores(ds, f"{name}_" if name else "", kind)
    member = next((dim for dim in MEMBER_DIMS if ds.sizes.get(dim, 0) > 1), None)
    if member is None:
        raise ValueError(
            "plot() draws an ensemble of two or more members, scores from verify(), or a feedback "
            "table. For a single field, use xarray's own .plot()."
        )
    kind = kind or (None if threshold is None else "exceedance")
    _require_kind(kind, "stamps", "exceedance", "increments")
    field = ds[_one_of([n for n in ds.data_vars if member in ds[n].dims], variable)]
    field = field.rename({member: ensembles.MEMBER}) if member != ensembles.MEMBER else field
    if isinstance(reference, xr.Dataset):
        reference = reference[_one_of(list(reference.data_vars), field.name)]
    if (kind == "exceedance") != (threshold is not None):
        raise ValueError("kind='exceedance' and threshold= go together, as in threshold='0 degC'.")
    limit = None if threshold is None else (in_units_of(field, threshold), threshold)
    field = _less(field, reference) if kind == "increments" else field
    return _plot_ensemble(field, kind, time, obs, reference, limit)


def _less(field: xr.DataArray, reference: xr.DataArray | None) -> xr.DataArray:
    """Take the mean of the `reference` from the members, at the times that both have."""
    if reference is None:
        raise ValueError("Increments need the background or forecast as reference=.")
    factor, offset = conversion_between(reference, field, "The reference")
    mean = reference.mean([dim for dim in MEMBER_DIMS if dim in reference.dims])
    own, mean = xr.align(field, mean.reset_coords(drop=True), join="inner")
    lost = [dim for dim in field.dims if own.sizes[dim] < field.sizes[dim]]
    if (
        not own.size
        or set(mean.dims) - set(field.dims)
        or any(field[d].dtype.kind in "fi" and d != "time" for d in lost)
    ):
        raise ValueError("Give reference= on the ensemble's grid, at some of its times.")
    return (own - (factor * mean + offset)).assign_attrs(field.attrs).rename(field.name)


def _require_kind(kind: str | None, *offered: str) -> None:
    if kind not in (None, *offered):
        raise ValueError(f"kind={kind!r} does not suit these. Give {listed(offered)}, or none.")


def _one_of(names: list[Any], chosen: Hashable | None) -> Any:
    if chosen not in names and (chosen is not None or len(names) != 1):
        raise ValueError(f"Choose one of {listed(names)} as variable=.")
    return names[0] if chosen is None else chosen


def _plot_scores(ds: xr.Dataset, prefix: str, kind: str | None) -> Figure:
    _require_kind(kind, "skill", "ranks", *["reliability"] * (f"{prefix}reliability" in ds))
    if kind == "reliability":
        return curves.reliability(ds.compute(), prefix)
    kept = ds[f"{prefix}rmse"].dims
    if kind == "ranks" or not (kind or kept):
        return curves.rank_histogram(ds.compute(), prefix)
    if len(kept) != 1:
        raise ValueError(
            f"Skill is drawn along one dimension, and these have {listed(kept)}. Select from "
            "them, or call verify(by='lead')."
        )
    return curves.skill(ds.compute(), prefix)


def _plot_ensemble(
    field: xr.DataArray,
    kind: str | None,
    time: Any,
    obs: Any,
    reference: xr.DataArray | None,
    limit: tuple[float, Any] | None,
) -> Figure:
    name = "time" if "time" in field.coords else find(field.to_dataset(name="field"), "time")
    if name is None:  # It is a single image.
        field, name = field.assign_coords(time=np.nan), "time"
    field = field.squeeze(
        [d for d in field.dims if field.sizes[d] == 1 and d not in field[name].dims]
    )
    space = [dim for dim in field.dims if dim not in (ensembles.MEMBER, *field[name].dims)]
    if field[name].ndim > 1 or len(space) > 2 or "trajectory" in space:
        raise ValueError(
            f"The ensemble is on {listed(field.dims)}: too many for one picture. Select a "
            "trajectory, level or start first, as with .isel()."
        )
    if field[name].ndim and name not in field.dims:
        field = field.swap_dims({field[name].dims[0]: name})
    on_map = len(space) == 2 or (len(space) == 1 and is_mesh(field.coords.to_dataset(), space[0]))
    if on_map and field[name].ndim:
        field = field if time is None else field.sel({name: time})
        field = field.isel({name: -1}, missing_dims="ignore")
    elif not field[name].ndim and not on_map:
        field = field.expand_dims(name)
    if not (field := field.compute()).count():
        raise ValueError("The ensemble is all NaN here. Select a place inside its domain.")
    marks = None if obs is None else read_observations(obs)
    if limit:
        return ensembles.exceedance(field, name, marks, *limit)
    if not space:
        return ensembles.fan(field, name, None if kind else _beside(reference, field, name))
    draw = {"stamps": ensembles.stamps, "increments": ensembles.increments}
    return draw.get(kind or "", ensembles.mean_and_spread)(field, name, marks)


def _beside(
    reference: xr.DataArray | None, field: xr.DataArray, time: Hashable
) -> xr.DataArray | None:
    if reference is None:
        return None
    if not isinstance(reference, xr.DataArray) or reference.dims != (time,):
        raise ValueError(f"Give reference= as a DataArray along {time!r} alone, at the same point.")
    factor, offset = conversion_between(reference, field, "The reference")
    return factor * reference.reindex({time: field[time].values}) + offset

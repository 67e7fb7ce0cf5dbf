"""Statistics over the members of an ensemble, labelled by the CF conventions."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import xarray as xr

from xguard.arguments import listed
from xguard.grid.axes import MEMBER_DIMS, UNNAMED, as_dataset
from xguard.grid.output import conforming
from xguard.grid.thresholds import Thresholds, by_variable
from xguard.grid.units import is_temperature


def stats(
    ensemble: xr.Dataset | xr.DataArray,
    *,
    quantiles: float | Sequence[float] = (0.05, 0.5, 0.95),
    thresholds: Thresholds | Mapping[Hashable, Thresholds] | None = None,
) -> xr.Dataset:
    """Mean, spread, quantiles and exceedance probabilities; lazy if the ensemble is.

    A variable `air` gives `air_mean`, `air_spread` (the standard deviation, with n - 1),
    `air_quantile` (interpolated linearly between members) and, with `thresholds`,
    `air_exceedance` (the fraction of members strictly above each `air_threshold`). A NaN in any
    member gives NaN.

    Args:
        thresholds: Numbers in the variable's units, or text with its own, as in "10 mm/day". Give a
            mapping by name where there are several variables.
    """
    ds = as_dataset(ensemble)
    member = next((d for d in MEMBER_DIMS if d in ds.dims), None)
    if member is None or ds.sizes[member] < 2:
        raise ValueError(
            f"stats() needs at least two members along one of {listed(MEMBER_DIMS)}, but the "
            f"sizes are {dict(ds.sizes)}. Call it on the result of forecast() or assimilate()."
        )
    levels = np.atleast_1d(np.asarray(quantiles, float))
    if not ((levels >= 0) & (levels <= 1)).all():
        raise ValueError(f"quantiles={quantiles!r}: give fractions from 0 to 1.")
    names = [v for v in ds.data_vars if member in ds[v].dims]
    limits = by_variable(thresholds, ds, names)

    result = ds.drop_dims(member)
    for name in names:
        field = ds[name].chunk({member: -1}) if ds[name].chunks else ds[name]
        prefix = "" if name == UNNAMED else f"{name}_"
        mean, spread = field.mean(member, skipna=False), field.std(member, ddof=1, skipna=False)
        result[f"{prefix}mean"] = _described(mean, field, "ensemble mean", "mean")
        result[f"{prefix}spread"] = _described(
            spread, field, "ensemble spread", "standard_deviation"
        )
        if is_temperature(field.attrs.get("units")):
            result[f"{prefix}spread"].attrs["units_metadata"] = "temperature: difference"
        if levels.size:
            values = field.quantile(levels, member, skipna=False).astype(mean.dtype)
            # CF has no method for a quantile, but lets a comment say how a value was picked.
            method = "point (the quantile of the members given by the coordinate)"
            result[f"{prefix}quantile"] = _described(values, field, "ensemble quantile", method)
            result["quantile"].attrs = {"long_name": "quantile of the members", "units": "1"}
        if name in limits:
            result[f"{prefix}exceedance"] = _exceedance(
                field, member, limits[name], f"{prefix}threshold"
            )
    return conforming(result, "Statistics of an ensemble")


def _described(values: xr.DataArray, source: xr.DataArray, what: str, method: str) -> xr.DataArray:
    attrs = dict(source.attrs)
    attrs["long_name"] = f"{what} of {attrs.get('long_name', source.name)}"
    attrs["cell_methods"] = f"{attrs.get('cell_methods', '')} realization: {method}".strip()
    values.attrs = attrs
    return values


def _exceedance(field: xr.DataArray, member: str, limits: Thresholds, dim: str) -> xr.DataArray:
    described = {key: field.attrs[key] for key in ("standard_name", "units") if key in field.attrs}
    coordinate = (dim, np.atleast_1d(np.asarray(limits, float)), described)
    threshold = xr.Dataset(coords={dim: coordinate})[dim]
    above = (field > threshold).where(field.notnull()).mean(member, skipna=False)
    above = above.transpose(dim, ...).astype(np.result_type(field.dtype, np.float32))
    method = "mean (of whether a member is above the threshold)"
    probability = _described(above, field, "exceedance probability", method)
    probability.attrs["units"] = "1"
    for key in ("standard_name", "units_metadata"):
        probability.attrs.pop(key, None)
    return probability

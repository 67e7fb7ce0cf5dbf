"""Decode variables: missing values become NaN, bytes become text, and times become dates."""

from collections.abc import Hashable

import netCDF4
import numpy as np
import pandas as pd
import xarray as xr

from xguard.grid.axes import bounds_of
from xguard.grid.cleaning import Invalid, may_be_invalid
from xguard.grid.gridded import UNMASKED_FILL


def decoded(ds: xr.Dataset) -> dict[Hashable, xr.Variable]:
    """Decode every variable of `ds`, which may have been opened with or without decoding."""
    ds = xr.decode_cf(ds.copy(), decode_times=False, decode_timedelta=False)
    variables = {name: _in_memory(variable) for name, variable in ds.variables.items()}
    for variable in list(variables.values()):
        if (bounds := variables.get(bounds_of(variable))) is not None:
            shared = {k: v for k, v in variable.attrs.items() if k in ("units", "calendar")}
            bounds.attrs = shared | bounds.attrs if bounds.dtype.kind in "fiu" else bounds.attrs
    for name, variable in variables.items():
        if variable.dtype.kind in "fiu":
            variables[name] = _as_dates(_masked(variable))
        elif variable.dtype.kind == "M" and "units" in variable.encoding:
            variables[name] = _without_unwritten_dates(variable)
        elif variable.dtype.kind in "SUOT":
            variables[name] = _as_text(variable)
    return variables


def _in_memory(variable: xr.Variable) -> xr.Variable:
    if isinstance(variable.dtype, pd.DatetimeTZDtype):
        values = pd.DatetimeIndex(variable.data).tz_convert(None).to_numpy()
    else:
        values = variable.values
    return xr.Variable(variable.dims, values, variable.attrs, variable.encoding, fastpath=True)


def _default_fill(variable: xr.Variable) -> np.ndarray | None:
    """Return what NetCDF leaves in integers that were never written. Bytes have no such value."""
    stored = np.dtype(variable.encoding.get("dtype", variable.dtype))
    if "_FillValue" in variable.encoding or stored.kind not in "iu" or stored.itemsize == 1:
        return None
    return np.array([netCDF4.default_fillvals[stored.str[1:]]], stored)


def _masked(variable: xr.Variable) -> xr.Variable:
    values, encoding = variable.values, variable.encoding
    scale, offset = encoding.get("scale_factor", 1), encoding.get("add_offset", 0)
    missing = np.zeros(values.shape, bool)
    if values.dtype.kind == "f":
        missing = (values >= UNMASKED_FILL) | (values <= -UNMASKED_FILL)
        # A marker in double precision does not equal its copy in single precision.
        markers = np.ravel(encoding.get("missing_value", []))
        if markers.dtype.kind == "f" and (scale, offset) == (1, 0):
            missing |= np.isin(values, markers.astype(np.float32))
    if (fill := _default_fill(variable)) is not None:
        missing |= np.abs(values - (float(fill[0]) * scale + offset)) < abs(scale) / 2
    if may_be_invalid(variable):
        missing |= Invalid.of(variable, values[~missing])(values)
    if not missing.any():
        return variable
    return variable.copy(data=np.where(missing, np.nan, values))


def _as_dates(variable: xr.Variable) -> xr.Variable:
    """Decode times, or leave them as numbers if xarray cannot read their units."""
    if " since " not in str(variable.attrs.get("units", "")).lower():
        return variable
    known = np.isfinite(variable.values)
    stand_in = variable.values[known].flat[0] if known.any() else 0
    whole = variable.copy(data=np.where(known, variable.values, stand_in))
    whole.attrs["units"] = whole.attrs["units"].replace("SINCE", "since")
    try:
        dates = xr.coders.CFDatetimeCoder().decode(whole).load()
    except ValueError, OverflowError:
        return variable
    if not known.all():
        dates.values[~known] = None
    return dates


def _without_unwritten_dates(variable: xr.Variable) -> xr.Variable:
    if (fill := _default_fill(variable)) is None or fill.itemsize > 4:
        return variable
    clock = {k: v for k, v in variable.encoding.items() if k in ("units", "calendar")}
    if not str(clock["units"]).lower().startswith(("sec", "milli", "micro")):
        return variable  # In longer units it would not have decoded at all.
    unwritten = variable.values == _as_dates(xr.Variable("fill", fill, clock)).values[0]
    return variable.copy(data=np.where(unwritten, np.datetime64("NaT", "s"), variable.values))


def _as_text(variable: xr.Variable) -> xr.Variable:
    """Strip strings, and hold them as objects so that repeating them costs little."""
    values, dims = variable.values, variable.dims
    if values.dtype == "S1" and "cf_role" in variable.attrs and variable.ndim == 1:
        values, dims = np.array(b"".join(values)), ()
    codes, unique = pd.factorize(values.ravel())
    if not all(isinstance(item, str | bytes) for item in unique):
        return variable
    words = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in unique]
    stripped = np.array([*(str(word).strip(" \0\t\xa0") for word in words), ""], object)
    return xr.Variable(dims, stripped[codes].reshape(values.shape), variable.attrs, fastpath=True)

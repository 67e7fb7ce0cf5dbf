"""The standard error of observations, as the user or their source gives it."""

from collections.abc import Hashable, Mapping

import numpy as np
import xarray as xr

from xguard.arguments import listed
from xguard.grid.units import conversion
from xguard.observations.io.roles import error_variable

type Error = float | xr.DataArray | Mapping[Hashable, float | xr.DataArray] | None


def given_for(error: Error, variable: Hashable, name: Hashable) -> float | xr.DataArray | None:
    return error.get(variable, error.get(name)) if isinstance(error, Mapping) else error


def standard_error(
    part: xr.Dataset, name: Hashable, given: float | xr.DataArray | None
) -> xr.Variable:
    """Return the error on some dimensions of `name`, or NaN. The source's own is in its units."""
    if isinstance(given, xr.DataArray):
        if stray := set(given.dims) - set(part[name].dims):
            raise ValueError(
                f"error= has the dimensions {listed(stray)}, which {name!r} has not: it is on "
                f"{listed(part[name].dims)}."
            )
        labels = {d: part[d].values for d in given.indexes if d in part.coords}
        return given.reindex(labels).variable.compute()
    if given is not None:
        if not 0 < given < np.inf:
            raise ValueError(
                f"error={given!r} is not a standard deviation. Give a positive number, a small "
                "one for exact values."
            )
        return xr.Variable((), float(given))
    if (own := error_variable(part, name)) is None:
        return xr.Variable((), np.nan)
    units, its_units = (part[n].attrs.get("units") for n in (name, own))
    if its_units in ("%", "percent") and units not in (None, "%", "percent", "1"):
        return (
            abs(part.variables[name]).where(part.variables[name] != 0) * part.variables[own] / 100
        )
    return part.variables[own] * conversion(its_units, units, repr(own))[0]


def require_positive(errors: np.ndarray, name: Hashable, count: int | tuple[int, ...]) -> None:
    if (bad := np.broadcast_to((errors <= 0) | np.isinf(errors), count)).any():
        raise ValueError(
            f"The error of {name!r} is {np.broadcast_to(errors, count)[bad][0]:g} for {bad.sum()} "
            "observations. Give a positive standard deviation in error=, a small one for exact "
            "values."
        )

"""Vertical coordinates on a common scale, whatever their units and direction."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from xguard.grid.units import conversion, converts

DEPTH_NAMES = ("dep", "z_t", "st_ocean")
PRESSURE_NAMES = ("pres", "plev", "isobaric")


@dataclass(frozen=True, eq=False)
class Vertical:
    """Vertical `values`, in metres up for the `kind` "height" and log pascals for "pressure".

    Others have the kind "number", and keep their values.
    """

    kind: str
    values: np.ndarray

    @classmethod
    def of(cls, variable: xr.DataArray, latitude: np.ndarray | float = 45.0) -> Vertical:
        values, units = variable.values.astype(float), variable.attrs.get("units")
        name, standard = str(variable.name).lower(), str(variable.attrs.get("standard_name", ""))
        if converts(units, "Pa"):
            pascals = values * conversion(units, "Pa", repr(name))[0]
            if "sea_water" in standard or conversion(units, "dbar", "") == (1, 0):
                return cls("height", -_depth(pascals / 1e4, latitude))
            return cls("pressure", np.log(np.where(pascals > 0, pascals, np.nan)))
        if not converts(units, "m"):
            return cls("number", values)
        deep = standard == "depth" or name.startswith(DEPTH_NAMES)
        down = str(variable.attrs.get("positive", "down" if deep else "up")).lower() == "down"
        return cls("height", values * conversion(units, "m", repr(name))[0] * (-1 if down else 1))


def _depth(decibars: np.ndarray, latitude: np.ndarray | float) -> np.ndarray:
    """Convert pressure to depth in the standard ocean, by Saunders (1981)."""
    gravity = 1e-3 * (5.92 + 5.25 * np.sin(np.radians(latitude)) ** 2)
    return (1 - gravity) * decibars - 2.21e-6 * decibars**2


def along_levels(
    levels: xr.DataArray, observed: xr.DataArray, latitude: np.ndarray | float
) -> np.ndarray:
    """Return the fractional position of each observed height among `levels`, as they are ordered.

    Up to half a layer beyond the outermost level counts as on it, and further is NaN.
    """
    if "units" not in observed.attrs or "units" not in levels.attrs:
        alike = str(observed.name).lower()[:3] == str(levels.name).lower()[:3]
        if alike or not str(observed.name).lower().startswith(PRESSURE_NAMES):
            observed = observed.rename(levels.name).drop_attrs().assign_attrs(levels.attrs)
    own, theirs = Vertical.of(levels), Vertical.of(observed, latitude)
    if own.kind != theirs.kind:
        raise ValueError(
            f"The grid's levels {levels.name!r} are a {own.kind} ({levels.attrs.get('units')}), "
            f"and the observations' {observed.name!r} a {theirs.kind} "
            f"({observed.attrs.get('units')}). Convert theirs to the grid's, and set its units."
        )
    order = np.argsort(own.values)
    nodes = own.values[order]
    low, high = 1.5 * nodes[0] - 0.5 * nodes[1], 1.5 * nodes[-1] - 0.5 * nodes[-2]
    inside = (theirs.values >= low) & (theirs.values <= high)
    return np.where(inside, np.interp(theirs.values, nodes, order), np.nan)

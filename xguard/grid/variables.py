"""What a variable's name and attributes say about the quantity."""

import re

import xarray as xr

from xguard.grid.units import as_water, converts, is_temperature

RAIN_STANDARD_NAME = re.compile(
    r"(lwe_)?(thickness_of_)?(precipitation|rainfall)_(flux|rate|amount)"
)
RAIN_NAME = re.compile(r"pr|tp|rr|ppt|prate|.*(prcp|precip|rain).*")
GROUND_NAMES = ("orog", "orography", "elevation", "elev", "topo", "hsurf", "altitude", "alt")
GRAVITY = 9.80665


def is_rain(variable: xr.DataArray) -> bool:
    if RAIN_STANDARD_NAME.fullmatch(str(variable.attrs.get("standard_name", ""))):
        return True
    named = RAIN_NAME.fullmatch(str(variable.name).lower()) is not None
    return named and as_water(variable.attrs.get("units")) is not None


def is_air_temperature(variable: xr.DataArray) -> bool:
    """Take a temperature to be the air's, unless it says that it is of water or soil."""
    text = f"{variable.name} {variable.attrs.get('standard_name', '')}".lower()
    other = re.search(r"sea|water|soil|sst|^tos|^thetao|potential|dew", text)
    return is_temperature(variable.attrs.get("units")) and not other


def is_restless(variable: xr.DataArray) -> bool:
    """Return whether it never holds one value for long, as the sea under ice or a calm can."""
    return is_air_temperature(variable) or converts(variable.attrs.get("units"), "Pa")


def ground_height(ds: xr.Dataset) -> tuple[str, float] | None:
    """Find the variable that holds the height of the ground, and its factor to metres."""
    for wanted in ("surface_altitude", "surface_geopotential", "altitude", None):
        for name, variable in ds.variables.items():
            standard, units = variable.attrs.get("standard_name"), variable.attrs.get("units", "m")
            words = re.split(r"[ _]", str(name).lower())
            if standard != wanted or not (wanted or words[-1] in GROUND_NAMES):
                continue
            if variable.dtype.kind in "fiu" and converts(units, "m2 s-2"):
                return str(name), 1 / GRAVITY
            if variable.dtype.kind in "fiu" and converts(units, "m"):
                return str(name), (as_water(units) or (1.0,))[0]
    return None

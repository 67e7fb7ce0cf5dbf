"""What a variable's name and attributes say about the quantity."""

import math
import re

import xarray as xr

from xguard.labels.units import as_water, converts, is_temperature
from xguard.priors.bounds import Limits

RAIN_STANDARD_NAME = re.compile(
    r"(lwe_)?(thickness_of_)?(precipitation|rainfall)_(flux|rate|amount)"
)
RAIN_NAME = re.compile(r"pr|tp|rr|ppt|prate|.*(prcp|precip|rain).*")
NEVER_NEGATIVE = re.compile(
    r"precipitation|rainfall|snowfall|humidity|wind_speed|concentration|fraction|mixing_ratio"
    r"|thickness|snow_amount|runoff|optical_depth|moisture|significant_height"
)
SIGNED = re.compile(r"anomal|tendency|change|difference|minus")
GROUND_NAMES = ("orog", "orography", "elevation", "elev", "topo", "hsurf", "altitude", "alt")
GRAVITY = 9.80665


def is_rain(variable: xr.DataArray) -> bool:
    if RAIN_STANDARD_NAME.fullmatch(str(variable.attrs.get("standard_name", ""))):
        return True
    named = RAIN_NAME.fullmatch(str(variable.name).lower()) is not None
    return named and as_water(variable.attrs.get("units")) is not None


def is_air_temperature(variable: xr.DataArray) -> bool:
    """A temperature, unless it says that it is of water or soil."""
    text = f"{variable.name} {variable.attrs.get('standard_name', '')}".lower()
    other = re.search(r"sea|water|soil|sst|^tos|^thetao|potential|dew", text)
    return is_temperature(variable.attrs.get("units")) and not other


def is_restless(variable: xr.DataArray) -> bool:
    """Whether it never holds one value for long, as the sea under ice or a calm can."""
    return is_air_temperature(variable) or converts(variable.attrs.get("units"), "Pa")


def ground_height(ds: xr.Dataset) -> tuple[str, float] | None:
    """The variable that holds the height of the ground, and its factor to metres."""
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


def limits_of(
    variable: xr.DataArray, channels: range, given: tuple[float | None, float | None] | None
) -> Limits:
    """The user's limits, or else those that the record may turn out to keep."""
    if given is not None:
        try:
            lower, upper = given
            limits = -math.inf if lower is None else lower, math.inf if upper is None else upper
            ordered = limits[0] < limits[1]
        except (TypeError, ValueError):
            ordered = False
        if not ordered:
            raise ValueError(
                f"bounds= has {given!r} for {variable.name!r}. Give (lower, upper), like (0, None)."
            )
        return Limits(channels, given=limits)
    if is_temperature(variable.attrs.get("units")):
        return Limits(channels, given=(-math.inf, math.inf))
    standard = str(variable.attrs.get("standard_name", ""))
    known = NEVER_NEGATIVE.search(standard) and not SIGNED.search(standard)
    return Limits(
        channels,
        never_negative=bool(known) or is_rain(variable),
        fraction="area_fraction" in standard or standard == "relative_humidity",
    )

"""Latitudes and longitudes of a grid that gives only its rotated pole."""

import numpy as np
import xarray as xr


def unrotated(ds: xr.Dataset) -> list[xr.DataArray] | None:
    """The true latitude and longitude of each cell, if `ds` has a rotated-pole grid mapping."""
    mappings = (variable.attrs for variable in ds.variables.values())
    pole = next((attrs for attrs in mappings if "grid_north_pole_latitude" in attrs), None)
    names = [ds.cf.standard_names.get(f"grid_{role}") for role in ("latitude", "longitude")]
    if pole is None or not all(names):
        return None
    lat, lon = xr.broadcast(*(ds[found[0]].astype(float) * np.pi / 180 for found in names))
    lon = lon - np.radians(float(pole.get("north_pole_grid_longitude", 0)))
    tilt = np.radians(float(pole["grid_north_pole_latitude"]))
    towards_origin, east, up = np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)
    north = np.sin(tilt) * up + np.cos(tilt) * towards_origin
    away_from_pole = np.sin(tilt) * towards_origin - np.cos(tilt) * up
    meridian = float(pole["grid_north_pole_longitude"]) + 180
    return [
        lat.copy(data=np.degrees(np.arcsin(np.clip(north, -1, 1)))),
        lat.copy(data=meridian + np.degrees(np.arctan2(east, away_from_pole))),
    ]

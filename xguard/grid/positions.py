"""The latitude and longitude of each cell, from a map projection or from those that are given."""

import numpy as np
import pyproj
import xarray as xr
from scipy.interpolate import RBFInterpolator

from xguard.grid.units import conversion, converts

AXES = {
    "x": ("projection_x_coordinate", "grid_longitude", "projection_x_angular_coordinate"),
    "y": ("projection_y_coordinate", "grid_latitude", "projection_y_angular_coordinate"),
}
MAPPINGS = ("crs_wkt", "spatial_ref", "grid_mapping_name", "grid_north_pole_latitude")
IN_RADIANS = ("clat", "clon", "latcell", "loncell")  # These are so, unless they have other units.
NEIGHBOURS = 24  # A missing position is extrapolated from this many cells.


def unit_vectors(lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    lat, lon = np.radians(lat), np.radians(lon)
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], -1)


def in_degrees(angles: xr.DataArray) -> xr.DataArray:
    """Convert a latitude or a longitude that is in radians, as ICON's and MPAS's are."""
    usual = "radian" * (str(angles.name).lower() in IN_RADIANS)
    if not str(angles.attrs.get("units", usual)).lower().startswith("rad"):
        return angles
    return angles.copy(data=np.degrees(angles.values.astype(float))).assign_attrs(units="degrees")


def from_projection(ds: xr.Dataset) -> list[xr.DataArray] | None:
    """Return each cell's latitude and longitude, if `ds` has a grid mapping that pyproj knows."""
    mappings = (variable.attrs for variable in ds.variables.values())
    mapping = next((attrs for attrs in mappings if set(MAPPINGS) & set(attrs)), None)
    axes = [_axis(ds, name) for name in AXES]
    if mapping is None or axes[0] is None or axes[1] is None:
        return None
    if "grid_north_pole_latitude" in mapping:
        angles = {key: float(value) for key, value in mapping.items() if "north_pole" in key}
        mapping = {"grid_mapping_name": "rotated_latitude_longitude", **angles}
    try:
        crs = pyproj.CRS.from_cf(mapping)
    except pyproj.exceptions.CRSError, KeyError:
        return None  # The grid still works in its own coordinates.
    if crs.geodetic_crs is None:
        return None
    x, y = xr.broadcast(*(_in_units_of(crs, axis, mapping) for axis in (axes[0], axes[1])))
    target = crs.source_crs if crs.is_derived and crs.is_geographic else crs.geodetic_crs
    lon, lat = pyproj.Transformer.from_crs(crs, target, always_xy=True).transform(
        x.values, y.values
    )
    return [y.copy(data=lat), y.copy(data=lon)]


def _axis(ds: xr.Dataset, name: str) -> xr.DataArray | None:
    found = [own for standard in AXES[name] for own in ds.cf.standard_names.get(standard, [])]
    found += [*ds.cf.axes.get(name.upper(), []), *(c for c in ds.coords if str(c).lower() == name)]
    return ds[found[0]] if found else None


def _in_units_of(crs: pyproj.CRS, axis: xr.DataArray, mapping: dict) -> xr.DataArray:
    units, values = axis.attrs.get("units"), axis.astype(float)
    if crs.is_projected and converts(units, "m"):
        return values * conversion(units, "m", "")[0] / crs.axis_info[0].unit_conversion_factor
    if crs.is_projected and str(units).startswith("rad"):  # These are a satellite's scan angles.
        return values * float(mapping.get("perspective_point_height", 1))
    return values


def completed_positions(positions: np.ndarray) -> np.ndarray | None:
    """Extrapolate `positions` (2, *shape) that are missing, as ocean models' are over land."""
    lat, lon = positions = positions.astype(float)
    with np.errstate(invalid="ignore"):
        missing = ~((np.abs(lat) <= 90.001) & (np.abs(lon) <= 720))
    # Some models write one number for both, and no two cells lie in one place off the poles.
    marked = (lat == lon) & np.isin(lat, (0, -1))
    missing |= marked & (marked.sum() > 2)
    if not missing.any():
        return positions
    cells = np.moveaxis(np.indices(lat.shape), 0, -1)
    if np.linalg.matrix_rank(cells[~missing] - cells[~missing][:1]) < lat.ndim:
        return None
    known = unit_vectors(lat[~missing], lon[~missing])
    # Neighbours along a straight coast are in line, so a fit to all cells gives the slope.
    design = np.concatenate([cells, np.ones_like(cells[..., :1])], -1)
    plane = design @ np.linalg.lstsq(design[~missing], known)[0]
    rest = RBFInterpolator(cells[~missing], known - plane[~missing], NEIGHBOURS, kernel="linear")
    x, y, z = (plane[missing] + rest(cells[missing])).T
    positions[:, missing] = np.degrees([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)])
    return positions

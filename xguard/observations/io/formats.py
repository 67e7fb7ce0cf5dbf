"""Formats that pandas and xarray read, given the package that each one needs."""

from collections.abc import Collection, Hashable
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from xguard.grid.axes import on_valid_times
from xguard.observations.io.readers import READERS
from xguard.observations.io.spreadsheets import parse_table


@READERS.register(".parquet", ".pq")
def read_parquet(path: Path) -> pd.DataFrame:
    return pd.read_parquet(path)


@READERS.register(".xlsx", ".xlsm", ".xls", ".ods")
def read_excel(path: Path, text: Collection[Hashable]) -> pd.DataFrame:
    """Read the one sheet as its text would be, with any title above it and units under it."""
    sheets = pd.read_excel(path, None, header=None, dtype=object, keep_default_na=False)
    filled = {name: sheet for name, sheet in sheets.items() if sheet.size}
    if len(filled) != 1:
        raise ValueError(
            f"{path} has {len(filled)} sheets with cells. Choose one, and pass "
            "pandas.read_excel(path, sheet_name=...)."
        )
    return parse_table(filled.popitem()[1].to_csv(header=False, index=False).encode(), path, text)


@READERS.register(".zarr")
def read_zarr(path: Path) -> xr.Dataset:
    return xr.load_dataset(path, engine="zarr", decode_cf=False, consolidated=False)


@READERS.register(".grib", ".grb", ".grib2", ".grb2")
def read_grib(path: Path) -> xr.Dataset:
    # Without this option, cfgrib would write an index beside the user's file.
    return on_valid_times(xr.load_dataset(path, engine="cfgrib", indexpath=""))


@READERS.register("GeoDataFrame")
def from_geometries(frame: Any) -> pd.DataFrame:
    """Turn points into a latitude and a longitude, or into x and y if they have no CRS."""
    if other := set(frame.geom_type.dropna()) - {"Point"}:
        raise ValueError(
            f"The observations' geometry holds a {other.pop()}, and only points have one place. "
            "Give points, as with frame.set_geometry(frame.centroid)."
        )
    points, names = (
        (frame.geometry.to_crs(4326), ("lon", "lat")) if frame.crs else (frame.geometry, "xy")
    )
    table = pd.DataFrame(frame.drop(columns=frame.geometry.name))
    return table.assign(**dict(zip(names, (points.x, points.y), strict=True)))

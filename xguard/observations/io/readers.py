"""The interface of a reader of observations, its registry, and the readers of xarray's forms."""

import os
from collections.abc import Callable, Collection, Hashable
from inspect import signature
from pathlib import Path

import pandas as pd
import xarray as xr

from xguard.grid.axes import UNNAMED
from xguard.registry import Registry

Reader = Callable[..., xr.Dataset | pd.DataFrame]
"""A function from a source to a table, or to a Dataset in any layout, which may still be encoded.

To add a reader, write such a function in a file of `xguard.observations.io`, and decorate it with
`READERS.register(...)`, giving the suffixes of its files or the name of the class that it takes.
"""

READERS: Registry[Reader] = Registry("xguard.observations.io")


def read_source(source: object, text: Collection[Hashable] = ()) -> xr.Dataset | pd.DataFrame:
    """Read a source with the reader for its class or suffix. Other paths are taken for NetCDF.

    A reader that takes an argument `text` is told which columns are not to become numbers.
    """
    if isinstance(source, str | os.PathLike):
        source = Path(source).expanduser()
        # The second suffix from the end is that of a compressed file, as in obs.csv.gz.
        keys = [suffix.lower() for suffix in reversed(source.suffixes[-2:])] + [".nc"]
    else:
        keys = [kind.__name__ for kind in type(source).__mro__]
    if not (known := [key for key in keys if key in READERS]):
        raise TypeError(
            "Observations must be a Dataset, DataArray, DataFrame, path or a list of these, not "
            f"{type(source).__name__}."
        )
    reader = READERS[known[0]]
    return reader(source, text=text) if "text" in signature(reader).parameters else reader(source)


@READERS.register("DataFrame")
def from_pandas(frame: pd.DataFrame) -> pd.DataFrame:
    return frame


@READERS.register(".nc")
def read_netcdf(path: Path) -> xr.Dataset:
    try:
        return xr.load_dataset(path, engine="netcdf4", decode_cf=False)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise ValueError(
            f"{path} is not a readable NetCDF file ({error.strerror}). Name a table *.csv, "
            "or read it with pandas and pass the DataFrame."
        ) from error


@READERS.register("Dataset", "DataArray")
def from_xarray(source: xr.Dataset | xr.DataArray) -> xr.Dataset:
    if not isinstance(source, xr.Dataset | xr.DataArray):
        raise TypeError("Observations must be a Dataset of xarray's. Give the file's path instead.")
    if isinstance(source, xr.DataArray):
        source = source.to_dataset(name=UNNAMED if source.name is None else source.name)
    stacked = [dim for dim in source.dims if isinstance(source.indexes.get(dim), pd.MultiIndex)]
    return source.reset_index(stacked) if stacked else source

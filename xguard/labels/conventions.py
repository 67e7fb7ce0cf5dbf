"""What a result needs beyond its input's labels, to be written as a CF file."""

import xarray as xr

from xguard.labels.axes import bounds_names, holds_dates
from xguard.version import __version__

CONVENTIONS = "CF-1.11"


def conforming(ds: xr.Dataset, title: str) -> xr.Dataset:
    """With the global attributes that it lacks, and encodings that every version of CF allows."""
    defaults = {
        "Conventions": CONVENTIONS,
        "title": title,
        "history": f"Made by xguard {__version__}",
    }
    ds, bounds = ds.copy(), bounds_names(ds)
    ds.attrs = ds.attrs | {key: text for key, text in defaults.items() if not ds.attrs.get(key)}
    for name, variable in ds.variables.items():
        if name in ds.dims or name in bounds:
            variable.encoding["_FillValue"] = None
            variable.encoding.pop("missing_value", None)
        if name in ds.coords and (holds_dates(ds[name]) or variable.dtype.kind == "m"):
            variable.encoding.setdefault("dtype", "float64")
        elif name in ds.indexes and variable.dtype == "int64" and (abs(variable) < 2**31).all():
            variable.encoding.setdefault("dtype", "int32")
    return ds

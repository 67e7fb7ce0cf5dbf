"""Argo's files hold each quantity twice: as measured, and adjusted once that has been done."""

import xarray as xr


def best_estimates(ds: xr.Dataset) -> xr.Dataset:
    """Put each quantity's adjusted values and flags in place of the raw ones, where it has them.

    Their errors are left out: they are the sensor's, and far below what a grid cannot resolve.
    """
    if "DATA_MODE" not in ds.variables:
        return ds
    raw = ds.variables["DATA_MODE"] == "R"
    for name in [str(name) for name in ds.variables if f"{name}_ADJUSTED" in ds.variables]:
        for own, adjusted in ((name, f"{name}_ADJUSTED"), (f"{name}_QC", f"{name}_ADJUSTED_QC")):
            if own in ds.variables and adjusted in ds.variables:
                variable = ds.variables[own]
                best = variable.copy(data=variable.where(raw, ds.variables[adjusted]).values)
                ds = ds.assign({own: best, adjusted: best.copy(deep=False)})
                ds.variables[adjusted].attrs.pop("standard_name", None)
        ds = ds.drop_vars(f"{name}_ADJUSTED_ERROR", errors="ignore")
    return ds

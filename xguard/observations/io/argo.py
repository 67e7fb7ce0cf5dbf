"""Argo's files hold each quantity twice: as measured, and adjusted once that has been done."""

import xarray as xr


def best_estimates(ds: xr.Dataset) -> xr.Dataset:
    """Put each quantity's adjusted values and flags in place of the raw ones, where it has them.

    Their errors are left out: they are the sensor's, and far below what a grid cannot resolve.
    """
    named = {str(name).lower(): name for name in ds.variables}
    for key in [key for key in named if f"{key}_adjusted" in named]:
        modes = (named.get(f"{prefix}data_mode") for prefix in (f"{key}_", ""))
        mode, flags = next(filter(None, modes), None), named.get(f"{key}_adjusted_qc")
        if mode:
            raw = ds.variables[mode] == "R"
        elif flags:
            # An adjustment leaves a flag, even where it found the value bad and gave none.
            blank = ds.variables[flags].isnull() | (ds.variables[flags] == "")
            raw = blank & ds.variables[named[f"{key}_adjusted"]].isnull()
        else:
            continue
        for suffix in ("", "_qc"):
            own, adjusted = named.get(f"{key}{suffix}"), named.get(f"{key}_adjusted{suffix}")
            if own and adjusted:
                variable = ds.variables[own]
                best = variable.copy(data=variable.where(raw, ds.variables[adjusted]).values)
                ds = ds.assign({own: best, adjusted: best.copy(deep=False)})
                ds.variables[adjusted].attrs.pop("standard_name", None)
        ds = ds.drop_vars([named.get(f"{key}_adjusted_error")], errors="ignore")
    return ds

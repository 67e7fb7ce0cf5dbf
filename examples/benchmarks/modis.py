"""Fill clouds in MODIS land surface temperature, on the cases of two published contests.

python examples/benchmarks/modis.py FILE ...

A file of Heaton et al. (2019) holds `lst_train` and `lst_true`. One of Sarafanov et al. (2020)
holds the record `lst`, and its `test_day` as `truth` and as `cloudy` under several masks.
"""

import argparse
import logging
import time

import numpy as np
import xarray as xr
from scores.probability import crps_for_ensemble

import xguard  # noqa: F401

MASKS = (2, 5, 7)  # These hide about a sixth, a half, and nearly all of the image.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+")
logging.getLogger("xguard").setLevel(logging.WARNING)
xr.set_options(use_numbagg=False)  # Where it is installed, compiling it would be timed too.


def report(name, known, truth, **day):
    began = time.perf_counter()
    members = known.guard.assimilate(seed=1).sel(day, drop=True)
    seconds, truth = time.perf_counter() - began, truth.where(known.sel(day, drop=True).isnull())
    error = members.mean("realization") - truth
    figures = {
        "MAE": abs(error).mean(),
        "RMSE": (error**2).mean() ** 0.5,
        "spread": members.var("realization", ddof=1).where(error.notnull()).mean() ** 0.5,
        "CRPS": crps_for_ensemble(members, truth, "realization", method="fair"),
    }
    print(
        f"{name}: {seconds:.0f} s", *(f"{k} {float(v):.2f}" for k, v in figures.items()), sep=", "
    )


for file in parser.parse_args().files:
    ds = xr.load_dataset(file)
    if "lst_train" in ds:
        report(file, ds.lst_train, ds.lst_true)
    for mask in MASKS if "cloudy" in ds else ():
        day = np.datetime64(ds.test_day, "ns")
        cloudy = ds.cloudy.isel(case=mask, drop=True).expand_dims(time=[day])
        record = xr.concat([ds.lst, cloudy], "time").sortby("time")
        report(f"{file}, {float(ds.case[mask]):.0f}% hidden", record, ds.truth, time=day)

"""Both priors, fitted on 2013 of 6-hourly NCEP/NCAR air temperature, forecasting 2014.

python examples/benchmarks/forecast_skill.py air_temperature.nc

The file is xarray's tutorial set "air_temperature".
"""

import argparse
import contextlib
import io
import time

import numpy as np
import xarray as xr

import xguard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("grid")
parser.add_argument("--minutes", type=float, default=3)
args = parser.parse_args()

air = xr.load_dataset(args.grid).air
past, fit = air.sel(time="2013"), xguard.fit  # naming it loads torch, before any clock starts
starts = range(len(past) + 8, len(air) - 20, 29)
leads = np.array([1, 4, 20])


def rms(errors):
    """Over starts and cells, for each lead."""
    return np.sqrt(np.mean(np.square(errors), axis=(0, 2, 3)))


rows = {"hours ahead": 6 * leads}
same_hour = leads - 4 * np.ceil(leads / 4).astype(int)  # the latest frame at that time of day
rows["persistence, RMSE"] = rms([air[s + leads].values - air[s].values for s in starts])
rows["yesterday's, RMSE"] = rms([air[s + leads].values - air[s + same_hour].values for s in starts])
for kind in ("gaussian", "diffusion"):
    began = time.perf_counter()
    model = fit(past, kind, minutes=args.minutes, seed=0)
    print(f"{kind} fit: {time.perf_counter() - began:.0f} s")
    errors, spreads = [], []
    for start in starts:
        with contextlib.redirect_stdout(io.StringIO()):
            ensemble = air[: start + 1].guard.forecast(20, model=model, seed=0)[:, leads - 1]
        errors.append(ensemble.mean("realization") - air[start + leads])
        spreads.append(ensemble.std("realization", ddof=1))
    rows[f"{kind}, RMSE"], rows[f"{kind}, spread"] = rms(errors), rms(spreads)
for name, values in rows.items():
    print(f"{name:<20}", *(f"{value:7.2f}" for value in values))

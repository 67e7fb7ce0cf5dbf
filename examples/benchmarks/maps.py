"""Forecasts of a record of maps: the learned prior beside the Gaussian one and persistence.

python examples/benchmarks/maps.py RECORD FIRST_TEST_TIME --leads 1 3 6

Both priors are fitted to the frames before that time, and scored on starts after it.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import xguard
from xguard.summary import quietly

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("record", type=Path)
parser.add_argument("split", type=pd.Timestamp)
parser.add_argument("--leads", type=int, nargs="+", default=[1, 4])
parser.add_argument("--starts", type=int, default=60)
parser.add_argument("--minutes", type=float, default=10)
parser.add_argument("--model", type=Path, help="a file that keeps the learned prior between runs")
args = parser.parse_args()

ds = xr.load_dataset(args.record)
first = int((ds.time < args.split).sum())
past, longest = ds.isel(time=slice(first)), max(args.leads)
starts = np.linspace(first + 8, ds.sizes["time"] - longest - 1, args.starts).astype(int)

with quietly():
    if args.model and args.model.exists():
        learned = xguard.load(args.model)
    else:
        learned = past.guard.fit(minutes=args.minutes, seed=0)
        if args.model:
            learned.save(args.model)
    rows = {}
    for kind, model in (("gaussian", past.guard.fit("gaussian")), ("learned", learned)):
        forecast = ds.guard.forecast(longest, start=ds.time[starts], model=model, members=8, seed=0)
        scores = forecast.guard.verify(ds, by="lead")
        for name in ds.data_vars:
            for score in ("crps", "rmse", "spread_skill"):
                values = scores[f"{name}_{score}"].values
                rows[name, score, kind] = values[np.array(args.leads) - 1]

weights = np.cos(np.radians(ds["lat"])) if "lat" in ds.dims else xr.ones_like(ds["time"][0], float)
for name, field in ds.data_vars.items():
    misses = (field[starts] - field[starts + lead].values for lead in args.leads)
    rows[name, "crps", "persistence"] = [float(abs(m).weighted(weights).mean()) for m in misses]
print(pd.DataFrame(rows, args.leads).T.sort_index().to_string(float_format="{:.3g}".format))

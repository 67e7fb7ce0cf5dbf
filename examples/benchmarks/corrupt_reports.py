"""Analyses from hourly city temperatures, as repaired (`tas`) and as published (`tas_raw`).

python examples/benchmarks/corrupt_reports.py air_temperature.nc us_cities_hourly_2013-2014.nc

Many raw values lost their decimal point. The prior and the biases see 2013.
"""

import argparse

import xarray as xr

import xguard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("grid")
parser.add_argument("cities")
parser.add_argument("--period", nargs=2, default=["2014-10", "2014-12"])
args = parser.parse_args()

air, cities = xr.load_dataset(args.grid).air, xr.load_dataset(args.cities)
past, period = air.sel(time="2013"), slice(*args.period)
corrupt = (abs(cities.tas - cities.tas_raw) > 1).sel(time=period).mean()
print(f"== {float(corrupt):.0%} of the period's raw values are corrupt")
options = {"model": xguard.fit(past, "gaussian"), "time": period, "seed": 0}
results = {
    name: past.guard.assimilate(cities, match={"air": name}, **options)
    for name in ("tas", "tas_raw")
}
for name, result in results.items():
    errors = (result.mean("realization") - air).sel(lat=slice(48, 30), lon=slice(237, 285))
    print(f"== {name}: RMSE {float((errors**2).mean() ** 0.5):.3f} K over the United States")

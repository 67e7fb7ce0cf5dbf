"""Real stations into a real grid: with no observations, untuned, and with a diffusion prior.

python examples/stations.py air_temperature_daily_localday.nc uscrn_daily_2013-2014.nc

The grid is daily NCEP/NCAR air temperature (`air`), and the stations are the US Climate Reference
Network's. Only 2013 of the grid is used; January 2014 is analysed from the stations.
"""

import argparse

import xarray as xr

import xguard  # noqa: F401  (registers .guard)

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("grid")
parser.add_argument("stations")
parser.add_argument("--minutes", type=float, default=10, help="the training budget")
parser.add_argument("--figure", default="stations.png")
args = parser.parse_args()

record = xr.open_dataset(args.grid)
grid, january = record.sel(time="2013"), slice("2014-01", "2014-01")
gaussian, diffusion = grid.guard.fit("gaussian"), grid.guard.fit(minutes=args.minutes, seed=0)
results = {
    "no observations": grid.guard.forecast(lead=31, model=gaussian, seed=0),
    "Gaussian prior": grid.guard.assimilate(args.stations, time=january, model=gaussian, seed=0),
    "diffusion prior": grid.guard.assimilate(args.stations, time=january, model=diffusion, seed=0),
}

inside = (abs(record.lat - 39) <= 9) & (abs(record.lon - 261) <= 24)
scores = {
    name: own.guard.verify(record, by=inside).sel(region=True) for name, own in results.items()
}
print("\nJanuary 2014 over the United States, against the grid")
for name, own in scores.items():
    print(f"{name:<17} RMSE {own.air_rmse:.2f} K, spread {own.air_spread:.2f} K")

results["diffusion prior"].guard.plot(obs=args.stations, time="2014-01-06").savefig(
    args.figure, dpi=80
)
print(f"Wrote {args.figure}")

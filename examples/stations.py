"""Real stations into a real grid: first untuned, then with a diffusion prior and a forecast.

python examples/stations.py air_temperature_daily_localday.nc uscrn_daily_2013-2014.nc

The grid is daily NCEP/NCAR air temperature (`air`), and the stations are the US Climate Reference
Network's. Only 2013 of the grid is used; January 2014 is analysed from the stations.
"""

import argparse

import xarray as xr
from matplotlib.figure import Figure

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
grid = record.sel(time="2013")
obs = xr.open_dataset(args.stations)
january = slice("2014-01", "2014-01")

untuned = grid.guard.assimilate(obs, time=january, seed=0).guard.stats()
model = grid.guard.fit(kind="diffusion", minutes=args.minutes, seed=0)
analysis = grid.guard.assimilate(obs, time=january, model=model, seed=0)
forecast = analysis.guard.forecast(lead=10, seed=0).guard.stats()
analysis = analysis.guard.stats()

if record.time[-1] >= analysis.time[-1]:
    print("\nJanuary 2014 over the United States, against the grid")
    for name, result in {
        "no observations": grid.guard.forecast(lead=31, seed=0).guard.stats(),
        "Gaussian prior": untuned,
        "diffusion prior": analysis,
    }.items():
        squares = (
            xr.Dataset({"RMSE": result.air_mean - record.air, "spread": result.air_spread}) ** 2
        )
        scores = squares.sel(lat=slice(48, 30), lon=slice(237, 285)).mean() ** 0.5
        print(f"{name:<17} RMSE {scores.RMSE:.2f} K, spread {scores.spread:.2f} K")

rows = {
    "Gaussian prior, analysis": untuned.isel(time=-1),
    "Diffusion prior, analysis": analysis.isel(time=-1),
    "Diffusion prior, 2-day forecast": forecast.isel(time=1),
}
figure = Figure(figsize=(12, 9), layout="constrained")
for axes, (title, day) in zip(figure.subplots(len(rows), 2), rows.items(), strict=True):
    styles = {
        "mean": {"cmap": "viridis", "vmin": 235, "vmax": 300},
        "spread": {"cmap": "magma_r", "vmin": 0, "vmax": 8},
    }
    for axis, (statistic, style) in zip(axes, styles.items(), strict=True):
        day[f"air_{statistic}"].plot(ax=axis, cbar_kwargs={"label": f"{statistic} [K]"}, **style)
        axis.autoscale(False)
        axis.scatter(obs.lon % 360, obs.lat, s=3, color="black", linewidths=0)
        axis.set_title(f"{title}, {day.time.dt.strftime('%d %b %Y').item()}")
figure.savefig(args.figure, dpi=100)
print(f"Wrote {args.figure}")

"""Stations alone, against PyKrige's ordinary kriging of each frame.

python examples/benchmarks/stations_alone.py STATIONS VARIABLE PERIOD   withholds spatial blocks
python examples/benchmarks/stations_alone.py --large                    10,000 onto a million cells
"""

import argparse
import logging
import resource
import time

import numpy as np
import xarray as xr
from pykrige import OrdinaryKriging, UniversalKriging
from scipy.cluster.vq import kmeans2

import xguard  # noqa: F401
from xguard.grid.variables import ground_height

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("stations", nargs="?")
parser.add_argument("variable", nargs="?")
parser.add_argument("period", nargs="?")
parser.add_argument("--large", action="store_true")
args = parser.parse_args()
logging.getLogger("xguard").setLevel(logging.WARNING)


def large():
    rng = np.random.default_rng(0)
    waves = rng.normal(size=(2, 300)) * (scale := 2.0 ** rng.uniform(-2, 3, 300))
    phase = rng.uniform(0, 2 * np.pi, 300)

    def truth(lat, lon):
        return np.cos(np.stack([lat, lon], -1) @ waves + phase) @ (0.1 / scale)

    lat, lon = rng.uniform(40, 60, 10_000), rng.uniform(0, 20, 10_000)
    values = truth(lat, lon) + 0.1 * rng.normal(size=len(lat))
    obs = xr.Dataset({"u": ("site", values)}, {"lat": ("site", lat), "lon": ("site", lon)})
    grid = xr.Dataset(coords={"lat": np.linspace(40, 60, 1000), "lon": np.linspace(0, 20, 1000)})
    start = time.perf_counter()
    result = grid.guard.assimilate(obs, error=0.1, seed=0).u[:, ::10, ::10]
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    error = result.mean("realization") - truth(*np.meshgrid(result.lat, result.lon, indexing="ij"))
    spread = float(result.var("realization", ddof=1).mean() ** 0.5)
    print(
        f"{seconds:.0f} s, {peak / 1e6:.1f} GB, RMSE {float(error.std()):.3f}, spread {spread:.3f}"
    )


def kriged(used, places):
    """Fit an exponential variogram to each frame, with height as a drift where it is known."""
    ground, frames = ground_height(places), []
    squeeze = np.cos(np.radians(float(used.lat.mean())))
    at, to = ((own.lon.values * squeeze, own.lat.values) for own in (used, places))
    for values in used.transpose("time", "station").values.astype(float):
        seen = np.isfinite(values)
        if seen.sum() < 5 or not np.ptp(values[seen]):
            frames.append(np.full(len(to[0]), np.nanmean(values if seen.any() else used.values)))
            continue
        data, options = (at[0][seen], at[1][seen], values[seen], "exponential"), {}
        if ground:
            drift = [used[ground[0]].values[seen].astype(float)]
            model = UniversalKriging(*data, drift_terms=["specified"], specified_drift=drift)
            options = {"specified_drift_arrays": [places[ground[0]].values.astype(float)]}
        else:
            model = OrdinaryKriging(*data)
        frames.append(model.execute("points", *to, **options)[0])
    return np.array(frames)


def withheld():
    obs = xr.load_dataset(args.stations)[args.variable].sel(time=args.period)
    obs = obs.dropna("station", how="all").transpose("time", "station")
    obs = obs.isel(station=(abs(obs.lat.values - np.median(obs.lat)) < 15))  # Islands are far off.
    blocks = kmeans2(
        np.stack([obs.lat, obs.lon], 1), min(16, obs.sizes["station"]), minit="++", seed=0
    )[1]
    members, peer = np.full((32, *obs.shape), np.nan), np.full(obs.shape, np.nan)
    for fold in range(4):
        held = blocks % 4 == fold
        used, places = obs.isel(station=~held), obs.isel(station=held).coords.to_dataset()
        members[..., held] = places.guard.assimilate(used, seed=0)[args.variable]
        peer[:, held] = kriged(used, places)
    error = np.nanmean((members.mean(0) - obs.values) ** 2) ** 0.5
    spread = members.var(0, ddof=1)[obs.notnull().values].mean() ** 0.5
    print(f"{obs.sizes['station']} stations, {obs.sizes['time']} steps")
    rival = np.nanmean((peer - obs.values) ** 2) ** 0.5
    print(f"RMSE: xguard {error:.3f} (spread {spread:.3f}), PyKrige {rival:.3f}")
    errors = members - members.mean(0), obs.values - members.mean(0)
    print(
        "Spread and RMSE of the period's mean:",
        *(f"{np.mean(np.nanmean(e, -2) ** 2) ** 0.5:.3f}" for e in errors),
    )

    sides = {name: np.linspace(*np.quantile(obs[name], [0, 1]), 50) for name in ("lat", "lon")}
    grid, flat = (
        xr.Dataset(coords=sides),
        obs.reset_coords(drop=True).assign_coords(lat=obs.lat.variable, lon=obs.lon.variable),
    )
    for name, call in {
        "xguard, 32 members": lambda: grid.guard.assimilate(flat, seed=0),
        "PyKrige, the mean": lambda: kriged(flat, grid.stack(cell=["lat", "lon"])),
    }.items():
        start = time.perf_counter()
        call()
        print(f"Onto 50 x 50 cells, {name}: {time.perf_counter() - start:.1f} s")


large() if args.large else withheld()

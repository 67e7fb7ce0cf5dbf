"""The three priors, with the same data and budget, in forecasts and in an analysis.

python examples/benchmarks/priors.py weather --grid air_temperature.nc
python examples/benchmarks/priors.py lorenz96
python examples/benchmarks/priors.py navier-stokes --diffusion diffusion.safetensors

The grid is xarray's tutorial set "air_temperature". For Navier-Stokes, both learned priors come
from `examples/train_navier_stokes.py`.
"""

import argparse
import time

import numpy as np
import xarray as xr

import xguard
from xguard.summary import quietly

KINDS = ("gaussian", "diffusion", "interpolant")
MEMBERS, ANALYSED = 32, 30

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("case", choices=["weather", "lorenz96", "navier-stokes"])
parser.add_argument("--grid")
parser.add_argument("--diffusion")
parser.add_argument("--minutes", type=float, default=2)
args = parser.parse_args()

trained, options = {}, {}
if args.case == "weather":
    air = xr.load_dataset(args.grid).air
    record, test = air.sel(time="2013"), air.sel(time="2014")
    leads, every, observed, error = [1, 4, 20], 29, 60, 0.5
elif args.case == "lorenz96":
    record, test = xguard.datasets.lorenz96(20_000, seed=1).u, xguard.datasets.lorenz96(seed=2).u
    leads, every, observed, error = [1, 20, 60], 40, 10, 1.0
    options = {"periodic": "x", "history": 1}
else:
    record = xguard.datasets.navier_stokes(500, trajectories=64, seed=1).vorticity
    test = xguard.datasets.navier_stokes(200, seed=2).vorticity
    leads, every, observed, error = [1, 2, 4], 12, 20, 0.3
    options = {"periodic": ["y", "x"], "history": 1}
    trained = {"diffusion": args.diffusion, "interpolant": "navier-stokes"}

rng = np.random.default_rng(0)
starts = np.arange(8, len(test) - max(leads), every)
truth = np.stack([test.values[start + np.array(leads)] for start in starts])
later = test[9 : 9 + ANALYSED]
seen = rng.permutation(later[0].size).reshape(later[0].shape) < observed
obs = (later + error * rng.standard_normal(later.shape)).where(np.broadcast_to(seen, later.shape))


def scores(members: np.ndarray, truth: np.ndarray) -> str:
    """Fair CRPS, the mean's RMSE, and the spread."""
    count = len(members)
    ranks = (2 * np.arange(count) - count + 1) / (count * (count - 1))
    crps = abs(members - truth).mean() - np.tensordot(ranks, np.sort(members, 0), 1).mean()
    miss, spread = np.square(members.mean(0) - truth).mean(), members.var(0, ddof=1).mean()
    return f"{crps:.3g} / {miss**0.5:.3g} ({spread**0.5:.3g})"


print("CRPS / RMSE (spread) at leads", leads, "and in the analysis")
misses = (truth - test.values[starts, None]).swapaxes(0, 1)
print("persistence", *(f"{abs(m).mean():.3g} / {np.square(m).mean() ** 0.5:.3g}" for m in misses))
for kind in KINDS:
    with quietly():
        model = trained.get(kind) or record.guard.fit(kind, minutes=args.minutes, seed=0, **options)
        call, began = {"model": model, "members": MEMBERS, "seed": 0}, time.perf_counter()
        forecasts = [test[: start + 1].guard.forecast(max(leads), **call) for start in starts]
        each = (time.perf_counter() - began) / (len(starts) * max(leads))
        analysis = test[:9].guard.assimilate(obs, error=error, **call)
    members = np.stack([forecast.values[:, np.array(leads) - 1] for forecast in forecasts], 1)
    cells = [scores(members[:, :, i], truth[:, i]) for i in range(len(leads))]
    cells += [scores(analysis.values, later.values), f"{1000 * each:.0f} ms a step"]
    print(kind, *cells, sep=" | ")

"""Time and peak memory on a large, dask-backed record that is generated as it is read.

python examples/benchmarks/large_grid.py
"""

import argparse
import resource
import time

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from scipy import fft

import xguard  # noqa: F401  (registers .guard)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=256)
parser.add_argument("--frames", type=int, default=20_000)
parser.add_argument("--stations", type=int, default=5000)
parser.add_argument("--steps", type=int, help="also train a diffusion prior for so many steps")
args = parser.parse_args()

CHUNK, MEMORY, DAYS = 16, 6, 3
ky, kx = np.meshgrid(fft.fftfreq(args.size), fft.rfftfreq(args.size), indexing="ij")
amplitude = 30 / (1 + (ky**2 + kx**2) / 0.02**2) ** 1.5


def frames(first, count):
    """Smooth noise that drifts east, two cells a day, and fades."""
    days = range(first, first + count + MEMORY)
    shape = (args.size, args.size)
    noise = fft.rfft2([np.random.default_rng(day).standard_normal(shape, "f") for day in days])
    fade = 0.7 * np.exp(-4j * np.pi * kx)
    modes = sum(fade**age * noise[MEMORY - age :][:count] for age in range(MEMORY + 1))
    return fft.irfft2(amplitude * modes).astype(np.float32)


def report(what, began):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts in KiB
    print(f"== {what}: {time.perf_counter() - began:.0f} s, peak memory so far {peak:.1f} GB")


count = args.frames // CHUNK * CHUNK
values = da.map_blocks(
    lambda block_id: frames(block_id[0] * CHUNK, CHUNK),
    chunks=((CHUNK,) * (count // CHUNK), args.size, args.size),
    meta=np.empty((0, 0, 0), np.float32),
)
dates = pd.date_range("1970-01-01", periods=count + DAYS)
space = {"lat": np.linspace(30, 60, args.size), "lon": np.linspace(0, 40, args.size)}
record = xr.DataArray(values, {"time": dates[:count], **space}, name="u")
truth = xr.DataArray(frames(count, DAYS), {"time": dates[count:], **space}, name="u")
print(f"== record: {record.nbytes / 2**30:.1f} GB")

began = time.perf_counter()
model = record.guard.fit("gaussian")
report("Gaussian fit", began)

rng = np.random.default_rng(0)
places = {c: ("station", rng.uniform(v[0], v[-1], args.stations)) for c, v in space.items()}
obs = truth.interp(xr.Dataset(places).data_vars)
obs += 0.2 * rng.standard_normal(obs.shape)
for name, call in {
    "forecast": lambda: record.guard.forecast(DAYS, model=model, seed=0),
    "analysis": lambda: record.guard.assimilate(obs, model=model, error=0.2, seed=0),
}.items():
    began = time.perf_counter()
    ensemble = call().compute()
    error = float(((ensemble.mean("realization") - truth) ** 2).mean() ** 0.5)
    spread = float(ensemble.var("realization", ddof=1).mean() ** 0.5)
    report(f"{name} of {DAYS} days, RMSE {error:.2f}, spread {spread:.2f}", began)

if args.steps:
    began = time.perf_counter()
    record.guard.fit("diffusion", steps=args.steps, seed=0)
    report(f"diffusion fit of {args.steps} steps", began)

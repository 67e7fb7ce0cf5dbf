"""How the time of an analysis grows with ten times the frames, the cells or the observations."""

import argparse
import time

import numpy as np
import pandas as pd
import xarray as xr
from scipy import ndimage

import xguard
from xguard.summary import quietly

RECORD, ERROR = 300, 0.3
CASES = [  # side of the grid, frames, observations in each
    (64, 16, 1000),
    (64, 160, 1000),
    (202, 16, 1000),
    (202, 16, 100),
    (202, 16, 10_000),
]


def drifting(side: int, frames: int) -> xr.Dataset:
    """Smooth anomalies of unit size that drift and fade."""
    noise = np.random.default_rng(0).standard_normal((frames + 30, side, side), np.float32)
    u = ndimage.gaussian_filter(noise, (0, 4, 4), mode="wrap")
    for t in range(1, len(u)):
        u[t] += 0.9 * np.roll(u[t - 1], 1, 1)
    coords = {"time": np.arange(frames), "y": np.arange(side), "x": np.arange(side)}
    return xr.Dataset({"u": (tuple(coords), u[30:] / u[30:].std())}, coords)


def observed(truth: xr.DataArray, count: int) -> pd.DataFrame:
    rng = np.random.default_rng(1)
    y, x = (xr.DataArray(rng.uniform(0, truth.sizes["x"] - 1, count), dims="s") for _ in range(2))
    values = truth.interp(y=y, x=x)
    return (values + ERROR * rng.standard_normal(values.shape)).to_dataframe().reset_index()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    models = {}
    print("   cells frames observations  seconds   RMSE spread")
    for side, frames, count in (CASES[i] for i in parser.parse_args().cases):
        ds = drifting(side, RECORD + frames)
        record, truth = ds.isel(time=slice(RECORD)), ds.u[RECORD:]
        if side not in models:
            models[side] = record.guard.fit("gaussian")
        obs, began = observed(truth, count), time.perf_counter()
        with quietly():
            result = xguard.assimilate(record, obs, model=models[side], error=ERROR, seed=0).u
        seconds = time.perf_counter() - began
        error = float(((result.mean("realization") - truth) ** 2).mean()) ** 0.5
        spread = float(result.var("realization", ddof=1).mean()) ** 0.5
        print(f"{side**2:8} {frames:6} {count:12} {seconds:8.1f} {error:6.3f} {spread:6.3f}")


if __name__ == "__main__":
    main()

"""Time and peak memory to read ten million observations from NetCDF and place them on a grid."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import xguard
from xguard.grid.gridded import Gridded
from xguard.observations.ingest import ingest

DAYS, STATIONS = 100, 4000


def grid() -> xr.Dataset:
    lat, lon = np.arange(-87.5, 90, 5), np.arange(0, 360, 5.0)
    values = 280 + np.random.default_rng(0).standard_normal((60, len(lat), len(lon)), np.float32)
    coords = {"time": pd.date_range(end="2019-12-31", periods=60), "lat": lat, "lon": lon}
    attrs = {"units": "K", "cell_methods": "time: mean"}
    return xr.Dataset({"tas": (tuple(coords), values, attrs)}, coords)


def write(path: Path, layout: str, count: int) -> None:
    """Scattered points, or stations in a contiguous ragged array."""
    rng = np.random.default_rng(1)
    places, along = (count, "obs") if layout == "points" else (STATIONS, "station")
    seconds = {"units": "seconds since 2020-01-01"}
    ds = xr.Dataset(
        {
            "tas": ("obs", 7 + rng.standard_normal(count, np.float32), {"units": "degC"}),
            "time": ("obs", rng.integers(0, DAYS * 86400, count, np.int32), seconds),
            "lat": (along, rng.uniform(-90, 90, places).astype(np.float32)),
            "lon": (along, rng.uniform(-180, 180, places).astype(np.float32)),
        }
    )
    if layout == "stations":
        ds["name"] = along, [f"station {i}" for i in range(places)], {"cf_role": "timeseries_id"}
        ds["size"] = along, np.full(places, count // places), {"sample_dimension": "obs"}
    ds.to_netcdf(path)


def measure(path: Path, stage: str) -> None:
    ds = grid()
    model = ds.guard.fit("gaussian") if stage == "prepared" else None
    began = time.perf_counter()
    if stage == "read":
        xguard.read_observations(path)
    elif stage == "located":
        gridded = Gridded(ds)
        ingest(gridded, path)
    else:  # all that precedes sampling: checks, biases, merging and the graph
        ds.guard.assimilate(
            path, model=model, time=slice("2020-01-01", "2020-01-15"), chunks="auto"
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # on Linux
    print(f"{path.stem:<9}{stage:<9}{time.perf_counter() - began:6.1f} s {peak:5.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10**7)
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        path = Path(args.only[0])
        return (
            write(path, path.stem, args.count)
            if args.only[1] == "write"
            else measure(path, args.only[1])
        )
    with tempfile.TemporaryDirectory() as folder:
        for layout in ("points", "stations"):
            for stage in ("write", "read", "located", "prepared"):  # each with its own peak
                only = ["--only", f"{folder}/{layout}.nc", stage]
                subprocess.run(
                    [sys.executable, __file__, f"--count={args.count}", *only], check=True
                )
    return None


if __name__ == "__main__":
    main()

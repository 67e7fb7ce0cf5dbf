"""Speed and memory, each beside its baseline from the same run. Use an idle machine and one thread.

OMP_NUM_THREADS=1 python examples/benchmarks/speed.py [MEASURE ...] [--radar RADAR MODEL]
    [--stations GRID STATIONS PYTHON]

"lorenz96" and --radar run other packages too: install the extra `peers`. gridpp has no build for
Python 3.15, so --stations takes the PYTHON of an older environment that has it.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import peers
import xarray as xr
from distributed import Client, LocalCluster
from scipy import ndimage

import xguard

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
# Linux's own count is read, since getrusage would give the parent's peak.
PEAK = "print(int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) / 1024)"


def timed(call, repeats=2):
    """Return the least time of some `repeats`, and the result."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - began)
    return min(times), result


def in_a_new_process(code):
    output = subprocess.check_output([sys.executable, "-c", code], stderr=subprocess.DEVNULL)
    return float(output.split()[-1])


def weather(frames=200, rows=24, columns=48, levels=1, stations=100):
    """Return smooth anomalies that drift east, and noisy stations in them."""
    rng, shape = np.random.default_rng(0), (frames, levels, rows, columns)
    values = 20 * ndimage.gaussian_filter(rng.standard_normal(shape, "f"), (0, 1, 3, 3))
    for frame in range(1, frames):
        values[frame] += 0.8 * np.roll(values[frame - 1], 1, -1)
    coords = {"time": pd.date_range("2020", periods=frames, freq="6h"), "level": range(levels)}
    coords |= {"lat": np.linspace(35, 60, rows), "lon": np.linspace(0, 50, columns)}
    truth = xr.Dataset({"u": (tuple(coords), values)}, coords)
    places = {"lat": rng.uniform(35, 60, stations), "lon": rng.uniform(0, 50, stations)}
    places = {name: xr.DataArray(own, dims="station") for name, own in places.items()}
    if levels > 1:
        places["level"] = xr.DataArray(rng.uniform(0, levels - 1, stations), dims="station")
    truth = truth.squeeze(drop=True)
    return truth, truth.interp(places) + 0.2 * rng.standard_normal((frames, stations))


def against(sides):
    for name, (call, score) in sides.items():
        seconds, result = timed(call, 1 if name == "gridpp" else 2)
        print(f"  {name}: {seconds:.2f} s, error {score(result):.3f}")


def calls():
    """Every call, on a small and a large grid: 180 frames to learn from, and 20 to sample."""
    table = {}
    for rows, columns, count in (24, 48, 100), (96, 192, 2000):
        truth, obs = weather(200, rows, columns, stations=count)
        with tempfile.TemporaryDirectory() as folder:
            table[f"{rows} x {columns}, {count} stations"] = each_call(truth, obs, Path(folder))
    print(pd.DataFrame(table).round(2))


def each_call(truth, obs, folder):
    record, later, times = truth.isel(time=slice(180)), obs.isel(time=slice(180, None)), {}
    times["fit"], model = timed(lambda: record.guard.fit("gaussian"), 1)
    options = {"model": model, "seed": 0}
    forecast, stored = partial(record.guard.forecast, 20, **options), {"overwrite": True}
    analyse = partial(record.guard.assimilate, later, error=0.2, **options)
    times["assimilate"], analysis = timed(analyse, 1)
    cloudy = truth.isel(time=slice(180, 182)).where(np.sin(truth.lat + truth.lon / 3) < 0.5)
    model.save(folder / "model")
    record.to_netcdf(folder / "record.nc")
    obs.to_dataframe().to_csv(folder / "obs.csv")
    command = f"-m xguard forecast record.nc --model model --lead 20 -o {folder}/out.zarr"
    quiet = {"cwd": folder, "check": True, "capture_output": True}
    others = {
        "assimilate, into a store": lambda: analyse(store=folder / "a.zarr", **stored),
        "forecast": forecast,
        "forecast, lazy": lambda: forecast(chunks="auto").compute(),
        "forecast, into a store": lambda: forecast(store=folder / "f.zarr", **stored),
        "forecast, command line": lambda: subprocess.run(
            [sys.executable, *command.split()], **quiet
        ),
        "hindcasts, 5 of 4 steps": lambda: truth.guard.forecast(
            4, start=truth.time[180:195:3], **options
        ),
        "gap filling, 2 frames": lambda: cloudy.guard.assimilate(**options),
        "stations alone": lambda: truth[["lat", "lon"]].guard.assimilate(later, seed=0),
        "at": lambda: analysis.guard.at(obs),
        "verify, against the grid": lambda: analysis.guard.verify(truth),
        "verify, against stations": lambda: analysis.guard.verify(later),
        "cross_validate, 2 folds": lambda: record.guard.cross_validate(
            later, folds=2, error=0.2, **options
        ),
        "stats": lambda: analysis.guard.stats(thresholds=0),
        "reading a CSV of 200 frames": lambda: xguard.read_observations(folder / "obs.csv"),
    }
    return times | {name: timed(call, 1)[0] for name, call in others.items()}


def scaling():
    """The time and the traced memory of an analysis, or of hindcasts, at ten times one size."""

    def cost(frames=10, members=16, starts=0, **sizes):
        truth, obs = weather(120 + frames + starts, **{"levels": 2, "stations": 200} | sizes)
        record = truth.isel(time=slice(120))
        options = {"model": record.guard.fit("gaussian"), "members": members, "seed": 0}
        call = partial(record.guard.assimilate, obs.isel(time=slice(120, None)), error=0.2)
        if starts:
            call = partial(truth.guard.forecast, frames, start=truth.time[120 : 120 + starts])
        seconds = timed(partial(call, **options))[0]
        tracemalloc.start()
        call(**options)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([seconds, peak])

    usual = cost()
    larger = {
        "cells": cost(rows=76, columns=152) / usual,
        "levels": cost(levels=20) / usual,
        "frames": cost(frames=100) / usual,
        "members": cost(members=160) / usual,
        "observations": cost(stations=2000) / usual,
        "starts": cost(starts=40) / cost(starts=4),
    }
    print(pd.DataFrame(larger, ["time", "NumPy's memory"]).T.round(1))


def ks():
    """640 frames of Kuramoto-Sivashinsky, for each of 32 members."""
    truth = xguard.datasets.ks(641, seed=1)
    start, rng = truth.isel(time=[0]), np.random.default_rng(0)
    obs = (truth + 0.01 * rng.standard_normal(truth.u.shape)).isel(time=slice(1, None))
    obs = obs.where(rng.random(obs.u.shape) < 0.01)
    print(f"  forecast: {timed(lambda: start.guard.forecast(640))[0] / 32:.2f} s")
    seconds = timed(lambda: start.guard.assimilate(obs, error=0.01), 1)[0]
    print(f"  analysis with 1% observed: {seconds / 32:.2f} s")


def workers():
    """Two workers against one."""
    flame, eddies = xguard.datasets.ks(), xguard.datasets.navier_stokes(17, seed=3).vorticity
    cases = {
        "KS forecast of 256 members": lambda: flame.guard.forecast(640, members=256),
        "Navier-Stokes analysis": lambda: eddies[:1].guard.assimilate(
            eddies[1:, ::6, ::6] + 0.1, error=0.3
        ),
    }
    times = []
    for count in (1, 2):
        with LocalCluster(n_workers=count, threads_per_worker=1, **LOOPBACK) as pool, Client(pool):
            flame.guard.forecast(2)  # The workers import torch.
            times.append([timed(call)[0] for call in cases.values()])
    for name, one, two in zip(cases, *times, strict=True):
        print(f"  {name}: {one:.1f} s on one, {one / two:.2f} times as fast on two")


def streaming():
    """The peak memory of a KS forecast of 640 frames, and of one ten times as long."""
    ways = {"store=": "store={path!r})", "to_zarr": "chunks='auto').to_zarr({path!r})"}
    for name, way in ways.items():
        with tempfile.TemporaryDirectory() as folder:
            call = f"import xguard; xguard.datasets.ks().guard.forecast({{lead}}, {way}; {PEAK}"
            short, long = (
                in_a_new_process(call.format(lead=lead, path=f"{folder}/{lead}"))
                for lead in (640, 6400)
            )
        print(f"  {name}: {short:.0f} MB, and {long - short:+.0f} MB")


def lorenz96():
    """1,000 cycles of Lorenz-96 with 7 members."""
    against(peers.lorenz96())


if __name__ == "__main__":
    measures = {f.__name__: f for f in (calls, scaling, ks, workers, streaming, lorenz96)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"of {', '.join(measures)}")
    parser.add_argument("--stations", nargs=3, help="daily air temperature, USCRN, gridpp's Python")
    parser.add_argument("--radar", nargs=2, help="radar rain, and a file that keeps its model")
    args = parser.parse_args()
    logging.getLogger("xguard").setLevel(logging.WARNING)
    xr.set_options(use_numbagg=False)  # Where it is installed, compiling it would be timed too.
    for name in args.measures or ([] if args.stations or args.radar else measures):
        print(measures[name].__doc__, flush=True)
        measures[name]()
    for sides, files in (peers.stations, args.stations), (peers.radar, args.radar):
        if files:
            print(sides.__doc__, flush=True)
            against(sides(*files))

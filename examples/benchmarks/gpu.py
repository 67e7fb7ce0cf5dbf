"""Test xguard on a GPU, and time it beside the same machine's CPU. It needs no outside data.

python examples/benchmarks/gpu.py [--device cpu] [--short] [--count] [CASE ...]
"""

import argparse
import logging
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import dask
import numpy as np
import torch
import xarray as xr
from scipy import ndimage
from torch.utils._python_dispatch import TorchDispatchMode

import xguard
from xguard.training.data import batch_size

ROOT = Path(__file__).parents[2]

Case = Callable[[str], xr.Dataset | xguard.Model]
"""A call that is ready to run on the device that it is given."""


def smooth_flow(frames: int, size: int) -> xr.DataArray:
    """Smooth anomalies that drift along x."""
    noise = np.random.default_rng(0).standard_normal((frames, size, size), "f")
    values = 20 * ndimage.gaussian_filter(noise, (0, 6, 6))
    for frame in range(1, frames):
        values[frame] += 0.8 * np.roll(values[frame - 1], 1, -1)
    coords = {"time": np.arange(frames), "y": np.arange(size), "x": np.arange(size)}
    return xr.DataArray(values, coords, name="t")


def forecast(start: xr.Dataset, lead: int, members: int) -> Case:
    return lambda device: start.guard.forecast(lead, members=members, seed=0, device=device)


def shipped_analysis(truth: xr.Dataset, spacing: int) -> Case:
    obs = truth.isel(time=slice(1, None), x=slice(None, None, spacing))
    start = truth.isel(time=[0])
    return lambda device: start.guard.assimilate(obs, error=0.1, seed=0, device=device)


def gaussian_analysis(size: int, stations: int, steps: int) -> Case:
    rng, truth = np.random.default_rng(1), smooth_flow(100 + steps, size)
    record = truth[:-steps].to_dataset()
    places = {dim: xr.DataArray(rng.uniform(0, size - 1, stations), dims="station") for dim in "yx"}
    obs = truth[-steps:].interp(places) + 0.2 * rng.standard_normal((steps, stations))
    options = {"model": record.guard.fit("gaussian"), "error": 0.2, "members": 64, "seed": 0}
    return lambda device: record.guard.assimilate(obs, device=device, **options)


def hindcasts(truth: xr.Dataset, starts: int) -> Case:
    options = {"start": truth.time[:starts], "members": 16, "seed": 0}
    return lambda device: truth.guard.forecast(4, device=device, **options)


def training(record: xr.DataArray, steps: int) -> Case:
    """The network has one size on both devices, and each chooses its own batch."""
    options = {"steps": {"mean": steps}, "architecture": xguard.Architecture(32, 1), "seed": 0}

    def fit(device: str) -> xguard.Model:
        threads = torch.get_num_threads()
        torch.set_num_threads(2)  # The baseline is a laptop.
        model = record.guard.fit(device=device, **options)
        torch.set_num_threads(threads)
        batch = batch_size(record[0].size, torch.device(device), on_map=True)
        model.training["rate"] = batch * steps / model.training["stages"]["mean"]["seconds"]
        return model

    return fit


def cases(short: bool) -> dict[str, tuple[str, Callable[[], Case]]]:
    """Each case's description, and a function that prepares it."""
    ks, eddies = xguard.datasets.ks, xguard.datasets.navier_stokes
    lead, members, frames = (8, 64, 2) if short else (640, 1024, 8)
    size, stations, steps = (48, 200, 10) if short else (256, 10_000, 200)
    return {
        "ks": (f"KS forecast, {lead} frames, 32 members", lambda: forecast(ks(), lead, 32)),
        "ks-large": (
            f"KS forecast, {lead} frames, {members} members",
            lambda: forecast(ks(), lead, members),
        ),
        "navier-stokes": (
            f"Navier-Stokes forecast, {frames} frames, {members // 8} members",
            lambda: forecast(eddies(1), frames, members // 8),
        ),
        "kolmogorov": (
            f"Kolmogorov hindcasts, {frames * 2} starts of 4 frames, 16 members",
            lambda: hindcasts(xguard.datasets.kolmogorov(frames * 2), frames * 2),
        ),
        "ks-analysis": (
            f"KS analysis, {lead // 4} frames, 32 members",
            lambda: shipped_analysis(ks(1 + lead // 4), 32),
        ),
        "analysis": (
            f"Gaussian analysis on 32², {5 * frames} steps, 50 stations, 64 members",
            lambda: gaussian_analysis(32, 50, 5 * frames),
        ),
        "analysis-large": (
            f"Gaussian analysis on {size}², 3 steps, {stations} stations, 64 members",
            lambda: gaussian_analysis(size, stations, 3),
        ),
        "training": (
            f"Training on {size // 4}², {steps} steps",
            lambda: training(smooth_flow(400, size // 4), steps),
        ),
    }


class Counter(TorchDispatchMode):
    """Counts operations that do work, and those after which a host would wait for a card."""

    WAITING = frozenset(
        [
            "_local_scalar_dense",
            "equal",
            "nonzero",
            "masked_select",
            "bincount",
            "repeat_interleave",
            "_unique2",
            "unique_consecutive",
            "_linalg_check_errors",
            "_linalg_eigh",
        ]
    )
    operations = waits = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        masked = name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
        self.operations += not function.is_view
        self.waits += masked or name in self.WAITING
        return function(*args, **(kwargs or {}))


def count() -> None:
    """Give the counts of one step, from the difference between a short run and a longer one."""
    ks, flow = xguard.datasets.ks, xguard.datasets.kolmogorov(4)
    eddies = xguard.datasets.navier_stokes(1)
    prepared = {
        "KS forecast": lambda steps: forecast(ks(), steps, 2),
        "Kolmogorov forecast": lambda steps: forecast(flow, steps, 2),
        "Navier-Stokes forecast": lambda steps: forecast(eddies, steps, 2),
        "KS analysis": lambda steps: shipped_analysis(ks(1 + steps), 32),
        "Gaussian analysis": lambda steps: gaussian_analysis(32, 50, steps),
    }
    for name, prepare in prepared.items():
        totals = []
        for steps in (8, 8, 24):  # The first run fills the caches.
            case = prepare(steps)
            with dask.config.set(scheduler="synchronous"), Counter() as counter:
                case("cpu")
            totals.append([counter.operations, counter.waits])
        operations, waits = np.subtract(totals[2], totals[1]) / 16
        print(f"{name}: {operations:.0f} operations and {waits:.0f} waits a step")


def timed(case: Case, device: str) -> tuple[xr.Dataset | xguard.Model, float]:
    began = time.perf_counter()
    result = case(device)
    return result, time.perf_counter() - began


def difference(found: xr.Dataset | xguard.Model, expected: xr.Dataset | xguard.Model) -> str:
    """Compare first frames only, because chaos makes any rounding grow."""
    if isinstance(found, xguard.Model):
        rates = (model.training["rate"] for model in (expected, found))
        return "{:.0f} and {:.0f} windows a second".format(*rates)
    first = {"time": 0, "forecast_period": 0}
    found, expected = (
        ds.to_dataarray().isel(first, missing_dims="ignore") for ds in (found, expected)
    )
    share = ((found - expected) ** 2).mean() ** 0.5 / expected.var("realization").mean() ** 0.5
    return f"the first frames differ by {float(share):.1e} of the spread"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of tests, {', '.join(cases(True))}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--short", action="store_true", help="use sizes that take seconds")
    parser.add_argument("--count", action="store_true", help="only count operations, on the CPU")
    args = parser.parse_args()
    logging.getLogger("xguard").setLevel(logging.WARNING)
    if args.count:
        count()
        return

    failed = 0
    if args.device != "cpu":
        print(torch.cuda.get_device_name(args.device), flush=True)
        if "tests" in args.cases or not args.cases:
            command = [sys.executable, "-m", "pytest", "-q", "-n0", "-k", "cuda", "--tb=short"]
            failed = subprocess.call([*command, *ROOT.glob("tests/**/test_devices.py")], cwd=ROOT)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} CPU threads")
    for name, (description, prepare) in cases(args.short).items():
        if args.cases and name not in args.cases:
            continue
        case = prepare()
        expected, on_cpu = timed(case, "cpu")
        # A card's first call loads kernels and plans convolutions, so the second is the fair one.
        runs = [timed(case, args.device) for _ in range(1 if args.short else 2)]
        found, on_device = runs[-1]
        print(
            f"{description}: {on_cpu:.2f} s on the CPU, {on_device:.2f} s on {args.device} "
            f"({runs[0][1]:.2f} s at first); {difference(found, expected)}",
            flush=True,
        )
    sys.exit(failed)


if __name__ == "__main__":
    main()

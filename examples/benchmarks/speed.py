"""Speed and memory, each beside its baseline from the same run. Use an idle machine.

python examples/benchmarks/speed.py [MEASURE ...]
"""

import argparse
import contextlib
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
import xarray as xr
from distributed import Client, LocalCluster
from scipy import ndimage

import xguard
from xguard.assimilation.coupled import Coupled
from xguard.assimilation.noise import Noise
from xguard.assimilation.propagation import MemberExecutor
from xguard.assimilation.state import State, Step
from xguard.execution.devices import Turn, sampling_on
from xguard.nn.denoisers import StateNetwork
from xguard.summary import quietly

LEAD, MEMBERS = 640, 32
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}


def seconds(call: Callable[[], object], repeats: int = 3) -> float:
    """The least of some `repeats`."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        with quietly():
            call()
        times.append(time.perf_counter() - began)
    return min(times)


def ks_forecast(lead: int = LEAD, members: int = MEMBERS, **options: object) -> Callable:
    start = xguard.datasets.ks()
    return lambda: start.guard.forecast(lead, members=members, seed=0, **options)


def forecast() -> None:
    prior, cpu, phase = xguard.load("ks").prior, torch.device("cpu"), torch.zeros(1, 2)
    start = prior.climatology.encode(torch.tensor(xguard.datasets.ks().u.values[-1:]), phase)

    @sampling_on(Turn("cpu", MEMBERS * prior.geometry.size))
    def plain_loop() -> list[torch.Tensor]:
        state, method = State(start.expand(MEMBERS, 1, -1)), Coupled()
        for i in range(LEAD):
            state = method.advance(
                prior,
                state,
                [Step(i, phase, phase)],
                Noise(0, range(MEMBERS), cpu),
                MemberExecutor(),
            )
        return [prior.climatology.decode(frame, phase).float() for frame in state.frames]

    whole, plain = np.min(
        [[seconds(f, 1) for f in (ks_forecast(), plain_loop)] for _ in range(4)], 0
    )
    print(f"640 frames of KS: {whole / MEMBERS:.3f} s a member")
    print(f"through dask: {whole:.2f} s, {whole / plain - 1:+.0%} on a plain loop")
    guard = seconds(ks_forecast(2, method="guard"), 1) * LEAD / 2
    print(
        f"GUARD, from 2 frames: {guard / MEMBERS:.0f} s a member, {guard / whole:.0f} times as long"
    )

    clock = [0.0]

    def tick(sign: int) -> Callable:
        return lambda *_: clock.__setitem__(0, clock[0] + sign * time.perf_counter())

    with contextlib.ExitStack() as hooks:
        for network in (part for part in prior.modules() if isinstance(part, StateNetwork)):
            hooks.enter_context(network.register_forward_pre_hook(tick(-1)))
            hooks.enter_context(network.register_forward_hook(tick(1)))
        whole = sum(seconds(ks_forecast(), 1) for _ in range(5))
    print(f"outside the network: {1 - clock[0] / whole:.0%}")


def workers() -> None:
    truth = xguard.datasets.navier_stokes(17, seed=3).vorticity
    obs = truth[1:, ::6, ::6] + 0.1
    calls = {
        **{f"KS forecast of {n} members": ks_forecast(members=n) for n in (64, 256)},
        "Navier-Stokes analysis of 16 steps": lambda: truth[:1].guard.assimilate(
            obs, error=0.3, seed=0
        ),
    }
    times = []
    for count in (1, 2):
        with (
            LocalCluster(n_workers=count, threads_per_worker=1, **LOOPBACK) as cluster,
            Client(cluster),
        ):
            seconds(ks_forecast(2), 1)  # the workers import torch
            times.append([seconds(call, 2) for call in calls.values()])
    for name, one, two in zip(calls, *times, strict=True):
        print(f"{name}: {one:.1f} s on one worker, {one / two:.2f} times as fast on two")


def in_a_new_process(code: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1])


def streaming() -> None:
    with tempfile.TemporaryDirectory() as folder:
        short, long = (
            in_a_new_process(
                "import xguard; "
                f"xguard.datasets.ks().guard.forecast({lead}, store={f'{folder}/{lead}'!r}); "
                # Linux's own count, since getrusage would give the parent's peak.
                "print(int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) / 1024)"
            )
            for lead in (LEAD, 10 * LEAD)
        )
    print(f"streamed peak memory: {short:.0f} MB, and {long - short:+.0f} MB at ten times the lead")


def importing() -> None:
    code = "import time, xarray; t = time.time(); import xguard; print(time.time() - t)"
    print(f"import xguard, after xarray: {min(in_a_new_process(code) for _ in range(3)):.3f} s")


def large() -> None:
    """4 variables on 256 by 256, 32 members, 5,000 stations and 20 steps."""
    rng, days, size = np.random.default_rng(0), 140, 256
    fields = 20 * ndimage.gaussian_filter(
        rng.standard_normal((4, days, size, size), "f"), (0, 0, 6, 6)
    )
    for day in range(1, days):
        fields[:, day] += 0.8 * np.roll(fields[:, day - 1], 1, -1)
    coords = {"time": np.arange(days), "y": np.arange(size), "x": np.arange(size)}
    truth = xr.Dataset(
        {name: (tuple(coords), f) for name, f in zip("uvtq", fields, strict=True)}, coords
    )
    record, later = truth.isel(time=slice(-20)), truth.isel(time=slice(-20, None))
    places = {dim: xr.DataArray(rng.uniform(0, size - 1, 5000), dims="station") for dim in "yx"}
    obs = later[["t"]].interp(places) + 0.2 * rng.standard_normal((20, 5000))
    began = time.perf_counter()
    analysis = record.guard.assimilate(obs, error=0.2, seed=0).t
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts in KiB
    error = ((analysis.mean("realization") - later.t) ** 2).mean() ** 0.5
    spread = analysis.var("realization", ddof=1).mean() ** 0.5
    print(f"large analysis: {time.perf_counter() - began:.0f} s with its fit, peak {peak:.1f} GB")
    print(f"  RMSE {error:.2f}, spread {spread:.2f}, climate {later.t.std():.2f}")


if __name__ == "__main__":
    measures = {f.__name__: f for f in (importing, forecast, workers, streaming, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"of {', '.join(measures)}; all by default")
    for name in parser.parse_args().measures or measures:
        measures[name]()

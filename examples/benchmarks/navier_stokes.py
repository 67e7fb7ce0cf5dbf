"""Forecasts of stochastic Navier-Stokes, against many true continuations of the same states.

python examples/benchmarks/navier_stokes.py --diffusion diffusion.safetensors

The diffusion prior comes from `examples/train_navier_stokes.py --kind diffusion`.
"""

import argparse
import time
from functools import partial

import numpy as np
import xarray as xr
from scipy import fft, special, stats

import xguard
from xguard.datasets import stochastic_navier_stokes as flow
from xguard.datasets.simulation import cached
from xguard.summary import quietly

LEADS, POINTS = 2, flow.SHIPPED_POINTS
ROWS = ("follmer", "sigma", "ode", "gaussian step", "diffusion")
COLUMNS = ("mean", "spread", "spectrum", "KL × 1000")


def spectrum(fields: np.ndarray) -> np.ndarray:
    """The mean enstrophy in each whole shell of wavenumbers, from 1 up."""
    k = fft.fftfreq(POINTS, 1 / POINTS)
    shell = np.hypot(k[:, None], k).round().astype(int)
    power = (abs(fft.fft2(fields, norm="forward")) ** 2).mean(0)
    return np.bincount(shell.ravel(), power.ravel())[1 : POINTS // 2]


def divergence(truth: np.ndarray, members: np.ndarray) -> float:
    """KL(truth ‖ members) of total enstrophy, between kernel estimates of one width."""
    p, q = (np.square(fields).mean((1, 2)) for fields in (truth, members))
    width = p.std() * min(len(p), len(q)) ** -0.2
    points = np.linspace(*np.quantile(p, [0.001, 0.999]), 200)[:, None]
    p, q = (stats.norm.pdf(points, sample, width).mean(1) + 1e-300 for sample in (p, q))
    return special.rel_entr(p / p.sum(), q / q.sum()).sum()


def scores(truth: np.ndarray, members: np.ndarray) -> list[float]:
    """The mean's relative error, the ratio of spreads, the worst shell's error, and KL."""
    return [
        np.linalg.norm(members.mean(0) - truth.mean(0)) / np.linalg.norm(truth.mean(0)),
        np.sqrt(members.var(0).sum() / truth.var(0).sum()),
        abs(spectrum(members) / spectrum(truth) - 1).max(),
        1000 * divergence(truth, members),
    ]


def continuations(state: np.ndarray, count: int, seed: int) -> np.ndarray:
    starts, rng = np.broadcast_to(state, (count, *state.shape)), np.random.default_rng(seed)
    return cached(
        "continued", starts, LEADS, partial(flow.integrate, starts, LEADS, rng, points=POINTS)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="navier-stokes")
    parser.add_argument("--diffusion", help="the file of a diffusion prior")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--states", type=int, default=4)
    parser.add_argument("--members", type=int, default=1000)
    parser.add_argument("--continuations", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=7)
    args = parser.parse_args()
    calls = {name: {"model": args.model, "method": xguard.SDE(name)} for name in ROWS[:3]}
    calls["gaussian step"] = {"model": args.model, "method": xguard.SDE(steps=1)}
    calls |= {"diffusion": {"model": args.diffusion}} if args.diffusion else {}
    calls = {name: call for name, call in calls.items() if name in args.rows}

    size, template = flow.SOLVED_ON[POINTS], xguard.datasets.navier_stokes(1).vorticity
    found: dict[str, list] = {"solver (the floor)": [], **{name: [] for name in calls}}
    seconds = dict.fromkeys(found, 0.0)
    for seed in range(args.seed, args.seed + args.states):
        rng = np.random.default_rng([seed, 1])
        noise = rng.standard_normal((1, size, size), np.float32)
        state = flow.integrate(noise, 1, rng, skip=flow.BURN_IN)[0, 0]
        runs = continuations(state, args.continuations + args.members, seed)
        truth = runs[: args.continuations]
        start = template.copy(data=flow.coarsened(state, POINTS)[None])
        for name, results in found.items():
            members, began = runs[args.continuations :], time.perf_counter()
            if name in calls:
                members = forecast(start, members=args.members, seed=seed, **calls[name])
            seconds[name] += time.perf_counter() - began
            results.append([scores(truth[:, lead], members[:, lead]) for lead in range(LEADS)])

    for lead in range(LEADS):
        print(f"τ = {(lead + 1) * flow.FRAME_STEP:<16}", *(f"{name:>17}" for name in COLUMNS))
        for name, results in found.items():
            values = np.array(results)[:, lead]
            cells = (
                f"{m:.3f} ± {e:.3f}" for m, e in zip(values.mean(0), stats.sem(values), strict=True)
            )
            print(
                f"{name:<20}",
                *(f"{cell:>17}" for cell in cells),
                " each KL:",
                values[:, 3].round(1),
            )
        if {"follmer", "sigma"} <= set(found):
            # States differ far more than the two methods do, so the difference is taken in each.
            gains = np.subtract(found["sigma"], found["follmer"])[:, lead, 3]
            print(f"KL × 1000 of σ less Föllmer's: {gains.mean():.1f} ± {stats.sem(gains):.1f}")
    for name in calls:
        print(
            f"{name}: {1000 * seconds[name] / (args.states * args.members * LEADS):.0f} ms a frame"
        )


def forecast(start: xr.DataArray, **options: object) -> np.ndarray:
    with quietly():
        return start.guard.forecast(LEADS, **options).values


if __name__ == "__main__":
    main()

"""Take each of the filter's rules away in turn, and print the RMSE over that with all of them.

python examples/benchmarks/ablations.py LORENZ96_MODEL

The model is a diffusion prior of `xguard.datasets.lorenz96`, and is fitted first if it is absent.
"""

import argparse
import math
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import xarray as xr

import xguard
from xguard.assimilation import inflation, localisation, square_root
from xguard.assimilation.divergence import DivergenceMonitor
from xguard.summary import quietly

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("--seeds", type=int, default=2)
args = parser.parse_args()

FRAMES, SCORED, MEMBERS = 100, 50, 16


def forgetting(odds: str) -> object:
    """Keep one of the monitor's tests from ever raising the alarm."""
    needed = DivergenceMonitor.needed_variance.fget
    calm = property(lambda own: needed(DivergenceMonitor(**vars(own) | {odds: 0.0})))
    return patch.object(DivergenceMonitor, "needed_variance", calm)


RULES = {
    "all rules": patch.object(inflation, "USUAL", inflation.USUAL),
    "RTPS": patch.object(square_root, "relaxation_for", lambda *_: 0.0),
    "adaptive RTPS": patch.object(inflation, "ADAPTATION_RATE", 0),
    "longest good length": patch.object(localisation, "BALANCE", 0),
    "wild innovations": patch.object(inflation, "LARGEST_INNOVATION", 1e9),
    "excess test": forgetting("excess_odds"),
    "drift test": forgetting("drift_odds"),
    "climate test": forgetting("climate_odds"),
}


def error(system: str, case: str, seed: int) -> float:
    """Return the late RMSE of one analysis, from a start that is right or wrong in some way."""
    u = getattr(xguard.datasets, system)(4 + FRAMES, seed=20 + seed).u
    model, noise, fraction = ("ks", 0.01, 0.05) if system == "ks" else (args.model, 0.3, 0.5)
    rng, start, truth = np.random.default_rng(seed), u[:4], u[4:]
    obs = (truth + noise * rng.standard_normal(truth.shape)).where(
        rng.random(u[4:].shape) < fraction
    )
    if case == "outliers":
        obs = obs + 30 * noise * (rng.random(obs.shape) < 0.01)
    starts = {
        "cold": xr.full_like(start, np.nan),
        "squares": xr.full_like(start, np.nan),
        "wrong": start.roll(x=17),
        "wrong, no error": start.roll(x=17),
        "slightly off": start + noise * start.roll(x=17) / start.std(),
    }
    options = {"error": None if "no error" in case else noise, "qc": case != "outliers"}
    if case == "squares":
        obs = (truth**2 + noise * rng.standard_normal(truth.shape)).where(obs.notnull())
        obs, options["operators"] = obs.rename("square"), {"square": lambda u: u**2}
    try:
        with quietly():
            known = starts.get(case, start)
            result = known.guard.assimilate(obs, model=model, members=MEMBERS, seed=0, **options)
    except FloatingPointError:
        return math.inf
    return float(((result.mean("realization") - truth)[-SCORED:] ** 2).mean() ** 0.5)


if not args.model.exists():
    record = xguard.datasets.lorenz96(20_000, seed=1)
    record.guard.fit(steps={"mean": 3000}, history=1, periodic="x", seed=0).save(args.model)

cases = ("outliers", "cold", "wrong", "wrong, no error", "slightly off", "squares")
columns = [(system, case) for system in ("ks", "lorenz96") for case in cases]
rows = {}
for rule, removed in RULES.items():
    with removed:
        errors = [[error(*column, seed) for seed in range(args.seeds)] for column in columns]
    rows[rule] = np.exp(np.log(errors).mean(1))
table = pd.DataFrame(rows, pd.MultiIndex.from_tuples(columns)).T
print(table.iloc[:1].to_string(float_format="{:.2g}".format))
print((table / table.iloc[0])[1:].to_string(float_format="{:.2f}".format))

"""The claims of the GUARD paper, tested on the shipped models. See docs/guard-paper.md.

python examples/benchmarks/guard_paper.py ks
python examples/benchmarks/guard_paper.py burgers
python examples/benchmarks/guard_paper.py ks --fractions --frames 480 --analyses 3

Each prints its tables. Scores are kept in SYSTEM.json as they come, so a run that is cut short
resumes. The table of fractions observed stands apart, since it must run until a forecast fails.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import xarray as xr

import xguard
from xguard import AllAtOnce, Amortised, Guard, Guidance, Solver
from xguard.summary import quietly

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("system", choices=["ks", "burgers"])
parser.add_argument("--fractions", action="store_true", help="vary the fraction observed")
parser.add_argument("--frames", type=int, default=60, help="frames that are scored")
parser.add_argument("--forecasts", type=int, default=8, help="trajectories for each forecast")
parser.add_argument("--analyses", type=int, default=4, help="trajectories for each analysis")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--output", type=Path, default=Path(), help="a folder")
args = parser.parse_args()

KNOWN, NOISE = 8, 0.01
GAMMAS = {
    "sda": (0.01, 0.03, 0.1, 1),
    "pigdm": (0.02, 0.1, 2, 100),
    "dps": (0.001, 0.01, 0.1, 1),
    "video": (0.0003, 0.002, 0.01, 0.2),
}

simulate, model = getattr(xguard.datasets, args.system), xguard.load(args.system)
data = simulate(
    KNOWN + args.frames, trajectories=max(args.forecasts, args.analyses), seed=args.seed
).u
start, truth = data.isel(time=slice(KNOWN)), data.isel(time=slice(KNOWN, None))
climate = simulate(trajectories=256, seed=args.seed + 1).u
bound = round(float(abs(climate).max() / climate.std()), 1)

rng = np.random.default_rng(args.seed)
noisy_start = start.copy(data=start.values + NOISE * rng.standard_normal(start.shape))
measured, lottery = truth + NOISE * rng.standard_normal(truth.shape), rng.random(truth.shape)

args.output.mkdir(parents=True, exist_ok=True)
statistics = args.output / f"{args.system}.json"
scores = json.loads(statistics.read_text()) if statistics.exists() else {}


def rmsd(task, method, sample):
    """That of one sample from `sample(**options)` for each trajectory; infinite if it blew up."""
    sizes = f"{args.frames} {args.forecasts} {args.analyses} {args.seed}"
    key = f"{model.hash[:12]} {sizes} {task} {method}"
    if key not in scores:
        # The default method needs an ensemble, but is scored on one member like the rest.
        options = {"method": method, "members": 1 if method else 32, "seed": args.seed}
        try:
            with quietly():
                result = sample(**options).isel(realization=0)
            scores[key] = xguard.metrics.rmsd(result, truth).values.tolist()
        except FloatingPointError:
            scores[key] = [np.inf]
        statistics.write_text(json.dumps(scores, indent=0))
    return float(np.median(scores[key]))


def forecast(method, *, noisy=False):
    known = (noisy_start if noisy else start).isel(trajectory=slice(args.forecasts))
    return rmsd(f"noisy={noisy}", method, lambda **o: known.guard.forecast(args.frames, **o))


def analysis(method, fraction):
    cases = {"trajectory": slice(args.analyses)}
    known, obs = start.isel(cases), measured.where(lottery < fraction).isel(cases)
    return rmsd(fraction, method, lambda **o: known.guard.assimilate(obs, error=NOISE, **o))


def interpolation(fraction):
    """In time alone, from the last known frame: the baseline that needs no model."""
    seen = xr.concat([start, measured.where(lottery < fraction)], "time")[: args.analyses]
    filled = np.apply_along_axis(
        lambda u: np.interp(np.arange(len(u)), np.flatnonzero(~np.isnan(u)), u[~np.isnan(u)]),
        1,
        seen.values,
    )
    return float(xguard.metrics.rmsd(seen.copy(data=filled)[:, KNOWN:], truth).median())


def table(title, columns, rows):
    print(f"\n| {title} |", *(f"{column} |" for column in columns))
    print("|---" * (1 + len(columns)) + "|")
    for name, values in rows.items():
        cells = (f"{value:.2g}" if np.isfinite(value) else "diverges" for value in values)
        print(f"| {name} |", *(f"{cell} |" for cell in cells), flush=True)


if args.fractions:
    fractions = (0.001, 0.01, 0.1)
    methods = {
        "Default method": None,
        "Amortised": Amortised(),
        "Guided": Guard(3, 6),
        "All at once": AllAtOnce(),
    }
    rows = {name: [analysis(method, f) for f in fractions] for name, method in methods.items()}
    rows["Interpolation"] = [interpolation(f) for f in fractions]
    rows["Default method, no observations"] = [forecast(None)] * len(fractions)
    table("Observed", [f"{100 * f:g}%" for f in fractions], rows)
    raise SystemExit

horizons = (1, 3, 5, 7, 8)
rows = {
    name: [forecast(kind(h, 9 - h)) for h in horizons]
    for name, kind in (("Guided", Guard), ("Amortised", Amortised))
}
table(r"H\|C", [rf"{h}\|{9 - h}" for h in horizons], rows)

windows = (4, 5, 7, 9)
table("Window, H = 3", windows, {"Guided": [forecast(Guard(3, w - 3)) for w in windows]})

for schedule, gammas in GAMMAS.items():
    rows = {
        schedule + label: [
            forecast(Guard(3, 6, Guidance(schedule, g, threshold=limit))) for g in gammas
        ]
        for label, limit in (("", None), (", thresholded", bound))
    }
    table("γ", gammas, rows)

methods = {
    r"Guided 1\|8": Guard(1, 8),
    r"Amortised 7\|2": Amortised(7, 2),
    r"Amortised 7\|2, noisy history": Amortised(
        7, 2, history_noise=round(NOISE / float(climate.std()), 4)
    ),
    "All at once, 2 correctors": AllAtOnce(solver=Solver(correctors=2)),
}
rows = {name: [forecast(m), forecast(m, noisy=True)] for name, m in methods.items()}
rows["Persistence"] = [
    float(
        xguard.metrics.rmsd(
            truth.copy(data=0 * truth.values + known.values[:, -1:]), truth
        ).median()
    )
    for known in (start, noisy_start)
]
table("Start", ["Exact", "Noisy"], rows)

solvers = {
    "Paper's": Solver(),
    "Quadratic": Solver(spacing="quadratic"),
    "No Tweedie step": Solver(tweedie=False),
    "DPM++, order 2": Solver(order=2, spacing="quadratic"),
    "Exponential, order 2": Solver(kind="exponential", order=2, spacing="quadratic"),
}
table("Solver", solvers, {"Guided": [forecast(Guard(3, 6, solver=s)) for s in solvers.values()]})

"""The default method beside GUARD's, the EnKF, interpolation and a filter with the true equations.

python examples/benchmarks/assimilation_skill.py ks-sparse ks-dense lorenz96
python examples/benchmarks/assimilation_skill.py weather --grid air_temperature.nc

Models and scores are kept in the output folder, so a run that is cut short resumes.
"""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr
from scipy import interpolate, spatial

import xguard
from xguard.datasets import kuramoto_sivashinsky, lorenz
from xguard.summary import quietly

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("cases", nargs="+", choices=["ks-sparse", "ks-dense", "lorenz96", "weather"])
parser.add_argument("--grid", type=Path, help="6-hourly NCEP air temperature for 2013 and 2014")
parser.add_argument("--gammas", type=float, nargs="+", default=[0.03, 0.1, 1])
parser.add_argument("--output", type=Path, default=Path(), help="a folder")
args = parser.parse_args()

MEMBERS, GUIDED_MEMBERS = 32, 4
INFLATIONS = (1.0, 1.01, 1.02, 1.04, 1.08)


@dataclass
class Case:
    """The first quarter of `truth` is not scored, since the start is still remembered."""

    model: xguard.Model
    known: xr.DataArray
    truth: xr.DataArray
    seen: np.ndarray
    error: float
    equations: Callable[[np.ndarray, int], np.ndarray] | None = None

    def __post_init__(self) -> None:
        noise = self.error * np.random.default_rng(1).standard_normal(self.truth.shape)
        self.obs = self.truth.copy(data=np.where(self.seen, self.truth + noise, np.nan))

    def score(self, members: np.ndarray, independent: bool = False) -> list[float]:
        """RMSE and spread. `independent` members get the RMSE that many of them would have."""
        first = len(self.truth) // 4
        members, truth = members[:, first:], self.truth.values[first:]
        variance = members.var(0, ddof=1).mean() if len(members) > 1 else 0
        square = ((members.mean(0) - truth) ** 2).mean() - independent * variance / len(members)
        return [float(np.sqrt(square)), float(np.sqrt(variance))]


def trained(name: str, record: xr.DataArray, **options: object) -> xguard.Model:
    if not (path := args.output / f"{name}.safetensors").exists():
        options["architecture"] = xguard.Architecture(window=5)  # GUARD needs the joint network.
        record.guard.fit("diffusion", seed=0, **options).save(path)
    return xguard.load(path)


def flame(fraction: float, *, rough: bool = False) -> Case:
    u = xguard.datasets.ks(8 + 320, seed=7).u
    seen = np.random.default_rng(0).random(u[8:].shape) < fraction
    known = u[:8] + rough * 0.01 * np.random.default_rng(2).standard_normal(u[:8].shape)
    # From an exact start, the equations would make no error at all.
    equations = kuramoto_sivashinsky.integrate if rough else None
    return Case(xguard.load("ks"), known, u[8:], seen, 0.01, equations)


def ring() -> Case:
    u = xguard.datasets.lorenz96(40_200, seed=7).u
    record, truth = u[:40_000], u[40_000:]
    model = trained("lorenz96", record, minutes=6, periodic="x")
    return Case(model, record, truth, np.ones(truth.shape, bool), 1.0, lorenz.integrate)


def weather() -> Case:
    air = xr.load_dataset(args.grid).air
    record, truth = air.sel(time="2013"), air.sel(time="2014")[:40]
    seen = np.random.default_rng(0).permutation(truth[0].size).reshape(truth[0].shape) < 60
    return Case(trained("weather", record, minutes=15), record, truth, seen[None], 0.5)


def assimilated(case: Case, method: object, **options: object) -> list[float]:
    guided = not isinstance(method, str)
    options |= {"members": GUIDED_MEMBERS if guided else MEMBERS, "seed": 0, "method": method}
    try:
        with quietly():
            result = case.known.guard.assimilate(
                case.obs, model=case.model, error=case.error, **options
            )
    except FloatingPointError:
        return [np.inf, np.inf]
    return case.score(result.values, independent=guided)


def interpolated(case: Case) -> list[float]:
    """Linear in time and along the ring."""
    values = np.tile(np.concatenate([case.known[-1:], case.obs]), 3)
    seen, points = np.isfinite(values), case.truth.shape[1]
    wanted = tuple(np.mgrid[1 : len(values), points : 2 * points])
    linear, nearest = (
        interpolate.griddata(np.argwhere(seen), values[seen], wanted, method)
        for method in ("linear", "nearest")
    )
    return case.score(np.where(np.isnan(linear), nearest, linear)[None])


def optimally_interpolated(case: Case) -> list[float]:
    """About two annual harmonics for each hour, with the sample covariance tapered at 2,000 km."""
    times, count = xr.concat([case.known.time, case.truth.time], "time"), len(case.known)
    angle = 2 * np.pi * np.arange(len(times)) / (4 * 365.25)
    waves = np.stack([angle**0, *(f(k * angle) for k in (1, 2) for f in (np.cos, np.sin))], 1)
    design = np.hstack([waves * (times.dt.hour.values[:, None] == h) for h in (0, 6, 12, 18)])
    record = case.known.values.reshape(count, -1)
    cycle = design @ np.linalg.lstsq(design[:count], record)[0]
    lat, lon = (np.radians(c.values.ravel()) for c in xr.broadcast(case.truth.lat, case.truth.lon))
    points = 6371 * np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], 1)
    taper = np.exp(-spatial.distance.cdist(points, points, "sqeuclidean") / (2 * 2000**2))
    at, misses = case.seen.ravel(), case.obs.values.reshape(len(case.obs), -1) - cycle[count:]
    cross = (np.cov(record - cycle[:count], rowvar=False) * taper)[at]
    gain = np.linalg.solve(cross[:, at] + case.error**2 * np.eye(at.sum()), cross)
    return case.score((cycle[count:] + misses[:, at] @ gain).reshape(1, *case.truth.shape))


def filtered(case: Case, inflation: float) -> list[float]:
    """An ensemble transform Kalman filter, whose start is as uncertain as an observation."""
    noise = np.random.default_rng(0).standard_normal((MEMBERS, case.truth.shape[1]))
    members, path = case.known.values[-1] + case.error * noise, []
    for values in case.obs.values:
        members, at = case.equations(members, 1)[:, 0], np.isfinite(values)
        mean = members.mean(0)
        anomalies = inflation * (members - mean)
        seen = anomalies[:, at] / case.error
        spectrum, directions = np.linalg.eigh(seen @ seen.T + (MEMBERS - 1) * np.eye(MEMBERS))
        shift = directions / spectrum @ directions.T @ seen @ (values - mean)[at] / case.error
        transform = directions * np.sqrt((MEMBERS - 1) / spectrum) @ directions.T
        path.append(members := mean + (transform + shift) @ anomalies)
    return case.score(np.stack(path, 1))


def contenders(case: Case) -> dict[str, dict[str, Callable[[], list[float]]]]:
    """For each row of the table, the settings among which the best is taken."""
    rows = {
        "Default": {"": partial(assimilated, case, "coupled")},
        "Default, lag=0": {"": partial(assimilated, case, "coupled", lag=0)},
        "enkf": {"": partial(assimilated, case, "enkf")},
        "Interpolation": {
            "": partial(interpolated if case.truth.ndim == 2 else optimally_interpolated, case)
        },
    }
    if case.equations:
        rows["True equations"] = {f"inflation {k}": partial(filtered, case, k) for k in INFLATIONS}
    for name, kind in (("guard", xguard.Guard), ("all-at-once", xguard.AllAtOnce)):
        methods = {f"gamma {g:g}": kind(guidance=xguard.Guidance(gamma=g)) for g in args.gammas}
        rows[name] = {label: partial(assimilated, case, m) for label, m in methods.items()}
    return rows


CASES = {
    "ks-sparse": partial(flame, 0.01),
    "ks-dense": partial(flame, 0.1, rough=True),
    "lorenz96": ring,
    "weather": weather,
}
args.output.mkdir(parents=True, exist_ok=True)
for name in args.cases:
    statistics = args.output / f"{name}.json"
    scores = json.loads(statistics.read_text()) if statistics.exists() else {}
    print(f"\n{name:<16}    RMSE   spread  seconds")
    for row, settings in contenders(CASES[name]()).items():
        tried = scores.setdefault(row, {})
        for label in (label for label in settings if label not in tried):
            began = time.perf_counter()
            tried[label] = [*settings[label](), time.perf_counter() - began]
            statistics.write_text(json.dumps(scores, indent=1))
        best = min(tried, key=tried.get)
        rmse, spread, seconds = tried[best]
        print(f"{row:<16}{rmse:8.3g} {spread:8.3g} {seconds:8.0f}  {best}", flush=True)

"""`xguard demo`: twin experiments on a turbulent flow and a flame front, with shipped models."""

from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure, SubFigure
from scipy.interpolate import griddata

from xguard.api.assimilate import assimilate
from xguard.api.forecast import forecast
from xguard.datasets.kolmogorov_flow import kolmogorov
from xguard.datasets.kuramoto_sivashinsky import ks

OBSERVED_FRAMES, LEAD = 200, 400
FRACTION, NOISE = 0.02, 0.1
HEADER = f"\n{'':<24}{'RMSE':>8}{'spread':>8}   baseline RMSE"
# The analysis scores leave out this many frames, in which the ensemble finds the state.
SPIN_UP = 100
SCORED_LEADS = (50, 200, 400)
FLOW_KNOWN, FLOW_FRAMES, FLOW_FRACTION, FLOW_NOISE = 4, 30, 0.03, 0.5


def run_demo(folder: Path, seed: int) -> None:
    """Print the scores, and write the flame's ensemble and a figure of both to `folder`."""
    figure = Figure(figsize=(11, 10), layout="constrained")
    rows = figure.add_gridspec(2, height_ratios=(1, 2.3))
    above, below = figure.add_subfigure(rows[0]), figure.add_subfigure(rows[1])
    _flow(above, seed)
    ensemble = _flame(below, seed)
    data_path, figure_path = _free_paths(folder)
    ensemble.to_dataset(promote_attrs=False).assign_attrs(
        {key: value for key, value in ensemble.attrs.items() if key.startswith("xguard_")}
    ).to_netcdf(data_path)
    figure.savefig(figure_path, dpi=110)
    print(f"\nWrote {data_path} and {figure_path}")


def _flow(figure: SubFigure, seed: int) -> None:
    flow, rng = (
        kolmogorov(FLOW_KNOWN + FLOW_FRAMES, seed=seed).vorticity,
        np.random.default_rng(seed),
    )
    start, truth = flow[:FLOW_KNOWN], flow[FLOW_KNOWN:]
    noisy = truth.copy(data=truth.values + FLOW_NOISE * rng.standard_normal(truth.shape))
    obs = noisy.where(rng.random(truth.shape) < FLOW_FRACTION)
    print(
        f"Two-dimensional turbulence, with a known start. {FLOW_FRACTION:.0%} of its points are "
        f"observed with noise {FLOW_NOISE}\nfor {FLOW_FRAMES} frames, and the last is scored.\n"
    )
    analysis = assimilate(start, obs, error=FLOW_NOISE, seed=seed)[:, -1]
    free = forecast(start, FLOW_FRAMES, members=8, seed=seed)[:, -1].mean("realization")
    baselines = _rms(_interpolate(obs[-1]) - truth[-1]), _rms(free - truth[-1])
    print(HEADER)
    described = "{:.3f} interpolation, {:.3f} with no observations\n".format(*baselines)
    _print_scores("flow analysis", analysis, truth[-1], described)

    signed: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -12, "vmax": 12}
    panels = {
        "Truth": (truth[-1], signed),
        "Observed": (obs[-1], signed),
        "Ensemble mean": (analysis.mean("realization"), signed),
        "Ensemble spread": (analysis.std("realization", ddof=1), {"cmap": "magma_r", "vmin": 0}),
    }
    for axis, (title, (field, style)) in zip(figure.subplots(1, 4), panels.items(), strict=True):
        figure.colorbar(axis.imshow(field, origin="lower", **style), shrink=0.6)
        axis.set(title=title, xticks=[], yticks=[])


def _flame(figure: SubFigure, seed: int) -> xr.DataArray:
    truth = ks(OBSERVED_FRAMES + LEAD, seed=seed).u
    past, rng = truth[:OBSERVED_FRAMES], np.random.default_rng(seed)
    noisy = past.copy(data=past.values + NOISE * rng.standard_normal(past.shape))
    obs = noisy.where(rng.random(past.shape) < FRACTION)
    print(
        f"A chaotic flame front, with an unknown start. {FRACTION:.0%} of its points are observed "
        f"with noise {NOISE}\nfor {OBSERVED_FRAMES} frames; the next {LEAD} are forecast.\n"
    )

    analysis = assimilate(past.where(False), obs, error=NOISE, seed=seed)
    ahead = forecast(analysis, LEAD, seed=seed)
    ensemble = xr.concat([analysis, ahead.reset_coords(drop=True)], "time")

    settled = slice(SPIN_UP, OBSERVED_FRAMES)
    print(HEADER)
    interpolated = _rms((_interpolate(obs) - past)[settled])
    _print_scores(
        "analysis", ensemble[:, settled], truth[settled], f"{interpolated:.3f} interpolation"
    )
    for lead in SCORED_LEADS:
        frame = OBSERVED_FRAMES + lead - 1
        persisted = _rms(analysis[:, -1].mean("realization") - truth[frame])
        baselines = f"{persisted:.3f} persistence, {_rms(truth[frame]):.3f} climatology"
        _print_scores(f"forecast, frame {lead}", ensemble[:, frame], truth[frame], baselines)
    _draw_flame(figure, truth, obs, ensemble)
    return ensemble


def _rms(values: xr.DataArray) -> float:
    return float(np.sqrt((values**2).mean(skipna=False)))


def _print_scores(name: str, ensemble: xr.DataArray, truth: xr.DataArray, baseline: str) -> None:
    error = _rms(ensemble.mean("realization") - truth)
    print(f"{name:<24}{error:8.3f}{_rms(ensemble.std('realization', ddof=1)):8.3f}   {baseline}")


def _interpolate(obs: xr.DataArray) -> xr.DataArray:
    """Interpolate linearly along both axes and round x, and by the nearest beyond that."""
    frame, cell = np.nonzero(obs.notnull().values)
    ring = obs.sizes["x"]
    points = np.tile(frame, 3), np.concatenate([cell - ring, cell, cell + ring])
    values, everywhere = np.tile(obs.values[frame, cell], 3), tuple(np.indices(obs.shape))
    linear, nearest = (griddata(points, values, everywhere, way) for way in ("linear", "nearest"))
    return obs.copy(data=np.where(np.isnan(linear), nearest, linear))


def _free_paths(folder: Path) -> tuple[Path, Path]:
    """Choose names that overwrite nothing."""
    stems = (f"xguard-demo-{n}" if n > 1 else "xguard-demo" for n in count(1))
    pairs = ((folder / f"{stem}.nc", folder / f"{stem}.png") for stem in stems)
    return next(pair for pair in pairs if not any(path.exists() for path in pair))


def _draw_flame(
    figure: SubFigure, truth: xr.DataArray, obs: xr.DataArray, ensemble: xr.DataArray
) -> None:
    mean = ensemble.mean("realization")
    signed = {"cmap": "RdBu_r", "vmin": -3, "vmax": 3}
    sizes = {"cmap": "magma_r", "norm": "log", "vmin": 0.003, "vmax": 3}
    panels = {
        "Truth, and where it was observed": (truth, signed),
        "Ensemble mean": (mean, signed),
        "Absolute error of the mean": (abs(mean - truth), sizes),
        "Ensemble spread": (ensemble.std("realization", ddof=1), sizes),
    }
    axes = figure.subplots(len(panels), sharex=True)
    for axis, (title, (field, style)) in zip(axes, panels.items(), strict=True):
        figure.colorbar(axis.pcolormesh(field.time, field.x, field.T, **style), label="u", pad=0.01)
        axis.axvline(float(obs.time[-1]), color="black", linewidth=1)
        axis.set_title(title, loc="left")
        axis.set_ylabel("x")
    frame, cell = np.nonzero(obs.notnull().values)
    axes[0].scatter(obs.time.values[frame], obs.x.values[cell], s=1.5, color="black", linewidths=0)
    axes[-1].set_xlabel("time (analysis to the left of the line, forecast to the right)")

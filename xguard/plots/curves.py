"""Pictures of scores, of observations' departures, and of training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from xguard.plots.style import along, panels, plain, with_units


def rank_histogram(scores: xr.Dataset, prefix: str) -> Figure:
    shares, count = scores[f"{prefix}rank_histogram"], scores[f"{prefix}count"]
    shares = shares.weighted(count).mean(count.dims)
    figure, ((axis,),) = panels(1, 1, (6, 3.4))
    axis.bar(shares["rank"], shares, width=0.9)
    axis.axhline(1 / shares.size, color="black", linestyle="--", label="reliable")
    axis.set(
        xlabel="members below the reference", ylabel="share of values", title=plain(prefix[:-1])
    )
    axis.legend(frameon=False)
    return figure


def reliability(scores: xr.Dataset, prefix: str) -> Figure:
    """Draw how often each threshold was exceeded against its probability, beside the counts."""
    count, shares = scores[f"{prefix}count"], scores[f"{prefix}sharpness"]
    cases = (shares * count).sum(count.dims)
    exceeded = (scores[f"{prefix}reliability"] * shares * count).sum(count.dims)
    figure, ((curve, bars),) = panels(1, 2, (4.4, 4))
    curve.plot([0, 1], [0, 1], color="black", linestyle="--", linewidth=0.8, label="reliable")
    for threshold in scores[f"{prefix}threshold"]:
        at = {threshold.name: threshold}
        own = cases.sel(at).where(cases.sel(at) > 0, drop=True)
        label = f"above {float(threshold):g} {plain(threshold.attrs['units'])}".removesuffix(" 1")
        curve.plot(own["probability"], exceeded.sel(at).reindex_like(own) / own, "o-", label=label)
        bars.semilogy(own["probability"], own, "o-")
    curve.set(xlabel="probability", ylabel="share that exceeded", title=plain(prefix[:-1]))
    bars.set(xlabel="probability", ylabel="values scored")
    curve.legend(frameon=False)
    return figure


def skill(scores: xr.Dataset, prefix: str) -> Figure:
    """Draw errors and skill along the one dimension that the scores keep."""
    rmse = scores[f"{prefix}rmse"]
    figure, (axes,) = panels(1, 2, (5.2, 3.4), sharex=True)
    sizes = {"rmse": "RMSE", "spread": "spread", "crps": "CRPS", "bias": "bias"}
    skills = {"skill_climatology": "over climatology", "skill_persistence": "over persistence"}
    for axis, names in zip(axes, (sizes, skills), strict=True):
        position = along(axis, rmse[rmse.dims[0]])
        ordered = position.dtype.kind in "fiuM"
        marks = {"marker": "o" * (len(position) < 30 or not ordered), "linestyle": "-" * ordered}
        for name, label in names.items():
            if f"{prefix}{name}" in scores:
                axis.plot(position, scores[f"{prefix}{name}"], label=label, markersize=4, **marks)
        axis.axhline(0, color="grey", linewidth=0.6)
        axis.legend(frameon=False)
    axes[0].set_ylabel(with_units(plain(prefix[:-1]) or "score", rmse))
    axes[1].set_ylabel("skill: 1 − MSE / the baseline's")
    return figure


def departures(table: xr.Dataset) -> Figure:
    """Draw the departures of one variable's observations, before and after the analysis."""
    used = table.isel(obs=table["status"].values == "used")
    label = with_units(
        f"observed {plain(table['variable'].values[0])} less the ensemble mean",
        used["departure_before"],
    )
    figure, ((spread, course),) = panels(1, 2, (5.2, 3.4))
    edges = np.histogram_bin_edges(used["departure_before"].dropna("obs"), 40)
    for name in ("before", "after"):
        values = used[f"departure_{name}"].dropna("obs")
        if values.size:
            spread.hist(values, edges, histtype="step", label=name)
            rms = (values**2).groupby("time").mean() ** 0.5
            course.plot(along(course, rms["time"]), rms, marker="." * (rms.size < 30), label=name)
    spread.set(
        xlabel=label,
        ylabel="observations",
        title=f"{used.sizes['obs']:,} of {table.sizes['obs']:,} used",
    )
    course.set(ylabel=with_units("RMS departure", used["departure_before"]), ylim=(0, None))
    spread.legend(frameon=False)
    return figure


def training_curves(stages: Mapping[str, Mapping[str, Any]]) -> Figure:
    curves = {name: np.array(stage["curve"]) for name, stage in stages.items() if stage["steps"]}
    if not curves:
        raise ValueError("This model trained no network, so it has no curves. Plot its results.")
    figure, ((axis,),) = panels(1, 1, (6, 3.6))
    for name, curve in curves.items():
        axis.semilogy(curve[1:, 0], np.exp((curve[1:, 1] - curve[0, 1]) / 2), label=name)
    axis.axhline(1, color="grey", linewidth=0.6)
    axis.yaxis.set_major_formatter("{x:g}")
    axis.yaxis.set_minor_formatter("{x:.3g}" if axis.get_ylim()[0] > 0.1 else "")
    axis.set(xlabel="optimiser steps", ylabel="held-out RMSE / the Gaussian estimate's")
    axis.legend(frameon=False)
    return figure

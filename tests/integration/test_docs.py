"""Run each page's Python samples in order, with small stand-ins for the reader's data."""

import ast
import pkgutil
import re
from functools import partial
from pathlib import Path

import distributed
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot
from systems import stations, weather

import xguard

ROOT = Path(__file__).parents[2]
SAMPLES = {
    str(path.relative_to(ROOT)).removeprefix("docs/"): samples
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    if (samples := re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.S))
}


@pytest.fixture(scope="module")
def readers():
    truth = weather(761).assign_coords(time=pd.date_range("2012-01-01", periods=761))
    record, archive = (
        truth.sel(time=slice("2013")),
        stations(truth.sel(time=slice("2013", "2014-01-08"))),
    )
    model, obs = record.guard.fit("gaussian"), archive.sel(time="2014")
    return {
        "xguard": xguard,
        "truth": truth,
        "ds": record,
        "record": record,
        "model": model,
        "obs": obs,
        "archive": archive,
        "withheld": archive,
        "today": obs.sel(time=["2014-01-02"]),
        "analysis": record.guard.assimilate(obs, model=model),
        "hindcasts": record.guard.forecast(2, start=record.time[-20::5], model=model),
    }


def particular(page, ds, obs):
    """What only one page speaks of."""
    if page == "grids.md":
        rise = xr.DataArray(np.arange(800.0), {"time": pd.date_range("2012-01-01", periods=800)})
        scenario = xr.Dataset({"co2": rise, "sst": np.sin(rise + ds.lat + ds.lon)})
        forced = ds.merge(scenario, join="left").assign(orography=ds.lat * ds.lon)
        return {
            "ds": forced,
            "scenario": scenario,
            "cloudy": ds[["air"]].isel(time=slice(40)).where(rise % 7 + ds.lon > 252),
        }
    if page == "observations.md":
        winds = xr.Dataset({"u": ds.air - 270, "v": ds.air[:, ::-1].drop_vars("lat") - 280})
        return {
            "ds": winds,
            "obs": xr.full_like(obs.tas, 8).drop_attrs(deep=False).rename("wind_speed"),
        }
    return {}


def write_files(truth, archive):
    """Write the files that the how-to pages open."""
    truth.to_netcdf("record.nc")
    archive.to_netcdf("stations.nc")
    members = truth.isel(time=slice(-50, -30)).drop_vars("time").rename(time="member")
    members.assign_coords(time=archive.time[-1]).to_netcdf("ensemble.nc")
    maps, rng = weather(200, shape=(12, 12)).air, np.random.default_rng(0)
    maps[:20].where(rng.random((20, 12, 12)) > 0.3).to_dataset(name="lst").to_netcdf("cloudy.nc")
    rain = (maps - maps.mean("lon")).clip(0).rename("rain").drop_attrs(deep=False)
    rain = rain.assign_coords(time=pd.date_range("2018-05-15 08:00", periods=200, freq="10min"))
    rain.assign_attrs(units="mm h-1").to_netcdf("radar.nc")
    rain[-12:-9, ::4, ::4].assign_attrs(units="mm h-1").to_netcdf("gauges.nc")


@pytest.mark.parametrize("page", SAMPLES)
def test_the_samples_run(page, readers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("agg")
    monkeypatch.setattr("xguard.accessor.fit", partial(xguard.fit, steps=12))
    readers["record"].to_netcdf("record.nc")
    readers["obs"].to_netcdf("stations.nc")
    names = readers | particular(page, readers["ds"], readers["obs"])
    if page.startswith("how-to"):  # These pages must run as they are written.
        write_files(readers["truth"], readers["archive"])
        names = {}
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    if page == "clusters.md":
        names |= {
            "distributed": distributed,
            "cluster": distributed.LocalCluster(
                n_workers=1, processes=False, protocol="tcp", **loopback
            ),
        }
    before, shown = dict(names), []
    try:
        for sample in SAMPLES[page]:
            # A bare expression is what a notebook would show, so its value is checked too.
            for statement in ast.parse(sample).body:
                if isinstance(statement, ast.Expr):
                    shown.append(eval(ast.unparse(statement), names))
                else:
                    exec(ast.unparse(statement), names)
    finally:
        pyplot.close("all")
        if page == "clusters.md":
            names["cluster"].close()
    made = [v for k, v in names.items() if v is not before.get(k) and isinstance(v, xr.Dataset)]
    outputs = [*made, *(v for v in shown if isinstance(v, xr.Dataset | xr.DataArray))]
    assert outputs, "no sample on this page makes a result"
    for result in outputs:
        # A page may make a grid with no variables, or select the rejected reports, of none.
        if not (len(result) and all(result.sizes.values())):
            continue
        first = result[next(iter(result))] if isinstance(result, xr.Dataset) else result
        if "realization" in first.dims:
            assert np.isfinite(first).all()
        else:
            assert first.count()


def test_every_name_in_the_manual_exists():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]
    text = " ".join(path.read_text(encoding="utf-8") for path in pages)
    names = set(re.findall(r"(?<![\w./-])xguard((?:\.\w+)+)", text))
    assert len(names) > 25
    for name in names:
        pkgutil.resolve_name(f"xguard{name}")


def test_every_file_in_the_architecture_exists():
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    paths = set(re.findall(r"[\w/]+\.py\b", text))
    assert len(paths) > 15
    assert not [p for p in paths if not ((ROOT / p).exists() or (ROOT / "xguard" / p).exists())]

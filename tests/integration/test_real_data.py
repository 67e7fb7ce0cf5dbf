import runpy
import sys
from pathlib import Path

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from systems import rms, weather

import xguard

GRID, STATIONS = "grids/air_temperature_daily_localday.nc", "stations/uscrn_daily_2013-2014.nc"


def test_stations_more_than_halve_the_forecasts_error(real_data):
    record, obs = xr.load_dataset(real_data / GRID), xr.load_dataset(real_data / STATIONS)
    grid = record.sel(time="2013")
    analysis = grid.guard.assimilate(obs, time=slice("2014-01", "2014-01"), seed=0)
    forecast = grid.guard.forecast(lead=31, model=analysis.xguard_model, seed=0)
    with_stations, without = (
        rms((r.guard.stats().air_mean - record.air).sel(lat=slice(48, 30), lon=slice(237, 285)))
        for r in (analysis, forecast)
    )
    assert with_stations < 0.45 * without


def test_the_stations_example(real_data, tmp_path, monkeypatch, capsys):
    arguments = [real_data / GRID, real_data / STATIONS, "--minutes", 0.05]
    monkeypatch.setattr(sys, "argv", ["stations.py", *map(str, arguments)])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "stations.py"))
    assert "diffusion prior   RMSE" in capsys.readouterr().out
    assert (tmp_path / "stations.png").stat().st_size > 10_000


GRIDS = {
    "air_temperature": 400,
    "air_temperature_daily_localday": 400,
    "cordex_iberia_tas_djf_rotated": 500,
    "eobs_iberia_tas_djf": 500,
    "ncep_iberia_surface_djf": 500,
    "ncep_iberia_upper_djf": 500,
    "ncep_slp_natl_2001-2010": 500,
}


@pytest.mark.parametrize(("name", "known"), GRIDS.items())
def test_every_grid_fits_forecasts_and_assimilates(real_data, name, known):
    ds = xr.load_dataset(real_data / f"grids/{name}.nc")
    past, future = ds.isel(time=slice(known)), ds.isel(time=slice(known, known + 10))
    every_third = {d: slice(None, None, 3) for d in ds.dims if d != "time"}
    analysis = past.guard.assimilate(future.isel(every_third), members=16, seed=0)
    forecast = past.guard.forecast(10, model=analysis.xguard_model, members=16, seed=0)
    for variable, truth in future.items():
        assert (analysis[variable].isnull() == truth.isnull()).all()
        errors = [abs(r[variable].mean("realization") - truth).mean() for r in (analysis, forecast)]
        assert errors[0] < 0.75 * errors[1]


def test_every_file_reads_with_the_values_that_netcdf_sees(real_data):
    paths = sorted([*real_data.glob("layouts/*.nc"), *real_data.glob("stations/*.nc")])
    assert len(paths) >= 16
    for path in paths:
        table = xguard.read_observations(path)
        assert table.sizes["obs"]
        with netCDF4.Dataset(path) as file:
            for name, values in table.items():
                if values.dtype.kind == "f":
                    stored = np.ma.masked_invalid(file[name][:]).compressed()
                    found = values.dropna("obs").values
                    np.testing.assert_allclose(np.sort(found), np.sort(stored), 1e-6, 1e-5)


def test_ragged_and_padded_buoys_are_the_same(real_data):
    ragged, padded = (
        xguard.read_observations(real_data / f"layouts/erddap_{name}.nc").to_dataframe()
        for name in ("ncCF1a", "ncCFMA1a")
    )
    pd.testing.assert_frame_equal(ragged, padded, check_like=True)


def test_an_argo_float_corrects_an_ocean_with_levels(real_data):
    path = real_data / "layouts/argo_5900865_prof.nc"
    depth = xr.DataArray([10.0, 50, 100, 200, 400, 800], dims="depth", attrs={"units": "m"})
    anomaly = weather(400, shape=(5, 7)).air.drop_attrs()
    anomaly = anomaly - anomaly.rolling(time=61, center=True, min_periods=1).mean()
    thetao = (5 + 25 * np.exp(-depth / 250) + anomaly).transpose("time", ...)
    ds = thetao.assign_attrs(units="degC", standard_name="sea_water_temperature").to_dataset(
        name="t"
    )
    ds = ds.assign_coords(
        time=pd.date_range(end="2005-08-27", periods=400),
        depth=depth,
        lat=np.linspace(-14, -6, 5),
        lon=np.linspace(106, 118, 7),
    )
    table = ds.guard.assimilate(path, time="2005-09", feedback=True, members=16, seed=0)[1]
    used = table.isel(obs=(table.status == "used").values)
    assert used.sizes["obs"] > 100
    assert rms(used.departure_after) < rms(used.departure_before)


@pytest.mark.parametrize("name", ["eobs_iberia_tas_djf", "cordex_iberia_tas_djf_rotated"])
def test_coastal_stations_are_used_and_a_free_run_is_not(real_data, name, capsys):
    ds = xr.load_dataset(real_data / f"grids/{name}.nc").sel(time=slice("1995-12", None))
    path = real_data / "stations/value_iberia_djf.nc"
    table = ds.guard.assimilate(path, time="2002-01", feedback=True, members=8, seed=0)[1]
    assert len(set(table.station[table.status == "used"].values)) == 11
    assert ("uncorrelated" in capsys.readouterr().err) == name.startswith("cordex")

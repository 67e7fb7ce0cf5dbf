"""Grids as they come: levels, months, poles, GRIB's coordinates and other calendars."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from observations.test_ingest import operator, points, state
from systems import rms, stations, weather

import xguard
from xguard.grid.gridded import Gridded

FAST = {"members": 8, "seed": 0}


@pytest.fixture(scope="module")
def ocean():
    """Temperature on four uneven depths with a shelf, and the sea's height."""
    depth = xr.DataArray(
        [5.0, 20, 100, 400], dims="depth", attrs={"units": "m", "positive": "down"}
    )
    fields = [weather(206, seed, (4, 5)).air - 270 for seed in (0, 1)]
    temp = (fields[0] + fields[1] * depth / 400 - depth / 50).assign_coords(depth=depth)
    temp = temp.where((temp.depth < 200) | (temp.lon > 250)).transpose("time", "depth", ...)
    temp.attrs = {"units": "degC", "standard_name": "sea_water_temperature"}
    ds = xr.Dataset({"thetao": temp, "zos": (fields[0] / 100).drop_attrs(deep=False)})
    return ds, ds.isel(time=slice(200)).guard.fit("gaussian")


def casts(ds, depths=(3.0, 15, 70, 280, 900)):
    at = ds.thetao[200:].interp(lat=51.0, lon=256.0, depth=np.clip(depths, 5, 400))
    return at.assign_coords(depth=("depth", list(depths), ds.depth.attrs)).to_dataset(name="temp")


def test_profiles_are_interpolated_between_levels(ocean):
    ds, model = ocean
    result, table = ds.isel(time=slice(200)).guard.assimilate(
        casts(ds), model=model, error=0.02, feedback=True, **FAST
    )
    assert result.thetao.dims == ("realization", "time", "depth", "lat", "lon")
    assert (result.thetao.isnull() == ds.thetao[200:].isnull()).all()
    assert set(table.status[table.depth == 900].values) == {"off the grid"}
    miss = (result.thetao.mean("realization") - ds.thetao).interp(lat=51, lon=256)
    assert rms(miss) < 0.1 * rms(table.departure_before.dropna("obs"))
    assert abs(table.departure_after).max() < 0.1


def test_levels_may_be_in_any_order_direction_and_units(ocean):
    ds, model = ocean
    past, options = ds.isel(time=slice(200)), {"model": model, "error": 0.1, **FAST}
    expected = past.guard.assimilate(casts(ds), **options)
    height = ("depth", -ds.depth.values / 1000, {"units": "km", "positive": "up"})
    turned = past.assign_coords(depth=height).isel(depth=[2, 0, 3, 1]).transpose("depth", ...)
    pressure = ("depth", casts(ds).depth.values * 1.0095, {"units": "dbar", "axis": "Z"})
    result = turned.guard.assimilate(casts(ds).assign_coords(depth=pressure), **options)
    np.testing.assert_allclose(result.thetao.isel(depth=[1, 3, 0, 2]), expected.thetao, atol=0.02)
    with pytest.raises(ValueError, match=r"levels \(3 for 'thetao'\) are not the model's \(4"):
        past.isel(depth=slice(3)).guard.forecast(1, model=model)
    with pytest.raises(ValueError, match="has no vertical coordinate"):
        past.guard.assimilate(casts(ds).isel(depth=0, drop=True), **options)


def test_a_section_takes_depth_as_an_axis(ocean):
    section = ocean[0][["thetao"]].sel(lat=50, drop=True)
    obs = section.thetao[200:, 1:3, 2].rename(depth="z")
    obs = obs.assign_coords(z=("z", -obs.z.values, {"units": "m", "positive": "up"}))
    result = section.isel(time=slice(200)).guard.assimilate(obs, error=0.01, **FAST)
    np.testing.assert_allclose(result.thetao.mean("realization")[:, 1:3, 2], obs, atol=0.05)


def monthly(freq, calendar, count=66, shift=0):
    cftime = calendar != "standard"
    times = xr.date_range("1990", periods=count, freq=freq, calendar=calendar, use_cftime=cftime)
    return weather(count, shape=(3, 4)).assign_coords(time=times + pd.Timedelta(days=shift))


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
@pytest.mark.parametrize(
    ("freq", "shift"), [("MS", 0), ("ME", 0), ("MS", 14), ("QS-DEC", 0), ("YS", 0), ("YE", 0)]
)
def test_months_and_years_continue_as_they_were_labelled(freq, shift, calendar, tmp_path):
    ds = monthly(freq, calendar, shift=shift)
    result = ds.isel(time=slice(60)).guard.forecast(6, **FAST)
    np.testing.assert_array_equal(result.time, ds.time[60:])
    xguard.load(result.xguard_model).save(path := tmp_path / "model.safetensors")
    again = ds.isel(time=[60]).guard.forecast(5, model=path, **FAST)
    np.testing.assert_array_equal(again.time, ds.time[61:])


@pytest.mark.parametrize("label", ["middle", "end"])
def test_monthly_means_take_daily_reports_and_keep_their_bounds(label):
    ds = monthly("MS", "standard")
    edges = np.stack([ds.time.values[:-1], ds.time.values[1:]], 1)
    times = edges[:, 1] if label == "end" else edges[:, 0] + (edges[:, 1] - edges[:, 0]) / 2
    ds = ds.isel(time=slice(-1)).assign_coords(time=("time", times, {"bounds": "edges"}))
    ds["edges"] = ("time", "side"), edges
    days = pd.date_range("1995-01-01", "1995-02-28")
    obs = pd.DataFrame({"time": days, "lat": 52.5, "lon": 252.5, "air": 270 + days.day / 10})
    result = ds.isel(time=slice(60)).guard.assimilate(obs, error=0.01, **FAST)
    np.testing.assert_array_equal(result.time, times[60:62])
    np.testing.assert_array_equal(result.edges, edges[60:62])
    np.testing.assert_allclose(
        result.air[:, :, 1, 1].mean("realization"), [271.6, 271.45], atol=0.02
    )


def test_a_period_of_months_is_chosen_by_label():
    ds = monthly("ME", "noleap")
    result = ds.guard.assimilate(time=slice("1994-02", "1994-04"), **FAST)
    assert result.time.dt.month.values.tolist() == [2, 3, 4]
    with pytest.raises(ValueError, match="calendar months"):
        ds.guard.forecast("60D")


@pytest.mark.parametrize(("calendar", "lost"), [("noleap", 1), ("360_day", 1), ("all_leap", 0)])
def test_dates_of_another_calendar_count_by_name(record, calendar, lost):
    times = xr.date_range(end="2004-02-27", periods=730, calendar=calendar, use_cftime=True)
    days = pd.to_datetime(["2004-02-28", "2004-02-29", "2004-03-01", "2004-03-31"])
    obs = pd.DataFrame({"time": days, "lat": 50.0, "lon": 255.0, "air": [270.0, 271, 272, 273]})
    result, table = record.assign_coords(time=times).guard.assimilate(
        obs, error=0.01, feedback=True, **FAST
    )
    assert (table.status == "on a day that the calendar lacks").sum() == lost
    at = result.air.mean("realization").sel(lat=50, lon=255)
    assert at.sel(time="2004-03-01").item() == pytest.approx(272, abs=0.05)


def test_the_thirtieth_of_february_can_be_asked_for(record):
    times = xr.date_range("2001", periods=730, calendar="360_day", use_cftime=True)
    ds = record.assign_coords(time=times)
    result = ds.guard.assimilate(time=slice("2002-02-29", "2002-02-30"), **FAST)
    assert result.time.dt.day.values.tolist() == [29, 30]


@given(st.sampled_from([0, -180, 20, 380]), st.floats(-400, 400), st.booleans())
def test_a_global_grid_wraps_and_reaches_its_poles(first, lon, repeated):
    lat = np.degrees(np.arcsin(np.polynomial.legendre.leggauss(6)[0]))
    ds = weather(2, shape=(6, 18)).assign_coords(lat=lat, lon=20.0 * np.arange(18))
    ring = xr.concat([ds, ds.isel(lon=[0]).assign_coords(lon=[360])], "lon").air[0]
    expected = ring.interp(lon=lon % 360).interp(lat=[lat[-1], lat[0], 30])
    ds = ds.isel(lon=(first // 20 + np.arange(18 + repeated)) % 18)
    ds = ds.assign_coords(lon=first + 20.0 * np.arange(18 + repeated))
    found = operator(ds, points(lat=[89, -90, 30], lon=[lon] * 3)) @ state(ds)
    np.testing.assert_allclose(found, expected, atol=0.03)


def test_a_repeated_meridian_comes_back(record):
    ds = record.isel(lon=[*range(8), 0]).assign_coords(lon=45.0 * np.arange(9))
    result = ds.guard.forecast(1, **FAST).air
    np.testing.assert_array_equal(result.lon, ds.lon)
    np.testing.assert_array_equal(result[..., 0], result[..., -1])


def test_a_rotated_pole_places_the_grid_and_is_carried_through(record):
    ds = record.rename(lat="rlat", lon="rlon").assign_coords(
        rlat=("rlat", np.arange(6.0) - 2, {"standard_name": "grid_latitude"}),
        rlon=("rlon", np.arange(8.0) - 3, {"standard_name": "grid_longitude"}),
    )
    pole = {"grid_north_pole_latitude": 39.25, "grid_north_pole_longitude": -162.0}
    ds = ds.assign(pole=((), 0, pole), orog=ds.air[0].drop_vars("time").drop_attrs(deep=False))
    ds["air"] = ds.air.assign_attrs(grid_mapping="pole")
    grid = Gridded(ds).grid
    np.testing.assert_allclose(grid.positions[:, 2, 3], [50.75, 18])  # the origin of EURO-CORDEX
    np.testing.assert_allclose(grid.positions[:, 4, 3], [52.75, 18])
    assert grid.positions[1, 2, 5] > 21
    result = ds.guard.forecast(1, **FAST)
    assert result.air.grid_mapping == "pole"
    xr.testing.assert_identical(result.orog.variable, ds.orog.variable)


def test_a_curvilinear_globe_wraps():
    y, x = np.indices((5, 12))
    mesh = {"lat": (("y", "x"), 15.0 * y - 30), "lon": (("y", "x"), 30.0 * x + 2 * y + 73)}
    ds = xr.Dataset({"u": (("time", "y", "x"), np.stack([x, x]) * 1.0)}, mesh)
    assert (operator(ds, points(lat=0, lon=62)) @ state(ds))[0] == pytest.approx(5.5, abs=0.5)


@pytest.mark.parametrize("along", ["time", "step"])
def test_gribs_valid_time_is_the_time(truth, record, model, along):
    start, lead = record.time.values - np.timedelta64(2, "D"), np.timedelta64(48, "h")
    if along == "step":
        start, lead = start[0], record.time.values - start[0]
    ds = record.drop_vars("time").rename(time=along)
    ds = ds.assign_coords(
        time=(
            "time"[: 4 * np.ndim(start)] or (),
            start,
            {"standard_name": "forecast_reference_time"},
        ),
        step=("step"[: 4 * np.ndim(lead)] or (), lead, {"standard_name": "forecast_period"}),
        valid_time=(along, record.time.values, {"standard_name": "time"}),
        number=((), 0, {"standard_name": "realization"}),
        heightAboveGround=((), 2.0, {"units": "m", "positive": "up"}),
    )
    obs = stations(truth.isel(time=slice(730, 733)))
    result, expected = (d.guard.assimilate(obs, model=model, **FAST) for d in (ds, record))
    np.testing.assert_array_equal(result.air, expected.air)
    np.testing.assert_array_equal(result.valid_time, expected.time)
    assert (result.time + result.step == result.valid_time).all()
    assert result.heightAboveGround == 2


def test_unwritten_cells_are_unknown(record, model):
    ds = record.copy(deep=True)
    ds.air[-1, 0] = 9.969209968386869e36
    assert ds.guard.forecast(1, model=model, **FAST).air.max() < 300


def test_a_result_beyond_memory_is_refused_with_the_chunks_to_use(record, truth, monkeypatch):
    with pytest.raises(MemoryError, match=r"takes 5.59 TiB.*chunks=\{'realization': \d+, 'time'"):
        record.guard.forecast(10**6, members=32_000)
    monkeypatch.setattr("xguard.execution.options.memory_limit", lambda: 300_000)
    with pytest.raises(MemoryError, match="chunks="):
        record.guard.assimilate(stations(truth), time="2003-01")
    with pytest.raises(MemoryError, match="Give members="):
        record.guard.assimilate(stations(truth), time="2003-01-01", members=1000)
    assert record.guard.forecast(31, chunks="auto").air.chunks


def test_hindcasts_without_leap_days_are_the_forecasts_from_each_start(record):
    times = xr.date_range(end="2004-03-10", periods=730, calendar="noleap", use_cftime=True)
    ds = record.assign_coords(time=times)
    options = {"model": ds.guard.fit("gaussian"), **FAST}
    hindcasts = ds.guard.forecast(4, start=times[[-13, -5]], **options).air
    for i, end in enumerate((-12, -4)):
        alone = ds.isel(time=slice(end)).guard.forecast(4, **options).air
        np.testing.assert_allclose(hindcasts.isel(forecast_reference_time=i), alone, atol=1e-3)

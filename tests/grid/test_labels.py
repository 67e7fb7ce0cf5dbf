import datetime as dt

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from systems import stations, weather

import xguard
from xguard.grid.units import conversion


@pytest.fixture(scope="module")
def recent(record):
    return record.isel(time=slice(-6, None))


def short_forecast(ds, model, lead=2):
    return ds.guard.forecast(lead, model=model, members=3, seed=5)


def test_forecast_is_labelled_as_its_input(record, model):
    ds = record.assign(height=record.air.isel(time=0, drop=True) * 0).assign_attrs(title="Test")
    result = ds.guard.forecast("3D", model=model, seed=7)
    assert result.air.dims == ("realization", "time", "lat", "lon")
    assert result.air.shape == (32, 3, 6, 8)
    assert result.air.dtype == np.float32
    assert ds.air.attrs.items() <= result.air.attrs.items()
    for name in ("lat", "lon", "height"):
        xr.testing.assert_identical(result[name].variable, ds[name].variable)
    np.testing.assert_array_equal(result.time, pd.date_range("2003-01-01", periods=3))
    np.testing.assert_array_equal(result.forecast_period, pd.to_timedelta([1, 2, 3], "D"))
    assert result.forecast_reference_time == np.datetime64("2002-12-31")
    expected = {
        "title": "Test",
        "xguard_version": xguard.__version__,
        "xguard_model_hash": model.hash,
        "xguard_method": "coupled",
        "xguard_seed": 7,
    }
    assert expected.items() <= result.attrs.items()


@given(st.permutations(["time", "lat", "lon"]), st.lists(st.booleans(), min_size=5, max_size=5))
def test_the_way_a_grid_is_stored_does_not_matter(recent, diffusion, order, changes):
    flip_lat, shuffle_lon, reverse_time, west_negative, rename = changes

    def stored(ds):
        ds = ds.transpose(..., *order).isel(lat=slice(None, None, -1 if flip_lat else 1))
        ds = ds.isel(lon=[3, 0, 7, 1, 2, 6, 5, 4]) if shuffle_lon else ds
        ds = ds.assign_coords(lon=ds.lon - 360 * west_negative)
        return ds.rename(lat="Latitude", lon="Longitude") if rename else ds

    result = short_forecast(stored(recent).sortby("time", not reverse_time), diffusion)
    expected = stored(short_forecast(recent, diffusion)).transpose("realization", "time", ...)
    xr.testing.assert_equal(result, expected)
    assert result.air.dims == expected.air.dims


def test_a_region_across_the_meridian_and_a_globe_are_told_apart():
    ds = weather(60)
    region = ds.assign_coords(lon=(2.5 * np.arange(8) - 10) % 360).sortby("lon")
    grid = region.guard.fit("gaussian").signature.grid
    assert grid.periodic == (False, False)
    np.testing.assert_allclose(grid.coordinates[1], 350 + 2.5 * np.arange(8))
    globe = ds.assign_coords(lon=45.0 * np.arange(8) - 180).guard.fit("gaussian")
    assert globe.signature.grid.periodic == (False, True)


def test_axes_are_found_by_attributes_alone(recent, model):
    odd = recent.rename(time="when", lat="a", lon="b")
    np.testing.assert_array_equal(short_forecast(odd, model).air, short_forecast(recent, model).air)
    auxiliary = recent.rename_dims(time="step")
    assert short_forecast(auxiliary, model).air.dims == ("realization", "step", "lat", "lon")


def test_a_dataarray_gives_a_dataarray(recent, model):
    expected = short_forecast(recent, model).air
    xr.testing.assert_identical(short_forecast(recent.air, model), expected)
    xr.testing.assert_identical(
        short_forecast(recent.air.rename(None), model), expected.rename(None)
    )


def test_a_single_level_is_carried_through(recent, model):
    result = short_forecast(recent.expand_dims(level=[850], axis=1), model)
    assert result.air.dims == ("realization", "time", "level", "lat", "lon")
    xr.testing.assert_equal(result.sel(level=850, drop=True), short_forecast(recent, model))


def test_a_model_converts_to_the_units_of_the_data(recent, model):
    fahrenheit = (1.8 * recent.air.astype(float) - 459.67).assign_attrs(units="deg F")
    result = short_forecast(fahrenheit, model)
    assert (result.dtype, result.units) == (np.float64, "deg F")
    np.testing.assert_allclose(result, 1.8 * short_forecast(recent, model).air - 459.67, atol=1e-3)


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("deg C", "K", (1, 273.15)),
        ("C", "degK", (1, 273.15)),
        ("mb", "Pa", (100, 0)),
        (None, "K", (1, 0)),
    ],
)
def test_unit_spellings(source, target, expected):
    assert conversion(source, target, "it") == pytest.approx(expected)


@pytest.mark.parametrize("decoded", [True, False])
def test_packing_and_ranges_are_not_inherited(recent, model, tmp_path, decoded):
    ds = recent.copy(deep=True)
    ds.air.attrs["actual_range"] = [260.0, 290.0]
    ds.air.encoding = {
        "dtype": "int16",
        "scale_factor": 0.0005,
        "add_offset": 272,
        "_FillValue": -1,
    }
    ds.to_netcdf(tmp_path / "in.nc")
    result = short_forecast(xr.load_dataset(tmp_path / "in.nc", decode_cf=decoded), model, 200)
    result.to_netcdf(tmp_path / "out.nc")
    assert result.air.max() > 272 + 0.0005 * 32767
    assert "actual_range" not in result.air.attrs
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "out.nc"), result)


def test_time_bounds_are_continued(recent, model, tmp_path):
    day = np.timedelta64(1, "D")
    ds = recent.assign(time_bnds=(("time", "nv"), np.stack([recent.time - day, recent.time], 1)))
    ds["time"] = ds.time.assign_attrs(bounds="time_bnds")
    short_forecast(ds, model).to_netcdf(tmp_path / "out.nc")
    result = xr.load_dataset(tmp_path / "out.nc")
    np.testing.assert_array_equal(result.time_bnds, np.stack([result.time - day, result.time], 1))


@pytest.mark.parametrize(("calendar", "third"), [("noleap", "03-01"), ("360_day", "02-29")])
def test_model_calendars(calendar, third):
    time = xr.date_range(end="2004-02-26", periods=400, calendar=calendar)
    ds = weather(400).assign_coords(time=time)
    result = ds.guard.forecast(dt.timedelta(days=3), members=2)
    assert result.time.dt.calendar == calendar
    assert result.time.dt.strftime("%m-%d")[2] == third
    obs = result.air[0].drop_vars("realization")
    period = ds.guard.assimilate(obs, error=1, time=slice("2004-02-28", None), members=2).time
    np.testing.assert_array_equal(period, result.time[1:])


@given(st.sampled_from([0.2, 0.05, 1 / 3, 6, 1e-3]), st.integers(0, 500), st.sampled_from("fd"))
def test_plain_times_continue_to_the_last_bit(system, step, skipped, dtype):
    times = (np.arange(skipped + 43) * step).astype(dtype)[skipped:]
    ds = system.simulate(43).assign_coords(time=times)
    past, future = ds.isel(time=slice(40)), ds.isel(time=slice(40, None))
    model = past.guard.fit("gaussian", history=1)
    np.testing.assert_allclose(short_forecast(past, model, 3).time, future.time, rtol=1e-6)
    result = past.guard.assimilate(future, model=model, error=1, members=2)
    xr.testing.assert_identical(result.time, future.time)


def test_integers_and_unlabelled_dimensions():
    counts = np.random.default_rng(0).integers(0, 9, (60, 5))
    result = xr.DataArray(counts, dims=("time", "x")).guard.forecast(2)
    assert result.dtype == np.float32
    assert result.time.values.tolist() == [60, 61]


def test_trajectories_are_independent_and_keep_their_labels(system):
    cases = xr.concat([system.simulate(5, seed) for seed in range(3)], "trajectory")
    cases, model = cases.assign_coords(trajectory=["c", "a", "b"]), system.model()
    past, future = cases.isel(time=slice(3)), cases.isel(time=slice(3, None), trajectory=[2, 0, 1])
    options = {"model": model, "error": 0.01, "seed": 0}
    together = past.guard.assimilate(future, **options)
    assert together.u.dims == ("realization", "trajectory", "time", "x")
    assert abs(together.u - future.u).max() < 0.1
    alone = past.sel(trajectory="a").guard.assimilate(future, **options)
    xr.testing.assert_equal(alone, together.sel(trajectory="a"))


@pytest.mark.parametrize("dim", ["realization", "member", "number", "member_id"])
def test_members_continue_as_themselves(system, dim):
    model, start = system.model(), system.simulate(4)
    whole = start.guard.forecast(6, model=model, members=5, seed=1)
    first = whole.isel(time=slice(3), realization=[4, 1]).rename(realization=dim)
    rest = first.guard.forecast(3, seed=1)
    assert rest.realization.values.tolist() == [4, 1]
    np.testing.assert_allclose(rest.u, whole.u[[4, 1], 3:], atol=1e-5)


def test_inputs_are_never_modified(truth, record):
    ds, obs = record.copy(deep=True), stations(truth)
    obs.tas[0, 5] = 9.97e36
    frame = obs.to_dataframe().reset_index()
    copies = ds.copy(deep=True), obs.copy(deep=True), frame.copy(deep=True)
    for array in (ds.air.values, obs.tas.values):
        array.flags.writeable = False
    result = ds.guard.assimilate(obs, time=slice("2002-12-30", "2003-01-02"), members=8)
    result.guard.stats(thresholds=270)
    result.lat.attrs["units"] = "changed"
    xguard.read_observations([obs, frame.rename(columns={"tas": "other"})])
    ds.guard.fit(steps=3, architecture=xguard.Architecture(4, 1, 2))
    xr.testing.assert_identical(ds, copies[0])
    xr.testing.assert_identical(obs, copies[1])
    pd.testing.assert_frame_equal(frame, copies[2])


def test_dates_beside_a_bare_counter_are_the_time(record, model):
    """As NEMO writes them."""
    nemo = record.isel(time=slice(-3, None)).rename(time="time_counter")
    nemo = nemo.assign_coords(
        time_centered=("time_counter", nemo.time_counter.values, {"standard_name": "time"}),
        time_counter=("time_counter", np.zeros(3), {"axis": "T"}),
    )
    found, expected = (ds.guard.forecast(2, model=model, seed=0) for ds in (nemo, record))
    np.testing.assert_array_equal(found.time_centered, expected.time)
    np.testing.assert_array_equal(found.air, expected.air)

"""Grids as providers publish them give the results of their clean equivalents."""

import numpy as np
import pandas as pd
import pyproj
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from systems import rms

import xguard
from xguard.grid.clock import find_clock
from xguard.grid.gridded import Gridded
from xguard.grid.positions import completed_positions
from xguard.observations.ingest import ingest

LAT, LON = np.arange(40.0, 45), np.arange(10.0, 16)
OPTIONS = {"seed": 0, "members": 8}


def weather(count=60, seed=0):
    values = ndimage.gaussian_filter(
        np.random.default_rng(seed).normal(size=(count, 5, 6)), (0.6, 1, 1)
    )
    return values / values.std()


def grid(values, freq="D", start="2021-03-01", name="u", **attrs):
    time = pd.date_range(start, periods=len(values), freq=freq)
    return xr.Dataset(
        {name: (("time", "lat", "lon"), values, attrs)}, {"time": time, "lat": LAT, "lon": LON}
    )


def rain(count=60, freq="D", **attrs):
    return grid(
        3 * np.maximum(weather(count) + 0.3, 0) ** 1.5, freq, name="pr", units="mm", **attrs
    )


def gauges(field):
    return field[:, ::2, ::2].to_dataframe().reset_index()


def states(ds):
    gridded = Gridded(ds)
    return np.asarray(gridded.states(gridded.steps, 0))


def step_of(ds, time, **columns):
    (name,) = Gridded(ds).variables
    table = pd.DataFrame(
        {"time": pd.to_datetime([time]), "lat": 41, "lon": 11, name: 1.0, **columns}
    )
    return ingest(Gridded(ds), table)["step"].item()


@given(
    st.integers(0, 23), st.integers(0, 23), st.sampled_from([{}, {"cell_methods": "time: mean"}])
)
def test_a_report_belongs_to_its_own_day_whatever_hour_the_days_bear(label, hour, attrs):
    ds = grid(weather(5), start=f"2021-03-01 {label}:00", **attrs)
    assert step_of(ds, f"2021-03-03 {hour}:00") == 2


@pytest.mark.parametrize("attrs", [{}, {"GRIB_stepType": "accum"}, {"cell_methods": "time: sum"}])
def test_a_total_for_part_of_a_day_ends_at_its_label(attrs):
    ds = rain(8, "6h", **attrs)
    hour = {
        "time_lower": pd.Timestamp("2021-03-01 06:00"),
        "time_upper": pd.Timestamp("2021-03-01 07:00"),
    }
    assert step_of(ds, "2021-03-01 07:00", **hour) == step_of(ds, "2021-03-01 12:00") == 2


def test_bounds_say_which_day_a_label_at_midnight_ends():
    ds = grid(weather(5))
    edges = np.stack([ds.time - np.timedelta64(1, "D"), ds.time], 1)
    ds = ds.assign(bounds=(("time", "side"), edges))
    ds.time.attrs["bounds"] = "bounds"
    assert step_of(ds, "2021-03-03") == step_of(ds, "2021-03-03 23:00") == 3


def test_hourly_reports_need_to_know_what_a_daily_field_is():
    ds = grid(weather())
    hourly = gauges(ds.u[-3:].resample(time="3h").ffill())
    with pytest.raises(ValueError, match="cell_methods"):
        ds[{"time": slice(-3)}].guard.assimilate(hourly)


COMPOSITES = {
    "dekads": [
        f"{y}-{m:02}-{d:02}" for y in (2019, 2020) for m in range(1, 13) for d in (1, 11, 21)
    ],
    "dekads at their ends": [
        end
        for month in pd.period_range("2019-01", "2020-12", freq="M")
        for end in (f"{month}-10", f"{month}-20", f"{month}-{month.days_in_month}")
    ],
    "8 days": [day for y in (2019, 2020) for day in pd.date_range(str(y), periods=46, freq="8D")],
}


@pytest.mark.parametrize("kind", COMPOSITES)
def test_composites_keep_their_calendar(kind, tmp_path):
    labels = pd.to_datetime(COMPOSITES[kind])
    clock, index = find_clock(labels.values[:-12])
    np.testing.assert_array_equal(clock.labels(np.arange(len(labels))), labels)
    assert index.tolist() == list(range(len(labels) - 12))
    ds = grid(weather(len(labels))).assign_coords(time=labels)
    assert step_of(ds, "2019-12-31") == step_of(ds, "2020-01-01") - 1 == len(labels) // 2 - 1
    ds.guard.fit("gaussian").save(tmp_path / "model")
    result = ds.isel(time=slice(20, 24)).guard.forecast(30, model=tmp_path / "model", members=2)
    np.testing.assert_array_equal(result.time, labels[24:54])


def test_a_running_total_is_refused_and_its_remedy_works():
    ds = rain(96, "h")
    total = ds.pr.copy(data=ds.pr.values.reshape(4, 24, 5, 6).cumsum(1).reshape(-1, 5, 6))
    with pytest.raises(ValueError, match="running total"):
        total.guard.forecast(1)
    with pytest.raises(ValueError, match="running total"):
        ds.isel(time=slice(48)).guard.assimilate(gauges(total[48:]).assign(pr=lambda t: t.pr / 9))
    (step := total.diff("time")).where(step >= 0, total[1:]).guard.forecast(1)


@pytest.mark.parametrize(("days", "word"), [(1, "earlier"), (-1, "later")])
def test_reports_that_fit_another_day_are_refused(days, word):
    ds = grid(weather())
    table = gauges(ds.u[20:50] + 0.1 * weather(30, 1))
    with pytest.raises(ValueError, match=f"one step {word}"):
        ds.guard.assimilate(table.assign(time=table.time + pd.Timedelta(days, "D")))


@pytest.mark.parametrize("factor", [10, 1 / 25.4])
def test_rain_in_tenths_or_inches_is_refused_without_any_overlap(factor):
    ds = rain(120)
    past, table = ds.isel(time=slice(-12)), gauges(ds.pr[-12:])
    with pytest.raises(ValueError, match="State their units"):
        past.guard.assimilate(table.assign(pr=table.pr * factor))
    stated = table.assign(pr=table.pr * factor).rename(columns={"pr": f"pr ({1 / factor} mm)"})
    xr.testing.assert_allclose(
        *(past.guard.assimilate(t, **OPTIONS) for t in (stated, table)), atol=0.01
    )


@pytest.mark.parametrize("lazy", [False, True])
def test_flagged_coded_and_invalid_values_are_holes(lazy):
    values, hole = weather(), np.random.default_rng(0).integers(12, size=(60, 5, 6))
    marked = np.select([hole == 0, hole == 1], [254, 40], values)
    ds = grid(marked, units="m", flag_values=[254], flag_meanings="land", valid_range=[-9.0, 9.0])
    meanings = {"flag_values": [0, 1], "flag_meanings": "good bad_data"}
    ds["quality_level"] = ds.u.dims, (hole == 2).astype("i1"), meanings
    clean = states(grid(np.where(hole > 2, values, np.nan)))
    np.testing.assert_array_equal(states(ds.chunk(time=7) if lazy else ds), clean)
    with pytest.raises(ValueError, match="does not say what its values mean"):
        states(ds.assign(quality_level=ds.quality_level.drop_attrs()))


def test_land_written_as_zero_does_not_pull_on_a_buoy():
    ds, land = grid(20 + weather()), xr.DataArray(LON > 13, {"lon": LON})
    buoy = pd.DataFrame({"time": ds.time.values[-1:], "lat": 42, "lon": 13.4, "u": 21.5})
    zero, masked = (
        ds.isel(time=slice(-1)).where(~land, fill).guard.assimilate(buoy, error=0.05, **OPTIONS).u
        for fill in (0, np.nan)
    )
    assert rms((zero - masked).mean("realization").where(~land, 0)) < 0.05
    assert not zero.where(land, 0).any()


def test_final_data_come_before_preliminary_ones():
    ds = grid(weather())
    late = ds.time > ds.time[40]
    both = xr.concat(
        [(ds + 1).where(ds.time > ds.time[30]), ds.where(~late)], pd.Index([5, 1], name="expver")
    )
    np.testing.assert_array_equal(states(both), states(ds + late))


def test_times_as_text_and_positions_for_every_time():
    ds, dims = grid(weather(), "h"), ("Time", "south_north", "west_east")
    lon, lat = (np.broadcast_to(own, ds.u.shape) for own in np.meshgrid(LON, LAT))
    text = ds.time.dt.strftime("%Y-%m-%d_%H:%M:%S").values.astype("S19")
    wrf = xr.Dataset(
        {
            "u": (dims, ds.u.values),
            "Times": ("Time", text),
            "XLAT": (dims, lat),
            "XLONG": (dims, lon),
        }
    )
    results = (
        own.isel({dim: slice(-2)}).guard.assimilate(gauges(ds.u[-2:]), error=0.1, **OPTIONS).u
        for own, dim in ((wrf, "Time"), (ds, "time"))
    )
    np.testing.assert_allclose(*(own.values.mean(0) for own in results), atol=0.02)


@pytest.mark.parametrize(("code", "units", "size"), [(3035, "m", 1), (32633, "km", 1e3)])
def test_a_projection_gives_the_cells_their_places(code, units, size):
    to_map = pyproj.Transformer.from_crs(4326, code, always_xy=True)
    x, y = (
        centre + 1e4 * (np.arange(n) - 2)
        for centre, n in zip(to_map.transform(14, 50), (6, 5), strict=True)
    )
    ds = grid(weather()).rename(lat="y", lon="x")
    ds = ds.assign_coords(x=("x", x / size, {"units": units}), y=("y", y / size, {"units": units}))
    table = pd.DataFrame({"time": ds.time.values[:1], "lat": 50, "lon": 14, "u": 0.0})
    with pytest.raises(ValueError, match=r"^The grid is on 'x', 'y', with no latitude"):
        ingest(Gridded(ds), table)
    found = ingest(Gridded(ds.assign_coords(crs=((), 0, pyproj.CRS(code).to_cf()))), table)
    assert (found["row"].item(), found["column"].item()) == (2, 2)


@pytest.mark.parametrize("mark", [np.nan, -1, 1e20])
def test_positions_that_are_missing_on_land_are_extrapolated(mark):
    positions = np.stack(np.meshgrid(40 + LAT / 10, 179.7 + (LON - 10) / 10, indexing="ij"))
    found = completed_positions(np.where(LON > 13, mark, positions))
    np.testing.assert_allclose(found % 360, positions, atol=5e-3)


def test_each_pixel_has_its_own_time():
    ds = grid(weather(), "6h")
    seen = ds.isel(time=[8]).assign(u_dtime=lambda own: 21600.0 * (own.u * 0 + own.lat - 42))
    seen.u_dtime.attrs = {"units": "second"}
    table = ingest(Gridded(ds), seen)
    np.testing.assert_array_equal(table["step"], 6 + table["row"])


class TestDirections:
    @pytest.fixture
    def waves(self):
        return grid((25 * weather(80)) % 360, "h", name="mwd", units="degree")

    def test_they_wrap_in_the_state_the_observations_and_the_scores(self, waves):
        past, truth = waves.isel(time=slice(-4)), waves.isel(time=slice(-4, None))
        table = gauges(truth.mwd)
        signed = table.assign(mwd=np.radians((table.mwd + 180) % 360 - 180))
        analysis, again = (
            past.guard.assimilate(own, error=2.0, **OPTIONS)
            for own in (table, signed.rename(columns={"mwd": "mwd (radian)"}))
        )
        assert 0 <= analysis.mwd.min() < analysis.mwd.max() <= 360
        assert rms((analysis.mwd - again.mwd + 180) % 360 - 180) < 0.1
        assert rms(((analysis.mwd - truth.mwd + 180) % 360 - 180)[..., ::2, ::2]) < 6
        assert analysis.guard.verify(truth).mwd_rmse < 15

    def test_a_store_and_a_users_model_see_angles(self, waves, tmp_path):
        stored = waves.guard.forecast(2, store=tmp_path / "out.zarr", **OPTIONS)
        xr.testing.assert_allclose(stored.mwd, waves.guard.forecast(2, **OPTIONS).mwd, atol=1e-3)
        veering = xguard.Dynamics(lambda state: state + 200, "1h", noise=0)
        result = waves.isel(time=[-1]).guard.forecast(2, model=veering, members=1).mwd
        np.testing.assert_allclose(result[0, -1], (waves.mwd[-1] + 400) % 360, atol=1e-2)


def test_conflicting_or_unknown_standard_names_never_pair():
    ds = grid(weather(), standard_name="air_temperature")
    other = ds.u[-2:].assign_attrs(standard_name="dew_point_temperature")
    with pytest.raises(ValueError, match="If they are alike, give match="):
        ingest(Gridded(ds), other)
    assert len(ingest(Gridded(ds), other, match={"u": "u"})) == 60
    unknown = ds.u.assign_attrs(standard_name="unknown")
    with pytest.raises(ValueError, match="None of the observed variables"):
        ingest(Gridded(unknown), unknown.rename("v"))

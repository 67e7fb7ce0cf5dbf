"""Calls joined by a restart file, and hindcasts, against the single calls that they stand for."""

import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from systems import rms, stations

import xguard
from xguard.files import locked

DAYS = pd.date_range("2003-01-01", periods=30)


@pytest.fixture(scope="module")
def obs(truth):
    return stations(truth, bias=np.linspace(-4, 4, 12))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cycle" / "restart.nc"


@pytest.mark.filterwarnings("ignore:No observation in the period")
def test_thirty_calls_of_one_step_are_one_call(record, model, obs, path):
    obs = obs.where(obs.time != DAYS[9])
    whole = record.guard.assimilate(obs, model=model, time=slice(DAYS[0], DAYS[-1]), lag=0, seed=3)
    # Only the first call sees the years that teach the biases.
    first = obs.sel(time=slice(DAYS[0]))
    days = [record.guard.assimilate(first, model=model, time=DAYS[0], seed=3, restart=path)]
    for day in DAYS[1:]:
        days.append(
            record.isel(time=[0]).guard.assimilate(obs.sel(time=[day]), model=model, restart=path)
        )
    cycled = xr.concat(days, "time")
    assert (cycled.time == whole.time).all()
    assert rms(cycled.air - whole.air) < 1e-3 * rms(whole.air.std("realization"))
    assert [file.name for file in path.parent.iterdir()] == ["restart.nc"]


@pytest.mark.parametrize("method", ["coupled", "enkf"])
def test_trajectories_keep_their_own_inflation_and_errors(system, path, method):
    truth = xr.concat([system.simulate(20, seed) for seed in (1, 2)], "trajectory")
    known, obs = truth.isel(time=slice(4)), truth.isel(time=slice(4, None), x=[1, 4, 5])
    options = {"model": system.model(), "method": method, "lag": 0, "seed": 0}
    whole = known.guard.assimilate(obs, **options)
    parts = [
        known.guard.assimilate(obs.isel(time=part), restart=path, **options)
        for part in (slice(5), slice(11), slice(None))  # each repeats what was used before
    ]
    xr.testing.assert_allclose(xr.concat(parts, "time"), whole, atol=1e-3)


@pytest.mark.parametrize(
    "times",
    [
        pd.to_timedelta(np.arange(62), "h"),
        np.arange(62, dtype="float32") / 10,
        xr.date_range("2001-01-01", periods=62, calendar="360_day", use_cftime=True),
    ],
)
def test_a_restart_keeps_any_kind_of_time_and_a_mask(record, path, times):
    ds = record.air[:62].assign_coords(time=times).rename(None).assign_attrs(units="days")
    ds = ds.where((ds.lat < 54) | (ds.lon > 255))
    known, obs = ds[:60], ds[60:, ::2, ::3]
    options = {"model": known.guard.fit("gaussian"), "error": 0.3, "lag": 0, "seed": 0}
    days = [known.guard.assimilate(obs[[day]], restart=path, **options) for day in (0, 1)]
    xr.testing.assert_allclose(
        xr.concat(days, "time"), known.guard.assimilate(obs, **options), atol=1e-3
    )


def test_observations_before_the_period_and_after_the_restart_are_used(system, path):
    truth = system.simulate(12)
    known, obs = truth.isel(time=slice(4)), truth.isel(time=slice(4, None), x=[1, 4])
    options = {"model": system.model(), "error": 0.2, "lag": 0, "seed": 0}
    known.guard.assimilate(obs, time=4, restart=path, **options)
    late = known.guard.assimilate(obs, time=slice(9, None), restart=path, **options)
    whole = known.guard.assimilate(obs, **options)
    xr.testing.assert_allclose(late, whole.sel(time=slice(9, None)), atol=1e-3)


def test_biases_are_learned_across_calls_and_no_report_counts_twice(truth, model, obs, path):
    options = {"model": model, "restart": path, "members": 8, "seed": 0}
    for last in (4, 9, 14):
        truth.guard.assimilate(obs.sel(time=slice(DAYS[0], DAYS[last])), **options)
    sums = xr.load_dataset(path, group="period_departures")
    assert sums.products[sums.station != "", 0, 0].values.tolist() == [15] * 12
    ahead = truth.sel(time=slice(DAYS[14])).guard.assimilate(obs.sel(time=[DAYS[15]]), **options)
    plain = truth.sel(time=slice("2002")).guard.assimilate(
        obs, model=model, time=slice(DAYS[0], DAYS[15]), seed=0
    )
    misses = [
        rms(e.air[:, -1].mean("realization") - truth.air.sel(time=DAYS[15])) for e in (ahead, plain)
    ]
    assert misses[0] < 1.2 * misses[1]


def test_a_day_without_observations_is_a_forecast(record, model, obs, path):
    analysis = record.guard.assimilate(
        obs, model=model, time=slice(DAYS[0], DAYS[5]), seed=1, restart=path
    )
    expected = analysis.guard.forecast(3, seed=1).air
    options = {"model": model, "restart": path}
    days = [record.guard.assimilate(**options)]
    for nothing in (obs.isel(time=slice(0)), obs.sel(time=[DAYS[8]]).where(False)):
        with pytest.warns(UserWarning, match="the result is a forecast"):
            days.append(record.guard.assimilate(nothing, **options))
    np.testing.assert_allclose(xr.concat(days, "time").air, expected, atol=1e-3)


def test_the_restart_keeps_the_frames_that_means_over_time_need(system, path):
    ends = np.array([7.5, 11.5])
    obs = pd.DataFrame(
        {"time": ends - 2, "time_lower": ends - 4, "time_upper": ends, "x": 2, "u": 7.0}
    )
    known, options = (
        system.simulate(4),
        {"model": system.model(), "error": 0.2, "lag": 0, "seed": 0},
    )
    whole = known.guard.assimilate(obs, **options)
    known.guard.assimilate(obs[:1], restart=path, **options)
    known.guard.assimilate(time=slice(10), restart=path, **options)
    last = known.guard.assimilate(obs[1:], restart=path, **options)
    xr.testing.assert_allclose(last, whole.isel(time=[-1]), atol=1e-3)


def test_a_cycle_survives_a_new_model_a_long_pause_and_odd_attributes(
    record, model, diffusion, obs, path, capsys
):
    ds = record.assign_attrs(reviewed=None).chunk(time=100)
    ds.guard.assimilate(obs, model=model, time=DAYS[0], restart=path)
    ds.guard.assimilate(obs, model=diffusion, time=DAYS[1], restart=path)
    assert f"{path}, at 2003-01-01" in capsys.readouterr().err
    later = obs.isel(time=[-1]).assign_coords(time=[np.datetime64("2004-01-31")])
    ds.guard.assimilate(later, model=model, time="2004-01-31", restart=path)
    summary = capsys.readouterr().err
    assert "the prior" in summary
    assert "removed at 12 stations" in summary


def test_a_refused_call_leaves_the_file_as_it_was(record, model, obs, path):
    today = obs.sel(time=[DAYS[0]])
    record.guard.assimilate(today, model=model, restart=path)
    before, tomorrow = path.read_bytes(), obs.sel(time=[DAYS[1]])
    celsius = record.assign(air=record.air.assign_attrs(units="degC"))
    for ds, seen, more, message in [
        (record, today, {}, "the observations end no later"),
        (record, tomorrow, {"time": slice(DAYS[0], None)}, "time= begins no later"),
        (record, tomorrow, {"members": 16}, "holds 32 members"),
        (record, tomorrow, {"chunks": "auto"}, "cannot be lazy"),
        (record, tomorrow, {"method": "guard"}, "takes no restart="),
        (record.isel(lon=slice(5)), tomorrow, {"model": None}, "of another run"),
        (celsius, tomorrow, {}, "of another run"),
    ]:
        with pytest.raises(ValueError, match=message):
            ds.guard.assimilate(seen, restart=path, **{"model": model} | more)
    assert path.read_bytes() == before


def table_of(obs, day):
    return obs.sel(time=[DAYS[day]]).to_dataframe().reset_index().rename(columns={"tas": "air (C)"})


@pytest.mark.parametrize(
    ("days", "value"), [(365, 1.0), (365, np.nan), (1, np.nan), (30, 1.0), (-36500, 1.0)]
)
@pytest.mark.parametrize("first", [True, False])
def test_one_stray_row_does_not_move_a_cycle(record, model, obs, path, days, value, first):
    options = {"model": model, "error": 0.3, "members": 8, "seed": 0, "restart": path}
    if not first:
        record.guard.assimilate(table_of(obs, 0), **options)
    today = table_of(obs, 1)
    stray = today[:1].assign(time=DAYS[1] + pd.Timedelta(days=days), **{"air (C)": value})
    assert record.guard.assimilate(pd.concat([today, stray]), **options).time.values == DAYS[1]
    assert record.guard.assimilate(table_of(obs, 2), **options).time.values == DAYS[2]


def test_a_whole_day_in_the_wrong_year_is_refused(record, model, obs, path):
    record.guard.assimilate(table_of(obs, 0)[:1], model=model, restart=path)
    wrong = table_of(obs, 1)[:1].assign(time=pd.Timestamp("2004-01-02"))
    with pytest.raises(ValueError, match=r"gap of 366 steps.*time="):
        record.guard.assimilate(wrong, model=model, restart=path)


@pytest.mark.parametrize("again", [False, True])
def test_an_early_report_is_used_with_the_others_of_its_day(record, model, obs, tmp_path, again):
    def cycle(name, *days):
        options = {"model": model, "error": 0.3, "members": 8, "seed": 0, "feedback": True}
        return [record.guard.assimilate(day, restart=tmp_path / name, **options) for day in days]

    today, tomorrow = table_of(obs, 0), table_of(obs, 1)
    clean = cycle("clean.nc", today, tomorrow)
    found = cycle("early.nc", pd.concat([today, tomorrow[:1]]), tomorrow[1 - again :])
    for (analysis, _), (expected, _) in zip(found, clean, strict=True):
        xr.testing.assert_allclose(analysis, expected, atol=1e-3)
    assert found[0][1].status[-1] == "held for the next call"
    assert sorted(found[1][1].station.values) == sorted(obs.station.values)
    assert (found[1][1].status == "used").all()


def test_a_stray_date_does_not_stretch_a_period(record, model, obs, capsys):
    table = pd.concat([table_of(obs, day) for day in range(5)], ignore_index=True)
    table.loc[[0, 1], "time"] = pd.to_datetime(["1903-01-01", "2030-01-01"])
    assert record.guard.assimilate(table, model=model, members=2).sizes["time"] == 5
    assert "1903-01-01, 2030-01-01" in capsys.readouterr().err


def test_two_jobs_cannot_share_a_restart(record, model, obs, path):
    with locked(path), pytest.raises(BlockingIOError, match="Another job"):
        record.guard.assimilate(table_of(obs, 0), model=model, restart=path)


def test_a_forecast_from_one_frame_has_the_members_whole_history(system, path, tmp_path, cache):
    truth = xr.concat([system.simulate(8, seed) for seed in (1, 2)], "trajectory")
    truth = truth.assign_coords(trajectory=[0, 1])
    known, options = truth.isel(time=slice(4)), {"model": system.model(), "seed": 0}
    whole = known.guard.forecast(3, members=4, **options)
    lazy = known.guard.forecast(1, members=4, chunks={"realization": 3}, **options)
    np.testing.assert_allclose(lazy.guard.forecast(2, **options).u, whole.u[:, :, 1:], atol=1e-4)
    for more in ({}, {"chunks": "auto"}, {"store": tmp_path / "out", "chunks": {"realization": 3}}):
        shutil.rmtree(cache)
        known.guard.forecast(1, members=4, **options, **more).to_netcdf(tmp_path / "first.nc")
        first = xr.load_dataset(tmp_path / "first.nc").u
        np.testing.assert_allclose(first.guard.forecast(2, **options), whole.u[:, :, 1:], atol=1e-4)
    stored = xr.open_zarr(tmp_path / "out").guard.forecast(2, **options)
    np.testing.assert_allclose(stored.u, whole.u[:, :, 1:], atol=1e-4)
    some = first[[2, 0], 1].guard.forecast(2, **options)
    np.testing.assert_allclose(some, whole.u[[2, 0], 1, 1:], atol=1e-4)

    # A day's analysis continues as the restart does, even once that has moved on.
    today = known.guard.assimilate(truth.u[:, [4], ::3], error=0.1, restart=path, **options)
    ahead = known.guard.assimilate(time=slice(6), restart=path, **options)
    np.testing.assert_allclose(today.guard.forecast(2, **options).u, ahead.u, atol=1e-4)

    changed = first.copy(data=first + 1)
    xr.testing.assert_equal(
        *(ds.guard.forecast(1, **options) for ds in (changed, changed.drop_attrs()))
    )
    shutil.rmtree(cache)
    with pytest.warns(UserWarning, match="fewer frames than the model's history"):
        first.guard.forecast(1, **options)


def test_other_files_are_not_overwritten(record, model, obs, tmp_path):
    path, options = tmp_path / "file.nc", {"model": model, "time": DAYS[0]}
    for write, message in [
        (record.to_netcdf, "not a restart file"),
        (record.assign_attrs(xguard_restart_version=99).to_netcdf, "Upgrade"),
        (lambda path: path.write_bytes(path.read_bytes()[:2000]), "not a readable NetCDF"),
    ]:
        write(path)
        with pytest.raises(ValueError, match=message):
            record.guard.assimilate(obs, restart=path, **options)


@pytest.mark.parametrize("method", [None, "guard", "all-at-once"])
def test_each_hindcast_is_the_forecast_from_its_start(truth, diffusion, method):
    starts = truth.time.values[[750, 731, 733]]
    quick = {"solver": xguard.Solver(steps=12), "guidance": xguard.Guidance(gamma=1)}
    method = {"guard": xguard.Guard(**quick), "all-at-once": xguard.AllAtOnce(**quick)}.get(method)
    options = {"model": diffusion, "members": 3, "seed": 0, "method": method}
    result = truth.guard.forecast("3D", start=starts, **options)
    assert result.air.dims == (
        "realization",
        "forecast_reference_time",
        "forecast_period",
        "lat",
        "lon",
    )
    for start in starts:
        alone = truth.sel(time=slice(start)).guard.forecast(3, **options)
        own = result.sel(forecast_reference_time=start)
        np.testing.assert_allclose(own.air, alone.air, atol=2e-3)
        np.testing.assert_array_equal(own.time, alone.time)
        np.testing.assert_array_equal(own.forecast_period, alone.forecast_period)


def test_hindcasts_are_batched_and_lazy_over_trajectories(system, tmp_path):
    ds = xr.concat([system.simulate(20, seed) for seed in (1, 2)], "trajectory").u
    options = {"model": system.model(), "members": 4, "seed": 0}
    lazy = ds.guard.forecast(2, start=slice(0, 15, 5), chunks="auto", **options)
    assert sum("sample_block" in str(key) for key in dict(lazy.data.dask)) == 4
    assert lazy.forecast_reference_time.values.tolist() == [0, 5, 10, 15]
    lazy.to_netcdf(tmp_path / "hindcasts.nc")
    saved = xr.load_dataarray(tmp_path / "hindcasts.nc")
    for start in (0, 10):  # the first has too few frames before it
        alone = ds.sel(time=slice(start)).guard.forecast(2, **options)
        np.testing.assert_allclose(saved.sel(forecast_reference_time=start), alone, atol=1e-4)


def test_the_default_prior_of_hindcasts_never_sees_what_they_forecast(truth):
    spoiled = truth.where(truth.time < DAYS[1], truth + 5)
    results = [
        ds.guard.forecast(2, start=["2003-01-01", DAYS[5]], seed=0) for ds in (truth, spoiled)
    ]
    np.testing.assert_array_equal(*(result.air[:, 0] for result in results))
    stats = results[0].guard.stats()
    assert stats.time.dims == ("forecast_reference_time", "forecast_period")


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("2010-01-01", "have frames from 2001-01-01"),
        ([], "has nothing"),
        (["2002-01", "2002-01-05"], "twice"),
        ("2001-01-05", "has not seen the answer"),
        (5, "not a time"),
    ],
)
def test_unusable_starts_are_refused(truth, start, message):
    with pytest.raises(ValueError, match=message):
        truth.guard.forecast(2, start=start)

"""Reports at other times, and over other intervals, than the grid's frames."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from systems import ERROR, KNOWN, MEMBERS, assert_moments, line, rms, weather

HOURS = pd.date_range("2003-01-01", periods=48, freq="h")
EXACT = {"error": 0.001, "members": 8, "seed": 0, "feedback": True}


def hourly(values, **attrs):
    series = xr.DataArray(values, {"time": HOURS[: len(values)]}, attrs=attrs, name="air")
    return series.assign_coords(lat=50.0, lon=255.0)


def at_station(ds, obs, **options):
    result, table = ds.guard.assimilate(obs, **EXACT | options)
    return result.to_dataarray()[0].sel(lat=50, lon=255).mean("realization"), table


def with_method(ds, method):
    return ds.assign(air=ds.air.assign_attrs(cell_methods=f"time: {method}"))


@pytest.fixture(scope="module")
def six_hourly():
    times = pd.date_range(end="2002-12-31T18", periods=240, freq="6h")
    return with_method(weather(240).assign_coords(time=times), "point")


@pytest.mark.parametrize(
    ("method", "expected"), [("mean", [11.5, 35.5]), ("maximum", [23, 47]), ("point", [0, 24])]
)
def test_hourly_reports_give_what_the_grid_holds(record, method, expected):
    found, _ = at_station(with_method(record, method), hourly(268 + np.arange(48) / 10))
    np.testing.assert_allclose(found, 268 + np.array(expected) / 10, atol=0.01)


def test_a_day_that_is_mostly_missing_has_no_mean(record):
    _, table = at_station(record, hourly(268 + np.arange(30) / 10))
    assert table.status.values.tolist() == ["used"] * 24 + ["covering too little of a step"] * 6


def test_a_spike_does_not_enter_a_mean(record):
    values = 268 + np.sin(np.arange(24))
    found, table = at_station(record, hourly(values + 25 * (np.arange(24) == 7)))
    assert table.status[7] == "far from their neighbours"
    assert found.item() == pytest.approx(np.delete(values, 7).mean(), abs=0.01)


def test_hourly_reports_end_with_their_last_whole_step(six_hourly):
    found, _ = at_station(six_hourly, hourly(280 + np.arange(24) / 10))
    np.testing.assert_allclose(found, 280 + np.arange(0, 24, 6) / 10, atol=0.01)


def test_a_daily_mean_without_bounds_covers_its_day(six_hourly):
    obs = hourly(np.full(25, 280.0), cell_methods="time: mean")[::24] + np.array([0, 1.0])
    # With a shorter lag, the second day would revise only some of the first one's frames.
    found, _ = at_station(six_hourly, obs.assign_attrs(cell_methods="time: mean"), lag=8)
    days = [np.average(found[i : i + 5], weights=[1, 2, 2, 2, 1]) for i in (0, 4)]
    np.testing.assert_allclose(days, [280, 281], atol=0.02)  # from a first guess of 285


def test_bounds_outweigh_a_label_at_the_end(record):
    obs = hourly(np.full(25, 268.0), cell_methods="time: mean")[24:].to_dataset()
    obs = obs.assign(edges=(("time", "side"), [HOURS[[0, 24]]]))
    obs.time.attrs["bounds"] = "edges"
    assert at_station(record, obs)[0].time.dt.day.values.tolist() == [1]


def test_an_instant_between_steps_gives_the_exact_posterior(system):
    truth, model = system.simulate(KNOWN + 3, seed=2).u.values, system.model()
    obs = pd.DataFrame({"time": [KNOWN + 0.3, KNOWN + 1.6], "x": [2, 5], "u": [4.0, 6.0]})
    result = line(truth[:KNOWN]).guard.assimilate(
        obs, model=model, error=ERROR, members=MEMBERS, seed=0
    )
    rows = np.zeros((2, *truth.shape))
    rows[0, KNOWN : KNOWN + 2, 2], rows[1, KNOWN + 1 :, 5] = (0.7, 0.3), (0.4, 0.6)
    bridge = system.scale**2 * np.diag(system.noise)[[2, 5]] * [0.21, 0.24]
    matrix = np.vstack([np.eye(truth.size)[: truth[:KNOWN].size], rows.reshape(2, -1)])
    errors = np.diag([1e-10] * truth[:KNOWN].size + [*(ERROR**2 + bridge)])
    prior = system.stationary(len(truth))
    gain = np.linalg.solve(matrix @ prior @ matrix.T + errors, matrix @ prior).T
    mean = system.offset + gain @ (np.append(truth[:KNOWN], obs.u) - system.offset)
    variance = np.diag(prior - gain @ matrix @ prior)
    assert_moments(result, *(part.reshape(truth.shape)[KNOWN:] for part in (mean, variance)))


@pytest.fixture(scope="module")
def rain():
    """In mm a day. It is dry on about half of them."""
    air = weather(761, shape=(4, 5)).air
    anomaly = air - air.rolling(time=61, center=True, min_periods=1).mean()
    attrs = {"units": "mm/day", "standard_name": "lwe_precipitation_rate"}
    return (anomaly.clip(0) ** 2).drop_attrs(deep=False).assign_attrs(attrs).to_dataset(name="pr")


AS_RAIN = {"mm/day": 1, "kg m-2 s-1": 1 / 86400, "m": 1e-3, "kg m-2": 1, "inch/hour": 1 / 609.6}


@pytest.mark.parametrize("grid_units", ["kg m-2 s-1", "m"])
@pytest.mark.parametrize("units", AS_RAIN)
@pytest.mark.parametrize("every", [1, 24])
def test_rain_is_the_same_as_depth_rate_or_flux(rain, grid_units, units, every):
    ds = (rain.isel(time=slice(640, 730)) * AS_RAIN[grid_units]).astype(float)
    ds.pr.attrs = {"units": grid_units, "standard_name": "precipitation_flux"}
    share = every / 24 if units in ("m", "kg m-2") else 1
    obs = hourly(np.repeat([6.0, 12.0], 24) * AS_RAIN[units] * share)[::every].rename("gauge")
    if share < 1:  # An hour's total is labelled at its end.
        obs["time"] = obs.time + np.timedelta64(1, "h")
    obs.attrs = {"units": units, "standard_name": "rainfall_amount"}
    found, _ = at_station(ds, obs, error=0.01 * AS_RAIN[grid_units])
    np.testing.assert_allclose(found / AS_RAIN[grid_units], [6, 12], atol=0.05)


def test_rain_is_never_negative_and_keeps_its_climate(rain):
    model = rain.guard.fit("gaussian")
    forecast = rain.guard.forecast(365, model=model, members=16, seed=0).pr
    assert forecast.min() == 0
    assert float(forecast.mean()) == pytest.approx(float(rain.pr.mean()), rel=0.12)
    assert 0.25 < (forecast == 0).mean() < 0.6

    past, truth = rain.isel(time=slice(730)), rain.pr[730:]
    analysis = past.guard.assimilate(truth[:, ::2, ::2], model=model, error=0.1, seed=0).pr
    assert analysis.min() == 0
    assert rms(analysis.mean("realization") - truth) < 0.6 * truth.std()
    in_metres = past.assign(pr=(past.pr / 1000).assign_attrs(past.pr.attrs, units="m/day"))
    again = in_metres.guard.assimilate(truth[:, ::2, ::2], model=model, error=1e-4, seed=0).pr
    np.testing.assert_allclose(1000 * again, analysis, atol=0.01)


def test_a_cloudburst_is_kept_and_wrong_rain_units_are_not(rain):
    past, gauges = rain.isel(time=slice(730)), rain.pr[730:, ::2, ::2].copy()
    gauges[5] = 3 * rain.pr.max()
    table = past.guard.assimilate(gauges, feedback=True, members=8, seed=0)[1]
    assert (table.status == "used").all()
    for units in ("kg m-2 s-1", "um/day"):
        with pytest.raises(ValueError, match="Check their 'units'"):
            past.guard.assimilate(gauges.assign_attrs(units=units))


def test_limits_come_from_the_values_or_the_user(rain):
    cover = (rain.pr / 4).clip(max=1).drop_attrs(deep=False).rename("cover")
    forecast = cover.guard.forecast(30, seed=0)
    assert (forecast.min(), forecast.max()) == (0, 1)
    for bounds, lowest in (((None, None), -0.1), ((-0.05, None), -0.05)):
        model = cover.guard.fit("gaussian", bounds={"cover": bounds})
        found = cover.guard.forecast(30, model=model, seed=0).min()
        assert found < lowest if bounds[0] is None else found == pytest.approx(lowest)
    with pytest.raises(ValueError, match=r"Give \(lower, upper\)"):
        cover.guard.fit("gaussian", bounds={"cover": (1, 0)})

"""An ensemble at stations, along a track and on another grid."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import xguard  # noqa: F401

LAT, LON = np.arange(50.0, 39, -1), np.arange(350.0, 366)
TIMES = pd.date_range("2020-01-01", periods=6, freq="6h")
STATIONS = pd.DataFrame({"id": ["007", "b", "sea"], "lat": [44.3, 41, 20], "lon": [-2.5, 3.25, 0]})


def plane(lat, lon, hours=0.0):
    return 280 + lat - 2 * ((lon + 180) % 360 - 180) + hours


@pytest.fixture
def ensemble():
    values = (
        plane(LAT[:, None], LON, 6.0 * np.arange(6)[:, None, None])
        + np.arange(4)[:, None, None, None]
    )
    coords = {"realization": range(4), "time": TIMES, "lat": LAT, "lon": LON}
    return xr.Dataset({"tas": (tuple(coords), values, {"units": "K"})}, coords)


@pytest.mark.parametrize("form", ["frame", "csv", "long", "dataset"])
def test_stations_in_any_form_get_exact_values(ensemble, form, tmp_path):
    STATIONS.to_csv(tmp_path / "s.csv", index=False)
    places = {
        "frame": STATIONS,
        "csv": tmp_path / "s.csv",
        "long": STATIONS.merge(pd.DataFrame({"time": TIMES, "tas": 1.0}), "cross"),
        "dataset": STATIONS.rename(columns={"id": "station"}).set_index("station").to_xarray(),
    }[form]
    result = ensemble.guard.at(places)
    assert result.tas.dims == ("realization", "time", "station")
    assert result.station.values.tolist() == ["007", "b", "sea"]
    expected = plane(STATIONS.lat, STATIONS.lon).where(STATIONS.lat > 30)
    np.testing.assert_allclose(result.tas[0, 0], expected)
    assert result.attrs["xguard_places_without_a_value"] == 1
    assert result.attrs["featureType"] == "timeSeries"


def test_a_coast_uses_the_cells_that_have_a_value(ensemble):
    result = ensemble.where(ensemble.lat < 45).guard.at({"lat": [44.5, 44.95], "lon": [0, 0]})
    np.testing.assert_allclose(result.tas[0, 0], [plane(44, 0), np.nan])


def test_a_finer_grid_keeps_its_order_and_stays_lazy(ensemble):
    fine = xr.Dataset(coords={"lon": np.arange(-5, 2, 0.5), "lat": np.arange(42, 45, 0.25)})
    result = ensemble.chunk(time=2, lat=4).tas.guard.at(fine)
    assert result.chunks
    np.testing.assert_allclose(
        result[0, 0].T, plane(fine.lat, fine.lon).transpose(*result.dims[:1:-1])
    )


def test_a_track_is_interpolated_in_time(ensemble):
    hours = np.array([0, 4.5, 30, 31])
    track = pd.DataFrame(
        {"time": TIMES[0] + pd.to_timedelta(hours, "h"), "lat": 41 + hours / 10, "lon": 1}
    )
    result = ensemble.guard.at(track)
    np.testing.assert_allclose(result.tas[0], plane(track.lat, 1, hours).where(hours < 31))
    ensemble.tas.attrs["cell_methods"] = "time: mean"
    np.testing.assert_allclose(
        ensemble.guard.at(track).tas[0], plane(track.lat, 1, np.array([0, 6, 30, 30]))
    )


def test_a_direction_is_interpolated_round_the_circle(ensemble):
    wind = xr.where(ensemble.lat > 44, 350.0, 10.0).broadcast_like(ensemble.tas)
    result = wind.rename("wind_dir").assign_attrs(units="degree").guard.at({"lat": 44.5, "lon": 0})
    assert np.cos(np.radians(result)).min() > 0.9999


@pytest.fixture(scope="module")
def network():
    """Stations that are colder by 6.5 K a kilometre, with errors of 1 K that last."""
    rng, times = np.random.default_rng(0), pd.date_range("2020-01-01", periods=400)
    coords = {"time": times, "lat": LAT, "lon": LON}
    weather = 3 * rng.normal(size=(400, 1, 1)) + 0.3 * rng.normal(size=(400, len(LAT), len(LON)))
    record = xr.Dataset({"tas": (tuple(coords), 280 + weather, {"units": "K"})}, coords)
    places = pd.DataFrame({"lat": rng.uniform(41, 49, 50), "lon": rng.uniform(-9, 4, 50)})
    places = places.assign(station=[f"s{i}" for i in range(50)], altitude=rng.uniform(0, 1500, 50))
    obs, errors = record.guard.at(places), rng.normal(size=(400, 50))
    for t in range(1, 400):
        errors[t] = 0.6 * errors[t - 1] + 0.8 * errors[t]
    obs["tas"] = obs.tas.copy(data=obs.tas + errors - 6.5e-3 * obs.altitude.values)
    table = record.isel(time=slice(300)).guard.learn_bias(obs.isel(station=slice(35)))
    return record.isel(time=slice(300, None)).expand_dims(realization=range(30)), obs, table


@pytest.mark.parametrize("stations", [slice(35), slice(35, None)], ids=["listed", "new"])
def test_a_bias_table_makes_members_like_the_thermometer(network, stations):
    ensemble, obs, table = network
    obs = obs.isel(station=stations, time=slice(300, None))
    members = ensemble.guard.at(obs, bias=table).tas
    error = float(((members.mean("realization") - obs.tas) ** 2).mean() ** 0.5)
    assert error < 1.1
    assert float(members.var("realization").mean() ** 0.5) == pytest.approx(error, rel=0.12)
    anomaly = (members - members.mean("realization")).values
    assert np.corrcoef(anomaly[:, 1:].ravel(), anomaly[:, :-1].ravel())[0, 1] == pytest.approx(
        0.6, abs=0.1
    )
    lazy = ensemble.chunk(time=40, realization=15).guard.at(obs, bias=table).tas
    assert lazy.chunks
    xr.testing.assert_allclose(lazy, members)


def test_a_thermometers_height_does_not_hide_it_in_the_table(network):
    ensemble, obs, _ = network
    record, tall = ensemble.isel(realization=0, drop=True), obs.assign_coords(height=2.0)
    results = [ensemble.guard.at(obs, bias=record.guard.learn_bias(own)).tas for own in (obs, tall)]
    xr.testing.assert_allclose(*results)


def test_hindcasts_keep_their_starts_and_leads(network):
    ensemble, obs, table = network
    record = ensemble.isel(realization=0, drop=True)
    hindcasts = record.guard.forecast(3, start=record.time[[50, 60]], members=2, seed=0)
    result = hindcasts.guard.at(obs, bias=table).tas
    assert result.dims == ("realization", "forecast_reference_time", "forecast_period", "station")
    assert result.notnull().all()


def test_places_without_a_position_are_refused(ensemble):
    with pytest.raises(ValueError, match="columns="):
        ensemble.guard.at({"north": 44, "east": 0})
    named = ensemble.guard.at({"north": 44, "east": 0}, columns={"lat": "north", "lon": "east"})
    assert named.tas[0, 0, 0] == plane(44, 0)

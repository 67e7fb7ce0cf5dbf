"""Analyses with no gridded record, against the exact posterior of a known Gaussian process."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy.spatial.distance import cdist

import xguard
from xguard.assimilation.kriging import Conditional, _innovation_form
from xguard.priors.space_time import Sites, SpaceTime, serial_correlations

RHO, STEPS, USED = 0.8, 150, 50
TIMES = pd.date_range("2021-03-01", periods=STEPS)


def covariance(points):
    return np.exp(-cdist(points, points) / 4) + 0.02 * np.eye(len(points))


@pytest.fixture(scope="module")
def stations():
    rng = np.random.default_rng(0)
    points, noise = rng.uniform(0, 6, (80, 2)), rng.normal(size=(STEPS, 80))
    for t in range(1, STEPS):
        noise[t] = RHO * noise[t - 1] + (1 - RHO**2) ** 0.5 * noise[t]
    values = 280 + noise @ np.linalg.cholesky(covariance(points)).T
    coords = {"time": TIMES, "station": [f"s{i}" for i in range(80)]}
    placed = {"lat": ("station", points[:, 0]), "lon": ("station", points[:, 1])}
    return xr.Dataset({"tas": (tuple(coords), values, {"units": "K"})}, coords | placed)


def split(stations):
    held = stations.isel(station=slice(USED, None))
    return stations.isel(station=slice(USED)), held.drop_vars(["tas", "time"]), held.tas


def scores(members, truth):
    error = float(((members.mean("realization") - truth) ** 2).mean() ** 0.5)
    return error, float(members.var("realization", ddof=1).mean() ** 0.5) / error


def best_error(stations):
    matrix = covariance(np.c_[stations.lat, stations.lon])
    weights = np.linalg.solve(matrix[:USED, :USED], matrix[:USED, USED:])
    anomalies = stations.tas.values - 280
    return np.mean((anomalies[:, :USED] @ weights - anomalies[:, USED:]) ** 2) ** 0.5


def test_it_matches_kriging_with_the_true_covariance_and_is_coherent_in_time(stations):
    used, places, truth = split(stations)
    members = places.guard.assimilate(used, seed=0).tas
    error, ratio = scores(members, truth)
    assert error < 1.05 * best_error(stations)
    assert 0.88 < ratio < 1.12
    anomaly = (members - members.mean("realization")).values
    assert np.corrcoef(anomaly[:, 1:].ravel(), anomaly[:, :-1].ravel())[0, 1] == pytest.approx(
        RHO, abs=0.06
    )


def test_a_conditional_has_the_exact_mean_and_covariance():
    points = torch.rand(740, 2, generator=torch.Generator().manual_seed(0))
    sites = Sites.of(points, torch.empty(740, 0))
    kernel = SpaceTime(
        torch.tensor([[0.05, 1, 0.5, 0.2, 0.1, 0]]).double(), 0.1, 4, torch.eye(2).double()
    )
    conditional = Conditional(kernel, sites[torch.arange(40)], sites[torch.arange(40, 740)])
    matrix = kernel(sites)
    weights = torch.linalg.solve(matrix[:40, :40], matrix[:40, 40:]).T
    posterior = matrix[40:, 40:] - weights @ matrix[:40, 40:]
    values = torch.linalg.cholesky(matrix[:40, :40]) @ torch.ones(40, 1).double()
    mean, root = conditional(values, torch.zeros(700, 1)), conditional(0 * values, torch.eye(700))
    assert (mean - weights @ values).abs().max() < 0.05
    assert (root @ root.T - posterior).norm() < 0.05 * posterior.norm()


def test_one_normal_number_a_step_gives_the_whole_serial_correlation():
    shares, steps = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.tensor([0, 1, 2, 5, 6, 20])
    state, rows = torch.zeros(4, 6), []
    for rho, gain, unit in zip(*_innovation_form(shares, steps), torch.eye(6), strict=True):
        state = rho[:, None] * state + gain[:, None] * unit
        rows.append(state.sum(0))
    exact = torch.tensordot(shares, serial_correlations((steps[:, None] - steps).abs()).float(), 1)
    torch.testing.assert_close(torch.stack(rows) @ torch.stack(rows).T, exact)


def test_a_silent_day_is_bridged_and_a_gross_error_is_rejected(stations):
    used, places, truth = split(stations)
    used = used.copy(deep=True)
    used.tas[60::10], used.tas[31, 7] = np.nan, 295
    members = places.guard.assimilate(used, seed=0).tas
    error, ratio = scores(members[:, 60::10], truth[60::10])
    assert error < 0.7
    assert 0.7 < ratio < 1.4
    assert scores(members[:, 31], truth[31])[0] < 0.6


def test_height_is_a_covariate_and_static_fields_mask(stations):
    height = np.random.default_rng(1).uniform(0, 2000, 80)
    hilly = stations.assign_coords(altitude=("station", height))
    hilly["tas"] = hilly.tas.copy(data=hilly.tas - 6.5e-3 * height)
    used, places, truth = split(hilly)
    assert scores(places.guard.assimilate(used, seed=0).tas, truth)[0] < 1.1 * best_error(stations)
    ground = np.array([[0, 2000.0, np.nan]] * 2)
    grid = xr.Dataset(
        {"orog": (("lat", "lon"), ground)}, {"lat": [3, 3.01], "lon": [3, 3.01, 3.02]}
    )
    mean = grid.guard.assimilate(used, time="2021-04", seed=0).tas.mean(["realization", "time"])
    np.testing.assert_allclose(mean[0] - mean[0, 0], [0, -13, np.nan], atol=0.5)


def test_lazy_blocks_tables_and_longitudes_change_nothing(stations):
    used, places, _ = split(stations.isel(time=slice(30)))
    expected = places.guard.assimilate(used, seed=0).tas
    lazy = places.guard.assimilate(used, seed=0, chunks={"time": 7}).tas
    assert lazy.chunks[1] == (7, 7, 7, 7, 2)
    xr.testing.assert_allclose(lazy, expected)
    table = used.assign_coords(lon=used.lon - 360).to_dataframe().sample(frac=1, random_state=0)
    np.testing.assert_allclose(places.guard.assimilate(table, seed=0).tas, expected, atol=2e-3)


def test_values_at_the_stations_are_kept_unless_they_have_an_error(stations):
    used = stations.isel(station=slice(USED), time=slice(20))
    places = used.drop_vars(["tas", "time"])
    assert abs(places.guard.assimilate(used, seed=0).tas - used.tas).max() < 0.02
    assert (
        0.1 < places.guard.assimilate(used, error=0.3, seed=0).tas.std("realization").mean() < 0.3
    )


def test_moving_places_borrow_from_other_days(stations):
    used, places, truth = split(stations)
    rng, table = (
        np.random.default_rng(0),
        used.to_dataframe().reset_index().sample(600, random_state=0),
    )
    table = table.drop(columns="station").assign(
        lat=table.lat + rng.normal(0, 1e-3, 600),
        time=table.time + pd.to_timedelta(rng.uniform(-5, 5, 600), "h"),
    )
    with pytest.raises(ValueError, match="no regular step"):
        places.guard.assimilate(table)
    members = places.assign_coords(time=TIMES[40:100]).guard.assimilate(table, seed=0).tas
    error, ratio = scores(members, truth[40:100])
    day = (table.time - TIMES[0]).dt.round("D").dt.days.to_numpy()
    days = np.append(day, np.repeat(np.arange(40, 100), 80 - USED))
    points = np.vstack([table[["lat", "lon"]], np.tile(np.c_[places.lat, places.lon], (60, 1))])
    matrix = covariance(points) * RHO ** abs(days[:, None] - days)
    exact = matrix[600:, :600] @ np.linalg.solve(matrix[:600, :600], table.tas - 280) + 280
    assert error < 1.08 * np.mean((exact - truth[40:100].values.ravel()) ** 2) ** 0.5
    assert 0.8 < ratio < 1.25


def test_a_time_that_is_left_over_from_a_selection_is_ignored(stations):
    used, places, _ = split(stations.isel(time=slice(9)))
    stamped = places.assign_coords(time=np.datetime64("1979-01-01T07"))
    assert stamped.guard.assimilate(used).sizes["time"] == 9


def test_samples_with_no_time_give_one_map(stations):
    frame = stations.isel(time=0, drop=True).rename(lat="y", lon="x").to_dataframe()
    result = xr.Dataset(coords={"y": [1.0, 2], "x": [1.0, 2, 3]}).guard.assimilate(frame, seed=0)
    assert result.tas.dims == ("realization", "y", "x")
    assert abs(result.tas - 280).max() < 5


def test_rain_is_never_negative_and_keeps_its_mean(stations):
    rain = ((stations.tas - 280).clip(0) ** 2).assign_attrs(units="mm/day").rename("pr")
    used, places, truth = rain[:, :USED], split(stations)[1], rain[:, USED:]
    members = places.guard.assimilate(used, seed=0).pr
    assert members.min() == 0
    assert float(members.mean()) == pytest.approx(float(truth.mean()), rel=0.15)


def test_cross_validation_needs_no_record(stations):
    grid = xr.Dataset(coords={"lat": np.arange(0, 6.1, 0.5), "lon": np.arange(0, 6.1, 0.5)})
    result = grid.guard.cross_validate(stations.isel(time=slice(40)), folds=2, seed=0)
    assert result.tas_rmse < 0.65
    assert 0.7 < result.tas_spread_skill < 1.3


@pytest.mark.parametrize("timed", [False, True])
def test_an_image_keeps_what_was_seen_and_follows_its_stripes(timed):
    rng, (y, x) = np.random.default_rng(0), np.indices((30, 40))
    waves = rng.normal(size=(2, 60)) * [[0.05], [0.5]]
    truth = np.cos(np.stack([x + y, x - y], -1) @ waves + rng.uniform(0, 7, 60)).sum(-1) / 5
    image = xr.DataArray(np.where(np.hypot(y - 15, x - 20) < 6, np.nan, truth), dims=("y", "x"))
    filled = (
        (image.expand_dims(time=TIMES[:1]) if timed else image).guard.assimilate(seed=0).squeeze()
    )
    seen = image.notnull().values
    assert (filled.values[:, seen] == truth[seen]).all()
    assert (filled.mean("realization").values - truth)[~seen].std() < 0.1


def test_one_frame_that_names_its_model_is_filled_by_that():
    frame = xguard.datasets.ks(1)
    filled = frame.where(frame.x > 5).guard.assimilate(members=8, seed=0)
    assert filled.xguard_prior == "diffusion"


def test_refusals_name_the_remedy(stations):
    used, places, _ = split(stations)
    with pytest.raises(ValueError, match="at least 5"):
        places.guard.assimilate(used.isel(station=slice(3)))
    with pytest.raises(ValueError, match="at most 100,000"):
        places.guard.assimilate(used, members=10**6, chunks="auto")
    with pytest.raises(ValueError, match="lag= needs a gridded record"):
        places.guard.assimilate(used, lag=0)
    field = xr.Dataset({"tas": (("lat", "lon"), np.eye(3))}, {"lat": [1, 3, 5], "lon": [1, 3, 5]})
    for obs in (used, used.assign(psl=used.tas)):
        with pytest.raises(ValueError, match="rename it"):
            field.guard.assimilate(obs)
    with pytest.raises(ValueError, match="No time axis"):
        field.expand_dims(day=20).guard.assimilate(used)
    with pytest.raises(ValueError, match="Select one level"):
        places.guard.assimilate(used.expand_dims(depth=[0.0, 5]))

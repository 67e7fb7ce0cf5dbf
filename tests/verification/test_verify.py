import dask
import numpy as np
import pytest
import xarray as xr
from scipy import stats
from systems import rms, stations

import xguard
from xguard.cli import main


@pytest.fixture(scope="module")
def reliable():
    """Members and truth are independent N(centre, 2²), and the centre is N(0, 3²)."""
    rng = np.random.default_rng(0)
    coords = {"realization": range(9), "time": np.arange(300.0), "x": np.arange(100.0)}
    values = 3 * rng.standard_normal((300, 100)) + 2 * rng.standard_normal((9, 300, 100))
    values = xr.DataArray(values, coords, name="u")
    return values[:8], values.isel(realization=8, drop=True)


@pytest.fixture(scope="module")
def hindcasts(truth, model):
    return truth.guard.forecast(4, start=truth.time[729:-4:3], model=model, members=16, seed=0)


def test_the_scores_of_a_reliable_ensemble(reliable):
    members, truth = reliable
    found = members.guard.verify(truth, thresholds=0, interval=0.7)
    above = stats.norm.cdf(1.5 * stats.norm.ppf(np.linspace(0, 1, 2001)[1::2]))
    for name, expected in {
        "rmse": 2 * np.sqrt(9 / 8),
        "spread": 2,
        "crps": 2 / np.sqrt(np.pi),
        "spread_skill": 1,
        "coverage": 0.7,
        "brier": np.mean(above * (1 - above)),
        "correlation": 9 / np.sqrt(13 * 9.5),
        "skill_climatology": 1 - 4.5 / 13,
    }.items():
        assert found[f"u_{name}"].item() == pytest.approx(expected, rel=0.02), name
    np.testing.assert_allclose(found.u_rank_histogram, 1 / 9, atol=0.007)
    assert found.u_count == 30_000
    assert (members + 1).guard.verify(truth).u_bias == pytest.approx(1, abs=0.04)


def test_the_references_error_is_allowed_for(reliable):
    members, truth = reliable
    noisy = truth + 2 * np.random.default_rng(1).standard_normal(truth.shape)
    naive, fair = members.guard.verify(noisy), members.guard.verify(noisy, error=2)
    assert naive.u_spread_skill < 0.75
    assert naive.u_rank_histogram[0] > 0.15
    assert fair.u_spread_skill == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(fair.u_rank_histogram, 1 / 9, atol=0.007)


def test_ties_do_not_bend_the_histogram(reliable):
    members, truth = (values.clip(0) for values in reliable)
    np.testing.assert_allclose(members.guard.verify(truth).u_rank_histogram, 1 / 9, atol=0.007)


def test_cells_count_by_area():
    lat = np.r_[np.arange(-89, 0, 2), np.arange(0.5, 90)]
    coords = {"realization": [0, 1], "time": [0.0, 1.0], "lat": lat, "lon": np.arange(0, 360, 10)}
    ensemble = xr.DataArray(np.zeros((2, 2, len(lat), 36)), coords)
    truth = ensemble[0].drop_vars("realization") - (ensemble.lat > 30)
    assert ensemble.guard.verify(truth).bias == pytest.approx(0.25, abs=0.003)


def test_hindcasts_by_lead(hindcasts, truth):
    stored = (truth.air[:, ::-1] - 273.15).assign_attrs(units="degC")
    found = hindcasts.guard.verify(stored.assign_coords(lon=truth.lon - 360), by="lead")
    weights, valid = np.cos(np.deg2rad(truth.lat)), truth.air.sel(time=hindcasts.time)

    def squared(values):
        errors = ((values - valid) ** 2).weighted(weights)
        return errors.mean(("forecast_reference_time", "lat", "lon"))

    ours = squared(hindcasts.air.mean("realization"))
    persisted = truth.air.sel(time=hindcasts.forecast_reference_time).drop_vars("time")
    np.testing.assert_allclose(found.air_rmse, ours**0.5, rtol=2e-3)
    np.testing.assert_allclose(
        found.air_skill_persistence, 1 - ours / squared(persisted), atol=3e-3
    )
    assert found.air_skill_climatology[0] > found.air_skill_climatology[-1] + 0.2
    assert found.air_rmse.units == "K"
    assert not found.air_trained.any()
    one = hindcasts.isel(forecast_period=1).guard.verify(truth)
    assert one.air_rmse == pytest.approx(found.air_rmse[1].item(), rel=1e-4)


def test_a_reference_in_another_calendar_or_at_a_finer_step(hindcasts, truth):
    late = truth.sel(time="2003")
    expected = hindcasts.guard.verify(late).air_rmse.item()
    twice = late.reindex(time=np.arange("2003-01-01", "2003-02-01", 12, "M8[h]"), method="ffill")
    for reference in (
        late.convert_calendar("noleap"),
        twice.assign(air=twice.air.drop_attrs(deep=False)),
    ):
        assert hindcasts.guard.verify(reference).air_rmse == pytest.approx(expected, rel=0.02)


def test_regions_and_maps(hindcasts, truth):
    side = xr.where(truth.lon > 259, "east", "west").rename("side")
    found = hindcasts.guard.verify(truth, by=[side, "lead"])
    east = hindcasts.sel(lon=slice(259, None)).guard.verify(
        truth.sel(lon=slice(259, None)), by="lead"
    )
    np.testing.assert_allclose(found.air_crps.sel(side="east"), east.air_crps, rtol=1e-3)
    assert hindcasts.guard.verify(truth, by=["lat", "lon"]).air_rmse.dims == ("lat", "lon")
    at_stations = hindcasts.guard.verify(obs := stations(truth), by=side, bias=None)
    assert at_stations.air_count.sel(side="east") == 4 * 10 * (obs.lon + 360 > 258.75).sum()


def test_training_times_are_flagged(truth, model):
    forecast = truth.sel(time=slice("2002-12-29")).guard.forecast(5, model=model, seed=0)
    found = forecast.guard.verify(truth, by="time")
    assert found.air_trained.values.tolist() == [1, 1, 0, 0, 0]
    assert "40% of the frames" in found.xguard_warning


@pytest.mark.parametrize("known", [True, False], ids=["with its model", "without"])
def test_stations_are_scored_as_their_interpolated_values(hindcasts, truth, known):
    obs = stations(truth, noise=0)
    ensemble = (
        hindcasts
        if known
        else hindcasts.drop_attrs().assign(
            air=hindcasts.air.drop_attrs(deep=False).assign_attrs(
                units="K", standard_name="air_temperature", cell_methods="time: mean"
            )
        )
    )
    found = ensemble.guard.verify(obs, by=["station", "lead"], bias=None, match={"air": "tas"})
    mean = hindcasts.air.mean("realization").interp(lat=obs.lat, lon=obs.lon + 360)
    errors = mean - 273.15 - obs.tas.sel(time=hindcasts.time)
    expected = (errors**2).mean("forecast_reference_time") ** 0.5
    np.testing.assert_allclose(found.air_rmse.transpose(*expected.dims), expected, rtol=1e-3)
    earlier = obs.tas.sel(time=hindcasts.forecast_reference_time).drop_vars("time")
    persisted = ((earlier - obs.tas.sel(time=hindcasts.time)) ** 2).mean("forecast_reference_time")
    skill = found.air_skill_persistence.transpose(*expected.dims)
    np.testing.assert_allclose(skill, 1 - expected**2 / persisted, atol=3e-3)


def test_station_biases_and_gross_errors_are_removed(hindcasts, record, truth):
    obs, clean = stations(truth, bias=np.linspace(-8, 8, 12)), stations(truth)
    expected = hindcasts.guard.verify(clean, bias=None).air_rmse.item()
    obs.tas[3, 735] = 300
    assert hindcasts.guard.verify(obs, bias=None).air_rmse > 1.5 * expected
    found = hindcasts.guard.verify(obs, bias=record.guard.learn_bias(obs))
    assert found.air_rmse == pytest.approx(expected, rel=0.1)
    assert "1 far from the climate" in found.xguard_observations
    assert "learn_bias" in hindcasts.guard.verify(obs).xguard_bias


def test_no_correction_is_learned_from_the_ensemble(record, truth, model):
    forecast, obs = record.guard.forecast(31, model=model, seed=0, members=8), stations(truth)
    warm = forecast.assign(air=forecast.air.copy(data=forecast.air + 5))
    plain, worse = (each.guard.verify(obs) for each in (forecast, warm))
    assert worse.air_bias - plain.air_bias == pytest.approx(5, abs=1e-3)
    assert worse.air_skill_climatology < plain.air_skill_climatology - 0.5
    with pytest.raises(ValueError, match="hide its errors"):
        warm.guard.verify(obs, bias="station")


@pytest.mark.parametrize("by", ["lead", "time", ["station", "lead"]])
def test_a_file_is_scored_lazily_as_in_memory(record, truth, model, tmp_path, by):
    forecast = record.guard.forecast(3, model=model, seed=0, members=4)
    forecast.to_netcdf(path := tmp_path / "forecast.nc")
    reference = stations(truth) if "station" in by else truth
    lazy = xr.open_dataset(path, chunks={}).guard.verify(reference, by=by)
    assert lazy.air_rmse.chunks
    np.testing.assert_allclose(
        lazy.air_rmse, forecast.guard.verify(reference, by=by).air_rmse, 1e-5
    )


def test_a_mean_over_time_meets_only_whole_forecasts(hindcasts, truth):
    obs = stations(truth, noise=0).tas.isel(station=0, time=slice(731, 733))
    row = obs.mean().to_dataset(name="air").to_pandas().to_frame().T
    edges = {"time_lower": obs.time.values[0], "time_upper": truth.time.values[733]}
    row = row.assign(
        air=row.air + 273.15,
        lat=obs.lat.item(),
        lon=obs.lon.item(),
        time=obs.time.values[1],
        **edges,
    )
    found = hindcasts.guard.verify(row, bias=None)
    first = hindcasts.air.isel(forecast_reference_time=0, forecast_period=[1, 2])
    expected = first.astype(float).interp(lat=obs.lat, lon=obs.lon + 360).mean() - row.air.item()
    assert found.air_count == 1
    assert found.air_bias == pytest.approx(expected.item(), abs=5e-3)


@pytest.mark.parametrize("kind", ["grid", "stations"])
def test_it_is_lazy_where_the_ensemble_is(hindcasts, truth, kind):
    def refuse(*_, **__):
        raise AssertionError("something was computed")

    reference, options = (
        truth if kind == "grid" else stations(truth),
        {"by": "lead", "thresholds": 270},
    )
    with dask.config.set(scheduler=refuse):
        lazy = hindcasts.assign(air=hindcasts.air.variable.chunk({"realization": 5})).guard.verify(
            reference, **options
        )
    xr.testing.assert_allclose(lazy.compute(), hindcasts.guard.verify(reference, **options))


def test_cross_validation_never_scores_what_was_used(truth, record, model):
    obs = stations(truth, count=30, bias=np.linspace(-5, 5, 30))
    options = {"model": model, "time": slice("2003-01-01", "2003-01-12"), "seed": 0, "members": 16}
    found = record.guard.cross_validate(obs, folds=3, **options)
    used = record.guard.assimilate(obs, **options).guard.verify(
        obs, bias=record.guard.learn_bias(obs)
    )
    assert found.air_count == 30 * 12
    assert (
        1.5 * used.air_rmse
        < found.air_rmse
        < 0.6 * rms(truth.air[-31:] - truth.air[-31:].mean("time"))
    )
    assert found.air_spread_skill == pytest.approx(1, abs=0.25)


def test_the_command(hindcasts, truth, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    hindcasts.to_netcdf("ensemble.nc")
    truth.to_netcdf("truth.nc")
    stations(truth).to_netcdf("obs.nc")
    main(["verify", "ensemble.nc", "truth.nc", "--by", "lead", "-o", "scores.nc"])
    xr.testing.assert_allclose(
        xr.load_dataset("scores.nc"), hindcasts.guard.verify(truth, by="lead")
    )
    main(["verify", "ensemble.nc", "obs.nc", "--bias", "none"])
    assert "air_spread_skill" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e, t: t.guard.verify(t), "two members"),
        (lambda e, t: e.guard.verify(t.sel(time="2001")), "no frame from"),
        (lambda e, t: e.guard.verify(stations(t.sel(time="2001"))), "No observation meets"),
        (lambda e, t: e.guard.verify(t, by="station"), "'forecast_period'"),
        (lambda e, t: e.guard.verify(t, by=t.air), "regions"),
        (lambda e, t: e.guard.verify(t, interval=90), "probability"),
        (lambda e, t: xguard.cross_validate(t, stations(t, count=2)), "2 cells"),
    ],
)
def test_refusals(hindcasts, truth, call, message):
    with pytest.raises(ValueError, match=message):
        call(hindcasts, truth)

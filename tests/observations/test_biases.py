"""Station bias and error without an overlap or from a table, and the trust in a background."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import ndimage, signal
from systems import KNOWN, line, rms, stations, weather

import xguard

OFFSETS = np.random.default_rng(0).normal(0, 3, 24)
JANUARY = slice("2003-01", "2003-01")


@pytest.fixture(scope="module")
def obs(truth):
    return stations(truth, count=24, bias=OFFSETS - OFFSETS.mean())


def error(result, truth):
    return rms(result.air.mean("realization") - truth.air)


def test_a_saved_table_does_what_the_overlap_did(record, model, obs, tmp_path):
    options = {"model": model, "time": JANUARY, "members": 10, "seed": 0}
    expected = record.guard.assimilate(obs, **options)
    record.guard.learn_bias(obs, model=model).to_netcdf(path := tmp_path / "bias.nc")
    start, new = record.isel(time=slice(-4, None)), obs.sel(time=JANUARY)
    xr.testing.assert_allclose(start.guard.assimilate(new, bias=path, **options), expected)

    fahrenheit = start.assign(
        air=(1.8 * start.air - 459.67).assign_attrs(start.air.attrs, units="degF")
    )
    result = fahrenheit.guard.assimilate(new.assign_coords(lon=new.lon + 360), bias=path, **options)
    np.testing.assert_allclose((result.air + 459.67) / 1.8, expected.air, atol=0.01)
    later = xr.load_dataset(path).assign_attrs(xguard_bias_version=2)
    with pytest.raises(ValueError, match="has format 2"):
        start.guard.assimilate(new, bias=later, **options)


def test_a_plain_table_or_a_feedback_table_serves_too(record, model, obs):
    options = {"model": model, "time": JANUARY, "members": 10, "seed": 0, "feedback": True}
    plain = pd.DataFrame({"station": obs.station, "bias": OFFSETS, "error": 0.4})
    table = record.guard.assimilate(obs.sel(time=JANUARY), bias=plain, **options)[1]
    np.testing.assert_allclose(table.bias, OFFSETS.repeat(31))
    np.testing.assert_allclose(table.error, 0.4)
    again = record.guard.assimilate(obs.sel(time=JANUARY), bias=table, **options)[1]
    xr.testing.assert_allclose(again, table)


def test_without_an_overlap_neighbours_show_a_bias(truth, record, model, obs, capsys):
    options = {"model": model, "members": 16, "seed": 0}
    new, clean = obs.sel(time=JANUARY), stations(truth, count=24).sel(time=JANUARY)
    guessed, trusted = (record.guard.assimilate(new, bias=b, **options) for b in ("station", None))
    assert "at 24 stations by neighbours" in capsys.readouterr().err
    assert error(guessed, truth) < 0.65 * error(trusted, truth)
    assert 0.7 < rms(guessed.air.std("realization")) / error(guessed, truth) < 1.3
    for sound in (clean, clean.assign(tas=(clean.tas + 4).assign_attrs(clean.tas.attrs))):
        record.guard.assimilate(sound, **options)
        assert "bias:" not in capsys.readouterr().err


@pytest.mark.parametrize(("units", "factor"), [("m", 1), ("m2 s-2", 9.80665)])
def test_without_an_overlap_height_corrects_temperature(truth, record, model, units, factor):
    ground = (100 * (record.lon - 250) + 0 * record.lat).drop_attrs(deep=False)
    above = np.linspace(-300, 1500, 12)
    obs = stations(truth, bias=-0.0065 * above).sel(time="2003-01-01")
    obs["elevation"] = (ground.interp(lat=obs.lat, lon=obs.lon + 360) + above).variable
    ds = record.assign(orog=(factor * ground).assign_attrs(units=units))
    table = ds.guard.assimilate(obs, model=model, feedback=True, members=8)[1]
    np.testing.assert_allclose(table.bias, -0.0065 * above, atol=0.01)


def test_errors_that_last_give_the_exact_posterior(system):
    """Two stations whose errors follow an autoregression, known from a table."""
    rho, size, frames = 0.8, 0.7, KNOWN + 5
    truth, model = system.simulate(frames, seed=2).u.values, system.model()
    past = system.simulate(4000, seed=3)
    noise = np.random.default_rng(0).standard_normal((2, 4000))
    noise = size * signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], noise)

    def reports(ds, values):
        return xr.Dataset({"u": (("s", "time"), values)}, {"time": ds.time, "x": ("s", [1.0, 5.0])})

    table = past.guard.learn_bias(reports(past, past.u.values.T[[1, 5]] + noise), model=model)
    np.testing.assert_allclose(table.error_persistence, rho, atol=0.03)
    values = truth.T[[1, 5], KNOWN:] + 1
    obs = reports(line(truth[KNOWN:], KNOWN), values + table.bias.values[:, None])
    result = line(truth[:KNOWN]).guard.assimilate(
        obs, model=model, bias=table, members=2000, seed=0
    )

    seen = np.concatenate(
        [np.arange(KNOWN * 8), *(8 * np.arange(KNOWN, frames) + x for x in (1, 5))]
    )
    errors = 1e-10 * np.eye(len(seen))
    errors[-10:, -10:] = np.kron(
        np.eye(2), size**2 * rho ** abs(np.subtract.outer(*[range(5)] * 2))
    )
    prior = system.stationary(frames)
    gain = np.linalg.solve(prior[np.ix_(seen, seen)] + errors, prior[seen]).T
    mean = system.offset + gain @ (np.append(truth[:KNOWN], values) - system.offset)
    spread = np.sqrt(np.diag(prior - gain @ prior[seen])[KNOWN * 8 :])
    np.testing.assert_allclose(
        result.u.mean("realization").values.ravel(), mean[KNOWN * 8 :], atol=0.1
    )
    np.testing.assert_allclose(result.u.std("realization").values.ravel(), spread, rtol=0.1)


def test_a_free_run_gets_no_weight(truth, record, model, obs, capsys):
    options = {"model": model, "time": JANUARY, "members": 16, "seed": 0}
    result = weather(761, seed=5).guard.assimilate(obs, **options)
    assert "air is uncorrelated with the observations" in capsys.readouterr().err
    assert error(result, truth) < 1.5 * error(record.guard.assimilate(obs, **options), truth)
    assert 0.7 < rms(result.air.std("realization")) / error(result, truth) < 1.4


def test_a_poor_background_gets_the_weight_that_it_earns(truth, model, capsys):
    climate = truth.air.rolling(time=91, center=True, min_periods=1).mean()
    poor = truth.copy()
    poor["air"] = truth.air.copy(
        data=climate + 0.45 * (truth.air - climate) + 0.9 * (weather(761, 5).air - climate)
    )
    obs, options = stations(truth, count=3), {"model": model, "time": "2002", "seed": 0}
    result = poor.guard.assimilate(obs, **options)
    assert "a weight of 0.4" in capsys.readouterr().err
    assert error(result, truth) < 0.85 * error(
        poor.guard.assimilate(obs, background=1.5, **options), truth
    )
    assert 0.75 < rms(result.air.std("realization")) / error(result, truth) < 1.3


def test_the_scale_of_a_backgrounds_error_is_estimated(truth, model):
    """Its error is nearly the same everywhere, so three stations mend the whole grid."""
    rng = np.random.default_rng(0)
    wrong = truth + xr.DataArray(rng.standard_normal(761), dims="time")
    options = {
        "model": model,
        "time": slice("2002-11", None),
        "error": 0.1,
        "bias": None,
        "seed": 0,
    }
    result = wrong.guard.assimilate(stations(truth, count=3, noise=0.1), **options)
    assert error(result, truth) < 0.25


def test_another_models_ensemble_is_corrected_member_by_member(truth, model):
    month = truth.sel(time=JANUARY)
    noise = np.random.default_rng(0).standard_normal((25, *month.air.shape))
    noise = ndimage.gaussian_filter(noise, (0, 0, 2, 2), mode="wrap")
    noise = xr.DataArray((noise[1:] - noise[0]) / noise.std(), dims=("member", *month.air.dims))
    ensemble = (month + noise).assign_coords(member=np.arange(24) + 100)
    result = xguard.assimilate(
        ensemble, stations(month, 6), model=model, error=0.3, bias=None, seed=0
    )
    assert result.realization.values.tolist() == ensemble.member.values.tolist()
    assert error(result, truth) < 0.6 * rms(noise.mean("member"))
    assert 0.8 < rms(result.air.std("realization")) / error(result, truth) < 1.25
    before, after = noise - noise.mean("member"), result.air - result.air.mean("realization")
    assert np.corrcoef(before.values.ravel(), after.values.ravel())[0, 1] > 0.3

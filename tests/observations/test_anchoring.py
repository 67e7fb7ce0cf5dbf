"""A background's error is not taken for station bias, and a filter learns nothing from later."""

import numpy as np
import pytest
import xarray as xr
from systems import rms, stations

import xguard

OFFSETS = np.random.default_rng(1).normal(0, 1.5, 30)
OFFSETS -= OFFSETS.mean()
JANUARY = slice("2003-01", "2003-01")


@pytest.fixture(scope="module")
def obs(truth):
    return stations(truth, count=30, bias=OFFSETS)


def spoilt(truth, error):
    return truth.assign(air=truth.air.copy(data=truth.air + error * (truth.time.dt.year == 2003)))


def mean_error(result, truth):
    return result.air.mean("realization") - truth.air


@pytest.mark.parametrize("archive", ["2003", "2002-07"])
@pytest.mark.parametrize("shape", ["uniform", "sloping", "a heat wave", "a brief local one"])
def test_stations_remove_a_backgrounds_lasting_error(truth, model, obs, shape, archive):
    error = {
        "uniform": -4,
        "sloping": 8 * (truth.lon - 258.75) / 17.5,
        "a heat wave": -8 * (abs(truth.time.dt.day - 15) < 7),
        "a brief local one": (abs(truth.time.dt.day - 15) < 3) * (truth.lon - 267.5),
    }[shape]
    background = spoilt(truth, error)
    options = {"model": model, "time": JANUARY, "members": 12, "seed": 0, "feedback": True}
    result, table = background.guard.assimilate(obs.sel(time=slice(archive, None)), **options)
    before = rms((background.air - truth.air).sel(time=JANUARY))
    assert rms(mean_error(result, truth)) < 0.4 * before
    removed = table.bias[table.status == "used"].groupby("station").mean()
    assert rms(removed - OFFSETS) < (0.7 if archive == "2003" else 0.25)


def test_a_daily_cycle_does_not_absorb_it_either(truth, model, obs, tmp_path):
    options = {"model": model, "members": 8, "seed": 0, "restart": tmp_path / "cycle.nc"}
    for last in range(732, 750, 3):  # Each call sends the earlier days again.
        result = spoilt(truth, -4).guard.assimilate(obs.isel(time=slice(730, last)), **options)
    assert abs(mean_error(result, truth).mean()) < 0.3


def test_a_shared_bias_from_an_earlier_overlap_stays_and_is_told(truth, model, capsys):
    warm = stations(truth, bias=2).sel(time=slice("2002-10", None))
    result = truth.guard.assimilate(warm, model=model, time=JANUARY, members=8, seed=0)
    assert abs(mean_error(result, truth).mean()) < 0.1
    assert "its mean is 2 K" in capsys.readouterr().err


def test_what_height_explains_is_bias_even_where_neighbours_share_it(truth, model):
    obs = stations(truth.sel(time=JANUARY), count=20)
    above = 1000.0 * (obs.lon.values + 360 > 258)
    obs = obs.assign(
        tas=obs.tas.copy(data=obs.tas - 0.0065 * above[:, None]), elevation=("station", above)
    )
    ds = truth.assign(orog=(0 * truth.lat * truth.lon).assign_attrs(units="m"))
    result = ds.guard.assimilate(obs, model=model, members=8, seed=0)
    assert rms(mean_error(result, truth)) < 0.2


@pytest.mark.parametrize("spacing", [1, 2])
def test_a_field_is_treated_as_its_table(truth, record, model, spacing):
    pattern = np.random.default_rng(0).normal(0, 2, (6, 8))
    field = (truth.air[700:736] + pattern)[:, ::spacing, ::spacing].drop_attrs(deep=False)
    options = {"model": model, "time": "2003-01-03", "members": 8, "seed": 0}
    results = [record.guard.assimilate(o, **options) for o in (field, field.to_dataframe())]
    xr.testing.assert_allclose(*results, atol=1e-3)
    assert rms(mean_error(results[0], truth)) < 0.7 * spacing


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("change", ["shifted", "stuck", "absent"])
def test_a_filter_learns_nothing_from_later_observations(truth, model, obs, background, change):
    obs, early = obs.isel(time=slice(730, 754), station=slice(8)).copy(deep=True), slice(14)
    obs.tas[0, 10:14] = obs.tas[0, 10]  # Later reports may or may not show this one to be stuck.
    other = obs.copy(deep=True)
    other.tas[:, 14:] = {
        "shifted": 3 + 1.5 * obs.tas[:, 14:],
        "stuck": obs.tas[:, 13],
        "absent": np.nan,
    }[change]
    options = {"model": model, "lag": 0, "members": 8, "seed": 0, "background": background}
    first, second = (xguard.assimilate(spoilt(truth, 1), o, **options).air for o in (obs, other))
    np.testing.assert_array_equal(first[:, early], second[:, early])
    assert rms(first - second) > 0.05

"""Gross errors go, real extremes stay, and every report is accounted for."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from systems import line, rms, stations

from xguard.assimilation.buddy_check import _reject_in_turn

DAYS = slice("2003-01-01", "2003-01-10")


@pytest.fixture(scope="module")
def obs(truth):
    return stations(truth, count=30).sel(time=slice("2002-09", DAYS.stop))


@pytest.fixture(scope="module")
def analyse(record, model):
    def run(obs, ds=record, **options):
        options = {"time": DAYS, "model": model, "members": 12, "seed": 0} | options
        result, table = ds.guard.assimilate(obs, feedback=True, **options)
        return result.air, table

    return run


def rejected(table):
    return table.isel(obs=table.status.str.startswith("far").values)


@given(st.integers(0, 999))
def test_misses_are_those_of_leaving_each_observation_out(seed):
    rng = np.random.default_rng(seed)
    root, misfit = rng.standard_normal((5, 5)), rng.standard_normal(5)
    total = root @ root.T + np.eye(5)
    arrays = total, misfit, np.full(5, np.inf), np.zeros(5), np.ones(3)
    _, misses = _reject_in_turn(*map(torch.tensor, arrays))
    gain = np.linalg.solve(total[1:, 1:], total[0, 1:])
    exact = (misfit[0] - gain @ misfit[1:]) / np.sqrt(total[0, 0] - gain @ total[0, 1:])
    assert float(misses[0]) == pytest.approx(abs(exact))


@pytest.mark.parametrize("size", [7.0, -15.0, 2e5])
def test_gross_errors_are_rejected_and_change_nothing(analyse, obs, size):
    wrong = xr.zeros_like(obs.tas, bool)
    wrong.values[[3, 11, 20], [-9, -4, -1]] = True
    result, table = analyse(obs.assign(tas=obs.tas.where(~wrong, obs.tas + size)))
    assert rejected(table).station.values.tolist() == ["S03", "S11", "S20"]
    xr.testing.assert_allclose(result, analyse(obs.where(~wrong))[0], atol=1e-3, rtol=0)


def test_gross_errors_in_the_overlap_teach_nothing(analyse, obs):
    wrong = xr.zeros_like(obs.tas, bool)
    wrong.values[:, :-10] = np.random.default_rng(0).random(wrong[:, :-10].shape) < 0.05
    result = analyse(obs.assign(tas=obs.tas.where(~wrong, obs.tas + 12)))[0]
    xr.testing.assert_allclose(result, analyse(obs.where(~wrong))[0], atol=0.05, rtol=0)


@pytest.mark.parametrize("width", [4.0, 100.0])
@pytest.mark.parametrize("background", [False, True])
def test_a_real_extreme_is_kept(analyse, truth, record, obs, width, background):
    blast = -16 * np.exp(-((obs.lat - 49) ** 2 + (obs.lon + 101) ** 2) / (2 * width**2))
    cold = obs.assign(tas=obs.tas + blast * (obs.time >= np.datetime64("2003-01-08")))
    cold.tas.attrs = obs.tas.attrs
    result, table = analyse(cold, ds=truth + 0 if background else record)
    assert not rejected(table).sizes["obs"]
    if not background:
        assert (result.mean("realization") - truth.air)[-1].sel(lat=50, lon=260) < -10


def test_a_lost_filter_is_not_locked_out(system):
    truth = system.simulate(60).u
    start, obs = line(truth.values[:2] + 12), truth[2:].where(truth.x % 2 == 0)
    result, table = start.guard.assimilate(
        obs, model=system.model(), error=0.05, lag=0, feedback=True, seed=0
    )
    assert not rejected(table.isel(obs=slice(12, None))).sizes["obs"]
    assert rms((result.u.mean("realization") - truth)[5:, ::2]) < 0.1


def test_a_stuck_sensor_is_rejected(analyse, obs):
    frozen = obs.copy(deep=True)
    frozen.tas[4, -7:] = frozen.tas[4, -8]
    table = analyse(frozen)[1]
    assert table.station[table.status == "stuck"].values.tolist() == ["S04"] * 8
    coarse = obs.assign(tas=((obs.tas / 2).round() * 2).assign_attrs(obs.tas.attrs))
    assert not (analyse(coarse)[1].status == "stuck").any()


@pytest.mark.parametrize(
    "mistake",
    [lambda c: c + 273.15, lambda c: 1.8 * c + 32, lambda c: 10 * c, lambda c: c - 273.15],
)
def test_wrong_units_are_refused(analyse, obs, mistake):
    wrong = obs.assign(tas=mistake(obs.tas).assign_attrs(obs.tas.attrs))
    for sources in (wrong, [obs, wrong.isel(station=[0])]):
        with pytest.raises(ValueError, match="Check their 'units'"):
            analyse(sources)


def test_the_checks_can_be_turned_off(analyse, obs):
    wrong = obs.copy(deep=True)
    wrong.tas[0, -1] += 30
    assert not rejected(analyse(wrong, qc=False)[1]).sizes["obs"]


def test_feedback_accounts_for_every_report(analyse, obs, capsys):
    frame = obs.sel(time=DAYS).to_dataframe().reset_index().rename(columns={"tas": "air (degC)"})
    frame = frame.assign(air_qc="good")
    odd = {
        "without a time": {"time": pd.NaT},
        "without a position": {"lat": 123.0},
        "off the grid": {"lon": 0.0},
        "flagged": {"air_qc": "suspect"},
        "outside the period": {"time": pd.Timestamp("2004")},
        "far from the climate": {"air (degC)": -9999.0},
        "duplicated": {},
    }
    frame = pd.concat([frame, *(frame[:1].assign(**change) for change in odd.values())])
    result, table = analyse(frame, error=0.3, bias=None)
    assert table.status.values.tolist() == ["used"] * 300 + [*odd]
    summary = capsys.readouterr().err
    assert all(f"1 {reason}" in summary for reason in odd)
    assert "observations: 300 used;" in summary

    used = table.isel(obs=slice(300))
    lat, lon, time = (used[name].variable for name in ("lat", "lon", "time"))
    days = result.mean("realization").interp(lat=lat, lon=lon % 360)
    at = days.sel(time=time, obs=xr.Variable("obs", np.arange(300)))
    np.testing.assert_allclose(used.departure_after, used.value - at, atol=0.02)
    assert rms(used.departure_after) < 0.5 * rms(used.departure_before)
    assert 0.2 < used.error.min() <= used.error.max() < 0.31
    assert used.value.units == "K"


def test_many_reports_in_a_cell_do_not_count_as_independent(analyse, truth):
    rng, day = np.random.default_rng(0), np.datetime64("2003-01-01")
    value = truth.air.sel(time=day, lat=50, lon=255).item()
    lat, lon = rng.uniform(-0.1, 0.1, (2, 400))
    swath = pd.DataFrame({"time": day, "lat": 50 + lat, "lon": 255 + lon, "air": value + lat})
    one, many = (
        analyse(obs, time=day, error=0.2, members=400)[0].sel(lat=50, lon=255).std().item()
        for obs in (swath[:1], swath)
    )
    assert many / one == pytest.approx(0.5**0.5, abs=0.05)

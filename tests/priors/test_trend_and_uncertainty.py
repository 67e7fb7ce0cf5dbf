"""The Gaussian prior follows a trend that years bear out, and knows how little a record says."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal
from systems import line, rms

import xguard
from xguard.priors.climatology import plain_cycles
from xguard.priors.frames import Frames
from xguard.priors.trend import fit_trend

SLOPES = np.linspace(0.02, 0.08, 6)  # These are in kelvin a year.


def red_noise(frames, cells, persistence, seed=0):
    noise = np.random.default_rng(seed).standard_normal((frames + 100, cells))
    return signal.lfilter([np.sqrt(1 - persistence**2)], [1, -persistence], noise, 0)[100:]


def monthly(values):
    ds = line(values).assign_coords(time=pd.date_range("1960", periods=len(values), freq="MS"))
    return ds.assign(u=ds.u.assign_attrs(units="K"))


def trend_of(values, years):
    count = torch.arange(len(years))
    phase = torch.tensor(np.c_[years, 0 * years])
    frames = Frames(torch.tensor(values).float(), phase, count, count // 12)
    return fit_trend(frames, plain_cycles(phase, annual=True, daily=0), 1)


@pytest.fixture(scope="module")
def warming():
    years = np.arange(840)[:, None] / 12
    mean = 280 + 5 * np.cos(2 * np.pi * years) + SLOPES * years
    return monthly(mean + 0.3 * red_noise(840, 6, 0.5)), mean


@given(st.integers(5, 30), st.floats(-50, 200), st.floats(0.01, 1), st.sampled_from([-1, 1]))
def test_a_trend_beside_a_cycle_is_found_exactly(length, first, slope, sign):
    years = first + np.arange(12 * length + 5) / 12
    slopes = sign * slope * np.array([1, 2, 4])
    values = np.sin(2 * np.pi * years)[:, None] + (years[:, None] - first) * slopes
    np.testing.assert_allclose(trend_of(values, years)[0].slope, slopes, rtol=1e-2)


def test_slow_swings_seldom_pass_for_a_trend():
    years = np.arange(120) / 12
    found = [trend_of(red_noise(120, 1, 0.9, seed), years) for seed in range(100)]
    assert sum(map(bool, found)) < 20
    assert trend_of(years[:48, None], years[:48]) is None


def test_a_forecast_continues_each_cells_trend_in_any_units(warming, tmp_path):
    truth, mean = warming
    record = truth.isel(time=slice(480))
    record.guard.fit("gaussian").save(tmp_path / "model")
    other = record.assign(u=(1.8 * record.u - 459.67).assign_attrs(units="degF"))
    result = other.guard.forecast(360, model=tmp_path / "model", seed=0).u
    late = (result.mean("realization").values + 459.67) / 1.8 - mean[480:]
    assert np.abs(late[-120:].mean(0)).max() < 0.3  # Without a trend it is up to 3.6.


def test_an_analysis_decades_later_has_the_trend_where_nothing_is_observed(warming):
    truth, mean = warming
    obs = truth.isel(time=slice(-48, None), x=[0])
    result = truth.isel(time=slice(480)).guard.assimilate(obs, error=0.05, seed=0).u
    assert np.abs((result.mean("realization").values - mean[-48:]).mean(0)).max() < 0.3


def test_a_trend_that_bends_is_ever_less_certain():
    years = np.arange(480)[:, None] / 12
    record = monthly(0.002 * years**2 + red_noise(480, 4, 0.3))
    result = record.guard.forecast(480, members=100, seed=0).u
    first, last = (rms(result[:, k : k + 120].mean("time").std("realization")) for k in (0, 360))
    assert last > 1.5 * first > 0.5


def test_a_long_mean_has_the_error_of_the_records_own_mean():
    values = np.random.default_rng(0).standard_normal((50, 40))
    result = line(values).guard.forecast(200, members=200, seed=0).u
    assert rms(result.mean("time").std("realization")) == pytest.approx(
        np.sqrt(1 / 50 + 1 / 200), rel=0.2
    )


@pytest.mark.parametrize(("frames", "persistence"), [(30, 0.8), (60, 0.5)])
def test_a_short_record_gives_honest_intervals(frames, persistence):
    truth = line(red_noise(frames + 15, 200, persistence))
    result = truth.isel(time=slice(frames)).guard.forecast(15, members=50, seed=0).u
    error = rms(result.mean("realization") - truth.u)
    assert rms(result.std("realization")) == pytest.approx(error, rel=0.1)


def test_what_acts_from_afar_is_learned():
    values = np.random.default_rng(0).standard_normal((1500, 80))
    for step in range(1, len(values)):
        values[step] += 0.9 * values[step - 1, ::-1]
    ds = line(values)
    model = xguard.fit(ds.isel(time=slice(1400)), "gaussian")
    result = ds.guard.forecast(1, start=ds.time[1400:-1], model=model, members=50, seed=0).u
    error = rms(result.mean("realization").values[:, 0] - values[1401:])
    assert 0.98 < error < 1.13  # The noise is 1, and a stencil alone leaves over 1.3.
    assert rms(result.std("realization", ddof=1)) == pytest.approx(error, rel=0.07)


def test_a_taper_leaves_a_pattern_that_spans_the_grid():
    rng = np.random.default_rng(0)
    local = signal.lfilter([1], [1, -0.7], rng.standard_normal((200, 120)))
    prior = line(local + rng.standard_normal((200, 1))).guard.fit("gaussian").prior
    covariance = prior.covariance(torch.eye(120))
    assert covariance[:20, -20:].mean() / covariance.diag().mean() == pytest.approx(0.34, abs=0.1)

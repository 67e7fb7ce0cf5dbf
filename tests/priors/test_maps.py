"""Learned priors of maps: flows that carry themselves, and rain that a hidden wind carries."""

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from systems import rms, showers

import xguard
from xguard.assimilation.intermittency import uncensored
from xguard.assimilation.likelihood import Likelihood
from xguard.priors.covariance import Covariance
from xguard.priors.transport_step import Regime, TransportStep
from xguard.training import calibration, losses
from xguard.training.scored_rollouts import LEADS, ScoredRollouts

DIMS = ("trajectory", "time", "y", "x")


@pytest.fixture(scope="module")
def nowcaster():
    return showers(24, 14, 0).guard.fit(steps=120, seed=0, architecture=xguard.Architecture(8))


def test_rain_moves_on_with_a_wind_that_the_record_never_had(nowcaster):
    assert nowcaster.prior.regime == Regime(intermittent=True, carried=True)
    truth = showers(6, 7, 1, wind=(0, 3)).rain
    result = truth[:, :4].guard.forecast(3, model=nowcaster, members=8, seed=0)
    later, inside = truth.values[:, 4:], (..., slice(9, None))
    miss = rms((result.mean("realization").values - later)[inside])
    assert miss < 0.6 * rms((truth.values[:, 3:4] - later)[inside])
    wet = [(own[inside] > 0.1).mean() for own in (result.values, later)]
    assert wet[0] == pytest.approx(wet[1], rel=0.3)


def test_a_network_that_loses_rain_is_calibrated_to_keep_the_records_amount(monkeypatch):
    cut_off, record = TransportStep._cut_off, showers(24, 8, 0).rain
    monkeypatch.setattr(TransportStep, "_cut_off", lambda s, m, *own: cut_off(s, 0.9 * m, *own))
    model = record.guard.fit(steps=1, seed=0, architecture=xguard.Architecture(4))

    def amount():
        result = record[:, :4].guard.forecast(4, model=model, members=4, seed=0)
        return float(result.mean() / record[:, 4:].mean())

    assert amount() == pytest.approx(1, abs=0.06)
    model.prior.correction.growth.zero_()
    assert amount() < 0.85


def test_a_loss_of_rain_that_begins_late_in_a_forecast_is_made_up_for(monkeypatch):
    record, forecast = showers(24, 16, 0).rain, ScoredRollouts._forecast

    def growth():
        model = record.guard.fit(steps=1, seed=0, architecture=xguard.Architecture(4))
        return float(model.prior.correction.growth)

    def fading(*given):
        return (own * (1 if lead < LEADS else 0.6) for lead, own in enumerate(forecast(*given)))

    usual = growth()
    monkeypatch.setattr(ScoredRollouts, "_forecast", fading)
    assert growth() > usual + 0.02


def test_rain_is_uncertain_where_it_rains(nowcaster):
    start = showers(4, 4, 2).rain
    result = start.guard.forecast(1, model=nowcaster, members=16, seed=0)
    spread, wet = result.std("realization").values, result.median("realization").values > 0.5
    assert spread[wet].mean() > 5 * np.median(spread[~wet])


def test_gauges_correct_rain_and_dry_ones_add_no_drizzle(nowcaster):
    truth = showers(1, 12, 3).rain[0].assign_coords(time=np.arange(12), y=range(24), x=range(24))
    options = {"model": nowcaster, "members": 16, "seed": 0}
    analysis = truth[:4].guard.assimilate(truth[4:, 1::3, 1::3], error=0.05, **options)
    forecast = truth[:4].guard.forecast(8, **options)
    misses = [rms(own.mean("realization") - truth[4:]) for own in (analysis, forecast)]
    assert misses[0] < 0.6 * misses[1]
    assert (analysis > 0.1).mean() == pytest.approx((truth[4:] > 0.1).mean(), rel=0.25)


def test_a_long_forecast_of_rain_stays_bounded(nowcaster):
    start = showers(1, 4, 4).rain
    assert start.guard.forecast(150, model=nowcaster, members=2, seed=0).max() < 300


def test_a_model_of_rain_survives_its_file(nowcaster, tmp_path):
    nowcaster.save(tmp_path / "model")
    start, loaded = showers(1, 4, 5), xguard.load(tmp_path / "model")
    assert loaded.hash == nowcaster.hash
    xr.testing.assert_allclose(
        *(start.guard.forecast(2, model=m, members=2, seed=0) for m in (loaded, nowcaster))
    )


@given(st.floats(-3, 3), st.floats(0.2, 3), st.floats(0.01, 1))
def test_a_censored_report_gives_the_moments_of_the_exact_posterior(mean, spread, error):
    zero = torch.zeros(1, 1)
    dry = Likelihood.of_elements(torch.tensor([0]), zero, torch.tensor([error**2]))
    seen = uncensored(dry, zero, zero + mean, Covariance([], torch.tensor([spread])))
    gain = spread**2 / (spread**2 + seen.variance.item())

    z = np.linspace(-25, 25, 50_001)
    log_density = stats.norm.logpdf(z, mean, spread) + stats.norm.logcdf(-z / error)
    weights = np.exp(log_density - log_density.max())
    exact = np.average(z, weights=weights)
    assert mean + gain * (seen.values.item() - mean) == pytest.approx(exact, abs=2e-3)
    assert (1 - gain) * spread**2 == pytest.approx(
        np.average((z - exact) ** 2, weights=weights), abs=2e-3
    )


def fronts(count, seed, size=16):
    """A field whose noise is ten times as large where the frame before was high."""
    rng, u = np.random.default_rng(seed), np.zeros((count, size, size), "f4")
    for t in range(1, count):
        noise = rng.normal(size=(size, size)) * np.where(u[t - 1] > 0, 1, 0.1)
        u[t] = -0.5 * np.tanh(u[t - 1]) + noise
    return xr.Dataset(
        {"u": (DIMS[1:], u)}, {"time": range(count), "y": range(size), "x": range(size)}
    )


@pytest.mark.parametrize("crop", [96, 10])
def test_the_spread_follows_the_state_also_when_trained_on_crops(monkeypatch, crop):
    monkeypatch.setattr(losses, "CROP", crop)
    monkeypatch.setattr(losses, "ROLLOUT", 1)
    options = {"history": 1, "periodic": ["y", "x"], "architecture": xguard.Architecture(8)}
    model = fronts(300, 0).guard.fit(steps={"mean": 130}, seed=0, **options)
    start = fronts(30, 1).u[-1:]
    spread = start.guard.forecast(1, model=model, members=64, seed=0).std("realization").values
    assert spread[start.values > 0.5].mean() > 3 * spread[start.values < -0.2].mean()


def test_a_network_that_gives_wild_values_cannot_make_a_forecast_blow_up():
    record = fronts(80, 0)
    model = record.guard.fit(steps={"mean": 1}, seed=0, architecture=xguard.Architecture(4))
    step = model.prior.correction
    step.weight = 1.0
    step.network.layers.last.weight.normal_(0, 30, generator=torch.Generator().manual_seed(0))
    step.advection.wind.fill_(5)
    assert abs(record.guard.forecast(100, model=model, members=2, seed=0).u).max() < 30


@pytest.mark.parametrize("totals", [(0, 0, 0), (-1, 0, 1)])
def test_a_conserved_total_is_kept(totals, monkeypatch):
    u = np.stack([fronts(80, seed).u.values for seed in range(3)])
    u += np.reshape(totals, (3, 1, 1, 1)) - u.mean((2, 3), keepdims=True)
    advected = TransportStep._advected

    def leaking(*arguments):
        mean, factor = advected(*arguments)
        return mean + 0.05, factor

    monkeypatch.setattr(TransportStep, "_advected", leaking)
    monkeypatch.setattr(calibration, "weigh_correction", lambda *_: 1.0)
    record = xr.Dataset({"u": (DIMS, u)})
    model = record.guard.fit(steps={"mean": 1}, seed=0, architecture=xguard.Architecture(4))
    result = record.guard.forecast(5, model=model, members=64, seed=0).u.isel(time=-1)
    np.testing.assert_allclose(result.mean(("realization", "y", "x")), totals, atol=0.03)


def test_a_network_of_the_users_own_is_trained_saved_and_loaded(tmp_path):
    class Pointwise(xguard.Network):
        def __init__(self, inputs, outputs, *others, **size):
            super().__init__(inputs, outputs, *others, **size)
            self.last = torch.nn.Conv2d(inputs, outputs, 1, bias=False)
            torch.nn.init.zeros_(self.last.weight)

        def forward(self, fields, conditions):
            return self.last(fields)

    architecture = xguard.Architecture(network=Pointwise)
    model = fronts(200, 0).guard.fit(steps={"mean": 5}, seed=0, architecture=architecture)
    model.save(tmp_path / "model")
    loaded = xguard.load(tmp_path / "model")
    assert isinstance(loaded.prior.correction.network.layers, Pointwise)
    assert loaded.hash == model.hash
    with pytest.raises(ValueError, match=r"subclass of xguard\.Network"):
        xguard.Architecture(network="Undefined")

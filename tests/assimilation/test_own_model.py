"""The user's own forecast model or ensemble, against Kalman's exact answers where there are any."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from systems import line, rms, stations

import xguard

POINTS = 8
MATRIX = 0.6 * np.eye(POINTS) + 0.35 * np.roll(np.eye(POINTS), 1, 0)


def linear(state, source=0.0):
    source = state.get("source", xr.DataArray(source))
    return state.assign(u=state.u.copy(data=state.u.values @ MATRIX.T) + source)


LINEAR = xguard.Dynamics(linear, time_step=1, periodic="x")


def members(count, seed=0):
    values = np.random.default_rng(seed).standard_normal((count, 1, POINTS))
    coords = {"realization": range(count), "time": [0.0], "x": np.arange(POINTS) * 1.0}
    return xr.Dataset({"u": (tuple(coords), values)}, coords)


def twin(frames, noise, error, source=0.0, seed=1):
    rng, states = np.random.default_rng(seed), [np.zeros(POINTS)]
    for _ in range(frames):
        states.append(MATRIX @ states[-1] + source + noise * rng.standard_normal(POINTS))
    truth = line(np.array(states[1:]), 1)
    return truth, truth + error * rng.standard_normal((frames, POINTS))


def test_a_forecast_is_the_model_run_on_labelled_members(record):
    start = record.isel(time=-1).expand_dims(realization=["a", "b"]).transpose("lon", ...)
    start = start.assign(orog=record.air[0].drop_vars("time"), rate=("realization", [1.0, 2.0]))
    seen = []

    def step(state):
        seen.append(state)
        return state.assign(air=state.air + state.rate * state.time.dt.day).isel(
            lat=slice(None, None, -1)
        )

    result = start.guard.forecast(2, model=xguard.Dynamics(step, "1D"), chunks={"realization": 1})
    expected = start.air + start.rate * (31 + 1)
    np.testing.assert_allclose(
        result.air.isel(time=-1), expected.transpose("realization", ...), 1e-6
    )
    np.testing.assert_allclose(result.rate, [[1, 1], [2, 2]], 1e-6)
    assert seen[0].air.dims == ("realization", "lon", "lat")
    assert seen[0].air.units == "K"
    np.testing.assert_array_equal(seen[0].orog, record.air[0])


def test_hindcasts_give_the_model_each_start_time():
    ds = line(np.random.default_rng(0).standard_normal((6, POINTS)))
    clock = xguard.Dynamics(lambda state: state.assign(u=0 * state.u + state.time))
    result = ds.guard.forecast(2, start=[1, 4], model=clock, members=2)
    np.testing.assert_allclose(result.u.mean(("realization", "x")), [[1, 2], [4, 5]], atol=1e-5)


def test_a_linear_model_with_given_noise_gives_the_kalman_filter():
    obs, mean, covariance = twin(4, 0.3, 0.5)[1], np.zeros(POINTS), np.eye(POINTS)
    obs.u[:, 1::2] = np.nan
    model = xguard.Dynamics(linear, 1, "x", noise=0.3)
    result = members(3000).guard.assimilate(obs, model=model, error=0.5, lag=0, seed=0)
    for values in obs.u.values:
        mean, covariance = MATRIX @ mean, MATRIX @ covariance @ MATRIX.T + 0.09 * np.eye(POINTS)
        gain = covariance[:, ::2] @ np.linalg.inv(covariance[::2, ::2] + 0.25 * np.eye(4))
        mean, covariance = mean + gain @ (values - mean)[::2], covariance - gain @ covariance[::2]
    np.testing.assert_allclose(result.u[:, -1].mean("realization"), mean, atol=0.04)
    np.testing.assert_allclose(result.u[:, -1].var("realization"), covariance.diagonal(), 0.12)


def test_the_model_error_is_estimated_and_carried_into_a_forecast():
    truth, obs = twin(120, 0.5, 0.2)
    start = members(1).isel(realization=0, drop=True)
    analysis = start.guard.assimilate(obs, model=LINEAR, error=0.2, seed=0)
    late = analysis.u[:, 60:]
    error = rms(late.mean("realization") - truth.u)
    assert error < 0.22
    assert 0.75 < rms(late.std("realization")) / error < 1.3
    assert analysis.u.attrs["xguard_noise"] == pytest.approx(0.5, rel=0.3)
    assert rms(analysis.guard.forecast(1, seed=0).u.std("realization")) == pytest.approx(
        0.5, rel=0.35
    )


@pytest.mark.parametrize("count", [8, 32])
def test_a_parameter_is_estimated_with_a_spread_that_covers_its_error(count):
    start = members(count).assign(source=("realization", np.linspace(-1, 1, count)))
    result = start.guard.assimilate(twin(80, 0, 0.5, 0.4)[1], model=LINEAR, error=0.5, seed=0)
    assert result.source.dims == ("realization", "time")
    last = result.source[:, -1]
    assert abs(last.mean() - 0.4) < 4 * last.std() < 0.1


def test_a_cycle_continues_as_one_run(tmp_path):
    start = members(12).assign(source=("realization", np.linspace(-1, 1, 12)))
    obs, options = twin(10, 0.2, 0.5, 0.4)[1], {"model": LINEAR, "error": 0.5, "lag": 0, "seed": 0}
    for part in (slice(6), slice(6, None)):
        cycled = start.guard.assimilate(obs.isel(time=part), restart=tmp_path / "r.nc", **options)
    whole = start.guard.assimilate(obs, **options).isel(time=slice(6, None))
    xr.testing.assert_allclose(cycled, whole, atol=1e-3)


def failing(state, how):
    bad = (state.realization == 5) & (state.time == 2)
    if how == "raises" and bad.any():
        raise ZeroDivisionError("no luck")
    broken = {
        "nan": state.where(~bad),
        "smaller": state.isel(x=slice(1, None)),
        "shifted": state.assign_coords(x=state.x + 0.5),
        "array": state.u.values,
    }
    return broken.get(how, state) if bad.any() else state


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", "no luck.* member 5 at time 2"),
        ("nan", "NaN.* member 5 at time 2"),
        ("smaller", "another grid.* member 0 and 7 more at time 2"),
        ("shifted", "another grid.*'x'"),
        ("array", "ndarray in place of a Dataset"),
    ],
)
def test_a_failing_step_is_named_with_its_member_and_time(how, message):
    with pytest.raises((RuntimeError, ValueError, FloatingPointError), match=message):
        members(8).guard.forecast(4, model=xguard.Dynamics(partial(failing, how=how), 1))


def test_a_store_resumes_after_a_failure_but_not_under_another_step(tmp_path):
    log, settings = [], {"source": 0.0, "fails": True}

    def step(state):
        log.append(float(state.time))
        if settings["fails"] and state.time == 5:
            raise OSError("disk full")
        return linear(state, settings["source"])

    start = members(8).assign(rate=("realization", np.arange(8.0)))
    options = {"store": tmp_path / "out.zarr", "chunks": {"time": 2}, "seed": 0}
    with pytest.raises(RuntimeError, match="disk full"):
        start.guard.forecast(8, model=xguard.Dynamics(step, 1), **options)
    settings.update(source=1.0, fails=False)
    for other in (step, lambda state: linear(state) + (state.time > 3)):
        with pytest.raises((ValueError, FileExistsError), match="code"):
            start.guard.forecast(8, model=xguard.Dynamics(other, 1), **options)
    settings.update(source=0.0), log.clear()
    result = start.guard.forecast(8, model=xguard.Dynamics(step, 1), **options)
    assert set(log) == {0, 4, 5, 6, 7}
    xr.testing.assert_allclose(result, start.guard.forecast(8, model=LINEAR))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xguard.Dynamics("model.exe"), "give a function"),
        (lambda: xguard.Dynamics(linear, "soon"), "a duration such as"),
        (lambda: members(8).guard.forecast(1, model=xguard.Dynamics(linear)), "time_step="),
        (
            lambda: members(8).guard.forecast(1, model=xguard.Dynamics(linear, "6h")),
            "plain numbers",
        ),
        (lambda: members(8).guard.forecast(1, model=LINEAR, start_error={"v": 1}), "some of 'u'"),
        (lambda: members(8).guard.forecast(1, model=LINEAR, start_error=-1), "positive"),
        (
            lambda: members(8).guard.assimilate(line(np.ones((3, 8)), -2), model=LINEAR),
            "whole state",
        ),
        (
            lambda: members(8).guard.assimilate(line(np.ones((1, 8))), time=3),
            "within the ensemble's",
        ),
        (lambda: xguard.EnsembleFilter(inflation=1.05), "from 0 to 1"),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_observations_at_the_start_are_used():
    obs = line(np.ones((2, POINTS)))
    result = members(32).guard.assimilate(obs, model=LINEAR, error=0.1, bias=None, lag=0, seed=0)
    assert rms(result.u[:, 0].mean("realization") - 1) < 0.15


def test_analyses_with_a_users_model_can_be_scored():
    truth, obs = twin(12, 0.3, 0.1)
    model = xguard.Dynamics(linear, 1, "x", noise=0.3)
    analysis = members(16).guard.assimilate(obs, model=model, error=0.1, seed=0)
    assert analysis.guard.verify(truth).u_rmse < 0.12
    withheld = members(16).guard.cross_validate(
        obs, model=model, error=0.1, folds=2, blocks=4, seed=0
    )
    assert 0.2 < withheld.u_rmse < 0.7


def test_a_wrong_model_is_corrected_from_a_record(tmp_path):
    truth = twin(400, 0.1, 0, source=0.3)[0]
    wrong = xguard.Dynamics(lambda state: 0.8 * linear(state), periodic="x")
    truth.guard.fit("gaussian", dynamics=wrong).save(path := tmp_path / "model.safetensors")
    result = truth.guard.forecast(1, model=xguard.load(path, dynamics=wrong), members=400, seed=0).u
    assert rms(result.mean("realization")[0] - (MATRIX @ truth.u[-1].values + 0.3)) < 0.025
    assert rms(result.std("realization")) == pytest.approx(0.1, rel=0.15)
    with pytest.raises(ValueError, match="dynamics=model"):
        xguard.load(path)


def test_a_network_learns_a_nonlinear_term_that_the_model_lacks(tmp_path):
    def damped(state):
        return state.assign(u=0.6 * state.u)

    rng, values = np.random.default_rng(0), np.zeros((600, 16))
    for t in range(1, len(values)):
        values[t] = 0.6 * values[t - 1] + 0.5 * np.cos(2 * np.roll(values[t - 1], 1))
        values[t] += 0.1 * rng.standard_normal(16) + rng.standard_normal() * (t % 50 == 0)
    truth = xr.DataArray(values, {"time": range(600), "x": range(16)}, name="u").to_dataset()
    dynamics, record = xguard.Dynamics(damped, periodic="x"), truth.isel(time=slice(550))
    record.guard.fit(dynamics=dynamics, steps=300, seed=0).save(tmp_path / "hybrid")
    models = (
        record.guard.fit("gaussian", dynamics=dynamics),
        xguard.load(tmp_path / "hybrid", dynamics=dynamics),
    )
    linear, learned = (
        truth.guard.forecast(1, start=slice(551, 598), model=model, seed=0)
        .guard.verify(truth)
        .u_rmse
        for model in models
    )
    assert learned < 0.12 < 0.8 * linear


def test_an_ensemble_alone_gives_the_kalman_update():
    apart = np.subtract.outer(range(POINTS), range(POINTS))
    covariance = np.exp(-(apart**2) / 8) + 0.01 * np.eye(POINTS)
    ensemble = members(3000)
    ensemble = ensemble.copy(data={"u": ensemble.u.values @ np.linalg.cholesky(covariance).T})
    ensemble["level"] = ensemble.u[:, 0, 2].drop_vars(["x", "time"])
    obs = pd.DataFrame({"time": 0.0, "x": [2.0], "u": 1.0})
    result = ensemble.isel(time=0).guard.assimilate(obs, error=0.5, seed=0)
    gain = covariance[2] / (covariance[2, 2] + 0.25)
    np.testing.assert_allclose(result.u[:, 0].mean("realization"), gain, atol=0.05)
    np.testing.assert_allclose(result.u[:, 0].var("realization"), 1.01 - gain * covariance[2], 0.1)
    assert float(result.level.mean()) > 0.3
    assert "xguard_model" not in result.attrs


@pytest.mark.parametrize("layout", ["step", "valid_time", "named"])
def test_the_spread_of_a_forecast_follows_its_members(record, model, layout):
    every = record.guard.forecast(6, model=model, members=41, seed=0)
    every = every.drop_vars(["forecast_period", "forecast_reference_time"])
    mean = every.mean("realization", keep_attrs=True)
    growth = xr.DataArray(np.geomspace(0.15, 1, 6), dims="time")
    every = every.copy(
        data={"air": (mean.air + growth * (every.air - mean.air)).transpose(*every.air.dims)}
    )
    truth, ensemble = every.isel(realization=0, drop=True), every.isel(realization=slice(1, None))
    given = ensemble
    if layout != "named":
        leads = ("time", (ensemble.time - record.time[-1].values).values)
        given = ensemble.assign_coords(step=leads).swap_dims(time="step").rename(time="valid_time")
        given = given.rename(realization="number").assign_coords(time=record.time[-1].values)
        given = given.drop_vars("valid_time") if layout == "step" else given
        given.attrs, given.air.attrs = {}, record.air.attrs
    result = given.guard.assimilate(stations(truth), error=0.3, bias=None, seed=0).air.values
    before, after = (own.std(0).mean((1, 2)) for own in (ensemble.air.values, result))
    assert (after < 1.1 * before).all()
    assert rms(result.mean(0) - truth.air) < 0.7 * rms(ensemble.air.mean("realization") - truth.air)


def test_fixed_localisation_keeps_an_observation_near():
    same = members(20).u.isel(x=0, drop=True).expand_dims(x=np.arange(40) * 10.0).to_dataset()
    obs = pd.DataFrame({"time": 0.0, "x": [0.0], "u": 1.0})
    wide, tight = (
        same.guard.assimilate(obs, error=0.5, method=xguard.EnsembleFilter(length, 0), seed=0).u
        for length in (np.inf, 30)
    )
    moved = [(own - same.u).mean("realization").squeeze().values for own in (wide, tight)]
    np.testing.assert_allclose(moved[0], moved[0][0], atol=0.01)
    np.testing.assert_allclose(moved[1][[0, 15, 39]], [moved[0][0], 0, 0], atol=0.01)


def test_a_start_error_is_spread_by_the_model():
    error = xr.DataArray(np.linspace(0.1, 0.8, POINTS), {"x": np.arange(POINTS) * 1.0})
    start = members(1).isel(realization=0, drop=True)
    result = start.guard.forecast(1, model=LINEAR, start_error=error[::-1], members=2000, seed=0)
    np.testing.assert_allclose(result.u[:, 0].var("realization"), MATRIX**2 @ error.values**2, 0.12)


def test_a_start_that_is_plainly_noisy_gets_a_spread_unasked():
    clean = xguard.datasets.ks(1, seed=3).isel(time=[0])
    noisy = clean + 0.05 * np.random.default_rng(0).standard_normal(256)
    exact, found, told = (
        rms(
            ds.guard.forecast(3, model="ks", members=8, seed=0, start_error=given).u.std(
                "realization"
            )
        )
        for ds, given in ((clean, None), (noisy, None), (noisy, 0.05))
    )
    assert exact < 0.1 * told
    assert found == pytest.approx(told, rel=0.3)


def test_a_step_keeps_its_identity_once_it_has_used_a_lazy_import():
    module = {"__name__": "user"}
    exec("lazy from math import tau\ndef step(state): return state * tau", module)
    model = xguard.Dynamics(module["step"])
    before = model.identity
    module["step"](1)
    assert model.identity == before

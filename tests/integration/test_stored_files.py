"""Files in earlier formats must keep opening. Add to `stored`; never rewrite what is there."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import xguard
from xguard.assimilation.noise import Noise

STORED = Path(__file__).parents[1] / "stored"
TODAYS_NOISE = Noise.at


@pytest.fixture(autouse=True)
def _noise_of_the_stored_results(monkeypatch):
    """The stored results were drawn with NumPy's Philox, and can be repeated only with that."""

    def at(noise, time, purpose):
        generators = [
            np.random.Generator(
                np.random.Philox(
                    counter=np.array([0, 0, purpose, valid % 2**64], np.uint64),
                    key=np.array([noise.seed, key], np.uint64),
                )
            )
            for key, valid in zip(noise.members, noise.cases(time).times, strict=True)
        ]
        return lambda count: torch.tensor(
            np.stack([own.standard_normal(count, np.float32) for own in generators])
        )

    monkeypatch.setattr(Noise, "at", at)


@pytest.fixture(scope="module")
def record():
    return xr.load_dataset(STORED / "record.nc")


@pytest.mark.parametrize("kind", ["gaussian", "diffusion"])
def test_version_1_models_give_the_forecasts_that_they_gave(record, kind):
    result = record.guard.forecast(2, model=STORED / f"{kind}-1.safetensors", members=2, seed=0)
    expected = xr.load_dataset(STORED / "forecasts-1.nc")[kind]
    xr.testing.assert_allclose(result.u, expected, atol=1e-3)


@pytest.mark.parametrize("kind", ["interpolant", "latent"])
def test_other_version_1_models_do_too(record, kind):
    result = record.guard.forecast(2, model=STORED / f"{kind}-1.safetensors", members=2, seed=0)
    expected = xr.load_dataset(STORED / "more-forecasts-1.nc")[kind]
    xr.testing.assert_allclose(result.u, expected, atol=1e-3)


def test_a_version_2_model_keeps_its_trend_its_large_scales_and_its_error():
    start, expected = (
        xr.load_dataset(STORED / "forecasts-2.nc", group=g) for g in ("start", "forecast")
    )
    result = start.guard.forecast(3, model=STORED / "gaussian-2.safetensors", members=2, seed=0)
    xr.testing.assert_allclose(result.u, expected.u, atol=1e-3)


def test_a_version_1_bias_table_is_applied(record):
    obs = pd.DataFrame({"time": pd.Timestamp("2002-02-05"), "x": [2.0], "station": "A", "u": 3.0})
    options = {"model": STORED / "gaussian-1.safetensors", "feedback": True}
    _, table = record.guard.assimilate(obs, bias=STORED / "bias-1.nc", **options)
    assert table.bias.item() == pytest.approx(2, abs=0.1)
    assert table.error.item() == pytest.approx(0.3, abs=0.05)


def test_a_version_1_store_resumes(record, tmp_path, capsys):
    shutil.unpack_archive(STORED / "unfinished-store-1.zip", tmp_path)
    options = {"model": STORED / "gaussian-1.safetensors", "members": 2}
    resumed = record.guard.forecast(4, store=tmp_path / "out.zarr", **options)
    assert "resumed" in capsys.readouterr().err
    xr.testing.assert_allclose(resumed, record.guard.forecast(4, seed=5, **options), atol=1e-3)


def test_it_keeps_its_frames_when_it_resumes_with_todays_noise(record, tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "unfinished-store-1.zip", tmp_path)
    options = {"model": STORED / "gaussian-1.safetensors", "members": 2}
    as_stored = record.guard.forecast(1, seed=5, **options)
    monkeypatch.setattr(Noise, "at", TODAYS_NOISE)
    resumed = record.guard.forecast(4, store=tmp_path / "out.zarr", **options)
    xr.testing.assert_allclose(resumed.isel(time=[0]), as_stored, atol=1e-3)
    assert resumed.u.notnull().all()


def test_a_version_1_restart_continues_as_it_did(record, tmp_path):
    path = shutil.copy(STORED / "restart-1.nc", tmp_path)
    obs, expected = (xr.load_dataset(STORED / "cycle-1.nc", group=g) for g in ("obs", "analysis"))
    result = record.guard.assimilate(obs, model=STORED / "gaussian-1.safetensors", restart=path)
    xr.testing.assert_allclose(result.mean("realization"), expected, atol=0.02)


def test_a_version_2_restart_keeps_its_biases_and_its_early_report(record, tmp_path):
    path = shutil.copy(STORED / "restart-2.nc", tmp_path)
    obs, analysis, feedback = (
        xr.load_dataset(STORED / "cycle-2.nc", group=g) for g in ("obs", "analysis", "feedback")
    )
    options = {"model": STORED / "gaussian-1.safetensors", "restart": path, "feedback": True}
    result, table = record.guard.assimilate(obs, **options)
    xr.testing.assert_allclose(result.mean("realization"), analysis, atol=0.08)
    assert list(table.station.values) == ["b", "c", "a"]
    assert table.bias.values == pytest.approx(feedback.bias.values, abs=0.02)


def test_a_version_2_checkpoint_resumes(record, tmp_path):
    path = shutil.copy(STORED / "checkpoint-2.safetensors", tmp_path)
    before = xguard.load(STORED / "interpolant-2.safetensors")
    options = {"kind": "interpolant", "architecture": xguard.Architecture(4, 1, 2)}
    after = record.guard.fit(steps=20, checkpoint=path, **options)
    assert after.training["seed"] == before.training["seed"]
    first, second = (record.guard.forecast(2, model=m, seed=0) for m in (before, after))
    xr.testing.assert_allclose(first, second, atol=1e-3)


def test_a_version_1_checkpoint_resumes(record, tmp_path):
    path = shutil.copy(STORED / "checkpoint-1.safetensors", tmp_path)
    before = xguard.load(STORED / "diffusion-1.safetensors").training["stages"]["mean"]
    model = record.guard.fit(steps=700, architecture=xguard.Architecture(4, 1, 2), checkpoint=path)
    after = model.training["stages"]["mean"]
    assert list(after["curve"][3]) == before["curve"][3]
    assert after["steps"] > before["steps"]
    assert after["relative_error"] <= before["relative_error"] < 1


def damped(state):
    return state.assign(
        u=state.u.mean("x") + state.get("rate", 0.5) * (state.u - state.u.mean("x"))
    )


def results(*groups, version=3):
    return (xr.load_dataset(STORED / f"results-{version}.nc", group=group) for group in groups)


def test_a_version_3_model_keeps_its_levels_its_noise_and_its_patterns():
    start, forecast, cloudy, filled = results("start", "forecast", "cloudy", "filled")
    options = {"model": STORED / "gaussian-3.safetensors", "seed": 0}
    xr.testing.assert_allclose(
        start.guard.forecast(2, members=2, **options).u, forecast.u, atol=1e-4
    )
    xr.testing.assert_allclose(
        cloudy.guard.assimilate(**options).mean("realization"), filled, atol=2e-3
    )


def test_a_version_3_correction_of_a_users_model_forecasts_as_it_did(record):
    model = xguard.load(STORED / "hybrid-3.safetensors", dynamics=xguard.Dynamics(damped, "1D"))
    result = record.guard.forecast(2, model=model, members=2, seed=0)
    xr.testing.assert_allclose(result.u, next(results("hybrid")).u, atol=1e-3)


def test_a_version_3_restart_keeps_its_parameter(record, tmp_path):
    start, expected = results("members", "cycled")
    options = {
        "model": xguard.Dynamics(damped, "1D"),
        "restart": shutil.copy(STORED / "restart-3.nc", tmp_path),
    }
    result = start.guard.assimilate(record.isel(time=slice(-2, None)), error=0.3, **options)
    xr.testing.assert_allclose(result.mean("realization"), expected, atol=0.05)


def test_a_store_with_version_2_progress_resumes(record, tmp_path, capsys):
    shutil.unpack_archive(STORED / "unfinished-store-2.zip", tmp_path)
    past, obs = record.isel(time=slice(-4)), record.isel(time=slice(-4, None), x=[1, 4])
    options = {"model": STORED / "gaussian-1.safetensors", "error": 0.3, "lag": 1, "members": 8}
    resumed = past.guard.assimilate(obs, store=tmp_path / "out.zarr", **options)
    assert "resumed" in capsys.readouterr().err
    whole = past.guard.assimilate(obs, seed=5, **options)
    xr.testing.assert_allclose(resumed.head(time=2), whole.head(time=2), atol=1e-5)
    # The stored run scored its localisations otherwise, so later frames have a slightly other gain.
    later, expected = resumed.u[:, 2:], whole.u[:, 2:]
    xr.testing.assert_allclose(later, expected, atol=0.08)
    assert abs(later - expected).mean() < 0.1 * expected.std("realization").mean()


@pytest.mark.parametrize(("version", "window"), [(3, 2), (4, None)])
def test_later_checkpoints_resume(record, tmp_path, version, window):
    path = shutil.copy(STORED / f"checkpoint-{version}.safetensors", tmp_path)
    options = {"kind": "interpolant", "architecture": xguard.Architecture(4, 1, window)}
    assert record.guard.fit(steps=20, checkpoint=path, **options).training["seed"] == 7


def test_a_version_4_model_of_rain_forecasts_as_it_did():
    start, expected = results("rain_start", "rain", version=4)
    result = start.guard.forecast(2, model=STORED / "rain-4.safetensors", members=2, seed=0)
    xr.testing.assert_allclose(result.rain, expected.rain, rtol=0.01, atol=0.01)


def test_a_version_4_model_of_a_forced_map_forecasts_as_it_did():
    start, forcing, expected = results("map_start", "forcing", "map", version=4)
    options = {"model": STORED / "map-4.safetensors", "members": 2, "seed": 0}
    result = start.guard.forecast(2, forcing=forcing, **options)
    xr.testing.assert_allclose(result.u, expected.u, atol=1e-3)


def test_a_version_5_model_of_a_mesh_forecasts_as_it_did():
    start, expected = results("start", "forecast", version=5)
    result = start.guard.forecast(2, model=STORED / "mesh-5.safetensors", members=2, seed=0)
    xr.testing.assert_allclose(result.u, expected.u, atol=1e-4)


def test_an_earlier_model_that_took_a_mesh_for_a_line_still_forecasts():
    start, expected = results("start", "line", version=5)
    result = start.guard.forecast(2, model=STORED / "mesh-as-line-4.safetensors", members=2, seed=0)
    xr.testing.assert_allclose(result.u, expected.u, atol=1e-4)


def test_a_version_5_network_that_corrects_a_users_model_forecasts_as_it_did():
    start, expected = results("hybrid_start", "hybrid", version=5)
    model = xguard.load(STORED / "hybrid-5.safetensors", dynamics=xguard.Dynamics(damped))
    result = start.guard.forecast(2, model=model, members=2, seed=0)
    xr.testing.assert_allclose(result.u, expected.u, atol=1e-3)

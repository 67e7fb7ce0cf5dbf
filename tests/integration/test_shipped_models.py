import numpy as np
import pytest
import torch
import xarray as xr
from systems import rms

import xguard
from xguard import AllAtOnce, Amortised, Guard, Solver, metrics
from xguard.cli import main


@pytest.fixture(scope="module")
def truth():
    return xguard.datasets.ks(300, trajectories=3, seed=5)


def test_ks_forecasts_far_and_knows_its_error():
    truth = xguard.datasets.ks(201, trajectories=16, seed=5)
    result = truth.isel(time=[0]).guard.forecast(200, members=8, seed=0).u.isel(time=-1)
    error = ((result.mean("realization") - truth.u.isel(time=200)) ** 2).mean("x") ** 0.5
    spread = (9 / 8 * result.var("realization", ddof=1).mean("x")) ** 0.5
    assert result.xguard_model == "ks"
    assert np.median(error) < 0.05 * rms(truth.u)
    # Errors grow at very different rates, so a mean would be that of one or two trajectories.
    assert 0.75 < np.median(spread / error) < 1.35


def test_ks_settles_from_a_cold_start(truth):
    result = truth.isel(trajectory=0, time=[0]).where(False).guard.forecast(400, members=16, seed=0)
    assert abs(result.u).max() < 4
    assert rms(result.u[:, -100:]) == pytest.approx(rms(truth.u), rel=0.1)


@pytest.mark.parametrize("name", ["ks", "burgers"])
class TestEach:
    def test_the_forecast_of_640_frames_works_as_written(self, name):
        start = getattr(xguard.datasets, name)()
        result = start.guard.forecast(lead=640, members=2)
        assert result.u.shape == (2, 640, start.sizes["x"])
        assert abs(result.u).max() < 1.5 * abs(start.u).max()

    @pytest.mark.parametrize("size", [1e-3, 1e-2, 0.1])
    def test_noise_of_any_size_on_the_start_dies_down(self, name, size):
        truth = getattr(xguard.datasets, name)(11, trajectories=4, seed=5).u
        noise = size * float(truth.std()) * np.random.default_rng(0).standard_normal(truth.shape)
        result = (truth + noise)[:, :1].guard.forecast(
            10, model=name, members=1, seed=0, start_error=0
        )
        assert metrics.rmsd(result, truth).max() < 0.6 * rms(noise)

    @pytest.mark.parametrize(
        ("method", "most"),
        [(Guard(3), 0.02), (Amortised(), 0.02), (AllAtOnce(solver=Solver(correctors=1)), 0.1)],
        ids=str,
    )
    def test_the_papers_samplers_beat_persistence(self, name, method, most):
        truth = getattr(xguard.datasets, name)(14, trajectories=2, seed=5).u
        result = truth[:, :8].guard.forecast(6, method=method, members=1, seed=0)
        error = rms(metrics.rmsd(result, truth))
        assert error < most * truth.std()
        assert error < 0.5 * rms(truth[:, 8:] - truth[:, 7])


def test_an_unknown_start_is_spun_up_without_values_that_the_network_never_saw(monkeypatch):
    prior, generator, peaks = xguard.load("ks").prior, torch.Generator().manual_seed(0), []
    draw = type(prior).gaussian_draw

    def watched(self, history, *others):
        peaks.append(float(history.abs().max()))
        return draw(self, history, *others)

    monkeypatch.setattr(type(prior), "gaussian_draw", watched)
    phase = torch.zeros(1, 2).double()
    start = prior.start(phase, lambda count: torch.randn(32, count, generator=generator))
    assert max(peaks) < 3  # The true system stays below this many standard deviations.
    assert rms(start) == pytest.approx(1, abs=0.1)


def test_burgers_forecasts_are_precise_and_know_their_error():
    truth = xguard.datasets.burgers(trajectories=16, seed=5).u
    result = truth[:, :1].guard.forecast(100, members=8, seed=0)
    error = metrics.rmsd(result.mean("realization"), truth)
    assert np.median(error) < 1e-3 * truth.std()
    spread = result.var("realization", ddof=1).mean(("time", "x")) ** 0.5
    assert 0.5 < np.median(spread / error) < 2


def test_navier_stokes_keeps_its_climate():
    """Without its fading near extremes, the mean blows up within twenty steps."""
    truth = xguard.datasets.navier_stokes(21, seed=2).vorticity
    result = truth.guard.forecast(120, method=xguard.SDE(steps=1), members=8, seed=0)
    assert abs(result).max() < 25
    assert rms(result[:, 40:]) == pytest.approx(3, rel=0.12)


def test_navier_stokes_forecasts_and_analyses_know_their_error():
    truth = xguard.datasets.navier_stokes(4, seed=3).vorticity
    options = {"method": xguard.SDE(steps=12), "members": 8, "seed": 0}
    forecast = truth[:1].guard.forecast(3, **options).guard.verify(truth)
    analysis = (
        truth[:1].guard.assimilate(truth[1:, ::5, ::5], error=0.1, **options).guard.verify(truth)
    )
    assert forecast.vorticity_skill_persistence > 0.5
    assert analysis.vorticity_rmse < 0.7 * forecast.vorticity_rmse
    assert 0.6 < analysis.vorticity_spread_skill < 1.5


def test_kolmogorov_forecasts_are_precise_know_their_error_and_keep_the_climate():
    truth = xguard.datasets.kolmogorov(9, seed=3).vorticity
    forecast = truth[:4].guard.forecast(300, members=2, seed=0)
    scores = truth[:4].guard.forecast(5, members=8, seed=0).guard.verify(truth)
    assert scores.vorticity_skill_persistence > 0.7
    assert 0.6 < scores.vorticity_spread_skill < 1.5
    assert rms(forecast[:, 200:]) == pytest.approx(4.6, rel=0.2)


def test_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "xguard-demo.nc").write_text("the user's own")
    main(["demo"])
    rows = capsys.readouterr().out.splitlines()
    for name, gain in ("analysis", 0.2), ("flow analysis", 0.4):
        row = next(row for row in rows if row.startswith(name))
        error, spread, baseline = map(float, row.removeprefix(name).split()[:3])
        assert error < gain * baseline
        assert 0.5 < spread / error < 2
    assert (tmp_path / "xguard-demo.nc").read_text() == "the user's own"
    assert (tmp_path / "xguard-demo-2.png").read_bytes().startswith(b"\x89PNG")
    written = xr.load_dataset(tmp_path / "xguard-demo-2.nc")
    assert written.u.dims == ("realization", "time", "x")
    assert written.u.notnull().all()
    assert written.xguard_prior == "diffusion"


def test_precise_stations_find_an_unknown_flow_with_an_honest_spread():
    truth, rng = xguard.datasets.kolmogorov(16, seed=3), np.random.default_rng(0)
    obs = (truth + 0.1 * rng.standard_normal((16, 64, 64))).where(rng.random((64, 64)) < 0.06)
    analysis = truth.where(False).guard.assimilate(obs, error=0.1, members=24, seed=0, lag=0)
    scores = analysis.isel(time=slice(-3, None)).guard.verify(truth)
    assert scores.vorticity_rmse < 0.35 * truth.vorticity.std()
    assert 0.7 < scores.vorticity_spread_skill < 1.4

import math

import numpy as np
import pytest
import torch
import xarray as xr
from systems import line, rms

import xguard
from xguard import SDE, Architecture, Interpolant
from xguard.assimilation.guidance import MatheronConditioner
from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.execution.devices import CPU
from xguard.grid.gridded import Gridded
from xguard.model import Model
from xguard.priors.follmer import InterpolantPrior
from xguard.priors.sampler import reverse_diffusion
from xguard.training import calibration
from xguard.training.data import TrainingData
from xguard.training.record import GriddedRecord

POINTS, JITTER = 8, 0.1
JUMP = np.cos(2 * np.pi * np.arange(POINTS) / POINTS)
SMALL = {"architecture": Architecture(12, 2), "periodic": "x", "history": 1, "seed": 0}


@pytest.fixture(scope="module")
def jumps():
    rng = np.random.default_rng(0)
    u = rng.choice([-1, 1], (6000, 1)) * JUMP + JITTER * rng.standard_normal((6000, POINTS))
    for t in range(1, len(u)):
        u[t] += 0.5 * u[t - 1]
    return line(u)


@pytest.fixture(scope="module")
def trained(jumps):
    return jumps.guard.fit("interpolant", steps={"drift": 500}, **SMALL)


def branches(result, jumps):
    return (result.u.values[:, 0] - 0.5 * jumps.u.values[-1]) @ JUMP / (JUMP @ JUMP)


@pytest.mark.parametrize("diffusion", ["follmer", "sigma", "ode", lambda s: 1.5 * (1 - s)])
def test_one_training_serves_every_coefficient(jumps, trained, diffusion):
    result = jumps.guard.forecast(1, model=trained, method=SDE(diffusion), members=600, seed=0)
    found = branches(result, jumps)
    assert (found > 0).mean() == pytest.approx(0.5, abs=0.08)
    assert (abs(found) < 0.5).mean() < 0.06  # a Gaussian has 38% there
    assert result.xguard_prior == "interpolant"


def test_follmer_is_the_default_and_a_choice_does_not_stick(jumps, trained):
    def run(method):
        return jumps.guard.forecast(2, model=trained, method=method, members=4, seed=0)

    first, other = run(None), run(SDE("sigma", steps=8))
    assert not np.allclose(other.u, first.u, atol=1e-3)
    assert "sigma" in other.xguard_method
    assert other.xguard_model_hash == first.xguard_model_hash
    np.testing.assert_array_equal(run(None).u, first.u)
    np.testing.assert_array_equal(run(SDE("follmer")).u, first.u)


def test_an_observation_favours_a_branch(jumps, trained):
    seen = np.full((1, POINTS), np.nan)
    seen[0, 0] = 0.5 * jumps.u[-1, 0] + math.log(0.8 / 0.2) * (0.7**2 + JITTER**2) / 2
    obs = line(seen, start=jumps.sizes["time"])
    found = branches(
        jumps.guard.assimilate(obs, model=trained, error=0.7, members=800, seed=0), jumps
    )
    assert 0.6 < (found > 0).mean() < 0.87
    assert (abs(found) < 0.5).mean() < 0.06


def test_chunks_do_not_change_a_forecast(jumps, trained):
    options = {"model": trained, "method": SDE(lambda s: 1 - s, 8), "members": 4, "seed": 0}
    lazy = jumps.guard.forecast(3, chunks={"realization": 2, "time": 2}, **options)
    xr.testing.assert_allclose(lazy.compute(), jumps.guard.forecast(3, **options), atol=1e-4)


def test_the_file_keeps_the_drift_and_the_users_coefficients(jumps, trained, tmp_path):
    path = Interpolant(beta=lambda s: math.sin(math.pi * s / 2), sigma=lambda s: 2 - 2 * s)
    own = jumps.guard.fit("interpolant", steps={"drift": 120}, interpolant=path, **SMALL)
    for model in (trained, own):
        model.save(tmp_path / "model.safetensors")
        loaded = xguard.load(tmp_path / "model.safetensors")
        assert loaded.hash == model.hash
        assert loaded.prior.schedule == model.prior.schedule != ()
        first, second = (
            jumps.guard.forecast(2, model=m, members=3, seed=0) for m in (model, loaded)
        )
        np.testing.assert_array_equal(first.u, second.u)
    assert loaded.prior.interpolant.beta(0.3) == pytest.approx(math.sin(0.15 * math.pi))


def test_a_checkpoint_resumes_only_its_own_kind(jumps, tmp_path):
    options = SMALL | {"checkpoint": tmp_path / "run"}
    first = jumps.guard.fit("interpolant", steps={"drift": 30}, **options).training
    later = jumps.guard.fit("interpolant", steps={"drift": 60}, **options).training
    assert tuple(later["stages"]["drift"]["curve"][1]) == first["stages"]["drift"]["curve"][1]
    assert later["stages"]["drift"]["steps"] == 60
    with pytest.raises(ValueError, match="kind"):
        jumps.guard.fit("diffusion", steps=30, **options)


def test_a_drift_that_gains_nothing_leaves_the_gaussian_prior(system):
    record = system.simulate(1500)
    learned = record.guard.fit("interpolant", steps=60, architecture=Architecture(4, 1), seed=0)
    assert learned.prior.order == 2
    first, second = (record.guard.forecast(3, model=m, seed=0) for m in (learned, None))
    np.testing.assert_allclose(first.u, second.u, atol=1e-4)


@pytest.mark.parametrize("diffusion", ["follmer", "sigma", "ode"])
def test_the_guided_sde_gives_the_kalman_posterior(system, diffusion):
    exact = system.model()
    prior = InterpolantPrior(
        exact.prior, Architecture(4, 1, network="gated"), (1, system.points), Interpolant()
    )
    prior.learned = True
    model = Model(prior.requires_grad_(False), exact.signature, {})
    truth = system.simulate(6, seed=1)
    values = truth.u.values.copy()
    values[2:][np.random.default_rng(0).random((4, system.points)) > 0.3] = np.nan
    mean, variance = system.posterior(values, np.where(np.arange(6) < 2, 1e-10, 0.09)[:, None])
    result = truth.isel(time=[0, 1]).guard.assimilate(
        line(values[2:], 2), model=model, method=SDE(diffusion, 6), error=0.3, members=1000, seed=0
    )
    assert rms((result.u.mean("realization") - mean[2:]) / np.sqrt(variance[2:])) < 0.08
    np.testing.assert_allclose(result.u.std("realization"), np.sqrt(variance[2:]), rtol=0.12)


def test_a_denoiser_that_shrinks_too_much_is_stretched_back(system, monkeypatch):
    record = system.simulate(2000)
    model = record.guard.fit("interpolant", steps=2, architecture=Architecture(4, 1), seed=0)
    prior, gridded = model.prior, Gridded(record)
    data = TrainingData(
        GriddedRecord(gridded, gridded.grid, gridded.steps), prior.base, CPU, 128, ()
    )

    def narrow(noisy, angle, *_):  # exact, for 0.6 of the variance
        return 0.6 * noisy / angle.cos() / (0.6 + angle.tan() ** 2)

    prior.residual.forward, before = narrow, prior.deviation
    monkeypatch.setattr(calibration, "_spread_factor", lambda *_: torch.full((system.points,), 0.5))
    with torch.no_grad():
        calibration.calibrate(prior, data, torch.ones(system.points), denoiser_error=0.5)
    torch.testing.assert_close(prior.deviation, before)  # it is not narrowed twice
    np.testing.assert_allclose(np.array(prior.residual_scales)[:, 1], 0.6**-0.5, rtol=0.08)
    obs = line(np.where(np.arange(system.points) == 2, 9.0, np.nan)[None], 2000)
    # The noise of a prior without a denoiser would otherwise grow to meet so wild a value.
    monkeypatch.setattr(type(prior), "noise_belief", None)
    stretched, exact = (
        record.guard.assimilate(obs, model=model, method=method, error=0.5, members=2000, seed=0).u
        for method in (SDE(), SDE(steps=1))
    )
    np.testing.assert_allclose(stretched.std("realization"), exact.std("realization"), rtol=0.1)
    np.testing.assert_allclose(stretched.mean("realization"), exact.mean("realization"), atol=0.25)


def test_a_noisy_records_mean_is_linear_near_extremes(tmp_path):
    u = np.random.default_rng(0).standard_normal((4000, 16))
    for t in range(1, len(u)):
        u[t] += 2 * np.cos(u[t - 1])
    line(u).guard.fit("interpolant", steps={"mean": 150}, **SMALL).save(tmp_path / "model")
    prior, phase = xguard.load(tmp_path / "model").prior, torch.zeros(1, 2)
    history = torch.full((1, 1, 16), 0.5).index_fill(2, torch.tensor([15]), 6)
    corrected = (prior.mean(history, phase) - prior.linear(history))[0].abs() > 1e-6
    assert corrected.tolist() == [False] * 2 + [True] * 11 + [False] * 3


def test_a_rough_jacobian_does_not_throw_members_out(system):
    covariance, rng = system.model().prior.covariance, torch.Generator().manual_seed(0)
    seen = Likelihood.of_elements(torch.tensor([3]), torch.ones(1, 8), torch.full((8,), 0.05))

    def normal(count):
        return torch.randn(500, count, generator=rng)

    def rough(noisy, level):
        return noisy / (1 + level**2) + 0.02 * level / math.hypot(1, level) * torch.sin(30 * noisy)

    conditioner = MatheronConditioner(ProjectedCovariance(seen, covariance), normal)
    draws = reverse_diffusion(
        Interpolant().schedule("ode"), torch.zeros(500, 8), covariance, rough, normal, conditioner
    )
    assert draws.abs().max() < 4


def test_the_tilt_is_moment_matching(system):
    """D + V Aᵀ (R + A V Aᵀ)⁻¹ (y - A D), which one Krylov step reaches for one observation."""
    n, share, rng = system.points, 0.4, np.random.default_rng(0)
    covariance, root = system.model().prior.covariance, rng.standard_normal((n, n))
    true = torch.tensor(0.02 * root @ root.T).float()
    estimate = torch.tensor(rng.standard_normal((1, n))).float()
    seen = Likelihood.of_elements(
        torch.tensor([3]), torch.full((1, n), 1.5), torch.full((n,), 0.05)
    )
    conditioner = MatheronConditioner(
        ProjectedCovariance(seen, covariance), lambda count: torch.zeros(1, count)
    )
    guided = conditioner(
        estimate + conditioner.moment_correction(estimate, share, lambda v: v @ true), share
    )
    expected = estimate + true[3] * (1.5 - estimate[0, 3]) / (true[3, 3] + 0.05)
    torch.testing.assert_close(guided, expected, atol=1e-5, rtol=0)


class TestLag:
    @pytest.fixture(scope="class")
    @classmethod
    def slow(cls):
        u = np.random.default_rng(0).standard_normal((4000, 4))
        for t in range(1, len(u)):
            u[t] += 0.8 * u[t - 1]
        return line(u)

    @pytest.mark.parametrize("kind", ["gaussian", "interpolant"])
    def test_a_step_spans_it(self, slow, kind):
        model = slow.guard.fit(kind, lag=3, steps=10, history=1, seed=0)
        start = slow.copy(deep=True)
        start.u[-1] = 4.0
        result = start.guard.forecast(2, model=model, members=2000, seed=0).u
        np.testing.assert_array_equal(result.time, [4002, 4005])
        np.testing.assert_allclose(result.mean(("realization", "x")), [2.05, 1.05], atol=0.2)
        variance = result.var("realization").mean("x")
        np.testing.assert_allclose(variance, (1 - 0.8 ** np.array([6, 12])) / 0.36, rtol=0.08)

    def test_it_can_be_a_duration_and_is_saved(self, record, tmp_path):
        instants = record.air.assign_attrs(cell_methods="time: point")
        instants.guard.fit("gaussian", lag="2D").save(tmp_path / "model")
        result = instants.guard.forecast("4D", model=tmp_path / "model", members=2, seed=0)
        assert list(result.time.dt.day) == [2, 4]
        assert list(result.guard.forecast(1).time.dt.day) == [6]

    def test_means_over_a_step_are_refused(self, record):
        with pytest.raises(ValueError, match="Resample"):
            record.guard.fit("gaussian", lag=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ds, m: ds.guard.forecast(1, method=SDE()), "this is a gaussian one"),
        (lambda ds, m: ds.guard.forecast(1, model=m, method="guard"), "kind='diffusion'"),
        (lambda ds, m: ds.guard.fit(interpolant=Interpolant()), "kind='interpolant'"),
        (lambda ds, m: ds.guard.fit("interpolant", steps={"joint": 5}), "'drift'"),
        (lambda ds, m: ds.guard.forecast(1, model=m, method=SDE(lambda s: math.nan)), "finite"),
        (lambda ds, m: SDE("foellmer"), "'follmer'"),
        (lambda ds, m: SDE(-1), "diffusion"),
        (lambda ds, m: SDE(steps=0), "steps"),
    ],
)
def test_refusals(jumps, trained, call, message):
    with pytest.raises(ValueError, match=message):
        call(jumps, trained)

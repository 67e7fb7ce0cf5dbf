"""The paper's rollouts against the exact posterior of a linear Gaussian system."""

from dataclasses import dataclass

import dask
import numpy as np
import pytest
import torch
from systems import line, rms

from xguard import AllAtOnce, Amortised, Guard, Guidance, Solver
from xguard.api import assimilate, forecast
from xguard.guard import all_at_once

MEMBERS, ERROR, KNOWN = 1000, 0.3, 8


@dataclass(frozen=True, repr=False)
class ExactGuidance(Guidance):
    """The true likelihood under a linear denoiser, so that only the rollout is on trial."""

    def apply(self, denoiser, targets):
        def guided(noisy, sigma):
            basis = torch.eye(noisy[0].numel()).view(-1, *noisy.shape[1:])
            # The denoiser is affine, with an offset for each member, so probe by differences.
            probes = torch.zeros_like(noisy)
            probes[: len(basis)] = basis
            zero = torch.zeros_like(noisy)
            rows = slice(len(basis))
            gain = (denoiser(probes * 1e3, sigma) - denoiser(zero, sigma))[rows].flatten(1) / 1e3
            operator = (targets.misfit(probes * 1e3) - targets.misfit(zero))[rows] / 1e3
            spread = sigma**2 * gain.double() @ operator.double()
            total = operator.double().T @ spread + targets.variance.diag()
            estimate = denoiser(noisy, sigma)
            weights = torch.linalg.solve(total, targets.misfit(estimate).double().T)
            return estimate - (spread @ weights).T.view_as(noisy).float()

        return guided if targets else denoiser


SOLVER = Solver(order=2, steps=48, spacing="quadratic")
EXACT = {"guidance": ExactGuidance(), "solver": SOLVER}


def problem(system, frames, observed):
    """Known frames, observations of the next ones, and both as one array with its variances."""
    rng = np.random.default_rng(1)
    values = system.simulate(KNOWN + frames, seed=2).u.values
    values[KNOWN:] += ERROR * rng.standard_normal(values[KNOWN:].shape)
    values[KNOWN:][rng.random(values[KNOWN:].shape) >= observed] = np.nan
    variance = np.where(np.arange(len(values)) < KNOWN, 1e-10, ERROR**2)[:, None]
    return line(values[:KNOWN]), line(values[KNOWN:], KNOWN), values, variance


def run(system, known, obs, method, **options):
    options = {"model": system.model(), "method": method, "members": MEMBERS, "seed": 0} | options
    if obs.u.isnull().all():
        return known.guard.forecast(obs.sizes["time"], **options).u.values
    return known.guard.assimilate(obs, error=ERROR, **options).u.values


def assert_moments(samples, mean, variance):
    assert rms((samples.mean(0) - mean) / np.sqrt(variance)) < 0.06
    assert (samples.var(0) / variance).mean() == pytest.approx(1, abs=0.06)
    np.testing.assert_allclose(samples.var(0), variance, rtol=0.25)


@pytest.mark.parametrize(
    "method",
    [
        Guard(1, 8, **EXACT),
        Guard(3, 6, **EXACT),
        Guard(7, 2, **EXACT),
        Guard(2, 2, **EXACT),
        Amortised(solver=SOLVER),
        Amortised(1, 8, solver=SOLVER),
        Amortised(3, 2, solver=SOLVER),
    ],
    ids=lambda method: f"{type(method).__name__}-{method.horizon}-{method.history}",
)
def test_autoregressive_forecast(system, method):
    known, obs, values, variance = problem(system, 4, 0)
    exact = system.posterior(values, variance)
    assert_moments(run(system, known, obs, method), *(m[KNOWN:] for m in exact))


@pytest.mark.parametrize("method", [Guard(4, 1, **EXACT), Amortised(4, 1, solver=SOLVER)])
def test_only_the_history_that_was_asked_for_is_used(system, method):
    known, obs, values, variance = problem(system, 4, 0)
    exact = system.posterior(values[KNOWN - 1 :], variance[KNOWN - 1 :])
    assert_moments(run(system, known, obs, method), *(m[1:] for m in exact))


@pytest.mark.parametrize("kind", ["guided", "amortised"])
def test_a_noisy_history_is_trusted_less(system, kind):
    known, obs, values, _ = problem(system, 3, 0)
    method = Guard(3, 3, ExactGuidance(sigma_y=0.5), SOLVER)
    if kind == "amortised":
        method = Amortised(3, 3, solver=SOLVER, history_noise=0.5)
    exact = system.posterior(values[KNOWN - 3 :], (0.5 * system.scale) ** 2)
    assert_moments(run(system, known, obs, method), *(m[3:] for m in exact))


@pytest.mark.parametrize(
    ("method", "frames"),
    [
        (Guard(5, 4, **EXACT), 5),
        (Guard(6, 2, **EXACT), 4),
        (Amortised(5, 2, **EXACT), 5),
        (AllAtOnce(history=2, **EXACT), 4),
        (AllAtOnce(form="k+1", history=2, **EXACT), 7),
    ],
    ids=str,
)
def test_analysis(system, method, frames):
    known, obs, values, variance = problem(system, frames, 0.3)
    exact = system.posterior(values, variance)
    assert_moments(run(system, known, obs, method), *(m[KNOWN:] for m in exact))


def test_all_at_once_from_the_prior(system):
    known, obs, values, _ = problem(system, 9, 0.3)
    found = run(system, known.where(False), obs, AllAtOnce(history=0, **EXACT))
    assert_moments(found, *system.posterior(values[KNOWN:], ERROR**2))


@pytest.mark.parametrize(("form", "order"), [("2k+1", 4), ("k+1", 8)])
def test_a_long_sequence_nears_the_posterior_with_order_or_correctors(system, form, order):
    """Noise lengthens the system's memory, so no window is exact until the noise is gone."""
    known, obs, values, variance = problem(system, 9, 0.3)
    mean, variance = (m[KNOWN:] for m in system.posterior(values, variance))

    def error(order, correctors):
        solver = Solver(steps=24, spacing="quadratic", correctors=correctors)
        found = run(
            system, known, obs, AllAtOnce(order, form, 2, ExactGuidance(), solver), members=200
        )
        return rms((found.mean(0) - mean) / np.sqrt(variance))

    assert max(error(order, 0), error(3, 4)) < 0.2 < error(3, 0)


def test_a_window_with_observations_replaces_its_history(system):
    """App. F.2. The second window sees the first one's frames with the error σ_y, and revises."""
    known, obs, values, _ = problem(system, 4, 0.5)
    obs.u[:2] = np.nan
    settings = {"guidance": ExactGuidance(sigma_y=0.3), "solver": SOLVER}
    kept, revised = (
        run(system, known, obs, Guard(2, 2, resample=flag, **settings)) for flag in (False, True)
    )
    forecast = run(system, known, obs[["u"]].isel(time=slice(2)), Guard(2, 2, **settings))
    np.testing.assert_allclose(kept[:, :2], forecast, atol=1e-3)
    np.testing.assert_allclose(kept[:, 2:], revised[:, 2:], atol=1e-3)

    errors = np.array([0.3 * system.scale] * 2 + [ERROR] * 2)[:, None] ** 2
    exact = [system.posterior(np.vstack([past, values[-2:]]), errors) for past in forecast[:300]]
    means, variances = np.swapaxes(exact, 0, 1)
    assert rms((revised[:300] - means) / np.sqrt(variances)) == pytest.approx(1, abs=0.04)
    assert rms(((kept[:300] - means) / np.sqrt(variances))[:, :2]) < 0.9


def test_a_window_without_observations_keeps_its_history(system):
    known, obs, *_ = problem(system, 4, 0.5)
    obs.u[2:] = np.nan
    short, long = (
        run(system, known, part, Guard(2, 2, solver=SOLVER), members=3)
        for part in (obs.isel(time=slice(2)), obs)
    )
    np.testing.assert_array_equal(short, long[:, :2])


def test_the_papers_settings_approach_the_posterior_mean_and_lose_spread(system):
    known, obs, values, variance = problem(system, 5, 0.3)
    found = run(system, known, obs, Guard(horizon=5), members=400)
    mean, variance = (m[KNOWN:] for m in system.posterior(values, variance))
    assert rms((found.mean(0) - mean) / np.sqrt(variance)) < 0.25
    assert 0.6 < (found.var(0) / variance).mean() < 1


@pytest.mark.parametrize("kind", [Guard, Amortised, AllAtOnce])
def test_guidance_that_diverges_raises_though_the_numbers_stay_finite(system, kind):
    known, obs, *_ = problem(system, 1, 0.5)
    method = kind(guidance=Guidance("dps", 1e-4), solver=Solver(steps=4))
    with pytest.raises(FloatingPointError, match="larger gamma or a threshold"):
        known.guard.assimilate(obs, model=system.model(), error=1e-3, method=method, seed=0)


def score_error(system, method, sigma, frames=14):
    """Of the score made from windows, relative to that of the whole sequence."""
    covariance = torch.tensor(system.stationary(frames)) / system.scale**2
    total = covariance + sigma**2 * torch.eye(len(covariance))
    white = torch.randn(len(total), 5, generator=torch.Generator().manual_seed(0)).double()
    noisy = (torch.linalg.cholesky(total) @ white).T
    denoiser = method.denoiser(system.model().prior, torch.zeros(frames, 2))
    found = (denoiser(noisy.float().view(5, frames, -1), sigma).flatten(1) - noisy) / sigma**2
    exact = -torch.linalg.solve(total, noisy.T).T
    return rms(found - exact) / rms(exact)


@pytest.mark.parametrize("form", ["2k+1", "k+1"])
def test_local_scores_are_exact_from_the_systems_own_markov_order(system, form):
    clean, noisy = (
        [score_error(system, AllAtOnce(order, form), sigma) for order in (1, 2, 4)]
        for sigma in (0.01, 1.0)
    )
    assert clean[0] > 0.05
    assert max(clean[1:]) < 3e-3
    assert noisy[0] > noisy[1] > noisy[2]  # noise lengthens the memory


@pytest.mark.parametrize("form", ["2k+1", "k+1"])
def test_batches_of_windows_bound_the_memory_and_change_nothing(system, form, monkeypatch):
    known, obs, *_ = problem(system, 12, 0.3)
    method, model = (
        AllAtOnce(3, form, solver=Solver(steps=8), guidance=Guidance(gamma=1)),
        system.model(),
    )
    sizes, saved, denoise = [], [], model.prior.denoise
    monkeypatch.setattr(
        model.prior, "denoise", lambda x, *a: sizes.append(len(x)) or denoise(x, *a)
    )

    def sample():
        sizes.clear()
        saved.clear()
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved.append(tensor.numel() * (tensor.dtype == torch.float64)) or tensor,
            lambda tensor: tensor,
        )
        with hooks, dask.config.set(scheduler="synchronous"):
            return run(system, known, obs, method, model=model, members=4), max(sizes), sum(saved)

    whole, _, held_at_once = sample()
    monkeypatch.setattr(all_at_once, "WINDOW_VALUES", 5 * 72)
    batched, largest, held = sample()
    np.testing.assert_allclose(batched, whole, atol=1e-3)
    assert largest == 5
    assert held < held_at_once / 2


@pytest.mark.parametrize("method", [Guard(3, 2), Amortised(3, 2), AllAtOnce(1, history=2)], ids=str)
def test_the_network_is_told_the_time_of_its_windows_last_frame(record, method, monkeypatch):
    small = record.isel(lat=slice(2), lon=slice(2))
    model, days = small.guard.fit("gaussian"), set()

    def denoise(noisy, sigma, phase):
        days.update((phase[:, 0] % 1 * 365.2425).round(decimals=1).tolist())
        return noisy * 0

    monkeypatch.setattr(model.prior, "denoise", denoise)
    quick = type(method)(**vars(method) | {"solver": Solver(steps=1)})
    small.sel(time=slice("2001-03-01")).guard.forecast(2, model=model, method=quick, members=1)
    # Day 59 is the last that is known, and a window of 9 frames begins one day earlier.
    expected = [66, 67] if isinstance(method, AllAtOnce) else [66]
    np.testing.assert_allclose(sorted(days), expected, atol=0.55)


def test_a_long_period_all_at_once_takes_fewer_members_to_a_task(system):
    ds, options = system.simulate(8), {"model": system.model(), "chunks": "auto", "members": 512}
    short, long = (ds.guard.forecast(n, method="all-at-once", **options) for n in (4, 1024))
    assert (short.chunksizes["realization"], long.chunksizes["realization"]) == ((512,), (256, 256))


@pytest.fixture
def no_work(monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("work was done")

    for module, name in ((forecast, "default_model"), (assimilate, "ingest")):
        monkeypatch.setattr(module, name, refuse)
    with dask.config.set(scheduler=refuse):
        yield


@pytest.mark.usefixtures("no_work")
class TestRefusals:
    @pytest.mark.parametrize(
        ("method", "message"),
        [
            (Guard(horizon=9), "at most 8"),
            (Guard(history=9), "at most 8"),
            (Guard(4, 6), "need 10 frames, but the model's window has 9"),
            (Amortised(8, 2), "need 10 frames"),
            (AllAtOnce(order=5), "needs windows of 11 frames.*form='k\\+1'"),
            (AllAtOnce(9, "k+1"), "needs windows of 10 frames"),
            (Guard, "is unknown"),
            (Solver(), "is unknown"),
        ],
    )
    def test_beyond_the_window(self, system, method, message):
        ds = system.simulate(30)
        with pytest.raises(ValueError, match=message):
            ds.guard.forecast(1, method=method)
        with pytest.raises(ValueError, match=message):
            ds.guard.assimilate(ds, method=method)

    @pytest.mark.parametrize(
        ("method", "needed"), [("guard", 8), ("all-at-once", 6), ("amortised", 2)]
    )
    def test_too_few_known_frames(self, system, method, needed):
        with pytest.raises(ValueError, match=f"from {needed} complete frames.*smaller history="):
            system.simulate(needed - 1).guard.forecast(1, model=system.model(), method=method)

    def test_holes_after_the_history(self, system):
        ds = system.simulate(12)
        ds.u[-1, 0] = np.nan
        with pytest.raises(ValueError, match="Drop frames with holes"):
            ds.guard.forecast(1, model=system.model(), method="guard")

    def test_a_lag(self, system):
        with pytest.raises(ValueError, match="has no lag="):
            (ds := system.simulate(30)).guard.assimilate(ds, method="guard", lag=0)

    @pytest.mark.parametrize("method", ["guard", "all-at-once", "amortised"])
    def test_a_prior_without_a_window_denoiser(self, system, method):
        with pytest.raises(ValueError, match="joint network, which was not trained"):
            system.simulate(9).guard.forecast(1, model=system.untrained_diffusion(), method=method)
        with pytest.raises(ValueError, match="at most 4096 values.*diffusion prior"):  # noqa: RUF043
            line(np.zeros((30, 500))).guard.forecast(1, method=method)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Guard, {"horizon": 0}),
        (Guard, {"history": 2.5}),
        (Guard, {"guidance": "sda"}),
        (Guard, {"resample": None}),
        (Amortised, {"history_noise": -1}),
        (AllAtOnce, {"form": "k"}),
        (AllAtOnce, {"history": -1}),
        (Solver, {"steps": None}),
        (Solver, {"order": 3}),
        (Solver, {"correctors": True}),
        (Solver, {"correctors": 1, "order": 2}),
        (Solver, {"tau": np.nan}),
        (Guidance, {"schedule": "SDA"}),
        (Guidance, {"gamma": 0}),
        (Guidance, {"gamma": None, "schedule": "dps"}),
    ],
)
def test_a_bad_setting_is_named(kind, settings):
    with pytest.raises(ValueError, match=rf"{kind.__name__}\.{next(iter(settings))}=.*give"):
        kind(**settings)


def test_a_result_records_the_call_that_makes_its_method(system):
    method = Guard(history=3, solver=Solver(steps=2), guidance=Guidance("video", 2))
    result = system.simulate(3).guard.forecast(1, model=system.model(), method=method)
    assert result.xguard_method == (
        "Guard(horizon=6, history=3, guidance=Guidance(schedule='video', gamma=2), "
        "solver=Solver(steps=2), resample=False)"
    )

"""The gain's exact part, inflation and recovery."""

from functools import partial, reduce
from itertools import accumulate

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from systems import line, ring, rms

import xguard
from xguard.assimilation import inflation, localisation, reduced_rank
from xguard.assimilation.divergence import DivergenceMonitor
from xguard.assimilation.gain import candidate_tilings
from xguard.assimilation.inflation import Innovations, adapted_inflation, relaxation_for, rtps
from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.assimilation.state import AdaptiveState
from xguard.priors.base import NoiseBelief
from xguard.priors.covariance import Covariance
from xguard.priors.gaussian import GaussianPrior


def sparse_case(system, frames=40):
    rng, values = np.random.default_rng(0), system.simulate(frames, seed=5).u.values
    values[2:] += 0.3 * rng.standard_normal(values[2:].shape)
    values[2:][rng.random(values[2:].shape) > 0.25] = np.nan
    return values, np.where(np.arange(frames) < 2, 1e-10, 0.3**2)[:, None]


def test_the_linear_gain_gives_the_kalman_mean_with_few_members(system, monkeypatch):
    monkeypatch.setattr("xguard.assimilation.reduced_rank.BLEND_WEIGHTS", (0.0,))
    monkeypatch.setattr(GaussianPrior, "noise_belief", NoiseBelief(1.0, 0.0))
    values, variance = sparse_case(system, 14)
    values[2:, 0] = 5.0  # only a step with observations has its noise centred
    result = line(values[:2]).guard.assimilate(
        line(values[2:], 2), model=system.model(), error=0.3, lag=12, members=8, seed=0
    )
    mean, _ = system.posterior(values, variance)
    np.testing.assert_allclose(result.u.mean("realization"), mean[2:], atol=2e-3)


def test_the_default_is_nearer_to_the_exact_smoother_than_the_enkf(system):
    values, variance = sparse_case(system)
    mean, spread = (moment[2:] for moment in system.posterior(values, variance))
    options = {"model": system.model(), "error": 0.3, "lag": 6, "members": 16, "seed": 0}
    default, enkf = (
        line(values[:2]).guard.assimilate(line(values[2:], 2), method=method, **options).u
        for method in (None, "enkf")
    )
    misses = [rms((u.mean("realization") - mean) / np.sqrt(spread)) for u in (default, enkf)]
    assert misses[0] < min(0.2, 0.5 * misses[1])
    assert misses[1] < 1
    assert rms(default.std("realization", ddof=1) / np.sqrt(spread)) == pytest.approx(1, abs=0.08)


def test_the_spread_follows_a_calm_spell(system):
    truth = system.offset + 0.6 * (system.simulate(150, seed=3) - system.offset)
    obs = (truth + 0.1 * np.random.default_rng(0).standard_normal((150, 8))).isel(x=[0, 3, 6])
    result = truth.isel(time=slice(2)).guard.assimilate(
        obs.isel(time=slice(2, None)), model=system.model(), error=0.1, seed=0
    )
    late = result.u[:, 30:]
    assert rms(late.std("realization")) / rms(late.mean("realization") - truth.u) == pytest.approx(
        1, abs=0.15
    )


def test_two_members_are_draws_from_the_smoother(system):
    values, variance = sparse_case(system, 150)
    mean, spread = (moment[2:] for moment in system.posterior(values, variance))
    result = line(values[:2]).guard.assimilate(
        line(values[2:], 2), model=system.model(), error=0.3, lag=8, members=2, seed=0
    )
    assert rms((result.u - mean) / np.sqrt(spread)) == pytest.approx(1, abs=0.08)


def test_fewer_modes_than_cells_keep_most_of_the_gain(truth, record, monkeypatch):
    obs = truth.sel(time="2003").isel(lat=[1, 4], lon=[1, 5])

    def analysis(method=None):
        model = record.guard.fit("gaussian")  # the modes are kept with the model
        result = record.guard.assimilate(obs, model=model, error=0.2, method=method, seed=0)
        return result.air.mean("realization")

    whole = analysis()
    monkeypatch.setattr(reduced_rank, "WHOLE_STATE", 20)
    monkeypatch.setattr(reduced_rank, "MOST_MODES", 20)
    monkeypatch.setattr(reduced_rank, "FEWEST_MODES", 8)
    assert 0 < rms(analysis() - whole) < 0.35 * rms(analysis("enkf") - whole)


def test_frames_after_a_gap_revise_it(system):
    values = system.simulate(9).u.values
    values[4:6] = np.nan
    result = line(values).guard.assimilate(
        time=slice(4, 8), model=system.model(), lag=3, members=2000, seed=0
    )
    mean, variance = (moment[4:6] for moment in system.posterior(values, 1e-10))
    assert rms((result.u[:, :2].mean("realization") - mean) / np.sqrt(variance)) < 0.08
    np.testing.assert_allclose(result.u[:, :2].var("realization"), variance, rtol=0.15)


@pytest.mark.parametrize("method", ["coupled", "enkf"])
def test_a_filter_never_sees_the_future(system, method):
    values, _ = sparse_case(system, 12)
    options = {"model": system.model(), "method": method, "lag": 0, "seed": 0}
    results = [
        line(values[:2]).guard.assimilate(line(values[2:] + shift, 2), **options).u
        for shift in (0, 3.0 * (np.arange(10) >= 6)[:, None])
    ]
    np.testing.assert_array_equal(*(u[:, :6] for u in results))
    assert rms(results[0][:, 6:] - results[1][:, 6:]) > 0.1


@pytest.mark.parametrize(("width", "expected"), [(1000, [0]), (0.5, [3, 4, 5])])
@pytest.mark.parametrize("crowded", [False, True])
def test_the_localisation_follows_the_scale_of_the_errors(width, expected, crowded, monkeypatch):
    if crowded:
        monkeypatch.setattr(localisation, "TUNING_OBSERVATIONS", 30)
    generator, points = torch.Generator().manual_seed(0), 128
    spectrum = torch.exp(-((width * torch.fft.rfftfreq(points) * 6) ** 2))
    geometry, adaptive = ring(points), AdaptiveState()
    seen = Likelihood.of_elements(
        torch.arange(0, points, 2), torch.zeros(1, points), torch.ones(points)
    )
    nothing = ProjectedCovariance(seen, Covariance([], torch.zeros(points)))

    def normal(count):
        return torch.randn(24, count, generator=generator)

    for _ in range(6):
        members = torch.fft.irfft(torch.fft.rfft(normal(points)) * spectrum)[:, None]
        adaptive = localisation.tune(
            adaptive,
            seen,
            members / members.std(),
            nothing,
            geometry,
            candidate_tilings(geometry),
            None,
            normal,
        )
    assert localisation.best(adaptive.localisation) in expected


def test_a_held_member_that_lies_at_the_mean_does_not_outweigh_other_frames():
    generator, geometry = torch.Generator().manual_seed(0), ring(32)
    seen = Likelihood.of_elements(torch.arange(32), torch.zeros(1, 32), torch.ones(32))
    nothing = ProjectedCovariance(seen, Covariance([], torch.zeros(32)))

    def normal(count):
        return torch.randn(7, count, generator=generator)

    members = normal(32)[:, None]
    members[0] = members[1:].mean(0) + 1e-3
    tilings = candidate_tilings(geometry)
    tuned = localisation.tune(
        AdaptiveState(), seen, members, nothing, geometry, tilings, None, normal
    )
    assert tuned.localisation.abs().max() < 1


@given(st.integers(0, 100), st.floats(0.01, 0.9))
def test_relaxation_keeps_the_mean_and_gives_back_part_of_the_spread(seed, share):
    before = torch.randn(10, 6, generator=torch.Generator().manual_seed(seed))
    kept = torch.tensor([1, 1, 0.9, 0.5, 0.2, 0.1])
    after = 3 + kept * before
    result = rtps(before, after, share)
    torch.testing.assert_close(result.mean(0), after.mean(0))
    torch.testing.assert_close(
        result.std(0), before.std(0) * kept ** (1 - share), rtol=1e-4, atol=0
    )


def test_the_alarm_is_raised_only_if_most_members_run_away():
    sizes = torch.tensor([[2.0], [40], [4.5], [-9], [1], [2]])
    assert not DivergenceMonitor().watching(sizes).needed_variance
    assert DivergenceMonitor().watching(10 * sizes).needed_variance == 1


def test_a_sign_that_observations_leave_open_does_not_blow_members_up(flame):
    obs = observe(flame.u[8:] ** 2).rename("energy")
    result = (
        flame.isel(time=slice(8))
        .where(False)
        .guard.assimilate(obs, model="ks", operators={"energy": lambda u: u**2}, error=0.05, seed=0)
    )
    assert abs(result.u).max() < 12


def with_unit_variance(values):
    half = torch.full_like(values[0], 0.5)
    return [Innovations(each, (each**2 + 4).sqrt(), half, half) for each in values]


def test_inflation_follows_the_innovations():
    def relaxation(values):
        adapted = reduce(partial(adapted_inflation, members=20), with_unit_variance(values), 0.0)
        return relaxation_for(adapted, 20)

    values = torch.randn(300, 20, generator=torch.Generator().manual_seed(0))
    narrow, right, wide = (relaxation(k * values) for k in (0.7, 1, 1.3))
    assert narrow < 0.05
    assert right == pytest.approx(inflation.USUAL / 20, abs=0.15)
    assert wide > 0.6


@pytest.mark.parametrize("count", [1, 50])
def test_only_lasting_innovations_raise_the_alarm(count):
    def needs(values):
        steps, start = with_unit_variance(values), DivergenceMonitor()
        return [
            m.needed_variance for m in accumulate(steps, DivergenceMonitor.after, initial=start)
        ]

    # All depart alike, which is the worst case, and one in fifty frames is wild.
    values = torch.randn(3000, 1, generator=torch.Generator().manual_seed(0)).repeat(1, count)
    values[::50] = 1000
    assert not any(needs(values))
    assert needs(100 * values[1:9])[-1]


@pytest.fixture(scope="module")
def flame():
    return xguard.datasets.ks(frames=128, seed=4).squeeze(drop=True)


def observe(truth, fraction=0.05):
    rng = np.random.default_rng(0)
    return (truth + 0.01 * rng.standard_normal(truth.shape)).where(
        rng.random(truth.shape) < fraction
    )


@pytest.mark.parametrize("error", [0.01, None])
def test_an_ensemble_that_is_sure_of_the_wrong_state_recovers(flame, error):
    wrong, truth = flame.isel(time=slice(8)).roll(x=77), flame.u[8:]
    result = wrong.guard.assimilate(observe(truth), model="ks", error=error, seed=0).u[:, -30:]
    miss = rms(result.mean("realization") - truth[-30:])
    assert miss < 0.01
    assert 0.4 < rms(result.std("realization")) / miss < 2.5


def test_an_error_below_the_observations_own_is_found(flame):
    start, truth = flame.isel(time=slice(8)), flame.u[8:]
    rough = start + 0.01 * np.random.default_rng(1).standard_normal(start.u.shape)
    result = rough.guard.assimilate(observe(truth, 0.1), model="ks", error=0.01, seed=0).u[:, -30:]
    miss = rms(result.mean("realization") - truth[-30:])
    assert miss < 0.003
    assert 0.5 < rms(result.std("realization")) / miss < 2


@pytest.mark.parametrize(("noise", "signal"), [(1, 0), (10, 0), (1, 0.4)])
def test_only_misses_that_keep_their_pattern_count_as_lasting(noise, signal):
    generator, state = torch.Generator().manual_seed(0), DivergenceMonitor()
    for _ in range(2000):
        pattern, errors = torch.randn(2, 10, generator=generator)
        state = state.following(signal * pattern + noise * errors, 1e-6 * pattern, torch.ones(10))
        if state.needed_variance:
            break
    assert state.needed_variance == pytest.approx(4 * signal**2, rel=0.7)


def test_gaps_in_a_chaotic_record_leave_the_frames_after_them_exact(flame):
    time = np.arange(128)
    given = (time < 100) & (time % 10 < 2)
    ds = flame.where(xr.DataArray(given, dims="time"))
    ds["u"][50] += 0.5  # far from any forecast
    result = ds.guard.assimilate(time=slice(0.4, None), model="ks", members=16, seed=0).u
    assert rms(result[:, :38] - flame.u[2:40]) < 1e-3
    assert rms(result[:, -36:] - flame.u[-36:]) < 1e-3


def test_a_wild_observation_does_not_lose_the_state(flame):
    truth = flame.u[8:50]
    obs = observe(truth)
    obs[20, 100] = 50
    result = flame.isel(time=slice(8)).guard.assimilate(obs, model="ks", error=0.01, seed=0)
    assert rms(result.u.mean("realization") - truth) < 0.002


def test_a_gap_longer_than_the_memory_returns_to_the_climate_and_back(system):
    truth = system.simulate(120)
    obs = xr.concat([truth.u[2:6], truth.u[-4:]], "time")
    result = (
        truth.isel(time=slice(2))
        .guard.assimilate(obs, model=system.model(), error=0.1, members=200, seed=0)
        .u
    )
    climate = np.sqrt(np.diag(system.stationary(1)).mean())
    assert rms(result[:, 60:100].std("realization")) == pytest.approx(climate, rel=0.08)
    assert rms(result[:, -4:].mean("realization") - truth.u[-4:]) < 0.1

"""Samplers against the exact posterior of a linear Gaussian system, through the public calls."""

import numpy as np
import pytest
import torch
from systems import ERROR, KNOWN, MEMBERS, assert_moments, line, rms

from xguard.assimilation import linalg

FRAMES = 5


@pytest.fixture(params=["model", "untrained_diffusion"])
def exact(request, system):
    return getattr(system, request.param)()


@pytest.fixture
def case(system):
    """Known frames, noisy observations of the next ones, and both as one array with variances."""
    rng = np.random.default_rng(1)
    values = system.simulate(KNOWN + FRAMES, seed=2).u.values
    values[KNOWN:] += ERROR * rng.standard_normal(values[KNOWN:].shape)
    values[KNOWN:][rng.random(values[KNOWN:].shape) > 0.3] = np.nan
    values[KNOWN + 1] = np.nan  # a step without observations
    variance = np.where(np.arange(len(values)) < KNOWN, 1e-10, ERROR**2)[:, None]
    return line(values[:KNOWN]), line(values[KNOWN:], KNOWN), values, variance


def test_forecast(system, exact, case):
    known, _, values, variance = case
    values[KNOWN:] = np.nan
    result = known.guard.forecast(FRAMES, model=exact, members=MEMBERS, seed=0)
    assert_moments(result, *(m[KNOWN:] for m in system.posterior(values, variance)))


@pytest.mark.parametrize("solver", ["direct", "iterative"])
def test_smoother(system, exact, case, solver, monkeypatch):
    if solver == "iterative":
        monkeypatch.setattr(linalg, "DIRECT_LIMIT", 0)
        monkeypatch.setattr("xguard.grid.neighbourhoods.BLOCK", 2)
    known, obs, values, variance = case
    options = {"error": ERROR, "lag": 5, "members": 2 * MEMBERS, "seed": 0}
    result = known.guard.assimilate(obs, model=exact, **options)
    assert_moments(result, *(m[KNOWN:] for m in system.posterior(values, variance)))


@pytest.mark.parametrize("lag", [0, 1, 3])
def test_each_frame_sees_exactly_lag_steps_ahead(system, case, lag):
    known, obs, values, variance = case
    result = known.guard.assimilate(
        obs, model=system.model(), error=ERROR, lag=lag, members=MEMBERS, seed=0
    )
    ends = {t: t + lag + 1 for t in range(KNOWN, KNOWN + FRAMES)}
    moments = [np.array(system.posterior(values[:e], variance[:e]))[:, t] for t, e in ends.items()]
    assert_moments(result, *np.swapaxes(moments, 0, 1))


def test_start_from_the_prior(system, case):
    known, obs, values, _ = case
    result = known.where(False).guard.assimilate(
        obs, model=system.model(), error=ERROR, lag=5, members=MEMBERS, seed=0
    )
    assert_moments(result, *system.posterior(values[KNOWN:], ERROR**2))


def test_forecast_across_a_gap(system, case):
    known, obs, values, variance = case
    values[KNOWN : KNOWN + 2] = np.nan
    result = known.guard.assimilate(
        obs.isel(time=slice(2, None)),
        model=system.model(),
        error=ERROR,
        lag=5,
        members=MEMBERS,
        seed=0,
    )
    assert_moments(result, *(m[KNOWN + 2 :] for m in system.posterior(values, variance)))


def test_holes_in_the_last_frame_are_sampled(system, case):
    _, _, values, variance = case
    values[KNOWN:], values[KNOWN - 1, 2:6] = np.nan, np.nan
    result = line(values[:KNOWN]).guard.forecast(
        FRAMES, model=system.model(), members=MEMBERS, seed=0
    )
    assert_moments(result, *(m[KNOWN:] for m in system.posterior(values, variance)))


def test_one_frame_starts_a_second_order_model(system, case):
    known, _, values, _ = case
    values = np.vstack([values[KNOWN - 1], np.full((2, system.points), np.nan)])
    mean, variance = (m[1:] for m in system.posterior(values, 1e-10))
    result = known.isel(time=[-1]).guard.forecast(2, model=system.model(), members=MEMBERS, seed=0)
    # The missing frame is regressed cell by cell, which is close but not exact.
    assert rms((result.u.mean("realization") - mean) / np.sqrt(variance)) < 0.3
    np.testing.assert_allclose(result.u.var("realization"), variance, rtol=0.25)


def test_gaps_are_filled_and_the_rest_is_kept(system, case):
    _, _, values, _ = case
    period = slice(KNOWN, None)
    result = line(values).guard.assimilate(
        time=period, model=system.model(), lag=5, members=MEMBERS, seed=0
    )
    mean, variance = (m[period] for m in system.posterior(values, 1e-10))
    holes = np.isnan(values[period])
    assert (result.u.values[:, ~holes] == values[period][~holes]).all()
    filled = result.u.values[:, holes]
    assert rms((filled.mean(0) - mean[holes]) / np.sqrt(variance[holes])) < 0.06
    np.testing.assert_allclose(filled.var(0), variance[holes], rtol=0.12)


def test_background_is_corrected_as_by_optimal_interpolation(system):
    grid, size = system.simulate(1), 0.8
    seen = grid.u.values[0] + np.array([1, np.nan, np.nan, -0.5, *[np.nan] * 4])
    result = grid.guard.assimilate(
        line(seen[None]),
        model=system.model(),
        error=ERROR,
        background=size,
        members=MEMBERS,
        seed=0,
    )
    deviation, at = np.sqrt(np.diag(system.noise)), np.isfinite(seen)
    b = size**2 * system.noise / np.outer(deviation, deviation)
    gain = b[:, at] @ np.linalg.inv(b[np.ix_(at, at)] + ERROR**2 * np.eye(2))
    mean = grid.u.values[0] + gain @ (seen - grid.u.values[0])[at]
    assert_moments(result, mean[None], np.diag(b - gain @ b[at])[None])


def test_window_denoiser_takes_a_noise_level_for_each_frame(system):
    prior, rng = system.model().prior, np.random.default_rng(0)
    sigma = np.array([0, 0, 0.1, 3, 0.5, 0, 1, 1, 20])
    noisy = rng.standard_normal((9, system.points))
    mean, _ = system.posterior(
        system.offset + system.scale * noisy, (system.scale * sigma[:, None]) ** 2
    )
    found = prior.denoise(torch.tensor(noisy).float()[None], torch.tensor(sigma)[None], None)
    np.testing.assert_allclose(system.offset + system.scale * found[0].numpy(), mean, atol=1e-3)

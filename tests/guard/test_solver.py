"""Solvers and guidance on Gaussians, where the flow is known exactly."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from xguard import Guidance, Solver
from xguard.guard.reconstruction_guidance import Targets, thresholded

EVERYWHERE = torch.ones(4)
VARIANCE = torch.tensor([0.05, 0.3, 1.0, 4.0], dtype=torch.float64)


def gaussian(noisy, sigma):
    return noisy * VARIANCE / (VARIANCE + sigma**2)


def ones(count):
    return torch.ones(1, count, dtype=torch.float64)


def seeded(members):
    generator = torch.Generator().manual_seed(0)
    return lambda count: torch.randn(members, count, generator=generator, dtype=torch.float64)


def flow_error(solver):
    first, *_, last = solver.levels()
    exact = np.hypot(1, first) * ((VARIANCE + last**2) / (VARIANCE + first**2)).sqrt()
    if solver.tweedie:
        exact = gaussian(exact, last)
    return float((solver.sample(gaussian, 1, EVERYWHERE, ones) / exact - 1).norm())


@pytest.mark.parametrize("spacing", ["linear", "quadratic"])
@pytest.mark.parametrize("kind", ["dpm++", "exponential"])
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("tweedie", [True, False])
def test_order_of_convergence(kind, order, spacing, tweedie):
    settings = {"kind": kind, "order": order, "spacing": spacing, "tweedie": tweedie}
    coarse, fine = (flow_error(Solver(steps=steps, **settings)) for steps in (512, 1024))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.15)


def test_the_two_kinds_agree_at_first_order_only():
    def apart(order):
        a, b = (
            Solver(kind=kind, order=order, steps=16).sample(gaussian, 1, EVERYWHERE, ones)
            for kind in ("dpm++", "exponential")
        )
        return float((a - b).abs().max())

    assert apart(1) < 1e-10 < 1e-3 < apart(2)


@pytest.mark.parametrize(("spacing", "middle"), [("linear", 0.5005), ("quadratic", 0.26606)])
def test_levels_follow_the_cosine_schedule(spacing, middle):
    alpha = 1 / np.hypot(1, Solver(steps=2, spacing=spacing).levels())
    times = np.arccos(np.sqrt(alpha)) / np.arccos(np.sqrt(1e-3))
    np.testing.assert_allclose(times, [1, middle, 1e-3], rtol=1e-4)


def test_tweedie_removes_the_noise_that_is_left():
    def point(noisy, sigma):
        return torch.full_like(noisy, 2.0)

    left = Solver(tweedie=False).sample(point, 1, EVERYWHERE, seeded(2000))
    assert float((left - 2).std()) == pytest.approx(Solver().levels()[-1], rel=0.05)
    assert (Solver().sample(point, 1, EVERYWHERE, seeded(3)) == 2).all()


def test_correctors_restore_the_spread_that_few_steps_lose():
    def share(correctors):
        solver = Solver(steps=16, spacing="quadratic", correctors=correctors, tau=0.02)
        return solver.sample(gaussian, 200, EVERYWHERE, seeded(20)).var((0, 1)) / VARIANCE

    assert (share(0) < 0.88).all()
    np.testing.assert_allclose(share(100), 1, atol=0.08)


def test_a_corrector_of_the_default_size_keeps_the_law():
    found = Solver(correctors=1).sample(gaussian, 200, EVERYWHERE, seeded(20))
    np.testing.assert_allclose(found.var((0, 1)), VARIANCE, rtol=0.2)


def test_pigdm_is_exact_for_a_white_prior():
    y, error = torch.tensor([[[1.5, -1, 0, 2]]]).double().expand(8000, 1, 4), 0.5
    guidance = Guidance("pigdm", gamma=1)
    denoiser = guidance.apply(lambda x, s: x / (1 + s**2), Targets(y, error, []))
    found = Solver(order=2).sample(denoiser, 1, EVERYWHERE, seeded(8000))
    np.testing.assert_allclose(found.mean(0), y[0] / (1 + error**2), atol=0.02)
    np.testing.assert_allclose(found.var(0), error**2 / (1 + error**2), rtol=0.05)


@pytest.mark.parametrize(
    ("guidance", "variance"),
    [
        (Guidance(), lambda mu, s, misfit: 0.01**2 + 0.1 * s**2 / mu**2),
        (Guidance("sda", 2, 0.3), lambda mu, s, misfit: 0.3**2 + 2 * s**2 / mu**2),
        (Guidance("pigdm", 2), lambda mu, s, misfit: 0.01**2 + 2 * s**2 / (mu**2 + s**2)),
        (Guidance("dps", 3), lambda mu, s, misfit: 3 * np.linalg.norm(misfit)),
        (Guidance("video", 0.5), lambda mu, s, misfit: 0.5 / mu),
    ],
    ids=lambda value: repr(value) if isinstance(value, Guidance) else "",
)
def test_each_schedule_follows_the_papers_equation(guidance, variance):
    """Its reverse ODE in the variance-preserving variables, solved by scipy."""
    y, v, angle = np.array([0.2, -0.5, 1, 3]), VARIANCE.numpy(), np.arccos(np.sqrt(1e-3))

    def slope(t, x):
        mu = np.cos(angle * t) ** 2
        s = np.sqrt(1 - mu**2)
        total = mu**2 * v + s**2
        misfit = y - mu * v / total * x
        score = -x / total + mu * v / total * misfit / variance(mu, s, misfit)
        return -2 * angle * np.tan(angle * t) * (x + score)

    expected = solve_ivp(slope, (1, 1e-3), np.ones(4), "LSODA", rtol=1e-9, atol=1e-11).y[:, -1]
    targets = Targets(torch.tensor(y)[None, None], guidance.history_error, [])
    solver = Solver(order=2, steps=1000, spacing="quadratic", tweedie=False)
    found = solver.sample(guidance.apply(gaussian, targets), 1, EVERYWHERE, ones)
    np.testing.assert_allclose(found[0, 0], expected, atol=2e-3)


@given(seed=st.integers(0, 99), size=st.floats(0.01, 100), bound=st.floats(0.5, 5))
def test_thresholding_bounds_each_member_and_leaves_a_tame_one_alone(seed, size, bound):
    generator = torch.Generator().manual_seed(seed)
    wild = size * torch.randn(2, 400, generator=generator)
    tame = bound * (2 * torch.rand(2, 400, generator=generator) - 1)
    found = thresholded(torch.stack([wild, tame]), bound)
    limit = max(bound, np.quantile(wild.abs(), 0.995, method="inverted_cdf"))
    np.testing.assert_allclose(found[0], wild.clamp(-limit, limit) * bound / limit, rtol=1e-5)
    torch.testing.assert_close(found[1], tame)


def test_thresholding_tames_guidance_that_is_too_strong():
    targets = Targets(ones(4)[None], 0.01, [])

    def largest(threshold):
        denoiser = Guidance("pigdm", 0.003, threshold=threshold).apply(gaussian, targets)
        return float(Solver().sample(denoiser, 1, EVERYWHERE, ones).abs().max())

    assert largest(3) <= 3 + 1e-9 < 1e3 < largest(None)

"""The interpolant's SDE against Chen et al. (2024), whose equation numbers these are."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, stats

from xguard import Interpolant
from xguard.priors.covariance import Covariance
from xguard.priors.sampler import reverse_diffusion

X0 = 0.7
INTERPOLANTS = {
    "paper": Interpolant(),
    "linear": Interpolant(beta=lambda s: s),
    "curved": Interpolant(
        lambda s: math.cos(math.pi * s / 2),
        lambda s: math.sin(math.pi * s / 2) ** 2,
        lambda s: 2 * (1 - s) * math.exp(-s),
    ),
}
DIFFUSIONS = ["follmer", "sigma", "ode", 0.5, lambda s: 2 * math.sqrt(s * (1 - s))]
each_interpolant = pytest.mark.parametrize("path", INTERPOLANTS.values(), ids=INTERPOLANTS)
each_diffusion = pytest.mark.parametrize("g", DIFFUSIONS, ids=["F", "σ", "ode", "0.5", "own"])


class Mixture:
    """A scalar x₁ that is a mixture of Gaussians, with everything in closed form."""

    def __init__(self, weights, means, variance):
        self.weights, self.means, self.variance = np.array(weights), np.array(means), variance
        self.mean = self.weights @ self.means
        self.deviation = math.sqrt(self.weights @ (self.means - self.mean) ** 2 + variance)

    def cdf(self, x):
        return stats.norm.cdf(x[:, None], self.means, math.sqrt(self.variance)) @ self.weights

    def denoise(self, y, level):
        apart, total = np.asarray(y)[..., None] - self.means, self.variance + level**2
        logs = np.log(self.weights) - apart**2 / (2 * total)
        odds = np.exp(logs - logs.max(-1, keepdims=True))
        return (odds * (self.means + self.variance / total * apart)).sum(-1) / odds.sum(-1)

    def drift(self, path, s, x):
        """The minimiser of equation 2: the mean of equation 3, given I = x."""
        alpha, beta, sigma = path.alpha(s), path.beta(s), path.sigma(s)
        end = self.denoise((x - alpha * X0) / beta, sigma * math.sqrt(s) / beta)
        wiener = (x - alpha * X0 - beta * end) / sigma
        return (
            path.alpha.deriv()(s) * X0 + path.beta.deriv()(s) * end + path.sigma.deriv()(s) * wiener
        )

    def log_density(self, path, s, x):
        width = math.sqrt(path.beta(s) ** 2 * self.variance + s * path.sigma(s) ** 2)
        centres = path.alpha(s) * X0 + path.beta(s) * self.means
        return math.log(stats.norm.pdf(x, centres, width) @ self.weights)

    def score(self, path, s, x):
        """Equation 7."""
        alpha, beta = path.alpha(s), path.beta(s)
        c = path.beta.deriv()(s) * (x - alpha * X0) + beta * path.alpha.deriv()(s) * X0
        return weight(path, s) * (beta * self.drift(path, s, x) - c)

    def tuned_drift(self, path, g, s, x):
        """Equation 5."""
        return self.drift(path, s, x) + (g**2 - path.sigma(s) ** 2) / 2 * self.score(path, s, x)

    def sample(self, schedule, count=40_000):
        """By xguard's solver: the samples, and Y at each level."""
        rng, visited = torch.Generator().manual_seed(0), []

        def denoise(noisy, level):
            visited.append(noisy.numpy()[:, 0] + self.mean)
            estimate = self.denoise(noisy.numpy() + self.mean, level * self.deviation)
            return torch.tensor(estimate - self.mean).float()

        def normal(size):
            return torch.randn(count, size, generator=rng)

        covariance = Covariance([], torch.tensor([self.deviation]).float())
        mean = torch.full((count, 1), self.mean)
        return reverse_diffusion(schedule, mean, covariance, denoise, normal).numpy()[:, 0], visited


def weight(path, s):
    """A, of equation 7."""
    beta, sigma = path.beta, path.sigma
    return 1 / (s * sigma(s) * (beta.deriv()(s) * sigma(s) - beta(s) * sigma.deriv()(s)))


def coefficient(path, g, s):
    named = {"follmer": path.follmer(s), "sigma": path.sigma(s), "ode": 0.0}
    return g(s) if callable(g) else named.get(g, g)


GAUSSIAN, TWO_PEAKS = Mixture([1.0], [-0.4], 1.0), Mixture([0.3, 0.7], [-1.5, 0.6], 0.06)


@each_interpolant
@pytest.mark.parametrize(("s", "x"), [(0.1, 0.5), (0.5, -0.3), (0.9, 0.2)])
def test_equation_7_is_the_score(path, s, x):
    below, above = (TWO_PEAKS.log_density(path, s, x + step) for step in (-1e-6, 1e-6))
    assert TWO_PEAKS.score(path, s, x) == pytest.approx((above - below) / 2e-6, rel=1e-5)


@each_interpolant
@each_diffusion
def test_every_coefficient_gives_the_same_law(path, g):
    for law, steps, most in [(GAUSSIAN, 3, 0.008), (TWO_PEAKS, 32, 0.012)]:
        samples, _ = law.sample(path.schedule(g, steps))
        assert stats.kstest(samples, law.cdf).statistic < most


@each_diffusion
def test_more_steps_converge(g):
    path = Interpolant()
    errors = [
        stats.kstest(TWO_PEAKS.sample(path.schedule(g, steps))[0], TWO_PEAKS.cdf).statistic
        for steps in (4, 16, 128)
    ]
    assert errors[1] < errors[0] / 2
    assert errors[2] < 0.008


@each_diffusion
def test_the_solver_is_of_second_order(g):
    """For a variance that is not Q's. All is linear, so unit vectors as noise give it exactly."""

    def error(steps, variance=0.2):
        units = iter(torch.eye(2 * steps).double()[..., None])
        samples = reverse_diffusion(
            Interpolant().schedule(g, steps),
            torch.zeros(2 * steps, 1).double(),
            Covariance([], torch.ones(1).double()),
            lambda noisy, level: variance / (variance + level**2) * noisy,
            lambda size: next(units),
        )
        return abs(float(samples.square().sum()) / variance - 1)

    assert error(32) < 0.03
    assert math.log2(error(64) / error(128)) > 1.7


@each_interpolant
@each_diffusion
def test_the_paths_are_those_of_equation_6(path, g):
    """Laws at one time cannot tell one g from another. How fast X forgets its past can."""
    steps, early, late = 100, 30, 60
    times, (_, visited) = path.times(steps), GAUSSIAN.sample(path.schedule(g, steps))

    def slope(s):
        at = [GAUSSIAN.tuned_drift(path, coefficient(path, g, s), s, x) for x in (0.0, 1.0)]
        return at[1] - at[0]

    first, last = (path.beta(times[i]) * visited[i] for i in (early, late))
    remembered = math.exp(integrate.quad(slope, times[early], times[late])[0])
    assert np.cov(first, last)[0, 1] / first.var() == pytest.approx(remembered, rel=0.025)


@each_interpolant
@pytest.mark.parametrize("s", [0.02, 0.3, 0.7, 0.98])
def test_equation_8_is_least_at_the_follmer_coefficient(path, s):
    def cost(g):
        return (1 + path.beta(s) * weight(path, s) * (g**2 - path.sigma(s) ** 2) / 2) ** 2 / g**2

    best = optimize.minimize_scalar(cost, bounds=(1e-3, 10), options={"xatol": 1e-9})
    assert path.follmer(s) == pytest.approx(best.x, rel=1e-5)
    assert cost(path.follmer(s)) < cost(path.sigma(s))


def test_the_papers_follmer_coefficient():
    s = np.linspace(0.01, 0.99, 9)
    np.testing.assert_allclose(Interpolant().follmer(s), np.sqrt((3 - s) * (1 - s)), rtol=1e-8)


@each_interpolant
@each_diffusion
def test_a_guided_denoiser_is_a_guided_drift(path, g):
    """Guiding D adds a multiple of ∇ log p(y | X) to the drift, which for Föllmer's g is g²."""
    s, x, y, error = 0.4, 0.2, 1.1, 0.3
    level, size = path.level(s), coefficient(path, g, s)
    estimate = GAUSSIAN.denoise((x - path.alpha(s) * X0) / path.beta(s), level)
    slope = 1 / (1 + level**2) / path.beta(s)
    pull = slope * (y - estimate) / (error + s * path.sigma(s) ** 2 / path.beta(s) * slope)
    bracket = 1 / (weight(path, s) * path.beta(s)) + (size**2 - path.sigma(s) ** 2) / 2
    gain = 1 / (1 + error)
    posterior = Mixture([1.0], [GAUSSIAN.mean + gain * (y - GAUSSIAN.mean)], 1 - gain)
    guided = GAUSSIAN.tuned_drift(path, size, s, x) + bracket * pull
    assert guided == pytest.approx(posterior.tuned_drift(path, size, s, x))
    assert (bracket == pytest.approx(size**2)) == (g == "follmer")


@each_interpolant
def test_a_denoisers_error_moves_the_drift_by_the_sensitivity(path):
    s, other = 0.6, Mixture([1.0], [0.3], 1.0)
    y = (0.2 - path.alpha(s) * X0) / path.beta(s)
    miss = other.denoise(y, path.level(s)) - GAUSSIAN.denoise(y, path.level(s))
    change = other.drift(path, s, 0.2) - GAUSSIAN.drift(path, s, 0.2)
    assert change == pytest.approx(path.sensitivity(s) * miss)


@given(st.integers(1, 4), st.integers(1, 3), st.floats(0.1, 10), st.integers(1, 500))
def test_no_step_meets_a_singular_end(rise, fall, size, steps):
    path = Interpolant(beta=lambda s: s**rise, sigma=lambda s: size * (1 - s) ** fall)
    for g in DIFFUSIONS:
        levels, kept = np.reshape(path.schedule(g, steps), (-1, 2)).T
        assert len(levels) == steps - 1
        assert (np.diff(levels, append=0) < 0).all()
        assert ((kept >= 0) & (kept <= 1)).all()


@pytest.mark.parametrize(
    ("coefficients", "message"),
    [
        ({"alpha": lambda s: 0.9 - s}, "alpha is 0.9 at s = 0"),
        ({"alpha": lambda s: 1 - s / 2}, "alpha is 0.5 at s = 1"),
        ({"beta": lambda s: (1 + s) / 2}, "beta is 0.5 at s = 0"),
        ({"beta": lambda s: 2 * s}, "beta is 2 at s = 1"),
        ({"sigma": lambda s: 1}, "sigma is 1 at s = 1"),
        ({"sigma": lambda s: 0}, "positive"),
        ({"sigma": lambda s: s**2 * (1 - s)}, "does not fall"),
        ({"beta": math.sqrt}, "not smooth"),
        ({"beta": 2}, "a function of s"),
    ],
)
def test_coefficients_are_checked(coefficients, message):
    with pytest.raises(ValueError, match=message):
        Interpolant(**coefficients)

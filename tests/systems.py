"""Small systems whose answers are known, and stations that observe them."""

import numpy as np
import pandas as pd
import torch
import xarray as xr
from scipy import linalg, ndimage

from xguard.grid.geometry import Geometry
from xguard.grid.gridded import Gridded
from xguard.model import Model
from xguard.nn.network import Architecture
from xguard.priors.autoregression import Autoregression
from xguard.priors.climatology import Climatology
from xguard.priors.covariance import Covariance
from xguard.priors.covariance_levels import Patches
from xguard.priors.diffusion import NOISE_LEVELS, DiffusionPrior
from xguard.priors.gaussian import GaussianPrior
from xguard.training.record import GriddedRecord

# Tests against an exact posterior draw this many members, after this many known frames.
MEMBERS, KNOWN = 3000, 8
ERROR = 0.3


def assert_moments(ensemble, mean, variance):
    """Compare to within the sampling noise of MEMBERS members."""
    assert rms((ensemble.u.mean("realization") - mean) / np.sqrt(variance)) < 0.055
    np.testing.assert_allclose(ensemble.u.var("realization", ddof=1), variance, rtol=0.12)


def rms(values):
    return float(np.sqrt(np.mean(np.square(np.asarray(values)))))


def line(values, start=0):
    times = start + np.arange(len(values), dtype=float)
    coords = {"time": times, "x": np.arange(values.shape[1], dtype=float)}
    return xr.Dataset({"u": (("time", "x"), values)}, coords)


def ring(points, variables=1):
    angle = 2 * np.pi * torch.arange(points) / points
    places = points / (2 * np.pi) * torch.stack([angle.cos(), angle.sin()], 1)
    return Geometry((1, points), (False, True), places, torch.ones(variables, points, dtype=bool))


class LinearSystem:
    """Second-order advection round a ring, with a variance that differs from cell to cell."""

    points, offset, scale = 8, 5.0, 2.0

    def __init__(self):
        n = self.points
        self.lags = [0.7 * np.roll(np.eye(n), 1, 0) + 0.25 * np.eye(n), -0.2 * np.eye(n)]
        apart = 2 * np.abs(np.sin(np.pi * np.subtract.outer(np.arange(n), np.arange(n)) / n))
        size = np.linspace(0.3, 0.6, n)
        self.noise = np.outer(size, size) * (np.exp(-(apart**2)) + 0.05 * np.eye(n))

    def simulate(self, frames, seed=0):
        rng = np.random.default_rng(seed)
        z = rng.multivariate_normal(np.zeros(self.points), self.noise, frames + 100)
        for t in range(2, len(z)):
            z[t] += self.lags[0] @ z[t - 1] + self.lags[1] @ z[t - 2]
        return line(self.offset + self.scale * z[100:])

    def model(self):
        """The system itself as a Gaussian prior, with nothing estimated."""
        n, geometry = self.points, ring(self.points)
        weights = torch.tensor([[-0.2, 0.0], [0.25, 0.7]]).view(1, 1, 2, 1, 2)
        root = torch.tensor(np.linalg.cholesky(self.noise)).float()
        joint = self.stationary(2)
        prior = GaussianPrior(
            geometry,
            Climatology(
                torch.full((1, 1, n), self.offset).double(), torch.full((1, n), self.scale).double()
            ),
            Autoregression(geometry, torch.tensor([[0, 0], [0, -1]]), weights),
            Covariance([Patches(torch.arange(n)[None], root[None])], torch.zeros(n)),
            torch.tensor([[np.trace(joint[:n, n:]) / np.trace(joint[:n, :n])], [1.0]]).float(),
            memory=40,
        )
        gridded = Gridded(self.simulate(30))
        grid = gridded.placement.wrapping("x")
        return Model(prior, GriddedRecord(gridded, grid, gridded.steps).signature(), {})

    def untrained_diffusion(self):
        """The same law, reached through every noise level of the diffusion sampler."""
        exact = self.model()
        prior = DiffusionPrior(exact.prior, Architecture(4, 1, 3, "gated"), (1, self.points))
        prior.levels = NOISE_LEVELS
        return Model(prior.requires_grad_(False), exact.signature, {})

    def stationary(self, frames):
        """The covariance of consecutive frames, in the data's units."""
        n = self.points
        step = np.block([self.lags, [np.eye(n), np.zeros((n, n))]])
        forcing = linalg.block_diag(self.scale**2 * self.noise, np.zeros((n, n)))
        state = linalg.solve_discrete_lyapunov(step, forcing)
        later = [(np.linalg.matrix_power(step, k) @ state)[:n, :n] for k in range(frames)]
        return np.block(
            [
                [later[i - j] if i >= j else later[j - i].T for j in range(frames)]
                for i in range(frames)
            ]
        )

    def posterior(self, values, variance):
        """Mean and variance of every entry, given those of `values` (frames, points) not NaN."""
        covariance, seen = self.stationary(len(values)), np.isfinite(values).ravel()
        errors = np.diag(np.broadcast_to(variance, values.shape).ravel()[seen])
        gain = np.linalg.solve(covariance[np.ix_(seen, seen)] + errors, covariance[seen]).T
        mean = self.offset + gain @ (values.ravel()[seen] - self.offset)
        spread = np.diag(covariance - gain @ covariance[seen])
        return mean.reshape(values.shape), spread.reshape(values.shape)


def weather(days, seed=0, shape=(6, 8)):
    """Daily temperature with seasons and drifting anomalies, laid out as NCEP's."""
    rng = np.random.default_rng(seed)
    anomaly = 6 * ndimage.gaussian_filter(rng.standard_normal((days, *shape)), (0, 1.2, 1.2))
    for day in range(1, days):
        anomaly[day] += 0.4 * (anomaly[day - 1] + np.roll(anomaly[day - 1], 1, 1))
    lat, lon = 55 - 2.5 * np.arange(shape[0]), 250 + 2.5 * np.arange(shape[1])
    season = -10 * np.cos(2 * np.pi * np.arange(days) / 365.25)[:, None, None]
    air = (310 - 0.6 * lat[:, None] + season + anomaly).astype(np.float32)
    attrs = {"units": "K", "standard_name": "air_temperature", "cell_methods": "time: mean"}
    return xr.Dataset(
        {"air": (("time", "lat", "lon"), air, attrs)},
        {
            "time": pd.date_range("2001-01-01", periods=days),
            "lat": ("lat", lat, {"units": "degrees_north"}),
            "lon": ("lon", lon, {"units": "degrees_east"}),
        },
    )


def stations(truth, count=12, noise=0.3, bias=0.0, seed=0):
    """Thermometers in Celsius, with longitudes west of Greenwich negative."""
    rng = np.random.default_rng(seed)
    lat, lon = (
        xr.DataArray(rng.uniform(truth[c].min(), truth[c].max(), count), dims="station")
        for c in ("lat", "lon")
    )
    air = truth.air.interp(lat=lat, lon=lon).transpose("station", "time").values
    tas = air - 273.15 + np.reshape(bias, (-1, 1)) + noise * rng.standard_normal(air.shape)
    attrs = {"units": "degC", "standard_name": "air_temperature"}
    return xr.Dataset(
        {"tas": (("station", "time"), tas, attrs)},
        {
            "time": truth.time,
            "station": [f"S{i:02}" for i in range(count)],
            "lat": lat,
            "lon": lon - 360,
        },
    )


def showers(count, frames, seed, wind=None, size=24):
    """Showers that drift with each trajectory's own wind, and slowly change."""
    rng, cases = np.random.default_rng(seed), []

    def smooth():
        return 9 * ndimage.gaussian_filter(rng.normal(size=(96, 96)), 2.5, mode="wrap")

    for _ in range(count):
        shift, z, path = rng.choice([-2, -1, 1, 2], 2) if wind is None else wind, smooth(), []
        for _ in range(frames):
            z = 0.98 * np.roll(z, shift, (0, 1)) + 0.2 * smooth()
            path.append(3 * np.maximum(z[:size, :size] - 0.5, 0) ** 2)
        cases.append(path)
    return xr.Dataset(
        {"rain": (("trajectory", "time", "y", "x"), np.array(cases, "f4"), {"units": "mm h-1"})}
    )

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, signal
from systems import line, rms, weather

from xguard.grid.geometry import Geometry
from xguard.grid.tiling import bumps
from xguard.priors import frames, tapering
from xguard.priors.covariance import Covariance
from xguard.priors.covariance_levels import Separable
from xguard.priors.multiscale import Multiscale
from xguard.priors.search import descend
from xguard.priors.vecchia import Vecchia
from xguard.training import record as records


def plane(rows, columns, variables=1):
    points = torch.cartesian_prod(torch.arange(rows * 1.0), torch.arange(columns * 1.0))
    active = torch.ones(variables, rows * columns, dtype=bool)
    return Geometry((rows, columns), (False, False), points, active)


KERNEL = Multiscale(torch.tensor([0.05, 0.1, 0.2, 0.4, 0.8, 0.1]).double(), 0.75)


def test_the_multiscale_kernel_is_a_sum_of_gaussians():
    points = 8 * torch.rand(30, 2, generator=torch.Generator().manual_seed(0))
    squared = torch.cdist(points.double(), points.double()) ** 2
    terms = zip(KERNEL.variances[1:], KERNEL.lengths, strict=True)
    exact = 0.05 * torch.eye(30) + sum(v * (-squared / (2 * size**2)).exp() for v, size in terms)
    np.testing.assert_allclose(KERNEL(points), exact, atol=1e-5)


def test_a_fitted_kernel_has_the_true_variogram():
    geometry, generator = plane(20, 20), torch.Generator().manual_seed(0)
    true = KERNEL(geometry.points)
    fields = torch.randn(60, 400, generator=generator) @ torch.linalg.cholesky(true).float().T
    fields[torch.rand(fields.shape, generator=generator) < 0.3] = torch.nan
    fitted = Multiscale.flat(geometry).fitted(geometry.points, fields)(geometry.points)
    np.testing.assert_allclose(fitted[0, 0] - fitted[0, 1:10], true[0, 0] - true[0, 1:10], 0.15)


def test_vecchia_draws_a_hole_about_as_exact_kriging_does():
    points, generator = plane(24, 24).points, torch.Generator().manual_seed(0)
    holes, covariance = (points - 11).norm(dim=1) < 7, KERNEL(points)
    field = (
        torch.linalg.cholesky(covariance) @ torch.randn(576, generator=generator).double()
    ).float()
    gain = torch.linalg.solve(covariance[~holes][:, ~holes], covariance[~holes][:, holes]).T
    deviation = (covariance[holes][:, holes] - gain @ covariance[~holes][:, holes]).diag().sqrt()

    vecchia, values = Vecchia(points), field.where(~holes, 0)[:, None].repeat(1, 2000)
    noise = torch.randn(int(holes.sum()), 2000, generator=generator)
    vecchia.fill(vecchia.of_holes(KERNEL.among(vecchia.points), ~holes, holes), values, noise)
    assert rms((values[holes].mean(1) - gain @ field[~holes].double()) / deviation) < 0.2
    assert rms(values[holes].std(1) / deviation - 1) < 0.06


@given(seed=st.integers(0, 99), length=st.sampled_from([0, 0.8, 2.0, np.inf]))
def test_a_separable_level_is_the_same_through_every_route(seed, length):
    geometry, normal = (
        plane(4, 5, 3),
        partial(torch.randn, generator=torch.Generator().manual_seed(seed)),
    )
    cell, tile, weight = bumps(geometry, length)
    mixing, scale = normal(3, 2), normal(60)
    covariance = Covariance([Separable(cell, tile, weight, mixing, scale)], normal(60)).times(2)
    tiles = torch.zeros(20, int(tile.max()) + 1).index_put((cell, tile), weight)
    factor = scale[:, None] * torch.kron(mixing, tiles)
    exact = 2 * (factor @ factor.T + covariance.nugget.square().diag())
    np.testing.assert_allclose(tiles.norm(dim=1), 1, 1e-5)
    np.testing.assert_allclose(covariance(torch.eye(60)), exact, atol=1e-4)
    np.testing.assert_allclose(covariance.variance(), exact.diag(), atol=1e-4)
    for some in (torch.arange(0, 60, 7), torch.arange(1, 60, 7)):
        np.testing.assert_allclose(covariance.among(some).dense(), exact[some][:, some], atol=1e-4)


@given(lowest=st.tuples(st.integers(0, 11), st.integers(0, 5)))
def test_descent_finds_the_bottom_of_a_bowl(lowest):
    assert descend(lambda i, j: (i - lowest[0]) ** 2 + abs(j - lowest[1]), (12, 6)) == lowest


@pytest.mark.parametrize("limit", [2048, 100])
def test_a_few_samples_give_about_the_true_kriging_error(limit, monkeypatch):
    monkeypatch.setattr(tapering, "DENSE_LIMIT", limit)
    geometry, generator = plane(20, 20), torch.Generator().manual_seed(0)
    true, seen = KERNEL(geometry.points), geometry.some_cells(100)
    samples = torch.randn(30, 400, generator=generator) @ torch.linalg.cholesky(true).float().T
    fitted = tapering.fit_covariance(samples, torch.arange(30) % 5, geometry)(
        torch.eye(400)
    ).double()

    def error(assumed, actual):
        left = torch.eye(400).double()
        left[:, seen] -= torch.linalg.solve(assumed[seen][:, seen], assumed[seen]).T
        return float((left @ actual @ left.T).trace()) ** 0.5

    assert error(fitted, true) < 1.08 * error(true, true)
    assert 0.85 < error(fitted, fitted) / error(fitted, true) < 1.15


@pytest.fixture(scope="module")
def cloudy():
    """Two short runs of days, each a sum of sharp lasting patterns and smooth weather."""
    rng, shape = np.random.default_rng(0), (22, 24, 24)
    land = np.tensordot(
        [1, 0] + 0.4 * rng.standard_normal((22, 2)), rng.standard_normal((2, 24, 24)), 1
    )
    smooth = ndimage.gaussian_filter(rng.standard_normal(shape), (0, 3, 3), mode="wrap")
    values = (
        300
        + 3 * rng.standard_normal((22, 1, 1))
        + land
        + 8 * smooth
        + 0.1 * rng.standard_normal(shape)
    )
    days = pd.date_range("2020-06-01", periods=11).union(pd.date_range("2021-06-01", periods=11))
    truth = xr.DataArray(values, {"time": days, "y": range(24), "x": range(24)}, name="t")
    cover = ndimage.gaussian_filter(rng.standard_normal(shape), (0, 3, 3), mode="wrap")
    return truth, truth.where(cover < np.quantile(cover, 0.7))


def test_a_short_cloudy_record_is_filled_from_the_rest_of_each_frame(cloudy, tmp_path):
    truth, seen = cloudy
    seen.guard.fit("gaussian").save(path := tmp_path / "model.safetensors")
    filled, holes = (
        seen.guard.assimilate(model=path, seed=0).sel(time=truth.time),
        seen.isnull().values,
    )
    error = rms((filled.mean("realization") - truth).values[holes])
    usual = seen.mean("time") + (seen - seen.mean("time")).mean(("y", "x"))
    assert error < 0.55 * rms((usual.transpose(*truth.dims) - truth).values[holes])
    assert 0.75 < rms(filled.std("realization").values[holes]) / error < 1.3
    assert (filled == seen).sum() == 32 * seen.count()


def test_an_observation_under_a_cloud_is_used(cloudy):
    truth, seen = cloudy
    day = truth.time[5]
    y, x = np.unravel_index(ndimage.distance_transform_edt(seen[5].isnull()).argmax(), (24, 24))
    obs = pd.DataFrame({"time": [day.values], "y": y, "x": x, "t": float(truth[5, y, x]) + 0.3})
    result = seen.guard.assimilate(obs, error=0.01, bias=None, seed=0)[:, 0, y, x]
    assert float(result.mean()) == pytest.approx(obs.t[0], abs=0.03)


def test_many_levels_are_fitted_and_keep_their_coupling():
    """Each level takes on the values of the one below, and there are a hundred."""
    values = np.random.default_rng(0).standard_normal((61, 100, 3, 4))
    values = signal.lfilter([1], [1, -0.8], values, axis=1)
    for t in range(1, 61):
        values[t] = 0.9 * np.roll(values[t - 1], 1, 0) + 0.3 * values[t]
    coords = {"time": np.arange(61.0), "level": np.arange(100.0), "y": range(3), "x": range(4)}
    ds = xr.DataArray(values, coords, name="u")
    forecast = (
        ds[:60]
        .guard.forecast(1, model=ds[:60].guard.fit("gaussian", history=1), seed=0)
        .mean("realization")[0]
    )
    assert rms((forecast - ds[60])[1:]) < 1.3 * 0.3 / 0.6 < 0.85 * rms(ds[60] - ds[59])


@pytest.mark.parametrize("limit", [2048, 0])
def test_a_record_larger_than_memory_is_streamed(limit, monkeypatch):
    monkeypatch.setattr(tapering, "DENSE_LIMIT", limit)
    ds = weather(1460)
    whole = ds.guard.fit("gaussian", history=1).prior
    for module in (frames, records):
        monkeypatch.setattr(module, "MEMORY_LIMIT", 48 * 200)
    streamed = ds.guard.fit("gaussian", history=1).prior
    phase = torch.tensor([[31.0, 0], [31.3, 0], [31.6, 0]])
    means, scales = (
        [getattr(p.climatology, f)(phase) for p in (whole, streamed)] for f in ("mean", "scale")
    )
    assert rms((means[0] - means[1]) / scales[0]) < 0.12
    assert rms(scales[1] / scales[0] - 1) < 0.03
    ratio = (streamed.covariance.variance() / whole.covariance.variance()).sqrt()
    assert float(ratio.std()) < 0.04
    assert 0.98 < float(ratio.mean()) < 1.12


def test_a_cell_that_was_seen_once_is_not_taken_for_a_constant(system):
    ds = system.simulate(200)
    values = ds.u.values.copy()
    values[np.random.default_rng(0).random(values.shape) < 0.2] = np.nan
    values[:, 3], values[50:52, 3] = np.nan, 5.0
    assert line(values).guard.forecast(3, seed=0).u[:, -1, 3].std() > 0.1

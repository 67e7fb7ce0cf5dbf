from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from systems import line, ring, rms, weather

from xguard.assimilation.gain import Localisation, SampledCovariance, candidate_layers
from xguard.assimilation.guidance import MatheronConditioner
from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.grid.geometry import Geometry
from xguard.grid.tiling import tile
from xguard.priors import tapering, tile_patterns
from xguard.priors.covariance import Covariance
from xguard.priors.covariance_levels import Circulant, FourierCirculant, Patches


def dense(covariance):
    return covariance(torch.eye(covariance.size)).numpy()


def test_fit_recovers_known_dynamics_and_covariance(system):
    prior = system.simulate(20_000).guard.fit("gaussian", periodic="x").prior
    n, scale = system.points, prior.climatology.deviation[0].numpy()
    assert prior.order == 2
    assert not prior.homogeneous
    response = prior.dynamics(torch.eye(2 * n).view(-1, 2, n)).numpy().T
    response = scale[:, None] * response / np.tile(scale, 2)
    np.testing.assert_allclose(response, np.hstack(system.lags[::-1]), atol=0.05)
    found = dense(prior.covariance) * np.outer(scale, scale)
    np.testing.assert_allclose(found, system.scale**2 * system.noise, atol=0.06)


def test_cells_that_are_alike_share_their_statistics():
    noise = np.random.default_rng(0).standard_normal((3000, 16))
    assert line(noise).guard.fit("gaussian", periodic="x").prior.homogeneous
    assert (
        not line(noise + np.arange(16) / 20).guard.fit("gaussian", periodic="x").prior.homogeneous
    )


def test_seasonal_and_daily_cycles_of_mean_and_spread_are_continued():
    time = pd.date_range("2001-01-01", periods=4 * 1300, freq="6h")
    year, day = 2 * np.pi * np.arange(len(time)) / (4 * 365.25), 2 * np.pi * time.hour.values / 24
    mean = 10 * np.cos(year) + (3 + np.sin(year)) * np.sin(day)
    deviation = 1 + 0.4 * np.cos(year)
    values = mean[:, None] + deviation[:, None] * np.random.default_rng(0).standard_normal(
        (len(time), 4)
    )
    ds, past = line(values).assign_coords(time=time), 4 * 1095
    result = ds.isel(time=slice(past)).guard.forecast(len(time) - past, members=64, seed=0).u
    assert rms(result.mean(("realization", "x")) - mean[past:]) < 0.15
    assert rms(result.std("realization").mean("x") / deviation[past:] - 1) < 0.1


def test_localisation_beats_the_sample_covariance_on_few_samples():
    rng, geometry = np.random.default_rng(0), ring(120)
    size = np.linspace(1, 3, 120)
    root = size[:, None] * ndimage.gaussian_filter1d(np.eye(120), 2, mode="wrap")
    samples = torch.tensor(rng.standard_normal((60, 120)) @ root.T).float()
    fitted = dense(tapering.fit_covariance(samples, torch.arange(60) % 5, geometry))
    true = root @ root.T
    assert rms(fitted - true) < 0.55 * rms(samples.T.cov().numpy() - true)


def test_a_large_grid_keeps_tiles_in_place_of_the_matrix(monkeypatch):
    monkeypatch.setattr(tapering, "DENSE_LIMIT", 100)
    monkeypatch.setattr(tile_patterns, "LEVEL_LIMIT", 2**15)
    rng, shape = np.random.default_rng(0), (24, 40)
    smooth = lambda x: ndimage.gaussian_filter(x, (0, 2, 2)).reshape(len(x), -1)  # noqa: E731
    root = smooth(np.eye(960).reshape(-1, *shape))
    samples = torch.tensor(smooth(rng.standard_normal((150, *shape)))).float()
    points = torch.cartesian_prod(torch.arange(24.0), torch.arange(40.0))
    geometry = Geometry(shape, (False, False), points, torch.ones(1, 960, dtype=bool))
    covariance = tapering.fit_covariance(samples, torch.arange(150) % 5, geometry)
    assert (
        sum(each.numel() for each in covariance.buffers() if each.is_floating_point()) < 960**2 / 5
    )
    np.testing.assert_allclose(covariance.variance(), samples.square().mean(0), rtol=0.05)
    true = root.T @ root

    def kriging_error(assumed, seen):
        gain = np.linalg.solve(assumed[seen][:, seen] + 0.002 * np.eye(len(seen)), assumed[seen]).T
        return np.sqrt(np.sum((root - root[:, seen] @ gain.T) ** 2) + 0.002 * np.sum(gain**2))

    seen = geometry.some_cells(150).numpy()
    assert kriging_error(dense(covariance), seen) < 1.1 * kriging_error(true, seen)


@given(st.integers(1, 2), st.integers(2, 5), st.integers(2, 5))
def test_a_convolution_by_fft_is_its_circulant_matrix(variables, rows, columns):
    generator, size = torch.Generator().manual_seed(0), variables * rows * columns
    kernel = torch.randn(variables, variables, rows, columns, generator=generator)
    scale, seen = torch.rand(size, generator=generator), torch.tensor([3, 0, 3])
    saved, exact = (
        Covariance([kind(kernel, scale)], torch.zeros(size))
        for kind in (FourierCirculant, Circulant)
    )
    quick, matrix = Covariance.restore(saved.state_dict()), dense(exact)
    np.testing.assert_allclose(dense(quick), matrix, atol=1e-4)
    np.testing.assert_allclose(quick.variance(), matrix.diagonal(), atol=1e-4)
    np.testing.assert_allclose(quick.among(seen).dense(), matrix[seen][:, seen], atol=1e-4)


def test_few_samples_on_a_large_torus_give_its_stationary_correlation(monkeypatch):
    monkeypatch.setattr(tapering, "DENSE_LIMIT", 100)
    shape, angles = (24, 24), torch.cartesian_prod(*2 * [torch.arange(24) * torch.pi / 12])

    def streaks(noise):  # No isotropic covariance holds these.
        return sum(np.roll(noise, (k, k), (1, 2)) for k in range(6)).reshape(len(noise), -1)

    root = streaks(np.eye(576).reshape(-1, *shape)) / 6**0.5
    samples = torch.tensor(streaks(np.random.default_rng(0).normal(size=(60, *shape)))).float()
    points = torch.cat([angles.cos(), angles.sin()], 1)
    geometry = Geometry(shape, (True, True), points, torch.ones(1, 576, dtype=bool))
    covariance = tapering.fit_covariance(samples, torch.arange(60) % 5, geometry)
    size = covariance.variance().sqrt().numpy()
    sampled = rms(np.corrcoef(samples.T) - root.T @ root)
    assert rms(dense(covariance) / size / size[:, None] - root.T @ root) < 0.1 * sampled


def test_smooth_fields_of_a_large_grid_keep_an_honest_spread(monkeypatch):
    """Whatever the tiles leave over is white, and no observation can then narrow it."""
    monkeypatch.setattr(tile_patterns, "LEVEL_LIMIT", 2**19)
    noise = np.random.default_rng(0).standard_normal((140, 4, 48, 48))
    fields = torch.tensor(ndimage.gaussian_filter(noise, (0, 0, 5, 5))).float()
    samples, truth = (fields / fields.std()).flatten(1).split(120)
    points = torch.cartesian_prod(torch.arange(48.0), torch.arange(48.0))
    geometry = Geometry((48, 48), (False, False), points, torch.ones(4, 48**2, dtype=bool))
    covariance = tapering.fit_covariance(samples, torch.arange(120) % 5, geometry)
    normal = partial(torch.randn, 20, generator=torch.Generator().manual_seed(0))
    noisy, variance = truth + 0.2 * normal(geometry.size), torch.full((geometry.size,), 0.2**2)
    observed = ProjectedCovariance(
        Likelihood.of_elements(geometry.some_cells(200), noisy, variance), covariance
    )
    members = torch.stack(
        [MatheronConditioner(observed, normal)(covariance.sample(normal), 1) for _ in range(16)]
    )
    spread, error = (own[:, : 48**2] for own in (members.std(0), members.mean(0) - truth))
    assert 0.8 < rms(spread.numpy()) / rms(error.numpy()) < 1.3


@given(st.integers(0, 99), st.integers(1, 3), st.integers(1, 4))
def test_product_samples_and_variance_are_of_one_matrix(seed, tiles, rank):
    generator = torch.Generator().manual_seed(seed)
    index = torch.stack([torch.randperm(7, generator=generator)[:4] for _ in range(tiles)])
    factor = torch.randn(tiles, 4, rank, generator=generator)
    covariance = Covariance([Patches(index, factor)], torch.rand(7, generator=generator))
    units = iter(torch.eye(tiles * rank + 7).split([tiles * rank, 7], 1))
    root = covariance.sample(lambda count: next(units))
    np.testing.assert_allclose(root.T @ root, dense(covariance), atol=1e-5)
    np.testing.assert_allclose(covariance.variance(), np.diag(dense(covariance)), rtol=1e-5)
    rows, columns = (torch.randint(n, (9,), generator=generator) for n in (5, 7))
    seen = Likelihood(rows, columns, torch.randn(9, generator=generator), 7, *torch.ones(4, 5))
    observed = ProjectedCovariance(seen, covariance)
    for matrix in (observed.matrix, observed(torch.eye(5))):
        np.testing.assert_allclose(matrix, seen(root).T @ seen(root), atol=1e-4)


@given(st.floats(1, 8))
def test_tiles_taper_by_distance_round_the_ring(length):
    geometry = ring(60)
    members = torch.tensor([[1.0], [-1.0]]).expand(2, 60) / np.sqrt(2)  # perfectly correlated
    everywhere = Likelihood.of_elements(torch.arange(60), members, torch.ones(60))
    localisation = Localisation(tile(geometry, length), candidate_layers(geometry)[0])
    sampled = SampledCovariance(everywhere, members[:, None], localisation)
    taper = sampled.matrix.numpy()
    np.testing.assert_allclose(
        sampled.increments(torch.eye(60).double(), [members])[0], taper, atol=1e-5
    )
    np.testing.assert_allclose(np.diag(taper), 1, rtol=1e-5)
    assert taper[0, -1] > 0.15
    assert (taper[torch.cdist(geometry.points, geometry.points) > 3.6 * length] == 0).all()


@pytest.mark.parametrize("kind", ["growth", "random walk", "smooth wave"])
def test_fitted_dynamics_are_stable(kind):
    rng, t = np.random.default_rng(0), np.arange(200)[:, None]
    values = {
        "growth": 1.03**t * (1 + 0.01 * rng.standard_normal((200, 32))),
        "random walk": rng.standard_normal((200, 32)).cumsum(0),
        "smooth wave": np.sin(0.2 * t + 0.3 * np.arange(32)),
    }[kind]
    result = line(values).guard.forecast(1000, members=4, seed=0)
    assert abs(result.u).max() < 20 * abs(values).max()


def test_a_short_record_is_not_overconfident(truth):
    errors, spreads = [], []
    for end in range(30, 700, 30):
        result = truth.isel(time=slice(end - 24, end)).guard.forecast(2, seed=0).air
        errors.append(rms(result.mean("realization") - truth.air))
        spreads.append(rms(result.std("realization")))
    assert 0.8 < rms(spreads) / rms(errors) < 1.3


def test_masked_cells_stay_missing_and_constants_stay_constant(record):
    ds = record.copy(deep=True)
    ds.air[:, 0, :3], ds.air[:, 3, 3] = np.nan, 271.35
    ds["still"] = xr.full_like(ds.air, 7.0)
    result = ds.guard.forecast(3, seed=0)
    assert (result.air.isnull() == ds.air.isnull().all("time")).all()
    assert (result.air[..., 3, 3] == np.float32(271.35)).all()
    assert (result.still == 7).all()


def test_variables_of_any_size_inform_each_other(truth):
    both = truth.assign(tiny=(truth.air - 280) * 1e-9)
    past, future = both.isel(time=slice(730)), both.isel(time=slice(730, 735))
    result = past.guard.assimilate(future[["tiny"]], error=1e-10, seed=0)
    assert rms(result.air.mean("realization") - future.air) < 0.3


def test_no_window_spans_a_gap():
    """Each short stretch stands still at its own level, so only a jump across a gap is large."""
    rng = np.random.default_rng(0)
    values = np.repeat(rng.standard_normal((150, 1, 4)), 6, 1) + 0.01 * rng.standard_normal(
        (150, 6, 4)
    )
    times = (20 * np.arange(150)[:, None] + np.arange(6)).ravel()
    gapped = line(values.reshape(-1, 4)).assign_coords(time=times)
    cases = xr.Dataset({"u": (("trajectory", "time", "x"), values)})
    for ds in (gapped, cases, gapped.reindex(time=np.arange(times[-1] + 1))):
        assert ds.guard.forecast(1, seed=0).u.std("realization").max() < 0.1


def test_winters_alone_give_winters_alone():
    years = weather(1500)
    winters = years.sel(time=years.time.dt.season == "DJF")
    past, later = winters.sel(time=slice("2003-02")), winters.sel(time=slice("2003-12", None))
    model = past.guard.fit("gaussian")
    with pytest.raises(ValueError, match="never saw the season of 2003-03-2"):
        past.guard.forecast(90, model=model)
    result = past.guard.assimilate(later.where(later.lon == 255), model=model, error=0.1, members=8)
    xr.testing.assert_equal(result.time, later.time)


def test_a_fit_on_two_threads_is_that_on_one():
    noise = np.random.default_rng(0).standard_normal((80, 16, 16))
    record = xr.DataArray(ndimage.gaussian_filter(noise, 1), dims=("time", "y", "x"), name="u")
    alone = record.guard.fit("gaussian").prior.covariance
    torch.set_num_threads(2)
    try:
        shared = record.guard.fit("gaussian").prior.covariance
    finally:
        torch.set_num_threads(1)
    np.testing.assert_allclose(dense(shared), dense(alone), atol=1e-3)

"""Cells along one dimension, placed by latitude and longitude alone."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import SphericalVoronoi

import xguard
from xguard.grid.gridded import Gridded
from xguard.grid.mesh import Mesh, is_transect
from xguard.grid.positions import unit_vectors


def fibonacci(count):
    turn = np.arange(count)
    return np.degrees(np.arcsin(1 - (2 * turn + 1) / count)), turn * 137.50776 % 360


def drifting(frames=120, count=150, seed=0):
    """Waves that travel east round the globe, on cells in a random order."""
    rng = np.random.default_rng(seed)
    lat, lon = (own[np.random.default_rng(1).permutation(count)] for own in fibonacci(count))
    amplitude = np.zeros((frames, 3), complex)
    for t in range(1, frames):
        amplitude[t] = 0.9 * np.exp(-0.4j) * amplitude[t - 1] + rng.normal(size=(3, 2)) @ [1, 1j]
    waves = np.cos(np.radians(lat)) * np.exp(1j * np.radians(lon) * np.c_[[1, 2, 3]])
    values = (amplitude @ waves).real + 0.1 * rng.normal(size=(frames, count))
    coords = {"time": np.arange(frames), "lat": ("cell", lat), "lon": ("cell", lon)}
    return xr.Dataset({"u": (("time", "cell"), values)}, coords)


@pytest.fixture(scope="module")
def mesh():
    return drifting()


@pytest.fixture(scope="module")
def model(mesh):
    return mesh.isel(time=slice(100)).guard.fit(kind="gaussian")


@given(st.integers(0, 1000))
@settings(max_examples=10, deadline=None, derandomize=True)
def test_interpolation_is_exact_for_a_plane(seed):
    rng = np.random.default_rng(seed)
    lat, lon = (np.indices((12, 12)).reshape(2, -1) + rng.uniform(-0.25, 0.25, (2, 144))) / 100
    wanted = rng.uniform(0.02, 0.09, (2, 50))
    cells, weights = Mesh(unit_vectors(lat, lon - 0.05)).barycentric(
        unit_vectors(wanted[0], wanted[1] - 0.05)
    )
    assert (weights >= 0).all()
    assert ((lat + 2 * lon)[cells] * weights).sum(1) == pytest.approx(
        wanted[0] + 2 * wanted[1], abs=5e-5
    )


def test_areas_are_those_of_the_voronoi_cells():
    points = unit_vectors(*fibonacci(500))
    assert Mesh(points).areas() == pytest.approx(
        SphericalVoronoi(points).calculate_areas(), rel=0.06
    )


def test_a_transect_or_a_ring_is_no_mesh_but_a_flattened_grid_is():
    assert is_transect(unit_vectors(np.linspace(0, 30, 40), np.linspace(170, 200, 40)))
    assert is_transect(unit_vectors(np.full(36, 60.0), np.arange(0, 360, 10.0)))
    assert not is_transect(unit_vectors(*np.indices((5, 6)).reshape(2, -1).astype(float)))


def test_a_model_takes_its_mesh_in_any_order_and_in_radians(mesh, model, tmp_path):
    model.save(tmp_path / "m.safetensors")
    order = np.random.default_rng(2).permutation(mesh.sizes["cell"])
    other = mesh.isel(cell=order)
    other = other.drop_vars(["lat", "lon"]).assign_coords(
        clat=np.radians(other.lat.variable).astype("f4"),
        clon=np.radians(other.lon.variable - 360).astype("f4"),
    )
    first = mesh.guard.forecast(2, model=model, seed=0)
    second = other.guard.forecast(2, model=tmp_path / "m.safetensors", seed=0)
    np.testing.assert_allclose(second.u, first.u.isel(cell=order), atol=1e-5)


def test_the_prior_follows_the_waves_and_stations_correct_it(mesh, model):
    hindcasts = mesh.guard.forecast(1, start=slice(100, 118), model=model, seed=0)
    scores = hindcasts.guard.verify(mesh)
    assert scores.u_skill_persistence > 0.3
    assert 0.7 < scores.u_spread_skill < 1.3
    past, truth = mesh.isel(time=slice(100)), mesh.isel(time=slice(100, None))
    places = {"lat": np.linspace(-50, 50, 20), "lon": np.arange(20) * 97.0 % 360 - 180}
    analysis = past.guard.assimilate(truth.guard.at(places), model=model, error=0.3, seed=0)
    assert analysis.guard.verify(truth).u_rmse < 0.3 * truth.u.std()
    assert analysis.guard.plot().axes[0].get_xlabel() == "lon"


def test_levels_stay_levels(mesh):
    layered = mesh.expand_dims(depth=[0.0, 10, 30], axis=2).isel(time=slice(40))
    gridded = Gridded(layered)
    assert gridded.grid.mesh and gridded.levels == {"u": [0, 10, 30]}  # noqa: PT018
    assert layered.guard.forecast(1, members=2).u.dims == ("realization", "time", "cell", "depth")


def test_your_own_model_runs_on_a_mesh(mesh):
    start = mesh.u.isel(time=slice(20, 100, 4)).rename(time="realization").to_dataset()
    start = start.assign_coords(time=100)
    model = xguard.Dynamics(lambda state: 0.9 * state, time_step=1, noise=0.1)
    truth = mesh.isel(time=[101])
    result = start.guard.assimilate(truth.isel(cell=slice(40)), model=model, error=0.1, seed=0)
    assert result.guard.verify(truth).u_rmse < 0.3 * truth.u.std()


def test_a_hole_is_off_the_mesh(mesh):
    sea = drifting(frames=3, count=2000).where(lambda ds: abs(ds.lat) > 20, drop=True)
    result = sea.guard.at(pd.DataFrame({"lat": [0, 45, 89.9], "lon": [10, -0.01, 0]}))
    assert result.u.isel(time=-1).isnull().values.tolist() == [True, False, False]


def test_networks_are_refused_with_the_remedy(mesh):
    with pytest.raises(ValueError, match="kind='gaussian'"):
        mesh.guard.fit(steps=1)

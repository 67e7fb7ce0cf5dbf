"""Crowded frames, and localisation in the vertical."""

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from systems import ring, rms

from xguard.assimilation import gain, linalg
from xguard.assimilation.gain import Localisation, SampledCovariance, candidate_layers
from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.grid.geometry import Geometry
from xguard.grid.neighbourhoods import neighbourhoods
from xguard.grid.tiling import tile
from xguard.krylov import conjugate_gradients
from xguard.priors.covariance import Covariance
from xguard.priors.covariance_levels import Patches


@given(st.integers(1, 3000), st.integers(0, 9))
def test_each_observation_is_new_once_and_is_conditioned_only_on_earlier_ones(count, seed):
    places = torch.randint(12, (count, 2), generator=torch.Generator().manual_seed(seed))
    index, own = neighbourhoods(places)
    assert sorted(index[own].tolist()) == list(range(count))
    turn = torch.empty(count).long().index_put_([index[own]], own.nonzero()[:, 0])
    assert (turn[index] < torch.arange(len(index))[:, None])[~own].all()


def test_local_solves_reach_the_exact_answer_of_a_smooth_field_in_few_steps(monkeypatch):
    monkeypatch.setattr(linalg, "DIRECT_LIMIT", 0)
    monkeypatch.setattr("xguard.grid.neighbourhoods.BLOCK", 128)
    generator = torch.Generator().manual_seed(0)
    points = torch.rand(1500, 2, generator=generator)
    distance = torch.cdist(points.double(), points.double()) / 0.2
    matrix = (1 + distance) * (-distance).exp()
    root = torch.linalg.cholesky(matrix + 1e-9 * torch.eye(1500)).float()
    covariance = Covariance([Patches(torch.arange(1500)[None], root[None])], torch.zeros(1500))
    seen = Likelihood.of_elements(torch.arange(1500), root[:1], torch.full((1500,), 1e-4))
    seen.__dict__["neighbourhoods"] = neighbourhoods(points)
    terms = [(1.0, ProjectedCovariance(seen, covariance))]

    values = (root @ torch.randn(1500, generator=generator)).double()[None]
    found = conjugate_gradients(linalg.product(terms), linalg.preconditioner(terms), values, 12)
    exact = torch.linalg.solve(matrix + 1e-4 * torch.eye(1500), values[0])
    assert rms((found[0] - exact) @ matrix) < 1e-3


@pytest.mark.parametrize("count", [3, 6])
def test_layers_keep_variances_and_part_distant_levels(count):
    cells = ring(4)
    geometry = Geometry(cells.shape, cells.periodic, cells.points, torch.ones(9, 4, dtype=bool))
    geometry.levels = (1, 8)
    layers = next(own for own in candidate_layers(geometry) if own.shape[1] == count)
    members = torch.tensor([[1.0], [-1.0]]).expand(2, 36) / np.sqrt(2)
    everywhere = Likelihood.of_elements(torch.arange(36), members, torch.ones(36))
    localisation = Localisation(tile(geometry, 2.0), layers)
    sampled = SampledCovariance(everywhere, members[:, None], localisation)
    increments = sampled.increments(torch.eye(36).double(), [members])[0]
    np.testing.assert_allclose(increments, sampled.matrix, atol=1e-5)
    taper = sampled.matrix[::4, ::4]
    np.testing.assert_allclose(taper.diagonal(), 1, rtol=1e-5)
    assert taper[1, 8] == 0 < taper[1, 2]
    assert (taper[0] > 0.3).all()  # A variable without levels is related to all of them.


def test_a_small_ensemble_of_many_levels_gains_from_layers(monkeypatch):
    rng = np.random.default_rng(0)
    levels = np.arange(40)
    values = 20 * ndimage.gaussian_filter(rng.normal(size=(13, 6, 40, 8, 8)), (0, 0, 1, 4, 4))
    coords = {"time": range(6), "level": levels, "y": range(8), "x": range(8)}
    members = xr.DataArray(values, coords, ("realization", *coords), name="u")
    truth = members[0]
    obs = truth.where(rng.random(truth.shape) < 0.1)

    def miss():
        result = members[1:].guard.assimilate(obs, error=0.3, seed=0)
        return rms(result.mean("realization") - truth)

    layered = miss()
    monkeypatch.setattr(gain, "LAYERS", ())
    assert layered < 0.9 * miss()

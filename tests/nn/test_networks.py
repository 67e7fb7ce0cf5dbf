from copy import deepcopy

import numpy as np
import pytest
import torch
from scipy import ndimage
from systems import rms

import xguard
from xguard.grid.geometry import Geometry
from xguard.nn.gated import GatedNetwork
from xguard.nn.spectral import GaussianSmoother, SpectralTruncation


@pytest.mark.parametrize("wraps", [True, False])
def test_smoothing_is_a_gaussian_filter(wraps):
    shape = (12, 20)
    geometry = Geometry(shape, (False, wraps), torch.zeros(240, 2), torch.ones(2, 240, dtype=bool))
    fields = torch.randn(3, 2, *shape, generator=torch.Generator().manual_seed(0))
    modes = ["constant"] * 3 + ["wrap" if wraps else "constant"]
    expected = ndimage.gaussian_filter(fields.numpy(), (0, 0, 2, 2), mode=modes)
    found = GaussianSmoother(geometry, SpectralTruncation(shape, shape), 2)(fields.flatten(1))
    np.testing.assert_allclose(found.view_as(fields), expected, atol=1e-3)


@pytest.mark.parametrize("shape", [(1, 2), (1, 37), (2, 3), (5, 7)])
@pytest.mark.parametrize("periodic", [(False, False), (False, True), (True, False), (True, True)])
def test_each_axis_wraps_only_if_periodic(shape, periodic):
    torch.manual_seed(0)
    network = GatedNetwork(2, 1, 0, shape, periodic, width=4, depth=3)
    torch.nn.init.normal_(network.last.weight)
    fields = torch.randn(3, 2, *shape)
    for axis in (a for a in (0, 1) if shape[a] > 1):
        moved = network(fields.roll(1, 2 + axis), None) - network(fields, None).roll(1, 2 + axis)
        assert (moved.abs().max() < 1e-4) == periodic[axis]


def test_a_wild_input_cannot_blow_up_the_network():
    torch.manual_seed(0)
    network = GatedNetwork(1, 1, 0, (1, 16), (False, True), width=8, depth=6)
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    fields = torch.randn(8, 1, 1, 16)
    assert network(1e6 * fields, None).abs().max() < 10 * network(fields, None).abs().max()


def test_truncation_resamples_smooth_fields_exactly():
    def wave(rows, columns):
        y, x = torch.meshgrid(
            torch.arange(rows) / rows, torch.arange(columns) / columns, indexing="ij"
        )
        return torch.sin(2 * np.pi * (2 * y + 3 * x) + 1)

    truncation = SpectralTruncation((30, 64), (16, 24))
    torch.testing.assert_close(truncation.down(wave(30, 64)), wave(16, 24), atol=1e-4, rtol=0)
    torch.testing.assert_close(truncation.up(wave(16, 24)), wave(30, 64), atol=1e-4, rtol=0)


def test_shipped_joint_model_takes_a_noise_level_for_each_frame():
    prior, phase = xguard.load("ks").prior, torch.zeros(1, 2)
    clean = prior.climatology.encode(
        torch.tensor(xguard.datasets.ks(9, trajectories=4).u.values), phase
    )
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))

    def last_frame_error(history_level):
        sigma = torch.tensor([[history_level] * 8 + [1.0]]).expand(4, -1)
        estimate = prior.denoise(clean + sigma[..., None] * noise, sigma, phase)
        assert torch.equal(estimate[:, :8], clean[:, :8]) == (history_level == 0)
        return rms(estimate[:, -1] - clean[:, -1])

    assert 5 * last_frame_error(0.0) < last_frame_error(0.1) < last_frame_error(1.0) < 0.3


def test_networks_know_position_and_season(diffusion):
    network = deepcopy(diffusion.prior.joint.network)
    torch.nn.init.ones_(network.layers.last.weight)
    flat = torch.zeros(1, 6, 48)
    winter, summer = (
        network(flat, torch.tensor([[p, 0.0]]), torch.zeros(1, 6)) for p in (0.0, 0.5)
    )
    assert not torch.equal(winter, summer)
    assert network.position.shape[1:] == (6, 8)
    assert network.position[:3].flatten(1).std(1).min() > 0.9

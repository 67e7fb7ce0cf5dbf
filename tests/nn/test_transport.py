"""Transport and edges, against exact answers."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from xguard.grid.geometry import Geometry
from xguard.grid.positions import unit_vectors
from xguard.nn.edges import continued, set_edges
from xguard.nn.network import Architecture
from xguard.nn.transport import Advection, entering, motion, warp
from xguard.nn.unet import UNet

TORUS, OPEN, GLOBE = ("periodic", "periodic"), ("open", "open"), ("polar", "periodic")


def waves(dy=0.0, dx=0.0, size=32):
    y, x = (2 * math.pi * (torch.arange(size) + shift) / size for shift in (dy, dx))
    return (torch.sin(3 * y[:, None] + 1) * torch.cos(4 * x) + torch.sin(x - y[:, None]))[
        None, None
    ]


def uniform(dy, dx, shape=(32, 32)):
    return torch.tensor([dy, dx]).float().view(1, 2, 1, 1).expand(1, 2, *shape)


def globe(rows=12, columns=24, reach=90):
    lat = torch.linspace(-reach, reach, 2 * rows + 1)[1::2, None].expand(rows, columns)
    lon = (torch.arange(columns) * 360 / columns).expand(rows, columns)
    points = torch.tensor(unit_vectors(lat.numpy(), lon.numpy())).view(-1, 3)
    return Geometry((rows, columns), (False, True), points, torch.ones(1, len(points), dtype=bool))


@given(st.floats(-40, 40), st.floats(-40, 40))
def test_a_sharp_warp_shifts_waves_by_any_distance_round_a_torus(dy, dx):
    moved = warp(waves(), uniform(dy, dx), TORUS, sharp=True)
    assert (moved - waves(dy, dx)).abs().max() < 0.025


def test_a_sharp_warp_keeps_what_a_linear_one_smears():
    sharp, linear = waves(), waves()
    for _ in range(20):
        sharp, linear = (
            warp(sharp, uniform(0.3, 0.4), TORUS, sharp=True),
            warp(linear, uniform(0.3, 0.4), TORUS),
        )
    assert (sharp - waves(6, 8)).abs().max() < 0.25 * (linear - waves(6, 8)).abs().max()


@given(st.floats(-3, 3), st.floats(-3, 3))
def test_the_motion_of_a_pattern_is_found(dy, dx):
    def blobs(step):
        centres = torch.rand(30, 2, generator=torch.Generator().manual_seed(0)) * 48
        cells = torch.cartesian_prod(*[torch.arange(48.0)] * 2) + step * torch.tensor([dy, dx])
        return (-(torch.cdist(cells, centres) ** 2) / 18).exp().sum(1).view(48, 48)

    found = motion(torch.stack([blobs(step) for step in range(3)])[None, :, None], OPEN)
    assert (found - uniform(dy, dx, (48, 48)))[..., 12:-12, 12:-12].abs().max() < 0.2


def test_only_cells_upwind_of_an_open_edge_count_as_entering():
    assert entering(uniform(0, -2, (4, 6)), OPEN)[0, 0].tolist() == [1, 1, 0, 0, 0, 0]
    assert not entering(uniform(0, -2, (4, 6)), TORUS).any()


@pytest.mark.parametrize("edges", [TORUS, OPEN, GLOBE])
def test_untrained_advection_leaves_a_field_alone(edges):
    moved, wind = Advection(1, edges)(waves(), torch.zeros(()))
    torch.testing.assert_close(moved, waves(), atol=1e-4, rtol=0)
    assert not wind.any()


@torch.no_grad()
@pytest.mark.parametrize("speed", [0.2, 1.0, 3.0])
def test_a_flow_along_its_own_contours_is_steady_and_one_across_them_is_not(speed):
    x = 2 * math.pi * torch.arange(32) / 32
    cells, changes = (torch.sin(x)[:, None] * torch.sin(x))[None, None], []
    for sign in (-1, 1):
        advection = Advection(1, TORUS)
        advection.wind[0, 8], advection.wind[1, 2] = 0.1 * speed, sign * 0.1 * speed
        advection.speed.fill_(speed)
        changes.append((advection(cells, torch.zeros(()))[0] - cells).abs().max())
    assert changes[0] < 0.1 * changes[1]


def test_a_smooth_field_stays_smooth_over_the_poles():
    geometry = globe()
    assert geometry.polar
    assert not globe(reach=60).polar
    x = geometry.points[:, 0].view(1, 1, 12, 24)
    lat = torch.linspace(-90 - 30, 90 + 30, 33)[1::2].deg2rad()
    exact = lat.cos()[:, None] * (torch.arange(24) * math.pi / 12).cos()
    torch.testing.assert_close(continued(x, -2, "polar", 2, 2)[0, 0], exact)


def test_the_areas_of_a_globe_follow_the_cosine_of_latitude():
    geometry = globe(36, 72)
    cosine = geometry.points[:, :2].norm(dim=1)
    torch.testing.assert_close(geometry.areas(), cosine / cosine.mean(), atol=5e-3, rtol=0)


@pytest.mark.parametrize("edges", [TORUS, GLOBE])
def test_a_unet_has_no_seam(edges):
    network = UNet(1, 1, 0, (32, 32), (False, True), width=4, depth=1)
    torch.nn.init.normal_(network.last.weight)
    set_edges(network, edges)
    turned = network(waves().roll(8, -1), None)
    torch.testing.assert_close(turned, network(waves(), None).roll(8, -1), atol=1e-4, rtol=0)


@given(st.integers(2, 40), st.integers(2, 40))
def test_a_unet_takes_any_shape(rows, columns):
    network = UNet(2, 3, 1, (rows, columns), (True, False), width=2, depth=1)
    assert network(torch.ones(1, 2, rows, columns), torch.ones(1, 1)).shape == (1, 3, rows, columns)


def test_the_size_follows_the_record_the_budget_and_the_device():
    def chosen(frames=50_000, minutes=10, gpu=False, **given):
        options = {"gpu": gpu, "small_denoiser": True}
        return Architecture(**given).suited_to((64, 64), 1, frames, minutes, **options)

    assert chosen(frames=50).width < chosen().width < chosen(minutes=600).width
    large = chosen(gpu=True).build(4, 2, 0, (64, 64), (True, True))
    assert sum(weight.numel() for weight in large.parameters()) > 2e6
    assert chosen(width=40).denoiser_width == chosen(width=40).width == 40

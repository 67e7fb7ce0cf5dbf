import numpy as np
import pytest
import torch
import xarray as xr
from systems import line, rms, stations
from torch import nn

import xguard
from xguard import Architecture, Latent

POINTS, CODES, MEMORY, SCALE, OFFSET = 16, 4, 0.8, 3.0, 10.0
SHAPE = np.array([0.2, 1.0, 0.6, -0.4])


class Blocks(nn.Module):
    """Each code is the size of one `SHAPE`, in the data's units."""

    def __init__(self, shape=SHAPE):
        super().__init__()
        self.shape = nn.Parameter(torch.tensor(shape).float())

    def encode(self, fields):
        return (fields - OFFSET).unflatten(-1, (-1, 4)) @ self.shape / self.shape.square().sum()

    def decode(self, codes):
        return OFFSET + (codes[..., None] * self.shape).flatten(-2)


@pytest.fixture(scope="module")
def blocks():
    rng = np.random.default_rng(0)
    codes = SCALE * rng.standard_normal((5000, CODES))
    for t in range(1, len(codes)):
        codes[t] += MEMORY * codes[t - 1]
    return line(OFFSET + np.kron(codes, SHAPE) + 0.02 * rng.standard_normal((5000, POINTS)))


@pytest.fixture(scope="module")
def borrowed(blocks):
    return blocks.guard.fit("gaussian", latent=Blocks(), history=1, seed=0)


def test_observations_are_guided_through_the_users_decoder(blocks, borrowed):
    decoder, seen, error = np.kron(np.eye(CODES), SHAPE).T, [1, 2, 9], 1.0
    mean = OFFSET + MEMORY * decoder @ np.linalg.pinv(decoder) @ (blocks.u.values[-1] - OFFSET)
    covariance = SCALE**2 * decoder @ decoder.T
    values = np.full((1, POINTS), np.nan)
    values[0, seen] = mean[seen] + [4, 1, -5]
    gain = covariance[:, seen] @ np.linalg.inv(
        covariance[np.ix_(seen, seen)] + error**2 * np.eye(3)
    )
    options = {"model": borrowed, "members": 2000, "seed": 0}
    analysis = blocks.guard.assimilate(line(values, 5000), error=error, **options)
    for result, centre, spread in [
        (blocks.guard.forecast(1, **options), mean, covariance),
        (analysis, mean + gain @ [4, 1, -5], covariance - gain @ covariance[seen]),
    ]:
        deviation = np.sqrt(np.diag(spread))
        assert abs((result.u.mean("realization") - centre) / deviation).max() < 0.12
        np.testing.assert_allclose(result.u.std("realization")[0], deviation, rtol=0.08)


def test_a_function_of_the_variables_is_guided_too(blocks, borrowed):
    values = np.full((1, POINTS), np.nan)
    values[0, 5] = 13.0**2
    obs, squared = line(values, 5000).rename(u="power"), {"power": lambda u: u**2}
    result = blocks.guard.assimilate(obs, model=borrowed, operators=squared, error=1.0, seed=0).u
    np.testing.assert_allclose(abs(result[:, 0, 5]), 13, atol=0.25)  # 3.5 deviations away
    np.testing.assert_allclose(result[:, 0, 6] - OFFSET, 0.6 * (result[:, 0, 5] - OFFSET), atol=0.3)


def test_the_users_weights_are_saved_but_no_code(blocks, borrowed, tmp_path):
    borrowed.save(path := tmp_path / "model")
    with pytest.raises(ValueError, match=r"'Blocks'.*latent=module"):
        xguard.load(path)
    untouched = Blocks(np.ones(4))
    loaded = xguard.load(path, latent=untouched)
    assert loaded.hash == borrowed.hash
    assert (untouched.shape == 1).all()
    first, second = (blocks.guard.forecast(2, model=m, seed=0) for m in (borrowed, loaded))
    np.testing.assert_array_equal(first.u, second.u)


def test_the_users_module_sees_the_datasets_own_layout(record):
    given = []

    class Pooled(nn.Module):
        def encode(self, fields):
            given.append(fields)
            return nn.functional.avg_pool2d(fields, 2)

        def decode(self, codes):
            return nn.functional.interpolate(codes, scale_factor=2)

    ds = xr.Dataset({"warm": record.air, "cold": -record.air[::-1].drop_vars("time")})
    ds = ds.transpose("time", "lon", "lat")  # and latitude descends
    model = ds.guard.fit("gaussian", latent=Pooled(), seed=0)
    ds.guard.forecast(1, model=model, members=1, seed=0)
    np.testing.assert_allclose(given[-1][0], [ds.warm[-1], ds.cold[-1]], atol=1e-3)


class TestTrained:
    OPTIONS = {"latent": Latent(2, 2, 8, 1), "architecture": Architecture(8, 1), "seed": 0}  # noqa: RUF012

    @pytest.fixture(scope="class", params=["gaussian", "diffusion", "interpolant"])
    @classmethod
    def latent(cls, request, record):
        land = (record.lat < 55) | (record.lon > 252)
        steps = {"autoencoder": 60} | ({} if request.param == "gaussian" else {"mean": 20})
        return record.where(land).guard.fit(request.param, steps=steps, **cls.OPTIONS)

    def test_an_analysis_is_about_as_good_as_on_the_grid(self, truth, record, model, latent):
        later = truth.sel(time="2003")
        obs = stations(later)
        options = {"error": 0.3, "seed": 0, "members": 16, "time": slice(None, "2003-01-12")}
        ours, grid = (record.guard.assimilate(obs, model=m, **options).air for m in (latent, model))
        assert ours[:, :, 0, 0].isnull().all()
        ours, grid = ours[..., 1:], grid[..., 1:]
        error = rms(ours.mean("realization") - later.air)
        assert error < 1.35 * rms(grid.mean("realization") - later.air)
        assert rms(ours.std("realization", ddof=1)) == pytest.approx(error, rel=0.25)

    def test_the_file_holds_all_of_it(self, record, latent, tmp_path):
        latent.save(tmp_path / "model")
        loaded = xguard.load(tmp_path / "model")
        assert "latent     2 x 3 x 4" in repr(loaded)
        first, second = (record.guard.forecast(2, model=m, seed=0) for m in (latent, loaded))
        np.testing.assert_array_equal(first.air, second.air)

    def test_training_resumes(self, record, tmp_path):
        options = self.OPTIONS | {"checkpoint": tmp_path / "run"}
        steps = {"autoencoder": 30, "mean": 30}
        first, again = (record.guard.fit("interpolant", steps=steps, **options) for _ in range(2))
        assert again.hash == first.hash


def test_an_autoencoder_learns_what_no_linear_one_can():
    centres = np.random.default_rng(0).uniform(0, 32, (3000, 1))
    bumps = line(np.exp(8 * (np.cos(2 * np.pi * (np.arange(32) - centres) / 32) - 1)))
    model = bumps.guard.fit("gaussian", latent=Latent(8, 1, 16), periodic="x", steps=300, seed=0)
    assert model.training["stages"]["autoencoder"]["relative_error"] < 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"latent": "vqgan"}, "encode and decode"),
        ({"latent": Latent(2, 3)}, "does not shrink"),
        ({"latent": True, "symmetries": xguard.Reflection("x")}, "mirror"),
    ],
)
def test_refusals(blocks, options, message):
    with pytest.raises(ValueError, match=message):
        blocks.guard.fit(steps=1, **options)

import numpy as np
import pytest
import torch
import xarray as xr
from scipy import signal
from systems import line, ring, rms

import xguard
from xguard.priors import gaps
from xguard.priors.covariance import Covariance
from xguard.priors.covariance_levels import Patches
from xguard.priors.frames import Frames
from xguard.training.data import TrainingData
from xguard.training.losses import masked

TINY = {"architecture": xguard.Architecture(8, 1, 3), "seed": 0}


def clouded(ds, share=0.4):
    return ds.where(np.random.default_rng(0).random(ds.to_dataarray()[0].shape) > share)


def test_holes_are_drawn_from_their_exact_conditional(system):
    rho, copies, root = 0.6, 3000, torch.tensor(np.linalg.cholesky(system.noise)).float()
    covariance = Covariance([Patches(torch.arange(8)[None], root[None])], torch.zeros(8))
    values = np.random.default_rng(0).standard_normal((3, 8)) / 2
    values[0, 1] = values[1, 1:4] = values[2, 6] = np.nan
    position = (4 * torch.arange(copies)[:, None] + torch.arange(3)).flatten()
    frames = Frames(torch.tensor(values).float().repeat(copies, 1), position, position, position)
    filled = gaps.GapFiller(ring(8), covariance, rho).fill(frames).values.view(copies, -1).numpy()

    joint = np.kron(rho ** abs(np.subtract.outer(range(3), range(3))), system.noise) / (1 - rho**2)
    seen = np.isfinite(values).ravel()
    gain = np.linalg.solve(joint[np.ix_(seen, seen)], joint[seen]).T
    np.testing.assert_allclose(filled.mean(0), gain @ values.ravel()[seen], atol=0.04)
    np.testing.assert_allclose(filled.var(0), np.diag(joint - gain @ joint[seen]), 0.1, 1e-6)


def test_a_prior_learned_under_clouds_fills_them(record):
    truth = record.copy(deep=True)
    truth.air[:, 0, 0], truth.air[:, 0, 1] = np.nan, 280
    cloudy, options = clouded(truth), {"time": "2002-06", "seed": 0}
    result = cloudy.guard.assimilate(**options).air
    best = cloudy.guard.assimilate(model=truth.guard.fit("gaussian"), **options).air
    seen = cloudy.air.sel(time="2002-06")
    assert (result == seen).sum() == 32 * seen.count()
    assert (result[..., 0, 1] == 280).all()
    assert result[..., 0, 0].isnull().all()
    errors = [
        float(((r.mean("realization") - truth.air) ** 2).mean()) ** 0.5 for r in (result, best)
    ]
    assert errors[0] < 1.5 * errors[1]
    assert 0.8 < float(result.var("realization").mean()) ** 0.5 / errors[0] < 1.35


def test_networks_train_under_clouds_on_what_was_seen(record, monkeypatch):
    batches, random = [], TrainingData.random
    monkeypatch.setattr(
        TrainingData, "random", lambda *a: batches.append(random(*a)) or batches[-1]
    )
    cloudy = clouded(record.isel(time=slice(200)))
    model = cloudy.guard.fit(steps={"mean": 4, "residual": 2, "joint": 2}, **TINY)
    windows, _, weights = batches[0]
    assert windows.isfinite().all()
    assert float((weights == 0).float().mean()) == pytest.approx(0.4, abs=0.03)
    assert float(masked(torch.ones_like(windows), weights).square().mean()) == pytest.approx(1)
    assert cloudy.guard.forecast(2, model=model).air.notnull().all()


@pytest.fixture(scope="module", params=["series", "field"])
def forced(request, system):
    """The ring, plus a response that fades over a few steps to a forcing `f`."""
    rng, free = np.random.default_rng(0), system.simulate(620)
    f = 10 + rng.standard_normal((620, 8 if request.param == "field" else 1))
    response = signal.lfilter([1], [1, -0.7], f - 10, axis=0) * np.linspace(1, 3, 8)
    forcing = line(f).u if request.param == "field" else line(f).u.isel(x=0, drop=True)
    return (free + response).assign(f=forcing.assign_attrs(units="m")), free


def test_a_forcing_steers_the_forecast(forced, tmp_path):
    ds, free = forced
    past, future = ds.isel(time=slice(600)), ds.isel(time=slice(600, None))
    past.guard.fit("gaussian", forcing="f").save(path := tmp_path / "model.safetensors")
    result = past.guard.forecast(20, model=path, forcing=future[["f"]], seed=0)
    unforced = free.isel(time=slice(600)).guard.forecast(20, seed=0)
    errors = [rms(r.u.mean("realization") - t.u) for r, t in ((result, ds), (unforced, free))]
    assert errors[0] < 1.15 * errors[1] < 0.7 * future.u.std()
    assert list(result) == ["u"]

    in_km = (future.f / 1000).assign_attrs(units="km").isel(time=slice(None, None, -1))
    xr.testing.assert_allclose(past.guard.forecast(20, forcing=in_km, seed=0), result, atol=1e-3)
    hindcast = ds.guard.forecast(20, start=[590, 599], model=path, seed=0).u
    np.testing.assert_allclose(hindcast.isel(forecast_reference_time=1), result.u, atol=1e-3)
    with pytest.raises(ValueError, match="'f' has no value at 600"):
        past.guard.forecast(20, model=path)
    with pytest.raises(ValueError, match="forced by 'f'"):
        past[["u"]].guard.forecast(1, model=path)


@pytest.mark.parametrize("operators", [None, {"u": lambda u: 1 * u}])
def test_observations_meet_the_forced_state(forced, operators, tmp_path):
    ds = forced[0]
    past, obs = ds.isel(time=slice(600)), ds.u[600:606, ::2]
    options = {"model": past.guard.fit("gaussian", forcing="f"), "forcing": ds[["f"]], "lag": 0}
    options |= {"error": 0.02, "operators": operators, "seed": 0}
    result = past.guard.assimilate(obs, **options)
    assert rms(result.u.mean("realization") - obs) < 0.02
    for days in (obs[:3], obs[3:]):
        cycled = past.guard.assimilate(days, restart=tmp_path / "restart.nc", **options)
    xr.testing.assert_allclose(cycled, result.isel(time=slice(3, None)), atol=1e-2)


@pytest.mark.parametrize("shape", [(6,), (6, 6)])
def test_a_forcing_that_has_no_linear_effect_reaches_the_networks(shape, tmp_path):
    rng = np.random.default_rng(0)
    f, u = rng.choice([-1.0, 1.0], 1206), rng.standard_normal((1206, *shape))
    for t in range(1, len(u)):
        u[t] = 0.95 * f[t] * u[t - 1] + 0.3 * u[t]
    dims = ("time", *"yx"[-len(shape) :])
    ds = xr.Dataset({"u": (dims, u), "f": ("time", f)}, {"time": np.arange(1206)})
    past = ds.isel(time=slice(1200))
    options = {"history": 1, "architecture": xguard.Architecture(8, 1), "seed": 0}
    past.guard.fit(steps={"mean": 600}, forcing="f", **options).save(path := tmp_path / "model")
    result = past.guard.forecast(2, model=path, forcing=ds[["f"]], members=16, seed=0)
    exact = np.multiply.outer(np.cumprod(0.95 * f[1200:1202]), u[1199])
    assert rms(result.u.mean("realization") - exact) < 0.4 * rms(exact)


def test_a_static_field_reaches_the_networks(record, tmp_path):
    ds = record.assign(orog=record.air.std("time") ** 3)
    models = [ds.guard.fit(steps={"mean": 2}, forcing=f, **TINY) for f in ((), "orog")]
    models[1].save(path := tmp_path / "model.safetensors")
    plain, told = (m.prior.correction.network.position for m in (models[0], xguard.load(path)))
    assert len(told) == len(plain) + 1
    assert np.corrcoef(told[-2].flatten(), ds.orog.sortby("lat").values.ravel())[0, 1] > 0.999
    with pytest.raises(ValueError, match="forcing= names 'height'"):
        ds.guard.fit(forcing="height")

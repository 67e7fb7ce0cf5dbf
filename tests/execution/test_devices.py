"""Every kind of call on a card, against the CPU: on a stand-in, and on CUDA where there is one."""

import subprocess
import sys
from contextlib import contextmanager

import dask
import numpy as np
import pytest
import torch
import xarray as xr
from card import CARD, card
from systems import rms, showers, stations, weather

import xguard
from xguard.api import fit
from xguard.execution import devices

QUICK = {"guidance": xguard.Guidance(gamma=1), "solver": xguard.Solver(steps=2, correctors=1)}
SMALL = {"steps": 12, "seed": 0, "architecture": xguard.Architecture(8, 1, 3)}
FITS = {
    "diffusion": {"symmetries": xguard.Reflection("lon")},
    "interpolant": {"kind": "interpolant"},
    "latent": {"latent": True},
}
RAIN = {"steps": 12, "seed": 0, "architecture": xguard.Architecture(4)}
NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=NO_CUDA)])
def on_a_card(request, monkeypatch):
    @contextmanager
    def stand_in():
        with monkeypatch.context() as patch, dask.config.set(scheduler="synchronous"), card():
            for module in (devices, fit):
                patch.setattr(module, "choose_device", lambda _: CARD)
            yield

    def run(call):
        if request.param == "cuda":
            return call(device="cuda")
        with stand_in():
            return call(device="cuda")

    return run


@pytest.fixture(scope="module")
def calls(truth, record, model, diffusion):
    obs = stations(truth.sel(time=slice("2002-09", "2003-01-04")))
    late = {"time": slice("2003-01-02", "2003-01-04"), "members": 10, "seed": 3, "model": model}
    new = obs.sel(time="2003")
    cloudy = truth.where((truth.time < truth.time[728]) | (truth.lon > 256))
    flame, eddies = xguard.datasets.ks(5), xguard.datasets.navier_stokes(2)
    latent = record.guard.fit(**SMALL, latent=True, device="cpu")
    members = record.isel(time=[-1]).expand_dims(realization=10)
    members = members.copy(data={"air": record.air.values[-10:, None]})
    own = xguard.Dynamics(lambda state: state.assign(air=state.air + state.rate), "1D")
    patchy = weather(16, shape=(12, 12))
    patchy = patchy.where(np.random.default_rng(0).random((16, 12, 12)) > 0.2)
    rain = showers(8, 10, 0).rain.assign_coords(time=range(10), y=range(24), x=range(24))
    rain, nowcaster = rain[0].to_dataset(), rain.guard.fit(**RAIN, device="cpu")
    square = {"operators": {"square": lambda air: air**2}}
    squares = xr.Dataset({"square": (new.tas.drop_attrs(deep=False) + 273.15) ** 2})

    def analysis(ds=record, seen=obs, **options):
        return lambda **k: ds.guard.assimilate(seen, **late | options, **k)

    def shipped(ds, spacing, **options):
        seen = ds.isel(time=slice(1, None)).where(np.arange(ds.sizes["x"]) % spacing == 0 * ds.x)
        return analysis(ds.isel(time=[0]), seen, time=None, model=None, error=0.1, **options)

    return {
        "forecast": lambda **k: record.guard.forecast(3, model=diffusion, seed=0, **k),
        "stations": analysis(),
        "unknown errors": analysis(seen=new),
        "gross error": analysis(seen=new + 40 * (new.station == new.station[0]), error=0.5),
        "cold start": analysis(record.where(False), new, model=diffusion),
        "background": analysis(cloudy),
        "gaps": analysis(cloudy, None),
        "function": analysis(seen=squares, error=300, **square),
        "enkf": analysis(method="enkf"),
        "dynamics": analysis(
            members.assign(rate=("realization", np.linspace(0, 1, 10))), new, model=own, error=0.3
        ),
        "ensemble": analysis(members, model=None, time=None, error=0.3),
        "kriging": analysis(patchy, None, model=patchy.guard.fit("gaussian"), time=None),
        "latent": analysis(model=latent),
        "chaotic": shipped(flame, 8),
        "interpolant": shipped(eddies, 16, members=2),
        "transport": shipped(xguard.datasets.kolmogorov(3), 16, members=6),
        "rain": analysis(
            rain.head(time=8), rain.rain[8:, ::4, ::4], model=nowcaster, time=None, error=0.1
        ),
        "hindcasts": lambda **k: record.guard.forecast(
            2, start=record.time[-9::3], model=diffusion, seed=0, **k
        ),
        "guard": analysis(model=diffusion, method=xguard.Guard(1, 2, **QUICK)),
        "amortised": analysis(model=diffusion, method=xguard.Amortised(2, 1, **QUICK)),
        "all-at-once": analysis(model=diffusion, method=xguard.AllAtOnce(**QUICK)),
    }


CALLS = [
    *("forecast", "stations", "unknown errors", "gross error", "cold start", "background", "gaps"),
    *("function", "enkf", "latent", "chaotic", "interpolant", "guard", "amortised", "all-at-once"),
    *("dynamics", "ensemble", "kriging", "transport", "rain", "hindcasts"),
]


def assert_close(found, expected):
    found, expected = (ds.to_dataarray() for ds in (found, expected))
    assert rms(found - expected) < 0.02 * rms(expected.std("realization"))


@pytest.mark.parametrize("name", CALLS)
def test_sampling_agrees_with_the_cpu(on_a_card, calls, name):
    assert_close(on_a_card(calls[name]), calls[name](device="cpu"))


@pytest.mark.parametrize("share", [0, 1], ids=["iterative", "direct on a card"])
def test_so_does_a_crowded_frame(on_a_card, calls, monkeypatch, share):
    monkeypatch.setattr("xguard.assimilation.linalg.DIRECT_LIMIT", 0)
    monkeypatch.setattr("xguard.grid.neighbourhoods.BLOCK", 4)
    monkeypatch.setattr("xguard.assimilation.localisation.TUNING_OBSERVATIONS", 4)
    monkeypatch.setattr("xguard.assimilation.linalg.MATRIX_SHARE", share)
    assert_close(on_a_card(calls["stations"]), calls["stations"](device="cpu"))


@pytest.mark.parametrize("name", FITS)
def test_training_returns_a_model_on_the_cpu(on_a_card, record, name, tmp_path):
    options = SMALL | FITS[name] | {"checkpoint": tmp_path / "checkpoint"}
    model = on_a_card(lambda **k: record.guard.fit(**options, **k))
    assert {tensor.device.type for tensor in model.prior.state_dict().values()} == {"cpu"}
    assert record.guard.forecast(2, model=model).air.notnull().all()


def test_a_model_of_rain_trains_on_a_card_too(on_a_card):
    record = showers(8, 10, 0)
    model = on_a_card(lambda **k: record.guard.fit(**RAIN, **k))
    assert model.prior.regime.carried
    assert record.guard.forecast(2, model=model, members=2).rain.min() >= 0


@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "torch.backends.fp32_precision = 'ieee'",
        "torch.backends.cudnn.conv.fp32_precision = 'tf32'",
    ],
)
def test_precise_convolutions_leave_the_users_settings_as_they_were(setting):
    """Each runs in a new process, since torch cannot undo all of these settings."""
    code = f"""
import torch
from xguard.execution.devices import precision
cudnn, card = torch.backends.cudnn, torch.device("cuda")
{setting}
cudnn.deterministic = cudnn.benchmark = True
def state():
    return cudnn.conv.fp32_precision, cudnn.fp32_precision, cudnn.deterministic, cudnn.benchmark
before = state()
with precision(card, rough=True):
    assert state() == before
with precision(card):
    with precision(card):
        pass
    assert state()[0] == "ieee" and state()[2:] == before[2:]
assert state() == before
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", ["ks", "navier_stokes"])
def test_tf32_is_used_only_where_it_is_lost_in_the_noise(name, monkeypatch):
    def in_tf32(values):
        return ((values.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)

    def rounding(fields, weight, *others):
        return torch.conv2d(in_tf32(fields), in_tf32(weight), *others)

    start = getattr(xguard.datasets, name)(2)
    exact = start.guard.forecast(1, members=8, seed=0).to_dataarray()
    monkeypatch.setattr(torch.nn.functional, "conv2d", rounding)
    rounded = start.guard.forecast(1, members=8, seed=0).to_dataarray()
    harmless = rms(rounded - exact) < 0.01 * rms(exact.std("realization"))
    assert xguard.load(start.xguard_model).prior.tolerates_tf32 == harmless


def test_the_stand_in_refuses_what_a_card_would():
    with card():
        there = torch.arange(3.0, device=CARD)
        assert (2 * there).tolist() == [0, 2, 4]
        for fault in (lambda: there + torch.ones(3), there.numpy, lambda: torch.ones(3)[there > 0]):
            with pytest.raises((RuntimeError, TypeError)):
                fault()

import signal
import time
from contextlib import contextmanager
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
import torch
import xarray as xr
from systems import line, rms

import xguard
from xguard.api import fit as fit_module
from xguard.grid.gridded import Gridded
from xguard.priors import frames
from xguard.priors.base import ABSENT
from xguard.priors.diffusion import window_levels
from xguard.training import record as record_module
from xguard.training import trainer
from xguard.training.calibration import weigh_correction
from xguard.training.data import TrainingData
from xguard.training.record import GriddedRecord
from xguard.training.settings import Budget
from xguard.training.stages import Stages

SMALL = xguard.Architecture(8, 1, 3)


def coupled_maps(count, seed=0):
    """A chaotic lattice of logistic maps, which no linear model predicts."""
    rng = np.random.default_rng(seed)
    u = np.empty((count, 8))
    u[0] = rng.random(8)
    for t in range(1, count):
        mapped = 3.95 * u[t - 1] * (1 - u[t - 1])
        u[t] = np.clip(
            0.95 * mapped + 0.05 * np.roll(mapped, 1) + 0.003 * rng.standard_normal(8), 0, 1
        )
    return line(u)


def test_the_mean_learns_nonlinear_dynamics_and_stays_calibrated():
    ds = coupled_maps(3200)
    train, options = ds.isel(time=slice(3000)), {"periodic": "x", "history": 1}
    starts = ds.isel(time=slice(3000, -1)).rename(time="trajectory").expand_dims(time=[0.0])
    errors = {}
    for kind in ("gaussian", "diffusion"):
        model = train.guard.fit(kind, steps=500, seed=0, **options)
        result = starts.isel(trajectory=slice(60)).guard.forecast(
            1, model=model, members=16, seed=0
        )
        errors[kind] = rms(result.u.mean("realization").squeeze() - ds.u.values[3001:3061])
        assert 0.6 < rms(result.u.std("realization")) / errors[kind] < 1.6
    assert errors["diffusion"] < 0.1 * errors["gaussian"]


def test_diffusion_learns_a_transition_with_two_branches():
    rng = np.random.default_rng(0)
    ds = line(rng.choice([-1.0, 1.0], (4000, 1)) + 0.1 * rng.standard_normal((4000, 4)))
    model = ds.guard.fit(
        steps={"residual": 900}, periodic="x", seed=0, architecture=xguard.Architecture(16, 2, 2)
    )
    branch = ds.guard.forecast(1, model=model, members=500, seed=0).u.mean(("time", "x"))
    assert 0.4 < (branch > 0).mean() < 0.6
    assert (abs(branch) < 0.5).mean() < 0.08  # a Gaussian puts 38% there
    seen = line(np.array([[0.8, np.nan, np.nan, np.nan]]), 4000)
    guided = ds.guard.assimilate(seen, model=model, error=0.5, members=500, seed=0)
    assert (guided.u.mean(("time", "x")) > 0.5).mean() > 0.85


@pytest.mark.parametrize("seed", range(3))
def test_the_denoiser_finds_two_branches_long_before_training_would_stall(seed):
    rng = np.random.default_rng(seed)
    jumps = rng.choice([-1.0, 1.0], (3000, 1)) * np.sin(2 * np.pi * np.arange(12) / 12)
    ds = line(jumps + 0.1 * rng.standard_normal(jumps.shape))
    model = ds.guard.fit(steps={"residual": 150}, periodic="x", seed=seed)
    assert model.training["stages"]["residual"]["relative_error"] < 0.93


def test_a_denoiser_that_feeds_on_extremes_cannot_run_away(system):
    model = system.untrained_diffusion()
    model.prior.residual.network.layers.last.bias.fill_(3)  # it pushes every value up, always
    result = system.simulate(8).guard.forecast(60, model=model, members=8, seed=0)
    assert ((result.u - system.offset) / system.scale).mean() < 5


def test_networks_that_gain_nothing_leave_the_gaussian_analysis(truth, record, model):
    untaught = record.guard.fit(steps={"mean": 60, "residual": 30}, seed=0)
    obs = truth.sel(time="2003").isel(lat=[1, 4], lon=[1, 5])
    gaussian, diffusion = (
        record.guard.assimilate(obs, model=m, error=0.2, lag=2, seed=0).air
        for m in (model, untaught)
    )
    assert rms(diffusion - gaussian) < 0.01 * rms(gaussian.std("realization"))


@pytest.mark.parametrize(("drift", "weights"), [(0.0, (1.0,)), (0.3, (0.0, 0.25))])
def test_a_correction_that_drifts_is_weighed_down(system, drift, weights):
    gridded = Gridded(system.simulate(600))
    prior = system.untrained_diffusion().prior
    record = GriddedRecord(gridded, gridded.grid, gridded.steps)
    bias = prior.correction.network.layers.last.bias.fill_(drift)
    weight = weigh_correction(prior, TrainingData(record, prior, torch.device("cpu"), 16))
    assert weight in weights
    assert bias.item() == pytest.approx(weight * drift)


def test_a_precise_mean_learns_to_damp_what_the_equation_damps():
    ds = xguard.datasets.ks(trajectories=48, seed=1)
    prior = ds.guard.fit(steps={"mean": 2000}, periodic="x", history=1, seed=0).prior
    phase = torch.zeros(1, 2)
    frames = prior.climatology.encode(torch.tensor(ds.u.values[:, :1]), phase)
    ripple = 1e-3 * torch.cos(2 * np.pi * 30 * torch.arange(256) / 256)  # gone within a frame
    assert rms(prior.mean(frames + ripple, phase) - prior.mean(frames, phase)) < 0.4 * rms(ripple)


def test_weights_that_only_overfit_are_not_kept():
    noise = line(np.random.default_rng(0).standard_normal((200, 8)))
    model = noise.guard.fit(steps=300, seed=0, history=1)
    curve = model.training["stages"]["mean"]["curve"]
    assert curve[-1][1] > curve[0][1] + 0.1
    history, prior = torch.randn(4, 1, 8), model.prior
    torch.testing.assert_close(prior.mean(history, torch.zeros(1, 2)), prior.base.dynamics(history))


def test_a_very_short_record_falls_back_on_the_gaussian_prior(record):
    prior = record.isel(time=slice(48)).guard.fit(steps=60, seed=0, architecture=SMALL).prior
    assert prior.levels == ()
    torch.testing.assert_close(prior.covariance.variance(), prior.base.covariance.variance())


def test_several_variables_and_trajectories_on_a_masked_channel():
    rng = np.random.default_rng(0)
    u = rng.uniform(-1, 1, (6, 60, 5, 7))
    v = np.roll(u, (1, 1), (1, 3)) ** 2 + 0.01 * rng.standard_normal(u.shape)
    dims = ("trajectory", "time", "y", "x")
    ds = xr.Dataset({"v": (dims, 1e4 * v), "u": (dims, u)}).where(lambda d: d.x + d.y > 0)
    model = ds.isel(trajectory=slice(5)).guard.fit(steps=500, periodic="x", seed=0)
    result = ds.isel(trajectory=5, time=slice(30)).guard.forecast(1, model=model, seed=0)
    miss = (result.v.mean("realization").squeeze() - ds.v[5, 30])[2:]
    assert rms(miss) < 0.5 * ds.v.std()  # no linear model gains anything
    assert result.v.isnull().sum() == 32


def test_held_out_blocks_are_whole_and_never_trained_on(record, model):
    gridded = Gridded(record)
    source = GriddedRecord(gridded, gridded.grid, gridded.steps)
    data = TrainingData(source, model.prior, torch.device("cpu"), 8)
    training, held_out = (
        set(data.training().position.tolist()),
        set(data.held_out.position.tolist()),
    )
    assert not training & held_out
    assert len(training) + len(held_out) == record.sizes["time"]
    assert len(data.held_out.ends(20)) > 0


def test_steps_and_seed_fix_the_model_and_leave_global_state_alone(record, diffusion):
    state = torch.get_rng_state()
    steps = {"mean": 30, "residual": 5, "joint": 60}
    again = record.guard.fit(steps=steps, seed=0, architecture=SMALL)
    assert again.hash == diffusion.hash
    assert {name: stage["steps"] for name, stage in again.training["stages"].items()} == steps
    assert record.guard.fit(steps=steps, seed=1, architecture=SMALL).hash != diffusion.hash
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("spent", "left"), [(0, 570), (100, 470), (900, 150)])
def test_a_budget_in_minutes_covers_the_whole_fit(spent, left):
    plan = SimpleNamespace(
        shares={}, budget=Budget(600), checkpoint=None, began=time.monotonic() - spent
    )
    assert Stages(plan, {}, None)._for_training() == pytest.approx(left, abs=5)


def test_a_budget_in_minutes_is_used(record):
    stages = record.guard.fit(minutes=0.01, architecture=SMALL).training["stages"]
    assert stages["mean"]["steps"] > 0
    assert sum(stage["seconds"] for stage in stages.values()) >= 0.15


def test_the_joint_network_is_trained_only_if_asked_for(record):
    model = record.guard.fit(steps=4, seed=0)
    assert list(model.training["stages"]) == ["mean", "residual"]
    with pytest.raises(ValueError, match=r"Architecture\(window=5\)"):
        record.guard.forecast(1, model=model, method="guard")
    asked = record.guard.fit(steps=20, seed=0, architecture=xguard.Architecture(window=5))
    assert asked.training["stages"]["joint"]["steps"] == 3


@pytest.mark.parametrize("steps", [{}, {"mean": 0}, {"mean": -1}, {"mean": 5, "window": 5}])
def test_steps_for_each_network_are_checked(record, steps):
    with pytest.raises(ValueError, match=r"^steps.*give"):
        record.guard.fit(steps=steps)


def test_a_network_that_stalls_does_not_pass_on_steps_of_its_own(monkeypatch):
    monkeypatch.setattr(trainer, "PATIENCE", 25)
    noise = line(np.random.default_rng(0).standard_normal((200, 8)))
    model = noise.guard.fit(steps={"mean": 500, "joint": 3}, seed=0, architecture=SMALL)
    assert [stage["steps"] for stage in model.training["stages"].values()] == [25, 0, 3]


def test_the_joint_network_meets_every_pattern_that_a_sampler_uses():
    levels = window_levels(np.random.default_rng(0), 20_000, 5)
    known, used = (levels < levels[:, -1:]).sum(1), (levels < ABSENT).sum(1)
    clean = {(c, n) for c, n in zip((levels == 0).sum(1), used, strict=True)}
    assert clean == {(c, n) for n in range(1, 6) for c in range(n)}
    assert ((levels[:, 0] > 0) & (levels[:, 0] == levels[:, 1]) & (known == 2) & (used == 5)).any()
    assert 0.5 < (levels == levels[:, :1]).all(1).mean() < 0.7


@pytest.mark.parametrize("stop_at", [45, 115])
def test_ctrl_c_keeps_the_best_model_and_the_run_resumes(tmp_path, monkeypatch, stop_at):
    ds, path = coupled_maps(600), tmp_path / "run.checkpoint"
    options = {"steps": 150, "periodic": "x", "architecture": SMALL}
    whole, handler = ds.guard.fit(seed=3, **options), signal.getsignal(signal.SIGINT)

    @contextmanager
    def impatient_user():
        steps = iter(range(1, 1000))
        yield lambda *_: next(steps) == stop_at and signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(fit_module, "training_bar", impatient_user)
        partial = ds.guard.fit(seed=3, checkpoint=path, **options)
    assert partial.training["interrupted"]
    assert sum(stage["steps"] for stage in partial.training["stages"].values()) == stop_at
    assert partial.training["stages"]["mean"]["relative_error"] < 1
    assert ds.guard.forecast(2, model=partial).u.notnull().all()
    assert signal.getsignal(signal.SIGINT) is handler

    resumed = ds.guard.fit(checkpoint=path, **options)
    for name, stage in whole.training["stages"].items():
        np.testing.assert_allclose(
            resumed.training["stages"][name]["curve"], stage["curve"], atol=0.01
        )
    with pytest.raises(ValueError, match="from a run with other data"):
        (ds + 1).guard.fit(checkpoint=path, **options)


def test_a_checkpoint_path_never_overwrites_another_file(tmp_path, record, model):
    model.save(path := tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="holds an xguard model, not an xguard checkpoint"):
        record.guard.fit(steps=5, seed=0, checkpoint=path)
    assert xguard.load(path).hash == model.hash


def test_a_record_larger_than_memory_is_streamed(monkeypatch):
    limit, asked, touched = 8000, [], set()
    for module in (frames, record_module):
        monkeypatch.setattr(module, "MEMORY_LIMIT", limit)
    monkeypatch.setattr("xguard.training.data.STEPS_PER_TURN", 2)

    def chunk(block_id):
        touched.add(block_id[0])
        return np.random.default_rng(block_id[0]).standard_normal((100, 16))

    def counting(self, blocks, read=GriddedRecord.read):
        asked.append((result := read(self, blocks)).values.numel())
        return result

    monkeypatch.setattr(GriddedRecord, "read", counting)
    values = da.map_blocks(chunk, chunks=((100,) * 50, 16), meta=np.empty((0, 0)))
    with dask.config.set(scheduler="synchronous"):
        line(values).guard.fit(steps=50, seed=0, architecture=SMALL)
    assert max(asked) <= limit == values.size / 10
    assert len(touched) == 50

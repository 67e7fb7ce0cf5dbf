import os
import platform
import subprocess
import sys
from itertools import product

import cloudpickle
import dask
import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from systems import stations

import xguard
from xguard.assimilation.coupled import Coupled
from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.assimilation.noise import INCREMENT, Noise, Purpose, mixed, stream_key
from xguard.assimilation.propagation import MemberExecutor, SampledForecast
from xguard.assimilation.state import State, Step
from xguard.execution import devices
from xguard.execution.devices import Turn, Weights
from xguard.execution.plan import Run
from xguard.trees import to_device

CALLS = ["forecast", "analysis", "background", "guard", "amortised", "all-at-once"]
CHUNKS = st.fixed_dictionaries({"realization": st.integers(1, 11), "time": st.integers(1, 8)})


def refuse(*_, **__):
    raise AssertionError("something was computed")


@pytest.fixture(scope="module")
def calls(truth, record, model, diffusion):
    obs, options = stations(truth.sel(time="2003")), {"members": 10, "seed": 3}
    late = {"time": slice("2003-01-03", "2003-01-09"), "model": model, **options}
    quick = {"guidance": xguard.Guidance(gamma=1), "solver": xguard.Solver(steps=2, correctors=1)}

    def paper(method):
        chosen = late | {"model": diffusion, "method": method, "error": 1}
        return lambda **k: record.guard.assimilate(obs, **chosen, **k)

    cloudy = truth.where((truth.time < truth.time[728]) | (truth.lon > 256))
    return {
        "forecast": lambda **k: record.guard.forecast(7, model=diffusion, **options, **k),
        "analysis": lambda **k: record.guard.assimilate(obs, lag=3, **late, **k),
        "background": lambda **k: cloudy.guard.assimilate(obs, **late, **k),
        "guard": paper(xguard.Guard(1, 2, **quick)),
        "amortised": paper(xguard.Amortised(2, 1, **quick)),
        "all-at-once": paper(xguard.AllAtOnce(**quick)),
    }


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=6)
@given(chunks=CHUNKS)
def test_chunks_do_not_change_the_result(calls, name, chunks):
    with dask.config.set(scheduler=refuse):
        lazy = calls[name](chunks=chunks)
    assert lazy.air.chunksizes["realization"][0] == min(chunks["realization"], 10)
    assert lazy.air.chunksizes["time"][0] == min(chunks["time"], 7)
    xr.testing.assert_allclose(lazy.compute(), calls[name](), atol=1e-3, rtol=0)


def test_a_pool_of_processes_gives_the_same_result(calls):
    lazy = calls["analysis"](chunks={"time": 4})
    found = lazy.compute(scheduler="processes", num_workers=1)
    xr.testing.assert_allclose(found, calls["analysis"](), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["forecast", "analysis"])
def test_batches_halve_when_memory_runs_out(calls, name, model, diffusion, monkeypatch):
    expected, sizes = calls[name](), []
    kind = type((diffusion if name == "forecast" else model).prior)
    method = "draw" if name == "forecast" else "mean"
    draw = getattr(kind, method)

    def cramped(prior, history, *arguments):
        frame = draw(prior, history, *arguments)  # so that noise has been used up
        if len(history) > 3:
            torch.empty(2**60, dtype=torch.uint8)  # This fails as a CPU's allocator really does.
        sizes.append(len(history))
        return frame

    monkeypatch.setattr(kind, method, cramped)
    xr.testing.assert_allclose(calls[name](), expected, atol=1e-3, rtol=0)
    assert set(sizes) == {2}


@pytest.mark.parametrize("name", ["guard", "amortised", "all-at-once"])
def test_so_do_those_of_the_papers_methods(calls, name, diffusion, monkeypatch):
    method = {"guard": xguard.Guard, "amortised": xguard.Amortised}.get(name, xguard.AllAtOnce)
    expected, sizes, advance = calls[name](), [], method.sample

    def cramped(method, prior, state, *arguments):
        sizes.append(len(state.history))
        if len(state.history) > 3:
            raise torch.OutOfMemoryError
        return advance(method, prior, state, *arguments)

    monkeypatch.setattr(method, "sample", cramped)
    xr.testing.assert_allclose(calls[name](), expected, atol=1e-3, rtol=0)
    assert [size for size in sizes if size > 3] == [10, 5]


def test_the_graph_holds_weights_and_observations_once(calls, diffusion):
    def size(**chunks):
        return len(cloudpickle.dumps(dict(calls["guard"](chunks=chunks).air.data.dask)))

    weights = len(cloudpickle.dumps(diffusion.prior))
    assert size(realization=1, time=7) - size(realization=10, time=7) < 0.2 * weights
    graph = calls["guard"](chunks={"realization": 1, "time": 2}).air.data.dask
    runs = [getattr(node, "value", node) for node in dict(graph).values()]
    numbers = np.concatenate([run.likelihoods.number for run in runs if isinstance(run, Run)])
    assert len(numbers) == len(set(numbers)) > 70


def test_a_guided_draw_does_not_wait_for_the_device():
    prior, meta = xguard.load("navier-stokes").prior, torch.device("meta")
    seen = Likelihood.of_elements(torch.arange(5), torch.zeros(1, 1024), torch.ones(1024))
    matrix, prior = ProjectedCovariance(seen, prior.covariance).matrix, Weights(prior, "").on(meta)
    observed = ProjectedCovariance(to_device(seen, meta), prior.covariance)
    observed.matrix = matrix.to(meta)  # formed once a step, from where the observations lie
    history, phase = torch.zeros(2, 1, 1024, device=meta), torch.zeros(1, 2, device=meta)
    draws = SampledForecast(
        history, phase, 0, Noise(0, [1, 2], meta), observed.likelihood, observed, True
    )
    assert MemberExecutor()(prior, draws).is_meta


@pytest.mark.parametrize("name", ["gaussian", "diffusion", "navier-stokes", "kolmogorov"])
def test_a_forecast_step_neither_leaves_the_device_nor_waits_for_it(model, diffusion, name):
    """Tensors on `meta` have no values, so reading one raises, as does mixing in one of the CPU."""
    prior = ({"gaussian": model, "diffusion": diffusion}.get(name) or xguard.load(name)).prior
    meta = torch.device("meta")
    prior, phase = Weights(prior, name).on(meta), torch.zeros(1, 2, device=meta)
    state = State(torch.zeros(3, prior.order, prior.geometry.size, device=meta))
    state = Coupled().advance(
        prior, state, [Step(0, phase, phase)], Noise(0, [1, 2, 3], meta), MemberExecutor()
    )
    assert state.frames[0].is_meta
    assert state.frames[0].shape == (3, prior.geometry.size)


def test_a_dask_backed_record_gives_a_lazy_result(record, truth, model):
    lazy = record.chunk(time=100).guard.forecast(3, seed=0)
    assert lazy.air.chunks
    xr.testing.assert_equal(lazy.compute(), record.guard.forecast(3, seed=0))
    cloudy = truth.isel(time=slice(-5, None)).where(truth.lon > 256)
    filled = (ds.guard.assimilate(model=model, seed=0) for ds in (cloudy.chunk(time=2), cloudy))
    xr.testing.assert_equal(*filled)


@pytest.mark.parametrize("ensemble", [False, True])
@given(st.lists(st.sampled_from([0, 0.3, 1]), min_size=1, max_size=12), CHUNKS)
def test_the_start_is_read_and_found_only_by_the_tasks(record, model, ensemble, hidden, chunks):
    ds, rng = record.isel(time=slice(-len(hidden), None)), np.random.default_rng(0)
    ds = ds.where(ds.air.copy(data=rng.random(ds.air.shape)) >= xr.DataArray(hidden, dims="time"))
    ds = ds + xr.DataArray(np.arange(4, dtype="f"), dims="number") if ensemble else ds
    options = {"model": model, "members": 4, "seed": 0}
    with dask.config.set(scheduler=refuse):
        lazy = ds.chunk(time=5).guard.forecast(3, chunks=chunks, **options)
    xr.testing.assert_allclose(lazy.compute(), ds.guard.forecast(3, **options), atol=1e-3, rtol=0)


def test_an_analysis_after_a_lazy_record_reads_nothing(record, truth, model):
    obs, options = (
        stations(truth.sel(time=slice("2003-01-04", "2003-01-08"))),
        {"model": model, "seed": 0},
    )
    holed = record.where((record.time < record.time[-2]) | (record.lon > 256))
    with dask.config.set(scheduler=refuse):
        lazy = holed.chunk(time=100).guard.assimilate(obs, **options)
    expected = holed.guard.assimilate(obs, **options)
    xr.testing.assert_allclose(lazy.compute(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("values", "expected"), [(100, 1), (10**6, 2)])
def test_small_tasks_use_one_thread_and_leave_the_count_alone(values, expected):
    torch.set_num_threads(2)
    try:
        with devices.sampling_on(Turn("cpu", values)):
            assert torch.get_num_threads() == expected
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the C library is not glibc")
def test_a_worker_reuses_its_pages_while_it_samples_and_only_then():
    code = """
import contextlib, resource, numpy
from xguard.execution.allocator import reusing_memory
for context in (reusing_memory, contextlib.nullcontext):
    with context():
        before = resource.getrusage(0).ru_minflt
        for _ in range(100):
            numpy.ones(2**21)  # A smaller one might fit a gap that the imports left in the heap.
        print(resource.getrusage(0).ru_minflt - before)
"""
    worker = os.environ | {"MALLOC_TRIM_THRESHOLD_": "65536"}
    during, after = map(
        int, subprocess.check_output([sys.executable, "-c", code], env=worker).split()
    )
    assert during < after / 10


def test_lazy_results_chain_without_computing_and_sample_once(calls, caplog):
    with dask.config.set(scheduler=refuse):
        analysis = calls["analysis"](chunks={"time": 4})
        forecast = analysis.guard.forecast(3, seed=0, chunks={"realization": 5})
    with caplog.at_level("DEBUG", "xguard"):
        caplog.clear()
        analysis, forecast = dask.compute(analysis, forecast)
    assert len(caplog.records) == 2 + 2
    xr.testing.assert_allclose(forecast, analysis.guard.forecast(3, seed=0), atol=1e-3)

    def holed(ds):
        return ds.where((ds.lon > 256) | (ds.time < ds.time[-1])).guard.forecast(2, seed=0)

    xr.testing.assert_allclose(holed(calls["analysis"](chunks="auto")), holed(analysis), atol=1e-3)


def test_only_the_requested_part_is_sampled_and_the_task_picks_the_device(calls, monkeypatch):
    requests = []
    monkeypatch.setattr(
        devices, "choose_device", lambda r: requests.append(r) or torch.device("cpu")
    )
    lazy = calls["forecast"](chunks={"realization": 2, "time": 2}, device="cuda")
    assert requests == []
    lazy.air[3, :3].compute()
    assert requests == ["cuda", "cuda"]


def test_a_member_does_not_depend_on_the_ensemble_size(record, model):
    small, large = (record.guard.forecast(4, model=model, members=n, seed=1) for n in (2, 9))
    xr.testing.assert_allclose(small, large.isel(realization=[0, 1]))


@pytest.mark.parametrize(
    "method", [None, xguard.Guard(2, 2, xguard.Guidance(gamma=1), xguard.Solver(steps=2))]
)
@given(chunks=CHUNKS, together=st.integers(1, 5))
def test_trajectories_in_one_task_are_those_of_separate_calls(system, method, chunks, together):
    cases = xr.concat([system.simulate(6, seed) for seed in range(5)], "trajectory")
    cases = cases.assign_coords(trajectory=[9, 3, 4, 1, 7])
    cases.u[2, -1] = np.nan  # it starts earlier than the rest, and so runs apart
    options = {"model": system.model(), "method": method, "members": 3, "seed": 0}
    whole = cases.guard.forecast(3, chunks=chunks | {"trajectory": together}, **options).compute()
    for label in cases.trajectory.values:
        alone = cases.sel(trajectory=[label]).guard.forecast(3, **options)
        xr.testing.assert_allclose(whole.sel(trajectory=[label]), alone, rtol=1e-4)


def test_forecasts_of_many_trajectories_share_tasks(system, monkeypatch):
    tasks = []
    monkeypatch.setattr(devices, "choose_device", lambda r: tasks.append(r) or torch.device("cpu"))
    cases = xr.concat([system.simulate(6, seed) for seed in range(5)], "trajectory")
    cases.guard.forecast(3, model=system.model(), members=2)
    assert len(tasks) == 1


@pytest.mark.parametrize("options", [{}, {"feedback": True}, {"restart": "cycle.nc"}])
def test_an_analysis_is_sampled_once(calls, options, caplog, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with caplog.at_level("INFO", "xguard"):
        calls["analysis"](**options)
    assert len(caplog.records) == 1


def test_a_drawn_seed_is_recorded(record, model):
    first, second = (record.guard.forecast(1, model=model) for _ in range(2))
    assert not first.equals(second)
    xr.testing.assert_identical(
        first, record.guard.forecast(1, model=model, seed=first.xguard_seed)
    )


def test_noise_differs_with_every_part_of_its_key():
    def draw(seed=1, trajectory=0, member=0, time=5, purpose=Purpose.TRANSITION):
        noise = Noise(seed, [stream_key(trajectory, member)], torch.device("cpu"))
        return noise.at(time, purpose)(20_000)[0].numpy()

    changes = [{}, {"seed": 1 + 2**32}, {"trajectory": 1}, {"member": 1}, {"time": 6}, {"time": -5}]
    streams = [draw(**change) for change in (*changes, {"purpose": Purpose.START})]
    np.testing.assert_allclose(np.cov(streams), np.eye(len(streams)), atol=0.04)
    np.testing.assert_array_equal(draw(), streams[0])


def test_the_hash_gives_the_published_outputs_of_splitmix64():
    states = 1234567 + INCREMENT * np.arange(1, 4)
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert mixed(states.copy()).view(np.uint64).tolist() == expected
    assert mixed(torch.tensor(states)).numpy().view(np.uint64).tolist() == expected


def test_each_members_noise_is_one_stream_whatever_the_others_are():
    normal = Noise(7, [2**64 - 1, 3], torch.device("cpu"), [0, 2]).at(-5, Purpose.UPDATE)
    alone = Noise(7, [3], torch.device("cpu")).at(-3, Purpose.UPDATE)
    drawn = torch.cat([normal(4), normal(0), normal(6), normal(3)], 1)
    np.testing.assert_allclose(drawn[1], alone(13)[0], atol=1e-6)


def test_noise_is_normal_and_white_also_across_members_and_times():
    noise = Noise(0, range(64), torch.device("cpu"))
    values = torch.stack([noise.at(time, Purpose.TRANSITION)(256) for time in range(64)]).numpy()
    assert stats.kstest(values.ravel(), "norm").pvalue > 0.01
    assert stats.kurtosis(values, None) == pytest.approx(0, abs=0.02)
    for axis, power in product(range(3), (1, 2)):
        pair = [(own**power).ravel() for own in (values, np.roll(values, 1, axis))]
        assert abs(np.corrcoef(pair)[0, 1]) < 0.004


def test_guidance_works_inside_inference_mode(calls):
    with torch.inference_mode(), dask.config.set(scheduler="synchronous"):
        inside = calls["guard"]()
    xr.testing.assert_allclose(inside, calls["guard"]())

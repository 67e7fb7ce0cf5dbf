"""On a real cluster of worker processes, on loopback."""

import logging
import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from types import SimpleNamespace

import dask
import pytest
import torch
import xarray as xr
from distributed import Client, LocalCluster, get_task_stream
from systems import stations

import xguard
from xguard.cli import main
from xguard.execution import progress
from xguard.execution.cluster import WORTH_SENDING

CHUNKS = {"realization": 5, "time": 3}


@pytest.fixture(scope="module")
def cluster():
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture(scope="module")
def calls(truth, record, diffusion):
    obs, options = stations(truth.sel(time="2003")), {"members": 10, "seed": 3, "model": diffusion}
    period = slice("2003-01-01", "2003-01-12")
    return {
        "forecast": lambda **k: record.guard.forecast(12, **options, **k),
        "analysis": lambda **k: record.guard.assimilate(obs, time=period, **options, **k),
    }


def assert_as_alone(result, call):
    with dask.config.set(scheduler="synchronous"):
        xr.testing.assert_allclose(result, call(), atol=1e-3, rtol=0)


def workers_of(stream, task):
    return [entry["worker"] for entry in stream.data if task in str(entry["key"])]


def test_a_forecast_uses_every_worker_and_says_so(client, calls, capsys):
    result = calls["forecast"]()
    assert "cpu of worker 0, cpu of worker 1" in capsys.readouterr().err
    assert_as_alone(result, calls["forecast"])
    assert set(client.run(torch.get_num_threads).values()) == {1}


def test_the_members_of_a_users_model_run_on_every_worker(client, truth, record, tmp_path):
    def step(state):
        (tmp_path / str(os.getpid())).touch()
        return state.assign(air=0.9 * state.air + 0.1 * state.air.mean("lon"))

    obs = stations(truth.sel(time=slice("2003-01-01", "2003-01-03")))
    options = {
        "model": xguard.Dynamics(step),
        "start_error": 1,
        "error": 0.3,
        "members": 10,
        "seed": 0,
    }
    call = partial(record.isel(time=[-2, -1]).guard.assimilate, obs, **options)
    result = call(chunks={"realization": 5}).compute()
    assert len(list(tmp_path.iterdir())) == 2
    assert_as_alone(result, call)


def test_a_worker_keeps_to_its_share_after_another_library_took_every_core(client):
    def threads():
        from xguard.execution.devices import Turn, sampling_on

        torch.set_num_threads(2)
        with sampling_on(Turn("cpu", 10**6)):
            count = torch.get_num_threads()
        torch.set_num_threads(1)
        return count

    assert client.submit(threads).result() == 1


def test_the_members_of_an_analysis_are_propagated_on_other_workers(client, calls):
    with get_task_stream() as stream:
        result = calls["analysis"](chunks=CHUNKS).compute()
    assert len(workers_of(stream, "help")) == 12  # Draws that need no network are not sent.
    assert len({*workers_of(stream, "help"), *workers_of(stream, "sample_block")}) == 2
    assert_as_alone(result, calls["analysis"])


@pytest.mark.parametrize(("seconds", "helped"), [(0, True), (1000, False)])
def test_by_default_only_slow_work_is_sent(client, calls, seconds, helped):
    def worth(seconds):
        from xguard.execution import cluster

        cluster.WORTH_SENDING = seconds

    client.run(worth, seconds)
    try:
        with get_task_stream() as stream:
            result = calls["analysis"]()
    finally:
        client.run(worth, WORTH_SENDING)
    assert len(workers_of(stream, "help")) == 12 * helped
    assert_as_alone(result, calls["analysis"])


def test_progress_counts_the_blocks(client, calls, monkeypatch, tmp_path):
    counted = []

    def bar(total, **_):
        return nullcontext(SimpleNamespace(update=lambda: counted.append(total)))

    monkeypatch.setattr(progress, "tqdm", bar)
    result = calls["forecast"](chunks=CHUNKS, store=tmp_path / "out").compute()
    assert counted == [8] * 8
    monkeypatch.undo()
    assert_as_alone(result, calls["forecast"])


def test_nothing_is_sampled_twice(client, calls, tmp_path):
    def log_to(path):
        logging.getLogger("xguard").addHandler(logging.FileHandler(path))
        logging.getLogger("xguard").setLevel("DEBUG")

    client.run(log_to, tmp_path / "log")
    lazy = calls["forecast"](chunks=CHUNKS)
    xr.merge([lazy, lazy.guard.stats()]).to_zarr(tmp_path / "both", zarr_format=2)
    assert (tmp_path / "log").read_text().count("sampled steps") == 8
    calls["analysis"](feedback=True)
    assert (tmp_path / "log").read_text().count("sampled steps") == 9


def test_the_command_takes_an_address(cluster, record, tmp_path, capsys):
    record.to_netcdf(grid := tmp_path / "grid.nc")
    output, address = tmp_path / "out.nc", cluster.scheduler_address
    main(["forecast", str(grid), "--lead", "2", "-o", str(output), "--scheduler", address])
    assert "of worker" in capsys.readouterr().err
    assert xr.load_dataset(output).air.notnull().all()


def test_analyses_that_take_turns_do_not_deadlock(client, system):
    """With two threads, as on any GPU worker, a task holds a lock that helpers need too."""
    truth = xr.concat([system.simulate(8, seed) for seed in range(3)], "trajectory")
    options = {"model": system.model(), "error": 0.2, "members": 8, "seed": 0}

    def call(**more):
        return truth.isel(time=slice(4)).guard.assimilate(truth.u[:, 4:, ::3], **options, **more)

    def with_threads(count):
        torch.get_num_threads = (lambda: count) if count > 1 else torch._C.get_num_threads

    client.run(with_threads, 2)
    try:
        result = client.compute(call(chunks={"realization": 4})).result(timeout=120)
    finally:
        client.run(with_threads, 1)
    assert_as_alone(result, call)


@pytest.mark.parametrize("role", ["coordinator", "helper"])
def test_an_analysis_survives_the_death_of_each_role(client, calls, role, tmp_path):
    def dying(mark):
        from xguard.execution import cluster

        def die_once():
            with suppress(FileExistsError):
                mark.touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)

        def watched(name, function):
            def call(*arguments, **options):
                counts[name] += 1
                if role == name and counts[name] > 2:
                    die_once()
                return function(*arguments, **options)

            return call

        counts = Counter()
        cluster.ClusterExecutor._shared = watched("coordinator", cluster.ClusterExecutor._shared)
        cluster._Whole.work = property(
            watched("helper", lambda self: vars(self)["work"]),
            lambda self, work: vars(self).update(work=work),
        )

    client.run(dying, tmp_path / "died")
    result = client.compute(calls["analysis"](chunks=CHUNKS)).result(timeout=180)
    assert (tmp_path / "died").exists()
    assert_as_alone(result, calls["analysis"])


def test_a_forecast_survives_the_death_of_a_worker(client, calls):
    pids, lazy = client.run(os.getpid), calls["forecast"](chunks={"realization": 5, "time": 1})

    def busy():
        held = client.has_what().items()
        return [w for w, keys in held if "sample" in str(keys) or "getitem" in str(keys)]

    with ThreadPoolExecutor() as pool:
        running = pool.submit(lazy.compute)
        while not (held := busy()):
            assert not running.done()
            time.sleep(0.002)
        os.kill(pids[held[0]], signal.SIGKILL)
        assert not running.done()
        assert_as_alone(running.result(300).copy(), calls["forecast"])

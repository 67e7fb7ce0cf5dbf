"""On a real cluster of worker processes, on loopback."""

import logging
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import dask
import pytest
import torch
import xarray as xr
from distributed import Client, LocalCluster, get_task_stream
from systems import stations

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
    assert len(workers_of(stream, "help")) == 2 * 12  # the means and the draws of each step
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
    assert len(workers_of(stream, "help")) == 2 * 12 * helped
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


@pytest.mark.parametrize("name", ["forecast", "analysis"])
def test_a_worker_killed_in_mid_run_changes_nothing(client, calls, name):
    pids, lazy = client.run(os.getpid), calls[name](chunks={"realization": 5, "time": 1})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(lazy.compute)
        while not (
            held := [
                w
                for w, keys in client.has_what().items()
                if "sample" in str(keys) or "getitem" in str(keys)
            ]
        ):
            assert not running.done()
            time.sleep(0.002)
        os.kill(pids[held[0]], signal.SIGKILL)
        assert not running.done()
        assert_as_alone(running.result(300).copy(), calls[name])

import subprocess
import sys
import time

import dask
import numpy as np
import pytest
import xarray as xr
from systems import stations

import xguard
from xguard.execution import zarr_writer

CHUNKS = {"realization": 4, "time": 3}


@pytest.fixture(scope="module")
def calls(truth, record, model, system):
    obs, options = stations(truth.sel(time="2003")), {"members": 8, "model": model}
    obs.tas[0, 2] += 25
    cases = xr.concat([system.simulate(12, seed) for seed in range(3)], "trajectory")
    turned = record.air.transpose("time", "lon", "lat")
    winters = truth.where(truth.time.dt.month == 1, drop=True)
    cloudy = winters.where((winters.lon > 252) | (winters.time.dt.day % 5 > 0))
    seasonal = winters.guard.fit("gaussian")
    hindcast = {"model": system.model(), "members": 5, "start": [5, 8]}
    return {
        "forecast": lambda **k: turned.guard.forecast(10, **options, **k),
        "analysis": lambda **k: record.guard.assimilate(
            obs, time=slice("2003-01-01", "2003-01-10"), **options, **k
        ),
        "hindcasts": lambda **k: cases.guard.forecast(7, **hindcast, **k),
        "seasons": lambda **k: cloudy.guard.assimilate(model=seasonal, members=8, **k),
    }


def blocks_counted(monkeypatch, most=10**6):
    """The list of blocks sampled. The run is cut short once it has so many."""
    sampled, sample = [], zarr_writer.sample_block.__dict__.get("real", zarr_writer.sample_block)

    def counted(*arguments):
        if len(sampled) == most:
            raise KeyboardInterrupt
        sampled.append(arguments[-1])
        return sample(*arguments)

    counted.real = sample
    monkeypatch.setattr(zarr_writer, "sample_block", counted)
    return sampled


@pytest.fixture(autouse=True)
def one_task_at_a_time():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.mark.parametrize("name", ["forecast", "analysis", "hindcasts", "seasons"])
def test_a_run_that_is_cut_short_resumes_to_the_same_ensemble(calls, name, tmp_path, monkeypatch):
    path, everything = tmp_path / "cut.zarr", blocks_counted(monkeypatch)
    whole = calls[name](seed=1, chunks=CHUNKS, store=tmp_path / "whole.zarr")
    xr.testing.assert_identical(whole.compute(), calls[name](seed=1, chunks=CHUNKS).compute())

    blocks_counted(monkeypatch, most=2)
    with pytest.raises(KeyboardInterrupt):
        calls[name](seed=1, chunks=CHUNKS, store=path)
    assert not path.exists()
    rest = blocks_counted(monkeypatch)
    resumed = calls[name](store=path)  # the seed and the chunks are remembered
    assert len(rest) == len(everything) - 2
    xr.testing.assert_identical(resumed, whole)
    assert sorted(p.name for p in tmp_path.glob("*.zarr*")) == ["cut.zarr", "whole.zarr"]
    opened = xr.open_zarr(path)
    xr.testing.assert_equal(opened.air if name == "forecast" else opened, whole)


def test_rejections_before_the_cut_are_counted(calls, tmp_path, monkeypatch, capsys):
    blocks_counted(monkeypatch, most=2)
    with pytest.raises(KeyboardInterrupt):
        calls["analysis"](seed=1, chunks=CHUNKS, store=tmp_path / "out")
    blocks_counted(monkeypatch)
    calls["analysis"](store=tmp_path / "out")
    assert "1 far from the ensemble" in capsys.readouterr().err


def test_a_finished_run_is_only_reopened(calls, tmp_path, monkeypatch):
    first = calls["forecast"](store=tmp_path / "out")
    blocks_counted(monkeypatch, most=0)
    xr.testing.assert_identical(calls["forecast"](store=tmp_path / "out"), first)
    assert first.guard.forecast(1).sizes["realization"] == 8


@pytest.mark.parametrize("finished", [True, False])
def test_another_runs_output_is_replaced_only_if_asked(system, tmp_path, monkeypatch, finished):
    ds, path = system.simulate(12), tmp_path / "out"
    obs = ds.u[8:, ::3] + 0.1
    options = {"model": system.model(), "seed": 0, "error": 1, "store": path, "chunks": 2}
    blocks_counted(monkeypatch, most=100 if finished else 1)
    with pytest.raises(KeyboardInterrupt) if not finished else xr.set_options():
        ds.isel(time=slice(8)).guard.assimilate(obs, **options)
    blocks_counted(monkeypatch)
    for start, other, change, differs in [
        (ds, obs, {"seed": 1}, "seed"),
        (ds, obs, {"lag": 0}, "method"),
        (ds, obs, {"error": 2}, "errors"),
        (ds, obs, {"members": 9}, "members"),
        (ds, obs + 0.1, {}, "observations"),
        (ds + 0.1, obs, {}, "start"),
    ]:
        with pytest.raises(FileExistsError, match=f"differs in its '{differs}'.*overwrite=True"):
            start.isel(time=slice(8)).guard.assimilate(other, **options | change)
    replaced = ds.guard.forecast(2, model=system.model(), store=path, overwrite=True)
    np.testing.assert_array_equal(xr.open_zarr(path).time, [12, 13])
    assert replaced.u.notnull().all()


def test_a_store_never_replaces_an_input(system, tmp_path):
    options, path = {"model": system.model(), "seed": 0}, tmp_path / "out"
    first = system.simulate(8).guard.forecast(3, store=path, **options)
    expected, opened = first.compute(), xr.open_zarr(path)
    (tmp_path / "link").symlink_to(path)
    for start in (first, expected, opened, xr.load_dataset(path, engine="zarr"), opened.u + 0):
        for target in (path, tmp_path / "link"):
            with pytest.raises(FileExistsError, match="which this call also uses"):
                start.guard.forecast(2, store=target, overwrite=True, **options)
    obs = opened.u.isel(realization=0, drop=True)
    with pytest.raises(FileExistsError, match="which this call also uses"):
        system.simulate(8).guard.assimilate([obs], store=path, overwrite=True, **options)
    xr.testing.assert_equal(xr.open_zarr(path), expected)


def test_a_second_job_on_one_store_is_refused_and_harms_nothing(calls, tmp_path, monkeypatch):
    path, sample, refusals = tmp_path / "out", zarr_writer.sample_block, []

    def requeued(*arguments):
        with pytest.raises(BlockingIOError, match="Another job") as refusal:
            calls["forecast"](seed=1, chunks=CHUNKS, store=path, overwrite=True)
        refusals.append(refusal)
        return sample(*arguments)

    monkeypatch.setattr(zarr_writer, "sample_block", requeued)
    result = calls["forecast"](seed=1, chunks=CHUNKS, store=path)
    assert len(refusals) == 8
    xr.testing.assert_identical(result, calls["forecast"](seed=1, chunks=CHUNKS))
    assert [file.name for file in tmp_path.glob("*out*")] == ["out"]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_zarr_3_goes_in_and_a_store_comes_out(record, model, tmp_path):
    ds = record.isel(time=slice(-9, None)).assign(orog=record.lat * record.lon)
    ds.to_zarr(tmp_path / "record", zarr_format=3)
    options = {"model": model, "seed": 0, "members": 2}
    xr.open_zarr(tmp_path / "record").guard.forecast(2, store=tmp_path / "out", **options)
    xr.testing.assert_allclose(xr.open_zarr(tmp_path / "out"), ds.guard.forecast(2, **options))


def test_the_users_files_are_never_replaced(calls, record, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FileExistsError, match="not a Zarr store"):
            calls["forecast"](store=path, overwrite=True)
    record.to_zarr(tmp_path / "record", consolidated=False)
    with pytest.raises(FileExistsError, match="another run"):
        calls["forecast"](store=tmp_path / "record")
    with pytest.raises(ValueError, match="give a path"):
        calls["forecast"](store="s3://bucket/out.zarr")
    with pytest.raises(ValueError, match="Leave chunks= and store= out"):
        calls["analysis"](store=tmp_path / "out", feedback=True)


def test_a_process_that_is_killed_resumes(system, tmp_path):
    system.simulate(8).to_netcdf(grid := tmp_path / "grid.nc")
    system.model().save(model := tmp_path / "model")
    output = tmp_path / "out.zarr"
    arguments = [
        grid,
        "--model",
        model,
        "--lead",
        600,
        "--chunks",
        "time=4",
        "--seed",
        0,
        "-o",
        output,
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "xguard", "forecast", *map(str, arguments)]
    ) as run:
        while not list(tmp_path.glob("*/progress/*.safetensors")) and run.poll() is None:
            time.sleep(0.01)
        run.kill()
    assert not output.exists()
    ds, options = xr.load_dataset(grid), {"model": model, "seed": 0}
    resumed = xguard.forecast(ds, 600, store=output, **options)
    xr.testing.assert_identical(resumed, xguard.forecast(ds, 600, **options))

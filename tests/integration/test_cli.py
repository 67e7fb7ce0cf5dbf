import subprocess
import sys

import pytest
import xarray as xr
from systems import stations

import xguard
from xguard.cli import main
from xguard.training.stages import Stages


@pytest.fixture
def files(truth, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for year in ("2001", "2002"):
        truth.sel(time=year).to_netcdf(f"{year}.nc")
    truth.assign(other=-truth.air).to_netcdf("all.nc")
    stations(truth.isel(time=slice(-31, -25))).to_netcdf("obs.nc")
    model.save("prior")
    return tmp_path


def run(command):
    main(command.split())


def failure(command, capsys):
    with pytest.raises(SystemExit) as stop:
        run(command)
    return stop.value.code, capsys.readouterr().err


def test_fit_takes_several_files_or_part_of_one(files, model, capsys):
    run("fit 2002.nc 2001.nc --kind gaussian -o joined")
    run("fit all.nc --variables air --period 2001 2002 --kind gaussian -o part")
    assert xguard.load("joined").hash == xguard.load("part").hash == model.hash
    run("info part")
    assert repr(model) in capsys.readouterr().out


def test_an_interrupted_fit_writes_no_model_and_resumes(files, monkeypatch, capsys):
    train, command = Stages.train, "fit 2001.nc --steps 20 --kind interpolant -o net"

    def interrupted(self, *arguments):
        train(self, *arguments)
        self.interrupted = True

    with monkeypatch.context() as patch:
        patch.setattr(Stages, "train", interrupted)
        assert failure(command, capsys)[0] == 130
    assert [path.name for path in files.glob("net*")] == ["net.checkpoint"]
    run(command)
    assert [path.name for path in files.glob("net*")] == ["net"]
    assert xguard.load("net").training["stages"]["drift"]["steps"] == 10


@pytest.mark.parametrize("output", ["out.nc", "out.zarr"])
def test_commands_give_what_the_calls_give(files, record, output, capsys):
    shared, options = f"--model prior --seed 2 --members 8 -o {output}", {"seed": 2, "members": 8}
    run(f"assimilate 2002.nc --obs obs.nc --match air=tas --error 0.3 --lag 0 --bias none {shared}")
    expected = record.guard.assimilate("obs.nc", model="prior", error=0.3, lag=0, **options)
    xr.testing.assert_allclose(xr.load_dataset(output), expected)

    hindcasts = f"forecast 2002.nc --lead 2D --start 2002-03-01 2002-04-01 --chunks time=1 {shared}"
    code, message = failure(hindcasts, capsys)
    assert code == 1
    assert "overwrite" in message
    run(f"{hindcasts} --overwrite --scheduler synchronous")
    expected = record.guard.forecast(
        2, start=["2002-03-01", "2002-04-01"], model="prior", **options
    )
    xr.testing.assert_allclose(xr.load_dataset(output), expected)
    assert [path.name for path in files.glob("*out*")] == [output]
    run(f"info {output}")
    assert "xguard_seed" in capsys.readouterr().out


def test_a_cycle(files, record):
    for day in ("2003-01-01", "2003-01-02"):
        shared = "--model prior --seed 0 --error 0.3 --restart cycle.nc"
        run(f"assimilate 2002.nc --obs obs.nc --time {day} {day} {shared} -o {day}.nc")
    options = {"model": "prior", "seed": 0, "error": 0.3, "lag": 0}
    expected = record.guard.assimilate("obs.nc", time=slice("2003-01-01", day), **options)
    xr.testing.assert_allclose(xr.load_dataset(f"{day}.nc"), expected.isel(time=[1]), atol=0.05)


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("forecast absent.nc --lead 1 -o out.nc", 1, "There is no absent.nc"),
        ("forecast 2002.nc --lead 1 -o 2001.nc", 1, "--overwrite"),
        ("forecast 2002.nc --lead 1 -o out.csv", 1, "a .nc file"),
        ("forecast 2002.nc --lead soon -o out.nc", 1, "soon"),
        ("forecast 2002.nc --lead 1 --model ks -o out.nc", 1, "model"),
        ("forecast 2002.nc --lead 1 --scheduler slurm -o out.nc", 1, "scheduler file"),
        ("forecast 2002.nc --lead 1 --variables tas -o out.nc", 1, "the grid has 'air'"),
        ("forecast prior --lead 1 -o out.nc", 1, "prior"),
        ("forecast 2002.nc -o out.nc", 2, "--lead"),
        ("assimilate 2002.nc --match air -o out.nc", 2, "NAME=VALUE"),
        ("info obs.csv", 1, "no model file"),
    ],
)
def test_errors_are_plain(files, command, code, message, capsys):
    found, text = failure(command, capsys)
    assert found == code
    assert message in text
    assert not list(files.glob("*out*"))


def test_a_cycle_advances_only_once_its_output_is_written(files, monkeypatch, capsys):
    command = (
        "assimilate 2002.nc --obs obs.nc --model prior --restart cycle.nc --time {0} {0} -o {0}.nc"
    )
    run(command.format("2003-01-01"))
    before = (files / "cycle.nc").read_bytes()

    def full_disk(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("xguard.commands._write_netcdf", full_disk)
        assert failure(command.format("2003-01-02"), capsys)[0] == 1
    assert (files / "cycle.nc").read_bytes() == before
    run(command.format("2003-01-02"))
    assert (files / "cycle.nc").read_bytes() != before
    assert not list(files.glob(".*"))


@pytest.mark.parametrize(
    "command",
    [
        "forecast 2002.nc --lead 1 -o ./2002.nc",
        "forecast 2001.nc 2002.nc --lead 1 -o link.nc",
        "assimilate 2002.nc --obs obs.nc -o obs.nc",
        "assimilate 2002.nc --obs obs.nc --restart new.nc -o new.nc",
        "fit 2002.nc --kind gaussian -o 2002.nc",
        "verify 2001.nc 2002.nc -o 2002.nc",
    ],
)
def test_no_output_replaces_an_input(files, command, capsys):
    (files / "link.nc").hardlink_to("2002.nc")
    before = {path: path.read_bytes() for path in files.iterdir()}
    assert "which this call also uses" in failure(f"{command} --overwrite", capsys)[1]
    assert {path: path.read_bytes() for path in files.iterdir()} == before


def test_another_process_continues_a_result_of_the_default_model(files, monkeypatch):
    monkeypatch.undo()  # Both processes then use the same cache folder.
    grid, today, tomorrow = (str(files / name) for name in ("2002.nc", "today.nc", "tomorrow.nc"))
    main(["forecast", grid, "--lead", "2", "-o", today])
    command = [sys.executable, "-m", "xguard", "forecast", today, "--lead", "1", "-o", tomorrow]
    subprocess.run(command, check=True)
    assert len({xr.load_dataset(path).xguard_model_hash for path in (today, tomorrow)}) == 1


def test_stations_alone_are_written_and_scored(files, truth):
    truth[["lat", "lon"]].to_netcdf("cells.nc")
    run("assimilate cells.nc --obs obs.nc --seed 0 -o kriged.nc")
    expected = truth[["lat", "lon"]].guard.assimilate("obs.nc", seed=0)
    xr.testing.assert_allclose(xr.load_dataset("kriged.nc"), expected)
    run("verify kriged.nc obs.nc --thresholds 273.15K -o scores.nc")
    assert xr.load_dataset("scores.nc").tas_threshold == 0

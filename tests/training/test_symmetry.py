import numpy as np
import pytest
import torch
import xarray as xr
from systems import line

import xguard
from xguard import Reflection
from xguard.grid.gridded import Gridded
from xguard.training.data import TrainingData
from xguard.training.record import GriddedRecord


def test_mirrored_windows_are_exact_images_in_the_records_units(record):
    ds = record.assign(wind=record.air.roll(time=5) - 280)
    gridded, prior = Gridded(ds), ds.guard.fit("gaussian").prior
    climatology = prior.climatology
    source = GriddedRecord(gridded, gridded.grid, gridded.steps)
    data = TrainingData(
        source, prior, torch.device("cpu"), 64, [Reflection("lon", "wind").on(gridded)]
    )
    windows, phase, _ = data.random(64, 3, 0, np.random.default_rng(0))
    first_phase = phase - torch.tensor([2 / 365.2425, 0])
    firsts = climatology.decode(windows[:, 0], first_phase).numpy()

    image = ds.assign(wind=-ds.wind).assign_coords(lon=ds.lon.values[::-1])
    plain, mirrored = (
        np.abs(firsts[:, None] - Gridded(part).states(gridded.steps, 0)).max(2).min(1) < 1e-3
        for part in (ds, image)
    )
    assert (plain != mirrored).all()
    assert 20 < mirrored.sum() < 44


def test_the_networks_train_on_the_image_and_are_judged_on_the_record():
    """The record only moves right, so its image misleads them, and they must not be kept."""
    rng = np.random.default_rng(0)
    first = rng.uniform(-1, 1, (400, 1, 8))
    second = np.roll(first, 1, 2) + 0.1 * rng.standard_normal(first.shape)
    ds = xr.Dataset({"u": (("trajectory", "time", "x"), np.hstack([first, second]))})
    options = {"steps": {"mean": 100}, "periodic": "x", "history": 1, "seed": 0}

    def stage(symmetries):
        small = xguard.Architecture(16, 1, 2)
        model = ds.guard.fit(symmetries=symmetries, architecture=small, **options)
        report = model.training["stages"]["mean"]
        return report["curve"][-1][1] - report["curve"][0][1], report["relative_error"]

    (plain, _), (misled, kept) = stage(()), stage(Reflection("x"))
    assert plain < 0.2 < 1 < misled
    assert kept == 1


@pytest.mark.parametrize(
    ("symmetry", "message"),
    [
        (Reflection("time"), "dimension among 'lat', 'lon'"),
        (Reflection("lon", odd="u"), "variables among 'air'"),
        (Reflection("lon", odd="air"), "lacks a symmetry that was declared"),
        (Reflection("lat"), "lacks a symmetry that was declared"),
        ("lon", "an xguard.Reflection"),
    ],
)
def test_a_symmetry_that_the_record_cannot_have_is_refused(record, symmetry, message):
    with pytest.raises(ValueError, match=message):
        record.guard.fit(steps=1, symmetries=symmetry)


def test_the_image_must_lie_on_the_grid_and_in_the_domain():
    ds = line(np.random.default_rng(0).standard_normal((100, 6)))
    with pytest.raises(ValueError, match="not spaced alike"):
        ds.assign_coords(x=ds.x**2).guard.fit(steps=1, symmetries=Reflection("x"))
    with pytest.raises(ValueError, match="lacks a symmetry"):
        ds.where(ds.x > 0).guard.fit(steps=1, symmetries=Reflection("x"))


def test_a_checkpoint_knows_its_symmetries(tmp_path):
    ds = line(np.random.default_rng(0).standard_normal((100, 6)))
    options = {
        "steps": 4,
        "checkpoint": tmp_path / "run",
        "architecture": xguard.Architecture(4, 1),
    }
    ds.guard.fit(symmetries=Reflection("x"), **options)
    with pytest.raises(ValueError, match="other symmetries"):
        ds.guard.fit(symmetries=Reflection("x", odd="u"), **options)

import numpy as np
import pytest
import torch
import xarray as xr
from systems import line, rms

import xguard
from xguard import Reflection
from xguard.labels.gridded import Gridded
from xguard.labels.record import GriddedRecord
from xguard.priors.feed import Feed


def test_mirrored_windows_are_exact_images_in_the_records_units(record):
    ds = record.assign(wind=record.air.roll(time=5) - 280)
    gridded, climatology = Gridded(ds), ds.guard.fit("gaussian").prior.climatology
    source = GriddedRecord(gridded, gridded.grid, gridded.steps)
    feed = Feed(
        source, climatology, torch.device("cpu"), 64, [Reflection("lon", "wind").on(gridded)]
    )
    windows, phase = feed.random(64, 3, 0, np.random.default_rng(0))
    first_phase = phase - torch.tensor([2 / 365.2425, 0])
    firsts = climatology.decode(windows[:, 0], first_phase).numpy()

    image = ds.assign(wind=-ds.wind).assign_coords(lon=ds.lon.values[::-1])
    plain, mirrored = (
        np.abs(firsts[:, None] - Gridded(part).states(gridded.steps, 0)).max(2).min(1) < 1e-3
        for part in (ds, image)
    )
    assert (plain != mirrored).all()
    assert 20 < mirrored.sum() < 44


def test_a_reflection_teaches_what_the_record_never_shows():
    """The record's even cells never fall below -0.8. Their images, the odd cells, do."""
    rng = np.random.default_rng(0)
    first = rng.standard_normal((400, 1, 8))
    first[..., ::2] = np.abs(first[..., ::2]) - 0.8
    dims = ("trajectory", "time", "x")
    ds = xr.Dataset({"u": (dims, np.hstack([first, np.cos(2 * first)]))})
    unseen = ds.isel(trajectory=slice(350, None)).assign_coords(x=np.arange(8)[::-1])

    def error(symmetries):
        model = ds.isel(trajectory=slice(350)).guard.fit(
            steps={"mean": 200},
            history=1,
            seed=0,
            symmetries=symmetries,
            architecture=xguard.Architecture(16, 2, 2),
        )
        result = unseen.isel(time=[0]).guard.forecast(1, model=model, seed=0)
        return rms(result.u.mean("realization").values - unseen.u.values[:, 1:])

    assert error(Reflection("x")) < 0.8 * error(())


@pytest.mark.parametrize(
    ("symmetry", "message"),
    [
        (Reflection("time"), "dimension among 'lat', 'lon'"),
        (Reflection("lon", odd="u"), "variables among 'air'"),
        (Reflection("lon", odd="air"), "lacks a symmetry that was declared"),
        (Reflection("lat"), "lacks a symmetry that was declared"),
        ("lon", "one or more xguard.Reflection"),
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

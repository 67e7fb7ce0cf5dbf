import json
import os
import pickle
import shutil

import pytest
import safetensors
import safetensors.torch
import torch
import xarray as xr

import xguard
from xguard import catalogue


@pytest.fixture(params=["model", "diffusion"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def saved(tmp_path, record):
    record.guard.fit("gaussian", history=3).save(path := tmp_path / "prior.safetensors")
    return path


def test_a_loaded_model_gives_the_same_samples_and_the_same_file(either, record, tmp_path):
    either.save(first := tmp_path / "first.safetensors")
    loaded = xguard.load(first)
    loaded.save(second := tmp_path / "new folder" / "second.safetensors")
    assert first.read_bytes() == second.read_bytes()
    assert loaded.hash == either.hash == pickle.loads(pickle.dumps(loaded)).hash
    xr.testing.assert_equal(*(record.guard.forecast(3, model=m, seed=0) for m in (either, first)))
    assert loaded.signature.variables == {"air": "K"}
    assert loaded.signature.period == ("2001-01-01", "2002-12-31")
    assert "lat (6 from 42.5 to 55) x lon (8 from 250 to 267.5)" in repr(loaded)
    assert "1 day" in repr(loaded)


def test_a_failed_save_leaves_the_old_file(saved, diffusion, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        diffusion.save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("kept", [0, 0.0001, 0.05, 0.999])
def test_a_truncated_file_is_refused(saved, kept):
    contents = saved.read_bytes()
    saved.write_bytes(contents[: int(kept * len(contents))])
    with pytest.raises(ValueError, match=r"prior.safetensors .* is truncated.*again"):
        xguard.load(saved)


def test_a_changed_byte_is_noticed(saved):
    contents = bytearray(saved.read_bytes())
    contents[-500] ^= 1
    saved.write_bytes(contents)
    with pytest.raises(ValueError, match="checksum"):
        xguard.load(saved)


def test_other_files_are_refused_and_never_unpickled(tmp_path):
    torch.save({"weight": torch.ones(2)}, path := tmp_path / "weights")
    with pytest.raises(ValueError, match="not an xguard model"):
        xguard.load(path)
    safetensors.torch.save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="other tensors"):
        xguard.load(path)
    with pytest.raises(FileNotFoundError, match="shipped name: 'burgers', 'kolmogorov', 'ks'"):
        xguard.load("sk")


def test_a_newer_format_asks_for_an_upgrade(saved):
    with safetensors.safe_open(saved, "pt") as file:
        envelope = json.loads(file.metadata()["xguard"])
    assert envelope["version"] == 5
    safetensors.torch.save_file({}, saved, {"xguard": json.dumps(envelope | {"version": 99})})
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        xguard.load(saved)


def test_a_result_names_its_model_and_is_never_refitted(record, saved, model, cache):
    def as_in_a_new_process():
        catalogue._alive.clear()
        catalogue._recent.clear()

    unsaved = record.guard.forecast(2, members=2)
    assert xguard.load(unsaved.attrs["xguard_model"]).hash == unsaved.attrs["xguard_model_hash"]
    assert unsaved.air.guard.forecast(1).xguard_model_hash == unsaved.xguard_model_hash
    from_file = record.guard.forecast(2, members=2, model=saved)

    as_in_a_new_process()
    assert from_file.guard.forecast(1).xguard_model_hash == from_file.xguard_model_hash
    as_in_a_new_process()
    unsaved = unsaved.assign_attrs(xguard_model="sha256:" + unsaved.xguard_model_hash)
    assert unsaved.guard.forecast(1).xguard_model == unsaved.xguard_model
    as_in_a_new_process()
    shutil.rmtree(cache)
    with pytest.raises(FileNotFoundError, match="pass model="):
        unsaved.guard.forecast(1)
    model.save(saved)
    with pytest.raises(ValueError, match="now holds"):
        from_file.guard.forecast(1)

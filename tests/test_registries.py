"""A new prior, network, update or reader is one registered definition, and works at once."""

from importlib import import_module

import numpy as np
import pandas as pd
import pytest
import torch

import xguard
from xguard.assimilation.filter import UPDATES, Filter
from xguard.assimilation.propagation import SampledForecast
from xguard.model import Model
from xguard.nn.network import NETWORKS, Network
from xguard.observations.io.readers import READERS
from xguard.priors.base import PRIORS
from xguard.priors.gaussian import GaussianPrior


@pytest.fixture(autouse=True)
def _as_they_were():
    registries = PRIORS, NETWORKS, UPDATES, READERS
    before = [dict(registry) for registry in registries]
    yield
    for registry, entries in zip(registries, before, strict=True):
        for name in set(registry) - set(entries):
            del registry._entries[name]


class Persistence(GaussianPrior):
    kind = "persistence"

    def draw(self, history, phase, normal, conditioner=None):
        return history[:, -1]

    def lasting_error(self, phase, normal):
        return None


def test_a_file_in_the_package_is_found_without_being_named(tmp_path, monkeypatch):
    (package := tmp_path / "parts").mkdir()
    (package / "__init__.py").write_text(
        "from xguard.registry import Registry\nPARTS = Registry('parts')"
    )
    (package / "new.py").write_text("from parts import PARTS\nPARTS.register('a', 'b')(len)")
    monkeypatch.syspath_prepend(tmp_path)
    parts = import_module("parts").PARTS
    assert dict(parts) == {"a": len, "b": len}
    with pytest.raises(ValueError, match="already has"):
        parts.register("a")(sum)


def test_a_new_prior_is_fitted_saved_and_loaded(record, tmp_path):
    PRIORS.register("persistence")(Persistence)
    record.guard.fit("persistence").save(path := tmp_path / "model.safetensors")
    result = record.guard.forecast(1, model=path, members=2)
    assert result.xguard_prior == "persistence"
    assert abs(result.air - record.air[-1].variable).max() < 0.2  # The season has moved on a day.
    del PRIORS._entries["persistence"]
    with pytest.raises(ValueError, match="kind 'persistence'"):
        xguard.load(path)


def test_priors_with_other_dynamics_have_another_hash(model, tmp_path):
    class Damped(GaussianPrior):
        def mean(self, history, phase):
            return super().mean(history, phase) / 2

    other = Model(Damped.on_base(model.prior), model.signature, {})
    assert other.checksum == model.checksum == model.hash != other.hash
    with pytest.raises(ValueError, match="Register that class"):
        other.save(tmp_path / "model.safetensors")


def test_autoencoders_with_other_code_have_another_hash(record, tmp_path):
    class Pooling(torch.nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.gain = gain

        def encode(self, fields):
            return torch.nn.functional.avg_pool2d(fields, 2)

        def decode(self, codes):
            return self.gain * torch.nn.functional.interpolate(codes, scale_factor=2)

    fitted = record.guard.fit("gaussian", latent=Pooling(1.0))
    fitted.save(path := tmp_path / "model.safetensors")
    same, other = (xguard.load(path, latent=Pooling(gain)) for gain in (1.0, 1.001))
    assert fitted.hash == same.hash != other.hash
    options = {"members": 2, "seed": 0, "store": tmp_path / "out.zarr"}
    record.guard.forecast(1, model=same, **options)
    with pytest.raises(FileExistsError, match="'code'"):
        record.guard.forecast(1, model=other, **options)


def test_a_new_network_is_trained_saved_and_loaded(record, tmp_path):
    @NETWORKS.register("pointwise")
    class Pointwise(Network):
        def __init__(self, inputs, outputs, *others, **size):
            super().__init__(inputs, outputs, *others, **size)
            self.last = torch.nn.Conv2d(inputs, outputs, 1, bias=False)
            torch.nn.init.zeros_(self.last.weight)

        def forward(self, fields, conditions):
            return self.last(fields)

    model = record.guard.fit(steps=12, architecture=xguard.Architecture(network="pointwise"))
    model.save(path := tmp_path / "model.safetensors")
    loaded = xguard.load(path)
    assert isinstance(loaded.prior.correction.network.layers, Pointwise)
    assert loaded.hash == model.hash


def test_a_new_update_is_a_method(system):
    @UPDATES.register("free")
    class Free(Filter):
        def update(self, prior, state, step, noise, executor):
            return state, executor(
                prior, SampledForecast(state.history, step.phase, step.time, noise)
            )

    truth, model = system.simulate(8), system.model()
    record, obs = truth.isel(time=slice(5)), truth.isel(time=slice(5, None))
    result = record.guard.assimilate(obs, model=model, method="free", error=0.1, seed=0)
    assert result.xguard_method == "free"
    np.testing.assert_array_equal(result.u, record.guard.forecast(3, model=model, seed=0).u)


def test_a_new_reader_takes_its_files(tmp_path):
    READERS.register(".json")(pd.read_json)
    (path := tmp_path / "obs.JSON").write_text('[{"date": "2014-01-31", "x": 2, "tas": 1.5}]')
    table = xguard.read_observations(path)
    assert (table.tas.item(), table.time.dt.day.item()) == (1.5, 31)

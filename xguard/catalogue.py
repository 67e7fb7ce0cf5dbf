"""Find a model by name, path, URL or hash."""

import os
import threading
from collections import OrderedDict
from functools import cache
from pathlib import Path
from weakref import WeakValueDictionary

import xarray as xr
from torch import nn

from xguard.arguments import listed
from xguard.cache import find_kept, is_url, keep, retrieve
from xguard.dynamics import Dynamics
from xguard.model import Model

SHIPPED = Path(__file__).parent / "shipped"
HASH_PREFIX = "sha256:"
RECENT_BYTES = 2**30

# A result can name a model that was never saved. Recent ones stay in memory for the next call, and
# the cache folder holds them for other processes.
_alive: WeakValueDictionary[str, Model] = WeakValueDictionary()
_recent: OrderedDict[str, Model] = OrderedDict()
_lock = threading.Lock()

ModelLike = Model | str | os.PathLike[str]


def load(
    source: str | os.PathLike[str],
    *,
    known_hash: str | None = None,
    latent: nn.Module | None = None,
    dynamics: Dynamics | None = None,
) -> Model:
    """Open a model: a path, a shipped name such as "ks", or a URL with the file's `known_hash`.

    `load(result.attrs["xguard_model"])` gives the model behind a result, even one never saved.
    A model that was fitted with your own autoencoder needs one of the same build as `latent`, and
    one that corrects your own forecast model needs that as `dynamics`.
    """
    text = os.fspath(source)
    shipped = sorted(path.stem for path in SHIPPED.glob("*.safetensors"))
    if isinstance(source, str) and text in shipped:
        return _shipped(text)
    if text.startswith(HASH_PREFIX):
        digest = text.removeprefix(HASH_PREFIX)
        if model := _alive.get(digest):
            return model
        if kept := find_kept(digest):
            model = Model.read(kept)
            model.source = None  # The cache is no lasting home, so results go on naming the hash.
            return model
        raise FileNotFoundError(
            f"The model {text[:19]}... was never saved, and is not in this user's cache. Pass "
            "model=. To take such a model to another machine, call "
            "xguard.load(result.attrs['xguard_model']).save(path) on the one that fitted it."
        )
    path = retrieve(text, known_hash) if is_url(text) else Path(text).expanduser().absolute()
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no model file {path}. Give the path of one, or a shipped name: "
            f"{listed(shipped)}."
        )
    return Model.read(path, dynamics or latent)


@cache
def _shipped(name: str) -> Model:
    model = Model.read(SHIPPED / f"{name}.safetensors")
    model.source = name
    return model


def reference(model: Model) -> str:
    """Return the text by which a result names `model`, and `load` finds it again."""
    with _lock:
        _alive[model.hash] = _recent[model.hash] = model
        _recent.move_to_end(model.hash)
        while len(_recent) > 1 and sum(map(_bytes, _recent.values())) > RECENT_BYTES:
            _recent.popitem(last=False)
    if model.source is None and not model.prior.code and not find_kept(model.hash):
        keep(model.hash, model.write)
    return model.source or HASH_PREFIX + model.hash


def _bytes(model: Model) -> int:
    return sum(buffer.nbytes for buffer in model.prior.buffers())


def resolve(model: ModelLike | None, data: xr.Dataset | xr.DataArray) -> Model | None:
    """Return the model given, else the one that `data` names in its attributes, else None."""
    if model is not None:
        return model if isinstance(model, Model) else load(model)
    holders = [data, *(data.data_vars.values() if isinstance(data, xr.Dataset) else ())]
    attrs = next((h.attrs for h in holders if "xguard_model" in h.attrs), None)
    if attrs is None:
        return None
    name, expected = str(attrs["xguard_model"]), attrs.get("xguard_model_hash")
    if expected and (found := _alive.get(expected)):
        return found
    try:
        found = load(name)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"The data name their model in the attribute 'xguard_model', so pass model= if it has "
            f"moved. {error}"
        ) from error
    if expected and found.hash != expected:
        raise ValueError(
            f"The data were made with the model {expected[:12]}, but {name!r} now holds "
            f"{found.hash[:12]}. Pass model= to say which to use."
        )
    return found

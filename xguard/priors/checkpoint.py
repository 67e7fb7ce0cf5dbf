"""The state of unfinished training, in the same safe format as a model."""

from pathlib import Path
from typing import Any

from torch import Tensor

from xguard.priors import storage


def write_checkpoint(path: Path, identity: dict[str, Any], states: dict[str, Any]) -> None:
    """`identity` names the run; `states` is any nest of dicts, lists, numbers and tensors."""
    tensors: dict[str, Tensor] = {}

    def pack(node: Any) -> Any:
        if isinstance(node, Tensor):
            name = str(len(tensors))
            tensors[name] = node
            return {"tensor": name}
        if isinstance(node, dict):
            return {key: pack(value) for key, value in node.items()}
        return [pack(item) for item in node] if isinstance(node, list | tuple) else node

    storage.write(path, "checkpoint", {"identity": identity, "states": pack(states)}, tensors)


def read_checkpoint(path: Path, identity: dict[str, Any]) -> dict[str, Any]:
    """The states that were written, provided that they belong to this run."""
    header, tensors = storage.read(path, "checkpoint")
    theirs = header["identity"]
    if differing := [key for key in identity | theirs if identity.get(key) != theirs.get(key)]:
        raise ValueError(
            f"The checkpoint {path} is from a run with other {' and '.join(differing)}. Repeat "
            "that run's call, or give a new checkpoint= path."
        )

    def unpack(node: Any) -> Any:
        if isinstance(node, dict):
            if "tensor" in node:
                return tensors[node["tensor"]]
            return {key: unpack(value) for key, value in node.items()}
        return [unpack(item) for item in node] if isinstance(node, list) else node

    return unpack(header["states"])


def checkpoint_seed(path: Path) -> int:
    """The seed of the run that wrote `path`."""
    return storage.read(path, "checkpoint")[0]["identity"]["seed"]

"""Files of tensors: safetensors, with one JSON header that carries a version and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from xguard.files import replacing

VERSIONS = {"model": 5, "checkpoint": 4, "progress": 2, "history": 1}

Header = dict[str, Any]
"""JSON values that a file holds beside its tensors."""


def digest(header: Header, tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the contents, whatever file they are in."""
    total = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        total.update(tensor.detach().cpu().contiguous().numpy().tobytes())
    return total.hexdigest()


def write(path: Path, form: str, header: Header, tensors: Mapping[str, Tensor]) -> None:
    """Write a file of one of the forms in VERSIONS."""
    envelope = {
        "format": form,
        "version": VERSIONS[form],
        "sha256": digest(header, tensors),
        "header": header,
    }
    copies = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    contents = safetensors.torch.save(copies, {"xguard": json.dumps(envelope, sort_keys=True)})
    with replacing(path) as draft:
        draft.write_bytes(contents)


def read(path: Path, form: str) -> tuple[Header, dict[str, Tensor]]:
    """Read a file of this `form`, and refuse one that is damaged, newer or of another form."""
    remedy = "Copy or download it again, or fit anew."
    try:
        with safetensors.safe_open(path, "pt") as file:
            envelope = json.loads((file.metadata() or {}).get("xguard", "{}"))
            # Tensors are cloned, so that none stays mapped to a file that may be overwritten.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{path} ({path.stat().st_size} bytes) is truncated, or is not an xguard {form}: "
            f"{error}. {remedy}"
        ) from error
    if envelope.get("format") != form:
        found = f"an xguard {envelope['format']}" if "format" in envelope else "other tensors"
        raise ValueError(f"{path} holds {found}, not an xguard {form}. Give the path of a {form}.")
    if envelope["version"] > VERSIONS[form]:
        raise ValueError(
            f"{path} has {form} format {envelope['version']}, and this xguard reads up to "
            f"{VERSIONS[form]}. Upgrade xarray-guard."
        )
    if digest(envelope["header"], tensors) != envelope["sha256"]:
        raise ValueError(f"{path} is damaged: its contents do not match its checksum. {remedy}")
    return envelope["header"], tensors


def section(tensors: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    """Select the tensors under `name.`, without that prefix."""
    prefix = f"{name}."
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

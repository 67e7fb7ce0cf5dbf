"""Model files and checkpoints: safetensors, with one JSON header that carries a version."""

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from xguard.priors.autoregression import Autoregression
from xguard.priors.climatology import Climatology
from xguard.priors.covariance import Covariance, Patches
from xguard.priors.diffusion import Architecture, DiffusionPrior
from xguard.priors.gaussian import GaussianPrior
from xguard.priors.geometry import Geometry
from xguard.priors.prior import Prior
from xguard.priors.response import Response

VERSIONS = {"model": 1, "checkpoint": 1}
Header = dict[str, Any]


def digest(header: Header, tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 of the contents, whatever file they are in."""
    total = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        total.update(tensor.detach().cpu().contiguous().numpy().tobytes())
    return total.hexdigest()


def write(path: Path, form: str, header: Header, tensors: Mapping[str, Tensor]) -> None:
    """Write atomically: `path` holds either its old contents or all of the new."""
    envelope = {
        "format": form,
        "version": VERSIONS[form],
        "sha256": digest(header, tensors),
        "header": header,
    }
    copies = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    contents = safetensors.torch.save(copies, {"xguard": json.dumps(envelope, sort_keys=True)})
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    try:
        with partial.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path, form: str) -> tuple[Header, dict[str, Tensor]]:
    remedy = "Copy or download it again, or fit anew."
    try:
        with safetensors.safe_open(path, "pt") as file:
            envelope = json.loads((file.metadata() or {}).get("xguard", "{}"))
            # Cloned, so that nothing stays mapped to a file that may be overwritten.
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


def describe(prior: Prior) -> Header:
    """What `rebuild` needs beside the prior's `state_dict`."""
    base = prior.base if isinstance(prior, DiffusionPrior) else prior
    header: Header = {
        "kind": prior.kind,
        "shape": prior.geometry.shape,
        "periodic": prior.geometry.periodic,
        "memory": base.memory,
    }
    if isinstance(prior, DiffusionPrior):
        header["architecture"] = asdict(prior.architecture)
        header["coarse_shape"] = prior.band.coarse
        header["levels"] = prior.levels
    return header


def rebuild(header: Header, tensors: Mapping[str, Tensor]) -> Prior:
    if header["kind"] == "gaussian":
        return rebuild_gaussian(header, tensors)
    base = rebuild_gaussian(header, section(tensors, "base"))
    with torch.random.fork_rng(devices=[]):  # the first weights must not disturb the user's stream
        prior = DiffusionPrior(base, Architecture(**header["architecture"]), header["coarse_shape"])
    prior.set_covariance(_covariance(section(tensors, "covariance")))
    prior.levels = tuple(header["levels"])
    prior.load_state_dict(tensors)
    return prior.requires_grad_(False)


def section(tensors: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    """The tensors under `name.`, without that prefix."""
    prefix = f"{name}."
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def rebuild_gaussian(header: Header, tensors: Mapping[str, Tensor]) -> GaussianPrior:
    geometry = Geometry(header["shape"], header["periodic"], **section(tensors, "geometry"))
    climate = section(tensors, "climatology")
    response = Response(**forced) if (forced := section(climate, "response")) else None
    return GaussianPrior(
        geometry,
        Climatology(climate["cycle"], climate["deviation"], climate.get("bounds"), response),
        Autoregression(geometry, **section(tensors, "dynamics")),
        _covariance(section(tensors, "covariance")),
        tensors["correlation"],
        header["memory"],
        tensors.get("static"),
    )


def _covariance(tensors: Mapping[str, Tensor]) -> Covariance:
    count = sum(name.endswith(".factor") for name in tensors)
    levels = [Patches(**section(tensors, f"levels.{i}")) for i in range(count)]
    return Covariance(levels, tensors["nugget"])

"""Model files and checkpoints: safetensors, with one JSON header that carries a version."""

import hashlib
import json
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from xguard.files import replacing
from xguard.priors.autoencoder import Autoencoder, Borrowed, Codec, Latent, UsersAutoencoder
from xguard.priors.autoregression import Autoregression
from xguard.priors.climatology import Climatology
from xguard.priors.corrected import Architecture, BuiltOnGaussian, CorrectedPrior
from xguard.priors.covariance import Circulant, Covariance, Patches
from xguard.priors.diffusion import DiffusionPrior
from xguard.priors.follmer import InterpolantPrior
from xguard.priors.gaussian import GaussianPrior
from xguard.priors.geometry import Geometry
from xguard.priors.interpolant import Interpolant
from xguard.priors.latent import LatentPrior
from xguard.priors.prior import Prior
from xguard.priors.response import Response

VERSIONS = {"model": 1, "checkpoint": 1, "progress": 1}
Header = dict[str, Any]


def digest(header: Header, tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 of the contents, whatever file they are in."""
    total = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        total.update(tensor.detach().cpu().contiguous().numpy().tobytes())
    return total.hexdigest()


def write(path: Path, form: str, header: Header, tensors: Mapping[str, Tensor]) -> None:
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
    base = prior.base if isinstance(prior, BuiltOnGaussian) else prior
    header: Header = {
        "kind": prior.kind,
        "shape": prior.geometry.shape,
        "periodic": prior.geometry.periodic,
        "memory": base.memory,
    }
    if isinstance(prior, CorrectedPrior):
        header |= {"architecture": asdict(prior.architecture), "coarse_shape": prior.band.coarse}
        header |= {"stretches": prior.stretches} if prior.stretches else {}
        header |= {"extremes": prior.extremes.tolist()} if len(prior.extremes) else {}
    if isinstance(prior, DiffusionPrior):
        header["levels"] = prior.levels
    if isinstance(prior, InterpolantPrior):
        header |= {"interpolant": prior.interpolant.terms, "learned": prior.learned}
    if isinstance(prior, LatentPrior):
        header["inner"], codec = describe(prior.inner), prior.codec
        if isinstance(codec, Autoencoder):
            header["latent"] = asdict(codec.size)
        elif isinstance(codec, Borrowed):
            header["borrowed"] = {"class": type(codec.module).__name__, "shape": codec.shape}
    return header


def rebuild(
    header: Header, tensors: Mapping[str, Tensor], module: nn.Module | None = None
) -> Prior:
    """`module` is the user's autoencoder, if the prior has one. It receives the weights."""
    if header["kind"] == "gaussian" and "inner" not in header:
        return rebuild_gaussian(header, tensors)
    base = rebuild_gaussian(header, section(tensors, "base"))
    with torch.random.fork_rng(devices=[]):  # the first weights must not disturb the user's stream
        prior = (
            _latent(header, tensors, base, module)
            if "inner" in header
            else _corrected(header, base)
        )
    prior.set_covariance(_covariance(section(tensors, "covariance")))
    prior.load_state_dict(tensors)
    return prior.requires_grad_(False)


def _corrected(header: Header, base: GaussianPrior) -> CorrectedPrior:
    parts = base, Architecture(**header["architecture"]), header["coarse_shape"]
    prior: DiffusionPrior | InterpolantPrior
    if header["kind"] == "diffusion":
        prior = DiffusionPrior(*parts)
        prior.levels = tuple(header["levels"])
    else:
        prior = InterpolantPrior(*parts, Interpolant.from_terms(header["interpolant"]))
        prior.learned = header["learned"]
    prior.stretches = header.get("stretches", ())
    if "extremes" in header:
        prior.distrust_beyond(torch.tensor(header["extremes"]))
    return prior


def _latent(
    header: Header, tensors: Mapping[str, Tensor], base: GaussianPrior, module: nn.Module | None
) -> LatentPrior:
    inner = rebuild(header["inner"], section(tensors, "inner"))
    codec: Codec
    if borrowed := header.get("borrowed"):
        wanted = {name: t.shape for name, t in section(tensors, "codec.module").items()}
        if module is None or {k: t.shape for k, t in module.state_dict().items()} != wanted:
            raise ValueError(
                f"This model uses an autoencoder of the class {borrowed['class']!r}, and its file "
                "holds the weights but no code. Open it with xguard.load(path, latent=module), "
                "where the module is built as it was for fit()."
            )
        layout = tuple(borrowed["shape"]), tensors["codec.source"], inner.geometry.periodic
        codec = UsersAutoencoder(deepcopy(module), *layout).on(base)
    else:
        codec = Autoencoder(base, Latent(**header["latent"]))
    return LatentPrior(base, codec, inner, _covariance(section(tensors, "lost")), tensors["pace"])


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
    count = sum(name.endswith((".factor", ".kernel")) for name in tensors)
    parts = (section(tensors, f"levels.{i}") for i in range(count))
    levels = [
        Circulant(**own) if "kernel" in own else Patches(own["index"], own["factor"])
        for own in parts
    ]
    return Covariance(levels, tensors["nugget"])

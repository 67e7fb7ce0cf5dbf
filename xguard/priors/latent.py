"""A prior for the codes of an autoencoder, as a prior on the grid."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from xguard.nn.autoencoder import Autoencoder, Codec, Latent
from xguard.priors.base import PRIORS, Conditioner, Prior, restore_prior
from xguard.priors.covariance import Covariance, Normal
from xguard.priors.gaussian import GaussianPrior
from xguard.priors.learned import BuiltOnGaussian
from xguard.priors.storage import Header, section


@PRIORS.register("latent")
class LatentPrior(BuiltOnGaussian):
    """The next frame is decode(z) + e, where `inner` draws z, and e ~ N(0, `lost`).

    e is the autoencoder's reconstruction error, without which the ensemble would be too sure of
    itself. The history is encoded at every step, so whatever revises frames on the grid also
    revises it. `pace` is how far the phase moves in a step.
    """

    def __init__(
        self, base: GaussianPrior, codec: Codec, inner: Prior, lost: Covariance, pace: Tensor
    ) -> None:
        super().__init__(base)
        self.codec, self.inner, self.lost, self.pace = codec, inner, lost, nn.Buffer(pace)
        self.kind, self.order = inner.kind, max(base.order, inner.order)
        self.memory = max(base.memory, inner.memory)
        self.network_cells = inner.geometry.cells

    @classmethod
    def on_base(cls, base: GaussianPrior, **design: Any) -> Self:
        return cls(base, **design)

    def header(self) -> Header:
        return super().header() | {"inner": self.inner.header()} | self.codec.header()

    @classmethod
    def restore(cls, header: Header, tensors: Mapping[str, Tensor], code: Any = None) -> Self:
        """`code` is the user's autoencoder, if the prior has one. A copy receives the weights."""
        base = GaussianPrior.restore(header, section(tensors, "base"))
        inner = restore_prior(header["inner"], section(tensors, "inner"))
        codec: Codec
        if borrowed := header.get("borrowed"):
            wanted = {name: t.shape for name, t in section(tensors, "codec.module").items()}
            if code is None or {k: t.shape for k, t in code.state_dict().items()} != wanted:
                raise ValueError(
                    f"This model uses an autoencoder of the class {borrowed['class']!r}, and its "
                    "file holds the weights but no code. Open it with xguard.load(path, "
                    "latent=module), where the module is built as it was for fit()."
                )
            layout = tuple(borrowed["shape"]), tensors["codec.source"], inner.geometry.periodic
            codec = UserCodec(base, UserAutoencoder(deepcopy(code), *layout))
        else:
            codec = Autoencoder(base.geometry, Latent(**header["latent"]))
        lost = Covariance.restore(section(tensors, "lost"))
        return cls(base, codec, inner, lost, tensors["pace"])._loaded(tensors)

    @property
    def code(self) -> str:
        return super().code + self.inner.code + self.codec.code

    def facts(self) -> dict[str, str]:
        codes = self.inner.geometry
        return {"latent": " x ".join(map(str, (codes.variables, *codes.shape)))}

    def follow(self, diffusion: Any, steps: int) -> Any:
        return self.inner.follow(diffusion, steps)

    def _encoded(self, history: Tensor, phase: Tensor) -> Tensor:
        backs = range(-self.inner.order, 0)
        codes = [self.codec.encode(history[:, k], phase + k * self.pace) for k in backs]
        return self.inner.climatology.encode(torch.stack(codes, 1).flatten(2), phase[:1])

    def _decoded(self, codes: Tensor, phase: Tensor) -> Tensor:
        codes = self.inner.climatology.decode(codes, phase[:1]).float()
        return self.codec.decode(codes.unflatten(1, (-1, *self.inner.geometry.shape)), phase)

    def mean(self, history: Tensor, phase: Tensor) -> Tensor:
        return self._decoded(self.inner.mean(self._encoded(history, phase), phase), phase)

    def draw(
        self, history: Tensor, phase: Tensor, normal: Normal, conditioner: Conditioner | None = None
    ) -> Tensor:
        def decode(codes: Tensor) -> Tensor:
            return self._decoded(codes, phase)

        within = conditioner and conditioner.through(decode, self.inner.covariance, self.lost)
        codes = self.inner.draw(self._encoded(history, phase), phase, normal, within)
        frame = decode(codes) + self.lost.sample(normal)
        return conditioner.under(self.lost)(frame, 1.0) if conditioner else frame

    def start(self, phase: Tensor, normal: Normal, last: Tensor | None = None) -> Tensor:
        codes = self.inner.start(phase, normal)
        frames = [self._decoded(z, phase) + self.lost.sample(normal) for z in codes.unbind(1)]
        history = torch.stack([frames[0]] * (self.order - len(frames)) + frames, 1)
        if last is None:
            return history
        return history + (last - history[:, -1]).nan_to_num()[:, None]


@dataclass(frozen=True)
class UserAutoencoder:
    """The user's `module`, which takes fields of this `shape` in the record's units and layout.

    `source` (state,) is the element of a state that goes to each place in those fields.
    `periodic` says which of their axes wrap.
    """

    module: nn.Module
    shape: tuple[int, ...]
    source: Tensor
    periodic: tuple[bool, bool]


class UserCodec(Codec):
    """A `UserAutoencoder` that takes anomalies. Its own codes are (batch, channels, *space)."""

    def __init__(self, base: GaussianPrior, given: UserAutoencoder) -> None:
        super().__init__()
        self.module, self.shape, self.periodic = given.module.eval(), given.shape, given.periodic
        self.source = nn.Buffer(given.source)
        self.target = nn.Buffer(given.source.argsort(), persistent=False)
        self._base = [base]  # The list hides the base from torch, which would save it twice.

    def header(self) -> Header:
        return {"borrowed": {"class": type(self.module).__name__, "shape": self.shape}}

    @property
    def code(self) -> str:
        """The module's layers, and any plain settings that its repr leaves out."""
        settings = [
            (name, key, value)
            for name, part in self.module.named_modules()
            for key, value in sorted(vars(part).items())
            if isinstance(value, int | float | str) and not key.startswith("_")
        ]
        return f"{self.module!r} {settings}"

    def encode(self, states: Tensor, phase: Tensor) -> Tensor:
        fields = self._base[0].climatology.decode(states, phase).nan_to_num().float()
        codes = self._call("encode", fields[:, self.source].unflatten(1, self.shape))
        if codes.ndim != 1 + len(self.shape) or codes[0, 0].numel() < 2:
            raise ValueError(
                f"The autoencoder turns a frame of shape {self.shape} into "
                f"{tuple(codes.shape[1:])}. Give one whose codes are channels on a coarser grid, "
                "with as many axes."
            )
        return codes if codes.ndim == 4 else codes[:, :, None]

    def decode(self, codes: Tensor, phase: Tensor) -> Tensor:
        fields = self._call("decode", codes if len(self.shape) == 3 else codes[:, :, 0])
        if fields.shape[1:] != self.shape:
            raise ValueError(
                f"The autoencoder's decode() gives the shape {tuple(fields.shape[1:])} for each "
                f"frame, and the record has {self.shape}. Crop or pad the record to fit."
            )
        return self._base[0].climatology.encode(fields.flatten(1)[:, self.target], phase)

    def _call(self, name: str, values: Tensor) -> Tensor:
        result = getattr(self.module, name)(values)
        if not isinstance(result, Tensor):
            raise ValueError(
                f"The autoencoder's {name}() gives a {type(result).__name__}. Wrap it in a module "
                "whose encode() and decode() each give one tensor."
            )
        return result.float()

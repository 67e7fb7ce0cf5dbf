"""The interface of a network, its registry, and the settings that choose its size."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor, nn

from xguard.arguments import refuse, whole_number
from xguard.registry import Registry

NETWORKS: Registry[type[Network]] = Registry("xguard.nn")


class Network(nn.Module, ABC):
    """A map from fields (batch, inputs, rows, columns) to (batch, outputs, rows, columns).

    It is also given numbers (batch, conditions), such as the season and the noise level. A line is
    a grid with one row, and `periodic` says which axes wrap.

    To use a network of your own, subclass this and give the class as `Architecture(network=)`. It
    must take any size of map, since training may crop one. A model's file holds only the name of
    the class, so define that before you load the model.
    """

    last: nn.Module
    """The linear output layer. It starts at zero, so that a prior starts as its Gaussian base."""

    def __init_subclass__(cls) -> None:
        # A notebook's cell may be run again, so the latest class of a name is the one that counts.
        NETWORKS.enter(cls.__name__, cls)

    def __init__(
        self,
        inputs: int,
        outputs: int,
        conditions: int,
        shape: tuple[int, int],
        periodic: tuple[bool, bool],
        *,
        width: int,
        depth: int,
    ) -> None:
        super().__init__()

    @abstractmethod
    def forward(self, fields: Tensor, conditions: Tensor) -> Tensor: ...

    def start_nonlinear(self, inputs: int) -> None:
        """Choose first weights that suit a denoiser, whose first `inputs` fields are noisy."""

    @property
    def trained(self) -> bool:
        return any(bool(parameter.any()) for parameter in self.last.parameters())


USUAL_WINDOW = 5
# A U-Net of this width suits one variable and ten minutes on a laptop. It has about as many
# parameters as the second figure times the square of its width, for each block of a level.
LAPTOP_WIDTH, PARAMETERS_PER_SQUARE = 16, 800
VALUES_PER_PARAMETER = 4  # A record must have this many values for each parameter.
GPU_SPEED = 100  # A GPU is taken to train this many times as fast as a laptop.


@dataclass(frozen=True)
class Architecture:
    """The size of a prior's networks. What is left out follows the record, budget and device.

    Args:
        width: The number of channels, at the finest level of a U-Net.
        depth: The number of residual blocks, at each level of a U-Net.
        window: The number of frames that a diffusion prior's joint network denoises together.
            Only the paper's methods need that network, so it is trained only if this is given.
        network: "unet", which is the default for a map, "gated", which is that for a line and has
            no transport stage, or your own subclass of `xguard.Network`.
        denoiser_width: The width of the residual's denoiser, if it is to differ from `width`.
    """

    width: int | None = None
    depth: int | None = None
    window: int | None = None
    network: str | type[Network] | None = None
    denoiser_width: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("width", 2), ("depth", 1), ("window", 2), ("denoiser_width", 2)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, value, least))
        if isinstance(self.network, type) and issubclass(self.network, Network):
            object.__setattr__(self, "network", self.network.__name__)
        if self.network is not None and self.network not in NETWORKS:
            refuse(
                "network",
                self.network,
                "'unet', 'gated', or a subclass of xguard.Network that is defined by now",
            )

    def filled_from(self, other: Architecture) -> Architecture:
        """Take whatever was left out from `other`."""
        return replace(other, **{k: v for k, v in asdict(self).items() if v is not None})

    def suited_to(
        self,
        shape: Sequence[int],
        variables: int,
        frames: int,
        minutes: float,
        *,
        gpu: bool,
        small_denoiser: bool,
    ) -> Architecture:
        """Choose whatever was left out, for so many `frames` of a grid with this `shape`."""
        if min(shape) == 1 or self.network == "gated":
            denoiser = self.width or (16 if small_denoiser else 32)
            return self.filled_from(Architecture(32, 3, None, "gated", denoiser))
        effort = minutes / 10 * (GPU_SPEED if gpu else 1)
        depth = self.depth or 1 + (effort >= GPU_SPEED / 4)
        # A longer run is shared between more steps and a larger network, as scaling laws advise.
        width = LAPTOP_WIDTH * max(effort, 0.5) ** 0.25 * min(variables, 16) ** 0.5
        values = frames * variables * math.prod(shape)
        most = (values / (VALUES_PER_PARAMETER * PARAMETERS_PER_SQUARE * depth)) ** 0.5
        chosen = max(8, 8 * round(min(width, most) / 8))
        return self.filled_from(
            Architecture(
                chosen, depth, None, "unet", self.width or max(8, chosen // (1 + small_denoiser))
            )
        )

    def build(self, *sizes: Any, denoiser: bool = False) -> Network:
        """Make a network with the `sizes` that `Network` takes first."""
        assert isinstance(self.network, str)
        assert self.width
        assert self.depth
        width = (denoiser and self.denoiser_width) or self.width
        return NETWORKS[self.network](*sizes, width=width, depth=self.depth)

    def header(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_header(cls, header: Mapping[str, Any], kind: str) -> Architecture:
        """Read a file's settings. Up to version 3, they left out what was always the same."""
        width = min(header["width"], 16) if kind == "diffusion" else header["width"]
        return cls(**{"network": "gated", "denoiser_width": width, **header})

"""The interface of a network, its registry, and the settings that choose its size."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor, nn

from xguard.arguments import one_of, whole_number
from xguard.registry import Registry


class Network(nn.Module, ABC):
    """A map from fields (batch, inputs, *shape) to fields (batch, outputs, *shape).

    It is also given numbers (batch, conditions), such as the season and the noise level. A line is
    a grid with one row, and `periodic` says which axes wrap.

    To add a network, subclass this in a file of `xguard.nn`, and decorate the class with
    `NETWORKS.register(name)`. `Architecture(network=name)` then selects it.
    """

    last: nn.Module
    """The linear output layer. It starts at zero, so that a prior starts as its Gaussian base."""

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


NETWORKS: Registry[type[Network]] = Registry("xguard.nn")


@dataclass(frozen=True)
class Architecture:
    """The size of a prior's networks.

    `width` is the number of channels, and `depth` that of residual blocks. `window` is the number
    of frames that a diffusion prior's joint model, for the paper's methods, denoises together.
    `network` names the kind of network.
    """

    width: int = 32
    depth: int = 3
    window: int = 5
    network: str = "gated"

    def __post_init__(self) -> None:
        for name, least in (("width", 2), ("depth", 1), ("window", 2)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        one_of("network", self.network, NETWORKS)

    def header(self) -> dict[str, Any]:
        """Return the settings as files hold them, which is without the default network's name."""
        return {key: value for key, value in asdict(self).items() if value != Architecture.network}

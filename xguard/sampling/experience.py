"""What a filter has learned from its run so far."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace

import numpy as np
import torch
from torch import Tensor

from xguard.sampling.inflation import Inflation


@dataclass(frozen=True)
class Experience:
    """`localisation` and `blend` hold a running score for each candidate; the lowest is used."""

    updates: int = 0
    inflation: Inflation = field(default_factory=Inflation)
    localisation: Tensor | None = None
    blend: Tensor | None = None
    agreement: Tensor | None = None  # see `fading`
    drift: Tensor | None = None  # (state,): the recent increments of the mean
    companion: Tensor | None = None  # see `Companion.errors`
    errors: Tensor | None = None  # see `estimate_errors`
    misses: Tensor | None = None  # see `gross`
    reported: Tensor | None = None  # see `remembered`

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> "Experience":
        moved: dict = {name: tensor.to(device) for name, tensor in self._tensors().items()}
        return replace(self, **moved)

    def to_arrays(self) -> dict[str, np.ndarray]:
        numbers = {f"inflation_{name}": value for name, value in asdict(self.inflation).items()}
        everything = {"updates": self.updates, **numbers, **self._tensors()}
        return {name: np.asarray(value) for name, value in everything.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Experience":
        inflation = Inflation(*(float(arrays[f"inflation_{f.name}"]) for f in fields(Inflation)))
        tensors = {name: torch.tensor(array) for name, array in arrays.items() if array.ndim}
        return cls(int(arrays["updates"]), inflation, **tensors)

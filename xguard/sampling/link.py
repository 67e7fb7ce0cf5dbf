"""The user's functions from the grid's variables to what an instrument measures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

Function = Callable[[Tensor], Tensor]
"""From the variables at some places (..., variables), in the data's units, to values (...)."""


@dataclass(frozen=True)
class Link:
    """For each observation, the number of its `function`, or -1 if it is linear.

    The function takes the interpolated anomalies plus `offset` (count, variables), and its result
    is divided by `unit` (count,).
    """

    functions: Sequence[Function]
    cells: int
    function: Tensor
    offset: Tensor
    unit: Tensor

    def __call__(self, anomalies: Tensor) -> Tensor:
        """From (batch, count, variables) to (batch, count), in float64."""
        values = anomalies.sum(-1)
        for number, function in enumerate(self.functions):
            if bool((rows := self.function == number).any()):
                values[:, rows] = function(anomalies[:, rows] + self.offset[rows]) / self.unit[rows]
        return values

    def where(self, keep: Tensor) -> "Link | None":
        function, offset, unit = self.function[keep], self.offset[keep], self.unit[keep]
        kept = replace(self, function=function, offset=offset, unit=unit)
        return kept if bool((function >= 0).any()) else None

    def after(self, count: int) -> "Link":
        """With `count` linear observations in front."""
        return replace(
            self,
            function=F.pad(self.function, (count, 0), value=-1),
            offset=F.pad(self.offset, (0, 0, count, 0)),
            unit=F.pad(self.unit, (count, 0), value=1),
        )

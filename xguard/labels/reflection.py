"""A symmetry that the user declares, in the terms of a dataset."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from xguard.labels.axes import listed
from xguard.labels.grid import TOLERANCE
from xguard.labels.gridded import Gridded
from xguard.priors.symmetry import Mirror


@dataclass(frozen=True)
class Reflection:
    """Says that the system's mirror image along `dim` is as likely as the system itself.

    `odd` names the variables that change sign in the mirror, such as the velocity along `dim`.
    """

    dim: Hashable
    odd: Hashable | Sequence[Hashable] = ()

    def on(self, gridded: Gridded) -> Mirror:
        dims, grid = gridded.placement.dims, gridded.grid
        odd = list(self.odd) if isinstance(self.odd, list | tuple | set) else [self.odd]
        if self.dim not in dims or set(odd) - set(gridded.variables):
            raise ValueError(
                f"{self!r} does not fit the record. Give a dimension among {listed(dims)}, and "
                f"variables among {listed(gridded.variables)}."
            )
        axis = dims.index(self.dim)
        gaps = np.diff(grid.coordinates[axis])
        if np.abs(gaps - gaps[::-1]).max() > TOLERANCE * gaps.min():
            raise ValueError(
                f"The cells along {self.dim!r} are not spaced alike from both ends, so the mirror "
                "image is not on the grid. Leave this symmetry out."
            )
        source = np.flip(np.arange(gridded.size).reshape(-1, *grid.shape), 1 + axis).flatten()
        signs = np.array([-1.0 if name in odd else 1.0 for name in gridded.variables])
        sign = signs[gridded.variable_of].repeat(grid.cells)
        return Mirror(torch.from_numpy(source), torch.from_numpy(sign))

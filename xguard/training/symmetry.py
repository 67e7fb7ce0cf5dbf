"""Mirror images of a record, which the user declares, as further training data."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xguard.arguments import instance_of, listed
from xguard.grid.gridded import Gridded
from xguard.grid.structured import CELL_TOLERANCE
from xguard.priors.climatology import Climatology


@dataclass(frozen=True)
class Mirror:
    """The map x -> `sign` * x[`source`] of states in the record's units. Both are (state,)."""

    source: Tensor
    sign: Tensor

    def of_anomalies(self, anomalies: Tensor, phase: Tensor, climatology: Climatology) -> Tensor:
        """Mirror `anomalies` (frames, state), whose fitted climate need not be symmetric."""
        image = self.sign * climatology.decode(anomalies, phase)[:, self.source]
        return climatology.encode(image, phase)

    def keeps(self, climatology: Climatology) -> bool:
        """Test whether the image of the climate is the climate, to within its variability."""
        mean, scale = climatology.cycle[0, 0], climatology.deviation[0]
        shift = (self.sign * mean[self.source] - mean) / scale
        return torch.equal(scale > 0, scale[self.source] > 0) and bool(
            shift[scale > 0].square().mean() < 1
        )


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
        if gridded.turns:
            raise ValueError(f"{self!r} does not say how directions turn. Leave symmetries= out.")
        axis = dims.index(self.dim)
        gaps = np.diff(grid.coordinates[axis])
        if np.abs(gaps - gaps[::-1]).max() > CELL_TOLERANCE * gaps.min():
            raise ValueError(
                f"The cells along {self.dim!r} are not spaced alike from both ends, so the mirror "
                "image is not on the grid. Leave this symmetry out."
            )
        source = np.flip(np.arange(gridded.size).reshape(-1, *grid.shape), 1 + axis).flatten()
        signs = np.array([-1.0 if name in odd else 1.0 for name in gridded.variables])
        sign = signs[gridded.variable_of].repeat(grid.cells)
        return Mirror(torch.from_numpy(source), torch.from_numpy(sign))


def mirrors_of(symmetries: Reflection | Sequence[Reflection], gridded: Gridded) -> list[Mirror]:
    declared: Sequence[Any] = symmetries if isinstance(symmetries, list | tuple) else [symmetries]
    return [instance_of("symmetries", each, Reflection).on(gridded) for each in declared]

"""Mirror images of a record, as further training data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xguard.priors.climatology import Climatology


@dataclass(frozen=True)
class Mirror:
    """The map x -> `sign` * x[`source`] of states in the record's units. Both are (state,)."""

    source: Tensor
    sign: Tensor

    def of_anomalies(self, anomalies: Tensor, phase: Tensor, climatology: Climatology) -> Tensor:
        """The image of `anomalies` (frames, state), whose fitted climate need not be symmetric."""
        image = self.sign * climatology.decode(anomalies, phase)[:, self.source]
        return climatology.encode(image, phase)

    def keeps(self, climatology: Climatology) -> bool:
        """Whether the image of the climate is the climate, to within its variability."""
        mean, scale = climatology.cycle[0, 0], climatology.deviation[0]
        shift = (self.sign * mean[self.source] - mean) / scale
        return torch.equal(scale > 0, scale[self.source] > 0) and bool(
            shift[scale > 0].square().mean() < 1
        )

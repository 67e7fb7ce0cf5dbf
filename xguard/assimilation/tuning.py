"""The settings by which an expert fixes what the filter would otherwise tune for itself."""

import math
from dataclasses import dataclass

from xguard.arguments import Settings, positive_number, refuse


@dataclass(frozen=True, repr=False)
class EnsembleFilter(Settings):
    """The default method, with a fixed localisation or inflation. Give it as `method=`.

    Args:
        localisation: The length L at which covariances are tapered like exp(-d² / 2 L²). It is in
            kilometres on a grid with latitude and longitude, and otherwise in the units of the
            last space coordinate. `math.inf` turns localisation off.
        inflation: The relaxation to the prior spread (RTPS), from 0 to 1.
    """

    localisation: float | None = None
    inflation: float | None = None

    def __post_init__(self) -> None:
        if self.localisation != math.inf:
            self.check("localisation", positive_number)
        self.check("inflation", positive_number, or_zero=True)
        if (self.inflation or 0) > 1:
            refuse("EnsembleFilter.inflation", self.inflation, "a relaxation from 0 to 1")


SELF_TUNING = EnsembleFilter()

"""What a method is given at each step, and what it carries from one step to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xguard.assimilation.background import BackgroundCovariance
from xguard.assimilation.divergence import DivergenceMonitor
from xguard.assimilation.likelihood import Likelihood
from xguard.trees import to_device

# Restarts and stores hold these fields under other names.
STORED_AS = {
    "inflation": "inflation_learned",
    "excess_odds": "inflation_alarm",
    "missing_variance": "inflation_missing",
    "climate_odds": "inflation_doubt",
    "drift_odds": "inflation_persistence",
    "drift_size": "inflation_lasting",
    "reduced_covariance": "companion",
    "error_evidence": "errors",
    "recent_innovations": "misses",
    "last_reports": "reported",
}


@dataclass(frozen=True)
class AdaptiveState:
    """What a filter has learned from its run so far.

    Attributes:
        updates: The number of Kalman updates.
        inflation: The RTPS relaxation beyond the usual one; see `inflation`.
        monitor: The evidence that the filter has diverged.
        localisation: A running error for each candidate length.
        length: The number of the candidate in use.
        vertical: A running error for each candidate number of layers.
        blend: A running error for each weight of the ensemble in the gain.
        agreement: The sums behind the localisation in time; see `time_localisation`.
        parameter_estimates: See `inflated_parameters`.
        drift: The recent increments of the mean, as (state,).
        reduced_covariance: See `ReducedRankFilter`.
        error_evidence: The log likelihood of each observation error; see `estimate_errors`.
        noise_evidence: The same for each multiple of the step's noise; see `noise_multiple`.
        recent_innovations: Some standardised innovations; see `buddy_check`.
        last_reports: The observations whose errors are serially correlated; see `remembered`.
    """

    updates: int = 0
    inflation: float = 0.0
    monitor: DivergenceMonitor = field(default_factory=DivergenceMonitor)
    localisation: Tensor | None = None
    length: int | None = None
    vertical: Tensor | None = None
    blend: Tensor | None = None
    agreement: Tensor | None = None
    parameter_estimates: Tensor | None = None
    drift: Tensor | None = None
    reduced_covariance: Tensor | None = None
    error_evidence: Tensor | None = None
    noise_evidence: Tensor | None = None
    recent_innovations: Tensor | None = None
    last_reports: Tensor | None = None

    def to_arrays(self) -> dict[str, np.ndarray]:
        own = {k: v for k, v in vars(self).items() if v is not None and k != "monitor"}
        return {STORED_AS.get(k, k): np.asarray(v) for k, v in (own | vars(self.monitor)).items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> AdaptiveState:
        names = {stored: name for name, stored in STORED_AS.items()}
        values: dict[str, Any] = {
            names.get(key, key): torch.tensor(array) if array.ndim else array.item()
            for key, array in arrays.items()
        }
        monitor = DivergenceMonitor(*(values.pop(f.name) for f in fields(DivergenceMonitor)))
        return cls(monitor=monitor, **values)


@dataclass(frozen=True)
class Step:
    """All that is given about one frame.

    `known` (1 or members, state) holds values on the grid, with NaN where there are none. They
    are exact, unless they are a `background`.
    """

    time: int  # This names the valid time, for `Noise`.
    phase: Tensor
    pace: Tensor  # The phase moves this far in a step.
    likelihood: Likelihood | None = None
    known: Tensor | None = None
    background: BackgroundCovariance | None = None


@dataclass(frozen=True)
class State:
    """An ensemble between two steps. It is never changed in place, so a task can be run again.

    Each of the `diagnostics` is (count, 4), and stays on the CPU. It holds each observation's
    number, its innovation, its error variance, and whether it was rejected.
    """

    history: Tensor  # The history is (members, frames, state).
    frames: tuple[Tensor, ...] = ()  # These are made but not yet handed over, oldest first.
    adaptive: AdaptiveState = field(default_factory=AdaptiveState)
    diagnostics: tuple[Tensor, ...] = ()

    def extended(self, new: Tensor, reach: int = 0) -> State:
        """Append the frames `new` (members, frames, state). The history grows up to `reach`."""
        dropped = 0 if self.history.shape[1] < reach else new.shape[1]
        history = torch.cat([self.history, new], 1)[:, dropped:]
        return replace(self, history=history, frames=(*self.frames, *new.unbind(1)))

    def past(self, lag: int) -> list[Tensor]:
        """Return the history, and before it any more of the last `lag` frames."""
        settled = max(0, len(self.frames) - lag)
        return [*self.frames[settled : -self.history.shape[1]], *self.history.unbind(1)]

    def revised(self, past: Sequence[Tensor], lag: int) -> State:
        """Put these frames in the place of `self.past(lag)`."""
        count = min(lag, len(self.frames))
        history = torch.stack(list(past[-self.history.shape[1] :]), 1)
        frames = (*self.frames[: len(self.frames) - count], *past[len(past) - count :])
        return replace(self, history=history, frames=frames)

    def adapted(self, **changes: Any) -> State:
        return replace(self, adaptive=replace(self.adaptive, **changes))

    def to(self, device: torch.device) -> State:
        moved = to_device(replace(self, diagnostics=()), device)
        return replace(moved, diagnostics=self.diagnostics)

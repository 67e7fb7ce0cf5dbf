"""Where a run begins: the latest frames that the system still remembers, or else the prior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xguard.dispatch.run import Origin, Run, Segment
from xguard.labels.clock import Clock

MOST_PARTIAL = 8  # frames with holes that are worth going through to reach the period


@dataclass(frozen=True)
class Start:
    """Of a period from step `first`, where the grid has frames at the `earlier` steps.

    A step needs `context` frames, which are complete if they have values all over the `domain`.
    """

    earlier: np.ndarray
    first: int
    context: int
    domain: np.ndarray

    def find(self, read: Callable[[np.ndarray], Any]) -> tuple[Origin, int, np.ndarray]:
        """The origin, the first step to sample, and the steps between that have some values.

        `read` gives the frames at some steps. It goes back from the period, and stops at the first
        `context` complete frames in a row.
        """
        earlier, context, size = self.earlier, self.context, len(self.domain)
        if not context:
            return Origin(np.empty((1, 0, size)), cold=False), self.first, np.empty(0, int)
        found: dict[int, np.ndarray] = {}
        complete: set[int] = set()
        while len(earlier) and len(found) < context + MOST_PARTIAL:
            earlier, steps = np.split(earlier, [max(0, len(earlier) - context - MOST_PARTIAL)])
            frames = np.asarray(read(steps))
            for step, frame in zip(steps[::-1].tolist(), frames.swapaxes(0, 1)[::-1], strict=True):
                present = ~np.isnan(frame[:, self.domain])
                if not present.any():
                    continue
                found[step] = frame
                if present.all():
                    complete.add(step)
                if complete.issuperset(history := range(step, step + context)):
                    stacked = np.stack([found[s] for s in history], 1)
                    return Origin(stacked, cold=False), history.stop, _from(found, history.stop)

        anchor = min(found, default=self.first - 1)
        frame = found.get(anchor, np.full((1, size), np.nan))
        return Origin(frame[:, None], cold=True), anchor + 1, _from(found, anchor + 1)

    @property
    def latest(self) -> np.ndarray | None:
        """The last `context` steps, if they are in a row."""
        steps = self.earlier[len(self.earlier) - self.context :]
        return steps if len(steps) == self.context > 0 and np.ptp(steps) < self.context else None

    def approach(self, clock: Clock, frames: np.ndarray) -> Segment:
        """The run up to the period, and its first step, given the `frames` at all earlier steps."""

        def read(steps: np.ndarray) -> np.ndarray:
            return frames[:, np.searchsorted(self.earlier, steps)]

        origin, begin, known = self.find(read)
        steps, held = np.arange(begin, self.first + 1), np.arange(-origin.frames.shape[1], 0)
        times, phase = clock.keys(steps)[:, None], clock.phase(steps)[:, None]
        origin = replace(origin, phase=clock.phase(begin + held)[None])
        return origin, Run(steps, times, phase, self.first, known, read(known))


def _from(found: dict[int, np.ndarray], begin: int) -> np.ndarray:
    return np.array(sorted(step for step in found if step >= begin), int)

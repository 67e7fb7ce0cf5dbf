"""Where a run begins: the latest frames that the system still remembers, or else the prior."""

import numpy as np

from xguard.dispatch.run import Origin
from xguard.labels.gridded import Gridded

MOST_PARTIAL = 8  # frames with holes that are worth going through to reach the period


def find_origin(
    gridded: Gridded,
    usable: np.ndarray,
    trajectory: int,
    first: int,
    *,
    context: int,
    memory: int,
    domain: np.ndarray,
    known_whole: bool,
) -> tuple[Origin, int, np.ndarray]:
    """The origin for a period that begins at step `first`, from the frames at `usable` steps.

    Also returns the first step to sample, and the steps after the origin that have some values.
    Reading goes back from the period, and stops at the first `context` complete frames in a row.
    Frames that are `known_whole` are not read, and stay lazy.
    """
    if not context:
        nothing = Origin(np.empty((1, 0, gridded.size)), cold=False)
        return nothing, first, np.empty(0, int)
    earlier = usable[(usable < first) & (usable >= first - memory - context)]
    if known_whole and len(earlier) >= context and np.ptp(earlier[-context:]) < context:
        origin = Origin(gridded.states(earlier[-context:], trajectory), cold=False)
        return origin, int(earlier[-1]) + 1, np.empty(0, int)
    found: dict[int, np.ndarray] = {}
    complete: set[int] = set()
    while len(earlier) and len(found) < context + MOST_PARTIAL:
        earlier, steps = np.split(earlier, [max(0, len(earlier) - context - MOST_PARTIAL)])
        frames = np.asarray(gridded.states(steps, trajectory))
        for step, frame in zip(steps[::-1].tolist(), frames.swapaxes(0, 1)[::-1], strict=True):
            present = ~np.isnan(frame[:, domain])
            if not present.any():
                continue
            found[step] = frame
            if present.all():
                complete.add(step)
            if complete.issuperset(history := range(step, step + context)):
                stacked = np.stack([found[s] for s in history], 1)
                return Origin(stacked, cold=False), history.stop, _from(found, history.stop)

    anchor = min(found, default=first - 1)
    frame = found.get(anchor, np.full((1, gridded.size), np.nan))
    return Origin(frame[:, None], cold=True), anchor + 1, _from(found, anchor + 1)


def _from(found: dict[int, np.ndarray], begin: int) -> np.ndarray:
    return np.array(sorted(step for step in found if step >= begin), int)

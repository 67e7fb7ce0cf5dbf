"""The steps that `assimilate` returns."""

from typing import Any

import numpy as np

from xguard.labels.clock import Clock
from xguard.labels.signature import SEASON_MARGIN, Signature

MOST_STEPS = 10**7


def requested_steps(time: Any, clock: Clock, labelled: np.ndarray) -> np.ndarray:
    """Every step within `time`. An open end is the first or last of the `labelled` steps."""
    span = time if isinstance(time, slice) else slice(time, time)
    if span.step is not None:
        raise ValueError(f"time={time!r} has a step. Leave it out, and thin the result instead.")
    if None in (span.start, span.stop) and not len(labelled):
        raise ValueError("No usable observation: none has a time. Give time= for a forecast.")
    first = labelled[0] if span.start is None else clock.span(span.start)[0]
    last = labelled[-1] if span.stop is None else clock.span(span.stop)[1]
    if not 0 <= last - first < MOST_STEPS:
        raise ValueError(
            f"The period from {clock.text(first)} to {clock.text(last)} holds "
            f"{max(0, last - first + 1)} of the grid's steps. Give time= as a slice from an "
            f"earlier to a later time, with under {MOST_STEPS} steps."
        )
    return np.arange(first, last + 1)


def in_known_seasons(
    steps: np.ndarray, labelled: np.ndarray, signature: Signature, clock: Clock
) -> np.ndarray:
    """The `steps` in the model's seasons, which stretch a little to take in `labelled` ones."""
    distance = signature.days_from_known(clock, steps)
    kept = []
    for stretch in consecutive(steps[distance <= SEASON_MARGIN]):
        wanted = stretch[(distance[stretch - steps[0]] == 0) | np.isin(stretch, labelled)]
        if len(wanted):
            kept.append(np.arange(wanted[0], wanted[-1] + 1))
    if not kept:
        signature.require_known_season(clock, labelled)
    return np.concatenate(kept)


def consecutive(steps: np.ndarray) -> list[np.ndarray]:
    return np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1)

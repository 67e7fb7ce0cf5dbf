"""The steps that a call returns, or starts from."""

from typing import Any

import numpy as np

from xguard.grid.clock import Clock
from xguard.grid.gridded import Gridded
from xguard.grid.signature import SEASON_MARGIN, Signature
from xguard.observations.window import consecutive

LONGEST_PERIOD = 10**7


def analysis_steps(time: Any, clock: Clock, labelled: np.ndarray, done: int | None) -> np.ndarray:
    """Return the period of an analysis, whose restart, if any, has had the steps up to `done`."""
    if done is None:
        return requested_steps(time, clock, labelled)
    return steps_after(done, time, clock, labelled)


def requested_steps(time: Any, clock: Clock, labelled: np.ndarray) -> np.ndarray:
    """Return every step within `time`. An open end is the first or last of the `labelled` steps."""
    span = time if isinstance(time, slice) else slice(time, time)
    if span.step is not None:
        raise ValueError(f"time={time!r} has a step. Leave it out, and thin the result instead.")
    if None in (span.start, span.stop) and not len(labelled):
        raise ValueError("No usable observation: none has a time. Give time= for a forecast.")
    first = labelled[0] if span.start is None else clock.span(span.start)[0]
    last = labelled[-1] if span.stop is None else clock.span(span.stop)[1]
    if not 0 <= last - first < LONGEST_PERIOD:
        raise ValueError(
            f"The period from {clock.text(first)} to {clock.text(last)} holds "
            f"{max(0, last - first + 1)} of the grid's steps. Give time= as a slice from an "
            f"earlier to a later time, with under {LONGEST_PERIOD} steps."
        )
    return np.arange(first, last + 1)


def start_steps(start: Any, gridded: Gridded) -> np.ndarray:
    """Return the steps that `start` selects, in its order. A slice may count every so many."""
    clock, steps = gridded.clock, gridded.steps
    labels: list[Any]
    if isinstance(start, slice):
        within = requested_steps(slice(start.start, start.stop), clock, steps)
        every = 1 if start.step is None else clock.steps_in(start.step)
        labels, spans = [start], [np.intersect1d(within, steps)]
        spans[0] = spans[0][(spans[0] - spans[0][:1]) % every == 0]
    else:
        values = np.atleast_1d(np.asarray(start, object if isinstance(start, list) else None))
        labels = [str(label) if isinstance(label, str) else label for label in values.ravel()]
        spans = [
            steps[slice(*np.searchsorted(steps, np.add(clock.span(t), [0, 1])))] for t in labels
        ]
    absent = [label for label, span in zip(labels, spans, strict=True) if not len(span)]
    if absent or not labels:
        raise ValueError(
            f"start= has {absent[0] if absent else 'nothing'}, but the data have frames from "
            f"{clock.text(steps[0])} to {clock.text(steps[-1])}. Give times of those, as in "
            "ds.time[::10]."
        )
    chosen = np.concatenate(spans)
    if len(np.unique(chosen)) < len(chosen):
        raise ValueError("start= has a time twice, which would give one forecast twice. Drop one.")
    return chosen


def steps_after(done: int, time: Any, clock: Clock, labelled: np.ndarray) -> np.ndarray:
    """Return the period of a call whose restart has had the steps up to `done`."""
    last = labelled[-1] if len(labelled) else done + 1
    steps = requested_steps(time, clock, np.array([done + 1, max(last, done + 1)]))
    open_end = time is None or (isinstance(time, slice) and time.stop is None)
    if steps[0] <= done or (open_end and last <= done):
        what = "time= begins" if steps[0] <= done else "the observations end"
        raise ValueError(
            f"The restart file has come to {clock.text(done)}, and {what} no later. Give later "
            "observations, or a later time= for a forecast. To repeat a step, use an earlier copy "
            "of the file."
        )
    return steps


def in_known_seasons(
    steps: np.ndarray, labelled: np.ndarray, signature: Signature, clock: Clock
) -> np.ndarray:
    """Keep the `steps` in the model's seasons, stretched a little to take in `labelled` ones."""
    distance = signature.days_from_known(clock, steps)
    kept = []
    for stretch in consecutive(steps[distance <= SEASON_MARGIN]):
        wanted = stretch[(distance[stretch - steps[0]] == 0) | np.isin(stretch, labelled)]
        if len(wanted):
            kept.append(np.arange(wanted[0], wanted[-1] + 1))
    if not kept:
        signature.require_known_season(clock, labelled)
    return np.concatenate(kept)

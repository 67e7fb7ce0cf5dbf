"""The steps that a call returns, or starts from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from xguard.execution.options import MOST_STEPS
from xguard.grid.calendars import DAY
from xguard.grid.clock import Clock
from xguard.grid.gridded import Gridded
from xguard.grid.signature import SEASON_MARGIN, Signature
from xguard.observations.window import consecutive

# A few reports are strays if the gap to the others is this many times their usual spacing, and so
# many days or, without dates, steps.
STRAY_SPACINGS, STRAY_DAYS, STRAY_STEPS = 30, 250, 1000
# Without time=, a cycle crosses a pause of this many steps or this many days, whichever is longer,
# but none that is as long as a mistyped year.
PAUSE_STEPS, PAUSE_DAYS = 60, 45


@dataclass(frozen=True)
class Period:
    """The `steps` of an analysis. `labelled` are those that the observations call for.

    `strays` were left out for lying far from all others. If the period is `open`, it ends where
    the observations do.
    """

    steps: np.ndarray
    labelled: np.ndarray
    strays: np.ndarray
    open: bool

    @classmethod
    def of(
        cls,
        time: Any,
        clock: Clock,
        labelled: np.ndarray,
        observed: np.ndarray,
        *,
        cycle: bool,
        done: int | None,
    ) -> Period:
        """Read `time`, given the step of each value `observed`.

        The restart of a `cycle`, if there is one yet, has had the steps up to `done`.
        """
        span = time if isinstance(time, slice) else slice(time, time)
        counts = pd.Series(observed).value_counts().reindex(labelled, fill_value=0)
        kept = _without_strays(counts if done is None else counts[counts.index > done], clock)
        kept = _up_to_the_last_full_step(kept) if cycle and span.stop is None else kept
        wanted = kept.index.to_numpy(int)
        if done is None:
            steps = requested_steps(time, clock, wanted)
        else:
            steps = _steps_after(
                done, span, clock, wanted, repeated=len(labelled) > len(wanted) == 0
            )
        outside = np.setdiff1d(labelled, steps)
        open_ends = (span.start is None and done is None) & (outside < steps[0])
        open_ends |= (span.stop is None) & (outside > steps[-1])
        return cls(steps, wanted, outside[open_ends], span.stop is None)

    def summary(self, clock: Clock) -> dict[str, str]:
        if not len(self.strays):
            return {}
        dates = ", ".join(map(clock.text, self.strays[:3])) + ", ..." * (len(self.strays) > 3)
        return {"period": f"not stretched to the few rows at {dates}; time= would take them in"}


def _without_strays(counts: pd.Series, clock: Clock) -> pd.Series:
    """Drop, from the `counts` of values by step, a few rows far before or after all the others."""
    gaps = np.diff(counts.index)
    spacing = np.median(np.sort(gaps)[: max(0, len(gaps) - 2)]) if len(gaps) > 2 else 1
    least = STRAY_DAYS * DAY / clock.step if clock.calendar else STRAY_STEPS
    group = np.cumsum([0, *(gaps > max(STRAY_SPACINGS * spacing, least))])[: len(counts)]
    if not group.any():
        return counts
    totals = counts.groupby(group).sum()
    main = counts[group == totals.idxmax()]
    few = (totals < main[main > 0].median() / 2) | ((totals <= 2) & (5 * totals <= totals.max()))
    real = np.flatnonzero(~few)
    return counts[(group >= real[0]) & (group <= real[-1])] if len(real) else counts


def _up_to_the_last_full_step(counts: pd.Series) -> pd.Series:
    """Drop the last steps while they have far fewer values than those before, as if yet to come."""
    usual = counts.where(counts > 0).expanding().quantile(0.25, interpolation="higher").shift()
    full = np.flatnonzero((counts > 0) & ~(counts < usual / 2))
    return counts.iloc[: full[-1] + 1] if len(full) else counts


def _steps_after(
    done: int, span: slice, clock: Clock, labelled: np.ndarray, *, repeated: bool
) -> np.ndarray:
    """Return the period that follows `done`. If `repeated`, all observations came before that."""
    ends = np.array([done + 1, labelled.max(initial=done + 1)])
    steps = requested_steps(span, clock, ends)
    if steps[0] <= done or (span.stop is None and repeated):
        what = "time= begins" if steps[0] <= done else "the observations end"
        raise ValueError(
            f"The restart file has come to {clock.text(done)}, and {what} no later. Give later "
            "observations, or a later time= for a forecast. To repeat a step, use an earlier copy "
            "of the file."
        )
    day, pauses = DAY / clock.step, np.diff([steps[0] - 1, *labelled[labelled >= steps[0]]])
    longest = min(max(PAUSE_STEPS, PAUSE_DAYS * day), max(3, STRAY_DAYS * day))
    if clock.calendar and span.stop is None and pauses.max(initial=0) > longest:
        raise ValueError(
            f"The restart file has come to {clock.text(done)}, and the observations run to "
            f"{clock.text(steps[-1])}, after a gap of {pauses.max()} steps. Check their dates. If "
            "they are right, give the period in time=."
        )
    return steps


def requested_steps(time: Any, clock: Clock, labelled: np.ndarray) -> np.ndarray:
    """Return every step within `time`. An open end is the first or last of the `labelled` steps."""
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


def in_known_seasons(
    steps: np.ndarray, labelled: np.ndarray, signature: Signature, clock: Clock, *, asked: bool
) -> np.ndarray:
    """Keep the `steps` in the model's seasons, stretched a little to take in `labelled` ones.

    A period that was `asked` for is cut only if it spans several seasons, and keeps its ends.
    """
    distance, kept = signature.days_from_known(clock, steps), []
    stretches = consecutive(steps[distance <= SEASON_MARGIN])
    if asked and len(stretches) < 2:
        signature.require_known_season(clock, steps)
        return steps
    labelled = np.union1d(labelled, steps[[0, -1]]) if asked else labelled
    for stretch in stretches:
        wanted = stretch[(distance[stretch - steps[0]] == 0) | np.isin(stretch, labelled)]
        if len(wanted):
            kept.append(np.arange(wanted[0], wanted[-1] + 1))
    if not kept:
        signature.require_known_season(clock, labelled)
    return np.concatenate(kept)

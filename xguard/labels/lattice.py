"""Find the clock that a dataset's times follow."""

import numpy as np

from xguard.labels.calendars import calendar_of, to_numbers
from xguard.labels.clock import MONTH, TOLERANCE, Clock, describe_step
from xguard.labels.months import month_clock, months_apart

ROUNDED_DATES = 600.0  # seconds that dates stored as float32 can be off by


def find_clock(
    labels: np.ndarray, step: float | None = None, edges: np.ndarray | None = None
) -> tuple[Clock, np.ndarray]:
    """The lattice that `labels` lie on, and their indices.

    `step` is the model's, if any, and `edges` are the bounds of the first label.
    """
    if not labels.size:
        raise ValueError("The time axis is empty. Check the selection that made this dataset.")
    calendar, numbers = calendar_of(labels), to_numbers(labels)
    ordered = np.sort(numbers)
    gaps = np.diff(ordered)
    if np.isnan(numbers).any() or (gaps == 0).any():
        raise ValueError(
            "The time axis has missing or repeated labels. Drop them, as with "
            "ds.drop_duplicates('time')."
        )
    if len(gaps):
        monthly = calendar and gaps.min() > 0.9 * MONTH and (step is None or step % MONTH == 0)
        own = (MONTH * months_apart(labels) if monthly else 0) or _simplest(ordered, labels.dtype)
        if step is not None and abs(own / step - 1) > TOLERANCE:
            raise ValueError(
                f"The data's time step is {describe_step(own, calendar)}, and the model's is "
                f"{describe_step(step, calendar)}. Resample the data, or fit a model on this step."
            )
        step = step or own
    elif step is None:
        raise ValueError(
            "The record is too short to fit a prior: it has one frame. Give a longer record, or "
            "pass a fitted model=."
        )

    # Counting from zero where possible reproduces labels made as arange(n) * step to the last bit.
    cycles = ordered[0] / step
    origin = 0.0 if calendar is None and abs(cycles - round(cycles)) < 1e-4 else float(ordered[0])
    clock = Clock(origin, step, labels[:1])
    if calendar and step % MONTH == 0:
        clock = month_clock(labels, round(step / MONTH), edges)
    position = clock.index_of(labels)
    index = np.round(position).astype(np.int64)
    allowed = min(TOLERANCE, ROUNDED_DATES / step) if calendar else TOLERANCE
    if (misfit := np.abs(position - index)).max() > allowed:
        raise ValueError(
            f"The times are not evenly spaced: {labels[misfit.argmax()]} is not a whole number of "
            f"steps of {describe_step(step, calendar)} from the first. Resample to a fixed step, "
            "or number the frames with ds.assign_coords(time=range(ds.sizes['time']))."
        )
    return clock, index


def _simplest(ordered: np.ndarray, dtype: np.dtype) -> float:
    """The step with the fewest digits that explains the labels to their own precision."""
    gaps = np.diff(ordered)
    typical = gaps[gaps < 1.5 * gaps.min()].mean()
    count = np.round(gaps / typical).sum()
    exact = (ordered[-1] - ordered[0]) / count
    precision = np.finfo(dtype if dtype.kind == "f" else float).eps * np.abs(ordered).max()
    candidates = (float(f"{exact:.{digits}g}") for digits in range(1, 18))
    return next(step for step in candidates if abs(step - exact) * count <= 2 * precision)

"""Find values of a gridded field that are no measurements: marks for missing, and wild ones.

These tests need no model. They refuse and do not mask, because only the user can be sure.
"""

import re
from collections.abc import Callable, Hashable
from typing import NoReturn

import numpy as np
import xarray as xr

from xguard.grid.units import is_temperature
from xguard.grid.variables import is_rain, is_restless

# Marks are runs of one digit, large powers of ten, and the limits of integer types.
MARK_DIGITS = re.compile(r"9\.9+e.*|([178])\.\1{3,}e.*|1\.e\+(0[4-9]|[1-9]\d)|9\.e\+[1-9]\d")
INTEGER_LIMITS = (32766, 32767, 32768, 65535, 2**31 - 1, 2**31)
# Each is how far a value must lie beyond all the others, as a multiple of their range.
NEGATIVE_MARK, POSITIVE_MARK, ZERO, WILD = 0.25, 1.0, 3.0, 30.0
RARE = 0.1  # Zeros, or frames of them, that are more common than this are part of the field.
MOST_WILD = 10  # Wild values are sought among this many at either end.


def _is_mark(value: float) -> bool:
    digits = np.format_float_scientific(np.float32(abs(value)), precision=5, trim=".")
    digits = re.sub(r"0+e", "e", digits)
    return abs(value) in INTEGER_LIMITS or (
        abs(value) > 9 and MARK_DIGITS.fullmatch(digits) is not None
    )


def require_no_marks(values: np.ndarray, name: Hashable, where: str) -> np.ndarray:
    """Return `values`, unless one such as -999 or 1e20 lies far from the others."""
    rest, marks = values[np.isfinite(values)], list[float]()
    while rest.size and (ends := {end for end in (rest.min(), rest.max()) if _is_mark(end)}):
        marks, rest = marks + list(ends), rest[~np.isin(rest, list(ends))]
    low, high = (float(rest.min()), float(rest.max())) if marks and rest.size else (0, 0)
    for mark in marks:
        margin = (NEGATIVE_MARK if mark < 0 else POSITIVE_MARK) * (high - low)
        far = not low - margin <= mark <= high + margin or mark < 0 <= low + 1e-3 * high
        if far and (high > low or mark < 0 or mark >= 999):
            _refuse_value(name, mark, int((values == mark).sum()), where, rest)
    return values


def require_plausible_record(
    frames: np.ndarray, variable: xr.DataArray, times: Callable[[int], str], *, dated: bool
) -> None:
    """Check `frames` (frames, cells) of one level of a `variable`. `times` names a frame."""
    name = variable.name
    require_no_marks(frames, name, "in the record")
    # A cell that never changes, such as land that is written as zero, ruins nothing.
    frames = frames[:, np.fmax.reduce(frames) > np.fmin.reduce(frames)]
    values = frames[np.isfinite(frames)]
    if values.size < 10 * MOST_WILD:
        return

    zero, others = frames == 0, values[values != 0]
    low, high = float(others.min()), float(others.max())
    # A simulation may start from rest, and rain or sunshine may be zero everywhere.
    blank = np.flatnonzero(zero.any(1) & (zero | np.isnan(frames)).all(1) & (zero.sum(1) > 3))
    bounded = values.min() > -1e-3 * high and low < RARE * high and not is_restless(variable)
    if dated and 0 < len(blank) < RARE * len(frames) and not (bounded or is_rain(variable)):
        refuse_blank_frame(name, f"at {times(int(blank[0]))}")
    if 0 < zero.sum() < RARE * values.size and max(low, -high) > ZERO * (high - low) > 0:
        _refuse_value(
            name, 0, int(zero.sum()), f"first at {times(int(zero.any(1).argmax()))}", others
        )

    ordered = np.partition(values, [MOST_WILD, -1 - MOST_WILD])
    low, high = float(ordered[MOST_WILD]), float(ordered[-1 - MOST_WILD])
    # What is often zero, such as rain or smoke, can have any upper tail.
    wild = (frames < low - WILD * (high - low)) | (frames > high + WILD * (high - low)) & (low != 0)
    if high > low and wild.any():
        where = f"at {times(int(wild.any(1).argmax()))}"
        _refuse_value(name, frames[wild][0], 1, where, frames[~wild & np.isfinite(frames)])
    if is_temperature(variable.attrs.get("units")) or is_restless(variable):
        _require_one_unit(frames, name, times)


def _require_one_unit(frames: np.ndarray, name: Hashable, times: Callable[[int], str]) -> None:
    """Refuse frames that fall into two groups further apart than either is wide."""
    lows, highs = np.fmin.reduce(frames, 1), np.fmax.reduce(frames, 1)
    order = np.argsort(lows)[: np.isfinite(lows).sum()]
    gaps = lows[order][1:] - np.maximum.accumulate(highs[order])[:-1]
    whole = np.nanmax(highs) - np.nanmin(lows)
    if len(gaps) >= MOST_WILD and gaps.max() > 0.5 * whole and gaps.max() > 100:
        below, above = order[gaps.argmax() :][:2]
        raise ValueError(
            f"The grid's {name!r} reaches {highs[below]:.4g} at {times(below)} and starts from "
            f"{lows[above]:.4g} at {times(above)}, with nothing between. Its parts seem to be in "
            "different units. Convert them to one before joining them."
        )


def refuse_blank_frame(name: Hashable, where: str) -> NoReturn:
    raise ValueError(
        f"The grid's {name!r} is zero in every cell {where}, as a frame that was never written "
        "is. Drop that frame, or set it to NaN."
    )


def _refuse_value(
    name: Hashable, value: float, count: int, where: str, rest: np.ndarray
) -> NoReturn:
    others = f", and otherwise runs from {rest.min():.4g} to {rest.max():.4g}" if rest.size else ""
    raise ValueError(
        f"{name!r} is {value:.7g} in {count:,} place(s) {where}{others}. If that marks a missing "
        f"value, mask it, as with ds.where(ds != {value:.7g}). If it is real, give fit() bounds= "
        "that take it in."
    )

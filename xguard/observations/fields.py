"""What fields on the grid make of each observation."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from xguard.observations.quantities import Quantity, evaluate

READ_LIMIT = 2**22  # values of a field read at once

Field = Callable[[np.ndarray, int], np.ndarray]
"""From steps and a trajectory to frames (steps, state)."""


def interpolated(
    rows: pd.DataFrame,
    operator: sparse.csr_array,
    field: Field,
    size: int,
    *,
    steps: np.ndarray | None = None,
    cost: int = 1,
) -> np.ndarray:
    """The terms of A x, one for each entry of `operator`. NaN where x is not at one of `steps`.

    A frame has `size` values, and takes `cost` times as many to read.
    """
    at_once, row = max(1, READ_LIMIT // (cost * size)), _rows(operator)
    back, element = np.divmod(operator.indices, size)
    step, trajectory = rows["step"].to_numpy()[row] - back, rows["trajectory"].to_numpy()[row]
    values = np.full(len(back), np.nan)
    wanted = np.ones(len(step), bool) if steps is None else np.isin(step, steps)
    for number in np.unique(rows["trajectory"]):
        own = np.flatnonzero(wanted & (trajectory == number))
        own = own[np.argsort(step[own], kind="stable")]
        shared, firsts = np.unique(step[own], return_index=True)
        for start, chosen in zip(
            range(0, len(shared), at_once), np.split(own, firsts[at_once::at_once]), strict=False
        ):
            frames = field(shared[start : start + at_once], int(number))
            values[chosen] = frames[np.searchsorted(shared, step[chosen]) - start, element[chosen]]
    return operator.data * values


def expected(
    rows: pd.DataFrame,
    operator: sparse.csr_array,
    terms: np.ndarray,
    known: Sequence[Quantity],
    shape: tuple[int, int],
) -> np.ndarray:
    """Each row's quantity, from the `terms` of a field with (channels, cells)."""
    row, which = _rows(operator), rows["variable"].to_numpy(int)
    total = np.bincount(row, terms, len(rows)).astype(float)
    derived = np.isin(which, [i for i, quantity in enumerate(known) if quantity.function])
    if (derived := derived & np.isfinite(total)).any():
        own = derived[row]
        slot = (derived.cumsum() - 1)[row[own]] * shape[0] + operator.indices[own] // shape[1]
        channels = np.bincount(slot, terms[own], derived.sum() * shape[0]).reshape(-1, shape[0])
        total[derived] = evaluate(known, which[derived], channels)
    return total


def _rows(operator: sparse.csr_array) -> np.ndarray:
    return np.repeat(np.arange(operator.shape[0], dtype=np.int32), np.diff(operator.indptr))

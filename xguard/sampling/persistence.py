"""Observation errors that last from one step to the next, after Bryson and Henrikson (1968).

If e_t = ρ e_{t-1} + w, then y_t - ρ y_{t-1} measures A x_t - ρ A x_{t-1} with the fresh error w.
"""

from dataclasses import replace

import torch
from torch import Tensor

from xguard.sampling.measurement import Measurement


def remembered(seen: Measurement, time: int) -> Tensor | None:
    """The station, value and time of each observation whose error lasts, sorted by station."""
    if seen.origins is None or not bool((lasting := seen.origins.persistence > 0).any()):
        return None
    station, order = seen.origins.station[lasting].sort(stable=True)
    values = seen.values[0, lasting][order].double()
    return torch.stack([station, values, torch.full_like(values, time)], 1)


def differenced(seen: Measurement, earlier: Tensor | None, time: int, size: int) -> Measurement:
    """For a state of `size` values. `earlier` was `remembered` at the last observed step."""
    if seen.origins is None or earlier is None or float(earlier[0, 2]) != time - 1:
        return seen
    station = seen.origins.station.contiguous()
    row = torch.searchsorted(earlier[:, 0].contiguous(), station).clamp_max(len(earlier) - 1)
    persistence = (seen.origins.persistence * (earlier[row, 0] == station)).float()
    if not bool(persistence.any()):
        return seen
    entries, fresh = persistence[seen.rows] > 0, 1 - persistence**2
    return replace(
        seen,
        rows=torch.cat([seen.rows, seen.rows[entries]]),
        columns=torch.cat([seen.columns, seen.columns[entries] + size]),
        weights=torch.cat([seen.weights, -(persistence[seen.rows] * seen.weights)[entries]]),
        size=max(seen.size, 2 * size),
        values=seen.values - persistence * earlier[row, 1].float(),
        variance=seen.variance * fresh,
        shared=seen.shared * fresh.sqrt()[:, None],
    )

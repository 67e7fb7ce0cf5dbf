"""From the readings of one step, in the data's units, to a measurement of anomalies."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from xguard.dispatch.run import Common, Readings
from xguard.observations.quantities import evaluate
from xguard.sampling.link import Link
from xguard.sampling.measurement import Measurement, Origins

LARGEST_SHARE = 0.98  # of a station's error variance that can be correlated with others
CLIMATE_SAMPLES = 64


def measurement(
    readings: Readings, common: Common, phase: Tensor, cells: int, device: torch.device
) -> Measurement:
    """Each row is scaled by the climate's deviation there, so that units do not matter."""
    size = common.climatology.deviation.shape[1]
    frames = int(readings.operator.indices.max()) // size + 1
    phases = phase[:, :2] - torch.arange(frames)[:, None] * torch.tensor(common.pace)
    mean = common.climatology.mean(phases).flatten().numpy()
    scale = common.climatology.scale(phases).flatten().numpy()
    entries, variables = readings.operator.tocoo(), size // cells

    def by_variable(values: np.ndarray) -> np.ndarray:
        slot = entries.row * variables + entries.col // cells % variables
        sums = np.bincount(slot, entries.data * values[entries.col], entries.shape[0] * variables)
        return sums.reshape(-1, variables)

    offset, deviation = by_variable(mean), by_variable(scale)
    functions = [i for i, quantity in enumerate(common.quantities) if quantity.function]
    unit, derived = deviation.sum(1), np.isin(readings.quantity, functions)
    if derived.any() and phase.shape[1] > 2:  # other readings come with the forced part removed
        offset[derived] += by_variable(np.resize(phase[0, 2:].numpy(), len(mean)))[derived]
    if derived.any():
        normal = np.random.default_rng(0).standard_normal((CLIMATE_SAMPLES, 1, variables))
        climate = offset[derived] + normal * deviation[derived]
        values = evaluate(common.quantities, readings.quantity[derived], climate)
        unit[derived] = _deviation(values, readings.quantity[derived], common)
    varies = unit > 0  # a constant cell has nothing to learn
    readings, offset, unit, derived = (
        readings[varies],
        offset[varies],
        unit[varies],
        derived[varies],
    )

    def tensor(values: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=device)

    missing = np.isnan(readings.variance)
    variance = np.where(missing, 1, (readings.variance / unit**2).clip(1e-12, 1e12))
    shared = np.zeros((len(unit), 0))
    if common.error_root is not None and (readings.station >= 0).any():
        share = np.where(readings.station >= 0, LARGEST_SHARE, 0)
        shared = common.error_root[readings.station] * np.sqrt(share * variance)[:, None]
        variance *= 1 - share
    link = None
    if derived.any():
        function = tensor(np.where(derived, readings.quantity, -1), torch.long)
        sizes = tensor(offset, torch.float64), tensor(unit, torch.float64)
        link = Link(common.quantities, cells, function, *sizes)

    entries = readings.operator.tocoo()
    weights = entries.data * scale[entries.col] / np.where(derived, 1, unit)[entries.row]
    origins = readings.number, unit, readings.tolerance, readings.key, readings.persistence
    return Measurement(
        rows=tensor(entries.row, torch.long),
        columns=tensor(entries.col, torch.long),
        weights=tensor(weights),
        size=len(mean),
        values=tensor((readings.value - np.where(derived, 0, offset.sum(1))) / unit)[None],
        variance=tensor(variance),
        unknown=tensor(np.where(missing, readings.quantity, -1), torch.long),
        shared=tensor(shared),
        link=link,
        origins=Origins(*(tensor(column, torch.float64) for column in origins)),
    )


def _deviation(values: np.ndarray, quantity: np.ndarray, common: Common) -> np.ndarray:
    """Of each column of a function's `values`, over those that are defined."""
    if (undefined := np.isnan(values).all(0)).any():
        raise ValueError(
            f"operators[{common.quantities[quantity[undefined][0]].name!r}] gives NaN or infinity "
            "for all the usual values of the grid. Write it for the grid's units."
        )
    return np.nanstd(values, 0)


def bare_measurement(operator: sparse.csr_array) -> Measurement:
    """A alone, with no values or errors."""
    entries, (count, size) = operator.tocoo(), operator.shape
    rows, columns = torch.tensor(entries.row).long(), torch.tensor(entries.col).long()
    nothing = torch.zeros(count)
    weights = torch.tensor(entries.data).float()
    return Measurement(
        rows, columns, weights, size, nothing[None], nothing, nothing.long(), torch.zeros(count, 0)
    )

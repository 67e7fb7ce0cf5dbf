"""The likelihood (A, y, R) of each step, as a task is sent it and as the filter takes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from xguard.assimilation.likelihood import Likelihood, NonlinearOperator, Provenance
from xguard.observations.quantities import Quantity, evaluate
from xguard.observations.representativeness import RepresentativenessError
from xguard.observations.superobservations import cell_means
from xguard.observations.table import ObservationTable
from xguard.priors.climatology import Climatology

LARGEST_SHARE = 0.98  # At most this share of a station's error variance is correlated with others.
CLIMATE_SAMPLES = 64


@dataclass(frozen=True)
class LikelihoodSeries:
    """The superobservations of one trajectory, in the data's units and in order of `step`.

    Every array has a row for each. A `variance` of NaN is left to the filter to estimate.
    `quantity` is a number among the call's quantities. `station` is the row of the
    representativeness errors' root that correlates each error with others, or -1. `key` names the
    station from call to call. `Provenance` describes `number`, `tolerance` and `persistence`.
    """

    step: np.ndarray
    operator: sparse.csr_array
    quantity: np.ndarray
    value: np.ndarray
    variance: np.ndarray
    station: np.ndarray
    number: np.ndarray
    tolerance: np.ndarray
    key: np.ndarray
    persistence: np.ndarray

    def between(self, first: int, stop: int) -> LikelihoodSeries:
        return self[slice(*np.searchsorted(self.step, [first, stop]))]

    def __getitem__(self, rows: slice | np.ndarray) -> LikelihoodSeries:
        return LikelihoodSeries(**{name: values[rows] for name, values in vars(self).items()})

    def standardised(
        self,
        climatology: Climatology,
        phase: Tensor,
        pace: np.ndarray,
        cells: int,
        quantities: Sequence[Quantity],
        error_root: np.ndarray | None,
    ) -> Likelihood:
        """Turn the rows of one step, at this `phase`, into a likelihood of anomalies.

        Each row is divided by the climate's standard deviation there, so that units do not matter.
        """
        size = climatology.deviation.shape[1]
        frames = int(self.operator.indices.max()) // size + 1
        phases = phase[:, :2] - torch.arange(frames)[:, None] * torch.tensor(pace)
        mean = climatology.mean(phases).flatten().numpy()
        scale = climatology.scale(phases).flatten().numpy()
        entries, variables = self.operator.tocoo(), size // cells

        def by_variable(values: np.ndarray) -> np.ndarray:
            slot = entries.row * variables + entries.col // cells % variables
            terms = entries.data * values[entries.col]
            return np.bincount(slot, terms, entries.shape[0] * variables).reshape(-1, variables)

        offset, deviation = by_variable(mean), by_variable(scale)
        functions = [i for i, quantity in enumerate(quantities) if quantity.function]
        unit, derived = deviation.sum(1), np.isin(self.quantity, functions)
        # Linear observations come with the forced response already removed.
        if derived.any() and phase.shape[1] > 2:
            offset[derived] += by_variable(np.resize(phase[0, 2 : 2 + size].numpy(), len(mean)))[
                derived
            ]
        if derived.any():
            normal = np.random.default_rng(0).standard_normal((CLIMATE_SAMPLES, 1, variables))
            climate = offset[derived] + normal * deviation[derived]
            unit[derived] = _function_deviation(quantities, self.quantity[derived], climate)
        varies = unit > 0  # A constant cell has nothing to learn.
        rows, offset, unit, derived = self[varies], offset[varies], unit[varies], derived[varies]

        missing = np.isnan(rows.variance)
        variance = np.where(missing, 1, (rows.variance / unit**2).clip(1e-12, 1e12))
        shared = np.zeros((len(unit), 0))
        if error_root is not None and (rows.station >= 0).any():
            share = np.where(rows.station >= 0, LARGEST_SHARE, 0)
            shared = error_root[rows.station] * np.sqrt(share * variance)[:, None]
            variance *= 1 - share

        single, double, whole = (
            partial(torch.tensor, dtype=dtype)
            for dtype in (torch.float32, torch.float64, torch.long)
        )
        nonlinear = None
        if derived.any():
            function = whole(np.where(derived, rows.quantity, -1))
            nonlinear = NonlinearOperator(quantities, cells, function, double(offset), double(unit))
        entries = rows.operator.tocoo()
        weights = entries.data * scale[entries.col] / np.where(derived, 1, unit)[entries.row]
        provenance = rows.number, unit, rows.tolerance, rows.key, rows.persistence
        return Likelihood(
            rows=whole(entries.row),
            columns=whole(entries.col),
            weights=single(weights),
            size=len(mean),
            values=single((rows.value - np.where(derived, 0, offset.sum(1))) / unit)[None],
            variance=single(variance),
            unknown=whole(np.where(missing, rows.quantity, -1)),
            shared=single(shared),
            nonlinear=nonlinear,
            provenance=Provenance(*map(double, provenance)),
        )


def series_of(
    table: ObservationTable, representativeness: RepresentativenessError, trajectories: int
) -> list[LikelihoodSeries]:
    """Average the rows into their superobservations, and make a series for each trajectory."""
    means, variance = cell_means(table["superob"], table["variance"])
    first = table.where(~table.rows["superob"].duplicated().to_numpy())
    operator, station = means @ table.operator, first["error_site"]
    operator.sort_indices()
    # Without its last 12 bits, a hash fits a float exactly.
    keys = pd.util.hash_pandas_object(representativeness.sites, index=False).to_numpy() >> 12
    at_one_step = (first["duration"] == 0) & ~first["between"] & first.linear
    series = LikelihoodSeries(
        step=first["step"],
        operator=operator,
        quantity=first["variable"].astype(int),
        value=means @ table["debiased"],
        variance=variance,
        station=station,
        number=np.arange(len(first)),
        tolerance=first["tolerance"].astype(float),
        key=np.append(keys.astype(float), 0)[station],
        persistence=np.append(representativeness.persistence, 0)[station] * at_one_step,
    )
    return [series[first["trajectory"] == i] for i in range(trajectories)]


def _function_deviation(
    quantities: Sequence[Quantity], which: np.ndarray, climate: np.ndarray
) -> np.ndarray:
    """Return each function's standard deviation over samples of the `climate`, where defined."""
    values = evaluate(quantities, which, climate)
    if (undefined := np.isnan(values).all(0)).any():
        raise ValueError(
            f"operators[{quantities[which[undefined][0]].name!r}] gives NaN or infinity "
            "for all the usual values of the grid. Write it for the grid's units."
        )
    return np.nanstd(values, 0)

"""Estimate a background's skill and error from the departures of the observations.

The background's error is correlated in space and the observations' is not, so what neighbours share
is the background's (Hollingsworth and Lönnberg, 1986). Sizes are chosen by maximum likelihood.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from xguard.assimilation.background import BackgroundCorrelation
from xguard.assimilation.gain import candidate_tilings
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.observations.amounts import AmountError, fit_amount_error, map_to_cells
from xguard.observations.operator import model_equivalent, operator_only, operator_terms
from xguard.observations.quantities import Quantity
from xguard.observations.table import ObservationTable
from xguard.priors.base import Prior
from xguard.transform import StateTransform

FRAMES_FOR_SCALE, FRAMES_FOR_SIZE, MOST_ROWS = 24, 200, 256
# The background's error variance is one of these shares of the departures'.
VARIANCE_SHARES = np.geomspace(0.01, 1.5, 24)
SMOOTH_SHARES = (0.3, 0.6, 0.9)
EVIDENT = 6.0  # A longer scale needs twice its log likelihood ratio to exceed this.
LEAST_OWN = 0.25  # At least this share of an estimated error variance stays with the observation.
SKILFUL = 0.6  # A slope or a correlation this high earns a background its full weight.
USELESS = 0.25  # A slope below this earns it none.
# Observations that follow the grid may vary this many times more or less than it.
LARGEST_RATIO = 3.0
FEWEST_FOR_RATIO = 30


@dataclass(frozen=True)
class BackgroundError:
    """A background's anomalies count with `weight`, and then have the standard `deviation`.

    Both are (state,). A weight of zero leaves the value unknown. A `seasonal` deviation is the
    year's mean, and follows the climate's. The elements in `amounts` instead have a mean and a
    deviation that follow their own value.
    """

    deviation: np.ndarray
    weight: np.ndarray
    scale: BackgroundCorrelation
    seasonal: bool
    amounts: tuple[tuple[slice, AmountError], ...] = ()


Backgrounds = Mapping[int, BackgroundError | None]
"""The background's error from each of some steps on, or None where the grid's values are kept."""


@dataclass(frozen=True)
class BackgroundSkill:
    """For each variable, the share of the grid's anomalies that the observations bear out.

    `correlations` are those behind the `weights`, for the variables that were observed.
    """

    weights: np.ndarray
    correlations: dict[int, float]


def background_skill(
    rows: pd.DataFrame, first_guess: np.ndarray, transform: StateTransform, *, qc: bool
) -> BackgroundSkill:
    """Regress the observed anomalies on the grid's. `first_guess` is NaN where it says nothing."""
    weights, correlations = np.ones(len(transform.gridded.variables)), {}
    met = rows.assign(guess=first_guess, guessed=first_guess - rows["climate_mean"])
    met = met[np.isfinite(first_guess) & (rows["variable"] < len(weights))]
    for number, own in met.groupby("variable"):
        regular = own.groupby("site")["site"].transform("size").to_numpy() >= 10
        columns = own[["anomaly", "guessed", "value", "guess"]]
        means = columns.groupby(own["site"]).transform("mean")
        observed, guessed, *whole = (
            (columns - means.where(regular[:, None] | (means != means), columns.mean(), axis=1))
            .to_numpy()
            .T
        )
        if not (guessed.any() and observed.any()):
            continue
        frames = own.groupby(["trajectory", "step"]).ngroups
        if qc and len(own) >= FEWEST_FOR_RATIO and frames > 5:
            _require_like_size(whole[0], whole[1], transform.gridded.variables[number])
        slope, correlation = observed @ guessed / (guessed @ guessed), _cosine(observed, guessed)
        samples = max(1, frames / max(1, transform.model.prior.memory / 4)) * min(
            3, len(own) / frames
        )
        uncertainty = (
            2 * np.linalg.norm(observed - slope * guessed) / np.linalg.norm(guessed) / samples**0.5
        )
        correlations[number] = correlation
        if slope + uncertainty < 1 and max(slope, correlation) < SKILFUL:
            weights[number] = slope if slope > max(USELESS, uncertainty) else 0
    # A model that runs freely in the observed variables does so in all.
    if correlations and not weights[list(correlations)].any():
        weights[:] = 0
    return BackgroundSkill(weights, correlations)


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-300))


def _require_like_size(observed: np.ndarray, grid: np.ndarray, name: object) -> None:
    ratio = float(np.linalg.norm(observed) / (np.linalg.norm(grid) + 1e-300))
    if _cosine(observed, grid) > 0.7 and not 1 / LARGEST_RATIO < ratio < LARGEST_RATIO:
        raise ValueError(
            f"The observations of {name!r} follow the grid, but vary {ratio:.2g} times as much. "
            "Check their 'units' attribute. If they are right, give qc=False."
        )


def with_background_error(
    table: ObservationTable,
    transform: StateTransform,
    skill: BackgroundSkill,
    given: float | None,
    *,
    trusted: bool,
) -> tuple[ObservationTable, BackgroundError | None]:
    """Split the variance of the departures between the background and the observations.

    `given` is the background's error, if the user knows it. There is none without a background.
    If the stations are `trusted`, the mean amount of rain is theirs, and otherwise the grid's.
    """
    met = ~np.isnan(table["departure"])
    if not (met.any() or given or not skill.weights.all()):
        return table, None
    names = "variance", "departure", "debiased", "first_guess"
    variance, departure, value, guess = (table[name].astype(float) for name in names)
    gridded, shape, fits = transform.gridded, np.full(len(table), np.nan), {}
    skewed = (transform.bounds[2, :-1] < 1) & (skill.weights == 1)
    for number in np.flatnonzero(skewed) if not given and gridded.members is None else ():
        own = met & (table["variable"] == number)
        if (direct := own & table["trusted"]).any():
            climate_std = float(np.mean(table["climate_std"][direct]))
            fits[number] = error = fit_amount_error(value[direct], guess[direct], climate_std)
            value[own], size = error.uncensored(value[own], guess[own]), error.size(guess[own])
            departure[own] = value[own] - error.mean(guess[own]) + table["bias"][own]
            variance[own] = np.where(table["estimated"][own], size**2, variance[own])
            shape[own] = size / np.sqrt(np.mean(size**2))

    prepared = table.assign(variance=variance, departure=departure).where(met)
    background, variance[met] = _estimated(prepared, transform, given, skill.weights, shape[met])
    amounts = []
    for number, error in fits.items():
        own, channels = met & (table["variable"] == number), gridded.channels[number]
        elements = slice(channels.start * transform.shape[1], channels.stop * transform.shape[1])
        whole = np.sqrt(np.mean(error.size(guess[own]) ** 2))
        share, direct = background.deviation[elements].mean() / whole, own & table["trusted"]
        operator, power = table.operator[np.flatnonzero(direct)], transform.bounds[2, number]
        terms = operator_terms(table.rows[direct], operator, transform.frames, gridded.size)
        cells = np.divide(terms, operator.data, np.zeros(len(terms)), where=operator.data != 0)
        measured = np.sum(np.maximum(table["debiased"][direct], 0) ** (1 / power))
        shift, factor = map_to_cells(
            error, share, cells, operator.data, power, measured if trusted else None
        )
        value[own], variance[own] = factor * value[own] + shift, factor**2 * variance[own]
        amounts.append((elements, error.mapped(shift, factor, share)))
    return table.assign(variance=variance, debiased=value), replace(
        background, amounts=tuple(amounts)
    )


def _estimated(
    table: ObservationTable,
    transform: StateTransform,
    given: float | None,
    weights: np.ndarray,
    shape: np.ndarray,
) -> tuple[BackgroundError, np.ndarray]:
    """Return the background's error, and the own error variance of the rows, which all meet it.

    `shape` is the relative size of that error at each row's amount, or NaN if it has no such size.
    """
    gridded, prior, quantities = transform.gridded, transform.model.prior, table.quantities
    rows, operator = table.rows, table.operator
    climate = transform.climatology.deviation[0].numpy().reshape(transform.shape)
    by_channel = np.sqrt((climate**2).sum(1) / np.maximum((climate > 0).sum(1), 1))
    typical = np.array([np.mean(by_channel[own]) for own in gridded.channels])
    profile = (by_channel / np.maximum(typical, 1e-300)[gridded.variable_of]).repeat(
        transform.shape[1]
    )
    everything = np.arange(len(typical))
    means = transform.inverse(
        np.array([transform.mean_of(i) for i in range(len(typical))]), everything
    )
    sizes = transform.forward_error(means, np.full(len(typical), given or 0.0), everything)

    variable, direct = table["variable"], table["trusted"] & table.linear
    variance, estimated = table["variance"].copy(), table["estimated"]
    # An estimated error follows the season as the climate's variability does.
    terms = (
        operator.data if given else operator_terms(rows, operator, transform.season, gridded.size)
    )
    # That of an amount follows the amount.
    amount = np.repeat(shape, np.diff(operator.indptr))
    terms = np.where(np.isnan(amount), terms, operator.data * amount)
    columns = operator.indices % gridded.size  # A mean over time counts as if the error lasted.
    seen = sparse.csr_array(
        (terms * profile[columns], columns, operator.indptr), (len(rows), gridded.size)
    )
    observed, scales = np.unique(variable[direct]), _scales(prior)
    problems = []
    for number in observed:
        own = np.flatnonzero(direct & (variable == number))
        square = np.mean((table["departure"] - table["bias"])[own] ** 2)
        variance[variable == number] = np.nan_to_num(variance[variable == number], nan=square)
        candidates = sizes[[number]] ** 2 if given else VARIANCE_SHARES * square
        problems.append((candidates, rows.iloc[own].assign(variance=variance[own]), seen[own]))
    neg_log_likelihood = EVIDENT * (np.arange(len(scales)) > 0)
    for problem in problems:
        neg_log_likelihood += _neg_log_likelihoods(prior, scales, *problem, FRAMES_FOR_SCALE).min(1)
    scale = scales[neg_log_likelihood.argmin()]
    for number, problem in zip(observed, problems, strict=True):
        best = _neg_log_likelihoods(prior, [scale], *problem, FRAMES_FOR_SIZE).argmin()
        sizes[number], own = np.sqrt(problem[0][best]), np.flatnonzero(variable == number)
        reach = (seen[own].sum(1) * sizes[number]) ** 2
        variance[own] = split_error(variance[own], estimated[own], reach)
    # Variables without observations are taken to be as good, for their variability.
    if len(observed) and not given:
        ratio = np.mean(sizes[observed] / np.maximum(typical[observed], 1e-300))
        sizes = np.where(np.isin(everything, observed), sizes, ratio * typical)
    elif not given and len(rows):
        raise ValueError(
            f"The grid has values in the period, and their error cannot be estimated from "
            f"{quantities[variable[0]].name!r}, which is a function. Give it as a number in "
            "background=, or ignore them with background=False."
        )
    by_element = gridded.variable_of.repeat(transform.shape[1])
    deviation = sizes[by_element] * profile
    if len(own := np.flatnonzero(estimated & (variable >= len(typical)))):
        reach = _through_functions(rows.iloc[own], operator[own], quantities, transform, deviation)
        variance[own] = split_error(variance[own], estimated[own], reach)
    return BackgroundError(deviation, weights[by_element], scale, not given), variance


def _through_functions(
    rows: pd.DataFrame,
    operator: sparse.csr_array,
    quantities: Sequence[Quantity],
    transform: StateTransform,
    deviation: np.ndarray,
) -> np.ndarray:
    """Return the variance that a background with the error `deviation` (state,) gives to `rows`."""
    gridded, errors = transform.gridded, operator.data * deviation[operator.indices]
    members = 1 if gridded.members is None else len(gridded.members)
    terms = operator_terms(rows, operator, transform.frames, gridded.size, cost=members)
    channel = operator.indices // transform.shape[1]
    centre, *moved = (
        model_equivalent(
            rows, operator, terms + errors * (channel == number), quantities, transform.shape
        )
        for number in (-1, *np.unique(channel))
    )
    return np.nansum(np.square(moved - centre), 0)


def split_error(
    total: np.ndarray, estimated: np.ndarray, background_variance: np.ndarray
) -> np.ndarray:
    """Return the observations' own variance. One `estimated` from departures includes B's part."""
    return np.where(estimated, np.maximum(total - background_variance, LEAST_OWN * total), total)


def _scales(prior: Prior) -> list[BackgroundCorrelation]:
    lengths = range(len(candidate_tilings(prior.geometry)))
    return [
        BackgroundCorrelation(),
        *(BackgroundCorrelation(*choice) for choice in product(lengths, SMOOTH_SHARES)),
    ]


def _neg_log_likelihoods(
    prior: Prior,
    scales: Sequence[BackgroundCorrelation],
    variances: np.ndarray,
    rows: pd.DataFrame,
    operator: sparse.csr_array,
    most_frames: int,
) -> np.ndarray:
    """Return twice the negative log likelihood of the innovations, as (scales, variances)."""
    frames = list(rows.groupby(["trajectory", "step"]).indices.values())
    smooth = {
        s.length: BackgroundCorrelation(s.length, 1.0).correlation(prior) for s in scales if s.share
    }
    rough, sizes = (
        BackgroundCorrelation().correlation(prior),
        torch.tensor(variances)[:, None, None],
    )
    neg_log_likelihood = np.zeros((len(scales), len(variances)))
    for own in frames[:: -(-len(frames) // most_frames)]:
        own = own[:: -(-len(own) // MOST_ROWS)]
        seen, chosen = operator_only(operator[own]), rows.iloc[own]
        total, estimated = (chosen[key].to_numpy() for key in ("variance", "estimated"))
        innovation = (chosen["departure"] - chosen["bias"]).to_numpy()
        reach = variances[:, None] * operator[own].sum(1) ** 2
        noise = torch.diag_embed(
            torch.tensor(split_error(total, estimated, reach) + 1e-7 * reach + 1e-30)
        )
        plain = ProjectedCovariance(seen, rough).matrix
        parts = {length: ProjectedCovariance(seen, part).matrix for length, part in smooth.items()}
        for i, scale in enumerate(scales):
            shared = torch.lerp(plain, parts[scale.length], scale.share) if scale.share else plain
            root = torch.linalg.cholesky(sizes * shared + noise)
            whitened = torch.linalg.solve_triangular(
                root, torch.tensor(innovation)[:, None], upper=False
            )
            logs = root.diagonal(dim1=1, dim2=2).log()
            neg_log_likelihood[i] += (whitened.square().sum((1, 2)) + 2 * logs.sum(1)).numpy()
    return neg_log_likelihood

"""How far to trust values of the grid, judged by the observations."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from xguard.calls.job import Job
from xguard.dispatch.measuring import bare_measurement
from xguard.dispatch.run import Doubt
from xguard.observations.fields import expected, interpolated
from xguard.observations.quantities import Quantity
from xguard.priors.prior import Prior
from xguard.sampling.background import Scale
from xguard.sampling.conditioning import Observed
from xguard.sampling.kalman import candidate_tilings

FRAMES_FOR_SCALE, FRAMES_FOR_SIZE, MOST_ROWS = 24, 200, 256
SHARES = np.geomspace(0.01, 1.5, 24)  # of the departures' variance
SMOOTH_SHARES = (0.3, 0.6, 0.9)
EVIDENT = 6.0  # twice the log likelihood ratio that another scale needs
LEAST_OWN = 0.25  # of a learned error variance stays with the observation
SKILFUL = 0.6  # a slope or correlation that earns a background its full weight
USELESS = 0.25
LARGEST_RATIO = 3.0  # of the variability of observations and grid
FEWEST_FOR_RATIO = 30


def weights_of(
    rows: pd.DataFrame, first_guess: np.ndarray, job: Job, *, qc: bool
) -> tuple[np.ndarray, dict[int, float]]:
    """For each variable, the share of the grid's anomalies that the observations bear out.

    `first_guess` is NaN for rows that say nothing. Also returns the correlations behind it.
    """
    weights, correlations = np.ones(len(job.gridded.variables)), {}
    met = rows.assign(guess=first_guess, guessed=first_guess - rows["usual"])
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
            _require_like_size(whole[0], whole[1], job.gridded.variables[number])
        slope, correlation = observed @ guessed / (guessed @ guessed), _cosine(observed, guessed)
        samples = max(1, frames / max(1, job.model.prior.memory / 4)) * min(3, len(own) / frames)
        doubt = (
            2 * np.linalg.norm(observed - slope * guessed) / np.linalg.norm(guessed) / samples**0.5
        )
        correlations[number] = correlation
        if slope + doubt < 1 and max(slope, correlation) < SKILFUL:
            weights[number] = slope if slope > max(USELESS, doubt) else 0
    if correlations and not weights[list(correlations)].any():  # a free run is free throughout
        weights[:] = 0
    return weights, correlations


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-300))


def _require_like_size(observed: np.ndarray, grid: np.ndarray, name: object) -> None:
    ratio = float(np.linalg.norm(observed) / (np.linalg.norm(grid) + 1e-300))
    if _cosine(observed, grid) > 0.7 and not 1 / LARGEST_RATIO < ratio < LARGEST_RATIO:
        raise ValueError(
            f"The observations of {name!r} follow the grid, but vary {ratio:.2g} times as much. "
            "Check their 'units' attribute. If they are right, give qc=False."
        )


def weigh_background(
    rows: pd.DataFrame,
    operator: sparse.csr_array,
    quantities: Sequence[Quantity],
    job: Job,
    given: float | None,
    weights: np.ndarray,
) -> tuple[Doubt, np.ndarray]:
    """The background's error, and the own error variance of the `rows` that meet it.

    Beside a report's columns, they have its `misfit`, its `variance`, whether that was `learned`,
    and whether it is `direct`: of a variable, and fit to learn from.
    """
    gridded, prior = job.gridded, job.model.prior
    climate = job.climatology.deviation[0].numpy().reshape(job.shape)
    by_channel = np.sqrt((climate**2).sum(1) / np.maximum((climate > 0).sum(1), 1))
    typical = np.array([np.mean(by_channel[own]) for own in gridded.channels])
    profile = (by_channel / np.maximum(typical, 1e-300)[gridded.variable_of]).repeat(job.shape[1])
    everything = np.arange(len(typical))
    means = job.unwarp(np.array([job.mean_of(i) for i in range(len(typical))]), everything)
    sizes = job.warp_error(means, np.full(len(typical), given or 0.0), everything)

    variable, direct = rows["variable"].to_numpy(), rows["direct"].to_numpy()
    variance, learned = rows["variance"].to_numpy(copy=True), rows["learned"].to_numpy()
    # An estimated error follows the season as the climate's variability does.
    terms = operator.data if given else interpolated(rows, operator, job.season, gridded.size)
    columns = operator.indices % gridded.size  # a mean over time counts as if the error lasted
    seen = sparse.csr_array(
        (terms * profile[columns], columns, operator.indptr), (len(rows), gridded.size)
    )
    observed, scales = np.unique(variable[direct]), _scales(prior)
    problems = []
    for number in observed:
        own = np.flatnonzero(direct & (variable == number))
        square = np.mean(rows["misfit"].to_numpy()[own] ** 2)
        variance[variable == number] = np.nan_to_num(variance[variable == number], nan=square)
        candidates = sizes[[number]] ** 2 if given else SHARES * square
        problems.append((candidates, rows.iloc[own].assign(variance=variance[own]), seen[own]))
    surprise = EVIDENT * (np.arange(len(scales)) > 0)
    for problem in problems:
        surprise += _surprises(prior, scales, *problem, FRAMES_FOR_SCALE).min(1)
    scale = scales[surprise.argmin()]
    for number, problem in zip(observed, problems, strict=True):
        best = _surprises(prior, [scale], *problem, FRAMES_FOR_SIZE).argmin()
        sizes[number], own = np.sqrt(problem[0][best]), np.flatnonzero(variable == number)
        reach = (seen[own].sum(1) * sizes[number]) ** 2
        variance[own] = split_error(variance[own], learned[own], reach)
    if len(observed) and not given:  # the others are taken to be as good, for their variability
        ratio = np.mean(sizes[observed] / np.maximum(typical[observed], 1e-300))
        sizes = np.where(np.isin(everything, observed), sizes, ratio * typical)
    elif not given and len(rows):
        raise ValueError(
            f"The grid has values in the period, and their error cannot be estimated from "
            f"{quantities[variable[0]].name!r}, which is a function. Give it as a number in "
            "background=, or ignore them with background=False."
        )
    by_element = gridded.variable_of.repeat(job.shape[1])
    deviation = sizes[by_element] * profile
    if len(own := np.flatnonzero(learned & (variable >= len(typical)))):
        reach = _through_functions(rows.iloc[own], operator[own], quantities, job, deviation)
        variance[own] = split_error(variance[own], learned[own], reach)
    return Doubt(deviation, weights[by_element], scale, not given), variance


def _through_functions(
    rows: pd.DataFrame,
    operator: sparse.csr_array,
    quantities: Sequence[Quantity],
    job: Job,
    deviation: np.ndarray,
) -> np.ndarray:
    """The variance that a background with the error `deviation` (state,) gives to `rows`."""
    gridded, errors = job.gridded, operator.data * deviation[operator.indices]
    members = 1 if gridded.members is None else len(gridded.members)
    terms = interpolated(rows, operator, job.frames, gridded.size, cost=members)
    channel = operator.indices // job.shape[1]
    centre, *moved = (
        expected(rows, operator, terms + errors * (channel == number), quantities, job.shape)
        for number in (-1, *np.unique(channel))
    )
    return np.nansum(np.square(moved - centre), 0)


def split_error(
    total: np.ndarray, learned: np.ndarray, background_variance: np.ndarray
) -> np.ndarray:
    """The observations' own variance: one `learned` from departures includes the background's."""
    return np.where(learned, np.maximum(total - background_variance, LEAST_OWN * total), total)


def _scales(prior: Prior) -> list[Scale]:
    lengths = range(len(candidate_tilings(prior.geometry)))
    return [Scale(), *(Scale(*choice) for choice in product(lengths, SMOOTH_SHARES))]


def _surprises(
    prior: Prior,
    scales: Sequence[Scale],
    variances: np.ndarray,
    rows: pd.DataFrame,
    operator: sparse.csr_array,
    most_frames: int,
) -> np.ndarray:
    """Twice the negative log likelihood of one variable's misfits, as (scales, variances).

    The background's error is correlated in space and the observations' is not, so what neighbours
    share is the background's.
    """
    frames = list(rows.groupby(["trajectory", "step"]).indices.values())
    smooth = {s.length: Scale(s.length, 1.0).correlation(prior) for s in scales if s.share}
    rough, sizes = Scale().correlation(prior), torch.tensor(variances)[:, None, None]
    surprise = np.zeros((len(scales), len(variances)))
    for own in frames[:: -(-len(frames) // most_frames)]:
        own = own[:: -(-len(own) // MOST_ROWS)]
        seen, chosen = bare_measurement(operator[own]), rows.iloc[own]
        total, learned, misfit = (
            chosen[key].to_numpy() for key in ("variance", "learned", "misfit")
        )
        reach = variances[:, None] * operator[own].sum(1) ** 2
        noise = torch.diag_embed(
            torch.tensor(split_error(total, learned, reach) + 1e-7 * reach + 1e-30)
        )
        plain = Observed(seen, rough).matrix
        parts = {length: Observed(seen, part).matrix for length, part in smooth.items()}
        for i, scale in enumerate(scales):
            shared = torch.lerp(plain, parts[scale.length], scale.share) if scale.share else plain
            root = torch.linalg.cholesky(sizes * shared + noise)
            whitened = torch.linalg.solve_triangular(
                root, torch.tensor(misfit)[:, None], upper=False
            )
            logs = root.diagonal(dim1=1, dim2=2).log()
            surprise[i] += (whitened.square().sum((1, 2)) + 2 * logs.sum(1)).numpy()
    return surprise

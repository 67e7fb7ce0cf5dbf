"""The error of a background of rain, or of another amount that piles up at its lower limit.

After the anamorphosis, a report is max(0, α + β y + (a + b y) ε) where the background has y. So the
error grows with the amount, and a dry cell lies some way below zero, and mostly stays dry. This is
Tobin's (1958) censored regression.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, special

PRIOR_REPORTS = 30  # A background that is right on average counts as much as this many reports.
NORMAL_QUANTILES = special.ndtri((np.arange(64) + 0.5) / 64)


@dataclass(frozen=True)
class AmountError:
    """The mean is `intercept` + `slope` y, and the error `least` + `growth` y in some unit."""

    intercept: float
    slope: float
    least: float
    growth: float

    def mean(self, background: np.ndarray) -> np.ndarray:
        return self.intercept + self.slope * background

    def size(self, background: np.ndarray) -> np.ndarray:
        return self.least + self.growth * background

    def uncensored(self, values: np.ndarray, background: np.ndarray) -> np.ndarray:
        """Replace each dry report by its expected value below zero."""
        mean, size = self.mean(background), self.size(background)
        below = mean - size * np.exp(
            -((mean / size) ** 2 + np.log(2 * np.pi)) / 2 - special.log_ndtr(-mean / size)
        )
        return np.where(values > 0, values, below)

    def amounts(self, background: np.ndarray, power: float) -> np.ndarray:
        """Return the expected amounts before the anamorphosis."""
        draws = self.mean(background) + np.outer(NORMAL_QUANTILES, self.size(background))
        return np.mean(np.maximum(draws, 0) ** (1 / power), 0)

    def mapped(self, shift: float, factor: float, share: float = 1.0) -> AmountError:
        """Describe `factor` times a report plus `shift`, with only a `share` of the error."""
        size = factor * share
        return AmountError(
            factor * self.intercept + shift,
            factor * self.slope,
            size * self.least,
            size * self.growth,
        )


def fit_amount_error(values: np.ndarray, background: np.ndarray, climate_std: float) -> AmountError:
    """Maximise the likelihood of the reported `values`, with a prior for when there are few."""
    unit = np.sqrt(
        (np.sum((values - background) ** 2) + (climate_std / 2) ** 2) / (len(values) + 1)
    )
    values, background = values / unit, background / unit
    usual, width = np.array([-0.5, 1, 0, -2.5]), np.array([0.3, 0.15, 0.5, 1.5])

    def model(terms: np.ndarray) -> AmountError:
        return AmountError(terms[0], terms[1], *np.exp(terms[2:]))

    def cost(terms: np.ndarray) -> float:
        mean, size = model(terms).mean(background), model(terms).size(background)
        wet = ((values - mean) / size) ** 2 / 2 + np.log(size)
        fit = np.where(values > 0, wet, -special.log_ndtr(-mean / size)).sum()
        return float(fit + (((terms - usual) / width) ** 2).sum() / 2)

    best = model(optimize.minimize(cost, usual, method="L-BFGS-B").x)
    return replace(best, intercept=best.intercept * unit, least=best.least * unit)


def map_to_cells(
    error: AmountError,
    share: float,
    cells: np.ndarray,
    weights: np.ndarray,
    power: float,
    measured: float | None,
) -> tuple[float, float]:
    """Return the shift and the factor that turn a report into the value of its cell.

    A cell has only a `share` of the error, so the same mean after the anamorphosis would be too
    little rain. The background's `cells`, with these `weights`, are to add up to the total that was
    `measured`. Without one, they keep their own mean before and after the anamorphosis.
    """
    every, count = slice(None, None, 1 + len(cells) // 20_000), weights.sum()
    cells, weights = cells[every], weights[every] / weights[every].sum()
    unit, whole = float(weights @ error.size(cells)), weights @ error.amounts(cells, power)
    total = count * weights @ cells ** (1 / power) if measured is None else measured
    wanted = (total + PRIOR_REPORTS * whole) / (count + PRIOR_REPORTS)
    level = (count * weights @ cells + PRIOR_REPORTS * weights @ error.amounts(cells, 1)) / (
        count + PRIOR_REPORTS
    )

    def misfits(terms: np.ndarray) -> list[float]:
        own = error.mapped(terms[0] * unit, np.exp(terms[1]), share)
        kept = (weights @ own.amounts(cells, 1) - level) / unit if measured is None else terms[1]
        return [((weights @ own.amounts(cells, power)) ** power - wanted**power) / unit, kept]

    shift, factor = optimize.least_squares(misfits, [0, 0], bounds=([-3, -2], [3, 2])).x
    return float(shift * unit), float(np.exp(factor))

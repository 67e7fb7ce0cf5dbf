"""Scores of an ensemble, from its values beside those that it is judged by."""

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from scores.probability import brier_score_for_ensemble, crps_for_ensemble
from xarray.groupers import UniqueGrouper

from xguard.arguments import listed
from xguard.grid.axes import UNNAMED
from xguard.grid.output import conforming
from xguard.grid.thresholds import Thresholds, by_variable
from xguard.summary import announce
from xguard.verification.ensemble import LEAD, ScoredEnsemble

MEMBER = "realization"
BINS = 10  # Probabilities are rounded to one part in this many, for a reliability diagram.
SEED = 0x7E51F1ED  # This is unlike any seed that made a user's test data.
DESCRIPTIONS = {  # Each score has a description, and may have the variable's units.
    "count": ("number of values scored", False),
    "rmse": ("root mean square error of the ensemble mean", True),
    "bias": ("ensemble mean less the reference", True),
    "crps": ("fair continuous ranked probability score", True),
    "spread": ("root mean variance of the members", True),
    "spread_skill": ("expected over actual RMSE", False),
    "coverage": ("share of the reference inside the central interval", False),
    "rank_histogram": ("share of the reference at each rank among the members", False),
    "brier": ("fair Brier score for exceeding the threshold", False),
    "reliability": ("share of exceedances among values with about this probability", False),
    "sharpness": ("share of the values with about this probability of exceedance", False),
    "correlation": ("correlation of anomalies from the climate", False),
    "skill_climatology": ("one less the mean square error over that of the climate", False),
    "skill_persistence": ("one less the mean square error over that of persistence", False),
    "trained": ("share of the values at times that the model was fitted on", False),
}
type By = Hashable | xr.DataArray | Sequence[Hashable | xr.DataArray] | None


def score_pairs(
    pairs: xr.Dataset,
    by: Sequence[Hashable],
    *,
    thresholds: Sequence[float],
    interval: float,
    units: str | None,
) -> xr.Dataset:
    """Score the `members` in `pairs`, keeping apart the dimensions or coordinates in `by`.

    `pairs` also holds the `truth`, its `error` as a standard deviation, the `climate`'s mean, a
    `weight`, and `persistence` and `trained` where they are known.
    """
    members = pairs.members
    if members.chunks:
        members = members.copy(data=members.variable.chunk({MEMBER: -1}).data)
    members, truth, count = members.astype(float), pairs.truth, members.sizes[MEMBER]
    mean, variance = members.mean(MEMBER, skipna=False), members.var(MEMBER, ddof=1, skipna=False)
    error, anomalies = mean - truth, (mean - pairs.climate, truth - pairs.climate)
    # Members get the instrument's noise, so that a reliable ensemble looks so against a noisy
    # reference.
    seen = members + pairs.error * _normal(members) if pairs.error.any() else members
    # Ties share their ranks, as in `scores`, which would compute its histogram at once.
    lowest, highest = (seen < truth).sum(MEMBER), (seen <= truth).sum(MEMBER)
    rank = xr.DataArray(np.arange(count + 1), {"rank": np.arange(count + 1)})
    pointwise = {"ensemble_member_dim": MEMBER, "preserve_dims": "all"}
    terms = {
        "bias": error,
        "square": error**2,
        "variance": variance,
        "noise": pairs.error**2,
        "crps": crps_for_ensemble(seen, truth, method="fair", **pointwise),
        "rank_histogram": ((lowest <= rank) & (highest >= rank)) / (1 + highest - lowest),
        **{f"anomaly{i}": anomalies[i] for i in (0, 1)},
        **{f"product{i}{j}": anomalies[i] * anomalies[j] for i, j in ((0, 0), (0, 1), (1, 1))},
        **({"trained": pairs.trained} if "trained" in pairs else {}),
    }
    if len(thresholds):
        terms["brier"] = brier_score_for_ensemble(
            seen,
            truth,
            event_thresholds=sorted(thresholds),
            event_threshold_operator=operator.gt,
            **pointwise,
        )
        limit = terms["brier"]["threshold"]
        chance = xr.DataArray(np.arange(BINS + 1), {"probability": np.arange(BINS + 1) / BINS})
        terms["sharpness"] = ((seen > limit).mean(MEMBER) * BINS).round() == chance
        terms["exceeded"] = terms["sharpness"] & (truth > limit)
    if "persistence" in pairs:
        terms["persisted"] = (pairs.persistence - truth) ** 2
        terms["rival"] = error.where(pairs.persistence.notnull()) ** 2
    result = _finished(_averaged(terms, error.notnull(), pairs, by), count, interval)
    for name, score in result.items():
        text, dimensional = DESCRIPTIONS[str(name)]
        score.attrs = {"long_name": text, "units": (units or "1") if dimensional else "1"}
    result["rank"].attrs = {"long_name": "members below the reference", "units": "1"}
    if "threshold" in result.coords:
        result["threshold"].attrs = {"long_name": "threshold", "units": units or "1"}
        result["probability"].attrs = {"long_name": "share of members above it", "units": "1"}
    result["count"].encoding["dtype"] = "float64"  # Older versions of CF have no long integers.
    result["coverage"].attrs["interval"] = interval
    return result


def _normal(like: xr.DataArray) -> xr.DataArray:
    if like.chunks:
        return like.copy(data=da.random.default_rng(SEED).standard_normal(like.shape, like.chunks))
    return like.copy(data=np.random.default_rng(SEED).standard_normal(like.shape))


def _averaged(
    terms: dict[str, xr.DataArray], valid: xr.DataArray, pairs: xr.Dataset, by: Sequence[Hashable]
) -> xr.Dataset:
    weight = pairs.weight.where(valid, 0)
    weighted = {name: term.fillna(0) * weight for name, term in terms.items()}
    sums = xr.Dataset(weighted | {"weight": weight, "count": valid.astype(int)})
    labels = [name for name in by if name not in valid.dims]
    kept = {dim for name in by for dim in pairs[name].dims}
    sums = sums.sum([dim for dim in valid.dims if dim not in kept])
    if labels:
        groupers = {
            name: UniqueGrouper() for name in by if name in labels or _shares(pairs, name, labels)
        }
        sums = sums.groupby(groupers).sum()
    means = sums / sums.weight.where(sums.weight > 0)
    return means.assign(count=sums["count"].fillna(0).astype(int))


def _shares(pairs: xr.Dataset, dim: Hashable, labels: Sequence[Hashable]) -> bool:
    return any(dim in pairs[name].dims for name in labels)


def _finished(means: xr.Dataset, members: int, interval: float) -> xr.Dataset:
    def ratio(a: xr.DataArray, b: xr.DataArray) -> xr.DataArray:
        return a / b.where(b > 0)

    # The reference is as likely at each rank, so an interval takes whole ranks and parts of two.
    low, high = (members + 1) * (1 - interval) / 2, (members + 1) * (1 + interval) / 2
    inside = (np.minimum(means["rank"] + 1, high) - np.maximum(means["rank"], low)).clip(0)
    covariance = {
        (i, j): means[f"product{i}{j}"] - means[f"anomaly{i}"] * means[f"anomaly{j}"]
        for i, j in ((0, 0), (0, 1), (1, 1))
    }
    expected = (1 + 1 / members) * means["variance"] + means["noise"]
    scores = {
        "rmse": means["square"] ** 0.5,
        "spread": means["variance"] ** 0.5,
        "spread_skill": ratio(expected, means["square"]) ** 0.5,
        "coverage": (means["rank_histogram"] * inside).sum("rank", skipna=False),
        "correlation": ratio(
            covariance[0, 1], (covariance[0, 0] * covariance[1, 1]).clip(0) ** 0.5
        ),
        "skill_climatology": 1 - ratio(means["square"], means["product11"]),
    }
    if "exceeded" in means:
        scores["reliability"] = ratio(means["exceeded"], means["sharpness"])
    if "persisted" in means:
        scores["skill_persistence"] = 1 - ratio(means["rival"], means["persisted"])
    result = means.assign(scores)
    return result[[name for name in DESCRIPTIONS if name in result]]


def _items(by: By) -> list[Any]:
    return [] if by is None else list(by) if isinstance(by, list | tuple) else [by]


def regions_in(by: By) -> dict[Hashable, xr.DataArray]:
    return {item.name or "region": item for item in _items(by) if isinstance(item, xr.DataArray)}


def score_and_report(
    call: str,
    ensemble: ScoredEnsemble,
    pairs: Mapping[Hashable, xr.Dataset],
    details: Mapping[str, str],
    by: By,
    thresholds: Thresholds | Mapping[Hashable, Thresholds] | None,
    interval: float,
) -> xr.Dataset:
    """Score each variable's `pairs`, and give the call's summary."""
    if not 0 < interval < 1:
        raise ValueError(f"interval={interval!r}: give a probability, such as 0.9.")
    names = [(i.name or "region") if isinstance(i, xr.DataArray) else i for i in _items(by)]
    names = [LEAD if name == "lead" else name for name in names]
    limits, parts = by_variable(thresholds, ensemble.frames, list(pairs)), []
    for variable, own in pairs.items():
        offered = {*own.coords, *own.dims} - {"realization", "pair", "frame"}
        if stray := set(names) - offered:
            raise ValueError(
                f"by= names {listed(stray)}. Give some of {listed(sorted(offered, key=str))}."
            )
        wanted = limits.get(variable, [])
        part = score_pairs(
            own, names, thresholds=wanted, interval=interval, units=ensemble.gridded.units(variable)
        )
        prefix = "" if variable == UNNAMED else f"{variable}_"
        parts.append(
            part.rename({n: f"{prefix}{n}" for n in (*part, "threshold") if n in part.variables})
        )

    known = ensemble.transform is not None
    lines = {**details, "climate": "the model's" if known else "the reference's mean at each place"}
    if (trained := ensemble.trained) is not None and trained.any():
        lines["warning"] = (
            f"{trained.mean():.0%} of the frames are at times that the model was fitted on"
        )
    members = ensemble.frames.sizes[MEMBER]
    announce(f"xguard.{call}: {members} members, {len(ensemble.steps)} frames", lines)
    result = xr.merge(parts, join="outer", compat="override")
    result.attrs = {f"xguard_{label}": text for label, text in lines.items()}
    return conforming(result, "Scores of an ensemble")

"""Scores of an ensemble, from its values beside those that it is judged by."""

import operator
from collections.abc import Hashable, Sequence

import dask.array as da
import numpy as np
import xarray as xr
from scores.probability import brier_score_for_ensemble, crps_for_ensemble
from xarray.groupers import UniqueGrouper

MEMBER = "realization"
SEED = 0x7E51F1ED  # unlike any that made a user's test data
DESCRIPTIONS = {  # and whether the score has the variable's units
    "count": ("number of values scored", False),
    "rmse": ("root mean square error of the ensemble mean", True),
    "bias": ("ensemble mean less the reference", True),
    "crps": ("fair continuous ranked probability score", True),
    "spread": ("root mean variance of the members", True),
    "spread_skill": ("expected over actual RMSE", False),
    "coverage": ("share of the reference inside the central interval", False),
    "rank_histogram": ("share of the reference at each rank among the members", False),
    "brier": ("fair Brier score for exceeding the threshold", False),
    "correlation": ("correlation of anomalies from the climate", False),
    "skill_climatology": ("one less the mean square error over that of the climate", False),
    "skill_persistence": ("one less the mean square error over that of persistence", False),
    "trained": ("share of the values at times that the model was fitted on", False),
}


def scored(
    pairs: xr.Dataset,
    by: Sequence[Hashable],
    *,
    thresholds: Sequence[float],
    interval: float,
    units: str | None,
) -> xr.Dataset:
    """`pairs` holds the `members`, and what they are judged by.

    That is the `truth`, its `error` as a standard deviation, the `climate`'s mean, `persistence`
    and `trained` where known, and a `weight`. `by` names dimensions or coordinates to keep.
    """
    members = pairs.members
    if members.chunks:
        members = members.copy(data=members.variable.chunk({MEMBER: -1}).data)
    members, truth, count = members.astype(float), pairs.truth, members.sizes[MEMBER]
    mean, variance = members.mean(MEMBER, skipna=False), members.var(MEMBER, ddof=1, skipna=False)
    miss, anomalies = mean - truth, (mean - pairs.climate, truth - pairs.climate)
    # As the instrument would see them, so that a reliable ensemble looks so against a noisy one.
    seen = members + pairs.error * _normal(members) if pairs.error.any() else members
    # Ties share their ranks, as in `scores`, which would compute its histogram at once.
    lowest, highest = (seen < truth).sum(MEMBER), (seen <= truth).sum(MEMBER)
    rank = xr.DataArray(np.arange(count + 1), {"rank": np.arange(count + 1)})
    pointwise = {"ensemble_member_dim": MEMBER, "preserve_dims": "all"}
    terms = {
        "bias": miss,
        "square": miss**2,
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
    if "persistence" in pairs:
        terms["persisted"] = (pairs.persistence - truth) ** 2
        terms["rival"] = miss.where(pairs.persistence.notnull()) ** 2
    result = _finished(_averaged(terms, miss.notnull(), pairs, by), count, interval)
    for name, score in result.items():
        text, dimensional = DESCRIPTIONS[str(name)]
        score.attrs = {"long_name": text, "units": (units or "1") if dimensional else "1"}
    result["rank"].attrs = {"long_name": "members below the reference", "units": "1"}
    if "threshold" in result.coords:
        result["threshold"].attrs = {"long_name": "threshold", "units": units or "1"}
    result["count"].encoding["dtype"] = "float64"  # older versions of CF have no long integers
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
    if "persisted" in means:
        scores["skill_persistence"] = 1 - ratio(means["rival"], means["persisted"])
    result = means.assign(scores)
    return result[[name for name in DESCRIPTIONS if name in result]]

"""What an instrument at a place would read beyond the grid's value: its bias and its own error."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy.spatial import KDTree

from xguard.assimilation.kriging import BUDDIES, FEWEST_PLACES, draw_fields
from xguard.assimilation.noise import Noise, Purpose, stream_key
from xguard.grid.clock import Clock
from xguard.grid.gridded import Gridded
from xguard.grid.units import conversion
from xguard.grid.variables import is_air_temperature
from xguard.observations.bias import LAPSE_RATE, TERM_GROUPS, TERMS, cycles, ground_of
from xguard.observations.bias_table import EXTENT, SavedBias
from xguard.observations.operator import interpolation
from xguard.observations.places import Places
from xguard.observations.representativeness import LEAST_FACTOR
from xguard.observations.table import PLACE
from xguard.priors.covariance import Normal
from xguard.priors.space_time import Sites


@dataclass(frozen=True)
class SiteErrors:
    """Each member's bias at each place, as `weights` (members, places, TERMS), and the error.

    That has the standard `deviation` (places,), which varies with the harmonics by `cycle`, and the
    serial correlation `persistence`. The rows of `root` are factors of what `listed` places share.
    """

    weights: np.ndarray
    deviation: np.ndarray
    cycle: np.ndarray
    persistence: np.ndarray
    listed: np.ndarray
    root: np.ndarray
    noise: Noise

    def drawn(self, member: int, steps: np.ndarray, clock: Clock) -> np.ndarray:
        """Return one member's bias plus error, as (steps, places), for ascending `steps`."""
        # The first step is part of the key, or each day of a cycle would get the same errors.
        normal = self.noise.of(slice(member, member + 1)).at(
            int(clock.keys(steps)[0]), Purpose.OBSERVATION
        )
        errors, shared = (
            normal(len(steps) * size).view(len(steps), size).numpy()
            for size in (len(self.listed), self.root.shape[1])
        )
        rooted = self.root.any(1)
        errors[:, np.flatnonzero(self.listed)[rooted]] = shared @ self.root[rooted].T
        for row, gap in enumerate(np.diff(steps), 1):
            rho = self.persistence**gap
            errors[row] = rho * errors[row - 1] + np.sqrt(1 - rho**2) * errors[row]
        design = cycles(clock, steps)
        size = self.deviation * (1 + design[:, 1:] @ self.cycle.T).clip(LEAST_FACTOR)
        return (design @ self.weights[member].T + size * errors).astype(np.float32)


def site_errors(
    saved: SavedBias,
    name: Hashable,
    places: Places,
    index: np.ndarray,
    gridded: Gridded,
    members: np.ndarray,
    seed: int,
) -> SiteErrors | None:
    """Describe the `places` at these fractional indices, or return None if `name` has no table.

    A place in the table gets its own bias and error. The bias of any other is kriged from the
    table's, with height as a covariate, and its error is that of its nearest stations.
    """
    sites, biases = saved.biases.sites, saved.biases
    extended = sites.reindex(columns=EXTENT).fillna(0).any(axis=1)
    if not len(own := np.flatnonzero((sites["quantity"] == str(name)) & ~extended)):
        return None
    site, shared = _matched(saved, str(name), places, index), saved.shared
    listed, keys = site >= 0, [stream_key(name, member) for member in members]
    noise = Noise(seed, keys, torch.device("cpu"))
    normal = noise.at(0, Purpose.PARAMETERS)

    sizes, vectors = np.linalg.eigh(biases.covariance[site[listed]])
    draws = normal(sizes.size).view(len(members), -1, len(TERMS), 1).numpy()
    weights = np.zeros((len(members), len(site), len(TERMS)), np.float32)
    roots = vectors * np.sqrt(sizes.clip(0))[:, None]
    weights[:, listed] = biases.weights[site[listed]] + (roots @ draws)[..., 0]
    known = np.isfinite(biases.noise[own])
    variance = np.where(
        np.isnan(biases.noise), biases.noise[own][known].sum() / max(known.sum(), 1), biases.noise
    )
    alike = np.repeat(site[:, None], BUDDIES, 1)

    if (others := ~listed & np.isfinite(index[:, 0])).any():
        heights = places.table["altitude"].values[others] if "altitude" in places.table else np.nan
        describe = partial(_Heights, name=name, gridded=gridded)
        weights[:, others], alike[others] = _from_neighbours(
            saved, own, describe, index[others], heights, normal
        )

    count = len(sites)
    cycle, persistence, root = (
        (shared.cycle, shared.persistence, shared.root)
        if shared
        else (np.zeros((count, len(TERMS) - 1)), np.zeros(count), np.zeros((count, 0)))
    )
    return SiteErrors(
        weights,
        np.sqrt(variance[alike].mean(1)),
        cycle[alike].mean(1),
        persistence[alike].mean(1),
        listed,
        root[site[listed]],
        noise,
    )


def _from_neighbours(
    saved: SavedBias,
    own: np.ndarray,
    describe: Callable[..., _Heights],
    index: np.ndarray,
    heights: np.ndarray | float,
    normal: Normal,
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the bias (members, places, TERMS) of new places from the table's sites `own`.

    Also return the sites (places, BUDDIES) whose errors each place takes.
    """
    biases, wanted = saved.biases, describe(index, heights)
    at = biases.sites.reindex(columns=PLACE[: index.shape[1]]).to_numpy(float)
    placed = own[np.isfinite(at[own, 0])]
    weights = normal(len(index) * len(TERMS)).unflatten(1, (len(index), -1)).numpy()
    # Very few stations say only how large a bias may be.
    weights *= np.sqrt(np.mean(biases.weights[own] ** 2, 0))
    alike = np.resize(own, (1, BUDDIES))
    if len(placed) >= FEWEST_PLACES:
        given = describe(at[placed], saved.altitude[placed])
        near = KDTree(given.points).query(wanted.points, range(1, BUDDIES + 1))[1]
        alike, (stations, targets) = placed[near % len(placed)], _as_sites(given, wanted)
        fields = torch.tensor(biases.weights[placed].T - np.eye(len(TERMS), 1) * given.lapse)
        for terms in (terms for terms in TERM_GROUPS if fields[terms].any()):
            error = torch.tensor(biases.covariance[placed][:, terms, terms].mean(1))
            drawn = draw_fields(stations.having(noise=error), fields[terms], targets, normal)
            weights[..., terms] = drawn.transpose(0, 1)
    weights[..., 0] += wanted.lapse
    return weights, alike


def _matched(saved: SavedBias, name: str, places: Places, index: np.ndarray) -> np.ndarray:
    """Return each place's site in the table, or -1. One without its name is found by position."""
    rows = pd.DataFrame(dict(zip(PLACE, index.T, strict=False)))
    rows = rows.assign(quantity=name, site=np.arange(len(rows)), **dict.fromkeys(EXTENT, 0.0))
    rows["station"] = places.table["station"].values if "station" in places.table else ""
    site, sites = saved.find(rows), saved.biases.sites
    if PLACE[0] in sites and places.feature:
        nameless = replace(saved.biases, sites=sites.drop(columns="station", errors="ignore"))
        site = np.where(site >= 0, site, replace(saved, biases=nameless).find(rows))
    return site


class _Heights:
    """The `points` at fractional indices, how far they lie `above` the ground, and their `lapse`.

    If the grid has no ground, heights are above the sea, and give no lapse by themselves.
    """

    def __init__(
        self, index: np.ndarray, altitude: np.ndarray | float, name: Hashable, gridded: Gridded
    ) -> None:
        grid, ground = gridded.grid, ground_of(gridded)
        operator = interpolation(index, np.zeros(len(index), int), grid, np.ones(grid.cells, bool))
        self.points, self.lapse = (operator @ grid.points()).round(9), np.zeros(len(index))
        self.above = altitude - (np.zeros(len(index)) if ground is None else operator @ ground)
        if ground is not None and is_air_temperature(gridded.ds[name]):
            kelvin = conversion("K", gridded.units(name), "")[0]
            self.lapse = -LAPSE_RATE * kelvin * np.nan_to_num(self.above)


def _as_sites(given: _Heights, wanted: _Heights) -> list[Sites]:
    """Take height as a covariate if every station and place has one."""
    known = np.isfinite(given.above).all() and np.isfinite(wanted.above).all()
    mean, deviation = given.above.mean(), given.above.std()
    count = int(bool(known and deviation))
    return [
        Sites.of(
            torch.tensor(own.points),
            torch.tensor((own.above - mean) / (deviation or 1))[:, None][:, :count],
        )
        for own in (given, wanted)
    ]

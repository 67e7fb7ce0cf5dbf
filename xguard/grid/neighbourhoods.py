"""Split a crowded frame's observations into local solves, as in Vecchia's (1988) approximation.

A sparse subset covers the whole domain, and ever denser ones follow. Each group of neighbours is
conditioned on the nearest observations that came before it, so large scales are not lost.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

BLOCK = 512  # A local solve has this many observations.
OWN_SHARE = 0.45  # At most this share of them is new, and the others came before.
DENSER = 4  # Each subset brings the density to this multiple of the one before.


class Neighbourhoods(NamedTuple):
    """The observations `rows` (solves, size), of which each solve's last are its `own`."""

    rows: Tensor
    own: Tensor


def neighbourhoods(places: Tensor) -> Neighbourhoods:
    """Group the observations at `places` (count, dimensions)."""
    points = places.cpu().double().numpy()
    order, size = np.random.default_rng(0).permutation(len(points)), min(BLOCK, len(points))
    solves, counts, done = [order[:size]], [size], np.zeros(len(points), bool)
    done[order[:size]] = True
    while (stop := int(done.sum())) < len(points):
        tree = KDTree(points[order[: DENSER * stop]])
        for own in _compact(order[stop : DENSER * stop], points, max(1, int(OWN_SHARE * size))):
            wanted = min(tree.n, 2 * DENSER * size)
            near = order[tree.query(points[own].mean(0), [*range(1, wanted + 1)])[1]]
            # The first subset is added, so that there are always enough.
            near = np.union1d(near[done[near]], order[:size])
            distance = KDTree(points[own]).query(points[near])[0]
            solves.append(np.append(near[distance.argsort(stable=True)[: size - len(own)]], own))
            counts.append(len(own))
            done[own] = True
    own = np.arange(size) >= size - np.array(counts)[:, None]
    return Neighbourhoods(*(torch.tensor(a, device=places.device) for a in (np.stack(solves), own)))


def _compact(members: np.ndarray, points: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """Cut across the longest side, until no group has more than `most` members."""
    if (groups := -(-len(members) // most)) == 1:
        yield members
        return
    ordered = members[
        points[members, np.ptp(points[members], axis=0).argmax()].argsort(stable=True)
    ]
    for half in np.split(ordered, [len(members) * (groups // 2) // groups]):
        yield from _compact(half, points, most)

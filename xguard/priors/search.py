"""Minimise a costly score over a grid of candidates, without trying them all."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import product


def descend(score: Callable[..., float], sizes: Sequence[int]) -> tuple[int, ...]:
    """Return the indices at which `score(*indices)` is lowest.

    It begins at the best of every third candidate, and moves to a better neighbour while it can.
    """
    known = cache(lambda indices: score(*indices))
    best = min(product(*(range(min(1, size - 1), size, 3) for size in sizes)), key=known)
    while True:
        near = (range(max(0, i - 1), min(size, i + 2)) for i, size in zip(best, sizes, strict=True))
        better = min(product(*near), key=known)
        if not known(better) < known(best):
            return best
        best = better

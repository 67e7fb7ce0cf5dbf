"""Video of discs and squares that slide over a torus and bounce off each other."""

from itertools import combinations

import numpy as np
import xarray as xr

from xguard.arguments import whole_number
from xguard.datasets.simulation import generator, labelled

LENGTH, RADIUS = 64, 7.0
SPEED = 1.2  # This is the standard deviation of a frame's motion along each axis.
BRIGHTNESS, SQUARE = (1.0, 0.75, 0.5), (False, True, False)
SUBSTEPS = 8


def _apart(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - b + LENGTH / 2) % LENGTH - LENGTH / 2


def move(places: np.ndarray, velocities: np.ndarray, frames: int) -> tuple[np.ndarray, np.ndarray]:
    """Move the shapes, which collide as elastic discs. Arrays are (cases, frames, shapes, 2)."""
    places, velocities, path = places.copy(), velocities.copy(), []
    for _ in range(frames):
        path.append((places.copy(), velocities.copy()))
        for _ in range(SUBSTEPS):
            places += velocities / SUBSTEPS
            for i, j in combinations(range(places.shape[1]), 2):
                line = _apart(places[:, i], places[:, j])
                squared = (line**2).sum(1, keepdims=True)
                closing = ((velocities[:, j] - velocities[:, i]) * line).sum(1, keepdims=True)
                impulse = (squared < (2 * RADIUS) ** 2) * closing.clip(0) / squared * line
                velocities[:, i] += impulse
                velocities[:, j] -= impulse
    return np.stack([each[0] for each in path], 1), np.stack([each[1] for each in path], 1)


def render(places: np.ndarray, points: int) -> np.ndarray:
    """Draw (..., y, x) from (..., shapes, 2). Soft edges show motion of less than a pixel."""
    video = np.zeros((*places.shape[:-2], points, points), np.float32)
    pixels = np.arange(points) * LENGTH / points
    for i, (brightness, square) in enumerate(zip(BRIGHTNESS, SQUARE, strict=True)):
        offsets = abs(_apart(pixels, places[..., i, :, None])).astype(np.float32)
        y, x = offsets[..., 0, :, None], offsets[..., 1, None, :]
        depth = 0.8 * RADIUS - np.maximum(y, x) if square else RADIUS - np.hypot(y, x)
        np.maximum(video, brightness * (0.5 + depth / 2).clip(0, 1), out=video)
    return video


def shapes(
    frames: int = 16, *, trajectories: int | None = None, points: int = 64, seed: int = 0
) -> xr.Dataset:
    """Grey video, `points` pixels a side, in which three shapes move and collide. Both axes wrap.

    Without `trajectories` there is one, and no such dimension.
    """
    rng, size = generator(frames, trajectories, seed), (trajectories or 1, len(SQUARE), 2)
    places, crowded = np.zeros(size), np.ones(size[0], bool)
    while crowded.any():
        places[crowded] = rng.uniform(0, LENGTH, places[crowded].shape)
        gaps = [np.hypot(*_apart(a, b).T) for a, b in combinations(places.swapaxes(0, 1), 2)]
        crowded = np.min(gaps, 0) < 2 * RADIUS
    return labelled(
        render(
            move(places, SPEED * rng.standard_normal(size), frames)[0],
            whole_number("points", points, 8),
        ),
        frame_step=1.0,
        length=LENGTH,
        title="Colliding shapes",
        name="brightness",
        long_name="brightness",
        model=None,
        single=trajectories is None,
    )

"""What the simulators share: sizes, the cache of long runs, and labels."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pooch
import xarray as xr

from xguard.arguments import whole_number
from xguard.files import replacing
from xguard.version import __version__

CACHED_VALUES = 2**22  # A run with this many values is worth keeping on disk.


def generator(frames: int, trajectories: int | None, seed: int) -> np.random.Generator:
    """Check a run's arguments, and return the random source of its starts."""
    whole_number("frames", frames, 1)
    if trajectories is not None:
        whole_number("trajectories", trajectories, 1)
    return np.random.default_rng(whole_number("seed", seed, 0))


def cached(name: str, start: np.ndarray, frames: int, run: Callable[[], np.ndarray]) -> np.ndarray:
    """Return `run()`, which goes from `start` for `frames`, in float32. Long runs are cached."""
    if start.size * frames < CACHED_VALUES:
        return run().astype(np.float32)
    key = hashlib.sha256(f"{__version__} {frames}".encode() + start.tobytes()).hexdigest()[:24]
    path = Path(pooch.os_cache("xguard")) / f"{name}-{key}.npz"
    # The file may be absent, or damaged, which the archive's CRC shows.
    with suppress(Exception), np.load(path) as file:
        return file["u"]
    values = run().astype(np.float32)
    # A full or read-only home costs only time.
    with suppress(OSError), replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, u=values)
    return values


def labelled(
    u: np.ndarray,
    *,
    frame_step: float,
    length: float,
    title: str,
    long_name: str,
    model: str | None,
    single: bool,
    name: str = "u",
) -> xr.Dataset:
    """Label `u` (trajectories, frames, *space) on axes of `length`, naming the shipped `model`."""
    count, frames, *shape = u.shape
    space = {
        dim: (dim, np.arange(size) * length / size, {"long_name": "position", "units": "1"})
        for dim, size in zip(("y", "x")[-len(shape) :], shape, strict=True)
    }
    named = {"xguard_model": model} if model else {}
    ds = xr.Dataset(
        {
            name: (
                ("trajectory", "time", *space),
                u,
                {"long_name": long_name, "units": "1", **named},
            )
        },
        {
            "trajectory": np.arange(count),
            "time": ("time", np.arange(frames) * frame_step, {"long_name": "time", "units": "1"}),
            **space,
        },
        {"title": title, **named},
    )
    return ds.isel(trajectory=0, drop=True) if single else ds

"""Progress bars. The environment variable TQDM_DISABLE=1 hides them."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import slices_from_chunks
from dask.base import get_scheduler
from tqdm import tqdm
from tqdm.dask import TqdmCallback

from xguard.summary import logger


def _style() -> dict[str, Any]:
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    silenced = {} if logger.isEnabledFor(logging.INFO) else {"disable": True}
    return silenced | {
        "bar_format": "{desc} {percentage:3.0f}%|{bar:20}| {elapsed}<{remaining}{postfix}",
        "leave": False,
        "delay": 1,
        "mininterval": 0.25 if watched else 30,  # A log file needs few lines.
    }


def current_client() -> Any:
    """Return the `distributed` client, if that is dask's scheduler."""
    owner = getattr(get_scheduler(), "__self__", None)
    return owner if hasattr(owner, "nthreads") else None


def compute_with_progress(
    receipts: list[Any], samples: da.Array | None, *others: Any
) -> tuple[Any, ...]:
    """Compute the `samples`, the `others`, and the `receipts`, which the bar counts, together.

    The graph is not optimised, since dask would do so for each kind of collection apart, and sample
    twice.
    """
    if (client := current_client()) is None:
        with TqdmCallback(desc="sampling", tqdm_class=tqdm, **_style()):
            if samples is None:
                return None, *dask.compute(*others, receipts, optimize_graph=False)
            return dask.compute(samples, *others, receipts, optimize_graph=False)
    from distributed import as_completed

    # Blocks are fetched as they finish, so that no worker has to hold the whole.
    whole, blocks, places = None, [], []
    if samples is not None:
        whole, places = np.empty(samples.shape, samples.dtype), slices_from_chunks(samples.chunks)
        blocks = samples.to_delayed(optimize_graph=False).ravel().tolist()
    parts = [*blocks, *receipts, dask.delayed([*others, receipts])]
    *futures, rest = client.compute(parts, optimize_graph=False)
    place_of = dict(zip(futures, places, strict=False))
    try:
        with tqdm(desc="sampling", total=len(receipts), **_style()) as bar:
            for future, value in as_completed(futures, with_results=True):
                if whole is not None and future in place_of:
                    whole[place_of[future]] = value
                else:
                    bar.update()
        return whole, *rest.result()
    finally:
        client.cancel([*futures, rest])


@contextmanager
def training_bar() -> Iterator[Callable[[float, str, float], None]]:
    with tqdm(desc="training", total=1000, miniters=0, **_style()) as bar:

        def show(fraction: float, stage: str, relative_error: float) -> None:
            bar.set_postfix_str(f"{stage}: held-out RMSE {relative_error:.3g} of Gaussian", False)
            bar.update(int(1000 * fraction) - bar.n)

        yield show

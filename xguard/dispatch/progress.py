"""Progress bars. The environment variable TQDM_DISABLE=1 hides them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import dask
from dask.base import get_scheduler
from tqdm import tqdm
from tqdm.dask import TqdmCallback


def _style() -> dict[str, Any]:
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return {
        "bar_format": "{desc} {percentage:3.0f}%|{bar:20}| {elapsed}<{remaining}{postfix}",
        "leave": False,
        "delay": 1,
        "mininterval": 0.25 if watched else 30,  # a log file needs few lines
    }


def current_client() -> Any:
    """The `distributed` client, if that is dask's scheduler."""
    owner = getattr(get_scheduler(), "__self__", None)
    return owner if hasattr(owner, "nthreads") else None


def computed(receipts: list[Any], *results: Any) -> tuple[Any, ...]:
    """The `results` and then the `receipts`, which the bar counts, from one computation.

    An array must come first, since dask returns arrays and delayed values grouped by kind. It would
    also optimise each kind apart, and so sample twice.
    """
    if (client := current_client()) is None:
        with TqdmCallback(desc="sampling", tqdm_class=tqdm, **_style()):
            return dask.compute(*results, receipts, optimize_graph=False)
    from distributed import as_completed

    parts = [r if dask.is_dask_collection(r) else dask.delayed(r) for r in results]
    futures = client.compute([*parts, *receipts], optimize_graph=False)
    blocks = futures[len(parts) :]
    try:
        for future in tqdm(as_completed(blocks), "sampling", len(blocks), **_style()):
            future.result()
        return *client.gather(futures[: len(parts)]), client.gather(blocks)
    finally:
        client.cancel(futures)


@contextmanager
def training_bar() -> Iterator[Callable[[float, str, float], None]]:
    with tqdm(desc="training", total=1000, miniters=0, **_style()) as bar:

        def show(fraction: float, stage: str, relative_error: float) -> None:
            bar.set_postfix_str(f"{stage}: held-out RMSE {relative_error:.3g} of Gaussian", False)
            bar.update(int(1000 * fraction) - bar.n)

        yield show

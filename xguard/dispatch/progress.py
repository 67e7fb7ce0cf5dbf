"""Progress bars. The environment variable TQDM_DISABLE=1 hides them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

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


def sampling_bar() -> TqdmCallback:
    """Follows a computation on one of dask's local schedulers."""
    return TqdmCallback(desc="sampling", tqdm_class=tqdm, **_style())


@contextmanager
def training_bar() -> Iterator[Callable[[float, str, float], None]]:
    with tqdm(desc="training", total=1000, miniters=0, **_style()) as bar:

        def show(fraction: float, stage: str, relative_error: float) -> None:
            bar.set_postfix_str(f"{stage}: held-out RMSE {relative_error:.3g} of Gaussian", False)
            bar.update(int(1000 * fraction) - bar.n)

        yield show

"""The summary that each call gives of what it did, through the logger `xguard`."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger("xguard")
_quiet = ContextVar("quiet", default=False)


class _Console(logging.Handler):
    """Writes to standard error, unless the application's own logging shows the record there."""

    def emit(self, record: logging.LogRecord) -> None:
        others = [*logger.handlers, *(logging.root.handlers if logger.propagate else ())]
        streams = (getattr(each, "stream", None) for each in others if each.level <= record.levelno)
        if sys.stderr is not None and not {sys.stderr, sys.stdout} & set(streams):
            print(self.format(record), file=sys.stderr)


logger.addHandler(_Console())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def announce(headline: str, lines: Mapping[str, str]) -> None:
    if not _quiet.get():
        rows = (f"  {label + ':':<14}{text}" for label, text in lines.items())
        logger.info("%s", "\n".join([headline, *rows]))


@contextmanager
def quietly() -> Iterator[None]:
    """Leave out the summaries of the calls that this thread makes on the way to its own."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)

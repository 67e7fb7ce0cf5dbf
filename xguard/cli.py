"""The `xguard` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from xguard.version import __version__


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="xguard", description="Ensemble forecasting and data assimilation."
    )
    parser.add_argument("--version", action="version", version=f"xguard {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "assimilate sparse observations of a chaotic system, and forecast it"
    demo = commands.add_parser("demo", help=summary, description=summary.capitalize() + ".")
    demo.add_argument("--seed", type=int, default=0, help="chooses the truth and the noise")
    options = parser.parse_args(arguments)
    if options.seed < 0:
        demo.error(f"--seed {options.seed}: give a whole number of at least 0")

    from xguard.demo import run_demo  # after parsing, so that --help does not wait for torch

    try:
        run_demo(Path(), options.seed)
    except OSError as error:
        parser.exit(1, f"xguard: {error}\n")

"""The `xguard` command: its arguments and exit codes."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from xguard.version import __version__
lazy from xguard import commands  # So --help does not wait for torch.

EXPLAINED = (ValueError, OSError, MemoryError, FloatingPointError, RuntimeError)
INTERRUPTED = 130
SCHEDULERS = "threads, processes, synchronous, or a dask cluster's address or file"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = vars(parser.parse_args(arguments))

    try:
        getattr(commands, options.pop("command"))(**options)
    except EXPLAINED as error:
        parser.exit(1, f"xguard: {error}\n")
    except KeyboardInterrupt:
        parser.exit(INTERRUPTED, "xguard: interrupted. The same command carries on.\n")


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text}: give a whole number of at least 0")
    return int(text)


def _steps_or_duration(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"{text}: give NAME=VALUE")
    return name, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="xguard", description="Ensemble forecasting and data assimilation."
    )
    parser.add_argument("--version", action="version", version=f"xguard {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(
            name, help=summary, description=description, argument_default=argparse.SUPPRESS
        )

    fit = command("fit", "learn a prior from a record; run it again to resume")
    _add_shared(fit, "the model's file")
    fit.add_argument("--kind", choices=["gaussian", "diffusion", "interpolant"])
    fit.add_argument("--minutes", type=float, help="the training budget; 10 by default")
    fit.add_argument("--steps", type=_whole, help="a budget in optimiser steps")
    fit.add_argument("--periodic", nargs="+", metavar="DIM", help="dimensions that wrap")
    fit.add_argument("--forcing", nargs="+", metavar="NAME", help="variables that are known")
    fit.add_argument("--history", type=_whole, help="frames that a step depends on")
    fit.add_argument("--lag", type=_steps_or_duration, help="the model's step")
    fit.add_argument("--latent", action="store_true", help="model the codes of an autoencoder")

    forecast = command("forecast", "sample the frames that follow a record; run it again to resume")
    _add_sampling(forecast)
    forecast.add_argument("--lead", type=_steps_or_duration, required=True, help="as in 40 or 5D")
    forecast.add_argument("--start", nargs="+", metavar="TIME", help="for a hindcast from each")

    assimilate = command(
        "assimilate", "sample the state given observations; run it again to resume"
    )
    _add_sampling(assimilate)
    assimilate.add_argument("--obs", nargs="+", type=Path, help="files of observations")
    assimilate.add_argument("--time", nargs=2, metavar=("FIRST", "LAST"), help="the period")
    assimilate.add_argument("--error", type=float, help="of the observations, in the grid's units")
    assimilate.add_argument("--bias", help="'none' to trust the stations, or a table's path")
    assimilate.add_argument("--background", help="'none' to ignore it, or its error")
    assimilate.add_argument("--lag", type=_whole, help="0 is a filter")
    assimilate.add_argument("--match", nargs="+", type=_pair, metavar="GRID=OBSERVED")
    assimilate.add_argument("--columns", nargs="+", type=_pair, metavar="ROLE=COLUMN")
    assimilate.add_argument("--good-flags", nargs="+", metavar="FLAG", help="or 'all'")
    assimilate.add_argument("--no-qc", dest="qc", action="store_false", help="keep gross errors")
    assimilate.add_argument("--restart", type=Path, help="a file that carries a cycle on")

    verify = command("verify", "score an ensemble against a grid or stations")
    verify.add_argument("ensemble", type=Path)
    verify.add_argument("reference", nargs="+", type=Path, help="a grid, or files of observations")
    verify.add_argument("--by", nargs="+", help="such as lead, time or station")
    verify.add_argument("--thresholds", nargs="+", help="for the Brier score, as 0 or '10 mm/day'")
    verify.add_argument("--error", type=float, help="of the reference, in the ensemble's units")
    verify.add_argument("--bias", help="the path of a table of the stations' own biases")
    verify.add_argument("--match", nargs="+", type=_pair, metavar="GRID=OBSERVED")
    verify.add_argument("--columns", nargs="+", type=_pair, metavar="ROLE=COLUMN")
    verify.add_argument("--good-flags", nargs="+", metavar="FLAG", help="or 'all'")
    verify.add_argument("--model", help="for the climate, if the ensemble's own has moved")
    verify.add_argument("-o", "--output", type=Path, help="a .nc file for all the scores")
    verify.add_argument("--overwrite", action="store_true")
    verify.add_argument("--scheduler", help=SCHEDULERS)

    info = command("info", "describe a model or a result, or else this installation")
    info.add_argument("path", nargs="?", help="a model's file or shipped name, or a result")

    demo = command("demo", "assimilate sparse observations of a chaotic system, and forecast it")
    demo.add_argument("--seed", type=_whole, help="chooses the truth and the noise")
    return parser


def _add_shared(parser: argparse.ArgumentParser, output: str) -> None:
    parser.add_argument("grid", nargs="+", type=Path, help="NetCDF files, or a Zarr store")
    parser.add_argument("-o", "--output", type=Path, required=True, help=output)
    parser.add_argument("--overwrite", action="store_true", help="replace another run's output")
    parser.add_argument("--variables", nargs="+", metavar="NAME", help="use only these")
    parser.add_argument("--period", nargs=2, metavar=("FIRST", "LAST"), help="use only these times")
    parser.add_argument("--seed", type=_whole)
    parser.add_argument("--device", help="cpu or cuda; by default CUDA where there is one")
    parser.add_argument("--scheduler", help=SCHEDULERS)


def _add_sampling(parser: argparse.ArgumentParser) -> None:
    _add_shared(parser, "a .zarr store or a .nc file")
    parser.add_argument("--model", help="a file or a shipped name")
    parser.add_argument("--members", type=_whole)
    parser.add_argument("--method", help="coupled, enkf, guard, all-at-once or amortised")
    parser.add_argument("--forcing", type=Path, help="a file with the model's forcings")
    parser.add_argument("--chunks", nargs="+", type=_pair, metavar="DIM=SIZE")

"""The summary that each call gives of what it did."""

from collections.abc import Mapping


def announce(headline: str, lines: Mapping[str, str]) -> None:
    print(headline, *(f"  {label + ':':<14}{text}" for label, text in lines.items()), sep="\n")

"""Checks on the arguments that several calls take."""

import math
import numbers
import secrets
from typing import Any


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name}={value!r}: give a whole number of at least {least}.")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) < math.inf
    ):
        raise ValueError(f"{name}={value!r}: give a positive, finite number.")
    return float(value)


def chosen_seed(seed: int | None) -> int:
    """`seed`, or a new one small enough for an attribute of any NetCDF format."""
    if seed is None:
        return secrets.randbits(31)
    if whole_number("seed", seed, 0) >= 2**63:
        raise ValueError(f"seed={seed!r} does not fit a NetCDF attribute: give one below 2**63.")
    return int(seed)

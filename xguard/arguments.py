"""Checks on the arguments of public calls and settings. Each error gives the remedy."""

import math
import numbers
import secrets
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, fields
from typing import Any, NoReturn


def listed(names: Iterable[Hashable]) -> str:
    """Quote `names` for a message."""
    return ", ".join(repr(str(name)) for name in names) or "none"


def refuse(name: str, value: Any, remedy: str) -> NoReturn:
    raise ValueError(f"{name}={value!r}: give {remedy}.")


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        refuse(name, value, f"a whole number of at least {least}")
    return int(value)


def positive_number(name: str, value: Any, *, or_zero: bool = False) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not (0 < value < math.inf or (or_zero and value == 0)):
        refuse(name, value, "a positive, finite number" + (", or zero" if or_zero else ""))
    return float(value)


def one_of(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in list(choices):
        refuse(name, value, " or ".join(map(repr, choices)))
    return value


def instance_of(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        refuse(name, value, f"an xguard.{kind.__name__}")
    return value


def chosen_seed(seed: int | None) -> int:
    """Return `seed`, or draw one that is small enough for an attribute of any NetCDF format."""
    if seed is None:
        return secrets.randbits(31)
    if whole_number("seed", seed, 0) >= 2**63:
        raise ValueError(f"seed={seed!r} does not fit a NetCDF attribute: give one below 2**63.")
    return int(seed)


@dataclass(frozen=True, repr=False)
class Settings:
    """The base of the small, immutable objects that configure a sampler.

    One prints as the call that makes it, which results and stores record.
    """

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in fields(self))
        # A function is shown by its name, because its repr holds an address that changes.
        changed = (
            f"{field.name}={getattr(value, '__name__', None) or repr(value)}"
            for field, value in values
            if value != field.default
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    def check(self, name: str, check: Callable[..., Any], *terms: Any, **options: Any) -> None:
        """Apply one of this module's checks to a field, unless that is left at a default None."""
        value = getattr(self, name)
        if check is refuse or value is not None or getattr(type(self), name) is not None:
            check(f"{type(self).__name__}.{name}", value, *terms, **options)

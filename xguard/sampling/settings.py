"""What the small, immutable objects that configure a sampler have in common."""

import math
import numbers
from dataclasses import dataclass, fields
from typing import Any


def _shown(value: Any) -> str:
    return getattr(value, "__name__", None) or repr(value)  # a function's repr has its address


@dataclass(frozen=True, repr=False)
class Settings:
    """Checks its fields with errors that name them, and prints as the call that makes it."""

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in fields(self))
        changed = (f"{f.name}={_shown(value)}" for f, value in values if value != f.default)
        return f"{type(self).__name__}({', '.join(changed)})"

    def refuse(self, name: str, remedy: str) -> None:
        raise ValueError(f"{type(self).__name__}({name}={getattr(self, name)!r}): give {remedy}.")

    def require_choice(self, **choices: tuple[Any, ...]) -> None:
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                self.refuse(name, " or ".join(map(repr, allowed)))

    def require_kind(self, **kinds: type) -> None:
        for name, kind in kinds.items():
            if not isinstance(getattr(self, name), kind):
                self.refuse(name, f"an xguard.{kind.__name__}")

    def require_whole(self, **least: int) -> None:
        for name, bound in least.items():
            if self._given(name) and not self._number(name, numbers.Integral) >= bound:
                self.refuse(name, f"a whole number of at least {bound}")

    def require_positive(self, *names: str, or_zero: bool = False) -> None:
        for name in filter(self._given, names):
            value = self._number(name, numbers.Real)
            if not (0 < value < math.inf or (or_zero and value == 0)):
                self.refuse(name, "a positive number" + ", or zero" * or_zero)

    def _given(self, name: str) -> bool:
        """False for a None that stands for a default."""
        return getattr(self, name) is not None or getattr(type(self), name) is not None

    def _number(self, name: str, kind: type) -> float:
        value: Any = getattr(self, name)
        suitable = isinstance(value, kind) and not isinstance(value, bool)
        return float(value) if suitable else math.nan

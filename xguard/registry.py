"""Registries, through which a new prior, network, update or reader needs only its own file."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from importlib import import_module
from typing import Any


class Registry[T](Mapping[str, T]):
    """The implementations of one interface, by name.

    The first look-up imports every module of `package`, so a file that is put there and uses
    `register` is found without being named anywhere else.
    """

    def __init__(self, package: str) -> None:
        self._package = package
        self._entries: dict[str, T] = {}

    def register[Entry](self, *names: str) -> Callable[[Entry], Entry]:
        """Return a decorator that enters a class or a function under each of `names`."""

        def enter(entry: Any) -> Any:
            if taken := set(names) & set(self._entries):
                raise ValueError(f"{self._package} already has {sorted(taken)}. Use another name.")
            self._entries |= dict.fromkeys(names, entry)
            return entry

        return enter

    def enter(self, name: str, entry: T) -> None:
        """Enter one implementation, in the place of any other of that name."""
        self._entries[name] = entry

    @cached_property
    def _complete(self) -> dict[str, T]:
        for module in pkgutil.iter_modules(import_module(self._package).__path__):
            import_module(f"{self._package}.{module.name}")
        return self._entries

    def __getitem__(self, name: str) -> T:
        return self._complete[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._complete))

    def __len__(self) -> int:
        return len(self._complete)

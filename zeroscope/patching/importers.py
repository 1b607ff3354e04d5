"""Finds the modules that have imported a function by name.

A forked rank that looked into every module would copy a page of memory for each. So the fork server looks ahead.
"""

from __future__ import annotations

import sys
from itertools import takewhile
from types import ModuleType

_INDEXED = frozenset(
    {"parallelize_module", *(f"safe_{verb}_{scope}_grad" for verb in ("get", "set") for scope in ("full", "local"))}
)
"""The names that every run asks for. Any other is found too, only more slowly."""


class Importers:
    def __init__(self) -> None:
        self._holders: list[ModuleType] = []
        self._last = ""
        """The latest module in the index."""

    def _not_indexed(self) -> list[ModuleType]:
        names = list(takewhile(self._last.__ne__, reversed(sys.modules)))
        return [module for name in names if isinstance(module := sys.modules.get(name), ModuleType)]

    def index(self) -> None:
        """Only while no import is under way."""
        self._holders += [module for module in self._not_indexed() if not vars(module).keys().isdisjoint(_INDEXED)]
        self._last = next(reversed(sys.modules))

    def of(self, name: str, function: object) -> list[ModuleType]:
        is_indexed = self._last and name in _INDEXED
        modules = (
            [*self._holders, *self._not_indexed(), sys.modules["__main__"]] if is_indexed else sys.modules.values()
        )
        found = [
            module for module in list(modules) if isinstance(module, ModuleType) and vars(module).get(name) is function
        ]
        return list(dict.fromkeys(found))


IMPORTERS = Importers()

"""Changes to other libraries, kept in one list so that they can all be taken back."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from zeroscope.capture.process.importers import IMPORTERS

_ABSENT = object()
Function = Callable[..., Any]


class UnsupportedVersion(RuntimeError):
    """A library lacks a name that capture cannot do without."""


class _AfterImport:
    """An import finder that runs callbacks once a module's own code has run."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], object]]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None and spec.loader is not None:
                self._follow(spec.loader, name)
                return spec
        return None

    def _follow(self, loader: Any, name: str) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            for callback in self.waiting.pop(name, ()) if module.__name__ == name else ():
                callback(module)

        loader.exec_module = exec_module


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._finder: _AfterImport | None = None

    def set(self, owner: object, name: str, value: object) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name) is not value:
                return  # somebody patched on top of ours and still calls it
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        self._undo.append(restore)

    def wrap(self, owner: object, name: str, make: Callable[[Function], Function], optional: bool = False) -> bool:
        """Replace a function or method with `make(original)`. False if it is `optional` and missing."""
        original = getattr(owner, name, None)
        if original is None:
            if optional:
                return False
            raise UnsupportedVersion(missing(owner, name))
        replacement = self.wrapper(original, make)
        is_static = isinstance(vars(owner).get(name), staticmethod)
        self.set(owner, name, staticmethod(replacement) if is_static else replacement)
        return True

    def wrapper(self, original: Function, make: Callable[[Function], Function]) -> Function:
        return functools.update_wrapper(make(original), original)

    def wrap_everywhere(self, module: str, name: str, make: Callable[[Function], Function]) -> None:
        """Replace a module's function there, and in each module that has imported it by name."""
        original = getattr(sys.modules[module], name)
        self.wrap(sys.modules[module], name, make)
        for other in IMPORTERS.of(name, original):
            self.set(other, name, getattr(sys.modules[module], name))

    def later(self, undo: Callable[[], object]) -> None:
        """Have `undo` called with the rest, as for a hook's handle."""
        self._undo.append(undo)

    def when_imported(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        # A module that is awaited and in `sys.modules` is in the middle of its import.
        if name in sys.modules and not (self._finder is not None and name in self._finder.waiting):
            callback(sys.modules[name])
            return
        if self._finder is None:
            self._finder = _AfterImport()
            sys.meta_path.insert(0, self._finder)
        self._finder.waiting.setdefault(name, []).append(callback)

    def undo(self) -> None:
        if self._finder is not None:
            self._finder.waiting.clear()
            with contextlib.suppress(ValueError):
                sys.meta_path.remove(self._finder)
            self._finder = None
        while self._undo:
            self._undo.pop()()


def _describe(owner: object, name: str) -> tuple[str, str]:
    """A library's name and release, and the dotted name in it."""
    where = owner.__name__ if isinstance(owner, ModuleType) else f"{owner.__module__}.{getattr(owner, '__name__', '')}"
    package = where.partition(".")[0]
    return f"{package} {getattr(sys.modules.get(package), '__version__', 'of unknown version')}", f"{where}.{name}"


def lacks(owner: object, name: str) -> str:
    return "{} has no `{}`".format(*_describe(owner, name))


def missing(owner: object, name: str) -> str:
    """The message for a private name that capture cannot do without."""
    release, dotted = _describe(owner, name)
    return f"zeroscope cannot watch {release}: it has no {dotted}. Install a release that docs/versions.md lists."

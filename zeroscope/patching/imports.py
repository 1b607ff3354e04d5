"""The process's one import hook. Libraries are imported when the program chooses, and patched at that moment."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from zeroscope.patching.layers import Layer

ModuleCallback = Callable[[ModuleType], object]
ModuleProvider = Callable[[str], ModuleSpec | None]


class _Waiter(NamedTuple):
    layer: Layer
    owner: object
    callback: ModuleCallback


class ImportHook:
    """An `owner` is whatever later asks to `forget` its requests."""

    def __init__(self) -> None:
        self._waiters: dict[str, list[_Waiter]] = {}
        self._providers: list[tuple[object, ModuleProvider]] = []
        self._executing: set[str] = set()

    def awaited(self) -> list[str]:
        """The modules that have not been imported, and will be patched if they are."""
        return list(self._waiters)

    def after_import(self, name: str, layer: Layer, owner: object, callback: ModuleCallback) -> None:
        """Call back once the module's own code has run and the lower layers have patched it. That may be now."""
        is_early = name in self._executing or any(waiter.layer <= layer for waiter in self._waiters.get(name, ()))
        if name in sys.modules and not is_early:
            callback(sys.modules[name])
        else:
            self._waiters.setdefault(name, []).append(_Waiter(layer, owner, callback))
            self._install()

    def provide(self, owner: object, provider: ModuleProvider) -> None:
        """Ask `provider` for each module before the installed packages are searched."""
        self._providers.append((owner, provider))
        self._install()

    def forget(self, owner: object) -> None:
        self._providers = [entry for entry in self._providers if entry[0] is not owner]
        for name, waiters in list(self._waiters.items()):
            waiters[:] = [waiter for waiter in waiters if waiter.owner is not owner]
            if not waiters:
                del self._waiters[name]
        if not self._waiters and not self._providers and self in sys.meta_path:
            sys.meta_path.remove(self)

    def _install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        for _, provider in self._providers:
            if (spec := provider(name)) is not None:
                return spec
        if name not in self._waiters:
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
            if module.__name__ != name:  # one loader may serve many modules
                execute(module)
                return
            self._executing.add(name)
            try:
                execute(module)
            finally:
                self._executing.discard(name)
            for layer in Layer:
                self._call_back(name, layer, module)

        loader.exec_module = exec_module

    def _call_back(self, name: str, layer: Layer, module: ModuleType) -> None:
        waiters = self._waiters.pop(name, [])
        if higher := [waiter for waiter in waiters if waiter.layer > layer]:
            self._waiters[name] = higher
        for waiter in waiters:
            if waiter.layer <= layer:
                waiter.callback(module)


IMPORT_HOOK = ImportHook()

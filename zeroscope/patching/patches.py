"""Changes to other libraries, kept in one list so that they can all be taken back."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader, all_suffixes
from types import ModuleType
from typing import Any

from zeroscope.origins import is_users
from zeroscope.patching.importers import IMPORTERS
from zeroscope.patching.imports import IMPORT_HOOK, ModuleCallback, ModuleProvider
from zeroscope.patching.layers import Layer
from zeroscope.patching.misses import MISSES, Miss
from zeroscope.patching.releases import dotted_name, is_declared_absent, release_name

_ABSENT = object()
_MODULE_ENDINGS = ("", *all_suffixes())
Function = Callable[..., Any]
MakeWrapper = Callable[[Function], Function]


class UnsupportedVersion(RuntimeError):
    """A library lacks a name that capture cannot do without."""

    def __init__(self, owner: object, name: str) -> None:
        where = dotted_name(owner)
        super().__init__(
            f"zeroscope cannot watch {release_name(where.partition('.')[0])}: it has no {where}.{name}. "
            "Install a release that docs/versions.md lists."
        )


class Patches:
    def __init__(self, layer: Layer = Layer.STAND_IN) -> None:
        self.layer = layer
        self._undo: list[Callable[[], object]] = []

    def find(
        self, owners: Sequence[object], names: Sequence[str], unseen: str = "", only_slower: bool = False
    ) -> list[tuple[Any, str]]:
        """Each owner with each of the names that it has. These are one thing's places and names in several releases,
        so a miss is recorded only if there is none, and under the first. The other arguments are those of `Miss`."""
        found = [(owner, name) for owner in owners for name in names if getattr(owner, name, None) is not None]
        if not found and not is_declared_absent(dotted := f"{dotted_name(owners[0])}.{names[0]}"):
            MISSES.record(Miss(self.layer, release_name(dotted.partition(".")[0]), dotted, unseen, only_slower))
        return found

    def has(self, owner: object, name: str, unseen: str = "") -> bool:
        """In place of `hasattr` before a patch, as it records the miss."""
        return bool(self.find([owner], [name], unseen))

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute, which may be a new one."""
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

    def replace(self, owner: object, name: str, value: object) -> None:
        """Set an attribute that the library itself uses. If it has none of that name, that is a miss."""
        if self.has(owner, name):
            self.set(owner, name, value)

    def wrap(self, owner: object, name: str, make: MakeWrapper, optional: bool = False) -> bool:
        """Replace a function or method with `make(original)`. If it is missing, raise, or for an `optional` one record
        the miss and return False."""
        if optional and not self.has(owner, name):
            return False
        original = getattr(owner, name, None)
        if original is None:
            raise UnsupportedVersion(owner, name)
        if isinstance(method := inspect.getattr_static(owner, name, None), classmethod):
            self.set(owner, name, classmethod(self.wrapper(method.__func__, make)))
        elif isinstance(vars(owner).get(name), staticmethod):
            self.set(owner, name, staticmethod(self.wrapper(original, make)))
        else:
            self.set(owner, name, self.wrapper(original, make))
        return True

    def wrap_found(self, owners: Sequence[object], names: Sequence[str], make: MakeWrapper, unseen: str = "") -> None:
        """Wrap all that `find` finds."""
        for owner, name in self.find(owners, names, unseen):
            self.wrap(owner, name, make)

    def wrapper(self, original: Function, make: MakeWrapper) -> Function:
        return functools.update_wrapper(make(original), original)

    def wrap_everywhere(self, module: str, name: str, make: MakeWrapper) -> None:
        """Replace a module's function there, and in each module that has imported it by name."""
        original = getattr(sys.modules[module], name)
        self.wrap(sys.modules[module], name, make)
        for other in IMPORTERS.of(name, original):
            self.set(other, name, getattr(sys.modules[module], name))

    def later(self, undo: Callable[[], object]) -> None:
        """Have `undo` called with the rest, as for a hook's handle."""
        self._undo.append(undo)

    def when_imported(self, name: str, callback: ModuleCallback) -> None:
        """If the module's package is imported and has no such module, that is a miss."""
        IMPORT_HOOK.after_import(name, self.layer, self, callback)
        if "." in name and name not in sys.modules:
            IMPORT_HOOK.after_import(name.partition(".")[0], self.layer, self, functools.partial(self._expect, name))

    def _expect(self, name: str, package: ModuleType) -> None:
        """It looks at the files alone, as finding a module would import the packages above it."""
        stems = [os.path.join(folder, *name.split(".")[1:]) for folder in vars(package).get("__path__", ())]
        is_there = name in sys.modules or any(os.path.exists(stem + end) for stem in stems for end in _MODULE_ENDINGS)
        if not is_there and not is_declared_absent(name) and not is_users(getattr(package, "__file__", None) or "<>"):
            MISSES.record(Miss(self.layer, release_name(package.__name__), name))

    def provide_modules(self, provider: ModuleProvider) -> None:
        IMPORT_HOOK.provide(self, provider)

    def before_source_runs(self, callback: Callable[[str, str], object]) -> None:
        """Call back with the name and the path of each module that is loaded from a source file. A finder would not
        do: `runpy` and `spec_from_file_location` go straight to the loader."""

        def make(original: Function) -> Function:
            def get_code(loader: Any, name: str) -> Any:
                callback(name, loader.path)
                return original(loader, name)

            return get_code

        self.wrap(SourceFileLoader, "get_code", make)

    def undo(self) -> None:
        IMPORT_HOOK.forget(self)
        while self._undo:
            self._undo.pop()()

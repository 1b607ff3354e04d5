"""The text of the user's files as Python loaded them, which the disk no longer has once they are edited."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from io import StringIO
from types import CodeType, ModuleType
from typing import Any

import psutil

from zeroscope.origins import is_users
from zeroscope.patching.patches import Function, Patches

_START_ERROR = 2.0
"""Seconds by which the system may misstate when a process started."""


@dataclass
class _Version:
    data: bytes
    certain: bool
    """It is known to be what was loaded. Otherwise the running code has to match it."""

    @cached_property
    def lines(self) -> list[str]:
        try:
            return StringIO(decode_source(self.data)).readlines()
        except (SyntaxError, UnicodeError, LookupError):
            return []

    @cached_property
    def codes(self) -> set[CodeType]:
        """Code objects are equal only if their instructions, lines and columns are."""
        try:
            with warnings.catch_warnings(action="ignore"):
                found = [compile(self.data, "<source>", "exec", dont_inherit=True)]
        except (SyntaxError, ValueError, RecursionError):
            return set()
        for code in found:
            found += (constant for constant in code.co_consts if isinstance(constant, CodeType))
        return set(found)


def _is_shipped(path: str) -> bool:
    """The text came with a cell or a function, and so has no modification time."""
    entry = linecache.cache.get(path, ())
    return len(entry) == 4 and entry[1] is None


class Sources:
    def __init__(self) -> None:
        self._versions: dict[str, list[_Version]] = {}
        """Oldest first. A file has several if it was edited and then loaded again."""

    def keep_imported(self) -> None:
        """For a program that began before its capture did."""
        for module in list(sys.modules.values()):
            # Not by attribute: lazy modules import on any access.
            names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
            if isinstance(path := names.get("__file__"), str) and path.endswith(".py") and is_users(path):
                self._keep(path, loading=False)

    def follow_imports(self, patches: Patches) -> None:
        def make(original: Function) -> Function:
            def get_data(loader: Any, path: str) -> Any:
                data = original(loader, path)
                # `path` may be that of the source's cached bytecode.
                if isinstance(source := getattr(loader, "path", None), str) and is_users(source):
                    self._keep(source, loading=True)
                return data

            return get_data

        patches.wrap(SourceFileLoader, "get_data", make)

    def _keep(self, path: str, loading: bool) -> None:
        with contextlib.suppress(OSError, ValueError, psutil.Error), open(path, "rb") as file:
            data, versions = file.read(), self._versions.setdefault(path, [])
            if all(version.data != data for version in versions):
                modified = os.fstat(file.fileno()).st_mtime
                versions.append(_Version(data, loading or modified < psutil.Process().create_time() - _START_ERROR))

    def lines(self, code: CodeType) -> list[str] | None:
        """Those of the file that this code was made from. None if that text is lost."""
        path = code.co_filename
        if _is_shipped(path):
            loaded = [version for version in self._versions.get(path, ()) if code in version.codes]
            return loaded[-1].lines if loaded else linecache.getlines(path)
        if path not in self._versions:
            self._keep(path, loading=False)
        if not (versions := self._versions.get(path)):
            return linecache.getlines(path)
        if len(versions) == 1 and versions[0].certain:
            return versions[0].lines
        matching = [version for version in versions if code in version.codes] or [
            version for version in versions if version.certain
        ]
        return matching[-1].lines if matching else None

    @contextlib.contextmanager
    def in_linecache(self) -> Iterator[None]:
        """Inside, a traceback is formatted with the lines that were loaded."""
        kept = {path: versions[-1] for path, versions in list(self._versions.items()) if versions}
        kept = {path: version for path, version in kept.items() if version.certain and not _is_shipped(path)}
        for path, version in kept.items():
            linecache.cache[path] = (len(version.data), None, version.lines, path)
        try:
            yield
        finally:
            for path in kept:
                linecache.cache.pop(path, None)

"""Sends a rank's file operations to an overlay, or has it preserve what they are about to change."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.sandbox.overlay import Overlay, is_under


class Access(Enum):
    READ = auto()
    READ_LINK = auto()
    CHANGE = auto()
    OVERWRITE = auto()
    REPLACE = auto()
    """By a rename, which replaces a link and not the file that it points to."""
    CREATE = auto()
    MOVE = auto()


_FOLLOWS_LINKS = (Access.READ, Access.CHANGE, Access.OVERWRITE)


def _of_mode(file: Any = None, mode: str = "r", *_: Any, **__: Any) -> Access:
    letters = {"x": Access.CREATE, "w": Access.OVERWRITE, "a": Access.CHANGE, "+": Access.CHANGE}
    return next((access for letter, access in letters.items() if letter in mode), Access.READ)


def _of_flags(path: Any, flags: int, *_: Any, **__: Any) -> Access:
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return Access.CREATE
    return Access.CHANGE if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) else Access.READ


def _of_stat(path: Any, follow_symlinks: bool = True, **_: Any) -> Access:
    return Access.READ if follow_symlinks else Access.READ_LINK


def _of_method_mode(owner: Any, name: Any = None, mode: str = "r", *_: Any, **__: Any) -> Access:
    return Access.CREATE if mode == "w-" else _of_mode(name, mode)  # h5py's spelling of "x"


_Argument = tuple[int, str, Access | Callable[..., Access]]
"""A path's place among the arguments, its keyword, and what is done to it."""
_OS: dict[str, tuple[_Argument, ...]] = {
    **dict.fromkeys(("access", "chdir", "statvfs", "pathconf", "listxattr", "getxattr"), ((0, "path", Access.READ),)),
    **dict.fromkeys(("lstat", "readlink"), ((0, "path", Access.READ_LINK),)),
    "stat": ((0, "path", _of_stat),),
    **dict.fromkeys(("chmod", "chown", "utime", "truncate", "setxattr"), ((0, "path", Access.CHANGE),)),
    **dict.fromkeys(("rename", "replace"), ((1, "dst", Access.REPLACE), (0, "src", Access.MOVE))),
    "mkdir": ((0, "path", Access.CREATE),),
    "symlink": ((1, "dst", Access.CREATE),),
    "link": ((0, "src", Access.CHANGE), (1, "dst", Access.CREATE)),
    "open": ((0, "path", _of_flags),),
}
_NATIVE: tuple[tuple[str, str, _Argument], ...] = (
    ("torch.serialization", "_open_zipfile_writer", (0, "name_or_buffer", Access.OVERWRITE)),
    ("torch", "UntypedStorage.from_file", (0, "filename", Access.READ)),
    ("torch.jit", "ScriptModule.save", (1, "f", Access.OVERWRITE)),
    ("torch.jit", "load", (0, "f", Access.READ)),
    ("safetensors.torch", "serialize_file", (1, "filename", Access.OVERWRITE)),
    ("safetensors.numpy", "serialize_file", (1, "filename", Access.OVERWRITE)),
    ("tokenizers", "Tokenizer.save", (1, "path", Access.OVERWRITE)),
    ("tokenizers", "Tokenizer.from_file", (0, "path", Access.READ)),
    ("pyarrow", "memory_map", (0, "path", _of_mode)),
    ("pyarrow", "OSFile", (1, "path", _of_method_mode)),
    ("pyarrow.parquet", "ParquetWriter.__init__", (1, "where", Access.OVERWRITE)),
    ("pyarrow.parquet", "ParquetFile.__init__", (1, "source", Access.READ)),
    ("pyarrow.parquet", "read_table", (0, "source", Access.READ)),
    ("h5py", "File.__init__", (1, "name", _of_method_mode)),
    ("sqlite3", "connect", (0, "database", Access.CHANGE)),
)
"""Functions that open files outside Python. Under Landlock, the kernel refuses the writes of those not listed."""


class _Entry:
    """A `DirEntry` under the path that the program knows."""

    def __init__(self, entry: os.DirEntry[str], folder: str) -> None:
        self._entry, self.path = entry, os.path.join(folder, entry.name)

    def __fspath__(self) -> str:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)


class _Listing(contextlib.AbstractContextManager[Any]):
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        """Nothing is open."""

    __exit__ = close


class Redirect:
    def __init__(self, patches: Patches, folder: str | Path, preserving: bool, exempt: Iterable[str | Path]) -> None:
        """With `preserving`, writes reach the real files, and the overlay keeps those files as they were before.

        Nothing in the `exempt` folders is redirected or preserved.
        """
        self._overlay, self._preserving, self._local = Overlay(folder), preserving, threading.local()
        self._exempt = [os.path.realpath(path) for path in ("/proc", "/sys", "/dev/fd", folder, *exempt)]
        for owner in (builtins, io):
            patches.wrap(owner, "open", partial(self._mapping, ((0, "file", _of_mode),)))
        for name, arguments in _OS.items():
            self._wrap_os(patches, name, partial(self._mapping, arguments))
        for name in ("remove", "unlink", "rmdir"):
            self._wrap_os(patches, name, partial(self._removing, name == "rmdir"))
        if not preserving:
            for name in ("listdir", "scandir"):
                self._wrap_os(patches, name, partial(self._listing, name == "listdir"))
        # These walk a tree by descriptors, and descriptors have no path to redirect.
        patches.set(shutil, "_use_fd_functions", False)
        patches.set(shutil, "_rmtree_impl", vars(shutil)["_rmtree_unsafe"])
        for module, dotted, argument in _NATIVE:
            patches.when_imported(module, partial(self._wrap_native, patches, dotted, argument))
        reading = partial(self._mapping, ((0, "filename", Access.READ),))
        patches.when_imported("safetensors", lambda _: patches.wrap_everywhere("safetensors", "safe_open", reading))

    def _wrap_os(self, patches: Patches, name: str, make: Callable[[Function], Function]) -> None:
        original = getattr(os, name, None)
        if patches.wrap(os, name, make, optional=True):
            for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
                able.update([getattr(os, name)] * (original in able))

    def _wrap_native(self, patches: Patches, dotted: str, argument: _Argument, owner: Any) -> None:
        *inner, name = dotted.split(".")
        owner = getattr(owner, inner[0]) if inner else owner
        if isinstance(native_class := getattr(owner, name, None), type):
            creating = self._mapping((argument,), native_class.__new__)
            patches.set(owner, name, type(name, (native_class,), {"__new__": creating}))
        elif name == "from_file":
            patches.set(owner, name, staticmethod(self._mapping((argument,), getattr(owner, name))))
        else:
            patches.wrap(owner, name, partial(self._mapping, (argument,)), optional=True)

    @contextlib.contextmanager
    def _unpatched(self) -> Iterator[None]:
        outer, self._local.inside = getattr(self._local, "inside", False), True
        try:
            yield
        finally:
            self._local.inside = outer

    def _governed(self, given: Any, follow: bool = False) -> str:
        """The absolute path, or nothing if it is left alone."""
        if not isinstance(given, str | bytes | os.PathLike) or given in ("", ":memory:"):
            return ""
        path = os.fsdecode(given)
        path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        if self._preserving:
            folder, name = os.path.split(path.rstrip(os.sep) or os.sep)
            path = os.path.realpath(path) if follow else os.path.normpath(os.path.join(os.path.realpath(folder), name))
        else:
            path = self._overlay.resolve(path, follow)
        if any(is_under(path, folder) for folder in self._exempt):
            return ""
        is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
        return "" if is_special or path.startswith("/dev/shm/torch") else path

    def _place(self, given: Any, access: Access) -> Any:
        reads = access in (Access.READ, Access.READ_LINK)
        if reads and self._preserving:
            return given
        overlay, path = self._overlay, self._governed(given, access in _FOLLOWS_LINKS)
        if not path:
            return given
        if self._preserving:
            if access is Access.MOVE or not os.path.isdir(path):
                overlay.preserve(path)
            return given
        if reads:
            found = overlay.to_read(path)
            return given if found == os.path.abspath(os.fsdecode(given)) else found
        if access in (Access.CHANGE, Access.OVERWRITE, Access.REPLACE):
            return overlay.to_write(path, keep=access is Access.CHANGE)
        return overlay.to_create(path) if access is Access.CREATE else overlay.to_move(path)

    def _mapping(self, arguments: tuple[_Argument, ...], original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if getattr(self._local, "inside", False) or kwargs.get("dir_fd") is not None or kwargs.get("opener"):
                return original(*args, **kwargs)
            given = list(args)
            with self._unpatched():
                for index, keyword, access in arguments:
                    how = access if isinstance(access, Access) else access(*args, **kwargs)
                    if index < len(given):
                        given[index] = self._place(given[index], how)
                    elif keyword in kwargs:
                        kwargs[keyword] = self._place(kwargs[keyword], how)
            return original(*given, **kwargs)

        return call

    def _removing(self, folder: bool, original: Function) -> Function:
        def remove(path: Any, *, dir_fd: int | None = None) -> None:
            if not getattr(self._local, "inside", False) and dir_fd is None:
                with self._unpatched():
                    if (found := self._governed(path)) and not self._preserving:
                        return self._overlay.remove(found, folder)
                    if found:
                        self._overlay.preserve(found)
            original(path, dir_fd=dir_fd)

        return remove

    def _listing(self, names: bool, original: Function) -> Function:
        def list_(path: Any = None) -> Any:
            given = "." if path is None else path
            if not getattr(self._local, "inside", False) and not isinstance(given, bytes):
                with self._unpatched():
                    if found := self._governed(given, follow=True):
                        entries = self._overlay.entries(found)
                        return (
                            list(entries) if names else _Listing([_Entry(entry, given) for entry in entries.values()])
                        )
            return original(path)

        return list_

"""Sends a rank's file operations to an overlay, or has it preserve what they are about to change."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import cache, partial
from pathlib import Path
from typing import Any

from zeroscope.capture.patches import Function, Patches
from zeroscope.launch.scratch.overlay import Overlay

_CACHES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR")


class Access(Enum):
    READ = auto()
    CHANGE = auto()
    REPLACE = auto()
    CREATE = auto()
    MOVE = auto()


def _of_mode(file: Any = None, mode: str = "r", *_: Any, **__: Any) -> Access:
    letters = {"x": Access.CREATE, "w": Access.REPLACE, "a": Access.CHANGE, "+": Access.CHANGE}
    return next((access for letter, access in letters.items() if letter in mode), Access.READ)


def _of_flags(path: Any, flags: int, *_: Any, **__: Any) -> Access:
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return Access.CREATE
    return Access.CHANGE if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) else Access.READ


_Argument = tuple[int, str, Access | Callable[..., Access]]
"""A path's place among the arguments, its keyword, and what is done to it."""
_OS: dict[str, tuple[_Argument, ...]] = {
    **dict.fromkeys(("stat", "lstat", "access", "readlink", "listxattr", "getxattr"), ((0, "path", Access.READ),)),
    **dict.fromkeys(("chmod", "chown", "utime", "truncate", "setxattr"), ((0, "path", Access.CHANGE),)),
    **dict.fromkeys(("rename", "replace"), ((1, "dst", Access.REPLACE), (0, "src", Access.MOVE))),
    "mkdir": ((0, "path", Access.CREATE),),
    "symlink": ((1, "dst", Access.CREATE),),
    "link": ((0, "src", Access.CHANGE), (1, "dst", Access.CREATE)),
    "open": ((0, "path", _of_flags),),
}
_NATIVE: tuple[tuple[str, str, _Argument], ...] = (
    ("torch.serialization", "_open_zipfile_writer", (0, "name_or_buffer", Access.REPLACE)),
    ("torch", "UntypedStorage.from_file", (0, "filename", Access.READ)),
    ("torch.jit", "ScriptModule.save", (1, "f", Access.REPLACE)),
    ("torch.jit", "load", (0, "f", Access.READ)),
    ("safetensors.torch", "serialize_file", (1, "filename", Access.REPLACE)),
    ("safetensors.numpy", "serialize_file", (1, "filename", Access.REPLACE)),
    ("tokenizers", "Tokenizer.save", (1, "path", Access.REPLACE)),
    ("tokenizers", "Tokenizer.from_file", (0, "path", Access.READ)),
    ("sqlite3", "connect", (0, "database", Access.CHANGE)),
)
"""Functions that open files outside Python."""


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
    def __init__(self, patches: Patches, folder: Path, preserving: bool, own: tuple[Path, ...]) -> None:
        """`preserving`: writes reach the real files, and the overlay keeps those as they were. `own` is left alone."""
        self._overlay, self._preserving, self._local = Overlay(folder), preserving, threading.local()
        self._real = cache(os.path.realpath)
        self._temporary = os.path.realpath(tempfile.gettempdir()) + os.sep
        self._made = Path(self._overlay.folder, "temporary")
        self._made.mkdir(exist_ok=True)
        caches = [os.environ[name] for name in _CACHES if os.environ.get(name)]
        apart: tuple[str | Path, ...] = (
            "/proc",
            "/sys",
            folder,
            *own,
            *caches,
            *map(os.path.expanduser, ("~/.cache", "~/.triton")),
        )
        self._apart = (*(os.path.realpath(one) + os.sep for one in apart), f"{self._temporary}torchinductor_")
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
        patches.wrap(tempfile, "_get_candidate_names", self._naming)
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
        if name == "from_file":
            patches.set(owner, name, staticmethod(self._mapping((argument,), getattr(owner, name))))
        else:
            patches.wrap(owner, name, partial(self._mapping, (argument,)), optional=True)

    def _naming(self, original: Function) -> Function:
        """A new temporary file harms nobody, and native code and other processes must be able to find it."""

        def names() -> Iterator[str]:
            for name in original():
                with self._unpatched():
                    (self._made / name).touch()
                yield name

        return names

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
        folder, name = os.path.split(os.path.abspath(os.fsdecode(given)))
        path = os.path.join(self._real(folder), name)
        path = os.path.realpath(path) if follow and os.path.islink(self._overlay.to_read(path)) else path
        if f"{path}/".startswith(self._apart) or "/__pycache__" in path:
            return ""
        if path.startswith(self._temporary):
            top = path.removeprefix(self._temporary).partition(os.sep)[0]
            if any(name in top for name in os.listdir(self._made)):
                return ""
        is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
        return "" if is_special or path.startswith("/dev/shm/torch") else path

    def _place(self, given: Any, access: Access) -> Any:
        if access is Access.READ and self._preserving:
            return given
        overlay, path = self._overlay, self._governed(given, access is Access.CHANGE)
        if not path:
            return given
        if self._preserving:
            if access is Access.MOVE or not os.path.isdir(path):
                overlay.preserve(os.path.realpath(path) if access is Access.REPLACE else path)
            return given
        if access is Access.READ:
            return given if (found := overlay.to_read(path)) == path else found
        if access in (Access.CHANGE, Access.REPLACE):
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
                        return list(entries) if names else _Listing([_Entry(one, given) for one in entries.values()])
            return original(path)

        return list_

"""Lists the files that a trial wrote or removed, from its overlay."""

from __future__ import annotations

import os
import stat
import tempfile
from collections.abc import Collection, Iterator

from zeroscope.simulate.sandbox.overlay import Overlay, is_under
from zeroscope.trace.trial import Effect, HeldBack


def _is_same(own: os.DirEntry[str], path: str) -> bool:
    """A copy that nothing has written to still has the real file's size and time."""
    real, copy = os.lstat(path), own.stat(follow_symlinks=False)
    if own.is_symlink():
        return os.path.islink(path) and os.readlink(path) == os.readlink(own)
    return (real.st_size, real.st_mtime_ns) == (copy.st_size, copy.st_mtime_ns)


def _is_opaque(own: os.DirEntry[str]) -> bool:
    """The overlay file system's mark on a folder that was removed and made anew."""
    return hasattr(os, "listxattr") and any(name.endswith(".overlay.opaque") for name in os.listxattr(own))


def _named(path: str) -> str:
    return path + os.sep if os.path.isdir(path) else path


def _has_files(folder: str) -> bool:
    return any(names for _, _, names in os.walk(folder))


def _changes(overlay: Overlay, folder: str) -> Iterator[tuple[Effect, str]]:
    """A folder that is new or was replaced stands for all that is in it."""
    with os.scandir(overlay.own(folder)) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for own in entries:
        path = os.path.join(folder, own.name)
        if own.name == "__pycache__" or own.name.endswith(".lock"):
            continue
        if stat.S_ISCHR(own.stat(follow_symlinks=False).st_mode):  # the overlay file system's mark of a removal
            yield Effect.REMOVAL, _named(path)
        elif not own.is_dir(follow_symlinks=False):
            if not os.path.lexists(path) or not _is_same(own, path):
                yield Effect.WRITE, path
        elif not os.access(own, os.R_OK | os.X_OK):
            continue
        elif not os.path.isdir(path):
            if _has_files(own.path):
                yield Effect.WRITE, path + os.sep
        elif _is_opaque(own):
            yield Effect.REMOVAL, path + os.sep
            yield Effect.WRITE, path + os.sep
        else:
            yield from _changes(overlay, path)


def file_changes(overlay: Overlay) -> list[tuple[Effect, str]]:
    hidden = [path for path in overlay.hidden_paths() if os.path.lexists(path)]
    found = [*_changes(overlay, os.sep), *((Effect.REMOVAL, _named(path)) for path in hidden)]
    return list(dict.fromkeys(found))


def as_held_back(changes: list[tuple[Effect, str]], working_folder: str, skipped: Collection[str]) -> list[HeldBack]:
    """The working folder's files come first. New temporary files and all in the `skipped` folders are left out."""
    temporary = tuple(os.path.join(os.path.realpath(tempfile.gettempdir()), prefix) for prefix in ("tmp", "pymp-"))
    near: list[HeldBack] = []
    far: list[HeldBack] = []
    for effect, path in changes:
        is_temporary = path.startswith(temporary) and not os.path.lexists(path)
        if any(is_under(path, folder) for folder in skipped):
            continue
        if is_under(path, working_folder):
            near.append(HeldBack(effect, path.removeprefix(working_folder).lstrip(os.sep)))
        elif not is_temporary:
            far.append(HeldBack(effect, path))
    return near + far

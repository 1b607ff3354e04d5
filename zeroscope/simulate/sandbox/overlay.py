"""A folder that takes the place of whatever is written, over the real files, which stay readable.

`files/PATH` holds what was written at PATH, and is also the upper layer of the kernel's overlay mount.
An empty file `hidden/PATH` says that the real PATH, and all below it, counts as absent.
"""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

_MOST_LINKS = 40


def _absent(path: str) -> OSError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def is_under(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


class Overlay:
    """All its state is on disk, as the ranks share it. Paths are absolute, with no link among their folders."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = os.path.realpath(folder)
        self.files, self._hidden = f"{self.folder}/files", f"{self.folder}/hidden"
        os.makedirs(self.files, exist_ok=True)

    def _is_hidden(self, path: str) -> bool:
        try:
            return stat.S_ISREG(os.lstat(self._hidden + path).st_mode)
        except OSError as error:
            return error.errno == errno.ENOTDIR  # A folder above it has a marker.

    def hide(self, path: str) -> None:
        if not self._is_hidden(path):
            marker = Path(self._hidden + path)
            shutil.rmtree(marker, ignore_errors=True)
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    def hidden_paths(self) -> Iterator[str]:
        for folder, _, names in os.walk(self._hidden):
            yield from (os.path.join(folder, name).removeprefix(self._hidden) for name in names)

    def own(self, path: str) -> str:
        """Where the overlay keeps a path, whether or not it has it."""
        return self.files + path

    def resolve(self, path: str, follow: bool = True) -> str:
        """`os.path.realpath` as the program sees the files. Without `follow`, the last name may be a link."""
        pending, resolved, links = path.split(os.sep)[::-1], os.sep, 0
        while pending:
            below = os.path.normpath(os.path.join(resolved, pending.pop()))
            if (pending or follow) and links < _MOST_LINKS and os.path.islink(link := self.to_read(below)):
                target, links = os.readlink(link), links + 1
                pending += target.split(os.sep)[::-1]
                below = os.sep if os.path.isabs(target) else resolved
            resolved = below
        return resolved

    def to_read(self, path: str) -> str:
        own = self.own(path)
        if self._is_hidden(path) or (os.path.lexists(own) and not (os.path.isdir(own) and os.path.isdir(path))):
            return own
        return path

    def exists(self, path: str) -> bool:
        return os.path.lexists(self.to_read(path))

    def to_write(self, path: str, keep: bool = True) -> str:
        """`keep`: the present contents matter."""
        own, parent = self.own(path), os.path.dirname(path)
        if not self.exists(parent):
            raise _absent(path)
        os.makedirs(self.own(parent), exist_ok=True)
        if self.to_read(path) == path and os.path.lexists(path):
            if os.path.isdir(path) and not os.path.islink(path):
                os.makedirs(own, exist_ok=True)
            elif keep:
                shutil.copy2(path, own, follow_symlinks=False)
        return own

    def to_create(self, path: str) -> str:
        if self.exists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        return self.to_write(path)

    def entries(self, path: str) -> dict[str, os.DirEntry[str]]:
        with os.scandir(self.to_read(path)) as listing:
            found = {entry.name: entry for entry in listing if self.exists(os.path.join(path, entry.name))}
        if os.path.isdir(self.own(path)):
            with os.scandir(self.own(path)) as listing:
                found |= {entry.name: entry for entry in listing}
        return found

    def remove(self, path: str, folder: bool) -> None:
        own = self.own(path)
        if not self.exists(path):
            raise _absent(path)
        if folder and self.entries(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        if os.path.lexists(own):
            (os.rmdir if folder else os.remove)(own)
        if os.path.lexists(path):
            self.hide(path)

    def to_move(self, path: str) -> str:
        """Bring a file or a whole tree in, and hide the real one."""
        if not self.exists(path):
            raise _absent(path)
        own = self.to_write(path)
        if os.path.isdir(own) and not os.path.islink(own):
            for name in self.entries(path):
                self.to_move(os.path.join(path, name))
        if os.path.lexists(path):
            self.hide(path)
        return own

    def preserve(self, path: str) -> None:
        """Keep a real path as it is now, or as absent, before another run changes it."""
        with open(f"{self.folder}/lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self._is_hidden(path):
                return
            if os.path.lexists(path):
                self.to_move(path)
            else:
                self.hide(path)

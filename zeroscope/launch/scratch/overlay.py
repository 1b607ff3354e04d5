"""A folder that takes the place of whatever is written, over the real files, which stay readable."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import os
import shutil
from pathlib import Path


def _absent(path: str) -> OSError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


class Overlay:
    """All its state is on disk, as the ranks share it. Paths are absolute, with no link among their folders."""

    def __init__(self, folder: Path) -> None:
        self.folder = os.path.realpath(folder)
        self._files, self._hidden = f"{self.folder}/files", f"{self.folder}/hidden"
        os.makedirs(self._files, exist_ok=True)

    def _marker(self, path: str) -> str:
        return f"{self._hidden}/{hashlib.sha256(os.fsencode(path)).hexdigest()}"

    def _is_hidden(self, path: str) -> bool:
        above = (path, *map(str, Path(path).parents))
        return os.path.isdir(self._hidden) and any(os.path.exists(self._marker(one)) for one in above)

    def _hide(self, path: str) -> None:
        os.makedirs(self._hidden, exist_ok=True)
        Path(self._marker(path)).touch()

    def to_read(self, path: str) -> str:
        own = self._files + path
        if self._is_hidden(path) or (os.path.lexists(own) and not (os.path.isdir(own) and os.path.isdir(path))):
            return own
        return path

    def exists(self, path: str) -> bool:
        return os.path.lexists(self.to_read(path))

    def to_write(self, path: str, keep: bool = True) -> str:
        """`keep`: the present contents matter."""
        own, parent = self._files + path, os.path.dirname(path)
        if not self.exists(parent):
            raise _absent(path)
        os.makedirs(self._files + parent, exist_ok=True)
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
        if os.path.isdir(self._files + path):
            with os.scandir(self._files + path) as listing:
                found |= {entry.name: entry for entry in listing}
        return found

    def remove(self, path: str, folder: bool) -> None:
        own = self._files + path
        if not self.exists(path):
            raise _absent(path)
        if folder and self.entries(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        if os.path.lexists(own):
            (os.rmdir if folder else os.remove)(own)
        if os.path.lexists(path):
            self._hide(path)

    def to_move(self, path: str) -> str:
        """Bring a file or a whole tree in, and hide the real one."""
        if not self.exists(path):
            raise _absent(path)
        own = self.to_write(path)
        if os.path.isdir(own) and not os.path.islink(own):
            for name in self.entries(path):
                self.to_move(os.path.join(path, name))
        if os.path.lexists(path):
            self._hide(path)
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
                self._hide(path)

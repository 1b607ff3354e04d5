"""Builds a trial's private view of the files, in which every folder is an overlay, and holds it open.

It runs as a script in an interpreter of its own, with the standard library alone. It reads one line of JSON, answers
`ready` or the reason why it cannot, and exits when its standard input closes. The ranks join its namespaces.

The kernel lets no ordinary user overlay a folder that has mounts below it. Such a folder, like `/`, is built anew in
the upper layer from its entries, and each folder in it is covered in turn.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import shutil
import stat
import struct
import sys

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 4096, 16384, 1 << 18
_DETACH = 2
_CAPABILITY_VERSION = 0x20080522
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")
_SHARED_MEMORY = "/dev/shm"
_MOST_MOUNTS = 2_000
_LARGEST_COPY = 1 << 20
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    texts = [os.fsencode(text) for text in (source, target, kind, options)]
    _check(_libc.mount(*texts[:3], ctypes.c_ulong(flags), texts[3]), f"cannot mount {source}")


def _is_under(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _unshare() -> bool:
    """Returns whether that took a user namespace."""
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(_NEW_MOUNTS) == 0:
        return False
    _check(_libc.unshare(_NEW_USER | _NEW_MOUNTS), "cannot make a user namespace")
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    return True


def _mount_points() -> dict[str, bool]:
    """Each with whether it is read-only. The kernel writes a space in a path as `\\040`."""
    with open("/proc/self/mountinfo", errors="surrogateescape") as table:
        rows = [line.split() for line in table]
    return {
        re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), row[4]): "ro" in row[5].split(",") for row in rows
    }


class _View:
    def __init__(self, scratch: str, hidden: list[str], needed: list[str], is_unprivileged: bool) -> None:
        self._upper, self._work, self.root = f"{scratch}/files", f"{scratch}/work", f"{scratch}/root"
        self._hidden, self._needed, self._is_unprivileged = set(hidden), needed, is_unprivileged
        self._points = _mount_points()
        self._count = 0

    def _has_mounts(self, path: str) -> bool:
        return any(point != path and _is_under(point, path) for point in self._points)

    def _hide_in_overlay(self, top: str) -> None:
        """Write the overlay file system's own marks for the real paths that count as absent."""
        for path in self._hidden:
            own = self._upper + path
            if path == top or not _is_under(path, top) or not os.path.lexists(path):
                continue
            if not os.path.lexists(own):
                os.makedirs(os.path.dirname(own), exist_ok=True)
                os.mknod(own, stat.S_IFCHR, 0)
            elif os.path.isdir(own) and not os.path.islink(own):
                os.setxattr(own, f"{'user' if self._is_unprivileged else 'trusted'}.overlay.opaque", b"y")

    def _overlay(self, path: str, upper: str, work: str) -> None:
        os.makedirs(upper, exist_ok=True)
        os.makedirs(work)
        folders = {"lowerdir": path, "upperdir": upper, "workdir": work}
        options = [name + "=" + re.sub(r"([\\,:])", r"\\\1", folder) for name, folder in folders.items()]
        # `volatile` spares a sync of the whole disk at the end. `redirect_dir` lets a real folder be renamed.
        options += ["volatile", "userxattr" if self._is_unprivileged else "redirect_dir=on"]
        _mount(path, self.root + path, "overlay", 0, ",".join(options))

    def _bind_read_only(self, path: str) -> None:
        _mount(path, self.root + path, flags=_BIND)
        locked = os.statvfs(path).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        _mount(path, self.root + path, flags=_BIND | _REMOUNT | _READ_ONLY | locked)

    def _cover_file(self, path: str, status: os.stat_result) -> None:
        own = self._upper + path
        if status.st_size <= _LARGEST_COPY and os.access(path, os.R_OK | os.W_OK):
            shutil.copy2(path, own)
            return
        with open(own, "wb") as mount_point:
            mount_point.truncate(status.st_size)
        os.utime(own, ns=(status.st_atime_ns, status.st_mtime_ns))  # so that it does not count as a change
        self._bind_read_only(path)

    def _rebuild(self, path: str) -> None:
        for name in os.listdir(path):
            entry = os.path.join(path, name)
            own = self._upper + entry
            try:
                status = os.lstat(entry)
            except OSError:  # another user's FUSE mount, or a stale one
                continue
            if entry in self._hidden or (os.path.lexists(own) and not stat.S_ISDIR(status.st_mode)):
                continue
            if stat.S_ISDIR(status.st_mode):
                self.cover(entry)
            elif stat.S_ISLNK(status.st_mode):
                os.symlink(os.readlink(entry), own)
            elif stat.S_ISREG(status.st_mode):
                self._cover_file(entry, status)

    def cover(self, path: str) -> None:
        self._count += 1
        if self._count > _MOST_MOUNTS:
            raise OSError(f"it would take more than {_MOST_MOUNTS} mounts")
        os.makedirs(self._upper + path, exist_ok=True)
        within = [is_read_only for point, is_read_only in self._points.items() if _is_under(point, path)]
        if path in _KERNEL_FOLDERS or (path in self._points and all(within) and not self._is_needed(path)):
            _mount(path, self.root + path, flags=_BIND | _RECURSIVE)
        elif not os.access(path, os.X_OK):
            return
        elif self._has_mounts(path):
            self._rebuild(path)
        else:
            self._hide_in_overlay(path)
            try:
                self._overlay(path, self._upper + path, f"{self._work}/{self._count}")
            except OSError:
                if self._is_needed(path):
                    raise
                self._bind_read_only(path)

    def _is_needed(self, path: str) -> bool:
        """The program works in it, or it has files that the trial is to see in place of the real ones."""
        has_files = any(names for _, _, names in os.walk(self._upper + path))
        return has_files or any(_is_under(folder, path) for folder in self._needed)

    def cover_shared_memory(self) -> None:
        """Its upper layer is in memory too: CUDA cannot pin the pages of a file on disk, and NCCL needs that."""
        if self._is_needed(_SHARED_MEMORY):
            self.cover(_SHARED_MEMORY)
        elif os.path.isdir(_SHARED_MEMORY):
            memory = f"{self._work}/memory"
            os.makedirs(memory)
            _mount("tmpfs", memory, "tmpfs")
            self._overlay(_SHARED_MEMORY, f"{memory}/upper", f"{memory}/work")

    def prepare_folders_above(self, path: str) -> None:
        """In a user namespace the kernel cannot copy up another user's folder, such as `/data` above `/data/me`."""
        while not os.path.isdir(path):
            path = os.path.dirname(path)
        if not any(_is_under(path, folder) for folder in (*self._hidden, *_KERNEL_FOLDERS)):
            os.makedirs(self._upper + path, exist_ok=True)


def build(scratch: str, hidden: list[str], needed: list[str], likely: list[str], writable: list[str]) -> None:
    """`needed` folders must be overlaid, `likely` ones may be written to, and `writable` ones stay real."""
    working_folder = os.stat(".")
    is_own = (working_folder.st_uid, working_folder.st_gid) == (os.geteuid(), os.getegid())
    is_unprivileged = _unshare()
    if is_unprivileged and not is_own:
        raise OSError("the working folder has another owner or group, whose files an overlay cannot change")
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)
    for path in likely:
        os.path.exists(path)  # An automounted folder is mounted by this.
    view = _View(scratch, hidden, needed, is_unprivileged)
    if is_unprivileged:
        for path in (*needed, *likely):
            with contextlib.suppress(OSError):
                view.prepare_folders_above(path)
    os.makedirs(view.root)
    _mount(f"{scratch}/files", view.root, flags=_BIND)
    view.cover("/")
    view.cover_shared_memory()
    for folder in filter(os.path.isdir, writable):
        os.makedirs(view.root + folder, exist_ok=True)
        _mount(folder, view.root + folder, flags=_BIND)
    os.chdir(view.root)
    _check(_libc.pivot_root(b".", b"."), "cannot change the root")
    _check(_libc.umount2(b".", _DETACH), "cannot let go of the real root")
    os.chdir("/")
    # A rank with no capabilities may look at this process's namespaces only if it has none either.
    _check(_libc.capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24)), "cannot drop capabilities")


if __name__ == "__main__":
    try:
        build(**json.loads(sys.stdin.readline()))
    except OSError as error:
        print(error.strerror or error, flush=True)
    else:
        print("ready", flush=True)
        sys.stdin.read()

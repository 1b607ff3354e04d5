"""One trial's sandbox as the launcher holds it, from before the ranks start until they are gone."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from zeroscope.errors import LaunchError
from zeroscope.launch.process.private_folder import PrivateFolder
from zeroscope.launch.sandbox import mounts, remarks
from zeroscope.launch.sandbox.changes import as_held_back, file_changes
from zeroscope.launch.sandbox.downloads import keep_downloads
from zeroscope.launch.sandbox.gate import Gate
from zeroscope.simulate.sandbox.caches import compiler_caches, hub_cache
from zeroscope.simulate.sandbox.kernel import has_landlock
from zeroscope.simulate.sandbox.overlay import Overlay, is_under
from zeroscope.simulate.sandbox.settings import SYSTEM_SOCKETS, FileGuard, Sandbox
from zeroscope.trace.trial import Effect, HeldBack

_CHOICE = "ZEROSCOPE_SANDBOX"


def _strongest_allowed(environment: Mapping[str, str]) -> FileGuard:
    try:
        return FileGuard(environment.get(_CHOICE) or FileGuard.OVERLAY)
    except ValueError:
        raise LaunchError(f"{_CHOICE} must be one of {', '.join(FileGuard)}, not {environment[_CHOICE]!r}") from None


def _paths_among(words: Iterable[str]) -> list[str]:
    """Paths in variables and in arguments such as `--output=/data/me`."""
    values = (word.rpartition("=")[2] for word in words)
    return [os.path.realpath(value) for value in values if os.sep in value and ":" not in value and "\0" not in value]


class Trial:
    def __init__(
        self, scratch: Path, own: Iterable[Path], environment: Mapping[str, str], arguments: Iterable[str]
    ) -> None:
        """`own` are zeroscope's folders that the ranks write to. The first takes the log."""
        self._overlay, self._working_folder = Overlay(scratch), os.getcwd()
        self._hub_cache = hub_cache(environment)
        self._changes_before = file_changes(self._overlay)
        self._holder: subprocess.Popen[str] | None = None
        self._gate: Gate | None = None
        self._has_gate = True
        self._new_folders: list[Path] = []
        own_folders = [os.path.realpath(folder) for folder in own]
        writable = (*own_folders, self._overlay.folder, *self._open_compiler_caches(environment))
        guard = _strongest_allowed(environment)
        likely = [self._hub_cache, *_paths_among([*environment.values(), *arguments])]
        if guard is FileGuard.OVERLAY and not self._mount(likely, writable):
            guard = FileGuard.LANDLOCK
        if guard is FileGuard.LANDLOCK and not has_landlock():
            guard = FileGuard.REDIRECT
        holder = self._holder.pid if self._holder else 0
        self._temporary = None if guard is FileGuard.OVERLAY else PrivateFolder("zs")
        temporary = os.path.realpath(self._temporary.path) if self._temporary else ""
        writable = (*writable, temporary) if temporary else writable
        log = f"{own_folders[0]}/held-back.jsonl"
        self.sandbox = Sandbox(self._overlay.folder, log, guard, writable, holder, temporary)

    def _open_compiler_caches(self, environment: Mapping[str, str]) -> list[str]:
        """A variable may name a folder that holds much else, such as the home folder. That one stays guarded."""
        guarded = (self._working_folder, os.path.expanduser("~"), tempfile.gettempdir(), self._hub_cache)
        caches = [cache for cache in compiler_caches(environment) if not any(is_under(path, cache) for path in guarded)]
        for cache in caches:
            self._new_folders += [folder for folder in (Path(cache), *Path(cache).parents) if not folder.exists()]
            with contextlib.suppress(OSError):
                os.makedirs(cache, exist_ok=True)
        return caches

    def _mount(self, likely: list[str], writable: Iterable[str]) -> bool:
        if sys.platform != "linux":
            return False
        order = {
            "scratch": self._overlay.folder,
            "hidden": list(self._overlay.hidden_paths()),
            "needed": [self._working_folder, os.path.realpath(tempfile.gettempdir())],
            "likely": likely,
            "writable": [*writable, *SYSTEM_SOCKETS],
        }
        seeded = set(_tree(self._overlay.files))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command = [sys.executable, "-I", "-S", mounts.__file__]
        self._holder = holder = subprocess.Popen(command, text=True, start_new_session=True, **pipes)  # type: ignore[call-overload]
        with contextlib.suppress(OSError):
            print(json.dumps(order), file=holder.stdin, flush=True)
        if holder.stdout.readline() == "ready\n":
            return True
        self._release_mounts()
        # The redirection would take what the attempt has left in the overlay for the program's files.
        for path in reversed([path for path in _tree(self._overlay.files) if path not in seeded]):
            os.rmdir(path) if os.path.isdir(path) and not os.path.islink(path) else os.remove(path)
        return False

    def close(self) -> None:
        self._release_mounts()
        if self._temporary is not None:
            self._temporary.remove()
            self._temporary = None
        while self._new_folders:
            with contextlib.suppress(OSError):  # A compiler has put something there.
                self._new_folders.pop(0).rmdir()

    def _release_mounts(self) -> None:
        if self._holder is not None:
            with self._holder:
                self._holder.kill()
            self._holder = None
            for work in Path(self._overlay.folder).glob("work/*/work"):
                work.chmod(0o700)  # The kernel leaves it with no permissions.
            for name in ("work", "root"):
                shutil.rmtree(f"{self._overlay.folder}/{name}", ignore_errors=True)

    def confined(self, agent: int, listener: int | None) -> None:
        """A rank is in the sandbox, and its connections wait on `listener`, if the kernel gave it one."""
        if listener is None:
            self._has_gate = False
            return
        self._gate = self._gate or Gate(self.sandbox, agent)
        self._gate.serve(listener)

    def finish(self) -> tuple[tuple[HeldBack, ...], list[str]]:
        """Once the ranks are gone: what was held back, and the report's remarks."""
        self.close()
        with contextlib.suppress(OSError):  # A cache that is full or read-only costs another download.
            keep_downloads(self._overlay, self._hub_cache)
        changes = [change for change in file_changes(self._overlay) if change not in self._changes_before]
        held_back = as_held_back(changes, self._working_folder, (self._hub_cache, "/dev/shm"))
        held_back += dict.fromkeys(HeldBack(Effect(entry.effect), entry.target) for entry in self.sandbox.noted())
        guard = self.sandbox.guard
        sentences = [*remarks.held_back_remarks(held_back, guard), *remarks.unguarded_remarks(guard, self._has_gate)]
        return tuple(held_back), sentences


def _tree(top: str) -> list[str]:
    """Every path below a folder, each folder before what is in it."""
    return [os.path.join(folder, name) for folder, folders, files in os.walk(top) for name in (*folders, *files)]

"""The launcher's side of the warm start: it keeps parents between runs, and starts a run cold where it must."""

from __future__ import annotations

import atexit
import os
import select
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import IO

from zeroscope.launch.interpreter import spawn
from zeroscope.launch.messages import Job, Needs, Preload, Refusal, Start

_MOST_PARENTS = 2
_MOST_TRIES = 3
_VOLATILE = ("_", "PWD", "OLDPWD", "SHLVL", "PYTEST_CURRENT_TEST", "JPY_SESSION_NAME")
"""Variables that change by themselves and that no import depends on. Any other change takes a new parent."""


class Cancelled(Exception):
    """The run was called off while its parent was still importing."""


def _key(environment: dict[str, str]) -> dict[str, str]:
    return {name: text for name, text in environment.items() if name not in _VOLATILE}


class _Parent:
    def __init__(self, environment: dict[str, str]) -> None:
        self.key = _key(environment)
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process, self.channel = spawn("parent", environment, self.log)

    def start(self, message: Start, descriptors: Sequence[int], cancelled: Callable[[], bool]) -> Refusal | None:
        self.channel.send(message, descriptors)
        while not select.select([self.channel], [], [], 0.05)[0]:
            if cancelled():
                raise Cancelled
        answer = self.channel.receive()
        if answer is None:
            return Refusal("the warm parent ended", spoiled=True)
        return answer if isinstance(answer, Refusal) else None

    def close(self) -> None:
        """Runs that it started go on: their keepers answer to the launcher."""
        self.process.kill()
        self.process.wait()
        self.channel.close()
        self.log.close()


class Parents:
    def __init__(self) -> None:
        self.learning = True
        """False in a process that makes one run only."""
        self._lock = threading.Lock()
        self._owner = os.getpid()
        self._parents: list[_Parent] = []
        self._banned: set[str] = set()
        self._cold_keepers: list[subprocess.Popen[bytes]] = []

    def _allowed(self, imports: Iterable[str]) -> tuple[str, ...]:
        prefixes = tuple(f"{name}{mark}" for name in self._banned for mark in ".:")
        return tuple(name for name in imports if name not in self._banned and not name.startswith(prefixes))

    def _parent(self, environment: dict[str, str]) -> _Parent:
        if self._owner != os.getpid():
            self._owner, self._parents = os.getpid(), []
        parent = next((parent for parent in self._parents if parent.key == _key(environment)), None)
        if parent is None:
            parent = _Parent(environment)
        else:
            self._parents.remove(parent)
        self._parents.append(parent)
        if len(self._parents) > _MOST_PARENTS:
            self._parents.pop(0).close()
        return parent

    def prepare(self, environment: dict[str, str], needs: Needs) -> None:
        """Let a parent begin on its imports while the launcher is still making its own."""
        if sys.platform == "linux" and not needs.obstacle and self._lock.acquire(blocking=False):
            try:
                self._parent(environment | needs.settings).channel.send(Preload(self._allowed(needs.imports)))
            finally:
                self._lock.release()

    def start_warm(self, job: Job, needs: Needs, descriptors: Sequence[int], cancelled: Callable[[], bool]) -> str:
        """Start the run and return nothing, or return why it has to start cold."""
        if sys.platform != "linux":
            return "forking after these imports is safe only on Linux"
        if needs.obstacle:
            return needs.obstacle
        with self._lock:
            for _ in range(_MOST_TRIES):
                parent = self._parent(job.environment | needs.settings)
                message = Start(job, replace(needs, imports=self._allowed(needs.imports)))
                try:
                    refusal = parent.start(message, descriptors, cancelled)
                except Cancelled:
                    self._parents.pop().close()
                    raise
                if refusal is None or not refusal.spoiled:
                    break
                self._parents.pop().close()
                self._banned.update([refusal.culprit] if refusal.culprit else [])
        return refusal.reason if refusal else ""

    def start_cold(self, job: Job, descriptors: Sequence[int], log: IO[bytes]) -> None:
        process, channel = spawn("keeper", job.environment, log)
        channel.send(job, descriptors)
        channel.close()
        self._cold_keepers = [process, *(keeper for keeper in self._cold_keepers if keeper.poll() is None)]

    def learn(self, imported: Iterable[str]) -> None:
        """Have the last parent import what a run loaded late, while nobody waits for it."""
        if self.learning and (imports := self._allowed(imported)):
            with self._lock:
                if self._parents:
                    self._parents[-1].channel.send(Preload(imports))

    def close(self) -> None:
        while self._parents and self._owner == os.getpid():
            self._parents.pop().close()


PARENTS = Parents()
atexit.register(PARENTS.close)

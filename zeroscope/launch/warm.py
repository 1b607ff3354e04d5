"""The launcher's side of the warm start: it keeps parents between runs, and starts a run cold where it must."""

from __future__ import annotations

import atexit
import os
import select
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import IO

from zeroscope.launch.interpreter import spawn
from zeroscope.launch.messages import Job, Needs, Preload, Refusal, Start

_MOST_PARENTS = 3
_MOST_TRIES = 3
_VOLATILE = ("_", "PWD", "OLDPWD", "SHLVL", "COLUMNS", "LINES", "PYTEST_CURRENT_TEST", "JPY_SESSION_NAME")
"""Variables that change by themselves and that no import depends on. Any other change takes a new parent."""


class Cancelled(Exception):
    """The run was called off while its parent was still importing."""


def _key(environment: dict[str, str], spares: int) -> object:
    # An interpreter resolves relative folders on its path once, as it starts.
    path = [os.path.abspath(folder) for folder in environment.get("PYTHONPATH", "").split(os.pathsep) if folder]
    return {name: text for name, text in environment.items() if name not in _VOLATILE}, path, spares


class _Parent:
    """A process that forks runs or, with `spares`, one that holds that many ranks ready for a single run."""

    def __init__(self, environment: dict[str, str], spares: int) -> None:
        self.key = _key(environment, spares)
        self.process, self.channel = spawn("spares" if spares else "parent", environment, subprocess.DEVNULL)
        if spares:
            self.channel.send(spares)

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
        """Runs that it forked go on: their keepers answer to the launcher."""
        self.process.kill()
        self.process.wait()
        self.channel.close()


class Parents:
    def __init__(self) -> None:
        self.learning = True
        """False in a process that makes one run only."""
        self._can_fork = sys.platform == "linux"
        self._lock = threading.Lock()
        self._owner = os.getpid()
        self._parents: list[_Parent] = []
        self._banned: set[str] = set()
        self._keepers: list[subprocess.Popen[bytes]] = []

    def _allowed(self, imports: Iterable[str]) -> tuple[str, ...]:
        prefixes = tuple(f"{name}{mark}" for name in self._banned for mark in ".:")
        return tuple(name for name in imports if name not in self._banned and not name.startswith(prefixes))

    def _spares(self, needs: Needs, ranks: int) -> int:
        return 0 if self._can_fork and not needs.hashes else ranks

    def _parent(self, environment: dict[str, str], needs: Needs, ranks: int) -> _Parent:
        """The one that suits, made if need be, and moved to the end of the list."""
        if self._owner != os.getpid():
            self._owner, self._parents = os.getpid(), []
        wanted = environment | needs.settings, self._spares(needs, ranks)
        parent = next((parent for parent in self._parents if parent.key == _key(*wanted)), None) or _Parent(*wanted)
        self._parents = [*(one for one in self._parents if one is not parent), parent]
        if len(self._parents) > _MOST_PARENTS:
            self._parents.pop(0).close()
        return parent

    def prepare(
        self,
        environment: dict[str, str],
        needs: Needs,
        ranks: int,
        imported: Iterable[str] = (),
        sources: tuple[str, ...] = (),
    ) -> None:
        """Have a parent make a program's imports, and those that its last run made late, while nobody waits."""
        if not needs.obstacle and self._lock.acquire(blocking=False):
            try:
                order = Preload(self._allowed([*needs.imports, *imported]), sources, ranks if self.learning else 0)
                self._parent(environment, needs, ranks).channel.send(order)
            finally:
                self._lock.release()

    def start_warm(self, job: Job, needs: Needs, descriptors: Sequence[int], cancelled: Callable[[], bool]) -> str:
        """Start the run and return nothing, or return why it has to start cold."""
        if needs.obstacle:
            return needs.obstacle
        with self._lock:
            for _ in range(_MOST_TRIES):
                parent = self._parent(job.environment, needs, job.about.world_size)
                message = Start(job, replace(needs, imports=self._allowed(needs.imports)))
                try:
                    refusal = parent.start(message, descriptors, cancelled)
                except Cancelled:
                    self._parents.pop().close()
                    raise
                if refusal is None and self._spares(needs, job.about.world_size):
                    self._parents.pop().channel.close()
                    self._adopt(parent.process)
                if refusal is None or not refusal.spoiled:
                    break
                self._parents.pop().close()
                self._banned.update([refusal.culprit] if refusal.culprit else [])
                self._can_fork &= not refusal.unforkable
        return refusal.reason if refusal else ""

    def start_cold(self, job: Job, settings: dict[str, str], descriptors: Sequence[int], log: IO[bytes]) -> None:
        process, channel = spawn("keeper", job.environment | settings, log)
        channel.send(job, descriptors)
        channel.close()
        self._adopt(process)

    def _adopt(self, keeper: subprocess.Popen[bytes]) -> None:
        self._keepers = [keeper, *(one for one in self._keepers if one.poll() is None)]

    def close(self) -> None:
        while self._parents and self._owner == os.getpid():
            self._parents.pop().close()


PARENTS = Parents()
atexit.register(PARENTS.close)

"""The launcher's side of the warm start: it keeps fork servers between runs, and starts a run cold where it must."""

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

from zeroscope.launch.process.messages import Job, Needs, Preload, Refusal, Start
from zeroscope.launch.process.spawn import spawn

_MOST_SERVERS = 3
_MOST_TRIES = 3
_VOLATILE = ("_", "PWD", "OLDPWD", "SHLVL", "COLUMNS", "LINES", "PYTEST_CURRENT_TEST", "JPY_SESSION_NAME")
"""Variables that change by themselves and that no import depends on. Any other change takes a new server."""


class Cancelled(Exception):
    """The run was called off while its server was still importing."""


def _key(environment: dict[str, str], prespawned: int) -> object:
    # An interpreter resolves relative folders on its path once, as it starts.
    path = [os.path.abspath(folder) for folder in environment.get("PYTHONPATH", "").split(os.pathsep) if folder]
    return {name: text for name, text in environment.items() if name not in _VOLATILE}, path, prespawned


class _Server:
    """A process that forks runs or, with `prespawned`, one that holds that many ranks ready for a single run."""

    def __init__(self, environment: dict[str, str], prespawned: int) -> None:
        self.key = _key(environment, prespawned)
        self.process, self.channel = spawn(
            "forkserver.prespawn" if prespawned else "forkserver.server", environment, subprocess.DEVNULL
        )
        if prespawned:
            self.channel.send(prespawned)

    def start(self, message: Start, descriptors: Sequence[int], cancelled: Callable[[], bool]) -> Refusal | None:
        self.channel.send(message, descriptors)
        while not select.select([self.channel], [], [], 0.05)[0]:
            if cancelled():
                raise Cancelled
        answer = self.channel.receive()
        if answer is None:
            return Refusal("the fork server ended", stale=True)
        return answer if isinstance(answer, Refusal) else None

    def close(self) -> None:
        """Runs that this server forked continue, because their agents talk to the launcher directly."""
        self.process.kill()
        self.process.wait()
        self.channel.close()


class ServerPool:
    def __init__(self) -> None:
        self.learning = True
        """Whether to prepare for a next run. False in a process that makes one run only."""
        self.used = False
        """A run has been started."""
        self._can_fork = sys.platform == "linux"
        self._lock = threading.Lock()
        self._owner = os.getpid()
        self._servers: list[_Server] = []
        self._banned: set[str] = set()
        self._agents: list[subprocess.Popen[bytes]] = []

    def _allowed(self, imports: Iterable[str]) -> tuple[str, ...]:
        prefixes = tuple(f"{name}{mark}" for name in self._banned for mark in ".:")
        return tuple(name for name in imports if name not in self._banned and not name.startswith(prefixes))

    def _prespawned(self, needs: Needs, ranks: int) -> int:
        return 0 if self._can_fork and not needs.hashes else ranks

    def _server(self, environment: dict[str, str], needs: Needs, ranks: int) -> _Server:
        """Find or start the server for this environment, and mark it as the most recently used."""
        if self._owner != os.getpid():
            self._owner, self._servers = os.getpid(), []
        wanted = environment | needs.settings, self._prespawned(needs, ranks)
        server = next((server for server in self._servers if server.key == _key(*wanted)), None) or _Server(*wanted)
        self._servers = [*(other for other in self._servers if other is not server), server]
        if len(self._servers) > _MOST_SERVERS:
            self._servers.pop(0).close()
        return server

    def prepare(
        self,
        environment: dict[str, str],
        needs: Needs,
        ranks: int,
        imported: Iterable[str] = (),
        sources: tuple[str, ...] = (),
    ) -> None:
        """In the background, have a server import what the program needs and what its last run imported lazily."""
        if not needs.obstacle and self._lock.acquire(blocking=False):
            try:
                order = Preload(self._allowed([*needs.imports, *imported]), sources, ranks if self.learning else 0)
                self._server(environment, needs, ranks).channel.send(order)
            finally:
                self._lock.release()

    def guess(self, environment: dict[str, str], imports: tuple[str, ...], ranks: int) -> None:
        """Before the first run, keep one server with the imports that it is likely to make."""
        with self._lock:
            key = _key(environment, self._prespawned(Needs(), ranks))
            if not self.used and not any(server.key == key for server in self._servers):
                self.close()
                self._server(environment, Needs(), ranks).channel.send(Preload(imports, ranks=ranks, guessed=True))

    def start_warm(self, job: Job, needs: Needs, descriptors: Sequence[int], cancelled: Callable[[], bool]) -> str:
        """Start the run and return nothing, or return why it has to start cold."""
        if needs.obstacle:
            return needs.obstacle
        with self._lock:
            self.used = True
            for _ in range(_MOST_TRIES):
                server = self._server(job.environment, needs, job.about.processes)
                # A forked rank always has one thread.
                one_thread = bool(job.sandbox and job.sandbox.mount_holder and self._prespawned(needs, 1))
                message = Start(job, replace(needs, imports=self._allowed(needs.imports), one_thread=one_thread))
                try:
                    refusal = server.start(message, descriptors, cancelled)
                except Cancelled:
                    self._servers.pop().close()
                    raise
                if refusal is None and self._prespawned(needs, job.about.processes):
                    self._servers.pop().channel.close()
                    self._adopt(server.process)
                if refusal is None or not refusal.stale:
                    break
                self._servers.pop().close()
                self._banned.update([refusal.culprit] if refusal.culprit else [])
                self._can_fork &= not refusal.unforkable
        return refusal.reason if refusal else ""

    def start_cold(self, job: Job, settings: dict[str, str], descriptors: Sequence[int], log: IO[bytes]) -> None:
        process, channel = spawn("agent", job.environment | settings, log)
        channel.send(job, descriptors)
        channel.close()
        self._adopt(process)

    def _adopt(self, agent: subprocess.Popen[bytes]) -> None:
        self._agents = [agent, *(other for other in self._agents if other.poll() is None)]

    def close(self) -> None:
        while self._servers and self._owner == os.getpid():
            self._servers.pop().close()


SERVERS = ServerPool()
atexit.register(SERVERS.close)

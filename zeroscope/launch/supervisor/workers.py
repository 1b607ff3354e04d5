"""A run's processes as the launcher holds them: their channels, their output and their streams."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import psutil

from zeroscope.errors import LaunchError
from zeroscope.launch.forkserver.pool import SERVERS
from zeroscope.launch.process.channel import Channel
from zeroscope.launch.process.messages import (
    Confined,
    Ended,
    Exited,
    Job,
    Kill,
    Leave,
    Needs,
    Secrets,
    Started,
    Stopped,
)
from zeroscope.launch.sandbox.trial import Trial
from zeroscope.launch.supervisor.output import Output
from zeroscope.launch.supervisor.progress import Progress
from zeroscope.privacy.host_identity import remember
from zeroscope.trace.run import Exit
from zeroscope.trace.streams.stream import StreamReader, stream_path

_EXIT_HANDLER_SECONDS = 5.0
_LEAVING_SECONDS = 2.0


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


class Workers:
    def __init__(self, job: Job, other: Callable[[Progress, object], None]) -> None:
        """`other` gets every message from a rank except those about its start and its end."""
        self.job = job
        numbers, now = range(job.about.processes), time.monotonic()
        self.ranks = [Progress(rank, StreamReader(stream_path(job.folder, rank)), now) for rank in numbers]
        self.output = Output(len(numbers))
        self.started = False
        self.trial: Trial | None = None
        self._other = other
        self._selector = selectors.DefaultSelector()
        self._channels: list[Channel] = []
        self._theirs: list[int] = []
        self._log = tempfile.TemporaryFile()  # noqa: SIM115

    def _channel(self, handle: Callable[[object], None]) -> Channel:
        ours, theirs = socket.socketpair()
        channel = Channel(ours)
        self._theirs.append(theirs.detach())
        self._selector.register(channel, selectors.EVENT_READ, partial(self._receive, channel, handle))
        return channel

    def sandbox(self, trial: Trial) -> None:
        """Before the start: have the ranks run as this trial."""
        self.trial, self.job = trial, replace(self.job, sandbox=trial.sandbox)

    def start(self, needs: Needs, cold: bool, keyboard: bool, cancelled: Callable[[], bool]) -> str:
        """Returns why a warm start was impossible. Empty if the start was warm, or if a cold start was asked for."""
        try:
            self._agent = self._channel(self._from_agent)
            try:
                self._theirs.append(os.dup(0) if keyboard else os.open(os.devnull, os.O_RDONLY))
            except OSError:
                self._theirs.append(os.open(os.devnull, os.O_RDONLY))
            for rank in self.ranks:
                for error in (False, True):
                    ours, theirs = os.pipe()
                    self._theirs.append(theirs)
                    self._selector.register(ours, selectors.EVENT_READ, partial(self._copy, ours, rank.rank, error))
                self._channels.append(self._channel(partial(self._from_rank, rank)))
            reason = "" if cold else SERVERS.start_warm(self.job, needs, self._theirs, cancelled)
            if reason or cold:
                SERVERS.start_cold(self.job, needs.settings, self._theirs, self._log)
            return reason
        finally:
            while self._theirs:
                os.close(self._theirs.pop())

    def tell(self, rank: Progress, message: object) -> None:
        if rank.exited is None:
            self._channels[rank.rank].send(message)

    def wait(self, seconds: float) -> list[Callable[[], None]]:
        """What is ready to be read. Reading is a separate step, so that the caller can lock for it alone."""
        return [key.data for key, _ in self._selector.select(seconds)]

    def _copy(self, pipe: int, rank: int, error: bool) -> None:
        if data := os.read(pipe, 1 << 16):
            self.output.feed(rank, error, data, time.monotonic())
        else:
            self._selector.unregister(pipe)
            os.close(pipe)

    def _receive(self, channel: Channel, handle: Callable[[object], None]) -> None:
        for message in channel.drain():
            handle(message)
        if not channel.open:
            self._selector.unregister(channel)
            channel.close()
            if channel is self._agent:
                self._agent_gone()

    def _agent_gone(self) -> None:
        if not self.started:
            self._log.seek(0)
            words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise LaunchError(f"the ranks could not be started: {words or 'their agent ended'}")
        for rank in self.ranks:
            rank.exited = rank.exited or Exited(rank.rank, -signal.SIGKILL)

    def _from_agent(self, message: object) -> None:
        now = time.monotonic()
        if isinstance(message, Started):
            self.started = True
            for rank, pid in zip(self.ranks, message.pids, strict=True):
                rank.pid, rank.moved = pid, now
        elif isinstance(message, Stopped):
            self.ranks[message.rank].stopped_since = now if message.stopped else None
        elif isinstance(message, Exited):
            self.ranks[message.rank].exited = message
        elif isinstance(message, LaunchError):
            raise message

    def _from_rank(self, rank: Progress, message: object) -> None:
        if isinstance(message, Ended):
            rank.ended = message
        elif isinstance(message, Confined) and self.trial is not None:
            listeners = self._channels[rank.rank].descriptors
            self.trial.confined(message.agent, listeners.pop() if listeners else None)
        elif isinstance(message, Secrets):
            remember(message.values)
        elif isinstance(message, Leave):
            rank.leaving_since = time.monotonic()
        elif isinstance(message, LaunchError):
            raise message
        else:
            self._other(rank, message)

    def asleep(self, rank: Progress) -> bool:
        """Whether the rank's main thread is sleeping. A thread that waits for a GPU spins instead."""
        with contextlib.suppress(psutil.Error):
            return self.job.about.device != "cpu" or psutil.Process(rank.pid).status() != psutil.STATUS_RUNNING
        return True

    def read_until(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            for read in self.wait(0.05):
                read()

    def read_rest(self) -> None:
        """Take in what is already written. A child of a rank may hold a pipe open, so there is no end to wait for."""
        deadline = time.monotonic() + 1
        while (ready := self.wait(0)) and time.monotonic() < deadline:
            for read in ready:
                read()
        now = time.monotonic()
        self.output.flush(now)
        for rank in self.ranks:
            rank.follow(now)

    def _kill(self, ranks: Iterable[Progress]) -> None:
        chosen = [rank for rank in ranks if rank.exited is None]
        if chosen:
            self._agent.send(Kill(tuple(rank.rank for rank in chosen)))
            self.read_until(lambda: all(rank.exited for rank in chosen), 10)

    def shut_down(self) -> None:
        """End the ranks that are inside the program, then let the others exit in good order."""
        self._kill(rank for rank in self.ranks if rank.running or rank.stopped_since)
        for rank in self.ranks:
            self.tell(rank, Leave())
        self.read_until(lambda: all(rank.exited or rank.leaving_since for rank in self.ranks), _EXIT_HANDLER_SECONDS)
        self.read_until(lambda: all(rank.exited for rank in self.ranks), _LEAVING_SECONDS)
        self._kill(self.ranks)
        self.read_rest()

    def exit(self, rank: Progress) -> Exit | None:
        ended, exited, words = rank.ended, rank.exited, self.output.last_words(rank.rank)
        # Once the program is over, a failure to shut its groups down is not its crash.
        if ended is not None and (exited is None or exited.killed or rank.leaving_since):
            return Exit(ended.status, last_words=words if ended.status else "")
        if exited is None:
            return None
        if exited.killed and rank.stopped_since:
            return Exit(signal="SIGSTOP", last_words=words)
        if exited.code < 0:
            return Exit(signal=_signal_name(-exited.code), by_launcher=exited.killed, last_words=words)
        return Exit(exited.code, last_words=words if exited.code else "")

    def close(self) -> None:
        """The agent takes its channel's closing as the order to end whatever is left."""
        for key in list(self._selector.get_map().values()):
            if isinstance(key.fileobj, Channel):
                key.fileobj.close()
            else:
                os.close(key.fd)
        self._selector.close()
        self._log.close()
        if self.trial is not None:
            self.trial.close()

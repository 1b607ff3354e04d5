"""The next run's agent and ranks, forked while the fork server has nothing else to do."""

from __future__ import annotations

import os
import select
import socket
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from zeroscope.launch import agent
from zeroscope.launch.forkserver.pages import WrittenPages
from zeroscope.launch.process.channel import Channel
from zeroscope.launch.process.messages import Job
from zeroscope.launch.process.spawn import Forked, fork


def _fork_with_channel(main: Callable[[Channel], None], others: Iterable[Channel]) -> tuple[Forked, Channel]:
    """The child closes `others`, so that each process hears when the one above it has gone."""
    ours, theirs = map(Channel, socket.socketpair())

    def child() -> None:
        for channel in (ours, *others):
            channel.close()
        main(theirs)

    process = fork(child)
    theirs.close()
    return process, ours


def _rank(agent_pid: int, pages: WrittenPages, is_first: bool, channel: Channel) -> None:
    from zeroscope.launch.worker import main

    main.detach_from_server(agent_pid)
    pages.copy_ahead(lambda: bool(select.select([channel], [], [], 0)[0]))
    if isinstance(job := channel.receive(), Job):
        channel.close()
        main.serve(job, channel.descriptors, pages.note if is_first else lambda: None)


def _agent(count: int, pages: WrittenPages, channel: Channel) -> None:
    ranks: list[tuple[Forked, Channel]] = []
    for _ in range(count):
        main = partial(_rank, os.getpid(), pages, not ranks)
        ranks.append(_fork_with_channel(main, [channel, *(sibling for _, sibling in ranks)]))
    job = channel.receive()
    if isinstance(job, Job) and not any(os.waitpid(process.pid, os.WNOHANG)[0] for process, _ in ranks):
        channel.send(True)
        channel.close()
        agent.run_agent(job, channel.descriptors, ranks)


class Preforked:
    def __init__(self, ranks: int, launcher: Channel, pages: WrittenPages) -> None:
        self._fit = ranks, len(sys.modules)
        _, self._channel = _fork_with_channel(partial(_agent, ranks, pages), [launcher])

    def take(self, job: Job, descriptors: Sequence[int]) -> bool:
        """Start the run, unless it has other ranks or imports, or one of the processes is gone."""
        if self._fit != (job.about.processes, len(sys.modules)):
            return False
        self._channel.send(job, descriptors)
        return self._channel.receive() is True

    def close(self) -> None:
        """The preforked processes exit, unless they have been given a run."""
        self._channel.close()

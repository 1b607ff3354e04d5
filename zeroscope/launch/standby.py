"""The next run's keeper and ranks, forked while the warm parent has nothing else to do."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import ModuleType

from zeroscope.launch import keeper
from zeroscope.launch.channel import Channel
from zeroscope.launch.interpreter import Forked, fork
from zeroscope.launch.messages import Job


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


def _rank(keeper_pid: int, channel: Channel) -> None:
    from zeroscope.launch import rank

    rank.leave_parent(keeper_pid)
    # Capture looks into every module as it starts. The pages that this writes to are copied now instead.
    _ = [(name, vars(module)) for name, module in list(sys.modules.items()) if type(module) is ModuleType]
    if isinstance(job := channel.receive(), Job):
        channel.close()
        rank.serve(job, channel.descriptors)


def _keeper(count: int, channel: Channel) -> None:
    ranks: list[tuple[Forked, Channel]] = []
    for _ in range(count):
        ranks.append(_fork_with_channel(partial(_rank, os.getpid()), [channel, *(one for _, one in ranks)]))
    job = channel.receive()
    if isinstance(job, Job) and not any(os.waitpid(process.pid, os.WNOHANG)[0] for process, _ in ranks):
        channel.send(True)
        channel.close()
        keeper.keep(job, channel.descriptors, ranks)


class Standby:
    def __init__(self, ranks: int, launcher: Channel) -> None:
        self._fit = ranks, len(sys.modules)
        _, self._channel = _fork_with_channel(partial(_keeper, ranks), [launcher])

    def take(self, job: Job, descriptors: Sequence[int]) -> bool:
        """Start the run, unless it has other ranks or imports, or one of the processes is gone."""
        if self._fit != (job.about.world_size, len(sys.modules)):
            return False
        self._channel.send(job, descriptors)
        return self._channel.receive() is True

    def close(self) -> None:
        """Unless it has a run, it ends."""
        self._channel.close()

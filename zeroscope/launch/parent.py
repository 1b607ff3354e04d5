"""The warm parent: it makes the slow imports, runs no program itself, and forks a keeper for each run."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import sys

from zeroscope.launch import keeper
from zeroscope.launch.channel import Channel
from zeroscope.launch.interpreter import fork
from zeroscope.launch.messages import Refusal, Start
from zeroscope.launch.preload import Preloaded
from zeroscope.launch.standby import Standby


def _cuda_survives_fork() -> bool:
    """A child has to try: a library can load the driver without torch knowing."""
    child = os.fork()
    if child == 0:
        try:
            sys.modules["torch"].cuda.init()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _start(
    message: Start, descriptors: list[int], preloaded: Preloaded, standby: Standby | None, channel: Channel
) -> None:
    job, refusal = message.job, preloaded.meet(message.needs)
    if refusal is None and job.about.device == "cuda" and not _cuda_survives_fork():
        refusal = Refusal("importing the libraries initialised CUDA", spoiled=True, unforkable=True)
    job.environment.update(preloaded.variables())
    taken = refusal is None and standby is not None and standby.take(job, descriptors)
    if standby is not None:
        standby.close()

    def keep() -> None:
        channel.close()
        keeper.keep(job, descriptors, None)

    if refusal is None and not taken:
        fork(keep)
    for one in descriptors:
        os.close(one)
    channel.send(refusal or True)


def main(descriptor: int) -> None:
    channel, launcher = Channel(socket.socket(fileno=descriptor)), os.getppid()
    # Without this, asking whether CUDA is available loads the driver, after which no child can use it.
    preloaded = Preloaded({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"})
    standby: Standby | None = None
    while channel.open and os.getppid() == launcher:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not select.select([channel], [], [], 1)[0]:
            continue
        for message in channel.drain():
            if isinstance(message, Start):
                descriptors, channel.descriptors = channel.descriptors, []
                _start(message, descriptors, preloaded, standby, channel)
                standby = None
                continue
            preloaded.read(message.sources)
            preloaded.load(message.imports)
            if standby is not None:
                standby.close()
            # Where the next run's descriptors have come already, a standby would hold them open.
            standby = Standby(message.ranks, channel) if message.ranks and not channel.descriptors else None
    os._exit(0)

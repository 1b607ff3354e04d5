"""The fork server: it makes the slow imports, runs no program itself, and forks an agent for each run."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import sys
from functools import partial
from itertools import takewhile

from zeroscope.launch import agent
from zeroscope.launch.forkserver.pages import WrittenPages
from zeroscope.launch.forkserver.prefork import Preforked
from zeroscope.launch.preload import Preloaded
from zeroscope.launch.process.channel import Channel
from zeroscope.launch.process.messages import Preload, Refusal, Start
from zeroscope.launch.process.spawn import fork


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
    message: Start, descriptors: list[int], preloaded: Preloaded, preforked: Preforked | None, channel: Channel
) -> None:
    job, refusal = message.job, preloaded.meet(message.needs)
    if refusal is None and job.about.device == "cuda" and not _cuda_survives_fork():
        refusal = Refusal("importing the libraries initialised CUDA", stale=True, unforkable=True)
    job.environment.update(preloaded.variables())
    taken = refusal is None and preforked is not None and preforked.take(job, descriptors)
    if preforked is not None:
        preforked.close()

    def run_agent() -> None:
        channel.close()
        agent.run_agent(job, descriptors, None)

    if refusal is None and not taken:
        fork(run_agent)
    for descriptor in descriptors:
        os.close(descriptor)
    channel.send(refusal or True)


def _may_go_on(order: Preload, channel: Channel, _: str) -> bool:
    return not order.guessed or not (channel.descriptors or select.select([channel], [], [], 0)[0])


def main(descriptor: int) -> None:
    channel, launcher = Channel(socket.socket(fileno=descriptor)), os.getppid()
    # Without this, asking whether CUDA is available loads the driver, after which no child can use it.
    preloaded = Preloaded({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"})
    preforked: Preforked | None = None
    pages = WrittenPages()
    while channel.open and os.getppid() == launcher:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not select.select([channel], [], [], 1)[0]:
            continue
        for message in channel.drain():
            if isinstance(message, Start):
                descriptors, channel.descriptors = channel.descriptors, []
                _start(message, descriptors, preloaded, preforked, channel)
                preforked = None
                continue
            preloaded.read(message.sources)
            preloaded.has_guessed |= message.guessed
            preloaded.load(takewhile(partial(_may_go_on, message, channel), message.imports))
            if preforked is not None:
                preforked.close()
            # Where the next run's descriptors have come already, a standby would hold them open.
            may_fork = message.ranks and not channel.descriptors
            preforked = Preforked(message.ranks, channel, pages) if may_fork else None
    os._exit(0)

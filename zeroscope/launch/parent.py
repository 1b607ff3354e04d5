"""The warm parent: it makes the slow imports, runs no program itself, and forks a keeper for each run."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import sys
import traceback

from zeroscope.launch import keeper
from zeroscope.launch.channel import Channel
from zeroscope.launch.messages import Preload, Refusal
from zeroscope.launch.preload import Preloaded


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


def main(descriptor: int) -> None:
    channel, launcher = Channel(socket.socket(fileno=descriptor)), os.getppid()
    # Without this, asking whether CUDA is available loads the driver, after which no child can use it.
    preloaded = Preloaded({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"})
    while channel.open and os.getppid() == launcher:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not select.select([channel], [], [], 1)[0]:
            continue
        for message in channel.drain():
            if isinstance(message, Preload):
                preloaded.load(message.imports)
                continue
            descriptors, channel.descriptors = channel.descriptors, []
            refusal = preloaded.meet(message.needs)
            if refusal is None and message.job.about.device == "cuda" and not _cuda_survives_fork():
                refusal = Refusal("importing the libraries initialised CUDA", spoiled=True, unforkable=True)
            if refusal is None and os.fork() == 0:
                try:
                    channel.close()
                    message.job.environment.update(preloaded.variables())
                    keeper.keep(message.job, descriptors, None)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            for one in descriptors:
                os.close(one)
            channel.send(refusal or True)
    os._exit(0)

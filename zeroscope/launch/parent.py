"""The warm parent: it makes the slow imports, runs no program itself, and forks a keeper for each run."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import traceback

from zeroscope.launch import keeper
from zeroscope.launch.channel import Channel
from zeroscope.launch.messages import Preload
from zeroscope.launch.preload import Preloaded

_ALWAYS = ("torch", "numpy.random", "torch.distributed", "zeroscope.launch.rank", "zeroscope.capture.adapters")


def main(descriptor: int) -> None:
    channel, launcher = Channel(socket.socket(fileno=descriptor)), os.getppid()
    inherited = dict(os.environ)
    # Without this, asking whether CUDA is available loads the driver, after which no child can use it.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    preloaded = Preloaded()
    preloaded.load(_ALWAYS)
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
            if (refusal := preloaded.outdated()) is None:
                preloaded.load(message.needs.imports)
                refusal = preloaded.objection(message.needs, message.job.about.device)
            if refusal is None and os.fork() == 0:
                try:
                    channel.close()
                    set_by_imports = {name: text for name, text in os.environ.items() if inherited.get(name) != text}
                    message.job.environment.update(set_by_imports)
                    keeper.keep(message.job, descriptors, warm=True)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            for one in descriptors:
                os.close(one)
            channel.send(refusal or True)
    os._exit(0)

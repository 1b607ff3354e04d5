"""The warm start where forking will not do: the next run's agent and ranks, started ahead as new interpreters.

It takes the same orders as a fork server, and serves one run.
"""

from __future__ import annotations

import os
import select
import socket

from zeroscope.launch import agent
from zeroscope.launch.process.channel import Channel
from zeroscope.launch.process.messages import Preload, Refusal
from zeroscope.launch.process.spawn import spawn


def main(descriptor: int) -> None:
    channel, launcher = Channel(socket.socket(fileno=descriptor)), os.getppid()
    prespawned = [spawn("worker.main", os.environ, None) for _ in range(channel.receive())]
    __import__("torch.distributed")
    while os.getppid() == launcher and channel.open:
        if not channel.pending() and not select.select([channel], [], [], 1)[0]:
            continue
        if (message := channel.receive()) is None:
            break
        for _, waiting in prespawned:
            waiting.send(message if isinstance(message, Preload) else message.needs)
        if isinstance(message, Preload):
            continue
        answers = [
            waiting.receive() or Refusal("a standby process exited before the run started", stale=True)
            for _, waiting in prespawned
        ]
        refusal = next((answer for answer in answers if isinstance(answer, Refusal)), None)
        descriptors, channel.descriptors = channel.descriptors, []
        channel.send(refusal or True)
        if refusal is None:
            channel.close()
            agent.run_agent(message.job, descriptors, prespawned)
        else:
            for unused in descriptors:
                os.close(unused)
    os._exit(0)

"""The warm start where forking will not do: the next run's keeper and ranks, started ahead as new interpreters.

It takes the same orders as a warm parent, and serves one run.
"""

from __future__ import annotations

import os
import select
import socket

from zeroscope.launch import keeper
from zeroscope.launch.channel import Channel
from zeroscope.launch.interpreter import spawn
from zeroscope.launch.messages import Preload, Refusal


def main(descriptor: int) -> None:
    channel, launcher = Channel(socket.socket(fileno=descriptor)), os.getppid()
    spares = [spawn("rank", os.environ, None) for _ in range(channel.receive())]
    __import__("torch.distributed")
    while os.getppid() == launcher and channel.open:
        if not channel.pending() and not select.select([channel], [], [], 1)[0]:
            continue
        if (message := channel.receive()) is None:
            break
        for _, spare in spares:
            spare.send(message if isinstance(message, Preload) else message.needs)
        if isinstance(message, Preload):
            continue
        answers = [spare.receive() or Refusal("a spare process ended", spoiled=True) for _, spare in spares]
        refusal = next((answer for answer in answers if isinstance(answer, Refusal)), None)
        descriptors, channel.descriptors = channel.descriptors, []
        channel.send(refusal or True)
        if refusal is None:
            channel.close()
            keeper.keep(message.job, descriptors, spares)
        for one in descriptors if refusal else ():
            os.close(one)
    os._exit(0)

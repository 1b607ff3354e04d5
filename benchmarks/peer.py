"""Runs a script, unchanged, as one side of a comparison: `peer.py [--profile] SCRIPT [ARGS]`.

It is spared DeepSpeed's shared-memory op, which zeroscope skips and it would compile. With `--profile`,
`torch.profiler` records shapes and stacks from the first step on. Where STEPS_TURNS names a Unix socket, each step
waits for a byte from it, and answers with its seconds.
"""

from __future__ import annotations

import os
import runpy
import socket
import sys
import time
from typing import Any

import deepspeed
import torch


def take_turns(address: str, profiling: bool) -> None:
    engine, driver = deepspeed.DeepSpeedEngine, socket.socket(socket.AF_UNIX)
    forward, step, began = engine.forward, engine.step, 0.0
    profiler = torch.profiler.profile(record_shapes=True, with_stack=True)
    driver.connect(address)

    def begin(self: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal began
        if profiling and not began:
            profiler.start()
        if not driver.recv(1):
            os._exit(0)  # stopping the profiler takes minutes, and is no part of a step
        began = time.perf_counter()
        return forward(self, *args, **kwargs)

    def end(self: Any) -> None:
        step(self)
        driver.sendall(str(time.perf_counter() - began).encode())

    engine.forward, engine.step = begin, end


if __name__ == "__main__":
    profiling = sys.argv[1] == "--profile"
    del sys.argv[: 1 + profiling]
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if address := os.environ.get("STEPS_TURNS"):
        take_turns(address, profiling)
    runpy.run_path(sys.argv[0], run_name="__main__")

"""Runs a script, unchanged, as one side of a comparison: `peer.py [--profile] SCRIPT [ARGS]`.

Like zeroscope's CPU ranks, it compiles no shared-memory op, runs `numactl` only once, and is scheduled as batch work.
With `--profile`, `torch.profiler` records shapes and stacks from the second step on. Where STEPS_TURNS names a Unix
socket, each step waits for a byte from it, and answers with its seconds. A step is all that lies between two ends
of the engine's step, or without an engine, of the optimizer's.
"""

from __future__ import annotations

import os
import runpy
import socket
import sys
import time
from functools import cache
from typing import Any

import deepspeed
import torch
from deepspeed.utils import numa
from torch.optim.optimizer import register_optimizer_step_post_hook

from zeroscope.launch.worker.scheduling import schedule_as_batch


def take_turns(address: str, profiling: bool) -> None:
    driver, step, began = socket.socket(socket.AF_UNIX), deepspeed.DeepSpeedEngine.step, 0.0
    profiler = torch.profiler.profile(record_shapes=True, with_stack=True)
    driver.connect(address)

    def next_turn(*_: Any) -> None:
        nonlocal began
        if began:
            driver.sendall(str(time.perf_counter() - began).encode())
        elif profiling:
            profiler.start()
        if not driver.recv(1):
            os._exit(0)  # stopping the profiler takes minutes, and is no part of a step
        began = time.perf_counter()

    def engine_step(engine: Any) -> None:
        hook.remove()
        step(engine)
        next_turn()

    hook = register_optimizer_step_post_hook(next_turn)
    deepspeed.DeepSpeedEngine.step = engine_step


if __name__ == "__main__":
    profiling = sys.argv[1] == "--profile"
    del sys.argv[: 1 + profiling]
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    numa.get_numa_cores = cache(numa.get_numa_cores)
    if deepspeed.get_accelerator().device_name() == "cpu":  # To ask torch would make this look like a GPU script.
        schedule_as_batch()
    if address := os.environ.get("STEPS_TURNS"):
        take_turns(address, profiling)
    runpy.run_path(sys.argv[0], run_name="__main__")

"""Starts a fork server before the first run is known, so that its imports are made while the user types."""

from __future__ import annotations

import os
import threading

from zeroscope.launch.environment import count_gpus, place, shared_environment
from zeroscope.launch.forkserver.pool import SERVERS
from zeroscope.launch.options import Options

_LIKELY = (
    *("torch._dynamo", "torch.distributed.fsdp", "deepspeed"),
    "torch._inductor.compile_fx",  # `deepspeed.initialize` imports a module that calls `torch.compile`.
    *("transformers.modeling_utils", "transformers:AutoModelForCausalLM", "transformers.generation.utils"),
)
"""In the order of their worth: a run that comes early waits only for the one under way."""


def _prepare() -> None:
    placement = place(Options(), count_gpus())
    SERVERS.guess(shared_environment(placement), _LIKELY, placement.ranks)


def start_early() -> bool:
    """It returns at once, and False once a run has been made. Call it again if the environment may have changed."""
    if os.name != "posix" or SERVERS.used:
        return False
    # Counting the GPUs takes seconds where there are any.
    threading.Thread(target=_prepare, name="zeroscope early start", daemon=True).start()
    return True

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
"""The most useful first: a run that starts early waits only for the import in progress."""


def _prepare() -> None:
    placement = place(Options(), count_gpus())
    SERVERS.guess(shared_environment(placement), _LIKELY, placement.ranks)


def start_early() -> bool:
    """Returns at once; False if a run has already been made. Call it again if the environment may have changed."""
    if os.name != "posix" or SERVERS.used:
        return False
    # Counting the GPUs takes seconds where there are any.
    threading.Thread(target=_prepare, name="zeroscope early start", daemon=True).start()
    return True

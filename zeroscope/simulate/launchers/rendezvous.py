"""Sends a program that picks its own port to the run's store."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from zeroscope.patching.patches import Patches


def meet_at_our_store(patches: Patches, remark: Callable[[str], None]) -> None:
    """Under torchrun's variables no rank hosts a store, so nothing would listen on a port that the program picks."""
    variables = {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT")}
    ours = variables["MASTER_ADDR"], int(variables["MASTER_PORT"])

    def redirect(original: Any) -> Any:
        def _create_c10d_store(hostname: str, port: int, *arguments: Any, **keywords: Any) -> Any:
            if (hostname, port) == ours or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
                return original(hostname, port, *arguments, **keywords)
            if port != ours[1]:
                remark(f"The program asked to meet on port {port}; the ranks met at the launcher's store instead.")
            # Newer releases have rank 0 host a store, on all interfaces, unless the variables name this one.
            theirs = {name: os.environ.get(name, text) for name, text in variables.items()}
            os.environ.update(variables)
            try:
                return original(*ours, *arguments, **keywords)
            finally:
                os.environ.update(theirs)

        return _create_c10d_store

    patches.when_imported(
        "torch.distributed.rendezvous", lambda module: patches.wrap(module, "_create_c10d_store", redirect, True)
    )

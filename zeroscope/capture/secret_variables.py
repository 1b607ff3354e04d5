"""Notices the secrets that a program puts in its own environment, as dotenv does, even for a moment."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any

from zeroscope.capture.patches import Function, Patches
from zeroscope.trace.host_identity import environment_secrets, is_secret_variable, remember


def watch_secret_variables(patches: Patches, tell: Callable[[tuple[str, ...]], object] = lambda values: None) -> None:
    """`tell` gets those that are there now, and each new one before the program can print it."""
    process, known = os.getpid(), set[str]()

    def learn(values: set[str]) -> None:
        # A forked data loader shares the rank's channel, and must not write to it.
        if (new := values - known) and os.getpid() == process:
            known.update(new)
            remember(new)
            tell(tuple(new))

    def watching(original: Function) -> Function:
        def putenv(name: Any, value: Any, /) -> None:
            original(name, value)
            with contextlib.suppress(Exception):
                if is_secret_variable(os.fsdecode(name), text := os.fsdecode(value)):
                    learn({text})

        return putenv

    # Every write to `os.environ` and `os.environb` goes through this name.
    patches.wrap(os, "putenv", watching)
    learn(environment_secrets())

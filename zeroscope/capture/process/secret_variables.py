"""Notices the secrets that only a rank has: in its environment, where dotenv puts them, and in its globals."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from zeroscope.origins import is_users
from zeroscope.patching.patches import Function, Patches
from zeroscope.privacy.host_identity import environment_secrets, is_secret_variable, remember, secrets_among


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


def secrets_in_globals(imported: Iterable[str]) -> tuple[str, ...]:
    """Of the program, and of the user's own among the modules that it `imported`, such as one of settings."""
    found: set[str] = set()
    for name in ("__main__", *imported):
        if type(module := sys.modules.get(name)) is ModuleType:
            file = vars(module).get("__file__")
            if name == "__main__" or (type(file) is str and is_users(file)):
                found.update(secrets_among(vars(module)))
    return tuple(found)

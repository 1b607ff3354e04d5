"""Collects the secrets that a program starts with, so that they are hidden if it prints them."""

from __future__ import annotations

import contextlib
from pathlib import Path

from zeroscope.api.shell import current_shell
from zeroscope.launch.program.targets import Cell, Function, Program, Script
from zeroscope.privacy.host_identity import remember, secrets_among
from zeroscope.report.privacy import secrets_to_seek


def remember_secrets_of(program: Program) -> None:
    """The trace cannot supply these: it holds only files that were on a stack, and no notebook variables."""
    sources = list(program.pickled.sources.values()) if isinstance(program, Cell | Function) else []
    if isinstance(program, Script):
        with contextlib.suppress(OSError):
            sources = [Path(program.path).read_text("utf-8", "replace")] if Path(program.path).is_file() else []
    remember(secrets_to_seek(secrets_among(getattr(current_shell(), "user_ns", {})), sources))

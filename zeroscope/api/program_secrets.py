"""The secrets that a program is started with. It can print them, though no trace holds the code that names them."""

from __future__ import annotations

import contextlib
from pathlib import Path

from zeroscope.api.shell import current_shell
from zeroscope.launch.program.targets import Cell, Function, Program, Script
from zeroscope.privacy.host_identity import remember, secrets_among
from zeroscope.report.privacy import secrets_to_seek


def remember_secrets_of(program: Program) -> None:
    """A rank records a file only once it is on a stack, and a notebook's variables reach the ranks by value."""
    sources = list(program.pickled.sources.values()) if isinstance(program, Cell | Function) else []
    if isinstance(program, Script):
        with contextlib.suppress(OSError):
            sources = [Path(program.path).read_text("utf-8", "replace")] if Path(program.path).is_file() else []
    remember(secrets_to_seek(secrets_among(getattr(current_shell(), "user_ns", {})), sources))

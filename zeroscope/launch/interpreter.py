"""Starts a new interpreter in one of the launcher's roles, joined to this process by a channel."""

from __future__ import annotations

import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from zeroscope.launch.channel import Channel

Interpreter = tuple[subprocess.Popen[bytes], Channel]
_BOOT = str(Path(__file__).with_name("boot.py"))


def spawn(role: str, environment: Mapping[str, str], log: IO[bytes] | int | None) -> Interpreter:
    """In a session of its own, so that Ctrl-C and a kernel's interrupt reach the launcher alone."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-u", _BOOT, role, str(theirs.fileno())],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, Channel(ours)

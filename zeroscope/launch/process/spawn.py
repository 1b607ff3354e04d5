"""Starts a process in one of the launcher's roles: as a new interpreter with a channel to this one, or forked."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, NamedTuple

from zeroscope.launch.process.channel import Channel

Interpreter = tuple[subprocess.Popen[bytes], Channel]
_BOOT = str(Path(__file__).with_name("boot.py"))


def spawn(
    role: str, environment: Mapping[str, str], log: IO[bytes] | int | None, first: Callable[[], None] | None = None
) -> Interpreter:
    """In a session of its own, so that Ctrl-C and a kernel's interrupt reach the launcher alone.

    `first` runs in the new process before the interpreter starts.
    """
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
            preexec_fn=first,
        )
    return process, Channel(ours)


class Forked(NamedTuple):
    pid: int


def fork(main: Callable[[], object]) -> Forked:
    """The child runs `main`, and never returns into its parent's code."""
    if pid := os.fork():
        return Forked(pid)
    try:
        main()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)

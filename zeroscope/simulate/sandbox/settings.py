"""How a trial is guarded, and the log in which its processes note what they held back.

Python children of a rank import this module as they start, so it uses the standard library alone.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import NamedTuple

VARIABLE = "ZEROSCOPE_TRIAL"
"""Hands the settings to a rank's children."""
SYSTEM_SOCKETS = (
    "/run/nscd",
    "/run/systemd/resolve",
    "/run/systemd/userdb",
    "/var/lib/sss/pipes",
    "/run/nvidia-persistenced",
    "/tmp/nvidia-mps",
)
"""Folders with the sockets of name services and of the GPU driver, which a trial may use."""


class FileGuard(StrEnum):
    OVERLAY = "overlay"
    """A private overlay mount takes every write."""
    LANDLOCK = "landlock"
    """Python's writes are redirected, and the kernel refuses all others."""
    REDIRECT = "redirect"
    """Python's writes are redirected, and nothing stops native code."""


class LogEntry(NamedTuple):
    effect: str
    """A value of `zeroscope.trace.trial.Effect`."""
    target: str
    time: int
    """Nanoseconds on the monotonic clock."""


@dataclass(frozen=True)
class Sandbox:
    scratch: str
    """The folder of the `Overlay` that takes the trial's writes."""
    log: str
    guard: FileGuard
    writable: tuple[str, ...]
    """Real folders that the trial may write to: zeroscope's own, and the compilers' caches."""
    mount_holder: int = 0
    """The process whose namespaces have the overlay mount."""
    temporary: str = ""
    """Without that mount: a writable folder for new temporary files. A socket's path must fit in 108 bytes, so it is
    not below `scratch`."""
    agent: int = 0
    """The process that all of the trial's processes descend from."""

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str) -> Sandbox:
        fields = json.loads(text)
        return cls(**fields | {"guard": FileGuard(fields["guard"]), "writable": tuple(fields["writable"])})

    def note(self, effect: str, target: str) -> None:
        """Log something that was held back. A full disk must not turn that into the program's error."""
        with contextlib.suppress(OSError), open(self.log, "a") as log:
            log.write(json.dumps([effect, target, time.monotonic_ns()]) + "\n")

    def noted(self) -> list[LogEntry]:
        if not os.path.exists(self.log):
            return []
        with open(self.log) as log:
            return [LogEntry(*json.loads(line)) for line in log if line.endswith("]\n")]


class HeldBackError(PermissionError):
    """Raised in the program where the trial can neither do what it asks nor pretend to."""

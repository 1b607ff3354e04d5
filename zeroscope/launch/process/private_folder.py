"""A temporary folder that is removed even if this process is killed."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path

_JANITOR = 'read -r _; for _ in 1 2 3; do chmod -R u+rwX "$0"; rm -rf "$0"; sleep 1; done'
"""A shell script that waits for this process to exit. It tries three times, because the ranks exit a little later."""


class PrivateFolder:
    def __init__(self, prefix: str) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True)
        self.path = Path(self._folder.name)
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def remove(self) -> None:
        self._folder.cleanup()
        with self._janitor:
            self._janitor.kill()

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()

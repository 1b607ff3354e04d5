"""How a rank's process ends: all that the interpreter would do for the program, without unloading torch.

Unloading takes longer than a small run, and gloo's threads sometimes abort the process during it.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

_SHUTDOWN_SECONDS = 1.0
_FILE: Any = io.IOBase.__mro__[1]
"""The base class in C, which is much quicker to test for than the abstract one."""
_INNERMOST = (io.FileIO, io.BufferedWriter, io.BufferedRandom, io.BytesIO, io.StringIO)


def join_threads() -> None:
    threading._shutdown()  # type: ignore[attr-defined]


def _close_files() -> None:
    """Programs rely on the interpreter to write out files that they never closed."""
    found = gc.get_objects()
    file_types = {kind for kind in set(map(type, found)) if issubclass(kind, _FILE)}
    files = [file for file in found if type(file) in file_types and file not in (sys.stdout, sys.stderr)]
    # A wrapper is made after the file that it wraps, and has to be closed before it.
    for layer in (io.TextIOWrapper, _FILE):
        for file in reversed(files):
            with contextlib.suppress(Exception):
                if isinstance(file, layer) and not isinstance(file, _INNERMOST) and file.writable():
                    file.close()
    for file in [*files, sys.stdout, sys.stderr]:
        with contextlib.suppress(Exception):
            if file.writable():
                file.flush()


def _shut_groups_down() -> None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return

    def destroy() -> None:
        with contextlib.suppress(Exception):
            distributed.destroy_process_group()

    # It blocks for as long as a collective is pending, such as a prefetch that no other rank will match.
    thread = threading.Thread(target=destroy, daemon=True)
    thread.start()
    thread.join(_SHUTDOWN_SECONDS)


def exit_rank(status: int, announce: Callable[[], None]) -> NoReturn:
    try:
        atexit._run_exitfuncs()
        _close_files()
        announce()
        if status == 0:
            _shut_groups_down()
    finally:
        os._exit(status)

"""`zeroscope.record`: watch this process as one rank of a job that any launcher started."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from zeroscope.launch.options import RECORD_OPTIONS, Options
from zeroscope.launch.program.frame_stack import call_with_room
from zeroscope.launch.program.targets import Module, Script
from zeroscope.launch.record.recorder import recording
from zeroscope.launch.worker.shutdown import join_threads
from zeroscope.report.text import render_finding
from zeroscope.trace.verdict import Finding


def _announce(directory: str, rank: int, finding: Finding, sources: dict[str, str]) -> None:
    lines = [
        f"zeroscope: the first finding on rank {rank}. For all ranks: zeroscope report {shlex.quote(directory)}",
        render_finding(finding, sources),
    ]
    # One write, so that ranks which share a log do not interleave. A closed log must not fail the job.
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write("\n" + "\n".join(lines) + "\n\n")
        sys.stderr.flush()


def record(directory: str | os.PathLike[str], *, light: bool = False, **options: Any) -> AbstractContextManager[None]:
    """Write this rank's events to a stream in `directory` for the length of a `with` block.

    Enter it before the model is built. `zeroscope.load(directory)` merges the ranks' streams.
    The keywords are the options of `zeroscope record`.
    """
    chosen = Options.of(options, RECORD_OPTIONS)
    return recording(Path(directory), shlex.join(sys.argv), chosen, light, partial(_announce, os.fspath(directory)))


def record_program(directory: str, program: Script | Module, words: str, options: Options, light: bool) -> int:
    """Run a script or module as `__main__`, recorded, and end as it would have ended by itself."""
    if isinstance(program, Script):
        open(program.path, "rb").close()  # A mistyped name should leave no stream behind.
    if not sys.flags.safe_path:
        del sys.path[0]  # The interpreter put it there for zeroscope, and it could shadow the program's imports.
    begun = False
    try:
        with recording(Path(directory), words, options, light, partial(_announce, directory), program.text()):
            begun = True
            call_with_room(program.execute)
            join_threads()
    except (Exception, KeyboardInterrupt) as error:
        if not begun:
            raise
        # The program's own error, which the command line must not take for one of ours. The hook is
        # the program's too: torch's puts the rank before each line.
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__") != "__main__":
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0

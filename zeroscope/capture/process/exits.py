"""Records a call of `os._exit`, which ends a rank with no exception and runs no exit handler."""

from __future__ import annotations

import contextlib
import operator
import os
import sys
from typing import Any

from zeroscope.capture.context import Context
from zeroscope.origins import is_ours
from zeroscope.patching.patches import Function
from zeroscope.trace.events import OS_EXIT, Finished
from zeroscope.trace.run import Exit
from zeroscope.trace.streams.stream import Definition


def watch_for_exit(context: Context) -> None:
    process = os.getpid()

    def make(original: Function) -> Function:
        def exit_now(status: Any) -> Any:
            with contextlib.suppress(Exception):
                caller = sys._getframe(2)  # past the guard
                # Forked data loaders end this way too, and a signal's handler may have cut into a definition.
                writing = context.recorder.lock._is_owned()  # type: ignore[attr-defined]
                if os.getpid() == process and not writing and not is_ours(caller.f_code.co_filename):
                    context.recorder.define(Definition(exit=Exit(operator.index(status) & 0xFF)))
                    context.recorder.fact(Finished(OS_EXIT), context.stacks.of_thread(caller))
            return original(status)

        return exit_now

    # Pickle finds the function by this module's name for it.
    context.patches.wrap(os, "_exit", make)
    os._exit.__module__ = "os"

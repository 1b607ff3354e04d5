"""Has a rank's main thread call a function between two of its instructions, at another thread's request."""

from __future__ import annotations

import _thread
import signal
import threading
from collections.abc import Callable
from types import FrameType

_SIGNAL = signal.SIGURG
"""It is ignored by default. None is really sent, so no system call of the program's is cut short."""


class MainThread:
    def __init__(self, function: Callable[[FrameType | None], None]) -> None:
        self._handler = lambda _, frame: function(frame)
        signal.signal(_SIGNAL, self._handler)

    def call_in(self, seconds: float, still_wanted: Callable[[], bool]) -> None:
        def call() -> None:
            if still_wanted() and signal.getsignal(_SIGNAL) is self._handler:
                _thread.interrupt_main(_SIGNAL)

        timer = threading.Timer(seconds, call)
        timer.daemon = True
        timer.start()

"""Inside a rank: the thread that listens to the launcher, and the threads that answer its questions."""

from __future__ import annotations

import itertools
import os
import queue
import sys
import threading
import traceback
from typing import NoReturn

from zeroscope.capture.session import Capture
from zeroscope.launch.debug.debugger import Debugger
from zeroscope.launch.debug.queries import Frames, Queries
from zeroscope.launch.process.channel import Channel
from zeroscope.launch.process.messages import Abandon, Answer, Ask, Execute, Halt, Resume

_COLLECTIVE_CODE = tuple(
    f"{os.sep}{path}" for path in ("torch/distributed/", "deepspeed/comm/", "deepspeed/runtime/zero/")
)


def _end_thread(*_: object) -> NoReturn:
    raise SystemExit


class DebugServer:
    """Questions get threads of their own: a rank that waits in a collective can still answer, and one that
    blocks can be left behind without taking the program with it."""

    def __init__(self, channel: Channel, capture: Capture, debugger: Debugger) -> None:
        self._channel, self._capture, self._debugger = channel, capture, debugger
        self._queries = Queries(capture, self._frames)
        self._orders: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._answering: dict[int, threading.Thread] = {}
        self._idle = True
        threading.Thread(target=self._listen, name="zeroscope control", daemon=True).start()

    def next_order(self) -> Execute | None:
        """Wait for a program to run; None when it is time to leave."""
        self._idle = True
        order = self._orders.get()
        self._idle = False
        return order if isinstance(order, Execute) else None

    def _frames(self) -> Frames:
        return [] if self._idle else self._debugger.frames()

    def _listen(self) -> None:
        while (message := self._channel.receive()) is not None:
            if isinstance(message, Halt):
                self._debugger.halt(message)
            elif isinstance(message, Resume):
                self._debugger.resume(message)
            elif isinstance(message, Ask):
                thread = threading.Thread(target=self._answer, args=(message,), name="zeroscope question", daemon=True)
                self._answering[message.number] = thread
                thread.start()
            elif isinstance(message, Abandon):
                self._abandon(message.number)
            else:
                self._orders.put(message)
        self._orders.put(None)

    def _answer(self, ask: Ask) -> None:
        def stop_if_abandoned(*_: object) -> None:
            if ask.number not in self._answering:
                _end_thread()

        try:
            sys.settrace(stop_if_abandoned)
            torch = sys.modules.get("torch")
            if hasattr(torch, "cuda") and torch is not None and torch.cuda.is_initialized():
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            with self._capture.inspecting():
                answer = Answer(ask.number, getattr(self._queries, ask.question)(*ask.arguments))
        except BaseException as error:
            answer = Answer(ask.number, error=f"{type(error).__name__}: {error}")
        sys.settrace(None)
        if self._answering.pop(ask.number, None) is not None:
            self._channel.send(answer)

    def _abandon(self, number: int) -> None:
        thread = self._answering.pop(number, None)
        if thread is None or thread.ident is None or (frame := sys._current_frames().get(thread.ident)) is None:
            return
        frames = [caller for caller, _ in traceback.walk_stack(frame)]
        in_collective = any(part in caller.f_code.co_filename for caller in frames for part in _COLLECTIVE_CODE)
        # The thread ends at its next instruction, if it ever reaches one. An asynchronous exception would be
        # simpler, but while one is pending, Python 3.11 spins in any thread that has a line breakpoint.
        for caller in itertools.takewhile(lambda caller: caller.f_code is not DebugServer._answer.__code__, frames):
            caller.f_trace, caller.f_trace_opcodes = _end_thread, True
        self._channel.send(Answer(number, abandoned=True, in_collective=in_collective))

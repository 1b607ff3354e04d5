"""The one way in to capture's code. An exception of capture's own stops here, and the program gets its own result."""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.layers import Layer
from zeroscope.patching.patches import Function, Patches

declare_role(__name__, CallerRole.DISPATCH)


class _Local(threading.local):
    def __init__(self) -> None:
        self.outcome: list[Any] = []
        """The result and the exception of the program's call inside the innermost guard, once it has been made."""
        self.jit_state: object = None


def _from_signal_handler(error: BaseException) -> bool:
    """A handler of the program's, as for a time limit, runs on top of whatever frame the signal finds."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


class Boundary:
    def __init__(self, record: Callable[[Exception], None], refusals: tuple[type[Exception], ...] = ()) -> None:
        """`record` is told of each exception that is held back. `refusals` are meant to end the program."""
        self._record = record
        self._refusals = refusals
        self._local = _Local()
        self.in_dynamo: Callable[[], bool] = lambda: False
        """Dynamo reads the guards as part of the program, and cannot follow their bookkeeping."""
        self.jit_state: Callable[[], object] = lambda: None
        self.set_jit_state: Callable[[object], None] = lambda _: None
        """Capture runs outside `torch.jit.trace`, where sizes are tensors and each use of one draws a warning."""

    def hold_back(self, error: BaseException) -> bool:
        """Record an exception that came out of capture's code. False if it is the program's after all."""
        if not isinstance(error, Exception) or isinstance(error, self._refusals) or _from_signal_handler(error):
            return False
        with contextlib.suppress(Exception):
            self._record(error)
        return True

    def forwarding(self, function: Function) -> Function:
        """`function` as the program's own call: what it returns or raises is the outcome of the guard around it."""
        local, in_dynamo, set_jit_state = self._local, self.in_dynamo, self.set_jit_state

        def forward(*args: Any, **kwargs: Any) -> Any:
            if in_dynamo():
                return function(*args, **kwargs)
            own = local.__dict__  # quicker than the attributes of a thread-local
            outcome, paused = own["outcome"], own["jit_state"]
            if paused is not None:
                set_jit_state(paused)
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                outcome[:] = None, error
                raise
            finally:
                if paused is not None:
                    set_jit_state(None)
            outcome[:] = result, None
            return result

        return forward

    def guard(self, ours: Function, unwatched: Function = lambda *_, **__: None) -> Function:
        """Call `ours`. If it fails before it has made the program's call, `unwatched` makes it."""
        local, in_dynamo, hold_back = self._local, self.in_dynamo, self.hold_back
        jit_state, set_jit_state = self.jit_state, self.set_jit_state

        def guarded(*args: Any, **kwargs: Any) -> Any:
            if in_dynamo():
                return ours(*args, **kwargs)
            own, paused = local.__dict__, jit_state()
            outcome: list[Any] = []
            outer = own["outcome"], own["jit_state"]
            own["outcome"], own["jit_state"] = outcome, paused
            if paused is not None:
                set_jit_state(None)
            try:
                return ours(*args, **kwargs)
            except BaseException as error:
                if (outcome and outcome[1] is error) or not hold_back(error):
                    outcome.clear()  # a cycle through the traceback would keep the program's tensors alive
                    raise
            finally:
                own["outcome"], own["jit_state"] = outer
                if paused is not None:
                    set_jit_state(paused)
            if not outcome:
                return unwatched(*args, **kwargs)
            if outcome[1] is not None:
                raise outcome.pop()
            return outcome[0]

        return guarded


class GuardedPatches(Patches):
    """Patches that only watch, so that each can be left out when it fails."""

    def __init__(self, boundary: Boundary, layer: Layer = Layer.CAPTURE) -> None:
        super().__init__(layer)
        self._boundary = boundary
        self._unguarded = Patches(layer)
        self._unguarded._undo = self._undo  # Patches on one function must be undone in their order.

    def wrapper(self, original: Function, make: Callable[[Function], Function]) -> Function:
        forward = functools.update_wrapper(self._boundary.forwarding(original), original)
        return functools.update_wrapper(self._boundary.guard(make(forward), original), original)

    def wrap_unguarded(self, owner: object, name: str, make: Callable[[Function], Function]) -> None:
        """For what runs many times a step, as a guard costs four calls. The replacement touches no tensor, calls the
        original once, and gives any exception from the rest of capture to `Boundary.hold_back`."""
        self._unguarded.wrap(owner, name, make)

    def when_imported(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        super().when_imported(name, self._boundary.guard(callback))

    def later(self, undo: Callable[[], object]) -> None:
        super().later(self._boundary.guard(undo))

    def hook(self, register: Function, callback: Function) -> Any:
        """Give `callback` to one of torch's functions that register a global hook. Returns torch's handle."""
        handle = register(self._boundary.guard(callback))
        self.later(handle.remove)
        return handle

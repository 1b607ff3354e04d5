"""Ends a program from inside, between two training steps."""

from __future__ import annotations

import sys
from typing import Any

from zeroscope.capture.context import Context
from zeroscope.patching.patches import Function, Patches
from zeroscope.trace.catalog import NO_MODULE
from zeroscope.trace.events import Halt, Halted, Phase


class Enough(BaseException):
    """Ends the program once the run has seen what it was to see."""


class Stop:
    def __init__(self, context: Context, patches: Patches) -> None:
        self._context, self._patches = context, patches
        self._due: Halted | None = None
        self._is_over = False

    def after_steps(self, steps: int) -> None:
        """What `--steps` asks of a run with real values."""

        def count() -> None:
            if self._context.recorder.step - self._context.first_step >= steps:
                self.before_next_step(Halted(Halt.ASKED, steps))

        self._context.after_step.append(count)

    def before_next_step(self, halted: Halted) -> None:
        """At the next forward of training, so that what follows a step is still checked."""
        context, torch = self._context, sys.modules["torch"]

        def stopping(original: Function) -> Function:
            def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_compiling():
                    return original(module, *args, **kwargs)
                assert self._due is not None
                is_outermost = context.local.module == NO_MODULE and context.phase is Phase.BETWEEN
                if is_outermost and (self._due.why is Halt.CALLS or _trains(module)) and not context.local.inspecting:
                    if not self._is_over:
                        context.recorder.fact(self._due, context.stacks.take())
                    self._is_over = True
                    raise Enough
                return original(module, *args, **kwargs)

            return call

        if self._due is None:
            self._patches.wrap(torch.nn.Module, "__call__", stopping)
        self._due = halted


def _trains(module: Any) -> bool:
    """Whether a call of this module, made now, can be the forward of a training step."""
    return bool(sys.modules["torch"].is_grad_enabled()) and next(module.parameters(), None) is not None

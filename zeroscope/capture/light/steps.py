"""Decides which calls are light, and runs them with weights that report nothing."""

from __future__ import annotations

import sys
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Final

import torch

from zeroscope.capture.context import Context
from zeroscope.capture.light.switch import under_capture
from zeroscope.capture.uses.subclass import TracingType, give_classes, take_classes
from zeroscope.patching.patches import Function
from zeroscope.trace.catalog import StackId, System
from zeroscope.trace.events import Access, Cause, Event, GatherContext, Kind, LightCall, Phase, Purpose
from zeroscope.trace.streams.recent import FIRST_STEPS

_STEADY_AFTER: Final = 3
"""A call is steady once it has been made in so many steps in a row. An evaluation or a save now and then never is."""
_CAUSES: Final = {Phase.BACKWARD: Cause.BACKWARD, Phase.OPTIMIZER: Cause.STEP}
_LIGHT_CALL: Final = LightCall()
_NOTHING: Final = nullcontext()


class LightSteps:
    def __init__(self, context: Context) -> None:
        self._context, self._switch = context, context.light
        self._thread = threading.get_ident()
        self._runs: dict[object, tuple[int, int]] = {}
        """For each call: the first and the last of the latest steps in a row that made it."""
        self._full_until = FIRST_STEPS
        self._marked = -1
        self._record = context.boundary.guard(context.recorder.fact)
        self._in_full_call = False
        self._watched: list[int] = []
        """The `id` of each weight that had a reporting class when the steps became light."""
        self._switch.unwatched = self._unwatched
        patches = context.patches
        patches.wrap_unguarded(torch.nn.Module, "_call_impl", self._calling)
        for name in ("state_dict", "load_state_dict"):
            patches.wrap(torch.nn.Module, name, self._saving_or_loading)
        patches.wrap(torch.optim.Optimizer, "load_state_dict", self._saving_or_loading)
        context.recorder.listen(self._see, (Kind.STATE, Kind.USE, Kind.FACT))
        context.at_end.insert(0, self._switch.catch_up)
        context.at_failure.insert(0, lambda _: self._switch.catch_up())
        patches.later(self._switch.go_full)

    def _see(self, event: Event) -> None:
        """What becomes of a gather by hand, or of a write, shows only with all patches on."""
        if self._switch.is_light and not self._switch.inside:
            writes = getattr(event.detail, "access", None) is Access.WRITE
            if writes or event.kind is Kind.STATE or isinstance(event.detail, GatherContext):
                self._switch.go_full()

    def _note(self, call: object) -> None:
        """A call that is not steady has its step and the next watched in full."""
        step = self._context.recorder.step
        first, last = self._runs.get(call, (step, step))
        first = first if last >= step - 1 else step
        self._runs[call] = first, step
        if step - first < _STEADY_AFTER:
            self._full_until = max(self._full_until, step + 2)
            self._switch.go_full()

    def _saving_or_loading(self, original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not (torch.compiler.is_compiling() or self._switch.inside) and threading.get_ident() == self._thread:
                self._note(self._context.stacks.take())
            return original(*args, **kwargs)

        return call

    def _has_compiled(self) -> bool:
        """Libraries call `torch.compile` as they are imported, on functions that most programs never run."""
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", None)
        return self._context.compiles and (counters is None or bool(counters.get("frames")))

    def _may_go_light(self) -> bool:
        context, weights = self._context, self._context.models.all_weights()
        if self._has_compiled() or any(weight.layout.system is System.FSDP1 for weight in weights):
            # A weight that changed its class would be compiled again, and FSDP1 keeps no state to catch up from.
            what = "`torch.compile`" if self._has_compiled() else "FSDP1"
            context.recorder.remark(f"`--light` watched steps in full, as the program uses {what}.")
            self._full_until = sys.maxsize
            return False
        return not any(weight.written or weight.lost or weight.layout.open_blocks for weight in weights)

    def _light_stack(self, module: Any, frame: Any) -> StackId | None:
        """The stack of a model's call, if the call is to be light."""
        context, switch = self._context, self._switch
        stack = context.stacks.take(frame)
        self._note((stack, type(module), vars(module).get("training"), torch.is_grad_enabled()))
        if switch.is_light and self._has_compiled():
            switch.go_full()
        if not switch.is_light and context.recorder.step >= self._full_until and self._may_go_light():
            switch.go_light()
            tensors = context.models.weights.keys()
            self._watched = [id(tensor) for tensor in tensors if type(type(tensor)) is TracingType]
        return stack if switch.is_light else None

    def _begin_forward(self, module: Any, frame: Any) -> StackId | None:
        if (stack := self._light_stack(module, frame)) is not None:
            self._context.enter_phase(Phase.FORWARD, stack)
        return stack

    def _calling(self, watched: Function) -> Function:
        context, switch, local, plain = self._context, self._switch, self._context.local, under_capture(watched)
        begin_forward, enter_phase = map(context.boundary.guard, (self._begin_forward, context.enter_phase))

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if switch.inside:
                return plain(module, *args, **kwargs)
            if torch.compiler.is_compiling() or self._in_full_call or threading.get_ident() != self._thread:
                return watched(module, *args, **kwargs)
            phase = context.phase
            stack = None if phase is Phase.BACKWARD else begin_forward(module, sys._getframe(2))
            if stack is None:
                self._in_full_call = True
                try:
                    return watched(module, *args, **kwargs)
                finally:
                    self._in_full_call = False
            outer = local.anchor, local.anchor_stack
            local.anchor, local.anchor_stack = sys._getframe(), stack
            try:
                with self._light_call(stack):
                    return plain(module, *args, **kwargs)
            finally:
                local.anchor, local.anchor_stack = outer
                enter_phase(phase if phase is Phase.OPTIMIZER else Phase.BETWEEN)

        return call

    def _unwatched(self, stack: StackId) -> AbstractContextManager[Any]:
        is_due = self._switch.is_light and not self._switch.inside and threading.get_ident() == self._thread
        return self._light_call(stack) if is_due else _NOTHING

    def _light_call(self, stack: StackId) -> _LightCall:
        context = self._context
        if self._marked != (step := context.recorder.step):
            self._marked = step
            self._record(_LIGHT_CALL, stack)
        return _LightCall(context, stack, self._watched)


class _LightCall:
    """Inside, the weights have their own classes."""

    def __init__(self, context: Context, stack: StackId, watched: list[int]) -> None:
        self._context, self._stack, self._watched = context, stack, watched

    def __enter__(self) -> None:
        context, switch = self._context, self._context.light
        switch.on_call(self._stack)
        self._missed = _CAUSES.get(context.phase, Cause.FORWARD), self._stack
        self._traced = take_classes(context.models.weights.objects(self._watched))
        switch.inside, switch.missed, context.local.purpose = True, None, Purpose.LIGHT

    def __exit__(self, *_: object) -> None:
        switch = self._context.light
        switch.inside, switch.missed, self._context.local.purpose = False, self._missed, Purpose.UNKNOWN
        give_classes(*self._traced)

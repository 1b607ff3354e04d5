"""The patches that tell each engine's ledger of backward passes, steps, clearing and the accessors."""

from __future__ import annotations

import sys
import weakref
from functools import partial
from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine
from torch.optim import optimizer as optimizers

from zeroscope.capture.adapters.deepspeed import optimizer as kept
from zeroscope.capture.adapters.deepspeed.ledger import Ledger
from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.uses.callers import for_runtime
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import without_tracing
from zeroscope.trace.catalog import StackId
from zeroscope.trace.events import Cause, Intent, Obstacle

_ACCESSORS = {
    **dict.fromkeys(("safe_get_full_grad", "safe_get_local_grad"), Intent.READ),
    **dict.fromkeys(("safe_set_full_grad", "safe_set_local_grad"), Intent.EDIT),
}


class Ledgers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.of: weakref.WeakKeyDictionary[Any, Ledger] = weakref.WeakKeyDictionary()
        self._backward_of: Ledger | None = None
        patches = context.patches
        patches.wrap(DeepSpeedEngine, "backward", self._running_backward)
        patches.wrap(DeepSpeedEngine, "step", self._calling_step)
        patches.wrap(DeepSpeedEngine, "zero_grad", self._clearing)
        for kind in (optimizers.Optimizer, *kept.WRAPPERS):
            patches.wrap(kind, "zero_grad", self._clearing, optional=True)
        for name in _ACCESSORS:
            if patches.has(sys.modules["deepspeed.utils.tensor_fragment"], name):
                patches.wrap_everywhere("deepspeed.utils.tensor_fragment", name, partial(self._accessing, name))
        patches.hook(optimizers.register_optimizer_step_pre_hook, self._before_inner_step)
        context.at_end.append(self._at_end)

    def add(self, engine: Any, weights: list[Weight], stack: StackId) -> None:
        if getattr(engine, "basic_optimizer", None) is not None:
            if self._after_backward not in self._context.on_backward:
                self._context.on_backward.append(self._after_backward)
            self.of[engine] = Ledger(self._context, engine, weights, stack)
            self._context.engine_optimizers.add(engine.basic_optimizer)

    def _running_backward(self, original: Function) -> Function:
        def backward(engine: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._backward_of = self.of.get(engine)
            return original(engine, *args, **kwargs)

        return backward

    def _after_backward(self, stack: StackId) -> None:
        owner, self._backward_of = self._backward_of, None
        for ledger in list(self.of.values()):
            ledger.after_backward(owner, stack)

    def _calling_step(self, original: Function) -> Function:
        def step(engine: Any, /, *args: Any, **kwargs: Any) -> Any:
            ledger = self.of.get(engine)
            before = ledger.updates if ledger else 0
            result = original(engine, *args, **kwargs)
            if ledger is not None:
                ledger.step_called(ledger.updates > before)
                for other in list(self.of.values()):
                    if other.foreign is not None and other.foreign[0] is ledger:
                        other.left_over = other.foreign[1]
            return result

        return step

    def _owner(self, held: Any) -> Ledger | None:
        """Of an engine, of its optimizer, or of the optimizer that it was given."""
        for engine, ledger in list(self.of.items()):
            if held is engine or held is engine.optimizer or held is engine.basic_optimizer:
                return ledger
        return None

    def _clearing(self, original: Function) -> Function:
        def zero_grad(held: Any, /, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(2)
            ledger = self._owner(held) if self.of and not for_runtime(caller) else None
            engine: Any = ledger.engine() if ledger else None
            if ledger is None or (held is engine.basic_optimizer and held is engine.optimizer):
                return original(held, *args, **kwargs)  # The last reaches each weight's `.grad`, which is watched.
            if held is engine:
                with without_tracing():
                    values = [(weight, weight.tensor.grad) for weight in ledger.trained if weight.tensor is not None]
                for weight, value in values:
                    ledger.cleared(weight, value, caller)
            else:
                ledger.clear(ledger.trained, held is engine.optimizer and ledger.discards(), caller)
            return original(held, *args, **kwargs)

        return zero_grad

    def _accessing(self, name: str, original: Function) -> Function:
        def access(param: Any, *args: Any, **kwargs: Any) -> Any:
            weight, caller = self._context.models.weights.get(param), sys._getframe(2)
            ledger = weight.gradients if weight is not None else None
            if weight is None or not isinstance(ledger, Ledger) or self._context.local.inspecting:
                return original(param, *args, **kwargs)
            try:
                result = original(param, *args, **kwargs)
            except ValueError:
                ledger.accessed(weight, name, _ACCESSORS[name], True, caller)
                raise
            ledger.accessed(weight, name, _ACCESSORS[name], result is None and _ACCESSORS[name] is Intent.READ, caller)
            return result

        return access

    def _before_inner_step(self, optimizer: Any, *_: Any) -> None:
        """The optimizer that an engine was given is stepped, and not by `engine.step()`."""
        context = self._context
        ledger = self._owner(optimizer) if self.of and context.local.cause is not Cause.STEP else None
        if ledger is None:
            return
        if for_runtime(sys._getframe(1)) or optimizer is getattr(ledger.engine(), "optimizer", None):
            stack = context.stacks.take()
            ledger.before_update(stack)
            ledger.after_update(stack, False)
        else:
            ledger.client_stepped = True
            ledger.record_untrained(list(ledger.pending), Obstacle.CLIENT_STEPPED)

    def _at_end(self) -> None:
        for ledger in list(self.of.values()):
            ledger.at_end(self._context.recorder.step > 0)

"""Follows an engine's gradients from backward to the step, and what the program does to them on the way."""

from __future__ import annotations

import sys
import weakref
from functools import partial
from types import FrameType
from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine
from torch.optim import optimizer as optimizers

from zeroscope.capture.adapters.deepspeed import optimizer as kept
from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.patches import Function
from zeroscope.capture.stacks import is_users
from zeroscope.capture.torch_compat import without_tracing
from zeroscope.capture.training.gradient_uses import Keeper
from zeroscope.capture.training.updates import is_trainable, record_untrained
from zeroscope.capture.uses.callers import Origin, for_runtime, origins
from zeroscope.trace.catalog import NO_STACK, ParameterId, StackId
from zeroscope.trace.events import Cause, Gradient, Gradients, GradientUse, Intent, Obstacle, Update

_ACCESSORS = {
    **dict.fromkeys(("safe_get_full_grad", "safe_get_local_grad"), Intent.READ),
    **dict.fromkeys(("safe_set_full_grad", "safe_set_local_grad"), Intent.EDIT),
}


class Ledger(Keeper):
    """One engine's gradients since its last update."""

    def __init__(self, context: Context, engine: Any, weights: list[Weight], stack: StackId) -> None:
        self._context = context
        self.engine = weakref.ref(engine)
        self._stack = stack
        stepped = kept.stepped_tensors(engine.optimizer)
        self.trained = [weight for weight in weights if id(weight.tensor) in stepped]
        self._frozen = [weight for weight in weights if not is_trainable(weight) and id(weight.tensor) not in stepped]
        self._late = [weight for weight in self.trained if not is_trainable(weight)]
        """The optimizer has them, and they can have no hook yet."""
        self._accumulation = int(engine.gradient_accumulation_steps())
        self.pending: dict[Weight, Any] = {}
        """The weights that a backward has given a gradient since the last update."""
        self._arrived: dict[Weight, Any] = {}
        self._consumed: set[Weight] = set()
        self._consumed_at = NO_STACK
        self._passes: list[StackId] = []
        """Its own backward passes since the last update."""
        self._step_calls = 0
        self._step_called = True
        """`engine.step()` has been called since the last backward."""
        self._steps_each_batch = self.client_stepped = False
        self._backward_count = self.updates = 0
        self._last_clear: tuple[StackId, int] = (NO_STACK, -2)
        self._habit = False
        """The same line cleared after the backward before, too."""
        self._unheeded: list[ParameterId] = []
        """Cleared to no effect, at the line below."""
        self._unheeded_allowed = False
        self._unheeded_at = NO_STACK
        self.foreign: tuple[Ledger, StackId] | None = None
        """Another engine's backward that reached these weights."""
        self.left_over = NO_STACK
        for weight in self.trained:
            weight.gradients = self
            if is_trainable(weight):
                self._hook(weight)

    def _hook(self, weight: Weight) -> None:
        # A method of a dictionary runs in C, so backward pays no Python frame for each weight.
        with without_tracing():
            handle = weight.tensor.register_post_accumulate_grad_hook(partial(self._arrived.__setitem__, weight))
        self._context.patches.later(handle.remove)

    def after_backward(self, owner: Ledger | None, stack: StackId) -> None:
        """`owner` is the engine whose `backward` it was."""
        for weight in [weight for weight in self._late if is_trainable(weight)]:
            self._late.remove(weight)
            self._hook(weight)
            self._arrived[weight] = None
        if not self._arrived:
            return
        self.pending.update(dict.fromkeys(self._arrived))
        self._context.recorder.fact(Gradients(tuple(sorted([weight.id for weight in self._arrived]))), stack)
        self._arrived.clear()
        self._consumed.clear()
        self._backward_count += 1
        self._step_called = False
        if owner is None or owner is self:
            self._passes.append(stack)
        else:
            self.foreign = owner, stack

    def state(self, weight: Weight, value: Any, intent: Intent) -> Gradient | None:
        if value is None:
            if weight in self.pending or weight in self._arrived:
                return Gradient.MOVED
            return Gradient.CONSUMED if weight in self._consumed else None
        if intent in (Intent.EDIT, Intent.CLIP) and kept.has_own_gradient(weight.tensor):
            return Gradient.COPY
        return Gradient.SCALED if intent is Intent.CLIP and kept.is_scaled(self.engine()) else None

    def cleared(self, weight: Weight, value: Any, frame: FrameType) -> None:
        self._consumed.discard(weight)
        if weight in self.pending or (self._accumulation > 1 and self._last_clear[1] != self._backward_count):
            self.clear([weight], value is not None and not kept.has_own_gradient(weight.tensor), frame)

    def clear(self, weights: list[Weight], takes_effect: bool, frame: Any) -> None:
        """The program means these gradients to be gone."""
        self._consumed.difference_update(weights)
        stack, (last_stack, last_count) = self._context.stacks.take(frame), self._last_clear
        if last_count != self._backward_count:
            self._habit = last_count == self._backward_count - 1 and last_stack == stack
            self._last_clear = stack, self._backward_count
        for weight in [weight for weight in weights if weight in self.pending]:
            accumulating = self._accumulation > 1 and (self._step_called or not self._steps_each_batch)
            if takes_effect:
                del self.pending[weight]
                self._unheeded, self.foreign, self.left_over = [], None, NO_STACK
                if self._accumulation > 1 and self._step_called and self._habit and _by_user(frame):
                    self._record(Intent.CLEAR, Gradient.ACCUMULATED, stack, weight.id)
            elif not accumulating or self.foreign is not None:
                self._unheeded.append(weight.id)
                self._unheeded_at, self._unheeded_allowed = stack, allowed.get()

    def discards(self) -> bool:
        """Whether the `zero_grad` of the engine's own optimizer is about to drop what is pending."""
        with without_tracing():
            attached = any(weight.tensor.grad is not None for weight in self.pending)
        return attached or kept.clears_partitions(getattr(self.engine(), "optimizer", None))

    def accessed(self, weight: Weight, name: str, failed: bool, frame: Any) -> None:
        intent, stack = _ACCESSORS[name], self._context.stacks.take(frame)
        state: Gradient | None
        if weight in self.pending or weight in self._arrived:
            state = Gradient.UNREDUCED if failed else Gradient.WHOLE
        elif failed or intent is Intent.EDIT:
            state = Gradient.CONSUMED if weight in self._consumed else None
        else:
            state = Gradient.WHOLE  # Stage 3 still has the last step's.
        if state is not None:
            self._record(intent, state, stack, weight.id, operator=name)

    def step_called(self, updated: bool) -> None:
        self._step_called = True
        self._steps_each_batch |= not updated
        self._step_calls += not updated
        if not updated and self.left_over == NO_STACK:
            self.foreign = None

    def before_update(self, stack: StackId) -> None:
        if thawed := [weight for weight in self._frozen if is_trainable(weight)]:
            self._frozen = [weight for weight in self._frozen if not is_trainable(weight)]
            stepped = kept.stepped_tensors(getattr(self.engine(), "optimizer", None))
            self._late += (added := [weight for weight in thawed if id(weight.tensor) in stepped])
            self.pending.update(dict.fromkeys(added))
            self.record_untrained([weight for weight in thawed if weight not in added], Obstacle.FROZEN)
        fact, numbers = self._context.recorder.fact, tuple(sorted([weight.id for weight in self.pending]))
        if self._unheeded:
            kept_ones, other = tuple(sorted(set(self._unheeded))), self.foreign[1] if self.foreign else NO_STACK
            use = GradientUse(Intent.CLEAR, Gradient.KEPT, "", kept_ones, stack, other, self._unheeded_allowed)
            fact(use, self._unheeded_at)
        elif self.left_over != NO_STACK and self._passes:
            self._record(Intent.STEP, Gradient.KEPT, self.left_over, -1, parameters=numbers, step_stack=stack)
        every = self._accumulation
        if 1 < every == self._step_calls + 1 and self._passes == self._passes[:1] * every * every and self._passes:
            self._record(Intent.STEP, Gradient.ACCUMULATED, stack, -1, parameters=numbers)

    def after_update(self, stack: StackId, skipped: bool) -> None:
        self._context.recorder.fact(Update(tuple(sorted([weight.id for weight in self.pending])), skipped), NO_STACK)
        self._consumed, self._consumed_at = set(self.pending), stack
        self.pending, self._passes, self._step_calls = {}, [], 0
        self._unheeded, self.foreign, self.left_over = [], None, NO_STACK
        self.updates += 1

    def at_end(self, others_updated: bool) -> None:
        due = not (self.updates or self.client_stepped) and len(self._passes) >= max(self._accumulation, 2)
        if due and (self._step_calls or others_updated):
            obstacle = Obstacle.NO_BOUNDARY if self._step_calls else Obstacle.NO_STEP
            self.record_untrained(list(self.pending), obstacle, self._passes[0])

    def record_untrained(self, weights: list[Weight], obstacle: Obstacle, stack: StackId | None = None) -> None:
        record_untrained(self._context, weights, obstacle, stack, built_stack=self._stack)

    def _record(self, intent: Intent, state: Gradient, stack: StackId, subject: int, **more: Any) -> None:
        more.setdefault("step_stack", self.consumed_at(state))
        self._context.recorder.fact(GradientUse(intent, state, allowed=allowed.get(), **more), stack, subject)

    def consumed_at(self, state: Gradient) -> StackId:
        return self._consumed_at if state is Gradient.CONSUMED else NO_STACK


def _by_user(frame: Any) -> bool:
    while frame is not None and origins[frame.f_code.co_filename] in (Origin.CARRIER, Origin.DISPATCH):
        frame = frame.f_back
    return frame is not None and is_users(frame.f_code.co_filename)


class Ledgers:
    """The patches that tell each engine's ledger what happens."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.of: weakref.WeakKeyDictionary[Any, Ledger] = weakref.WeakKeyDictionary()
        self._backward_of: Ledger | None = None
        patches = context.patches
        patches.wrap(DeepSpeedEngine, "backward", self._running_backward)
        patches.wrap(DeepSpeedEngine, "step", self._calling_step)
        patches.wrap(DeepSpeedEngine, "zero_grad", self._clearing)
        for kind in (optimizers.Optimizer, *kept.WRAPPERS):
            patches.wrap(kind, "zero_grad", self._clearing)
        for name in _ACCESSORS:
            if hasattr(sys.modules["deepspeed.utils.tensor_fragment"], name):
                patches.wrap_everywhere("deepspeed.utils.tensor_fragment", name, partial(self._accessing, name))
        patches.hook(optimizers.register_optimizer_step_pre_hook, self._before_inner_step)
        context.on_backward.append(self._after_backward)
        context.at_end.append(self._at_end)

    def add(self, engine: Any, weights: list[Weight], stack: StackId) -> None:
        if getattr(engine, "basic_optimizer", None) is not None:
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
                ledger.accessed(weight, name, True, caller)
                raise
            ledger.accessed(weight, name, result is None and _ACCESSORS[name] is Intent.READ, caller)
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

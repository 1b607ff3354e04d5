"""An engine's gradients from backward to the step, and what the program does to them on the way."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from types import FrameType
from typing import Any

from zeroscope.capture.adapters.deepspeed import optimizer as kept
from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.training.gradient_uses import GradientHolder
from zeroscope.capture.training.updates import is_trainable, record_untrained
from zeroscope.capture.uses.callers import CallerRole, caller_roles
from zeroscope.origins import is_users
from zeroscope.patching.torch_compat import without_tracing
from zeroscope.trace.catalog import NO_STACK, ParameterId, StackId
from zeroscope.trace.events import Gradient, Gradients, GradientUse, Intent, Obstacle, Update


class Ledger(GradientHolder):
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
        if not self._context.light.is_light:
            self._context.recorder.fact(Gradients(_numbers(self._arrived)), stack)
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

    def accessed(self, weight: Weight, name: str, intent: Intent, failed: bool, frame: Any) -> None:
        stack = self._context.stacks.take(frame)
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
        fact = self._context.recorder.fact
        if self._unheeded:
            kept_ones, other = tuple(sorted(set(self._unheeded))), self.foreign[1] if self.foreign else NO_STACK
            use = GradientUse(Intent.CLEAR, Gradient.KEPT, "", kept_ones, stack, other, self._unheeded_allowed)
            fact(use, self._unheeded_at)
        elif self.left_over != NO_STACK and self._passes:
            self._record(
                Intent.STEP, Gradient.KEPT, self.left_over, -1, parameters=_numbers(self.pending), step_stack=stack
            )
        every = self._accumulation
        if 1 < every == self._step_calls + 1 and self._passes == self._passes[:1] * every * every and self._passes:
            self._record(Intent.STEP, Gradient.ACCUMULATED, stack, -1, parameters=_numbers(self.pending))

    def after_update(self, stack: StackId, skipped: bool) -> None:
        self._context.recorder.fact(Update(_numbers(self.pending), skipped), NO_STACK)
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


def _numbers(weights: Iterable[Weight]) -> tuple[ParameterId, ...]:
    return tuple(sorted(map(attrgetter("id"), weights)))


def _by_user(frame: Any) -> bool:
    while frame is not None and caller_roles[frame.f_code.co_filename] in (CallerRole.CARRIER, CallerRole.DISPATCH):
        frame = frame.f_back
    return frame is not None and is_users(frame.f_code.co_filename)

"""Records which weights each step of a torch optimizer updates, and those that it should and cannot."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.compiler import is_compiling
from torch.optim import optimizer as optimizers

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.stacks import Mark
from zeroscope.capture.training.flat_steps import FlatSteps
from zeroscope.capture.uses.callers import for_runtime
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import without_tracing
from zeroscope.trace.catalog import NO_STACK, StackId
from zeroscope.trace.events import Cause, Gradients, Obstacle, Untrained, Update


@dataclass
class _Known:
    built: Mark
    frozen: set[Weight]
    """Weights that were frozen when it was built or first stepped, and are not among its own."""
    steps: int = 0
    backward: int = 0
    """The count of backward passes at its last step."""
    held: list[tuple[Any, list[Weight]]] = field(default_factory=list)
    """Each of its tensors, with the weights that a step of it changes."""
    open: bool = False
    """The running step has found no gradient yet. A closure may still make them."""


def tensors_of(optimizer: Any) -> list[Any]:
    return [tensor for group in vars(optimizer).get("param_groups", ()) for tensor in group["params"]]


def when_gradients_are_final(
    context: Context, callback: Callable[[Any, float | None], None], is_due: Callable[[Any], bool] = lambda _: True
) -> None:
    """Call back with a torch optimizer that is about to step, after its closure if it has one.

    DeepSpeed's CPU Adam is given gradients that are not yet unscaled and clipped. That factor is the second argument.
    """

    def before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_compiling() or context.local.inspecting or not is_due(optimizer):
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return callback(optimizer, kwargs.get("grad_scale"))

        def evaluate() -> Any:
            loss = closure()
            context.boundary.guard(callback)(optimizer, None)
            return loss

        return ((args[0], evaluate, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": evaluate})

    context.patches.hook(optimizers.register_optimizer_step_pre_hook, before_step)


def record_untrained(
    context: Context, weights: list[Weight], obstacle: Obstacle, stack: StackId | None = None, **more: Any
) -> None:
    """It stands where the first of them was unfrozen, if that is known."""
    if weights:
        for weight in weights:
            context.models.define_weight(weight)  # It may have been frozen when it was last described.
        here = context.stacks.take() if stack is None else stack
        mark = weights[0].unfrozen if obstacle is Obstacle.FROZEN else None
        fact = Untrained(tuple(sorted(weight.id for weight in weights)), obstacle, allowed=allowed.get(), **more)
        context.recorder.fact(fact, context.stacks.resolve(mark) if mark else here)


def is_trainable(weight: Weight) -> bool:
    with without_tracing():
        return weight.tensor is not None and bool(weight.tensor.requires_grad)


class Updates:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()
        self.flat_steps = FlatSteps(context)
        self.after_step: list[Callable[[Any, int, list[Weight]], None]] = []
        """Called with an optimizer of the program's, its count of steps, and after its first, its weights."""
        context.patches.wrap(optimizers.Optimizer, "add_param_group", self._adding)
        context.on_backward.append(self._after_backward)
        context.patches.hook(optimizers.register_optimizer_step_pre_hook, self._before_step)
        context.patches.hook(optimizers.register_optimizer_step_post_hook, self._after_step)

    def held(self) -> Iterator[tuple[Any, Any, Weight]]:
        """Each of the program's optimizers, with each tensor and weight that it steps."""
        for optimizer, known in list(self._known.items()):
            yield from ((optimizer, tensor, weight) for tensor, changed in known.held for weight in changed)

    def _frozen(self) -> set[Weight]:
        return {weight for weight in self._context.models.all_weights() if not is_trainable(weight)}

    def _adding(self, original: Function) -> Function:
        def add_param_group(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if optimizer not in self._known:
                self._known[optimizer] = _Known(self._context.stacks.mark(), self._frozen())
            return original(optimizer, *args, **kwargs)

        return add_param_group

    def _after_backward(self, stack: StackId) -> None:
        if self._context.light.is_light:
            return
        for optimizer, known in list(self._known.items()):
            if not known.held and optimizer not in self._context.engine_optimizers:
                self._context.models.refresh()
                known.held = self._held(tensors_of(optimizer))
        with without_tracing():
            for known in list(self._known.values()):
                reached = [weight.id for tensor, changed in known.held if tensor.grad is not None for weight in changed]
                if reached:
                    self._context.recorder.fact(Gradients(tuple(reached)), stack)

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        context, known = self._context, self._known.get(optimizer)
        if known is None or context.local.inspecting or context.local.cause is Cause.STEP:
            return
        if optimizer in context.engine_optimizers or for_runtime(sys._getframe(1)):
            return
        tensors = tensors_of(optimizer)
        if len(tensors) != len(known.held) or not known.steps:
            self._take_stock(known, tensors)
        known.steps += 1
        known.open = not self._record_update(known)
        if thawed := [weight for weight in known.frozen if is_trainable(weight)]:
            known.frozen.difference_update(thawed)
            self._record(known, self._unheld(thawed), Obstacle.FROZEN, optimizer)

    def _held(self, tensors: list[Any]) -> list[tuple[Any, list[Weight]]]:
        found = [(tensor, self._context.models.weights.get(tensor)) for tensor in tensors]
        return [(tensor, weight.layout.changed_by(weight, tensor) if weight else []) for tensor, weight in found]

    def _take_stock(self, known: _Known, tensors: list[Any]) -> None:
        known.held = self._held(tensors)
        own = {weight for _, changed in known.held for weight in changed}
        models = {weight.model for weight in own}
        frozen = known.frozen | self._frozen() if not known.steps else known.frozen
        known.frozen = {weight for weight in frozen if weight.model in models} - own
        table = self._context.models.weights
        idle = [weight for tensor, changed in known.held if not changed and (weight := table.get(tensor))]
        self._record(known, self._unheld(list(filter(is_trainable, idle))), Obstacle.TEMPORARY)

    def _record_update(self, known: _Known) -> bool:
        with without_tracing():
            stepped = [changed for tensor, changed in known.held if tensor.grad is not None]
        if stepped:
            update = Update(tuple([weight.id for changed in stepped for weight in changed]))
            self._context.recorder.fact(update, NO_STACK)
        return bool(stepped)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        context, known = self._context, self._known.get(optimizer)
        if known is None:
            return
        if known.open and not self._record_update(known) and context.backward_passes > known.backward:
            with without_tracing():
                waiting = [weight for weight in context.models.all_weights() if weight.tensor.grad is not None]
            own = [weight for _, changed in known.held for weight in changed if is_trainable(weight)]
            if others := self._unheld([weight for weight in waiting if weight.engine is None]):
                self._record(known, others, Obstacle.OTHER_TENSORS, optimizer)
            elif not any(weight.layout.has_engine for weight in own):
                self._record(known, own, Obstacle.NO_GRADIENTS, optimizer)
        known.open, known.backward = False, context.backward_passes
        if known.steps:
            for callback in self.after_step:
                weights = [weight for _, changed in known.held for weight in changed] if known.steps == 1 else []
                callback(optimizer, known.steps, weights)

    def _unheld(self, weights: list[Weight]) -> list[Weight]:
        """Those that no optimizer can step."""
        if not weights:
            return []
        tensors = [tensor for optimizer in list(self._known) for tensor in tensors_of(optimizer)]
        held = {weight for _, changed in self._held(tensors) for weight in changed}
        return [weight for weight in weights if weight not in held and not weight.layout.has_engine]

    def _record(self, known: _Known, weights: list[Weight], obstacle: Obstacle, optimizer: Any = None) -> None:
        if weights:
            name = type(optimizer).__name__ if optimizer is not None else ""
            built = self._context.stacks.resolve(known.built)
            record_untrained(self._context, weights, obstacle, optimizer=name, built_stack=built)

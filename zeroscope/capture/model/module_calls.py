"""Records module calls, and the phases of a training step."""

from __future__ import annotations

import sys
import weakref
from functools import partial
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from zeroscope.capture.context import Context
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import (
    TensorBase,
    without_torch_function,
)
from zeroscope.trace.catalog import NO_MODULE, NO_STACK, ModuleId, Shape
from zeroscope.trace.events import Call, Cause, Kind, Phase

_MOST_SHAPES = 6
_PLAIN = (type(None), bool, int, float, str)
_shape_of = TensorBase.shape.__get__


def tensors_in(value: Any, depth: int = 2) -> list[Any]:
    """The tensors in a value, found as DeepSpeed's hooks find them."""
    if isinstance(value, torch.Tensor):
        return [value]
    if depth and isinstance(value, (tuple, list, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items if item is not None for tensor in tensors_in(item, depth - 1)]
    return []


def shapes_of(value: Any) -> tuple[Shape, ...]:
    with without_torch_function():
        return tuple([_shape_of(tensor) for tensor in tensors_in(value)[:_MOST_SHAPES] if not tensor.is_nested])


def _opaque(output: Any) -> str:
    """The class of an object in a module's output that may hide tensors."""
    if isinstance(output, (tuple, list, dict)):
        return next(filter(None, map(_opaque, output.values() if isinstance(output, dict) else output)), "")
    return "" if isinstance(output, (torch.Tensor, *_PLAIN)) else type(output).__name__


class Calls:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._numbers: dict[tuple[Shape, ...], int] = {}
        self._stepping: Any = None
        self._failure: tuple[int, ModuleId] = (0, NO_MODULE)
        patches = context.patches
        patches.wrap(torch.nn.Module, "_call_impl", self._calling)
        patches.wrap(torch.autograd, "backward", self.as_backward)
        patches.wrap(torch.autograd, "grad", partial(self.as_backward, accumulates=False))
        patches.hook(optimizers.register_optimizer_step_pre_hook, self._before_step)
        patches.hook(optimizers.register_optimizer_step_post_hook, self._after_step)

    def module_of(self, exception: BaseException) -> ModuleId:
        """The innermost module that an exception passed through."""
        return self._failure[1] if self._failure[0] == id(exception) else NO_MODULE

    def _number(self, value: Any) -> int:
        shapes = (value.shape,) if type(value) is torch.Tensor and not value.is_nested else shapes_of(value)
        try:
            return self._numbers[shapes]
        except KeyError:
            plain = tuple(tuple(map(int, shape)) for shape in shapes)
            number = self._numbers[shapes] = self._context.recorder.number(Call(plain))
            return number
        except TypeError:  # symbolic sizes have no hash
            return self._context.recorder.number(Call())

    def _calling(self, original: Function) -> Function:
        context, number = self._context, self._number
        local, models, write, take = context.local, context.models, context.recorder.write, context.stacks.take
        nodes, is_compiling, enter, leave = models.nodes.by_id, torch.compiler.is_compiling, Kind.ENTER, Kind.EXIT

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(module, *args, **kwargs)
            own = local.__dict__  # quicker than the attributes of a thread-local
            if own["inspecting"]:
                return original(module, *args, **kwargs)
            node = nodes.get(id(module))
            if node is None or not node.scanned or models.changed:
                if node is None or not node.scanned:
                    models.mark_changed(module)
                models.refresh()
                node = models.node(module)
                node.scanned = True
            if node.id == NO_MODULE:
                if context.on_model_call and own["module"] == NO_MODULE and "_orig_mod" in vars(module)["_modules"]:
                    context.on_model_call((*args, kwargs), take(sys._getframe(2)))  # The compiled call is not seen.
                return original(module, *args, **kwargs)

            stack = take(sys._getframe(2))
            outer, anchor, anchor_stack = own["module"], own["anchor"], own["anchor_stack"]
            phase = context.phase if outer == NO_MODULE and context.phase is not Phase.BACKWARD else None
            if phase is not None:
                context.enter_phase(Phase.FORWARD, stack)
                if context.on_model_call:
                    context.on_model_call((*args, kwargs), stack)
            holder = node.holder
            if holder is not None:
                holder.begin_forward(stack)
            own["module"], own["anchor"], own["anchor_stack"] = node.id, sys._getframe(), stack
            try:
                write(enter, node.id, number(args[0] if len(args) == 1 and not kwargs else (*args, kwargs)), stack)
                output = original(module, *args, **kwargs)
            except BaseException as error:
                if self._failure[0] != id(error):
                    self._failure = (id(error), node.id)
                context.recorder.emit(leave, node.id, Call(raised=True), stack)
                if holder is not None:
                    holder.check_if_edited()  # by this very forward
                raise
            else:
                if type(output) is not torch.Tensor:
                    node.opaque = _opaque(output)
                write(leave, node.id, number(output), stack)
                return output
            finally:
                own["module"], own["anchor"], own["anchor_stack"] = outer, anchor, anchor_stack
                if holder is not None:
                    holder.end_forward()
                if phase is not None:
                    context.enter_phase(phase if phase is Phase.OPTIMIZER else Phase.BETWEEN)

        return call

    def as_backward(self, original: Function, accumulates: bool = True) -> Function:
        context, local = self._context, self._context.local

        def backward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or local.inspecting:
                return original(*args, **kwargs)
            if context.light.inside and context.phase is Phase.BACKWARD:
                return original(*args, **kwargs)
            stack = context.stacks.take(sys._getframe(1))
            phase, anchor, anchor_stack = context.phase, local.anchor, local.anchor_stack
            local.anchor, local.anchor_stack = sys._getframe(), stack
            if phase is not Phase.BACKWARD:
                context.backward_stack = context.stacks.orphans_parent = stack
                context.enter_phase(Phase.BACKWARD, stack)
            try:
                with context.light.unwatched(stack):
                    result = original(*args, **kwargs)
                while context.after_backward:
                    context.after_backward.pop()()
                if accumulates and phase is not Phase.BACKWARD:
                    context.backward_passes += 1
                    for callback in context.on_backward:
                        callback(stack)
                return result
            finally:
                local.anchor, local.anchor_stack = anchor, anchor_stack
                if phase is not Phase.BACKWARD:
                    context.stacks.orphans_parent = NO_STACK
                    context.enter_phase(Phase.BETWEEN if phase is Phase.SETUP else phase)

        return backward

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        """A torch optimizer's step, unless it is part of an engine's."""
        context = self._context
        if context.phase is not Phase.OPTIMIZER and context.local.cause is Cause.NONE and not context.local.inspecting:
            self._stepping = weakref.ref(optimizer)
            context.enter_phase(Phase.OPTIMIZER, context.stacks.take())

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if self._stepping is not None and self._stepping() is optimizer:
            self._stepping = None
            self._context.stepped(optimizer)

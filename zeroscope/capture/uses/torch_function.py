"""The `__torch_function__` of watched tensors: every operator on a weight or its alias comes here."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import torch

from zeroscope.capture.context import Context
from zeroscope.capture.training.gradient_uses import touch_gradient
from zeroscope.capture.uses.aliases import Alias, storage_of
from zeroscope.capture.uses.autograd_hooks import AutogradHooks
from zeroscope.capture.uses.callers import CallerRole, caller_of, caller_roles, for_runtime, saves_safetensors
from zeroscope.capture.uses.early_aliases import EarlyAliases
from zeroscope.capture.uses.operators import MOVES, TYPE_AWARE, Operator, Role, classify, only_reads, operands
from zeroscope.capture.uses.repair import Repair
from zeroscope.capture.uses.subclass import (
    TracingClasses,
    TracingType,
    dispatch_unwatched,
    hide_classes,
    restore_class,
    run_untraced,
    run_unwatched,
)
from zeroscope.capture.uses.use_recorder import Operand, UseRecorder, shape_of
from zeroscope.origins import is_users
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import (
    next_sequence_number,
    without_tracing,
)
from zeroscope.trace.events import PARTITIONING, Access, Cause, Guard, Reading, Replacement, Route, State

_ACCESS = {Role.SHAPE: Access.SHAPE, Role.READ: Access.READ, Role.WRITE: Access.WRITE, Role.OVERWRITE: Access.WRITE}


class UseTracer:
    def __init__(self, context: Context, repair: Repair | None) -> None:
        self._context = context
        self._repair = repair
        self.use_recorder = UseRecorder(context)
        self.early_aliases = EarlyAliases()
        self.pieces: Any = None
        """Once FSDP1 has a model: what watches the tensors that `Layout.is_watched_apart` leaves to it."""
        self._autograd_hooks = AutogradHooks(context, self.use_recorder, repair.for_backward if repair else None)
        guard, forwarding = context.boundary.guard, context.boundary.forwarding
        self._run, self._run_untraced = forwarding(run_unwatched), forwarding(run_untraced)
        duplicate, reduce = guard(self._duplicate, _act_unwatched), guard(self._reduce, _act_unwatched)
        self.members = {
            "__torch_function__": classmethod(guard(self._dispatcher(), dispatch_unwatched)),
            "__deepcopy__": lambda tensor, memo: duplicate(tensor, partial(copy.deepcopy, memo=memo)),
            "__copy__": lambda tensor: duplicate(tensor, copy.copy),
            "__reduce_ex__": lambda tensor, protocol: reduce(tensor, methodcaller("__reduce_ex__", protocol)),
        }
        self.classes = TracingClasses(self.members)
        hide_classes(context.unguarded_patches)
        context.patches.wrap(torch.nn.Parameter, "__new__", self._making_parameter)
        context.wrap_if_there(torch.utils, "swap_tensors", self._swapping, "aliases that are swapped")
        context.patches.later(self._restore_classes)

    def _restore_classes(self) -> None:
        for tensor in [*self.use_recorder.aliases.keys(), *self._context.models.weights.keys()]:
            restore_class(tensor)

    def trace_early_aliases(self) -> None:
        """Follow the aliases that partitioning has just cut off from their weights."""
        for tensor, weight in self.early_aliases.take():
            if weight.layout.capabilities.has_placeholders:
                self.classes.trace(tensor)
                self.use_recorder.aliases.put(
                    tensor, Alias(weight, None, State.GATHERED, -1, weight.changes, guarded=True)
                )
        while self.early_aliases.tied:
            weight, twin = self.early_aliases.tied.popitem()
            if weight.layout.capabilities.has_placeholders and weight.owners:
                split = Replacement(weight.owners[0], "".join(twin.names[:1]), "", by=PARTITIONING, untied=True)
                self._context.recorder.fact(split, self._context.stacks.take(), weight.id)

    def _dispatcher(self) -> Function:
        known: dict[Any, Operator] = {}
        local, is_compiling = self._context.local, torch.compiler.is_compiling
        guarded_weights = self.use_recorder.guarded_weights
        inert, runtime, checkpoint = Role.INERT, CallerRole.RUNTIME, Cause.CHECKPOINT
        of_training = (Role.GRADIENT, Role.FREEZE)

        def dispatch(cls: Any, function: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if is_compiling():
                with without_tracing():
                    return function(*args, **kwargs)
            operator = known.get(function)
            if operator is None:
                operator = known[function] = classify(function)
            if operator.name in TYPE_AWARE:
                return self._run_untraced(function, args, kwargs)
            frame = sys._getframe(2)  # past the guard
            if operator.first is inert or caller_roles[frame.f_code.co_filename] is runtime or local.inspecting:
                return self._run(function, types, args, kwargs)
            frame, caller_role = caller_of(frame)
            if caller_role is runtime or local.cause is checkpoint:
                return self._run(function, types, args, kwargs)
            if operator.first in of_training:
                self._note_training(operator, args[0], frame)
                return self._run(function, types, args, kwargs)
            if self.pieces is not None and (touches := self.pieces.among(operator, args, kwargs)):
                run = partial(self._observe, function, operator, types, args, kwargs, frame, caller_role)
                plain = partial(self._run, function, types, args, kwargs)
                return self.pieces.observe(touches, function, (operator.name, args, kwargs, frame), run, plain)
            if only_reads(operator, kwargs) and (guarded := guarded_weights((*args, *kwargs.values()))):
                return self._run_guarded(function, operator, types, args, kwargs, frame, guarded)
            return self._observe(function, operator, types, args, kwargs, frame, caller_role)

        return dispatch

    def _note_training(self, operator: Operator, tensor: Any, frame: Any) -> None:
        if (weight := self._context.models.weights.get(tensor)) is None:
            return
        if operator.first is Role.FREEZE:
            weight.unfrozen = self._context.stacks.mark(frame)
        elif weight.gradients is not None:
            with without_tracing():
                value = tensor.grad
            touch_gradient(self._context, weight, value, frame)

    def _observe(
        self,
        function: Function,
        operator: Operator,
        types: Any,
        args: Any,
        kwargs: Any,
        frame: Any,
        caller_role: CallerRole,
    ) -> Any:
        use_recorder = self.use_recorder
        source: Operand | None = None
        noted: list[tuple[Operand, Access, Role]] = []
        saved = []
        for value, role in operands(operator, args, kwargs):
            if (
                type(type(value)) is not TracingType
                or role is Role.INERT
                or (operand := use_recorder.identify(value)) is None
            ):
                continue
            if role is Role.VIEW:
                source = operand
                continue
            access = _ACCESS[role]
            if access is Access.SHAPE and caller_role is CallerRole.SAFETENSORS and saves_safetensors(frame):
                access = Access.SAVE
            if use_recorder.matters(operand, access):
                noted.append((operand, access, role))
            if (
                access is Access.READ
                and operand.alias is None
                and operand.weight.layout.needs_backward_check(operand.weight)
            ):
                saved.append(operand)
        if operator.name == ".data =" and self._is_recast(args):
            noted.clear()
        if noted and not for_runtime(frame):
            name = "linear" if caller_role is CallerRole.LINEAR else operator.name
            if self._note(noted, name, args, kwargs, frame) and self._repair is not None:
                first = next_sequence_number()
                result = self._repair.run(function, args, kwargs, noted, name)
                self._autograd_hooks.attach(
                    result, [operand for operand, *_ in noted if operand.alias is None], name, frame, first
                )
                return result
        if source is not None:
            return self._view(function, operator, types, args, kwargs, source, frame, caller_role)
        return self._run_guarded(function, operator, types, args, kwargs, frame, saved)

    def _run_guarded(
        self,
        function: Function,
        operator: Operator,
        types: Any,
        args: Any,
        kwargs: Any,
        frame: Any,
        saved: list[Operand],
    ) -> Any:
        if not (saved and torch.is_grad_enabled()):
            return self._run(function, types, args, kwargs)
        first = next_sequence_number()
        result = self._run(function, types, args, kwargs)
        self._autograd_hooks.attach(result, saved, operator.name, frame, first)
        return result

    def _note(self, noted: list[tuple[Operand, Access, Role]], name: str, args: Any, kwargs: Any, frame: Any) -> bool:
        """Record the touches of one operator. True if it is to be repaired."""
        repairs = self._repair is not None and self._repair.is_due(noted, lambda: self._takes_size(frame, name))
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        for operand, access, role in noted:
            whole = role is Role.OVERWRITE or (name == "__setitem__" and _is_everything(args[1]))
            whole = whole and (operand.alias is None or shape_of(operand.tensor) == shape_of(operand.weight.tensor))
            others = tuple(tensor for tensor in tensors if tensor is not operand.tensor)
            self.use_recorder.record(
                operand, access, name, frame, others, whole=whole, repaired=repairs and operand.empty
            )
        return repairs

    def _takes_size(self, frame: Any, operator: str) -> bool:
        """Libraries look at a placeholder's size on purpose, and so does a test for emptiness."""
        reading = self.use_recorder.readers.of_size(frame, operator).reading
        return is_users(frame.f_code.co_filename) and reading not in (Reading.TESTED, Reading.PAIRED)

    def _is_recast(self, args: Any) -> bool:
        """`p.data = p.data.to(...)`, as `Module.to` does it, gives a weight no new values."""
        target, value = self.use_recorder.identify(args[0]), self.use_recorder.identify(args[1])
        return (
            target is not None and value is not None and target.weight is value.weight and target.empty == value.empty
        )

    def _view(
        self,
        function: Function,
        operator: Operator,
        types: Any,
        args: Any,
        kwargs: Any,
        source: Operand,
        frame: Any,
        caller_role: CallerRole,
    ) -> Any:
        if source.route is Route.STALE_ALIAS and source.weight.layout.capabilities.frees_aliases:
            self.use_recorder.record(
                source, Access.READ, operator.name, frame
            )  # first: a copy of freed memory is fatal
            return self._run(function, types, args, kwargs)
        try:
            result = self._run(function, types, args, kwargs)
        except Exception:
            if not source.empty or for_runtime(frame):
                raise
            noted = [(source, Access.READ, Role.READ)]
            if not (self._note(noted, operator.name, args, kwargs, frame) and self._repair is not None):
                raise
            result = self._repair.run(function, args, kwargs, noted, operator.name)
            source = source._replace(alias=None, route=Route.DIRECT, state=State.GATHERED, guard=Guard.MANUAL)
            self._adopt(result, source, frame).gathers -= 1
            return result
        if caller_role is CallerRole.LINEAR and source.guard is not Guard.NONE:
            return result
        for made in result if isinstance(result, tuple) else (result,):
            if made is source.tensor and source.alias is not None and operator.name in MOVES:
                source.alias.snapshot = True
                if not source.empty:
                    self.use_recorder.note_copy(source.alias, operator.name)
            elif type(made) is torch.Tensor:
                with without_tracing():
                    copied = storage_of(made) != storage_of(source.tensor)
                if not copied or source.empty or self._is_lucky(source):
                    alias = self._adopt(made, source, frame, operator.name if copied else "")
                    if self._repair is not None and source.empty:
                        alias.recipe += (_step(function, args[1:], kwargs, isinstance(result, tuple)),)
                elif self.use_recorder.matters(source, Access.READ) and not for_runtime(frame):
                    self.use_recorder.record(source, Access.READ, operator.name, frame)
        return result

    @staticmethod
    def _is_lucky(source: Operand) -> bool:
        guarded = source.guard is not Guard.NONE or (source.alias is not None and source.alias.guarded)
        return not guarded and source.route in (Route.DIRECT, Route.ALIAS)

    def _adopt(self, made: Any, source: Operand, frame: Any, copied_by: str = "") -> Any:
        self.classes.trace(made)
        alias = self.use_recorder.follow(made, source, self._context.stacks.mark(frame), bool(copied_by))
        if copied_by:
            self.use_recorder.note_copy(alias, copied_by)
        return alias

    def _whole_tensor(self, tensor: Any, access: Access, name: str, act: Callable[[Any], Any], frame: Any) -> Any:
        """A copy or a pickle: nothing of ours may get into it."""
        local = self._context.local
        if self.pieces is not None and not local.inspecting:
            self.pieces.kept(tensor, access, name, frame)
        operand = None if local.inspecting or local.cause is Cause.CHECKPOINT else self.use_recorder.identify(tensor)
        if operand is not None and self.use_recorder.matters(operand, access) and not for_runtime(frame):
            noted = [(operand, access, Role.READ)]
            if self._note(noted, name, (), {}, frame) and self._repair is not None:
                return self._repair.run(act, (tensor,), {}, noted, name)
        return self._run_untraced(act, (tensor,), {})

    def _duplicate(self, tensor: Any, act: Callable[[Any], Any]) -> Any:
        frame = sys._getframe(3)
        made = self._whole_tensor(tensor, Access.COPY, "deepcopy", act, frame)
        operand = self.use_recorder.identify(tensor)
        if operand is not None and operand.empty and shape_of(made) == shape_of(tensor):
            self._adopt(made, operand, frame, "deepcopy")
        return made

    def _reduce(self, tensor: Any, act: Callable[[Any], Any]) -> Any:
        return self._whole_tensor(tensor, Access.SAVE, "save", act, sys._getframe(3))

    def _making_parameter(self, original: Function) -> Function:
        def new(cls: Any, data: Any = None, *args: Any, **kwargs: Any) -> Any:
            if type(data) is torch.Tensor and not torch.compiler.is_compiling():
                self.early_aliases.sources.put(data, True)
            made = original(cls, data, *args, **kwargs)
            operand = self.use_recorder.identify(data) if type(type(data)) is TracingType else None
            if operand is not None and operand.empty:
                self._adopt(made, operand, sys._getframe(1), "Parameter")
            return made

        return new

    def _swapping(self, original: Function) -> Function:
        def swap_tensors(t1: Any, t2: Any) -> None:
            for tensor in (t1, t2):
                self.early_aliases.sources.pop(tensor)
                if self.use_recorder.aliases.pop(tensor) is not None:
                    restore_class(tensor)
            original(t1, t2)

        return swap_tensors


def _act_unwatched(tensor: Any, act: Callable[[Any], Any]) -> Any:
    return run_untraced(act, (tensor,), {})


def _is_everything(index: Any) -> bool:
    return index is Ellipsis or (isinstance(index, slice) and index == slice(None))


def _step(function: Function, args: Any, kwargs: Any, several: bool) -> Callable[[Any], Any]:
    return lambda tensor: None if several else function(tensor, *args, **kwargs)

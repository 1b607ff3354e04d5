"""ZeRO-3 weights: their birth, each change of state, and the ways of gathering them by hand."""

from __future__ import annotations

import sys
from bisect import insort
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch.distributed as dist
from deepspeed.runtime.zero import partition_parameters as zero
from torch.optim.optimizer import register_optimizer_step_pre_hook

from zeroscope.capture.adapters.deepspeed.fast_path import FastPath
from zeroscope.capture.adapters.deepspeed.layout import Zero3, layout_of
from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.uses.callers import CallerRole, caller_roles, for_runtime
from zeroscope.capture.uses.subclass import TracingClasses, restore_class, set_class
from zeroscope.capture.uses.torch_function import UseTracer
from zeroscope.patching.patches import Function, UnsupportedVersion
from zeroscope.trace.catalog import NO_STACK, ParameterId, StackId
from zeroscope.trace.events import (
    FOREIGN_STEP,
    Access,
    Cause,
    Fate,
    GatherContext,
    Reason,
    State,
    Unsharded,
    WriteFate,
)

_STATES = {"AVAILABLE": State.GATHERED, "NOT_AVAILABLE": State.PARTITIONED, "INFLIGHT": State.IN_FLIGHT}
_NEEDED = ("ds_status", "ds_shape", "ds_numel", "ds_tensor", "ds_active_sub_modules", "ds_persist", "ds_process_group")
_ORDER = attrgetter("layout.order")
_HOOKS = (Cause.FORWARD, Cause.BACKWARD)


def _ranks(tensor: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(vars(tensor)["ds_process_group"] or dist.group.WORLD))


class Parameters:
    def __init__(self, context: Context, tracer: UseTracer) -> None:
        self._context = context
        self._tracer = tracer
        self._use_recorder = tracer.use_recorder
        self._groups: dict[tuple[int, ...], tuple[tuple[int, ...], int]] = {}
        """One tuple of ranks for all weights of a group, and this rank's place in it."""
        self._keeping = False
        self.stack: StackId | None = None
        """Where the changes of state that are under way come from, if a patch has looked."""
        self.is_wanted: Callable[[Weight], bool] = lambda _: True
        """Whether the running hook gathers a weight for its own module, and not ahead of time."""
        self._states = {id(zero.ZeroParamStatus[name]): state for name, state in _STATES.items()}
        set_status = self._status_setter()
        self.fast_path = FastPath(context, tracer.members, set_status)
        members = {
            "ds_status": self._asked("ds_status", set_status),
            "ds_shape": self._asked("ds_shape"),
            "ds_numel": self._asked("ds_numel"),
        }
        self._classes = TracingClasses({**tracer.members, **members}, shortcuts=False)
        wrap = context.patches.wrap
        wrap(zero.Init, "_convert_to_deepspeed_param", self._converting)
        wrap(zero.Init, "_post_init_method", self._partitioning_module)
        wrap(zero.Init, "_all_gather", self._gathering)
        context.patches.wrap_unguarded(zero.Init, "_partition", self._partitioning)
        wrap(zero.InsertPostInitMethodToModuleSubClasses, "__exit__", self._leaving_init)
        wrap(zero.GatheredParameters, "__enter__", lambda original: self._crossing_block(original, True))
        wrap(zero.GatheredParameters, "__exit__", lambda original: self._crossing_block(original, False))
        context.patches.hook(register_optimizer_step_pre_hook, self._before_foreign_step)
        context.at_end.append(self._record_unreleased)
        context.light.lifts(zero.Init, "_all_gather", "_partition")
        context.light.state_readers.append(self._read_states)

    def _read_states(self, cause: Cause, stack: StackId) -> None:
        weights, states = self._context.models.weights, self._states
        tensors = weights.keys() if self._groups else []
        for tensor in tensors:
            state, weight = states.get(id(tensor.__dict__.get("ds_status"))), weights.by_id[id(tensor)]
            if state is not None and state is not weight.state and isinstance(weight.layout, Zero3):
                weight.layout.held = False
                self._context.change(weight, state, cause, stack)

    def _asked(self, name: str, put: Callable[[Any, Any], None] | None = None) -> property:
        """An attribute that tells when somebody other than DeepSpeed reads it."""
        runtime, get_frame, local, plain = CallerRole.RUNTIME, sys._getframe, self._context.local, self.fast_path.plain
        ask = self._context.boundary.guard(self._ask)

        def get(tensor: Any) -> Any:
            if (fast_path := local.fast_path) is not None:
                set_class(tensor, plain[type(tensor)])
                fast_path.append(tensor)
            elif caller_roles[get_frame(1).f_code.co_filename] is not runtime:
                ask(tensor, name, get_frame(1))
            return tensor.__dict__[name]

        return property(get, put or (lambda tensor, value: vars(tensor).__setitem__(name, value)))

    def _ask(self, tensor: Any, name: str, frame: Any) -> None:
        operand = None if self._context.local.inspecting else self._use_recorder.identify(tensor)
        if operand is not None and self._use_recorder.matters(operand, Access.ASK) and not for_runtime(frame):
            self._use_recorder.record(operand, Access.ASK, name, frame)

    def _status_setter(self) -> Callable[[Any, Any], None]:
        context, local, weights = self._context, self._context.local, self._context.models.weights.by_id
        states, light, catch_up = self._states, context.light, context.boundary.guard(context.light.catch_up)
        partitioned, in_flight, none, manual = State.PARTITIONED, State.IN_FLIGHT, Cause.NONE, Cause.MANUAL

        def put(tensor: Any, status: Any) -> None:
            if light.missed is not None:
                catch_up()
            tensor.__dict__["ds_status"] = status
            try:  # a guard in line, as this runs for every change of state
                weight, state = weights[id(tensor)], states[id(status)]
                if state is not weight.state:
                    change(weight, state)
            except Exception as error:
                if not context.boundary.hold_back(error):
                    raise

        def change(weight: Weight, state: State) -> None:
            cause, stack = local.cause, self.stack
            if stack is None:
                stack = local.anchor_stack if cause in _HOOKS else context.stacks.take(sys._getframe(2))
            layout: Any = weight.layout
            if state is partitioned:
                layout.held, layout.fetched_in = False, -1
                if weight.written or self._keeping:
                    self._record_write_fate(weight, cause, stack)
            elif weight.state is in_flight:
                cause = weight.gathered_by
            else:
                if cause in _HOOKS and not self.is_wanted(weight):
                    cause = Cause.PREFETCH
                layout.held = cause is none or cause is manual
                if state is in_flight and weight not in local.carrying:
                    insort(local.carrying, weight, key=_ORDER)  # older releases sort only after this
            context.change(weight, state, manual if cause is none else cause, stack)

        return put

    def _record_write_fate(self, weight: Weight, cause: Cause, stack: StackId) -> None:
        """Tell what a release does with what was written since the gather."""
        if self._keeping:
            layout_of(weight).updated = cause is not Cause.CHECKPOINT
            weight.changes += weight.written
        if weight.written:
            self._context.recorder.fact(
                WriteFate(Fate.KEPT if self._keeping else Fate.DROPPED, cause), stack, weight.id
            )
            weight.lost = not self._keeping
        weight.written = weight.unread = False

    def _converting(self, original: Function) -> Function:
        context = self._context

        def convert(init: Any, tensor: Any) -> None:
            if (operand := self._use_recorder.identify(tensor)) is not None and operand.empty:
                self._use_recorder.record(operand, Access.READ, "partition", sys._getframe(1))
            self._use_recorder.aliases.pop(tensor)
            restore_class(tensor)
            original(init, tensor)
            for name in _NEEDED:
                if name not in vars(tensor):
                    raise UnsupportedVersion(zero, f"<parameter>.{name}")
            place = getattr(init.remote_device, "value", init.remote_device)
            offload = place if isinstance(place, str) and place in ("cpu", "nvme") else ""
            if (ranks := _ranks(tensor)) not in self._groups:
                self._groups[ranks] = ranks, ranks.index(dist.get_rank())
            weight = context.models.weight(tensor)
            weight.layout = Zero3(tensor, *self._groups[ranks], offload)
            context.models.define_weight(weight)
            self._tracer.early_aliases.note(weight, tensor)
            self._classes.trace(tensor)
            self.fast_path.register(tensor)
            context.local.carrying[:] = [weight]

        return convert

    def _partitioning_module(self, original: Function) -> Function:
        def post_init(init: Any, module: Any) -> None:
            self._context.models.mark_changed(module)
            with self._context.because(Cause.ZERO_INIT):
                original(init, module)

        return post_init

    def _leaving_init(self, original: Function) -> Function:
        def leave(*args: Any) -> Any:
            self._context.models.refresh()
            self._tracer.trace_early_aliases()
            return original(*args)

        return leave

    def _weights(self, tensors: Any) -> list[Weight]:
        return [weight for tensor in tensors if (weight := self._context.models.weights.get(tensor)) is not None]

    def _gathering(self, original: Function) -> Function:
        local = self._context.local

        def all_gather(init: Any, param_list: Any, *args: Any, **kwargs: Any) -> Any:
            weights = self._weights(param_list)
            local.carrying[:] = [weight for weight in weights if weight.state is State.PARTITIONED]
            try:
                return original(init, param_list, *args, **kwargs)
            finally:
                local.carrying.clear()
                if local.cause is Cause.NONE:
                    for weight in weights:
                        layout_of(weight).held = True

        return all_gather

    def _partitioning(self, original: Function) -> Function:
        def partition(init: Any, param_list: Any, *args: Any, **kwargs: Any) -> Any:
            self._keeping = kwargs.get("has_been_updated", False)
            try:
                return original(init, param_list, *args, **kwargs)
            finally:
                self._keeping = False

        return partition

    def _crossing_block(self, original: Function, entering: bool) -> Function:
        context = self._context

        def cross(block: Any, *args: Any) -> Any:
            if not block.enabled:
                return original(block, *args)
            context.models.refresh()
            weights, frame = self._weights(block.params), sys._getframe(1)
            stack = self.stack = context.stacks.take(frame)
            numbers = tuple(weight.id for weight in weights)
            modifier = None if block.src_rank is None else int(block.src_rank)
            raised = any(argument is not None for argument in args)
            context.recorder.fact(GatherContext(numbers, entering, modifier, raised), stack)
            try:
                with context.because(Cause.CHECKPOINT if for_runtime(frame) else Cause.CONTEXT):
                    if not entering:
                        context.local.carrying[:] = weights
                        for weight in weights:
                            weight.layout.open_blocks = max(weight.layout.open_blocks - 1, 0)
                    result = original(block, *args)
            finally:
                self.stack = None
            if entering:
                for weight in weights:
                    weight.layout.open_blocks += 1
                    weight.gathered_by, weight.gathered_stack = Cause.CONTEXT, stack
            return result

        return cross

    def _before_foreign_step(self, optimizer: Any, *_: Any) -> None:
        """An engine's optimizer has taken the gradients, so another optimizer skips these weights in silence."""
        if self._groups and self._context.local.cause is Cause.NONE:
            for tensor in [tensor for group in optimizer.param_groups for tensor in group["params"]]:
                operand = self._use_recorder.identify(tensor)
                if (
                    operand is not None
                    and operand.weight.optimizer
                    and operand.weight.engine
                    and tensor.requires_grad
                    and tensor.grad is None
                ):
                    self._use_recorder.record(operand, Access.WRITE, FOREIGN_STEP, sys._getframe(1))

    def _record_unreleased(self) -> None:
        by_place: dict[StackId, list[ParameterId]] = {}
        for weight in self._context.models.all_weights():
            by_hand = isinstance(weight.layout, Zero3) and (weight.layout.held or weight.layout.open_blocks)
            if by_hand and weight.state is State.GATHERED and weight.gathered_stack != NO_STACK:
                tensor = weight.tensor
                if vars(tensor)["ds_numel"] > 1 and not vars(tensor)["ds_persist"] and not tensor.is_external_param:
                    by_place.setdefault(weight.gathered_stack, []).append(weight.id)
        for stack, numbers in by_place.items():
            self._context.recorder.fact(Unsharded(tuple(numbers), Reason.NEVER_RELEASED), stack)

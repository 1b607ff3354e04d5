"""Each unit's unshards, reshards and reductions of gradients, and what becomes of writes to a gathered unit."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import _exec_order_utils, _flat_param, _runtime_utils, _state_dict_utils
from torch.distributed.fsdp import _unshard_param_utils as _summoning

from zeroscope.capture.adapters.fsdp1.layout import Unit, handle_of
from zeroscope.capture.adapters.fsdp1.new_memory import check_assignment
from zeroscope.capture.context import Context
from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.model.replacements import Replacements
from zeroscope.capture.uses.subclass import TracingClasses
from zeroscope.patching.patches import Function
from zeroscope.trace.catalog import NO_MODULE, StackId
from zeroscope.trace.events import Call, Cause, Fate, GatherContext, Kind, Purpose, State, WriteFate

_BACKWARD = Call(backward=True)


class Gathers:
    def __init__(self, context: Context, replacements: Replacements, classes: TracingClasses) -> None:
        self._context = context
        self._replacements = replacements
        self._classes = classes
        self.units: IdentityTable[Unit] = IdentityTable()
        """By the handle of each."""
        wrap, handle = context.patches.wrap, _flat_param.FlatParamHandle
        wrap(handle, "pre_unshard", self._preparing)
        wrap(handle, "unshard", self._unsharding)
        wrap(handle, "reshard", self._resharding)
        wrap(handle, "_use_unsharded_views", self._showing_views)
        wrap(handle, "_use_sharded_views", self._showing_pieces)
        wrap(_summoning, "_unshard_fsdp_state_params", partial(self._opening_block, Cause.SUMMON))
        wrap(_state_dict_utils, "_unshard_fsdp_state_params", partial(self._opening_block, Cause.CHECKPOINT))
        wrap(_summoning, "_writeback_to_local_shard", self._storing)
        wrap(_runtime_utils, "_pre_backward_hook", self._starting_backward)
        for name in ("_reduce_grad", "_reduce_grad_no_shard"):
            wrap(_runtime_utils, name, partial(self._carrying, Purpose.GRADIENTS))
        if_there, order = context.wrap_if_there, _exec_order_utils._ExecOrderData
        if_there(_runtime_utils, "_prefetch_handle", context.caused_by(Cause.PREFETCH), "which gathers are prefetches")
        if_there(order, "_check_order", partial(self._carrying, Purpose.UNIT_CHECK), "the units in FSDP1's order check")

    def _unit(self, handle: Any) -> Unit | None:
        return None if torch.compiler.is_compiling() else self.units.get(handle)

    def _cause(self, unit: Unit) -> Cause:
        causes = (self._context.local.cause, unit.hook, unit.block)
        return next((cause for cause in causes if cause is not Cause.NONE), Cause.MANUAL)

    @contextmanager
    def _acting_for(self, unit: Unit, purpose: Purpose = Purpose.UNKNOWN) -> Iterator[None]:
        """The changes of state inside are this unit's, and the next collective carries its weights."""
        local = self._context.local
        outer = local.cause_module, local.purpose
        local.cause_module, local.purpose, local.carrying[:] = unit.node.id, purpose, unit.weights
        try:
            yield
        finally:
            local.cause_module, local.purpose = outer
            local.carrying.clear()

    def _preparing(self, original: Function) -> Function:
        def pre_unshard(handle: Any) -> Any:
            if (unit := self._unit(handle)) is not None:
                check_assignment(unit)
            return original(handle)

        return pre_unshard

    def _unsharding(self, original: Function) -> Function:
        context = self._context

        def unshard(handle: Any) -> Any:
            unit = self._unit(handle)
            if unit is None or not unit.is_sharded:
                return original(handle)
            with self._acting_for(unit):
                result = original(handle)
                unit.flat_is_whole = True
                cause, stack = self._cause(unit), context.stacks.take(sys._getframe(1))
                for weight in unit.weights:
                    if weight.state is not State.GATHERED:
                        context.change(weight, State.GATHERED, cause, stack)
            if cause is Cause.SUMMON:
                self._record_block(unit, True, stack)
            return result

        return unshard

    def _resharding(self, original: Function) -> Function:
        context = self._context

        def reshard(handle: Any, free_unsharded_flat_param: bool) -> Any:
            result, unit = original(handle, free_unsharded_flat_param), self._unit(handle)
            if unit is None:
                return result
            cause, stack = self._cause(unit), context.stacks.take(sys._getframe(1))
            ends_block = cause is unit.block
            if unit.is_sharded:
                self._release(unit, free_unsharded_flat_param, cause, stack)
            if ends_block and unit.is_sharded and cause is Cause.SUMMON:
                self._record_block(unit, False, stack)
            if ends_block:
                unit.block, unit.stored = Cause.NONE, False
            if unit.in_backward and cause is not Cause.FORWARD:
                unit.in_backward = False
                context.recorder.emit(Kind.EXIT, unit.node.id, _BACKWARD, context.backward_stack)
            return result

        return reshard

    def _release(self, unit: Unit, frees: bool, cause: Cause, stack: StackId) -> None:
        context, unit.flat_is_whole = self._context, False
        with self._acting_for(unit):
            for weight in unit.weights:
                if weight.written and (frees or cause is unit.block):
                    weight.written = weight.unread = False
                    fate = WriteFate(Fate.KEPT if unit.stored else Fate.DROPPED, cause)
                    context.recorder.fact(fate, stack, weight.id)
                if frees and weight.state is State.GATHERED:
                    context.change(weight, State.PARTITIONED, cause, stack)
                elif not unit.views:  # the gathered memory stays, and the modules have their pieces again
                    weight.released_by, weight.released_stack = cause, stack

    def _record_block(self, unit: Unit, entering: bool, stack: StackId) -> None:
        raised = not entering and sys.exception() is not None
        block = GatherContext(tuple(weight.id for weight in unit.weights), entering, raised=raised, by=Cause.SUMMON)
        self._context.recorder.fact(block, stack)

    def _opening_block(self, cause: Cause, original: Function) -> Function:
        def open_block(module: Any, *args: Any, **kwargs: Any) -> Any:
            unit = self._unit(handle_of(module))
            if unit is not None and not unit.is_summoned:
                unit.block, unit.stored = cause, False
            return original(module, *args, **kwargs)

        return open_block

    def _storing(self, original: Function) -> Function:
        def store(handle: Any, *args: Any, **kwargs: Any) -> Any:
            if (unit := self._unit(handle)) is not None:
                unit.stored = True
            return original(handle, *args, **kwargs)

        return store

    def _showing_views(self, original: Function) -> Function:
        def show_views(handle: Any, as_params: bool) -> Any:
            with self._replacements.putting_back():
                result = original(handle, as_params)
            if (unit := self._unit(handle)) is not None:
                if as_params and unit.has_originals:
                    unit.originals_are_whole = True
                    self.follow_originals(unit)
                elif unit.is_sharded:
                    self.follow_views(unit)
            return result

        return show_views

    def _showing_pieces(self, original: Function) -> Function:
        def show_pieces(handle: Any) -> Any:
            with self._replacements.putting_back():
                result = original(handle)
            if (unit := self._unit(handle)) is not None:
                unit.originals_are_whole = not unit.is_sharded
                self.follow_originals(unit)
            return result

        return show_pieces

    def follow_originals(self, unit: Unit) -> None:
        """FSDP1 adopts a parameter that the program has put in the place of an original one."""
        unit.views = set()
        for weight, tensor in zip(unit.weights, unit.originals, strict=True):
            if weight.tensor is not tensor:
                weight.bind(tensor)
            self.trace(tensor)

    def follow_views(self, unit: Unit) -> None:
        """Each forward gives the modules new views."""
        unit.views = set()
        for weight, (module, attribute) in zip(unit.weights, unit.slots(), strict=True):
            view = getattr(module, attribute)
            self._context.models.weights.put(view, weight)
            unit.views.add(id(view))
            self.trace(view)

    def trace(self, tensor: Any) -> None:
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not self._context.compiles:
            self._classes.trace(tensor)

    def _starting_backward(self, original: Function) -> Function:
        context = self._context

        def start(state: Any, module: Any, handle: Any, *args: Any) -> Any:
            unit = self._unit(handle)
            if unit is not None and unit.hook is not Cause.BACKWARD and unit.node.id != NO_MODULE:
                unit.in_backward = True
                context.recorder.emit(Kind.ENTER, unit.node.id, _BACKWARD, context.backward_stack)
            return original(state, module, handle, *args)

        return start

    def _carrying(self, purpose: Purpose, original: Function) -> Function:
        def call(owner: Any, handle: Any, *args: Any, **kwargs: Any) -> Any:
            if (unit := self._unit(handle)) is None:
                return original(owner, handle, *args, **kwargs)
            with self._acting_for(unit, purpose):
                return original(owner, handle, *args, **kwargs)

        return call

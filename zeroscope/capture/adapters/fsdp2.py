"""FSDP2: each unit's unshards and reshards, and the weights that no unit has."""

from __future__ import annotations

import json
import math
import sys
import weakref
from collections import Counter
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam, ShardedState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import DTensor

from zeroscope.capture.adapters.dtensor import DISTRIBUTED, Distributed
from zeroscope.capture.collectives.c10d import Collectives
from zeroscope.capture.context import Context
from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.model.registry import children, slots, walk
from zeroscope.capture.model.replacements import Replacements
from zeroscope.capture.model.replicas import Digests
from zeroscope.capture.uses.callers import caller_of
from zeroscope.capture.uses.torch_function import UseTracer
from zeroscope.capture.uses.use_recorder import Operand
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import TensorBase, without_tracing
from zeroscope.trace.catalog import NO_MODULE, NO_STACK, GroupId, StackId, System
from zeroscope.trace.events import (
    STALE_GATHER,
    Access,
    Call,
    Cause,
    Engine,
    EngineName,
    Fate,
    Guard,
    Kind,
    Purpose,
    Reason,
    Route,
    State,
    Unsharded,
    WriteFate,
)

_gradient = TensorBase.grad.__get__
_COMPARED_STEPS = 5
_FEWEST_BLOCKS = 4
_WORTH_UNITS = 100_000
"""Elements. A smaller model is a test of something else, and gains nothing from more units."""


class FullySharded(Distributed):
    system = System.FSDP2

    def __init__(self, gathered_shards: int) -> None:
        self._gathered_shards = gathered_shards

    def traits(self, tensor: Any) -> dict[str, Any]:
        return {**super().traits(tensor), "gathered_shards": self._gathered_shards}

    def guard(self, weight: Weight) -> Guard:
        return Guard.HOOK if weight.state is State.GATHERED else Guard.NONE

    def changed_by(self, weight: Weight, tensor: Any) -> list[Weight]:
        return [weight] if tensor is weight.tensor else []  # The gathered form is a temporary.

    def needs_backward_check(self, weight: Weight) -> bool:
        return weight.state is State.GATHERED


def _shard_group(managed: Any, args: tuple[Any, ...]) -> Any:
    """Newer releases pass the mesh along, and older ones have stored it by now."""
    infos: tuple[Any, ...] = (*args, getattr(managed, "mesh_info", None))
    return next((info.shard_process_group for info in infos if hasattr(info, "shard_process_group")), None)


class Fsdp2:
    def __init__(
        self, context: Context, replacements: Replacements, tracer: UseTracer, collectives: Collectives
    ) -> None:
        self._collectives = collectives
        self._tracer = tracer
        self._context = context
        self._replacements = replacements
        self._weights: IdentityTable[Weight] = IdentityTable()
        """By the `FSDPParam` that manages each."""
        self._ignored: IdentityTable[bool] = IdentityTable()
        self._states: IdentityTable[StackId] = IdentityTable()
        self._checked: IdentityTable[bool] = IdentityTable()
        self._compared_in: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        wrap = context.patches.wrap
        wrap(FSDPState, "init", self._making_unit)
        wrap(FSDPState, "_lazy_init", self._starting)
        wrap(FSDPParam, "_init_sharded_param", self._sharding)
        wrap(FSDPParam, "reset_sharded_param", self._resetting)
        context.patches.wrap_unguarded(
            FSDPParam, "to_unsharded", lambda original: self._moving(original, State.GATHERED)
        )
        for name in ("to_sharded", "to_sharded_post_forward"):
            context.patches.wrap_unguarded(FSDPParam, name, lambda original: self._moving(original, State.PARTITIONED))
        wrap(FSDPParamGroup, "unshard", self._unsharding)
        context.wrap_if_there(
            FSDPParamGroup, "_prefetch_unshard", context.caused_by(Cause.PREFETCH), "which gathers are prefetches"
        )
        for name in ("pre_forward", "post_forward"):
            wrap(FSDPParamGroup, name, lambda original: self._hook(original, Cause.FORWARD, None))
        wrap(FSDPParamGroup, "pre_backward", lambda original: self._hook(original, Cause.BACKWARD, Kind.ENTER))
        wrap(FSDPParamGroup, "post_backward", lambda original: self._hook(original, Cause.BACKWARD, Kind.EXIT))
        hooks = ("pre_forward", "post_forward", "pre_backward", "post_backward")
        context.light.lifts(FSDPParamGroup, *hooks, "unshard", "_prefetch_unshard")
        context.light.lifts(FSDPParam, "to_unsharded", "to_sharded", "to_sharded_post_forward")
        context.light.lifts(FSDPState, "_lazy_init")
        context.light.state_readers.append(self._read_states)
        if context.recorder.is_bounded:
            for name in ("_to_sharded", "_to_unsharded"):
                context.patches.wrap_unguarded(FSDPParamGroup, name, self._ending_light)

    def _ending_light(self, original: Function) -> Function:
        """The program's own `unshard` or `reshard` between two light calls."""
        light, go_full = self._context.light, self._context.boundary.guard(self._context.light.go_full)

        def move(group: Any) -> Any:
            if light.is_light and not light.inside:
                go_full()
            return original(group)

        return move

    def _read_states(self, cause: Cause, stack: StackId) -> None:
        managers = self._weights.keys()
        for managed in managers:
            state = State.GATHERED if managed.sharded_state is ShardedState.UNSHARDED else State.PARTITIONED
            if (weight := self._weights.by_id[id(managed)]).state is not state:
                self._context.change(weight, state, cause, stack)

    def _making_unit(self, original: Function) -> Function:
        def init(state: Any, *args: Any, **kwargs: Any) -> Any:
            caller, _ = caller_of(sys._getframe(1))
            self._states.put(state, self._context.stacks.take(caller))
            for tensor in caller.f_locals.get("ignored_params") or ():
                self._ignored.put(tensor, True)
            return original(state, *args, **kwargs)

        return init

    def _sharding(self, original: Function) -> Function:
        context, models = self._context, self._context.models

        def shard(managed: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
            info = managed._module_info
            weight = models.weight(tensor)
            for callback in context.before_sharding:
                callback(weight, info.module, tensor, _shard_group(managed, args))
            with context.because(Cause.FULLY_SHARD):
                self._replacements.note_removal(tensor, info.module, info.param_name)
                result = original(managed, tensor, *args, **kwargs)
            weight.layout = FullySharded(DISTRIBUTED.traits(tensor).get("shards", 1))
            weight.bind(managed.sharded_param)
            self._weights.put(managed, weight)
            models.mark_changed(info.module)
            context.change(weight, State.PARTITIONED, Cause.FULLY_SHARD, context.stacks.take())
            return result

        return shard

    def _resetting(self, original: Function) -> Function:
        """`to_empty` and `load_state_dict(assign=True)` give the weight another tensor."""

        def reset(managed: Any) -> None:
            original(managed)
            if (weight := self._weights.get(managed)) is not None and weight.tensor is not managed.sharded_param:
                weight.bind(managed.sharded_param)
            self._context.models.mark_changed(managed._module_info.module)

        return reset

    def _starting(self, original: Function) -> Function:
        context, models = self._context, self._context.models

        def start(state: Any) -> Any:
            first = state._is_root is None
            result = original(state)
            if first and self._checked.get(top := models.top(state._modules[0])) is None:
                self._checked.put(top, True)
                stack = self._states.by_id.get(id(state), context.stacks.take())
                policy = state._mp_policy
                config = {name: str(getattr(policy, name)) for name in ("param_dtype", "reduce_dtype")}
                context.recorder.fact(Engine(EngineName.FSDP2, models.number(top), config=json.dumps(config)), stack)
                self._record_left_out(top, stack)
                self._record_one_unit(top, stack)
                self._compare_replicas(top, stack)
            return result

        return start

    def _record_left_out(self, top: Any, stack: StackId) -> None:
        """Once one of them gets a gradient that nobody averages: at the first step that has them."""
        models = self._context.models

        def check() -> None:
            if left := [weight.id for weight in whole if weight.optimizer and weight.layout.system is System.PLAIN]:
                self._context.recorder.fact(Unsharded(tuple(left), Reason.OUTSIDE_UNITS), stack)
            self._context.after_step.remove(check)

        tensors = [tensor for *_, tensor in slots(top) if tensor.requires_grad and not self._ignored.get(tensor)]
        whole = list(dict.fromkeys(models.weight(tensor) for tensor in tensors if not isinstance(tensor, DTensor)))
        self._context.after_step.append(check)

    def _sharded_in(self, module: Any) -> list[Weight]:
        found = (self._context.models.weights.get(tensor) for *_, tensor in slots(module))
        return [weight for weight in dict.fromkeys(found) if weight and weight.layout.system is System.FSDP2]

    def _record_one_unit(self, top: Any, stack: StackId) -> None:
        """A stack of like blocks, which `fully_shard` is meant to take one by one, is gathered all at once."""
        modules = [top, *(module for _, module, _ in walk(top))]
        if len({id(module) for module in modules if isinstance(module, FSDPModule)}) > 1:
            return
        weights, catalog = self._sharded_in(top), self._context.recorder.catalog.parameters
        whole = sum(catalog[weight.id].numel for weight in weights if catalog[weight.id].shards > 1)
        if whole >= _WORTH_UNITS:
            for module in modules:
                sizes = [
                    sum(catalog[inner.id].numel for inner in self._sharded_in(child)) for _, child in children(module)
                ]
                size, count = max(Counter(sizes).items(), key=math.prod, default=(0, 0))
                if count >= _FEWEST_BLOCKS and 2 * size * count > whole:
                    self._context.recorder.fact(
                        Unsharded(tuple(weight.id for weight in weights), Reason.ONE_UNIT), stack
                    )
                    return

    def _compare_replicas(self, top: Any, stack: StackId) -> None:
        """In a hybrid mesh, the ranks along a replicated dimension must hold equal shards."""
        by_group: dict[GroupId, list[Weight]] = {}
        for weight in self._sharded_in(top):
            mesh = weight.tensor.device_mesh
            if weight.tensor.placements[0].is_replicate() and mesh.size(0) > 1:
                by_group.setdefault(self._collectives.group(mesh.get_group(0)), []).append(weight)
        for group, weights in by_group.items():
            Digests(self._context, group, weights.copy).after_each_step().record_if_due(0, stack)

    def _stack(self) -> StackId:
        local = self._context.local
        return self._context.stacks.take() if local.cause is Cause.NONE else local.anchor_stack

    def _moving(self, original: Function, state: State) -> Function:
        context, local, is_compiling = self._context, self._context.local, torch.compiler.is_compiling
        managed_weights, weights, gathers = self._weights.by_id, context.models.weights.by_id, state is State.GATHERED
        follow, drop_write = context.boundary.guard(self._follow_gathered), context.boundary.guard(self._drop_write)
        in_flight, none, manual = State.IN_FLIGHT, Cause.NONE, Cause.MANUAL

        def move(managed: Any) -> None:
            weight = None if is_compiling() else managed_weights.get(id(managed))
            if weight is None:
                original(managed)
                return
            if gathers and id(getattr(managed, "_unsharded_param", None)) not in weights:
                follow(managed, weight)
            elif not gathers and weight.written:
                drop_write(weight)
            original(managed)
            try:
                if weight.state is not state:
                    running = local.cause
                    cause = weight.gathered_by if weight.state is in_flight else running
                    stack = context.stacks.take() if running is none else local.anchor_stack
                    context.change(weight, state, manual if cause is none else cause, stack)
            except Exception as error:
                if not context.boundary.hold_back(error):
                    raise

        return move

    def _follow_gathered(self, managed: Any, weight: Weight) -> None:
        self._context.models.weights.put(whole := managed._unsharded_param, weight)
        if type(whole) is torch.nn.Parameter and not self._context.compiles:
            self._tracer.classes.trace(whole)

    def _drop_write(self, weight: Weight) -> None:
        weight.written = weight.unread = False
        self._context.recorder.fact(WriteFate(Fate.DROPPED, self._context.local.cause), self._stack(), weight.id)

    def _members(self, group: Any) -> list[Weight]:
        return list(filter(None, map(self._weights.by_id.get, map(id, group.fsdp_params))))

    def _check_still_gathered(self, group: Any) -> None:
        """A unit that no backward has resharded is not gathered again, whatever has become of its shards."""
        context = self._context
        steps = self._compared_in.setdefault(group, set())
        if context.recorder.step in steps or len(steps) >= _COMPARED_STEPS:
            return  # Reading values waits for the GPU.
        steps.add(context.recorder.step)
        for managed in group.fsdp_params:
            weight, whole = self._weights.get(managed), managed._unsharded_param
            if weight is not None and not weight.written and not isinstance(whole, DTensor):
                with context.inspecting(), without_tracing():
                    cut, shard = weight.shard(), weight.local("weight")
                    ours = whole.detach().narrow(cut.dim, cut.start, cut.stop - cut.start) if shard.numel() else shard
                    is_stale = ours.shape == shard.shape and bool(((ours != shard.to(ours)) & ~ours.isnan()).any())
                if is_stale:
                    operand = Operand(whole, weight, None, Route.STALE_ALIAS, State.GATHERED, Guard.HOOK)
                    self._tracer.use_recorder.record_at(operand, Access.READ, STALE_GATHER, self._stack(), NO_STACK)

    def _unsharding(self, original: Function) -> Function:
        context, local = self._context, self._context.local

        partitioned, in_flight = State.PARTITIONED, State.IN_FLIGHT

        def unshard(group: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(group, *args, **kwargs)
            if local.cause is Cause.FORWARD and group.is_unsharded:
                self._check_still_gathered(group)
            weights = local.carrying[:] = self._members(group)
            try:
                return original(group, *args, **kwargs)
            finally:
                local.carrying.clear()
                cause = Cause.MANUAL if local.cause is Cause.NONE else local.cause
                asked = (
                    [weight for weight in weights if weight.state is partitioned]
                    if group._all_gather_result is not None
                    else []
                )
                stack = self._stack() if asked else NO_STACK
                for weight in asked:
                    context.change(weight, in_flight, cause, stack)

        return unshard

    def _hook(self, original: Function, cause: Cause, kind: Kind | None) -> Function:
        context, local = self._context, self._context.local

        def hook(group: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(group, *args, **kwargs)
            outer_module, module = local.cause_module, context.models.node(group.modules[0]).id
            in_backward = group._training_state.name == "PRE_BACKWARD"
            if kind is Kind.ENTER and not in_backward and module != NO_MODULE:
                context.recorder.emit(kind, module, Call(backward=True), context.backward_stack)
            local.cause_module = module
            try:
                with context.because(cause):
                    if kind is Kind.EXIT:
                        local.purpose, local.carrying[:] = Purpose.GRADIENTS, self._with_gradients(group)
                    return original(group, *args, **kwargs)
            finally:
                local.cause_module, local.purpose = outer_module, Purpose.UNKNOWN
                if kind is Kind.EXIT and in_backward and module != NO_MODULE:
                    context.recorder.emit(kind, module, Call(backward=True), context.backward_stack)

        return hook

    def _with_gradients(self, group: Any) -> list[Weight]:
        """FSDP2 reduces the gradients that exist, so ranks that used different weights mix them."""
        if getattr(group, "reduce_scatter_unused_params", False):
            return self._members(group)
        with without_tracing():
            return [
                weight
                for managed in group.fsdp_params
                if (weight := self._weights.by_id.get(id(managed))) is not None
                and hasattr(managed, "_unsharded_param")
                and (_gradient(managed._unsharded_param) is not None or managed.unsharded_accumulated_grad is not None)
            ]

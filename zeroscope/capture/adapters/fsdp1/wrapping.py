"""The wrapping of a model: which weights each unit takes, and the parameters that are swapped before or after it."""

from __future__ import annotations

import json
import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, _init_utils
from torch.optim import optimizer as optimizers

from zeroscope.capture.adapters.fsdp1.gathers import Gathers
from zeroscope.capture.adapters.fsdp1.layout import Flattened, Unit, handle_of
from zeroscope.capture.adapters.fsdp1.pieces import ShardUses
from zeroscope.capture.allow import allowed
from zeroscope.capture.collectives.c10d import Collectives
from zeroscope.capture.context import Context
from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.model.registry import children, slots, under_fsdp1, unwrapped
from zeroscope.capture.model.replacements import Replacements
from zeroscope.capture.model.replicas import Digests
from zeroscope.capture.training.gradient_uses import ShardedGradients
from zeroscope.capture.uses.subclass import restore_class
from zeroscope.capture.uses.torch_function import UseTracer
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import without_tracing
from zeroscope.trace.catalog import NO_STACK, GroupId, StackId
from zeroscope.trace.events import SET_ON_WRAPPER, Cause, Engine, EngineName, Phase, Replacement, State

_HOLDER = EngineName.FSDP1.value
_OVER_DTENSORS = "the FSDP1 units that have tensor-parallel weights, and the uses of their weights"


@dataclass
class _Wrapped:
    """What one call of `FullyShardedDataParallel` by the program took."""

    stack: StackId
    edits: int
    names: dict[str, Weight]
    known: IdentityTable[bool] = field(default_factory=IdentityTable)
    """The parameters that it was told to ignore, and those that were reported."""
    compared: bool = False


class Fsdp1:
    def __init__(
        self, context: Context, replacements: Replacements, tracer: UseTracer, collectives: Collectives
    ) -> None:
        self._context = context
        self._replacements = replacements
        self._tracer = tracer
        self._collectives = collectives
        self._gathers = Gathers(context, replacements, tracer.classes)
        self._pieces = ShardUses(context, tracer, collectives)
        self._stack = NO_STACK
        """That of the program's call, while a policy makes the inner units."""
        self._wrapped: IdentityTable[_Wrapped] = IdentityTable()
        self._dropped: IdentityTable[tuple[Weight, StackId, bool]] = IdentityTable()
        """The parameters that wrapping took out of their modules: the weight, the call, and whether it was allowed."""
        self._checked: weakref.WeakSet[Any] = weakref.WeakSet()
        wrap = context.patches.wrap
        wrap(FullyShardedDataParallel, "__init__", self._wrapping)
        wrap(FullyShardedDataParallel, "forward", self._forwarding)
        wrap(_init_utils, "_init_param_handle_from_params", self._flattening)
        context.light.lifts_hook(
            context.patches.hook(optimizers.register_optimizer_step_pre_hook, self._check_optimizer)
        )

    def _wrapping(self, original: Function) -> Function:
        context, models = self._context, self._context.models

        def wrap_model(wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            under_fsdp1.put(wrapper, True)
            if self._stack != NO_STACK:
                return original(wrapper, module, *args, **kwargs)
            for inner in module.modules():
                under_fsdp1.put(inner, True)
            # A parameter on the meta device is replaced before it is flattened.
            empty = [(owner, name, tensor) for _, owner, name, tensor in slots(module) if tensor.is_meta]
            self._tracer.pieces = self._pieces
            stack = self._stack = context.stacks.take(sys._getframe(1))
            try:
                result = original(wrapper, module, *args, **kwargs)
            finally:
                self._stack = NO_STACK
            for owner, name, tensor in empty:
                if (weight := models.node(owner).flattened.get(name)) is not None and weight.tensor is not tensor:
                    self._drop(tensor, weight, stack)
            self._record_engine(wrapper, unwrapped(module), stack)
            return result

        return wrap_model

    def _record_engine(self, wrapper: Any, model: Any, stack: StackId) -> None:
        context, models = self._context, self._context.models
        models.own_tree(model)
        config = {
            "sharding_strategy": wrapper.sharding_strategy.name,
            "use_orig_params": wrapper._use_orig_params,
            **{name: str(getattr(wrapper.mixed_precision, name)) for name in ("param_dtype", "reduce_dtype")},
        }
        if vars(wrapper).get("_inter_node_pg") is not None:
            config["shard_group_size"] = wrapper.process_group.size()
        context.recorder.fact(Engine(EngineName.FSDP1, models.number(model), config=json.dumps(config)), stack)
        models.mark_changed(model)  # now that the units' modules have their numbers
        models.refresh()
        for inner in wrapper.modules():
            self._wrapped.pop(inner)
        wrapped = _Wrapped(stack, self._replacements.edits, dict(models.flattened(model)))
        for *_, tensor in slots(model):
            wrapped.known.put(tensor, True)
        self._wrapped.put(wrapper, wrapped)

    def _flattening(self, original: Function) -> Function:
        context, models = self._context, self._context.models

        def flatten(wrapper: Any, tensors: Any, module: Any) -> Any:
            before = {(id(owner), name): tensor for _, owner, name, tensor in slots(module)}
            taking = set(map(id, tensors))
            for _, owner, _, tensor in slots(module):
                if id(tensor) in taking:
                    for callback in context.before_sharding:
                        callback(models.weight(tensor), owner, tensor, wrapper.process_group)
            result = original(wrapper, tensors, module)
            if handle_of(wrapper) is None:
                return result
            unit = Unit(wrapper, models.node(unwrapped(module)))
            if any(weight.layout.capabilities.shards for weight in filter(None, map(models.weights.get, tensors))):
                context.not_seen(_OVER_DTENSORS)
                for owner, name in (*unit.slots(), *unit.tied_slots()):  # so that no piece passes for a whole weight
                    models.node(owner).flattened[name] = models.weight(before[id(owner), name])
                return result
            with without_tracing():
                for layout, (owner, name) in zip(unit.layouts(), unit.slots(), strict=True):
                    self._take(before[id(owner), name], layout, owner, name)
            taken = {
                id(before[id(owner), name]): member
                for (owner, name), member in zip(unit.slots(), unit.weights, strict=True)
            }
            for owner, name in (*unit.slots(), *unit.tied_slots()):
                models.node(owner).flattened[name] = taken[id(before[id(owner), name])]
            self._follow(unit)
            self._gathers.units.put(handle_of(wrapper), unit)
            if unit.is_sharded:
                for weight in unit.weights:
                    context.change(weight, State.PARTITIONED, Cause.FSDP1, self._stack)
            return result

        return flatten

    def _take(self, tensor: Any, layout: Flattened, owner: Any, name: str) -> None:
        models, unit = self._context.models, layout.unit
        weight = models.weight(tensor)
        if self._dropped.get(tensor) is not None and tensor.requires_grad:
            split = Replacement(models.number(owner), name, _HOLDER, self._stack, Cause.FSDP1, True, allowed.get())
            self._context.recorder.fact(split, self._stack, weight.id)
        weight.layout, weight.gradients = layout, ShardedGradients() if unit.is_sharded else None
        unit.weights.append(weight)
        if not unit.has_originals:
            weight.bind_flat(unit.flat)
            self._drop(tensor, weight, self._stack)

    def _follow(self, unit: Unit) -> None:
        if unit.has_originals:
            unit.originals_are_whole = not unit.is_sharded
            self._gathers.follow_originals(unit)
            return
        self._context.models.weights.put(unit.flat, unit.weights[0])
        self._gathers.trace(unit.flat)
        if unit.is_sharded:
            self._gathers.follow_views(unit)

    def _drop(self, tensor: Any, weight: Weight, stack: StackId) -> None:
        restore_class(tensor)
        self._context.models.weights.pop(tensor)
        self._dropped.put(tensor, (weight, stack, allowed.get()))

    def _check_optimizer(self, optimizer: Any, *_: Any) -> None:
        if not self._dropped.by_id or optimizer in self._checked:
            return
        self._checked.add(optimizer)
        built, stepped = self._replacements.built_at(optimizer), self._replacements.stepped()
        for tensor in [tensor for group in optimizer.param_groups for tensor in group["params"]]:
            if (dropped := self._dropped.get(tensor)) is None or tensor.grad is not None:
                continue
            weight, stack, is_allowed = dropped
            if weight.tensor is not None and weight.tensor.requires_grad and id(weight.tensor) not in stepped:
                attribute, holder = weight.names[0].rpartition(".")[2], type(optimizer).__name__
                fact = Replacement(weight.owners[0], attribute, holder, built, Cause.FSDP1, allowed=is_allowed)
                self._context.recorder.fact(fact, stack, weight.id)

    def _forwarding(self, original: Function) -> Function:
        context = self._context

        def forward(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
            wrapped = None if torch.compiler.is_compiling() else self._wrapped.get(wrapper)
            if wrapped is not None and wrapped.edits != self._replacements.edits:
                wrapped.edits = self._replacements.edits
                self._check_model(unwrapped(wrapper), wrapped)
                self._check_wrapper(wrapper, wrapped)
            if wrapped is not None and not wrapped.compared:
                wrapped.compared = True
                self._compare_replicas(wrapper, wrapped)
            is_idle = context.phase in (Phase.SETUP, Phase.BETWEEN)
            if wrapped is None or not is_idle:
                return original(wrapper, *args, **kwargs)
            # The root unit is gathered before the model is called.
            context.enter_phase(Phase.FORWARD, context.stacks.take(sys._getframe(1)))
            try:
                return original(wrapper, *args, **kwargs)
            finally:
                if context.phase is Phase.FORWARD:
                    context.enter_phase(Phase.BETWEEN)

        return forward

    def _compare_replicas(self, wrapper: Any, wrapped: _Wrapped) -> None:
        """Under `NO_SHARD` and the hybrid strategies, several ranks must keep the same values."""
        by_group: dict[GroupId, list[Weight]] = {}
        for inner in FullyShardedDataParallel.fsdp_modules(wrapper):
            if (unit := self._gathers.units.get(handle_of(inner))) is not None and inner._comm_hook is None:
                # A hybrid strategy with one rank to shard over becomes `NO_SHARD`, and keeps both of its groups.
                group = vars(inner).get("_inter_node_pg") or (None if unit.is_sharded else inner.process_group)
                if group is not None and group.size() > 1:
                    by_group.setdefault(self._collectives.group(group), []).extend(unit.weights)
        for number, weights in by_group.items():
            Digests(self._context, number, weights.copy).after_each_step().record_if_due(0, wrapped.stack)

    def _check_model(self, model: Any, wrapped: _Wrapped) -> None:
        models = self._context.models
        for path, owner, name, tensor in slots(model):
            weight, old = models.weights.get(tensor), models.node(owner).flattened.get(name)
            if wrapped.known.get(tensor) or (weight is not None and weight.layout.capabilities.manages):
                continue
            if old is not None and isinstance(old.layout, Flattened) and old.layout.unit.has_originals:
                if tuple(tensor.shape) == old.shard().shape:
                    continue  # FSDP1 copies it into the shard, and adopts it
            elif old is None and not tensor.requires_grad:
                continue
            wrapped.known.put(tensor, True)
            self._record_swap(wrapped, owner, name, old or models.weight(tensor), added=path not in wrapped.names)

    def _check_wrapper(self, wrapper: Any, wrapped: _Wrapped) -> None:
        """The wrapper hands reads of an attribute on to its module, and keeps assignments to itself."""
        inside = dict(children(unwrapped(wrapper)))
        for name, child in children(wrapper):
            if inside.get(name, child) is not child:
                for path, owner, attribute, tensor in slots(child):
                    if (old := wrapped.names.get(f"{name}.{path}")) is not None and not wrapped.known.get(tensor):
                        wrapped.known.put(tensor, True)
                        self._record_swap(wrapped, owner, attribute, old, by=SET_ON_WRAPPER)

    def _record_swap(self, wrapped: _Wrapped, owner: Any, name: str, weight: Weight, **more: Any) -> None:
        context = self._context
        time, mark = self._replacements.last_edit(owner, name)
        is_allowed = time in self._replacements.allowed_edits
        module = weight.owners[0] if weight.owners else context.models.number(owner)
        fact = Replacement(module, name, _HOLDER, wrapped.stack, allowed=is_allowed, **more)
        context.recorder.fact(fact, context.stacks.resolve(mark) if mark else context.stacks.take(), weight.id)

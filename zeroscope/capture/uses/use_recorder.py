"""Turns a touch of a weight or of its alias into an event, where a rule could care."""

from __future__ import annotations

from types import FrameType
from typing import Any, NamedTuple

import torch

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.stacks import Mark
from zeroscope.capture.uses.aliases import Alias, storage_of
from zeroscope.capture.uses.readers import Readers
from zeroscope.capture.uses.saved_files import SavedFiles
from zeroscope.capture.uses.subclass import TracingType
from zeroscope.patching.torch_compat import (
    without_tracing,
)
from zeroscope.trace.catalog import NO_STACK, Shape, StackId
from zeroscope.trace.events import KEPT_COPIES, Access, Fate, Guard, Kind, Route, State, Use, WriteFate

_GATHERED, _DIRECT, _UNGUARDED = State.GATHERED, Route.DIRECT, Guard.NONE


class Operand(NamedTuple):
    tensor: Any
    weight: Weight
    alias: Alias | None
    route: Route
    state: State
    guard: Guard

    @property
    def empty(self) -> bool:
        """The tensor does not hold the weight's values."""
        return self.route.is_empty(self.state)


def shape_of(tensor: Any) -> Shape:
    with without_tracing():
        return () if tensor.is_nested else tuple(map(int, tensor.shape))


class UseRecorder:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.aliases: IdentityTable[Alias] = IdentityTable()
        self.readers = Readers(context)
        self._saved_files = SavedFiles(context)

    def identify(self, tensor: Any) -> Operand | None:
        alias = self.aliases.get(tensor)
        weight = alias.weight if alias is not None else self._context.models.weights.get(tensor)
        if weight is None or self._context.light.inside or weight.layout.is_watched_apart(weight, tensor):
            return None
        self._context.light.catch_up()
        if alias is None and weight.layout.capabilities.frees_aliases and weight.state is not State.GATHERED:
            return Operand(tensor, weight, None, Route.STALE_ALIAS, weight.state, Guard.NONE)  # kept from a gather
        if alias is None:
            guard = weight.layout.guard(weight) if weight.state is State.GATHERED else Guard.NONE
            return Operand(tensor, weight, None, Route.DIRECT, weight.state, guard)
        route = alias.route()
        if route is not Route.ALIAS:
            return Operand(tensor, weight, alias, route, weight.state, Guard.NONE)
        guard = Guard.NONE if alias.copy else weight.layout.guard(weight)
        return Operand(tensor, weight, alias, route, State.GATHERED, guard)

    def guarded_weights(self, values: tuple[Any, ...]) -> list[Operand] | None:
        """The usual case: each watched operand is a guarded weight, and reading it tells nothing new."""
        if self._context.light.missed is not None:
            return None
        traced, weights, aliases = [], self._context.models.weights.by_id, self.aliases.by_id
        for value in values:
            if type(type(value)) is TracingType:
                weight = weights.get(id(value))
                if weight is None or weight.state is not _GATHERED or weight.unread or id(value) in aliases:
                    return None
                if (guard := weight.layout.guard(weight)) is _UNGUARDED:
                    return None
                traced.append(Operand(value, weight, None, _DIRECT, _GATHERED, guard))
            elif isinstance(value, (list, tuple)) and TracingType in map(type, map(type, value)):
                return None
        return traced

    def matters(self, operand: Operand, access: Access) -> bool:
        """Whether to record it. A guarded read is not recorded, but may show that a write was used."""
        weight, route = operand.weight, operand.route
        if operand.empty and not weight.layout.capabilities.gathers:
            return access is Access.SAVE  # A slice is what such a rank computes with.
        if access is Access.WRITE:
            return operand.alias is None or not operand.alias.copy or operand.empty
        if access in (Access.SHAPE, Access.ASK):
            alias = operand.alias
            is_view = route is Route.ALIAS and alias is not None and not (alias.copied_by or alias.guarded)
            return operand.empty or ((route is Route.DIRECT or is_view) and operand.guard is Guard.NONE)
        if weight.unread and route in (Route.DIRECT, Route.ALIAS):
            weight.unread = False
            self._context.recorder.fact(WriteFate(Fate.USED), NO_STACK, weight.id)
        if route in (Route.ALIAS, Route.RELEASED_ALIAS) and operand.alias is not None and operand.alias.guarded:
            return False
        return operand.guard is Guard.NONE

    def record(
        self,
        operand: Operand,
        access: Access,
        operator: str,
        frame: FrameType,
        others: tuple[Any, ...] = (),
        **more: Any,
    ) -> None:
        weight, alias = operand.weight, operand.alias
        if access is Access.WRITE:
            if operand.empty or operand.route not in (Route.DIRECT, Route.ALIAS):
                weight.lost = weight.lost or operand.state is not State.GATHERED
            else:
                weight.written = weight.unread = True
        origin = self._context.stacks.resolve(alias.origin) if alias is not None else NO_STACK
        shapes = tuple(shape_of(other) for other in others[:4])
        stack, told = self._context.stacks.take(frame), self._of_reader(operand, access, operator, frame)
        if (
            access is Access.SAVE
            and operand.empty
            and weight.tensor is not None
            and weight.layout.capabilities.has_placeholders
        ):
            self._saved_files.note(weight, frame, stack)
        self.record_at(operand, access, operator, stack, origin, operands=shapes, **(told | more))

    def _of_reader(self, operand: Operand, access: Access, operator: str, frame: FrameType) -> dict[str, Any]:
        """The fields of a `Use` that the touching code and the tensor's history give."""
        weight, alias = operand.weight, operand.alias
        told: dict[str, Any] = {}
        if access is Access.SHAPE or operator == "ds_status":
            told["reading"], reaches = self.readers.of_size(frame, operator)
            told["reaches"] = reaches if operand.empty and access is Access.SHAPE else ()
        elif access is Access.READ and operand.empty:
            told["reaches"] = self.readers.reach(frame)
        if len(weight.owners) > 1 and access is not Access.ASK:
            told["named_by"] = self.readers.owner_named(frame, weight)
        if alias is not None:
            told |= {"copied_by": alias.copied_by, **(alias.circumstances or {})}
            told["taken_stack"] = self._context.stacks.resolve(alias.taken) if operand.empty else NO_STACK
        return told

    def record_at(
        self, operand: Operand, access: Access, operator: str, stack: StackId, origin: StackId, **more: Any
    ) -> None:
        use = self.describe(operand, access, operator, origin, **more)
        self._context.recorder.emit(Kind.USE, operand.weight.id, use, stack)

    def describe(self, operand: Operand, access: Access, operator: str, origin: StackId, **more: Any) -> Use:
        context, weight = self._context, operand.weight
        context.models.refresh()
        engine = weight.engine
        with without_tracing():
            needs_grad = torch.is_grad_enabled() and operand.tensor.requires_grad
            shard = weight.local("weight") if operand.guard is Guard.NONE or access is Access.WRITE else None
            shared = shard is not None and not operand.empty and storage_of(shard) == storage_of(operand.tensor)
        return Use(
            access,
            operator,
            operand.state,
            operand.guard,
            operand.route,
            shape_of(operand.tensor),
            phase=context.phase,
            engine=engine is not None,
            needs_grad=needs_grad,
            shared=shared,
            interrupted=weight.layout.open_blocks > 0 and weight.state is not State.GATHERED,
            released_by=weight.released_by,
            released_stack=weight.released_stack,
            origin_stack=origin,
            **{"allowed": allowed.get(), **self._circumstances(weight), **more},
        )

    def _circumstances(self, weight: Weight) -> dict[str, Any]:
        return {
            "module": self._context.local.module,
            "engine_forward": weight.engine is not None and weight.engine.forward >= 0,
            "gathered_by": weight.gathered_by,
            "gathered_stack": weight.gathered_stack,
        }

    def note_copy(self, alias: Alias, operator: str) -> None:
        """An operator has made a copy, or would have on a GPU."""
        if not alias.copied_by and alias.state is State.GATHERED and not alias.guarded:
            alias.circumstances = self._circumstances(alias.weight) | ({"allowed": True} if allowed.get() else {})
        if not alias.copied_by or operator in KEPT_COPIES:
            alias.copied_by = operator

    def follow(self, result: Any, operand: Operand, mark: Mark, copy: bool) -> Alias:
        """Start following a tensor that was made from a touched one."""
        weight, parent = operand.weight, operand.alias
        if parent is None:
            alias = Alias(
                weight, mark, operand.state, weight.gathers, weight.changes, copy, operand.guard is not Guard.NONE
            )
        else:
            alias = Alias(
                weight,
                mark if copy and not parent.copy else parent.origin,
                parent.state,
                parent.gathers,
                parent.changes,
                copy or parent.copy,
                parent.guarded,
                parent.snapshot,
                parent.recipe,
                parent.copied_by,
                parent.circumstances,
                parent.origin if copy and not parent.copy else parent.taken,
            )
        self.aliases.put(result, alias)
        return alias

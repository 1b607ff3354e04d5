"""Sees autograd's C++ nodes use a weight, which no `__torch_function__` can."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.stacks import Mark
from zeroscope.capture.uses.aliases import storage_of
from zeroscope.capture.uses.use_recorder import Operand, UseRecorder
from zeroscope.patching.torch_compat import (
    CAN_INSPECT_SAVED,
    current_autograd_node,
    without_tracing,
)
from zeroscope.trace.catalog import ModuleId
from zeroscope.trace.events import Access, Guard, State


def _may_unpack() -> bool:
    """No hooks pack what is saved now, so unpacking it later runs no code."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return True
    except RuntimeError:
        return False


def _saved_by(node: Any) -> Iterator[Any]:
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            with contextlib.suppress(RuntimeError):  # the node will raise it again
                saved = getattr(node, name if CAN_INSPECT_SAVED else name.removeprefix("_raw"))
                for item in saved if isinstance(saved, tuple) else (saved,):
                    yield getattr(item, "data", None)


def _saves(node: Any, tensor: Any, first: int) -> bool:
    """Whether a node, or one before it that the same operator made, saved the tensor's present memory."""
    pending, seen = [node], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or not first <= node._sequence_nr() < 2**63:
            continue
        seen.add(node)
        if any(torch.is_tensor(value) and storage_of(value) == storage_of(tensor) for value in _saved_by(node)):
            return True
        pending += [earlier for earlier, _ in node.next_functions]
    return False


class AutogradHooks:
    """Puts a hook on the result of each operator that took a weight. It looks at the weight in backward."""

    def __init__(
        self, context: Context, use_recorder: UseRecorder, repair: Callable[[Weight, str], None] | None
    ) -> None:
        self._context = context
        self._use_recorder = use_recorder
        self._repair = repair
        self._record_guarded = context.boundary.guard(self._record)

    def attach(self, result: Any, traced: list[Operand], operator: str, frame: Any, first: int) -> None:
        if type(result) is tuple and result:
            result = result[0]
        node = getattr(result, "grad_fn", None)
        if node is None or not (CAN_INSPECT_SAVED or _may_unpack()):
            return
        mark, module, is_allowed = self._context.stacks.mark(frame), self._context.local.module, allowed.get()

        def before_node(_: Any) -> None:
            for operand in traced:
                if operand.weight.state is not State.GATHERED and not self._context.light.inside:
                    self._record_guarded(operand, operator, first, mark, module, is_allowed)

        node.register_prehook(before_node)

    def _record(
        self, operand: Operand, operator: str, first: int, mark: Mark, module: ModuleId, is_allowed: bool
    ) -> None:
        context, weight = self._context, operand.weight
        with without_tracing():
            if not _saves(current_autograd_node(), operand.tensor, first):
                return
        repair = self._repair if weight.layout.capabilities.has_placeholders else None
        self._use_recorder.record_at(
            operand._replace(state=weight.state, guard=Guard.NONE),
            Access.BACKWARD,
            operator,
            context.stacks.resolve(mark),
            context.backward_stack,
            opaque=self._opaque(module),
            allowed=is_allowed,
            repaired=repair is not None,
            module=module,
        )
        if repair is not None:
            repair(weight, operator)

    def _opaque(self, module: ModuleId) -> str:
        nodes = list(self._context.models.nodes.by_id.values())
        return next((node.opaque for node in nodes if node.id == module), "")

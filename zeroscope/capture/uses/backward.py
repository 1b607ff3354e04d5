"""Sees autograd's C++ nodes use a weight, which no `__torch_function__` can."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from zeroscope.capture.allow import allowed
from zeroscope.capture.probe import Probe
from zeroscope.capture.stacks import Mark
from zeroscope.capture.uses.aliases import storage_of
from zeroscope.capture.uses.disguise import unreported
from zeroscope.capture.uses.witness import Touch, Witness
from zeroscope.capture.weight import Weight
from zeroscope.trace.catalog import ModuleId, System
from zeroscope.trace.events import Access, Guard, State

_CAN_LOOK = hasattr(torch._C._autograd.SavedTensor, "data")
"""At a saved tensor without unpacking it, which under activation checkpointing would run the forward again."""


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
                saved = getattr(node, name if _CAN_LOOK else name.removeprefix("_raw"))
                for one in saved if isinstance(saved, tuple) else (saved,):
                    yield getattr(one, "data", None)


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


class Tripwires:
    """Puts a hook on the result of each operator that took a weight. It looks at the weight in backward."""

    def __init__(self, probe: Probe, witness: Witness, repair: Callable[[Weight, str], None] | None) -> None:
        self._probe = probe
        self._witness = witness
        self._repair = repair

    def lay(self, result: Any, touches: list[Touch], operator: str, frame: Any, first: int) -> None:
        if type(result) is tuple and result:
            result = result[0]
        node = getattr(result, "grad_fn", None)
        if node is None or not (_CAN_LOOK or _may_unpack()):
            return
        mark, module, is_allowed = self._probe.stacks.mark(frame), self._probe.local.module, allowed.get()

        def before_node(_: Any) -> None:
            for touch in touches:
                if touch.weight.state is not State.GATHERED:
                    self._trip(touch, operator, first, mark, module, is_allowed)

        node.register_prehook(before_node)

    def _trip(self, touch: Touch, operator: str, first: int, mark: Mark, module: ModuleId, is_allowed: bool) -> None:
        probe, weight = self._probe, touch.weight
        with unreported():
            if not _saves(torch._C._current_autograd_node(), touch.tensor, first):
                return
        repair = self._repair if weight.layout.system is System.ZERO3 else None
        self._witness.tell(
            touch._replace(state=weight.state, guard=Guard.NONE),
            Access.BACKWARD,
            operator,
            probe.stacks.resolve(mark),
            probe.backward_stack,
            opaque=self._opaque(module),
            allowed=is_allowed,
            repaired=repair is not None,
            module=module,
        )
        if repair is not None:
            repair(weight, operator)

    def _opaque(self, module: ModuleId) -> str:
        nodes = list(self._probe.models.nodes.by_id.values())
        return next((node.opaque for node in nodes if node.id == module), "")

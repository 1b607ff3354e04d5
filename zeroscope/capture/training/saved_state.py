"""Records a save of an optimizer's own state, where that is only this rank's shard of it."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from zeroscope.capture.context import Context
from zeroscope.capture.training.updates import Updates
from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.capture.uses.use_recorder import Operand, UseRecorder
from zeroscope.patching.patches import Function
from zeroscope.trace.catalog import NO_STACK
from zeroscope.trace.events import OPTIMIZER_STATE, Access, Guard, Route, State

declare_role(__name__, CallerRole.DISPATCH)


def _states(value: Any, depth: int = 3) -> Iterator[int]:
    """The `id` of each weight's entry in the optimizers' state dicts. A dict shares those with its optimizer."""
    if isinstance(value, Mapping) and "param_groups" in value and isinstance(value.get("state"), Mapping):
        yield from map(id, value["state"].values())
    elif depth and isinstance(value, (dict, list, tuple)) and len(value) < 100:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _states(item, depth - 1)


def watch_saved_state(context: Context, updates: Updates, use_recorder: UseRecorder) -> None:
    def make(original: Function) -> Function:
        def save(obj: Any, *args: Any, **kwargs: Any) -> Any:
            if saved := set(_states(obj)):
                stack = context.stacks.take(sys._getframe(1))
                for optimizer, tensor, weight in updates.held():
                    if weight.layout.capabilities.shards and id(optimizer.state.get(tensor)) in saved:
                        operand = Operand(tensor, weight, None, Route.DIRECT, State.PARTITIONED, Guard.NONE)
                        use_recorder.record_at(operand, Access.SAVE, OPTIMIZER_STATE, stack, NO_STACK)
            return original(obj, *args, **kwargs)

        return save

    context.patches.wrap(torch, "save", make)

"""What the expression that raised was doing, and whether it held anything empty. It runs none of the program's code."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import islice
from types import TracebackType
from typing import Any

from zeroscope.capture.context import Context
from zeroscope.origins import is_ours, is_users
from zeroscope.syntax.operands import operands_of
from zeroscope.syntax.running import running_node
from zeroscope.syntax.tree import operator_of
from zeroscope.trace.events import Held, State

_MOST_MEMBERS = 1000


def _entries(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback is not None:
        if not is_ours(traceback.tb_frame.f_code.co_filename):
            yield traceback
        traceback = traceback.tb_next


def _with_members(values: list[Any]) -> Iterator[Any]:
    for value in values:
        yield value
        if issubclass(type(value), dict):
            yield from islice(dict.values(value), _MOST_MEMBERS)
        elif type(value) in (list, tuple):
            yield from value[:_MOST_MEMBERS]


def _is_placeholder(context: Context, tensor: Any) -> bool:
    weight = context.models.weights.get(tensor)
    return weight is not None and weight.layout.capabilities.has_placeholders and weight.state is not State.GATHERED


def describe_failure(context: Context, exception: BaseException) -> tuple[str, Held]:
    """The operator that raised, and the emptiest thing that it, its library function or the user's line held."""
    entries, torch = list(_entries(exception.__traceback__)), sys.modules.get("torch")
    if not entries or torch is None:
        return "", Held.NOTHING_EMPTY
    from zeroscope.patching.torch_compat import TensorBase, without_torch_function

    users = [entry for entry in entries if is_users(entry.tb_frame.f_code.co_filename)]
    named = [value for entry in {entries[-1], *users[-1:]} for value in operands_of(entry, constants=False)]
    local = [] if entries[-1] in users else list(entries[-1].tb_frame.f_locals.values())
    # A placeholder that was named has its own event. One that merely lies about tells nothing.
    tensors = [
        value
        for value in _with_members(named + local)
        if issubclass(type(value), TensorBase) and not _is_placeholder(context, value)
    ]
    with without_torch_function():
        empty = any(TensorBase.numel(tensor) == 0 for tensor in tensors)
    zero = any((type(value) is int and value == 0) or (type(value) is torch.Size and 0 in value) for value in named)
    held = Held.EMPTY_TENSOR if empty else Held.ZERO if zero else Held.NOTHING_EMPTY
    return operator_of(running_node(entries[-1])), held


def bypassing_method(entries: list[TracebackType], tensor: Any) -> str:
    """The running method of the FSDP2 unit that holds this weight, if the unit was entered by it and not called."""
    unit = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)

    def holds(module: Any) -> bool:
        inner = [
            child
            for child in vars(module)["_modules"].values()
            if child is not None and not isinstance(child, unit or ())
        ]
        return any(parameter is tensor for parameter in vars(module)["_parameters"].values()) or any(map(holds, inner))

    for frame in (entry.tb_frame for entry in entries):
        code = frame.f_code
        owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if unit and issubclass(type(owner), unit) and hasattr(type(owner), code.co_name) and holds(owner):
            called = code.co_name in ("__call__", "_wrapped_call_impl", "_call_impl", "forward")
            return "" if called else code.co_name
    return ""

"""The functional collectives that DTensor uses. They reach the process group from C++."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.distributed import _functional_collectives as functional
from torch.distributed.distributed_c10d import _resolve_process_group

from zeroscope.capture.collectives.c10d import Collectives, Ticket
from zeroscope.capture.context import Context
from zeroscope.patching.patches import Function

_OPERATIONS = {
    "all_reduce": "all_reduce",
    "broadcast": "broadcast",
    "all_to_all_single": "all_to_all",
    "all_gather_single all_gather_tensor": "all_gather",
    "reduce_scatter_single reduce_scatter_tensor": "reduce_scatter",
}


class Functional:
    def __init__(self, context: Context, collectives: Collectives) -> None:
        self._collectives = collectives
        self._running: Ticket | None = None
        for name, operation in _OPERATIONS.items():
            context.wrap_if_there(functional, name, self._issuing(operation), f"the functional `{operation}`")
        context.patches.wrap(functional, "wait_tensor", self._waiting)

    def _issuing(self, operation: str) -> Any:
        def make(original: Function) -> Function:
            position = list(inspect.signature(original).parameters).index("group")

            def collective(*args: Any, **kwargs: Any) -> Any:
                if functional.is_torchdynamo_compiling() or self._running or functional._are_we_tracing():
                    return original(*args, **kwargs)
                tensor = args[0] if args else kwargs["self"]
                group = self._collectives.group(
                    _process_group(args[position] if len(args) > position else kwargs["group"])
                )
                ticket = self._running = self._collectives.issue(group, operation, [tensor])
                try:
                    with self._collectives.calling(ticket):
                        result = original(*args, **kwargs)
                finally:
                    self._running = None
                if ticket is not None and isinstance(result, functional.AsyncCollectiveTensor):
                    self._collectives.expect_wait(result.elem, ticket)
                return result

            return collective

        return make

    def _waiting(self, original: Function) -> Function:
        def wait_tensor(tensor: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(tensor)
            with self._collectives.blocked_on(self._collectives.ticket_for(tensor) or self._running):
                return original(tensor)

        return wait_tensor


def _process_group(group: Any) -> Any:
    resolved = (getattr(functional, "_resolve_group", None) or functional._resolve_group_name)(group)
    return _resolve_process_group(resolved) if isinstance(resolved, str) else resolved

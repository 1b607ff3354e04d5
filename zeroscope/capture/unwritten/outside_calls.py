"""Follows a marked buffer that its model's forward did not read, as a noise schedule that only the loss uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from zeroscope.capture.context import Context
from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.model.module_calls import tensors_in
from zeroscope.capture.unwritten.marks import Marked, local_memory, marked
from zeroscope.capture.unwritten.reads import Reads
from zeroscope.capture.unwritten.slot import Slot
from zeroscope.capture.uses.subclass import TracingClasses, dispatch_unwatched, restore_class, untraced
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import without_torch_function, without_tracing

_MOST_OPERATORS = 32
"""For each buffer. One that is only asked for its device, in every step, must not cost for ever."""


class OutsideCalls:
    def __init__(self, context: Context, is_open: Callable[[Slot], bool], settle: Callable[[Slot, str], None]) -> None:
        """`is_open`: nothing has read or written the slot yet."""
        self._context = context
        self._is_open, self._settle = is_open, settle
        self._traced: IdentityTable[Slot] = IdentityTable()
        """Buffers, and their views and copies."""
        self._operators_left: dict[Slot, int] = {}
        self._run = context.boundary.forwarding(lambda function, args, kwargs: function(*args, **kwargs))
        dispatch = context.boundary.guard(self._dispatch, dispatch_unwatched)
        self._classes = TracingClasses({"__torch_function__": classmethod(dispatch)}, shortcuts=False)
        context.patches.later(self.stop)

    def follow(self, slot: Slot) -> None:
        if slot.is_buffer and self._operators_left.setdefault(slot, _MOST_OPERATORS) > 0:
            self._trace(slot.tensor, slot)

    def stop(self) -> None:
        for tensor in self._traced.keys():  # noqa: SIM118
            self._release(tensor)

    def _trace(self, tensor: Any, slot: Slot) -> None:
        if type(tensor) is torch.Tensor:
            self._traced.put(tensor, slot)
            self._classes.trace(tensor)

    def _release(self, tensor: Any) -> None:
        self._traced.pop(tensor)
        restore_class(tensor)

    def _dispatch(self, cls: Any, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            with without_tracing():
                return function(*args, **(kwargs or {}))
        operands = [
            (leaf, slot) for leaf in tree_leaves((args, kwargs)) if (slot := self._traced.get(leaf)) is not None
        ]
        if not operands:
            with without_torch_function():
                return self._run(function, args, kwargs or {})
        reads = Reads(self._context, [slot for _, slot in operands if self._is_open(slot)], self._settle)
        with untraced([tensor for tensor, _ in operands]):
            for tensor, slot in operands:
                self._operators_left[slot] -= 1
                reads.add_copy(tensor, slot)
            with reads:
                result = self._run(function, args, kwargs or {})
        for tensor, slot in operands:
            if not self._is_open(slot) or self._operators_left[slot] <= 0:
                self._release(tensor)
            elif function is not torch.Tensor.__deepcopy__:  # that copy is another model's
                with without_torch_function():
                    made = [output for output in tensors_in(result) if local_memory(output) is output]
                    for copy in [output for output in made if marked(output) is not Marked.NONE]:
                        self._trace(copy, slot)
        return result

"""Watches the operators of one module call, to tell whether it computes with memory that is still marked."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from zeroscope.capture.context import Context
from zeroscope.capture.model.module_calls import tensors_in
from zeroscope.capture.unwritten.marks import Marked, local_memory, marked
from zeroscope.capture.unwritten.slot import Slot
from zeroscope.capture.uses.callers import for_runtime
from zeroscope.origins import is_ours
from zeroscope.patching.torch_compat import without_torch_function

LETS_COMPILE = hasattr(TorchDispatchMode, "ignore_compile_internals")
"""Under a mode, older releases run compiled code eagerly, which changes its rounding."""
_MOVES = frozenset(
    {"_to_copy", "type_as", "clone", "copy_", "_foreach_copy_", "split_with_sizes_copy", "_unsafe_view", "_pin_memory"}
    | {"cat", "stack", "constant_pad_nd", "pad", "flatten_dense_tensors", "unflatten_dense_tensors"}
)
"""Systems cast, gather and broadcast with these. What they give is followed, and is not yet a use."""
_MOVING_LIBRARIES = frozenset({"c10d", "_c10d_functional", "c10d_functional", "_dtensor", "fsdp", "prim", "profiler"})
_SELECTS = frozenset({"embedding", "index", "index_select", "gather"})
"""These read only the rows that they return."""
_UPDATES = frozenset({"add_", "sub_", "mul_", "div_", "lerp_", "addcmul_", "addcdiv_", "addmm_", "index_add_"})
"""These read what they write to. Any other write is taken to replace it."""
_IGNORE_VALUES = frozenset({"record_stream", "is_same_size", "is_pinned", "size", "sym_size", "set_", "resize_"})


def _span(memory: Any) -> tuple[int, int, int]:
    """A tensor's storage, and the first and last byte that it covers there."""
    start = memory.storage_offset()
    last = start + sum((size - 1) * stride for size, stride in zip(memory.shape, memory.stride(), strict=True))
    return memory.untyped_storage()._cdata, start * memory.element_size(), last * memory.element_size()


def _memories(value: Any) -> list[Any]:
    return [memory for tensor in tensors_in(value) if (memory := local_memory(tensor)) is not None and memory.numel()]


class Reads(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, context: Context, slots: list[Slot], settle: Callable[[Slot, str], None]) -> None:
        """`settle` gets a slot with the operator that read it, or with none if it was written first."""
        super().__init__()
        self._slots = dict.fromkeys(slots)
        self._settle = settle
        self._copies: dict[int, tuple[Any, Slot]] = {}
        """By storage. A weak reference keeps its address from being used again."""
        self._context = context
        self._run = context.boundary.forwarding(_run)
        self._guarded = context.boundary.guard(self._dispatch, _run)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def add_copy(self, tensor: Any, slot: Slot) -> None:
        """Take a read of this tensor's memory for a read of the slot."""
        with without_torch_function():
            for memory in _memories(tensor):
                self._copies[_span(memory)[0]] = (StorageWeakRef(memory.untyped_storage()), slot)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            return self._guarded(func, args, kwargs or {})

    def _dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._slots or not isinstance(operator, torch._ops.OpOverload) or self._context.local.inspecting:
            return self._run(operator, args, kwargs)
        name = operator.overloadpacket.__name__
        if name in _IGNORE_VALUES or name.endswith("_like") or name.startswith("new_"):
            return self._run(operator, args, kwargs)
        read, written = self._operands(operator, name, args, kwargs)
        moves = operator.is_view or name in _MOVES or operator.namespace in _MOVING_LIBRARIES
        if not moves and name not in _SELECTS:
            self._tell([slot for slot, memory in read if marked(memory) is not Marked.NONE], name)
        elif name in _SELECTS:
            self._tell([slot for slot, memory in read if marked(memory) is Marked.ALL], name)
        result = self._run(operator, args, kwargs)
        if read and name in _SELECTS:
            if any(marked(memory) is not Marked.NONE for memory in _memories(result)):
                self._tell([slot for slot, _ in read], name)
        elif read and moves:
            self._follow(read, result)
        # A system that fills a gathered weight has not written to its shard.
        if written and operator.namespace not in _MOVING_LIBRARIES and not _is_systems(sys._getframe()):
            self._tell([slot for slot, memory in written if not moves or marked(memory) is Marked.NONE], "")
        return result

    def _operands(self, operator: Any, name: str, args: Any, kwargs: Any) -> tuple[list[Any], list[Any]]:
        """The slots that an operator reads and those that it writes to, each with the memory that it is given."""
        held: dict[int, list[tuple[Slot, int, int]]] = {}
        for slot in self._slots:
            for memory in _memories(slot.tensor):
                storage, first, last = _span(memory)
                held.setdefault(storage, []).append((slot, first, last))
        read: list[tuple[Slot, Any]] = []
        written: list[tuple[Slot, Any]] = []
        for index, argument in enumerate(operator._schema.arguments):
            writes = argument.alias_info is not None and argument.alias_info.is_write
            replaces = writes and name.removeprefix("_foreach_") not in _UPDATES
            for memory in _memories([args[index] if index < len(args) else kwargs.get(argument.name)]):
                storage, first, last = _span(memory)
                slots = [slot for slot, start, end in held.get(storage, ()) if first <= end and start <= last]
                if not replaces and storage not in held and storage in self._copies:
                    slots = [self._copies[storage][1]]
                (written if replaces else read).extend((slot, memory) for slot in slots if slot in self._slots)
        return read, written

    def _follow(self, read: list[tuple[Slot, Any]], result: Any) -> None:
        """A copy of several slots at once is a system's own, and reaches their modules again."""
        slots, sources = list(dict.fromkeys(slot for slot, _ in read)), {_span(memory)[0] for _, memory in read}
        if len(slots) == 1:
            for memory in _memories(result):
                if _span(memory)[0] not in sources:
                    self.add_copy(memory, slots[0])

    def _tell(self, slots: list[Slot], operator: str) -> None:
        for slot in slots:
            if slot in self._slots:
                del self._slots[slot]
                self._settle(slot, operator)


def _is_systems(frame: Any) -> bool:
    """The operator comes from the runtime of ZeRO or FSDP."""
    while is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return for_runtime(frame)


def _run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return operator(*args, **kwargs)

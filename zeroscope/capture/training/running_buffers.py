"""Finds buffers that accumulate something over batches and that the loss depends on, such as a codebook's average.

A buffer that changes between the first two backward passes is followed for the next two.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final

import torch
from torch.nn.modules.batchnorm import _NormBase

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.model.replicas import digest, has_values
from zeroscope.capture.precision.buffers import buffer_name
from zeroscope.capture.precision.casts import own_buffers
from zeroscope.capture.uses.following import Following, Operation
from zeroscope.patching.torch_compat import without_torch_dispatch, without_torch_function
from zeroscope.trace.catalog import NO_STACK, StackId
from zeroscope.trace.events import RunningBuffer

_FIRST_LOOK, _SECOND_LOOK, _LAST_PASS = 1, 2, 4
_ACCUMULATING: Final = frozenset({"add_", "sub_", "lerp_", "addcmul_", "addmm_", "index_add_", "__iadd__", "__isub__"})
_MOST_OPERATIONS: Final = 500


@dataclass(eq=False)
class _Buffer:
    module: weakref.ref[Any]
    attribute: str
    digest: str
    written: StackId = NO_STACK
    """Where it got a value that comes of its own, or of another such buffer's."""
    used: StackId = NO_STACK
    """Where it met a tensor that needs a gradient. `digest` is then of that moment."""
    allowed: bool = False

    @property
    def tensor(self) -> Any:
        module = self.module()
        return None if module is None else own_buffers(module).get(self.attribute)

    def hashed(self) -> str:
        with without_torch_function(), without_torch_dispatch():
            values = None if (tensor := self.tensor) is None else tensor.detach()
            return digest(values) if has_values(values) else ""


class RunningBuffers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._buffers: list[_Buffer] = []
        self._following: Following[frozenset[_Buffer]] = Following(context, self._see)
        self._origins: IdentityTable[StackId] = IdentityTable()
        """Where each followed tensor was computed."""
        self._operations = 0
        context.on_backward.append(self._after_backward)
        context.at_any_end.append(self._record)

    def _persistent(self) -> Iterator[_Buffer]:
        """A norm's running statistics differ between ranks by design, and training does not use them."""
        for module in self._context.models.nodes.keys():  # noqa: SIM118
            if not isinstance(module, _NormBase) and not type(module).__module__.startswith("torch.ao."):
                for attribute, tensor in own_buffers(module).items():
                    is_kept = attribute not in module._non_persistent_buffers_set
                    if is_kept and type(tensor) is torch.Tensor and tensor.is_floating_point():
                        yield _Buffer(weakref.ref(module), attribute, "")

    def _after_backward(self, _: StackId) -> None:
        context = self._context
        if context.backward_passes > _LAST_PASS or context.compiles or context.light.is_light:
            return self._record() if self._buffers else None
        with context.inspecting():
            if context.backward_passes == _FIRST_LOOK and torch.distributed.is_initialized():
                self._buffers = list(self._persistent())
                for buffer in self._buffers:
                    buffer.digest = buffer.hashed()
            elif context.backward_passes == _SECOND_LOOK:
                self._buffers = [buffer for buffer in self._buffers if buffer.hashed() not in (buffer.digest, "")]
                for buffer in self._buffers:
                    self._following.put(buffer.tensor, frozenset([buffer]))
        return self._record() if context.backward_passes == _LAST_PASS else None

    def _see(self, operation: Operation) -> None:
        following, self._operations = self._following, self._operations + 1
        if self._operations > _MOST_OPERATIONS * len(self._buffers):
            return following.clear()
        sources = frozenset[_Buffer]().union(*map(following.__getitem__, operation.followed))
        subject = following.get(operation.args[0]) if operation.args else None
        results = [result for result in operation.results if result.is_floating_point()]
        stack = self._context.stacks.take(operation.frame)
        is_copy_of_followed = operation.name in ("copy_", ".data =") and len(operation.followed) > 1
        if subject and (operation.name in _ACCUMULATING or is_copy_of_followed):
            for buffer in subject:
                buffer.written, buffer.allowed = stack, allowed.get()
        elif any(result.requires_grad for result in results):
            for buffer in (buffer for buffer in sources if buffer.used == NO_STACK):
                buffer.used, buffer.digest = stack, buffer.hashed()
        else:
            for result in results:
                if following.get(result) is None:
                    following.put(result, sources)
                    self._origins.put(result, stack)
        return None

    def _record(self) -> None:
        buffers, self._buffers = self._buffers, []
        for buffer in buffers:
            # A module can also be given a new tensor, which was computed from the old one.
            written = buffer.written if buffer.written != NO_STACK else self._origins.get(buffer.tensor)
            if written is not None and buffer.used != NO_STACK and buffer.digest:
                module, name = buffer_name(self._context, buffer.module(), buffer.attribute)
                fact = RunningBuffer(module, name, buffer.digest, buffer.used, buffer.allowed)
                self._context.recorder.fact(fact, written)
        self._following.clear()

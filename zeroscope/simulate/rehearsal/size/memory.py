"""Stops the building of a model that this machine has no room to train, before its memory is touched."""

from __future__ import annotations

import ctypes
import os
import sys
import weakref
from typing import Any

import psutil
import torch

from zeroscope.capture.context import Context
from zeroscope.formatting import bytes_text, counted
from zeroscope.patching.patches import Function, Patches
from zeroscope.patching.torch_compat import without_torch_function

_TRAINING_BYTES = 12
"""For each element, over all ranks: a gradient and Adam's two moments, in float32."""
_WORTH_COUNTING = 10_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_REUSED_BYTES = 1 << 30


def reuse_freed_memory() -> None:
    """The logits of a whole vocabulary are large. glibc would ask the kernel for fresh pages for each of them."""
    if (set_option := getattr(ctypes.CDLL(None), "mallopt", None)) is not None:
        set_option(_M_MMAP_THRESHOLD, _REUSED_BYTES)
        set_option(_M_TRIM_THRESHOLD, _REUSED_BYTES)


class TooLargeToRehearse(BaseException):
    """An `except Exception` must not go on without the model. The message is a sentence for the report."""


class MemoryGuard:
    def __init__(self, context: Context, patches: Patches) -> None:
        self._context, self._ranks = context, int(os.environ["WORLD_SIZE"])
        self._available = psutil.virtual_memory().available
        self._slots: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()
        """The bytes that each weight will need. A library may put another form of a weight in the same slot."""
        self._needed = 0
        patches.later(torch.nn.modules.module.register_module_parameter_registration_hook(self._registering).remove)
        patches.wrap(torch.nn.Module, "to_empty", self._materializing)

    def _registering(self, module: Any, name: str, weight: Any) -> None:
        if weight is not None and not self._context.local.inspecting and not torch.nn.parameter.is_lazy(weight):
            with without_torch_function():
                if weight.device.type == "cpu":
                    self._count(module, name, weight)

    def _materializing(self, original: Function) -> Function:
        def to_empty(model: Any, *, device: Any, recurse: bool = True) -> Any:
            with without_torch_function():
                for module in model.modules() if recurse else [model]:
                    for name, weight in module.named_parameters(recurse=False):
                        self._count(module, name, weight)
            return original(model, device=device, recurse=recurse)

        return to_empty

    def _count(self, module: Any, name: str, weight: Any) -> None:
        if weight.numel() < _WORTH_COUNTING or name == "_flat_param" or name in self._slots.get(module, ()):
            return
        partitioning = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
        is_sharded = weight.is_meta or bool(getattr(partitioning, "zero_init_context", 0))
        each = weight.element_size() * (1 if is_sharded else self._ranks) + _TRAINING_BYTES * weight.requires_grad
        self._slots.setdefault(module, {})[name] = weight.numel() * each
        self._needed += weight.numel() * each
        if self._needed > self._available:  # Some of those modules may be gone.
            self._needed = sum(sum(slots.values()) for slots in self._slots.values())
        if self._needed > self._available:
            raise TooLargeToRehearse(
                f"The model is too large for this machine: to train it on {counted(self._ranks, 'rank')} would take "
                f"more than the {bytes_text(self._available)} that is free. A rehearsal shrinks only what "
                "`from_pretrained` and `from_config` build. `--dry --rehearse` checks the job at full size, with no "
                "values."
            )

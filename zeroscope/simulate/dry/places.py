"""Tells the count of memory where each storage is. It must put one somewhere even if its place is not certain.

A tensor is on the device once the program puts it there or a step computes with it. So a program that never names a
GPU is counted like one that does.
"""

from __future__ import annotations

from types import FrameType
from typing import Any

import torch

from zeroscope.patching.patches import Patches
from zeroscope.simulate.dry.storages import Storages

_OFFLOADERS = ("deepspeed.", "torch.distributed.fsdp.")


class PlaceCounter:
    def __init__(self, storages: Storages, patches: Patches) -> None:
        self._storages = storages
        torch.serialization._package_registry.insert(0, entry := (0, self._tag, lambda *_: None))
        patches.later(lambda: torch.serialization._package_registry.remove(entry))

    def _tag(self, memory: Any) -> str | None:
        """A file says where each tensor was, and `torch.load` puts it back there."""
        storage = self._storages.by_address.get(getattr(memory, "_untyped_storage", memory)._cdata)
        return "cuda:0" if storage is not None and not storage.on_host else None

    def is_on_host(self, tensor: Any) -> bool | None:
        storage = self._storages.of(tensor)
        return None if storage is None else storage.on_host

    def settle(self, tensor: Any, on_host: bool, caller: FrameType, is_named: bool) -> None:
        """For memory that has just been allocated."""
        if (storage := self._storages.of(tensor)) is None:
            return
        is_offloader = caller.f_globals.get("__name__", "").startswith(_OFFLOADERS)
        storage.on_host, storage.is_offloaded = on_host, on_host and is_named and (is_offloader or storage.is_offloaded)
        if storage.block is not None:
            storage.block.on_host = on_host

"""What a real card would hold for the ledger's allocations: the allocator's cache, and memory outside the allocator."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable

from zeroscope.simulate.dry.memory.allocator import CachingAllocator
from zeroscope.trace.memory import Dry, Reserved

_CONTEXT = 600 << 20
"""The CUDA context with its kernels, and cuBLAS's workspaces."""
_COMMUNICATOR = 500 << 20
"""NCCL's buffers for each group that is used. They vary with the links and the release."""
_SMALLEST_CARD = 3 << 30
"""A smaller size is no card's, and is taken as a limit for the tensors alone."""


def _is_expandable() -> bool:
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    return re.search(r"expandable_segments\s*:\s*True", settings) is not None


class Card:
    def __init__(self, dry: Dry) -> None:
        self.size = dry.gpu_memory
        self._is_real = not dry.cpu_kernels and not 0 < dry.gpu_memory < _SMALLEST_CARD
        self._allocators: list[CachingAllocator] = []
        """One on a card with room to spare and, if a size is given, one on a card of that size."""
        self._allocator: CachingAllocator | None = None
        self._groups: set[str] = set()
        self._most = self.peak = 0
        """The most that was ever reserved, and the most since the program's reset."""
        self.failed: Hashable | None = None
        """The first allocation that had no room."""

    @property
    def overhead(self) -> int:
        return (_CONTEXT + _COMMUNICATOR * len(self._groups)) * self._is_real

    @property
    def reserved(self) -> int:
        return self._allocator.reserved if self._allocator else 0

    def connect(self, group: str) -> None:
        self._groups.add(group)

    def allocate(self, block: Hashable, nbytes: int, stream: Hashable, held: int) -> None:
        """`held` is the bytes of all tensors, with this one."""
        if not self._is_real:
            self.failed = block if self.failed is None and 0 < self.size < held else self.failed
            return
        if self._allocator is None:  # Torch too reads its settings at the first allocation.
            self._allocator = CachingAllocator(_is_expandable())
        capacity = self.size - self.overhead if self.size and self.failed is None else None
        if not self._allocator.allocate(block, nbytes, stream, capacity):
            self.failed = block
        self._most, self.peak = max(self._most, self.reserved), max(self.peak, self.reserved)

    def free(self, block: Hashable) -> None:
        if self._allocator is not None:
            self._allocator.free(block)

    def empty_cache(self) -> None:
        if self._allocator is not None:
            self._allocator.empty_cache()

    def summary(self) -> Reserved | None:
        allocator = self._allocator or CachingAllocator()
        return Reserved(self._most, self.overhead, allocator.when_full, allocator.expandable) if self._is_real else None

"""Answers `torch.cuda.max_memory_allocated` and its like from the ledger."""

from __future__ import annotations

from typing import Any

from zeroscope.simulate.cuda.torch_cuda import Memory
from zeroscope.simulate.dry.memory.ledger import Ledger

_USUAL_GPU = 80 * 10**9


class CountedMemory(Memory):
    def __init__(self, ledger: Ledger, gpu_memory: int) -> None:
        self._ledger, self._size = ledger, gpu_memory or _USUAL_GPU

    def now(self, *_: Any, **__: Any) -> int:
        return self._ledger.on_device()[0]

    def peak(self, *_: Any, **__: Any) -> int:
        return self._ledger.on_device()[1]

    def reset(self, *_: Any, **__: Any) -> None:
        self._ledger.on_device(restart=True)

    def free_and_total(self, *_: Any, **__: Any) -> tuple[int, int]:
        return max(self._size - self.now(), 0), self._size

"""Answers `torch.cuda.max_memory_allocated` and its like from the ledger."""

from __future__ import annotations

from typing import Any

from zeroscope.simulate.cuda.torch_cuda import Memory
from zeroscope.simulate.dry.memory.ledger import Ledger

_USUAL_GPU = int(79.1 * 2**30)


class CountedMemory(Memory):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._card = ledger, ledger.card

    def now(self, *_: Any, **__: Any) -> int:
        return self._ledger.on_device()[0]

    def peak(self, *_: Any, **__: Any) -> int:
        return self._ledger.on_device()[1]

    def reserved(self, *_: Any, **__: Any) -> int:
        return max(self.now(), self._card.reserved)

    def peak_reserved(self, *_: Any, **__: Any) -> int:
        return max(self.peak(), self._card.peak)

    def reset(self, *_: Any, **__: Any) -> None:
        self._ledger.on_device(restart=True)
        self._card.peak = self._card.reserved

    def empty_cache(self) -> None:
        self._ledger.on_device()
        self._card.empty_cache()

    def free_and_total(self, *_: Any, **__: Any) -> tuple[int, int]:
        size = self._card.size or _USUAL_GPU
        return max(size - self.reserved() - self._card.overhead, 0), size

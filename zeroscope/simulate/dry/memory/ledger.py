"""Every allocation and release of a dry run, in order. What a block is for can be settled at any time in its life."""

from __future__ import annotations

from collections.abc import Hashable
from time import monotonic_ns
from typing import Any

from zeroscope.simulate.dry.memory.card import Card
from zeroscope.trace.catalog import NO_MODULE, NO_STACK, ModuleId, StackId
from zeroscope.trace.events import Phase
from zeroscope.trace.memory import Part


class Block:
    """One stretch of memory, from its allocation to its release, in one place."""

    __slots__ = ("dtype", "layer", "module", "nbytes", "on_host", "part", "shape", "stack", "stream")

    def __init__(self, nbytes: int, on_host: bool, part: Part) -> None:
        self.nbytes, self.on_host, self.part = nbytes, on_host, part
        self.stack: StackId = NO_STACK
        self.module: ModuleId = NO_MODULE
        self.layer: ModuleId = NO_MODULE
        """The repeated layer whose forward made it, for as long as no other forward has read it."""
        self.shape: Any = ()
        self.dtype: Any = ""
        self.stream: Hashable = None


Entry = tuple[Block, int, int, Phase]
"""A block, the bytes that it adds or takes away, the time and the phase."""


class Ledger:
    def __init__(self, context: Any, card: Card) -> None:
        self._context, self.card = context, card
        self.entries: list[Entry] = []
        self._alive: dict[Block, None] = {}
        """As of the first of the entries."""
        self._counted = self._held = self._peak = 0

    def allocate(self, block: Block) -> None:
        self.entries.append((block, block.nbytes, monotonic_ns(), self._context.phase))

    def release(self, block: Block) -> None:
        self.entries.append((block, -block.nbytes, monotonic_ns(), self._context.phase))

    def on_device(self, restart: bool = False) -> tuple[int, int]:
        """The bytes that the device holds, and the most that it has held since a call with `restart`."""
        for block, change, _, _ in self.entries[self._counted :]:
            self._counted += 1
            if not block.on_host:
                self._held += change
                self._peak = max(self._peak, self._held)
                if change > 0:
                    self.card.allocate(block, change, block.stream, self._held)
                else:
                    self.card.free(block)
        self._peak = self._held if restart else self._peak
        return self._held, self._peak

    def take(self) -> tuple[list[Block], list[Entry]]:
        """The entries since the last call, after the blocks that were alive before them."""
        self.on_device()
        before, entries, self.entries, self._counted = list(self._alive), self.entries, [], 0
        self._alive = alive_after(before, entries)
        return before, entries


def alive_after(before: list[Block], entries: list[Entry]) -> dict[Block, None]:
    alive = dict.fromkeys(before)
    for block, change, _, _ in entries:
        if change > 0:
            alive[block] = None
        else:
            del alive[block]
    return alive

"""Writes the ledger into the trace: memory over time, its peak, and the first allocation that would not fit."""

from __future__ import annotations

import time
from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np

from zeroscope.capture.context import Context
from zeroscope.simulate.dry.memory.ledger import Block, Entry, Ledger, alive_after
from zeroscope.simulate.dry.memory.parts import BlockLabeller
from zeroscope.trace import memory
from zeroscope.trace.catalog import NO_MODULE, NO_STACK
from zeroscope.trace.events import Footprint, LargeTensors, Peak, Sample
from zeroscope.trace.memory import Part
from zeroscope.trace.run import About

_COLUMNS = {part: index for index, part in enumerate(Part)}
_PARTS = len(Part)
_SAMPLES, _LATER_SAMPLES, _EARLY_STEPS = 240, 16, 4
_LARGEST = 5


def _table(blocks: list[Block], changes: list[int]) -> Any:
    """A row for each change: the device's parts, the host's, and the activations inside layers."""
    table, rows = np.zeros((len(blocks), 2 * _PARTS + 1), np.int64), np.arange(len(blocks))
    table[rows, [_COLUMNS[block.part] + _PARTS * block.on_host for block in blocks]] = changes
    inside = [block.layer != NO_MODULE and block.part is Part.ACTIVATIONS and not block.on_host for block in blocks]
    table[:, -1] = np.multiply(changes, inside)
    return table


class Account:
    def __init__(self, context: Context, about: About, ledger: Ledger, parts: BlockLabeller) -> None:
        self._context, self._ledger, self._parts = context, ledger, parts
        self._has_failed = False
        self._shift = time.time_ns() - time.monotonic_ns() - int(about.started * 1e9)
        self._highest = -1
        self.held = 0
        """Bytes on the device when the account was last written."""
        self.step_growth = self.call_growth = 0

    def write(self, step: int) -> None:
        """All that has happened since the last call, which was a part of `step`."""
        self._parts.take_stock()
        before, entries = self._ledger.take()
        if not entries:
            return
        blocks = [entry[0] for entry in entries]
        table = _table(blocks, [entry[1] for entry in entries]).cumsum(0)
        table += _table(before, [block.nbytes for block in before]).sum(0) if before else 0
        device, host = table[:, :_PARTS].sum(1), table[:, _PARTS:-1].sum(1)
        self.held, card = int(device[-1]), self._ledger.card

        def sample(at: int) -> Sample:
            row, (_, _, when, phase) = table[at].tolist(), entries[at]
            moment = max((when + self._shift) // 1000, 0)
            return Sample(moment, phase, memory.Parts(*row[:_PARTS]), memory.Parts(*row[_PARTS:-1]), row[-1])

        chosen = {*self._highest_in_windows(device, entries, step), int(host.argmax()), int((device + host).argmax())}
        layers = len({block.layer for block in blocks} - {NO_MODULE})
        samples = tuple(map(sample, sorted({*chosen, len(entries) - 1})))
        footprint = Footprint(step, samples, layers, card.summary(), self.step_growth, self.call_growth)
        self._context.recorder.fact(footprint, NO_STACK)
        moments = [(int(device.argmax()), False)] if device.max() > self._highest else []
        if isinstance(card.failed, Block) and not self._has_failed:
            self._has_failed = True
            moments.insert(0, (blocks.index(card.failed), True))
        for at, fails in moments:
            block = blocks[at]
            self._context.recorder.fact(Peak(step, sample(at), block.module, block.nbytes, fails), block.stack)
            self._name_largest(alive_after(before, entries[: at + 1]))
        self._highest = max(self._highest, int(device.max()))

    @staticmethod
    def _highest_in_windows(device: Any, entries: list[Entry], step: int) -> list[int]:
        """No window spans two phases, unless there are very many, as in `generate`."""
        count = _SAMPLES if step < _EARLY_STEPS else _LATER_SAMPLES
        turns = [at for at in range(1, len(entries)) if entries[at][3] is not entries[at - 1][3]]
        edges = sorted({*np.linspace(0, len(entries), count + 1).astype(int).tolist(), *turns[: count // 2]})
        return [start + int(device[start:stop].argmax()) for start, stop in pairwise(edges)]

    def _name_largest(self, alive: dict[Block, None]) -> None:
        """Tensors that the same line made in each layer count as one entry."""
        catalog, alike = self._context.recorder.catalog, defaultdict(list)
        for block in alive:
            if not block.on_host:
                frames = catalog.stacks[block.stack].frames[-1:] if block.stack != NO_STACK else ()
                alike[frames, block.part, block.nbytes, block.shape, block.dtype].append(block)
        for group in sorted(alike.values(), key=lambda group: -len(group) * group[0].nbytes)[:_LARGEST]:
            block = group[0]
            dtype = str(block.dtype).removeprefix("torch.")
            found = LargeTensors(block.part, len(group), block.nbytes, tuple(block.shape), dtype, block.module)
            self._context.recorder.fact(found, block.stack)

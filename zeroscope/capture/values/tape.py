"""The sharded run's values on disk. Each rank writes its own pieces, and a twin's rank reads those of all."""

from __future__ import annotations

import hashlib
import math
import os
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Final

import msgspec
import torch
from msgspec import structs

from zeroscope.capture.values import random_state
from zeroscope.capture.values.pieces import Cut
from zeroscope.trace.catalog import Record
from zeroscope.trace.twin_notes import Where, whole_lines
from zeroscope.trace.verification import Quantity

_SHARE_OF_DISK: Final = 0.5
FULL: Final = "full"
"""The key of the entry that ends a tape for want of room."""


class Subject(Record, frozen=True):
    """What a value is of."""

    quantity: Quantity
    key: str
    """Equal for the same value on one rank of the two runs."""
    model: str = ""
    module: str = ""
    name: str = ""
    file: str = ""


class Entry(Record, frozen=True):
    subject: Subject
    where: Where
    shared: str = ""
    """Equal on the ranks that hold the pieces of one tensor."""
    cut: Cut | None = None
    dtype: str = ""
    offset: int = 0
    sampled: bool = False
    """Only some evenly spaced elements and the norm were kept."""
    count: int = 0
    """The stored elements."""


class Writer:
    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._index = os.fdopen(os.open(folder / f"index-{rank}", flags), "wb", buffering=0)
        self._data = os.fdopen(os.open(folder / f"values-{rank}", flags), "wb")
        self._room = shutil.disk_usage(folder).free * _SHARE_OF_DISK / ranks
        self._length = 0
        self._stored: dict[bytes, int] = {}
        self.is_full = False

    def put(self, subject: Subject, where: Where, values: Any = None, **more: Any) -> None:
        if values is not None and not self.is_full:
            data = values.to("cpu").contiguous().view(-1).view(torch.uint8).numpy() if values.numel() else b""
            digest = hashlib.sha1(data, usedforsecurity=False).digest()
            if digest not in self._stored and self._length + len(data) > self._room:
                self.put(Subject(Quantity.ENDING, FULL), where)
                self.is_full = True
            elif digest not in self._stored:
                self._stored[digest] = self._length
                self._length += self._data.write(data)
                self._data.flush()
            dtype = str(values.dtype).removeprefix("torch.")
            more |= {"dtype": dtype, "offset": self._stored.get(digest, 0), "count": values.numel()}
        if not self.is_full:
            self._index.write(msgspec.json.encode(Entry(subject, where, **more)) + b"\n")


class Tape:
    """One rank's."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._index, self._data = folder / f"index-{rank}", folder / f"values-{rank}"

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """By key, in order of time. Of two with one key, as for a file that is written twice, the later."""
        listed = msgspec.json.Decoder(Entry).decode_lines(whole_lines(self._index))
        return {entry.subject.key: entry for entry in listed}

    @cached_property
    def by_shared(self) -> dict[str, Entry]:
        return {entry.shared: entry for entry in self.entries.values() if entry.shared}

    @cached_property
    def _descriptor(self) -> int:
        return os.open(self._data, os.O_RDONLY)

    def values(self, entry: Entry) -> Any:
        """Flat, on the CPU."""
        values = torch.empty(entry.count, dtype=getattr(torch, entry.dtype), device="cpu")
        buffer, done = memoryview(values.view(torch.uint8).numpy()) if entry.count else b"", 0
        while done < len(buffer):
            done += os.preadv(self._descriptor, [buffer[done:]], entry.offset + done) or len(buffer)
        return values


class Tapes:
    """As one rank of a twin sees them."""

    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        self.own = Tape(folder, rank)
        self._others = [Tape(folder, other) for other in range(ranks) if other != rank]

    def _parts(self, entry: Entry) -> Iterator[tuple[Tape, Entry]]:
        for tape in self._others if entry.shared and entry.cut and not entry.cut.is_whole else ():
            if (other := tape.by_shared.get(entry.shared)) and other.cut and other.cut.whole == entry.cut.whole:  # type: ignore[union-attr]
                yield tape, other
        yield self.own, entry

    def on_other(self, subject: Subject, where: Where) -> Entry | None:
        """An empty piece of a tensor that only other ranks have parts of."""
        other = next(filter(None, (tape.entries.get(subject.key) for tape in self._others)), None)
        if other is None or other.cut is None or not other.shared:
            return None
        near = self.last_in(where.step)
        cut = Cut.flat(other.cut.whole, 0, 0)
        return structs.replace(other, cut=cut, count=0, where=near.where if near else where)

    @cached_property
    def seeds_differ(self) -> bool:
        """The ranks' generators had different seeds when the first model was built."""
        keys = [key for key in self.own.entries if key.startswith("random|") and key != "random|start"][:1]
        states = [
            tape.values(tape.entries[key]) for key in keys for tape in (self.own, *self._others) if key in tape.entries
        ]
        return len(set(map(random_state.torch_seed, states))) > 1

    @cached_property
    def _lasts(self) -> dict[int, Entry]:
        return {entry.where.step: entry for entry in self.own.entries.values() if entry.where.site is not None}

    def last_in(self, step: int) -> Entry | None:
        return self._lasts.get(step)

    def is_complete(self, entry: Entry) -> bool:
        cuts = {part.cut for _, part in self._parts(entry) if part.cut}
        return entry.cut is not None and sum(math.prod(cut.size) for cut in cuts) >= math.prod(entry.cut.whole)

    def replicas_differ(self, entry: Entry) -> bool:
        """Two ranks hold the same part of the tensor, with other values."""
        firsts: dict[Cut | None, Any] = {}
        parts = ((part.cut, tape.values(part)) for tape, part in self._parts(entry))
        return any(not torch.equal(firsts.setdefault(cut, values), values) for cut, values in parts)

    def assemble(self, entry: Entry, cut: Cut, fallback: Any) -> Any:
        """The sharded run's values in `cut`, flat. Where no rank had them, those of `fallback`."""
        if entry.cut == cut:
            return self.own.values(entry)
        dtype = torch.promote_types(getattr(torch, entry.dtype), fallback.dtype)
        whole = torch.zeros(cut.whole, dtype=dtype, device="cpu")
        cut.of(whole).copy_(fallback.reshape(cut.size))
        for tape, part in self._parts(entry):
            if part.cut is not None and part.count:
                part.cut.of(whole).copy_(tape.values(part).view(part.cut.size))
        return cut.of(whole).reshape(-1)

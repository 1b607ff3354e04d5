"""The tape: the sharded run's values on disk. Each rank writes its own pieces, and a twin's rank reads those of all.

An index lists every value with its digest. The values themselves are needed only where the twin's digest differs, so
only a bounded amount of them is stored. A twin that needs more has the sharded run replayed, one step at a time.
"""

from __future__ import annotations

import math
import shutil
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Final, NamedTuple

import msgspec
import torch

from zeroscope.capture.model.regions import Region, TensorPiece
from zeroscope.simulate.twin.values.measuring import digest, raw_bytes
from zeroscope.trace.catalog import Frame, Record
from zeroscope.trace.twin_notes import Where, over_budget_marker, whole_lines
from zeroscope.trace.verification import Quantity

_SHARE_OF_DISK: Final = 0.5
_LASTING: Final = 0
"""The number of the file that is never deleted. In turns, step `n` also has the file `n + 1`."""
GAP: Final = "gap|"
"""The start of the key of an entry that names something which could not be recorded."""


class ValuesMissing(Exception):
    """The tape has only the digest of a value."""


class Subject(Record, frozen=True):
    """What a value is the value of."""

    quantity: Quantity
    key: str
    """The same for the same value on one rank of the two runs."""
    model: str = ""
    module: str = ""
    name: str = ""
    file: str = ""


class Stored(Record, frozen=True, array_like=True):
    dtype: str
    count: int
    digest: str
    place: tuple[int, int] | None
    """The number of the file that has the values, and their offset. None if they were not stored."""


class Entry(Record, frozen=True):
    subject: Subject
    where: Where
    shared: str = ""
    """The same on all ranks that hold pieces of one tensor."""
    region: Region | None = None
    stored: Stored | None = None
    sampled: bool = False
    """The values are those of `measuring.sample`."""

    @property
    def dtype(self) -> Any:
        assert self.stored is not None
        return getattr(torch, self.stored.dtype)


class Destination(Record, frozen=True):
    """A file, or a checkpoint's folder, that the program saves tensors to."""

    key: str
    """The same in both runs, though temporary folders have other names in each."""
    path: str
    merges: bool = False
    """It keeps a piece from each rank that writes to it. A plain file keeps what the last rank wrote."""


class Save(Record, frozen=True):
    destination: Destination
    where: Where
    tensors: dict[str, Entry]


class Saves:
    """One rank's."""

    def __init__(self) -> None:
        self.latest: dict[str, Save] = {}
        """By the key of the destination."""
        self._by_path: dict[str, Save] = {}
        self._by_line: dict[tuple[int, str], dict[Frame | None, list[Save]]] = {}
        """For a step and a tensor's name: each line's saves that have such a tensor."""
        self._order: dict[tuple[str, str], int] = {}
        """For a path and a tensor's name, the index of the latest save among those of its line."""

    def add(self, save: Save) -> None:
        self.latest[save.destination.key] = self._by_path[save.destination.path] = save
        for name in save.tensors:
            same_line = self._by_line.setdefault((save.where.step, name), {}).setdefault(save.where.site, [])
            self._order[save.destination.path, name] = len(same_line)
            same_line.append(save)

    def counterpart(self, save: Save, name: str, its_rank: Saves) -> Save | None:
        """Where this rank saved its piece of a tensor that `its_rank` has in `save`.

        That is the same path, or else the same turn of the same line, or else any line in the same step.
        """
        if (same_path := self._by_path.get(save.destination.path)) is not None and name in same_path.tensors:
            return same_path
        lines = self._by_line.get((save.where.step, name), {})
        saves = lines.get(save.where.site) or next(iter(lines.values()), [])
        return saves[min(its_rank._order.get((save.destination.path, name), 0), len(saves) - 1)] if saves else None


class _Line(Record, frozen=True):
    entry: Entry | None = None
    save: Save | None = None


def _index_path(folder: Path, rank: int) -> Path:
    return folder / f"index-{rank}"


def _values_path(folder: Path, rank: int, number: int) -> Path:
    return folder / f"values-{rank}-{number}"


class TapeWriter:
    def __init__(self, folder: Path, rank: int, ranks: int, budget: float) -> None:
        """`budget` is the most bytes for all ranks together, beside the values that are always stored."""
        self._folder, self._rank = folder, rank
        self._index = _index_path(folder, rank).open("ab", buffering=0)
        self._budget = budget / ranks
        self._disk_room = shutil.disk_usage(folder).free * _SHARE_OF_DISK / ranks
        self._places: dict[str, tuple[int, int]] = {}
        self._lengths: dict[int, int] = {}
        self._current = _LASTING
        self._is_complete = True
        self._lock = threading.Lock()  # A program may save from a thread of its own.

    def begin_step(self, step: int) -> None:
        """In turns: delete the values that the twin, which has finished the step before, can no longer need."""
        self._current = step + 1
        for number in [number for number in self._lengths if _LASTING < number < step]:
            _values_path(self._folder, self._rank, number).unlink()
            del self._lengths[number]
        self._places = {key: place for key, place in self._places.items() if place[0] in self._lengths}

    def store(self, values: Any, always: bool = False) -> Stored:
        """`always` is for what does not grow with the steps or is tiny, such as initial weights and random states."""
        values = values.to("cpu").contiguous()
        key, data = digest(values), raw_bytes(values)
        with self._lock:
            has_room = sum(self._lengths.values()) + len(data) <= self._disk_room
            if key not in self._places and has_room and (always or len(data) <= self._budget):
                self._places[key] = self._append(_LASTING if always else self._current, data)
                self._budget -= 0 if always else len(data)
            if key not in self._places and self._is_complete:
                self._is_complete = False
                over_budget_marker(self._folder).touch()
        return Stored(str(values.dtype).removeprefix("torch."), values.numel(), key, self._places.get(key))

    def _append(self, number: int, data: Any) -> tuple[int, int]:
        with _values_path(self._folder, self._rank, number).open("ab") as file:
            file.write(data)
        offset = self._lengths.get(number, 0)
        self._lengths[number] = offset + len(data)
        return number, offset

    def write(self, record: Entry | Save) -> None:
        line = _Line(entry=record) if isinstance(record, Entry) else _Line(save=record)
        self._index.write(msgspec.json.encode(line) + b"\n")


class Tape:
    """One rank's, for reading."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._bytes_read = 0
        self.entries: dict[str, Entry] = {}
        """By key, in order of time."""
        self.by_shared: dict[str, Entry] = {}
        self.by_step: dict[int, list[Entry]] = {}
        self.saves = Saves()
        self.gaps: list[str] = []
        self.catch_up()

    def catch_up(self) -> None:
        """Read what has been written since the last call."""
        data = whole_lines(_index_path(self._folder, self._rank), self._bytes_read)
        self._bytes_read += len(data)
        for line in msgspec.json.Decoder(_Line).decode_lines(data):
            if line.save is not None:
                self.saves.add(line.save)
            elif (entry := line.entry) is not None:
                key = entry.subject.key
                if key.startswith(GAP) and key not in self.entries:
                    self.gaps.append(key.removeprefix(GAP))
                self.entries[key] = self.by_shared[entry.shared] = entry
                self.by_step.setdefault(entry.where.step, []).append(entry)

    def values(self, entry: Entry) -> Any:
        """Flat, on the CPU."""
        assert entry.stored is not None
        if not entry.stored.count:
            return torch.empty(0, dtype=entry.dtype, device="cpu")
        if entry.stored.place is None:
            raise ValuesMissing
        number, offset = entry.stored.place
        values = torch.empty(entry.stored.count, dtype=entry.dtype, device="cpu")
        with _values_path(self._folder, self._rank, number).open("rb") as file:
            file.seek(offset)
            file.readinto(raw_bytes(values))
        return values


class RecordedPiece(NamedTuple):
    tape: Tape
    entry: Entry
    region: Region

    def is_identical_to(self, values: Any) -> bool:
        assert self.entry.stored is not None
        return self.entry.dtype is values.dtype and self.entry.stored.digest == digest(values)


def assemble(pieces: Iterable[RecordedPiece], twin: TensorPiece) -> Any:
    """The sharded run's values in the twin's region, flat. Where no piece has them, they are the twin's.

    If all digests match, nothing is read, and the result is `twin.values` itself, which must be flat.
    """
    by_region = {piece.region: piece for piece in pieces if piece.region.count}
    if (same := by_region.get(twin.region)) is not None:
        return twin.values if same.is_identical_to(twin.values) else same.tape.values(same.entry)
    whole = twin.values
    if not twin.region.is_whole:
        whole = torch.zeros(math.prod(twin.region.whole), dtype=twin.values.dtype, device="cpu")
        twin.region.of(whole).copy_(twin.values.view(twin.region.size))
    differing = [piece for piece in by_region.values() if not piece.is_identical_to(piece.region.of(whole))]
    if not differing:
        return twin.values
    whole = whole.to(torch.promote_types(differing[0].entry.dtype, whole.dtype), copy=True)
    for piece in differing:
        piece.region.of(whole).copy_(piece.tape.values(piece.entry).view(piece.region.size))
    return twin.region.of(whole).reshape(-1)


class Tapes:
    """All ranks' tapes, as one rank of a twin sees them."""

    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        self.all = [Tape(folder, number) for number in range(ranks)]
        self.own = self.all[rank]
        self._others = [tape for tape in self.all if tape is not self.own]

    def catch_up(self) -> None:
        for tape in self.all:
            tape.catch_up()

    def pieces(self, entry: Entry) -> list[RecordedPiece]:
        """Every rank's piece of the tensor that `entry` is this rank's piece of. That one comes last."""
        assert entry.region is not None
        pieces = []
        if entry.shared and not entry.region.is_whole:
            for tape in self._others:
                other = tape.by_shared.get(entry.shared)
                if other and other.region and other.region.whole == entry.region.whole:
                    pieces.append(RecordedPiece(tape, other, other.region))
        return [*pieces, RecordedPiece(self.own, entry, entry.region)]

    def on_other_rank(self, subject: Subject, where: Where) -> Entry | None:
        """An entry with an empty region, for a tensor of which only other ranks have pieces."""
        other = next(filter(None, (tape.entries.get(subject.key) for tape in self._others)), None)
        if other is None or other.region is None or not other.shared:
            return None
        nearby = self.last_in(where.step)
        empty = Region.flat(other.region.whole, 0, 0)
        return Entry(other.subject, nearby.where if nearby else where, other.shared, empty, other.stored)

    def last_in(self, step: int) -> Entry | None:
        """This rank's last entry of a step that has a line of the user's."""
        return next((entry for entry in reversed(self.own.by_step.get(step, ())) if entry.where.site), None)

    def replicas_differ(self, entry: Entry) -> bool:
        """Two ranks hold the same region of the tensor, with other values."""
        stored = [(piece.region, piece.entry.stored) for piece in self.pieces(entry)]
        digests = {(region, values.digest) for region, values in stored if values and region.count}
        return len(digests) > len({region for region, _ in digests})

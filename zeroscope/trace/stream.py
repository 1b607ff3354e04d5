"""One rank's stream: a file of 24-byte rows that is written through a memory map.

A row is in the kernel's hands as soon as it is written, at no system call's cost, so a rank that
aborts keeps its history. Most rows are events. The others carry 20 bytes each of JSON lines, which
define what the events refer to. Zeros follow the last row.
"""

from __future__ import annotations

import mmap
import os
import struct
import threading
from pathlib import Path
from typing import Final

import msgspec
import numpy as np

from zeroscope.trace.catalog import Frame, Group, Model, Module, Parameter, Record, Shard, Stack
from zeroscope.trace.events import AnyDetail
from zeroscope.trace.run import ROW, About, Catalog, Rows

VERSION: Final = 1
SUFFIX: Final = ".zeroscope-stream"
TEXT: Final = 0x7A73
"""The `kind` of a row that carries text."""
_PAYLOAD: Final = ROW.itemsize - 4
_TEXT_MARK: Final = struct.pack("<i", TEXT)
_WINDOW: Final = ROW.itemsize * 65536  # a multiple of the row and of every page size

pack_row: Final = struct.Struct("<qiiii").pack
"""(nanoseconds on the rank's monotonic clock, subject, detail, stack, kind) as bytes."""


class StreamError(ValueError):
    """A file is not a stream that this version can read."""


class Header(Record, frozen=True):
    version: int
    rank: int
    about: About
    clock_offset: int
    """Add this to the rank's monotonic nanoseconds for nanoseconds since 1970."""
    clock: str = ""
    """Equal for ranks that share a clock."""


class Definition(Record, frozen=True):
    """One line of text. Models, modules and weights have an `id`, as they can be defined anew."""

    header: Header | None = None
    frame: Frame | None = None
    stack: Stack | None = None
    detail: AnyDetail | None = None
    group: Group | None = None
    id: int = -1
    model: Model | None = None
    module: Module | None = None
    parameter: Parameter | None = None
    shard: Shard | None = None
    source: tuple[str, str] | None = None
    version: tuple[str, str] | None = None
    remark: str | None = None


def enter(catalog: Catalog, line: Definition) -> None:
    """Add a definition to a rank's tables."""
    if line.detail is not None:
        catalog.details.append(line.detail)
    elif line.frame is not None:
        catalog.frames.append(line.frame)
    elif line.stack is not None:
        catalog.stacks.append(line.stack)
    elif line.group is not None:
        catalog.groups.append(line.group)
    elif line.source is not None:
        catalog.sources[line.source[0]] = line.source[1]
    elif line.model is not None:
        catalog.models[line.id : line.id + 1] = [line.model]
    elif line.module is not None:
        catalog.modules[line.id : line.id + 1] = [line.module]
    elif line.parameter is not None:
        catalog.parameters[line.id : line.id + 1] = [line.parameter]


def stream_path(directory: Path, rank: int) -> Path:
    return directory / f"rank{rank}{SUFFIX}"


def fault_path(stream: Path) -> Path:
    """Where the interpreter writes a rank's stack on a fatal signal."""
    return stream.with_suffix(".zeroscope-fault")


class StreamWriter:
    """Appends rows from any thread. When the disk is full it stops, and `error` says why."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._lock = threading.RLock()
        self._offset = 0
        self._open = True
        self.error: OSError | None = None
        self.window = self._map()

    def _map(self) -> mmap.mmap:
        # Real zeros: a write to a hole in a full disk would end the rank with SIGBUS.
        if os.pwrite(self._file, bytes(_WINDOW), self._offset) < _WINDOW:
            raise OSError("no space left for the stream")
        return mmap.mmap(self._file, _WINDOW, offset=self._offset)

    def write(self, row: bytes) -> None:
        try:
            self.window.write(row)
        except ValueError:
            self._advance(row)

    def _advance(self, row: bytes) -> None:
        with self._lock:
            if not self._open:
                return
            if self.window.tell() == _WINDOW:
                self._offset += _WINDOW
                try:
                    self.window = self._map()
                except OSError as error:
                    self.error, self._open = error, False
                    return
            self.write(row)

    def define(self, line: Definition) -> None:
        text = msgspec.json.encode(line) + b"\n"
        with self._lock:
            for start in range(0, len(text), _PAYLOAD):
                self.write(text[start : start + _PAYLOAD].ljust(_PAYLOAD) + _TEXT_MARK)

    @property
    def size(self) -> int:
        return self._offset + self.window.tell()

    def flush(self) -> None:
        """Make the rows visible to other machines on a shared file system."""
        with self._lock:
            if self._open:
                self.window.flush()

    def abandon(self) -> None:
        """Write no more, and leave the file alone: a forked child shares it with its parent."""
        self._lock = threading.RLock()
        self._open = False
        self.window.close()

    def close(self) -> None:
        with self._lock:
            if self._open:
                size, self._open = self.size, False
                self.window.close()
                os.ftruncate(self._file, size)
                os.close(self._file)


class StreamReader:
    """Follows a stream, finished or not. Each `poll` takes in what was written since the last."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header: Header | None = None
        self.catalog = Catalog()
        self.shards: dict[int, Shard] = {}
        self.versions: dict[str, str] = {}
        self.remarks: list[str] = []
        self._chunks: list[Rows] = []
        self._offset = 0
        self._text = b""
        self._decoder = msgspec.json.Decoder(Definition)

    def poll(self) -> Rows:
        """The new events, with the rank's own ids and clock. A file not yet there has none."""
        fresh = []
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset)
                while True:
                    data = file.read(_WINDOW)
                    rows = np.frombuffer(data, ROW, len(data) // ROW.itemsize)
                    unwritten = np.flatnonzero(rows["kind"] == 0)
                    rows = rows[: unwritten[0]] if len(unwritten) else rows
                    self._offset += rows.nbytes
                    fresh.append(self._take(rows))
                    if rows.nbytes < _WINDOW:
                        break
        except FileNotFoundError:
            return np.empty(0, ROW)
        events = np.concatenate(fresh)
        if len(events):
            self._chunks.append(events)
        return events

    def _take(self, rows: Rows) -> Rows:
        is_text = rows["kind"] == TEXT
        if self.header is None and len(rows) and not is_text[0]:
            raise StreamError(f"{self.path} is not a zeroscope stream")
        payload = rows[is_text].view(np.uint8).reshape(-1, ROW.itemsize)[:, :_PAYLOAD].tobytes()
        *lines, self._text = (self._text + payload).split(b"\n")
        for text in lines:
            try:
                self._define(self._decoder.decode(text))
            except (msgspec.MsgspecError, UnicodeDecodeError) as error:
                raise StreamError(f"{self.path} is damaged: {error}") from None
        events: Rows = rows[~is_text]
        return events

    def _define(self, line: Definition) -> None:
        if line.header is not None:
            if line.header.version > VERSION:
                raise StreamError(f"{self.path} was written by a newer zeroscope; upgrade to read it")
            self.header = line.header
        elif line.shard is not None:
            self.shards[line.shard.parameter] = line.shard
        elif line.version is not None:
            self.versions[line.version[0]] = line.version[1]
        elif line.remark is not None:
            self.remarks.append(line.remark)
        else:
            enter(self.catalog, line)

    @property
    def rows(self) -> Rows:
        """Every event taken in so far."""
        if len(self._chunks) != 1:
            self._chunks = [np.concatenate([np.empty(0, ROW), *self._chunks])]
        return self._chunks[0]

"""One rank's stream: a file of 24-byte rows that is written through a memory map.

A row is in the kernel's hands as soon as it is written, at no system call's cost, so a rank that
aborts keeps its history. Most rows are events. The others carry 20 bytes each of JSON lines, which
define what the events refer to. Zeros follow the last row.
"""

from __future__ import annotations

import errno
import mmap
import os
import struct
import threading
from pathlib import Path
from typing import Final

import msgspec
import numpy as np

from zeroscope.trace import limits
from zeroscope.trace.catalog import Shard
from zeroscope.trace.limits import TraceError
from zeroscope.trace.run import ROW, Catalog, Exit, Rows
from zeroscope.trace.streams.definitions import Definition as Definition
from zeroscope.trace.streams.definitions import Header as Header
from zeroscope.trace.streams.definitions import StandIn, encode, version_of
from zeroscope.trace.streams.definitions import enter as enter

VERSION: Final = 2
SUFFIX: Final = ".zeroscope-stream"
TEXT: Final = 0x7A73
"""The `kind` of a row that carries text."""
_PAYLOAD: Final = ROW.itemsize - 4
_TEXT_MARK: Final = struct.pack("<i", TEXT)
_WINDOW: Final = ROW.itemsize * 16384  # a multiple of the row and of every page size
_ZEROS: Final = bytes(65536)  # a window's worth in one piece would stay in the rank's heap

pack_row: Final = struct.Struct("<qiiii").pack
"""(nanoseconds on the rank's monotonic clock, subject, detail, stack, kind) as bytes."""


class StreamError(TraceError):
    """A file is not a stream that this version can read."""


def stream_path(directory: Path, rank: int) -> Path:
    return directory / f"rank{rank}{SUFFIX}"


def fault_path(stream: Path) -> Path:
    """Where the interpreter writes a rank's stack on a fatal signal."""
    return stream.with_suffix(".zeroscope-fault")


def fault_text(stream: Path) -> str:
    try:
        if not fault_path(stream).is_file():
            return ""
        with fault_path(stream).open(errors="replace") as file:
            return file.read(200_000)
    except OSError:
        return ""


def is_stream(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(ROW.itemsize)[_PAYLOAD:] == _TEXT_MARK
    except OSError:
        return False


class _WrittenWindow:
    """Takes the place of a memory map, at the cost of a system call for each row."""

    def __init__(self, file: int, offset: int) -> None:
        self._file, self._offset, self._position = file, offset, 0
        self._lock = threading.Lock()
        self._is_closed = False

    def write(self, row: bytes) -> None:
        if self._is_closed:  # Asked before the lock, which a thread of a forked child's parent may have held.
            raise ValueError("the window is closed")
        with self._lock:
            if self._position == _WINDOW:
                raise ValueError("the window is full")
            self._position += os.pwrite(self._file, row, self._offset + self._position)

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        os.fsync(self._file)

    def close(self) -> None:
        self._is_closed = True


def _open_window(file: int, offset: int) -> mmap.mmap | _WrittenWindow:
    try:
        return mmap.mmap(file, _WINDOW, offset=offset)
    except OSError:  # Some file systems refuse shared mappings, as FUSE does with `direct_io`.
        return _WrittenWindow(file, offset)


class StreamWriter:
    """Appends rows from any thread.

    The file is kept a window longer than its rows. When it can grow no more, `error` says why, and that window is
    left for the last rows. After those it takes none.
    """

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._lock = threading.RLock()
        self._offset = self._allocated = self._text_size = 0
        self._open = True
        self._spent = False
        self.error: OSError | None = None
        try:
            self._allocate(_WINDOW + _WINDOW)
            self.window = _open_window(self._file, 0)
        except OSError:
            os.close(self._file)
            path.unlink()
            raise

    def _allocate(self, size: int) -> None:
        if size > limits.STREAM_EVENTS * ROW.itemsize or self._text_size + 2 * _WINDOW > limits.TEXT_BYTES:
            raise OSError(errno.EFBIG, "The stream has reached the most that a reader takes")
        end = self._allocated
        try:
            while self._allocated < size:
                # Real zeros: a write to a hole in a full disk would end the rank with SIGBUS.
                end += os.pwrite(self._file, _ZEROS[: self._allocated + _WINDOW - end], end)
                self._allocated = end - end % _WINDOW
        except OSError:
            os.ftruncate(self._file, self._allocated)  # The program may need that room.
            raise

    def make_room(self, text: bytes = b"") -> None:
        """Grow the file ahead of a line or a row, or else set `error`."""
        if self.error is None and self._open:
            try:
                self._allocate(self.size + _space_for(text) + _WINDOW)
            except OSError as error:
                self.error = error

    def write(self, row: bytes) -> None:
        if not self._spent:
            try:
                self.window.write(row)
            except ValueError:
                self._advance(row)

    def _advance(self, row: bytes) -> None:
        with self._lock:
            if not self._open:
                return
            if self.window.tell() == _WINDOW:
                self.make_room()
                if self.size == self._allocated:
                    self._spent = True
                    return
                self.window = _open_window(self._file, self._offset + _WINDOW)
                self._offset += _WINDOW
            self.write(row)

    def define(self, line: Definition) -> None:
        self.write_line(encode(line))

    def write_line(self, text: bytes) -> None:
        with self._lock:
            self.make_room(text)
            if not self._open or self.size + _space_for(text) > self._allocated:
                self._spent = True  # A later row could refer to this line.
                return
            self._text_size += _space_for(text)
            text += b"\n"
            # Row by row: a longer copy stores its first bytes last, and a reader could take that row too soon.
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


def _space_for(text: bytes) -> int:
    return (len(text) // _PAYLOAD + 1) * ROW.itemsize


class StreamReader:
    """Follows a stream, finished or not. Each `poll` takes in what was written since the last."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header: Header | None = None
        self.catalog = Catalog()
        self.shards: dict[int, Shard] = {}
        self.versions: dict[str, str] = {}
        self.remarks: list[str] = []
        self.stand_ins: list[StandIn] = []
        self.meeting = ""
        self.exit: Exit | None = None
        self._chunks: list[Rows] = []
        self._offset = 0
        self._text = bytearray()
        self._text_size = 0
        self._decoder = msgspec.json.Decoder(Definition)

    def poll(self) -> Rows:
        """The new events, with the rank's own ids and clock. A file not yet there has none."""
        fresh = []
        try:
            with self.path.open("rb", buffering=0) as file:
                while True:
                    rows = self._written(file.fileno())
                    fresh.append(self._take(rows))
                    if rows.nbytes < _WINDOW:
                        break
        except FileNotFoundError:
            return np.empty(0, ROW)
        except OSError as error:
            raise StreamError(f"cannot read {self.path}: {error.strerror or error}") from None
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            raise StreamError(f"cannot read {self.path}: it is damaged: {error}") from None
        except TraceError as error:
            raise StreamError(f"cannot read {self.path}: {error}") from None
        events = np.concatenate(fresh)
        if len(events):
            self._chunks.append(events)
        return events

    def _written(self, file: int) -> Rows:
        data = os.pread(file, _WINDOW, self._offset)
        kinds = np.frombuffer(data, ROW, len(data) // ROW.itemsize)["kind"]
        count = len(kinds) if kinds.all() else int((kinds == 0).argmax())
        # A row that was being written during that read may have its kind and not yet its start.
        data = os.pread(file, count * ROW.itemsize, self._offset)
        rows = np.frombuffer(data, ROW, len(data) // ROW.itemsize)
        self._offset += rows.nbytes
        return rows

    def _take(self, rows: Rows) -> Rows:
        is_text = rows["kind"] == TEXT
        if self.header is None and len(rows) and not is_text[0]:
            raise TraceError("it is not a zeroscope stream")
        table = rows.view(np.uint8).reshape(-1, ROW.itemsize)
        payload = table[is_text, :_PAYLOAD].tobytes()
        self._text_size += len(payload)
        if self._text_size > limits.TEXT_BYTES or self._offset > limits.STREAM_EVENTS * ROW.itemsize:
            raise TraceError(f"it is past a stream's limit of {limits.STREAM_EVENTS:,} events or 256 MiB of text")
        self._text += payload
        if b"\n" in payload:
            whole, _, rest = bytes(self._text).rpartition(b"\n")
            self._text = bytearray(rest)
            self._read_lines(whole)
        events: Rows = table[~is_text].reshape(-1).view(ROW)
        return events

    def _read_lines(self, text: bytes) -> None:
        limits.check_json(text)
        if self.header is None:
            version = version_of(text.partition(b"\n")[0])
            if version > VERSION:
                raise TraceError(f"it has stream version {version}, and this zeroscope reads up to {VERSION}; upgrade")
        for line in self._decoder.decode_lines(text):
            self._define(line)

    def _define(self, line: Definition) -> None:
        if line.header is not None:
            self.header = line.header
        elif line.shard is not None:
            self.shards[line.shard.parameter] = line.shard
        elif line.version is not None:
            self.versions[line.version[0]] = line.version[1]
        elif line.remark is not None:
            self.remarks.append(line.remark)
        elif line.stand_in is not None:
            self.stand_ins.append(line.stand_in)
        elif line.meeting is not None:
            self.meeting = line.meeting
        elif line.exit is not None:
            self.exit = line.exit
        else:
            enter(self.catalog, line)

    @property
    def rows(self) -> Rows:
        """Every event taken in so far."""
        if len(self._chunks) != 1:
            self._chunks = [np.concatenate([np.empty(0, ROW), *self._chunks])]
        return self._chunks[0]

    @rows.setter
    def rows(self, rows: Rows) -> None:
        self._chunks = [rows]

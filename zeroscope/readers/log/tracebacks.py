"""Puts together the Python tracebacks in a log, whose lines can be interleaved and carry any launcher's prefix."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from zeroscope.readers.frames import DEEPEST, PrintedFrame
from zeroscope.readers.log.lines import LogLine

MARKERS: Final = (b"Traceback (most", b'File "', b"Exception i", b"Logging error", b" error: ", b"terminated with")
_HEADER: Final = re.compile(r"(?:Original |traceback : )?Traceback \(most recent call last\)")
_FRAME: Final = re.compile(r'File "([^"]{1,600})", line (\d{1,9}),? in (\S{1,200})')
_RICH_FRAME: Final = re.compile(r"│ (\S{1,600}\.py):(\d{1,9}) in (\S{1,200})")
_RICH_CODE: Final = re.compile(r"│ ❱ +\d+ ([^\n]*?) *│?$")
_EXCEPTION: Final = re.compile(r"((?:[A-Za-z_][\w<>]*\.)*([A-Z_]\w*[a-z]\w*|error|timeout))(?:: ?(.*))?$")
_USUAL_NAME: Final = re.compile(r"(?:Error|Exception|Interrupt|Exit|StopIteration)$")
_SURVIVED: Final = re.compile(r"Exception ignored|Exception in thread|--- Logging error")
_CHAINED: Final = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_SPAWNED: Final = re.compile(r"-- Process (\d{1,5}) terminated with the following error")
_FATAL: Final = re.compile(r"Fatal Python error: (Segmentation fault|Bus error|Aborted|Illegal instruction|Floating)")
_SIGNALS: Final = {"Seg": "SIGSEGV", "Bus": "SIGBUS", "Abo": "SIGABRT", "Ill": "SIGILL", "Flo": "SIGFPE"}
_PREFIX_END: Final = re.compile(r"[:\])>|]")
_PATIENCE: Final = 200
"""Lines of other writers after which a traceback that has not gone on is taken to be over."""
_MESSAGE_LINES: Final = 6


@dataclass
class Traceback:
    number: int
    """Of its first line in the log."""
    rank: int | None
    prefix: str
    frames: list[PrintedFrame] = field(default_factory=list)
    type_name: str = ""
    message: str = ""
    signal: str = ""
    """In place of an exception, for a stack that `faulthandler` wrote."""
    survived: bool = False
    """Python says that it went on after this one."""
    earlier: Traceback | None = None
    """The exception that it was raised from, or while handling."""
    writers: int = 1
    """The number of processes whose tracebacks are mixed up in it, with no prefix to tell them apart."""


@dataclass
class _Writer:
    """What one prefix is in the middle of."""

    last_line: int
    open: Traceback | None = None
    closed: Traceback | None = None
    message_lines: int = 0
    indent: int = 0
    wants_code: bool = False
    chains: bool = False
    survives: bool = False
    spawned_rank: int | None = None


class Tracebacks:
    def __init__(self, found: Callable[[Traceback], None]) -> None:
        """`found` gets each traceback, or the last of a chain, once it is complete."""
        self._found = found
        self._writers: dict[int | str, _Writer] = {}
        self._number = self._last_line = 0

    @property
    def wants_more(self) -> bool:
        return bool(self._writers) and self._number - self._last_line < _PATIENCE

    def _writer(self, line: LogLine, start: int) -> tuple[str, _Writer]:
        prefix = line.text[:start].strip(" \t|+╭─")
        writer = self._writers.setdefault(prefix if line.rank is None else line.rank, _Writer(line.number))
        if line.number - writer.last_line > _PATIENCE + 20 * len(self._writers):
            self._finish(writer)
        self._last_line = writer.last_line = line.number
        return prefix, writer

    def _continued(self, line: LogLine) -> tuple[_Writer | None, str]:
        """The writer with the longest prefix that the line has, and the rest of the line."""
        if line.rank is not None:
            return self._writers.get(line.rank), line.text
        for end in reversed([0, *(found.end() for found in _PREFIX_END.finditer(line.text, 0, 120))]):
            if (writer := self._writers.get(line.text[:end].strip())) is not None:
                return writer, line.text[end:]
        return None, ""

    def see(self, line: LogLine) -> None:
        self._number, text = line.number, line.text
        if len(self._writers) > 100_000:
            self.finish()
        if (frame := _FRAME.search(text) or _RICH_FRAME.search(text)) is not None:
            self._add_frame(line, frame)
        elif found := _HEADER.search(text):
            self._begin(line, found)
        elif found := _SURVIVED.search(text):
            self._writer(line, found.start())[1].survives = True
        elif found := _SPAWNED.search(text):
            self._writer(line, found.start())[1].spawned_rank = int(found[1])
        elif found := _FATAL.search(text):
            prefix, writer = self._writer(line, found.start())
            self._finish(writer)
            writer.open = Traceback(line.number, line.rank, prefix, signal=_SIGNALS[found[1][:3]])
        else:
            continued, rest = self._continued(line)
            if continued is not None and rest.strip():
                self._go_on(continued, line, rest)

    def _begin(self, line: LogLine, header: re.Match[str]) -> None:
        prefix, writer = self._writer(line, header.start())
        if writer.open is not None and not writer.open.signal and line.rank is None and not writer.survives:
            writer.open.writers += 1
            return
        earlier = writer.closed if writer.chains or header[0].startswith("Original") else None
        writer.closed = None if earlier else writer.closed
        survives, rank = writer.survives or bool(earlier and earlier.survived), writer.spawned_rank
        self._finish(writer)
        rank = next((known for known in (line.rank, rank, earlier and earlier.rank) if isinstance(known, int)), None)
        writer.open = Traceback(earlier.number if earlier else line.number, rank, prefix, survived=survives)
        writer.open.earlier = earlier

    def _add_frame(self, line: LogLine, found: re.Match[str]) -> None:
        prefix, writer = self._writer(line, found.start())
        if writer.open is None:
            survives = writer.survives
            self._finish(writer)
            writer.open = Traceback(line.number, line.rank, prefix, survived=survives)
        frames, frame = writer.open.frames, PrintedFrame(found[1], int(found[2]), found[3])
        writer.indent = found.start() - len(line.text[: found.start()].rstrip())
        repeated = writer.open.writers > 1 and any(frame[:3] == known[:3] for known in frames)
        writer.wants_code = not repeated and not writer.open.signal
        if not repeated:
            frames[DEEPEST : DEEPEST + 1] = []
            frames.append(frame)

    def _go_on(self, writer: _Writer, line: LogLine, rest: str) -> None:
        text, traceback = rest.strip(), writer.open
        if traceback is None:
            self._after_exception(writer, text)
            return
        if traceback.signal:
            self._between_threads(writer, traceback, text)
            return
        indent, exception = len(rest) - len(rest.lstrip()), _EXCEPTION.match(text)
        # A class that is not named as exceptions are must at least look like a class, and stand to the left.
        is_unusual_name = exception and indent < writer.indent and re.search(r"\.|[a-z][A-Z]", exception[1])
        if exception and traceback.frames and (_USUAL_NAME.search(exception[2]) or is_unusual_name):
            traceback.type_name, traceback.message = exception[2], exception[3] or ""
            writer.open, writer.closed, writer.message_lines = None, traceback, 0
            if traceback.writers > 1:  # The others' exceptions are still to come.
                writer.open = Traceback(line.number, None, traceback.prefix, traceback.frames[:])
                writer.open.writers, writer.closed = traceback.writers - 1, None
                self._found(traceback)
        elif (code := _RICH_CODE.match(text)) or (writer.wants_code and indent >= writer.indent and text[0] != "│"):
            traceback.frames[-1] = traceback.frames[-1]._replace(text=code[1].lstrip("│ ") if code else text)
            writer.wants_code = False
        else:
            return
        self._last_line = writer.last_line = line.number

    def _after_exception(self, writer: _Writer, text: str) -> None:
        if (closed := writer.closed) is None:
            return
        if _CHAINED.match(text):
            writer.chains = True
        # With no rank before it, a later line can be anyone's.
        elif writer.message_lines < _MESSAGE_LINES and (closed.rank is not None or closed.message[-1:] in ":"):
            closed.message, writer.message_lines = f"{closed.message}\n{text}".strip(), writer.message_lines + 1

    def _between_threads(self, writer: _Writer, traceback: Traceback, text: str) -> None:
        """`faulthandler` lists every thread, and the current one is that which got the signal."""
        if text.startswith("Current thread"):
            traceback.frames.clear()
            traceback.message = text
        elif traceback.message and traceback.frames and text.startswith(("Thread 0x", "Extension modules")):
            self._finish(writer)
            writer.open = Traceback(traceback.number, None, traceback.prefix, signal=traceback.signal, survived=True)

    def _finish(self, writer: _Writer) -> None:
        if writer.closed is not None:
            self._found(writer.closed)
        if writer.open is not None and writer.open.signal:
            writer.open.frames.reverse()
            self._found(writer.open)
        writer.open = writer.closed = writer.spawned_rank = None
        writer.chains = writer.survives = writer.wants_code = False

    def finish(self) -> None:
        for writer in self._writers.values():
            self._finish(writer)
        self._writers.clear()

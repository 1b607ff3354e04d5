"""Picks from a log of any size the lines that can tell of a failure, and takes colours and progress bars off them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Final, NamedTuple

from zeroscope.trace.limits import TraceError

MOST_BYTES: Final = 16 * 2**30
MOST_LINES: Final = 2_000_000
"""Of those that are picked."""
_CHUNK: Final = 2**20
_END: Final = 2**17
_NOT_TEXT: Final = (
    ((b"\x1f\x8b", b"PK\x03\x04"), "it is compressed; unpack it, as with `zcat FILE | zeroscope explain -`"),
    (
        (b"\xff\xfe", b"\xfe\xff"),
        "it is not in UTF-8; convert it, as with `iconv -f utf-16 FILE | zeroscope explain -`",
    ),
)
_LONGEST: Final = 8_000
_LONGEST_HEADING: Final = 80
_COLOUR: Final = re.compile(r"(?:\x1b|\^\[|#033|\ufffd|\u241b)\[[0-9;?]{0,30}[A-Za-z]|[\0\ufeff]")
_PIECE: Final = re.compile(r"\r|(?=\[rank\d{1,6}\]:)")
"""Ranks that write at once run their lines together, and a progress bar ends in no line break."""
_RANK: Final = re.compile(r"\[rank(\d{1,6})\]: ?")
_TIME: Final = re.compile(r"\[?\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?:?[ \t]?")


class LogLine(NamedTuple):
    number: int
    rank: int | None
    """From the prefix that torch puts before a rank's fatal traceback and its C++ messages."""
    text: str
    """Without that prefix, and without a date and time."""
    before: str = ""
    """The text just above it, if that is short enough for a heading."""


def _pieces(number: int, raw: bytes, above: bytes) -> Iterator[LogLine]:
    pieces = _PIECE.split(_COLOUR.sub("", raw.decode(errors="replace")).rstrip())
    for piece in pieces:
        if prefix := _RANK.match(piece):
            yield LogLine(number, int(prefix[1]), piece[prefix.end() : _LONGEST])
        elif piece.strip() and (len(pieces) == 1 or len(piece) > 40 or not _RANK.match(pieces[-1])):
            heading = above.rstrip(b"`\r\n ").rpartition(b"\n")[2]
            before = heading.decode(errors="replace") if len(heading) < _LONGEST_HEADING else ""
            yield LogLine(number, None, _TIME.sub("", piece[:_LONGEST], count=1), before)


def _marked(chunk: bytes, markers: Sequence[bytes]) -> set[int]:
    """Where the lines that hold a marker start."""
    starts = set()
    for marker in markers:
        end = 0
        while (at := chunk.find(marker, end)) >= 0:
            starts.add(chunk.rfind(b"\n", 0, at) + 1)
            end = chunk.find(b"\n", at) + 1 or len(chunk)
    return starts


class LogFiles:
    """The logs of one job, read once, one after the other."""

    def __init__(self, files: Sequence[IO[bytes]]) -> None:
        self._files = files
        self.end = b""
        """The last part of what was read."""
        self.line_count = 0

    def _chunks(self) -> Iterator[bytes]:
        size = 0
        for file in self._files:
            while chunk := file.read(_CHUNK):
                chunk += file.readline(_CHUNK)
                if not size and (form := next((form for start, form in _NOT_TEXT if chunk.startswith(start)), "")):
                    raise TraceError(form)
                if (size := size + len(chunk)) > MOST_BYTES:
                    raise TraceError(f"it is past the limit of {MOST_BYTES // 2**30} GiB; give its end, with `tail`")
                self.end = (self.end + chunk[-_END:])[-_END:]
                yield chunk

    def picked_lines(self, markers: Sequence[bytes], wants_more: Callable[[], bool]) -> Iterator[LogLine]:
        """Each line with a marker, and those after it for as long as `wants_more()`."""
        number = picked = 0
        for chunk in self._chunks():
            at = 0
            for start in sorted(_marked(chunk, markers) | ({0} if wants_more() else set())):
                if start < at:
                    continue
                number, at = number + chunk.count(b"\n", at, start), start
                while at < len(chunk) and (at == start or wants_more()):
                    end = chunk.find(b"\n", at) + 1 or len(chunk)
                    number, picked = number + 1, picked + 1
                    if picked > MOST_LINES:
                        raise TraceError(
                            f"it has over {MOST_LINES:,} lines in and around errors; give its end, with `tail`"
                        )
                    yield from _pieces(number, chunk[at:end], chunk[max(at - 2 * _LONGEST_HEADING, 0) : at])
                    at = end
            number = self.line_count = number + chunk.count(b"\n", at)

"""How much a reader takes in before it refuses a file, and the error that it refuses with."""

from __future__ import annotations

from typing import Final

import numpy as np

TEXT_BYTES: Final = 256 * 2**20
"""Of a file's JSON or HTML, once unzipped; also of the definitions in one stream."""
VALUES: Final = 16_000_000
"""Objects, arrays and their members. Each costs far more memory than the bytes that spell it."""
NESTING: Final = 32
EVENTS: Final = 40_000_000
"""Over all ranks of a file."""
STREAM_EVENTS: Final = 400_000_000
"""In one rank's stream, which holds every step of a run and takes as much disk as memory."""
RANKS: Final = 65_536
STACK_FRAMES: Final = 10_000
DIMENSIONS: Final = 64

_PLAIN: Final = bytes(set(range(256)) - set(b'"[]{},'))
_CHUNK: Final = 2**22


class TraceError(ValueError):
    """A file or folder cannot be read or written as a trace. The message is one line that names the cause."""

    def __init__(self, message: str) -> None:
        # Messages quote file names and pieces of untrusted files, and end up in terminals.
        super().__init__("".join(char if char.isprintable() else ascii(char)[1:-1] for char in message[:2000]))


def check_json(text: bytes) -> None:
    """Refuse JSON that is too deep or has too many values, before a parser builds any of it."""
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _PLAIN)
    quoted = depth = values = 0
    for start in range(0, len(marks), _CHUNK):
        chunk = np.frombuffer(marks[start : start + _CHUNK], np.uint8)
        is_quote = chunk == ord('"')
        inside = np.logical_xor.accumulate(is_quote) ^ bool(quoted)
        quoted = int(inside[-1])
        chunk = chunk[~inside & ~is_quote]
        opens, closes = (chunk == ord("[")) | (chunk == ord("{")), (chunk == ord("]")) | (chunk == ord("}"))
        depths = depth + np.cumsum(opens.astype(np.int32) - closes, dtype=np.int64)
        values += len(chunk) - int(closes.sum())
        if depths.max(initial=0) > NESTING:
            raise TraceError(f"its JSON is nested deeper than the limit of {NESTING} levels")
        if values > VALUES:
            raise TraceError(f"it holds more than the limit of {VALUES:,} JSON values")
        depth = int(depths[-1]) if len(depths) else depth

"""The user's files under a fix: as they were read, as a trial runs them, and as they are written."""

from __future__ import annotations

import io
import os
import tokenize
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from importlib.util import decode_source
from pathlib import Path

from zeroscope.errors import LaunchError
from zeroscope.trace.file import write_atomically
from zeroscope.trace.hunks import split_lines


def is_cell(name: str) -> bool:
    return name.startswith("<cell ")


@dataclass(frozen=True)
class SourceFile:
    name: str
    path: str
    data: bytes

    @classmethod
    def read(cls, name: str, ran: str) -> SourceFile:
        """`ran` is the text that the ranks ran under that name."""
        try:
            file = cls(name, os.path.realpath(name), Path(name).read_bytes())
            if decode_source(file.data) == ran:
                return file
        except (OSError, SyntaxError, UnicodeError):
            pass
        raise LaunchError(f"{name} does not hold the code that ran")

    def encode(self, text: str) -> bytes:
        """In the file's encoding. Lines that stay keep their endings, and new ones get that of the first line."""
        encoding, _ = tokenize.detect_encoding(io.BytesIO(self.data).readline)
        raw = io.StringIO(self.data.decode(encoding), newline="").readlines()
        ending = raw[0][len(raw[0].rstrip("\r\n")) :] or "\n"
        new = split_lines(text)
        lines = [line.replace("\n", ending) for line in new]
        old = split_lines(decode_source(self.data))
        for start, new_start, size in SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks():
            lines[new_start : new_start + size] = raw[start : start + size]
        return "".join(lines).encode(encoding)


def write_all(texts: Mapping[SourceFile, str]) -> None:
    """All of the files, or none."""
    for file in texts:
        if not os.path.isfile(file.path) or Path(file.path).read_bytes() != file.data:
            raise LaunchError(f"{file.name} has changed since it was run, so nothing was written; run the fix again")
        if not os.access(file.path, os.W_OK):
            raise LaunchError(f"{file.name} is read-only, so nothing was written")
    written: list[SourceFile] = []
    try:
        for file, text in texts.items():
            write_atomically(Path(file.path), file.encode(text))
            written.append(file)
    except BaseException:
        for file in written:
            write_atomically(Path(file.path), file.data)
        raise

"""The user's files under a fix: as they were read, as a trial runs them, and as they are written."""

from __future__ import annotations

import contextlib
import io
import os
import re
import tokenize
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from importlib.util import decode_source
from itertools import islice
from pathlib import Path

from zeroscope.errors import LaunchError
from zeroscope.launch.program.targets import Program, Script
from zeroscope.origins import installed_in, is_installed, is_library_folder
from zeroscope.trace.file import write_atomically
from zeroscope.trace.hunks import split_lines

_MOST_FOLDERS = 2000
"""A working folder may be a home folder, or hold a data set."""


def is_cell(name: str) -> bool:
    return name.startswith("<cell ")


@dataclass(frozen=True)
class SourceFile:
    name: str
    path: str
    data: bytes

    @classmethod
    def read(cls, name: str, ran: str, program: Program) -> SourceFile:
        """`ran` is the text that the ranks ran under that name."""
        if is_installed(os.path.realpath(name), program.path if isinstance(program, Script) else None):
            raise LaunchError(f"{name} belongs to an installed library, which a patch never changes")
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


def _folders(top: str) -> Iterator[tuple[str, list[str]]]:
    """With their files, the nearest first, and without environments and installed packages."""
    pending = [top]
    for folder in pending:
        _, below, files = next(os.walk(folder), ("", [], []))
        if not is_library_folder(folder) and "pyvenv.cfg" not in files:
            yield folder, files
            names = (name for name in sorted(below) if name.isidentifier() and name not in installed_in(folder))
            pending += (path for name in names if not os.path.islink(path := os.path.join(folder, name)))


def users_modules(program: Program, ran: Collection[str]) -> dict[str, str]:
    """The text of each other file beside and below the program that may import one of the files that ran."""
    known = {os.path.realpath(name) for name in ran}
    paths = [Path(name) for name in ran if not is_cell(name)]
    words = {(path.parent if path.stem == "__init__" else path).resolve().stem for path in paths}
    imports = re.compile(rf"^\s*(?:from|import) .*\b(?:{'|'.join(map(re.escape, words))})\b", re.MULTILINE)
    tops = program.search_path() if isinstance(program, Script) else [os.getcwd()]
    found: dict[str, str] = {}
    if not words:
        return found
    for folder, files in islice(_folders(tops[0]), _MOST_FOLDERS):
        for path in (os.path.join(folder, name) for name in files if name.endswith(".py")):
            with contextlib.suppress(OSError, SyntaxError, UnicodeError):
                text = decode_source(Path(path).read_bytes())
                if os.path.realpath(path) not in known and imports.search(text):
                    found[os.path.relpath(path)] = text
    return found

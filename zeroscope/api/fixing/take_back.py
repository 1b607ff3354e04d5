"""What a report asks of the kernel about the files of a patch, once that may have been written."""

from __future__ import annotations

import base64
import os
from importlib.util import decode_source
from pathlib import Path

import msgspec

from zeroscope.api.fixing.sources import SourceFile, write_all
from zeroscope.errors import LaunchError


class _Source(msgspec.Struct):
    file: str
    before: str
    after: str


def _sources(encoded: str) -> list[_Source]:
    return msgspec.json.decode(base64.b64decode(encoded), type=list[_Source])


def _if_patched(source: _Source) -> SourceFile | None:
    try:
        data = Path(source.file).read_bytes()
        is_patched = decode_source(data) == source.after
    except (OSError, SyntaxError, UnicodeError):
        return None
    return SourceFile(source.file, os.path.realpath(source.file), data) if is_patched else None


def are_written(encoded: str) -> str:
    """For `labextension/src/lab/fixes.ts`, which gives the files with their two texts as base64 of JSON."""
    return "yes" if all(map(_if_patched, _sources(encoded))) else "no"


def take_back(encoded: str) -> str:
    """Restore all of the files, or none."""
    texts = {}
    for source in _sources(encoded):
        if (file := _if_patched(source)) is None:
            raise LaunchError(f"{source.file} has changed since the patch was written")
        texts[file] = source.before
    write_all(texts)
    return ""

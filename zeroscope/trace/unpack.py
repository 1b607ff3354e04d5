"""Finds a trace's JSON inside what a user hands over: gzip, zip, a shared page, any Unicode encoding."""

from __future__ import annotations

import base64
import binascii
import gzip
import io
import json
import re
import zipfile
import zlib
from typing import IO, Final

from zeroscope.trace import limits
from zeroscope.trace.limits import TraceError

_LAYERS: Final = 4
"""A zip of a page with a gzipped trace inside has three."""
_SCRIPT: Final = re.compile(rb"""<script\b([^<>]{0,200}\bid=["']?zeroscope-trace\b[^<>]{0,200})>""", re.IGNORECASE)


def read_bounded(file: IO[bytes] | gzip.GzipFile) -> bytes:
    pieces, size = [], 0
    while piece := file.read(2**22):
        size += len(piece)
        if size > limits.TEXT_BYTES:
            raise TraceError(f"it is larger than the limit of {limits.TEXT_BYTES // 2**20} MiB, unzipped")
        pieces.append(piece)
    return b"".join(pieces)


def _gunzip(data: bytes) -> bytes:
    try:
        return read_bounded(gzip.GzipFile(fileobj=io.BytesIO(data)))
    except EOFError:
        raise TraceError("its gzip data is cut short; copy or download it again") from None
    except (OSError, zlib.error) as error:
        raise TraceError(f"its gzip data is damaged ({error})") from None


def _unzip(data: bytes) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = [
                entry for entry in archive.infolist() if not entry.is_dir() and "__MACOSX/" not in entry.filename
            ]
            if len(members) != 1:
                raise TraceError(f"it is a zip archive of {len(members)} files; unpack it and name the trace")
            # zipfile inflates bzip2 and LZMA with no bound on the memory that one read takes.
            if members[0].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise TraceError("it is a zip archive with an unusual compression; unpack it and name the trace")
            with archive.open(members[0]) as member:
                return read_bounded(member)
    except TraceError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, OverflowError) as error:
        raise TraceError(f"it is a zip archive that cannot be unpacked ({error})") from None


def _from_page(page: bytes) -> bytes:
    found = _SCRIPT.search(page)
    if found is None:
        raise TraceError("it is an HTML or XML page with no zeroscope trace inside")
    end = page.find(b"</", found.end())
    if end < 0:
        raise TraceError("the page is cut short; copy or download it again")
    body = page[found.end() : end]
    if b"gzip+base64" not in found[1]:
        return page[found.end() : page.find(b"</script", end)]
    try:
        return base64.b64decode(body)
    except binascii.Error as error:
        raise TraceError(f"the trace inside the page is damaged ({error})") from None


def _as_utf8(data: bytes) -> bytes:
    if (encoding := json.detect_encoding(data)) == "utf-8":
        return data
    try:
        return data.decode(encoding).encode()
    except UnicodeError:
        raise TraceError(f"it starts as {encoding.upper().removesuffix('-SIG')} text but is not") from None


def unwrap(data: bytes) -> bytes:
    """The UTF-8 text of the JSON object in `data`."""
    for _ in range(_LAYERS + 1):
        if data.startswith(b"\x1f\x8b"):
            data = _gunzip(data)
        elif data.startswith(b"PK\x03\x04"):
            data = _unzip(data)
        else:
            data = _as_utf8(data).lstrip()
            if data.startswith(b"```"):  # Copied from an issue, fence and all.
                data = data.partition(b"\n")[2].strip().removesuffix(b"```")
            if not data:
                raise TraceError("it is empty")
            if data.startswith(b"{"):
                return data
            if not data.startswith(b"<"):
                raise TraceError(f"it is not a zeroscope trace: it starts with {repr(data[:16])[1:]}")
            data = _from_page(data)
    raise TraceError(f"it is packed in more than {_LAYERS} layers")

"""Trace files: written whole or not at all, and known by their content when read."""

from __future__ import annotations

import gzip
import os
import secrets
import stat
from pathlib import Path

import msgspec

from zeroscope.trace import checks, limits, unpack
from zeroscope.trace.document import FORMAT, VERSION, Document, from_document, to_document
from zeroscope.trace.limits import TraceError
from zeroscope.trace.run import Run
from zeroscope.trace.verdict import Verdict

__all__ = ["TraceError", "decode", "encode", "load", "save", "write_atomically"]


class _Label(msgspec.Struct):
    """What any version's file starts with."""

    format: object = None
    version: object = None


def encode(run: Run, verdict: Verdict) -> bytes:
    return msgspec.json.encode(to_document(run, verdict))


def _check_label(text: bytes) -> None:
    try:
        label = msgspec.json.decode(text, type=_Label)
    except (msgspec.MsgspecError, UnicodeError) as error:
        if FORMAT.encode() not in text:
            raise TraceError("it is not a zeroscope trace, nor valid JSON") from None
        if "truncated" in str(error):
            raise TraceError("it is cut short; copy or download it again") from None
        raise TraceError(f"it is damaged: {error}") from None
    if label.format != FORMAT:
        raise TraceError(f'it is JSON, but not a zeroscope trace: it has no "format": "{FORMAT}"')
    if not isinstance(label.version, int | float) or label.version < 1:
        raise TraceError("it is damaged: its format version is not a number from 1")
    if label.version > VERSION:
        raise TraceError(
            f"it has format version {label.version}, and this zeroscope reads up to {VERSION}; upgrade zeroscope"
        )


def decode(data: bytes) -> tuple[Run, Verdict]:
    """The run and the stored verdict in a file's bytes, with every index checked."""
    text = unpack.unwrap(data)
    limits.check_json(text)
    _check_label(text)
    try:
        # Not strict, because some tools that reformat JSON write 3 as 3.0.
        document = msgspec.json.decode(text, type=Document, strict=False)
        run = from_document(document)
        checks.check_run(run)
        checks.check_verdict(run, document.verdict)
    except (msgspec.MsgspecError, UnicodeError, TraceError) as error:
        raise TraceError(f"it is damaged: {error}") from None
    return run, document.verdict


def load(path: Path) -> tuple[Run, Verdict]:
    try:
        with path.open("rb") as file:
            return decode(unpack.read_bounded(file))
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror or error}") from None
    except TraceError as error:
        raise TraceError(f"cannot read {path}: {error}") from None


def _replace(path: Path, data: bytes, mode: int | None) -> None:
    draft = path.with_name(f".zeroscope-{secrets.token_hex(6)}.part")
    try:
        with draft.open("xb") as file:
            if mode is not None:
                os.fchmod(file.fileno(), stat.S_IMODE(mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, whatever happens to this process or the disk."""
    try:
        mode = path.stat().st_mode if path.exists() else None
        if mode is None or stat.S_ISREG(mode):
            path.parent.mkdir(parents=True, exist_ok=True)
            _replace(path.resolve(), data, mode)
        else:  # A pipe or a device such as /dev/stdout must be written to, never replaced.
            path.write_bytes(data)
    except OSError as error:
        raise TraceError(f"cannot write {path}: {error.strerror or error}") from None


def save(path: Path, run: Run, verdict: Verdict) -> None:
    """Write a run as it is, gzipped when the name ends in `.gz`."""
    data = encode(run, verdict)
    try:
        if len(data) > limits.TEXT_BYTES or sum(len(rank.rows) for rank in run.ranks) > limits.EVENTS:
            raise TraceError(f"it is past the limit of {limits.EVENTS:,} events or {limits.TEXT_BYTES // 2**20} MiB")
        limits.check_json(data)
    except TraceError as error:
        raise TraceError(f"cannot write {path}, as no reader would take it: {error}") from None
    write_atomically(path, gzip.compress(data, 6, mtime=0) if path.suffix == ".gz" else data)

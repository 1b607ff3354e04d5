"""The lines of text in a rank's stream, which define what its events refer to."""

from __future__ import annotations

import json
import operator
from typing import TypeVar

import msgspec
from msgspec import structs

from zeroscope.privacy.host_identity import Identity, environment_secrets, hide, hide_within, identity
from zeroscope.trace.catalog import Frame, Group, Model, Module, Parameter, Record, Shard, Stack
from zeroscope.trace.events import AnyDetail, Blind, Engine, Raised
from zeroscope.trace.run import About, Catalog, Exit

T = TypeVar("T")


class Header(Record, frozen=True):
    version: int
    rank: int
    about: About
    clock_offset: int
    """Add this to the rank's monotonic nanoseconds for nanoseconds since 1970."""
    clock: str = ""
    """Equal for ranks that share a clock."""
    machine: Identity | None = None
    """The names to hide when the stream is read elsewhere. The writer fills it in."""


class StandIn(Record, frozen=True):
    """Something that a CPU rank did in another way than the program asked for."""

    what: str
    """Its name in the report's list. Empty for a sentence that holds only while CUDA is not emulated."""
    alone: str = ""
    """A sentence for it, in a run that emulates no CUDA. Empty for a part of that emulation."""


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
    stand_in: StandIn | None = None
    meeting: str | None = None
    """A random word that the ranks of a recorded run agreed on."""
    exit: Exit | None = None
    """A recorded rank's own word on how it is about to exit."""


class _Edition(Record, frozen=True):
    version: int


class _Opening(Record, frozen=True):
    """What the first line of any version's stream holds."""

    header: _Edition


def _without_secrets(line: Definition) -> Definition:
    """A stream may be read on a machine that cannot know this one's secrets, so they never enter it."""
    if line.header is not None:
        about = structs.replace(line.header.about, command=hide(line.header.about.command, environment_secrets()))
        return Definition(header=structs.replace(line.header, about=about, machine=line.header.machine or identity()))
    if line.source is not None:
        return Definition(source=(line.source[0], hide(line.source[1], environment_secrets())))
    if line.frame is not None and line.frame.user and ('"' in line.frame.text or "'" in line.frame.text):
        frame, secrets = line.frame, environment_secrets()
        start, end = (len(hide(frame.text[:column], secrets)) for column in (frame.column, frame.end_column))
        return Definition(frame=structs.replace(frame, text=hide(frame.text, secrets), column=start, end_column=end))
    if isinstance(line.detail, Raised):
        return Definition(detail=structs.replace(line.detail, message=hide(line.detail.message, environment_secrets())))
    if isinstance(line.detail, Blind):
        what, command = (hide(text, environment_secrets()) for text in (line.detail.what, line.detail.command))
        return Definition(detail=structs.replace(line.detail, what=what, command=command))
    if line.remark is not None:
        return Definition(remark=hide(line.remark, environment_secrets()))
    if isinstance(line.detail, Engine):
        config = hide_within(json.loads(line.detail.config), environment_secrets())
        return Definition(detail=structs.replace(line.detail, config=json.dumps(config)))
    return line


def _builtin(value: object) -> object:
    """Programs pass NumPy's and torch's scalars for ranks and sizes, and subclasses of `str` for names."""
    return str.__str__(value) if isinstance(value, str) else operator.index(value)  # type: ignore[arg-type]


def checked(line: Definition) -> Definition:
    """The line in the types that a reader expects. It raises for one that no reader would take."""
    if line.stack is not None or line.frame is not None:
        return line  # These hold nothing that the program has passed.
    return msgspec.convert(msgspec.to_builtins(line, enc_hook=_builtin), Definition, strict=False)


def _json(value: object) -> bytes:
    """A file name or a message can hold bytes that are not UTF-8. Each becomes `?`."""
    return json.dumps(msgspec.to_builtins(value), ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def as_utf8(value: object, kind: type[T]) -> T:
    """A copy that any format can store."""
    return msgspec.json.decode(_json(value), type=kind)


def encode(line: Definition) -> bytes:
    line = _without_secrets(line)
    try:
        return msgspec.json.encode(line)
    except UnicodeEncodeError:
        return _json(line)


def version_of(first_line: bytes) -> int:
    return msgspec.json.decode(first_line, type=_Opening).header.version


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

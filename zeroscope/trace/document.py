"""A run and its verdict as one JSON document: what a trace file holds and the viewer is handed."""

from __future__ import annotations

import base64
import zlib
from typing import Final

import numpy as np

from zeroscope.trace import limits
from zeroscope.trace.catalog import Frame, Group, Model, Module, Parameter, Record, Shard, Stack
from zeroscope.trace.events import AnyDetail
from zeroscope.trace.limits import TraceError
from zeroscope.trace.run import FORMAT_VERSION, ROW, About, Catalog, Exit, Line, Rank, Rows, Run
from zeroscope.trace.verdict import Verdict

FORMAT: Final = "zeroscope-trace"
VERSION: Final = FORMAT_VERSION


class Columns(Record, frozen=True):
    """A rank's events. Each column is base64 of zlib of `count` little-endian integers."""

    count: int
    time: str
    """64 bits: microseconds since the event before."""
    subject: str
    """32 bits, like the rest."""
    detail: str
    stack: str
    kind: str


class StoredRank(Record, frozen=True):
    rank: int
    events: Columns
    shards: tuple[Shard, ...] = ()
    exit: Exit | None = None
    fault: tuple[Frame, ...] = ()


class Document(Record, frozen=True):
    format: str
    version: int
    about: About
    verdict: Verdict
    models: list[Model]
    modules: list[Module]
    parameters: list[Parameter]
    groups: list[Group]
    frames: list[Frame]
    stacks: list[Stack]
    details: list[AnyDetail]
    sources: dict[str, str]
    output: tuple[Line, ...]
    ranks: list[StoredRank]


_COLUMNS: Final = ("time", "subject", "detail", "stack", "kind")


def _pack(rows: Rows) -> Columns:
    columns = [np.diff(rows[name], prepend=0) if name == "time" else rows[name] for name in _COLUMNS]
    return Columns(len(rows), *(base64.b64encode(zlib.compress(column.tobytes(), 1)).decode() for column in columns))


def _inflate(text: str, size: int) -> bytes:
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(base64.b64decode(text), size + 1)
    except (ValueError, zlib.error) as error:
        raise TraceError(f"a column of events cannot be unpacked ({error})") from None
    if len(data) != size or not inflater.eof:
        raise TraceError("a column of events is not as long as its count says")
    return data


def _unpack(columns: Columns) -> Rows:
    rows = np.empty(columns.count, ROW)
    for name in _COLUMNS:
        column = np.frombuffer(_inflate(getattr(columns, name), columns.count * ROW[name].itemsize), ROW[name])
        rows[name] = np.cumsum(column) if name == "time" else column
    return rows


def to_document(run: Run, verdict: Verdict) -> Document:
    tables = run.catalog
    ranks = [StoredRank(rank.rank, _pack(rank.rows), rank.shards, rank.exit, rank.fault) for rank in run.ranks]
    return Document(
        FORMAT, VERSION, run.about, verdict, tables.models, tables.modules, tables.parameters, tables.groups,
        tables.frames, tables.stacks, tables.details, tables.sources, run.output, ranks,
    )  # fmt: skip


def from_document(stored: Document) -> Run:
    counts = [rank.events.count for rank in stored.ranks]
    if min(counts, default=0) < 0 or sum(counts) > limits.EVENTS:
        raise TraceError(f"its count of events is not within the limit of {limits.EVENTS:,}")
    catalog = Catalog(
        stored.frames, stored.stacks, stored.details, stored.models, stored.modules, stored.parameters,
        stored.groups, stored.sources,
    )  # fmt: skip
    ranks = [Rank(rank.rank, _unpack(rank.events), rank.shards, rank.exit, rank.fault) for rank in stored.ranks]
    return Run(stored.about, catalog, ranks, stored.output, stored.version)

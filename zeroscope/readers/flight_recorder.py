"""Reads the dumps of PyTorch's flight recorder, one for each rank. They are pickles, of which only plain data loads."""

from __future__ import annotations

import gc
import json
import math
import multiprocessing
import os
import pickle
import re
import resource
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, Final, NamedTuple, NoReturn

import numpy as np
import psutil
from msgspec import structs

from zeroscope.readers.builder import RunBuilder, record_command
from zeroscope.readers.frames import DEEPEST, PrintedFrame, frames_of
from zeroscope.readers.operations import collective_of
from zeroscope.trace import limits
from zeroscope.trace.catalog import GroupId
from zeroscope.trace.events import Collective, Kind, Stall
from zeroscope.trace.limits import TraceError
from zeroscope.trace.outside import Outside, Source
from zeroscope.trace.run import ROW, About, Rows, Run

MOST_BYTES: Final = 256 * 2**20
"""Of one dump."""
MOST_ENTRIES: Final = 20_000_000
"""Over all dumps."""
_LOADING_MEMORY: Final = 4 * 2**30
_RANK: Final = re.compile(r"(\d{1,6})(?:\.(?:json|pkl|pickle))?$")
_DEFAULT_GROUP: Final = "default_pg"
_DTYPES: Final = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32"}
_DTYPES.update(byte="uint8", char="int8", short="int16")
_ITEM_SIZE: Final = re.compile(r"\d+")


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise TraceError(f"it names {module}.{name}, and a dump holds plain data only. Nothing in it was run")


class _Call(NamedTuple):
    group: str
    operation: str
    numel: int
    dtype: str


class _Dump(NamedTuple):
    rows: Rows
    """Its collectives, with indexes into the two lists below, and nanoseconds since 1970."""
    calls: list[_Call]
    stacks: list[tuple[PrintedFrame, ...]]
    waits: int | None
    """The row of the oldest collective that had not ended."""
    members: dict[str, str]
    """Each group's ranks, as JSON."""
    default_group: str
    has_transfers: bool


def is_dump(path: Path) -> bool:
    if not _RANK.search(path.name) or path.name.startswith(".") or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(24)
    return bool(re.match(rb'\x80[\x02-\x05]|\{\s*"(?:comm_lib_version|entries|nccl_|version|pg_)', start))


def _call(entry: dict[str, Any]) -> _Call:
    dtype = str(next(iter(entry.get("input_dtypes") or ()), "")).lower()[:40]
    numel = sum(math.prod(map(int, size[: limits.DIMENSIONS])) for size in entry["input_sizes"])
    name = str(entry["profiling_name"]).rpartition(":")[2].partition(" ")[0]
    return _Call(str(entry["process_group"][0])[:200], name[:80], numel, _DTYPES.get(dtype, dtype))


def _parse(dump: dict[str, Any]) -> _Dump:
    calls: dict[_Call, int] = {}
    stacks: dict[tuple[PrintedFrame, ...], int] = {}
    known_calls: dict[tuple[object, ...], int] = {}
    known_stacks: dict[tuple[int, ...], int] = {}
    rows: list[tuple[int, ...]] = []
    waits, default_group, entries = None, "", dump.get("entries", [])
    for entry in entries:
        name = entry["profiling_name"]
        if entry.get("is_p2p") or name.endswith(":coalesced"):
            continue
        key = (name, *entry["process_group"], *entry.get("input_dtypes", ()), *map(tuple, entry["input_sizes"]))
        if key not in known_calls:
            known_calls[key] = calls.setdefault(_call(entry), len(calls))
            if _DEFAULT_GROUP in entry["process_group"][1:]:
                default_group = str(entry["process_group"][0])
        frames = entry.get("frames", ())
        if (places := tuple(map(id, frames))) not in known_stacks:  # Torch writes each distinct frame once.
            stack = tuple(
                PrintedFrame(str(at["filename"]), int(at["line"]), str(at["name"])) for at in frames[DEEPEST::-1]
            )
            known_stacks[places] = stacks.setdefault(stack, len(stacks))
        # Gloo never marks an entry as completed, and retires it when it has ended in any way.
        ended = entry["retired"] if name.startswith("gloo") else entry["state"] == "completed"
        waits = len(rows) if waits is None and not ended else waits
        number = entry["collective_seq_id" if "collective_seq_id" in entry else "seq_id"]
        rows.append((entry["time_created_ns"], number, known_calls[key], known_stacks[places], Kind.COLLECTIVE))
    members = {str(name): str(group["ranks"]) for name, group in dump.get("pg_config", {}).items()}
    has_transfers = len(rows) < len(entries)
    return _Dump(np.array(rows, ROW), list(calls), list(stacks), waits, members, default_group, has_transfers)


def _read(path: Path) -> _Dump:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise TraceError(f"it is larger than the limit of {MOST_BYTES // 2**20} MiB for a dump")
        with path.open("rb") as file:
            dump = json.load(file) if file.peek(1).startswith(b"{") else _PlainData(file).load()
        if not isinstance(dump, dict) or "version" not in dump:
            raise TraceError("it is not a dump of the flight recorder")
        return _parse(dump)
    except TraceError as error:
        raise TraceError(f"cannot read {path}: {error}") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise TraceError(f"cannot read {path}: it is cut short or damaged ({type(error).__name__})") from None


def _prepare_worker() -> None:
    gc.disable()  # It would walk each dump many times as it grows.
    wanted, (_, hard) = psutil.Process().memory_info().vms + _LOADING_MEMORY, resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard))


def _read_all(paths: Sequence[Path]) -> Iterator[_Dump]:
    """In other processes, as a few damaged bytes can make the unpickler ask for any amount of memory."""
    workers = min(len(paths), os.cpu_count() or 1, 8)
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _prepare_worker)
    try:
        yield from pool.map(_read, paths, chunksize=4)
    except BrokenProcessPool:
        raise TraceError(f"cannot read the dumps in {paths[0].parent}: one of them is damaged") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _by_rank(paths: Sequence[Path]) -> dict[int, Path]:
    found: dict[int, Path] = {}
    for path in paths:
        rank = int(_RANK.findall(path.name)[0])
        if rank >= limits.RANKS:
            raise TraceError(f"cannot read {path}: its name must end in its rank, which is below {limits.RANKS:,}")
        if found.setdefault(rank, path) != path:
            raise TraceError(f"{found[rank]} and {path} are both dumps of rank {rank}; give the dumps of one job")
    return dict(sorted(found.items()))


def _listed_ranks(text: str) -> tuple[int, ...]:
    ranks = tuple(map(int, re.findall(r"\d{1,9}", text)))
    if max(ranks, default=0) >= limits.RANKS:
        raise TraceError(f"a dump names a rank past the limit of {limits.RANKS:,}")
    return ranks


class _Job:
    def __init__(self, dumps: dict[int, _Dump]) -> None:
        self.builder = RunBuilder()
        self._dumps = dumps
        self._listed = {text: _listed_ranks(text) for dump in dumps.values() for text in dump.members.values()}
        self.world_size = 1 + max(*dumps, *(max(ranks, default=0) for ranks in self._listed.values()), 0)
        self.started = min((int(dump.rows["time"].min()) for dump in dumps.values() if len(dump.rows)), default=0)
        self._issuers: dict[str, set[int]] = {}
        for rank, dump in dumps.items():
            for name in {call.group for call in dump.calls}:
                self._issuers.setdefault(name, set()).add(rank)
        self._groups: dict[tuple[str, str], GroupId] = {}
        self._stacks: dict[tuple[PrintedFrame, ...], int] = {}

    def _group(self, dump: _Dump, name: str) -> GroupId:
        """Gloo's dumps list no members. A group then has the ranks that issued something in it."""
        key = (name, dump.members.get(name, ""))
        if key not in self._groups:
            guessed = range(self.world_size) if name == dump.default_group else self._issuers[name]
            if not self._listed.get(key[1]) and name != dump.default_group:
                self.builder.not_seen("the members of some groups, so a rank that never used its group is missed")
            self._groups[key] = self.builder.group(name, self._listed.get(key[1]) or guessed)
        return self._groups[key]

    def _detail(self, dump: _Dump, call: _Call) -> int:
        collective = collective_of(self._group(dump, call.group), call.operation, call.numel, call.dtype)
        bits = _ITEM_SIZE.search(call.dtype)
        size = max(collective.numel, 0) * (int(bits[0]) // 8 if bits else 1)
        return self.builder.detail(structs.replace(collective, nbytes=size))

    def _stack(self, printed: tuple[PrintedFrame, ...]) -> int:
        if printed not in self._stacks:
            self._stacks[printed] = self.builder.stack(frames_of(printed))
        return self._stacks[printed]

    def add_collectives(self) -> None:
        for rank, dump in self._dumps.items():
            rows = self.builder.rows[rank] = dump.rows
            rows["detail"] = np.array([self._detail(dump, call) for call in dump.calls], np.int32)[rows["detail"]]
            rows["stack"] = np.array(list(map(self._stack, dump.stacks)), np.int32)[rows["stack"]]
            rows["time"] = np.maximum.accumulate((rows["time"] - self.started) // 1000)
            if dump.has_transfers:
                self.builder.not_seen("sends and receives, which were not matched")

    def add_waits(self) -> None:
        """A rank waits in its oldest collective that had not ended, or that a member with a dump has not issued."""
        details = self.builder.catalog.details
        group_of = np.array([detail.group if isinstance(detail, Collective) else -1 for detail in details], np.int32)
        reached: dict[int, list[int]] = {}
        for rows in self.builder.rows.values():
            groups = group_of[rows["detail"]]
            for group in np.unique(groups).tolist():
                reached.setdefault(group, []).append(int(rows["subject"][groups == group].max()))
        common = np.array([min(reached[group]) for group in range(len(reached))], np.int32)
        for rank, dump in self._dumps.items():
            rows = self.builder.rows[rank]
            ahead = np.flatnonzero(rows["subject"] > common[group_of[rows["detail"]]])[:1].tolist()
            if waits := [*ahead, *([] if dump.waits is None else [dump.waits])]:
                wait = rows[[min(waits)]]
                wait["kind"], wait["time"] = Kind.WAIT, rows["time"][-1]
                self.builder.rows[rank] = np.append(rows, wait)
                self.builder.add(rank, Kind.FACT, Stall(), self.builder.catalog.stack(int(wait["stack"][0])))


def read_dumps(paths: Sequence[Path]) -> Run:
    files, dumps, entries = _by_rank(paths), {}, 0
    stacks: dict[tuple[PrintedFrame, ...], tuple[PrintedFrame, ...]] = {}
    texts: dict[str, str] = {}
    for rank, dump in zip(files, _read_all(list(files.values())), strict=True):
        if (entries := entries + len(dump.rows)) > MOST_ENTRIES:
            raise TraceError(f"the dumps hold more than the limit of {MOST_ENTRIES:,} collectives")
        dump.stacks[:] = [stacks.setdefault(stack, stack) for stack in dump.stacks]  # Ranks share one copy.
        dump.members.update({name: texts.setdefault(text, text) for name, text in dump.members.items()})
        dumps[rank] = dump
    if not entries:
        raise TraceError(
            f"the dumps in {paths[0].parent} hold no collective. Start the job with TORCH_FR_BUFFER_SIZE=2000"
        )
    job = _Job(dumps)
    job.add_collectives()
    job.add_waits()
    catalog = job.builder.catalog
    return job.builder.run(
        About(
            "flight-recorder",
            job.world_size,
            command=record_command(map(catalog.stack, range(len(catalog.stacks)))),
            device="",
            started=job.started / 1e9,
            seconds=max(int(rows["time"].max(initial=0)) for rows in job.builder.rows.values()) / 1e6,
            outside=Outside(Source.FLIGHT_RECORDER),
        )
    )

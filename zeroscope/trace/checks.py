"""Checks every index in a run that came from a file, so that later layers can trust them."""

from __future__ import annotations

import math
import typing
from collections.abc import Iterable, Sized
from functools import cache
from typing import Final

import msgspec
import numpy as np

from zeroscope.trace import events, limits
from zeroscope.trace.catalog import FrameId, GroupId, ModelId, ModuleId, ParameterId, Record, Shape, StackId
from zeroscope.trace.events import Kind
from zeroscope.trace.limits import TraceError
from zeroscope.trace.run import About, Catalog, Rows, Run
from zeroscope.trace.verdict import Verdict

ID_TYPES: Final = (FrameId, StackId, ModelId, ModuleId, ParameterId, GroupId)
_NOUNS: Final = dict(zip(ID_TYPES, ("frame", "stack", "model", "module", "weight", "group"), strict=True))
_DETAIL_KINDS: Final[dict[type, tuple[Kind, ...]]] = {
    events.Change: (Kind.STATE,),
    events.Call: (Kind.ENTER, Kind.EXIT),
    events.PhaseChange: (Kind.PHASE,),
    events.Collective: (Kind.COLLECTIVE, Kind.WAIT, Kind.DONE),
    events.Use: (Kind.USE,),
}
_ABOUT_A_WEIGHT: Final = (events.Change, events.Use, events.WriteFate, events.Replica, events.BeforeSharding)
_LARGEST: Final = 2**63 - 1


@cache
def id_fields(record: type[Record]) -> tuple[tuple[str, object, bool], ...]:
    """The fields of a record that hold ids: the name, the type of id, and whether it is a tuple."""
    found = []
    for name, hint in typing.get_type_hints(record).items():
        many = typing.get_origin(hint) is tuple
        element = typing.get_args(hint)[0] if many else hint
        if element in ID_TYPES:
            found.append((name, element, many))
    return tuple(found)


@cache
def _fields_of_type(record: type[Record], wanted: object) -> tuple[str, ...]:
    return tuple(name for name, hint in typing.get_type_hints(record).items() if hint == wanted)


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise TraceError(complaint)


def _check_shape(shape: Shape) -> None:
    fits = len(shape) <= limits.DIMENSIONS and all(-1 <= size <= _LARGEST for size in shape)
    _require(fits and math.prod(shape) <= _LARGEST, "a shape is impossible")


def check_records(catalog: Catalog, records: Iterable[Record]) -> None:
    """Ids point into the tables, and numbers fit 64 bits. -1 stands for none, where none can be meant."""
    tables: list[Sized] = [
        catalog.frames,
        catalog.stacks,
        catalog.models,
        catalog.modules,
        catalog.parameters,
        catalog.groups,
    ]
    sizes: dict[object, int] = {id_type: len(table) for id_type, table in zip(ID_TYPES, tables, strict=True)}
    for record in records:
        kind = type(record)
        for name, id_type, many in id_fields(kind):
            value = getattr(record, name)
            lowest = 0 if many or id_type in (ModelId, GroupId) else -1
            numbers = value if many else (value,)
            for number in numbers:
                if not lowest <= number < sizes[id_type]:
                    noun = _NOUNS[id_type]  # type: ignore[index]
                    raise TraceError(f"{kind.__name__}.{name} refers to {noun} {number}, which does not exist")
        for name in _fields_of_type(kind, int):
            if abs(getattr(record, name)) > _LARGEST:
                raise TraceError(f"{kind.__name__}.{name} does not fit 64 bits")
        for name in _fields_of_type(kind, Shape):
            if name not in ("ranks", "reaches"):  # numbers of ranks and of lines
                _check_shape(getattr(record, name))
        for name in _fields_of_type(kind, tuple[Shape, ...]):
            for shape in getattr(record, name):
                _check_shape(shape)


def _check_config(config: str) -> None:
    text = config.encode(errors="replace")
    limits.check_json(text)
    try:
        msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except msgspec.MsgspecError:
        raise TraceError("an engine's configuration is not a JSON object") from None


def check_catalog(catalog: Catalog) -> None:
    for table in (catalog.frames, catalog.stacks, catalog.modules, catalog.parameters, catalog.details):
        check_records(catalog, table)
    depths: list[int] = []
    for number, stack in enumerate(catalog.stacks):
        _require(stack.parent < number, "a stack continues one that comes after it")
        depths.append(max(len(stack.frames), 1) + (depths[stack.parent] if stack.parent >= 0 else 0))
    _require(max(depths, default=0) <= limits.STACK_FRAMES, f"a stack has over {limits.STACK_FRAMES:,} frames")
    for group in catalog.groups:
        _require(
            0 <= min(group.ranks, default=0) <= max(group.ranks, default=0) < limits.RANKS,
            "a group has an impossible rank",
        )
    for weight in catalog.parameters:
        _require(weight.shards >= 1 and weight.itemsize >= 0, "a weight has an impossible size or number of shards")
    for detail in catalog.details:
        if isinstance(detail, events.Engine):
            _check_config(detail.config)
        elif isinstance(detail, events.Footprint | events.Peak):
            samples = detail.samples if isinstance(detail, events.Footprint) else (detail.sample,)
            for sample in samples:
                sizes = (*msgspec.structs.astuple(sample.device), *msgspec.structs.astuple(sample.host))
                fits = all(0 <= size <= _LARGEST for size in (sample.time, sample.in_layers, *sizes))
                _require(fits, "a sample of memory is impossible")
            if isinstance(detail, events.Footprint) and detail.reserved is not None:
                fits = all(0 <= size <= _LARGEST for size in msgspec.structs.astuple(detail.reserved))
                _require(fits, "a sample of memory is impossible")


def _within(column: np.ndarray[typing.Any, typing.Any], lowest: int, end: int) -> bool:
    return not len(column) or bool(column.min() >= lowest and column.max() < end)


class RowChecker:
    """Each event's kind, detail and subject agree, and point into a catalog."""

    def __init__(self, catalog: Catalog) -> None:
        self._stacks = len(catalog.stacks)
        masks, lowest, ends = [], [], []
        for detail in catalog.details:
            kinds = _DETAIL_KINDS.get(type(detail), (Kind.FACT,))
            masks.append(sum(1 << kind for kind in kinds))
            if kinds[0] in events.PARAMETER_KINDS:
                lowest.append(0 if isinstance(detail, _ABOUT_A_WEIGHT) else -1)
                ends.append(len(catalog.parameters))
            else:
                lowest.append(0)
                ends.append(len(catalog.modules) if kinds[0] in events.MODULE_KINDS else 2**31 - 1)
        self._masks, self._lowest, self._ends = (np.array(column, np.int32) for column in (masks, lowest, ends))

    def check(self, rows: Rows) -> None:
        for start in range(0, len(rows), 2**16):
            batch = rows[start : start + 2**16]
            kind, detail, subject = (np.ascontiguousarray(batch[name]) for name in ("kind", "detail", "subject"))
            _require(_within(kind, 1, len(Kind) + 1), "an event is of an unknown kind")
            _require(_within(detail, 0, len(self._masks)), "an event refers to a detail that does not exist")
            _require(_within(batch["stack"], -1, self._stacks), "an event refers to a stack that does not exist")
            _require((self._masks[detail] >> kind & 1).all(), "an event's detail does not suit its kind")
            fits = (subject >= self._lowest[detail]) & (subject < self._ends[detail])
            _require(fits.all(), "an event refers to a weight or module that does not exist")


def check_about(about: About) -> None:
    _require(1 <= about.world_size <= limits.RANKS, f"its number of ranks is not from 1 to {limits.RANKS:,}")
    _require(0 <= about.started < 2**32 and 0 <= about.seconds < 2**32, "its start or duration is impossible")
    _require(about.dry is None or 0 <= about.dry.gpu_memory <= _LARGEST, "its size of a GPU is impossible")


def check_run(run: Run) -> None:
    check_about(run.about)
    catalog = run.catalog
    check_catalog(catalog)
    for number, module in enumerate(catalog.modules):
        _require(module.parent < number, "a module comes before its parent")
    numbers = [rank.rank for rank in run.ranks]
    _require(numbers == sorted(set(numbers)), "its ranks are repeated or out of order")
    for ranks in (numbers, *(line.ranks for line in run.output)):
        _require(all(0 <= rank < run.about.world_size for rank in ranks), "it names a rank outside the run")
    checker = RowChecker(catalog)
    for rank in run.ranks:
        check_records(catalog, (*rank.shards, *rank.fault))
        _require(all(shard.parameter >= 0 for shard in rank.shards), "a shard belongs to no weight")
        checker.check(rank.rows)
        times = rank.rows["time"]
        _require(_within(times, 0, 2**53) and (times[1:] >= times[:-1]).all(), "its events' times run backwards")


def check_verdict(run: Run, verdict: Verdict) -> None:
    lengths = {rank.rank: len(rank.rows) for rank in run.ranks}
    exist = all(0 <= moment.position < lengths.get(moment.rank, 0) for moment in run.about.moments)
    _require(exist, "its comparison with the unsharded twin refers to an event that does not exist")
    for finding in (*verdict.findings, *verdict.ignored):
        moments = [
            *finding.moments,
            *(place.moment for place in finding.places),
            *(side.moment for side in finding.sides),
        ]
        exist = all(0 <= moment.position < lengths.get(moment.rank, 0) for moment in moments if moment)
        _require(exist, "a finding refers to an event that does not exist")
        exist = all(0 <= weight < len(run.catalog.parameters) for weight in finding.parameter_ids)
        _require(exist, "a finding refers to a weight that does not exist")

"""Joins ranks' streams into one run, in which equal things have one number on every rank."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from msgspec import structs

from zeroscope.trace.catalog import Frame, FrameId, GroupId, ModelId, ModuleId, ParameterId, Record, StackId
from zeroscope.trace.checks import ID_TYPES, id_fields
from zeroscope.trace.events import MODULE_KINDS, PARAMETER_KINDS
from zeroscope.trace.run import About, Catalog, Exit, Line, Rank, Rows, Run
from zeroscope.trace.streams.definitions import StandIn, as_utf8
from zeroscope.trace.streams.stream import StreamReader, fault_text

R = TypeVar("R", bound=Record)
_OWN_FILE = re.compile(r"^<frozen runpy>$|/zeroscope/(?:(?:capture|launch|api|cli)/|__main__\.py$)")
_Numbers = dict[object, list[int]]
"""For each type of id, a rank's own numbers in the run's terms."""


def _renumber(record: R, numbers: _Numbers) -> R:
    changes: dict[str, Any] = {}
    for name, id_type, many in id_fields(type(record)):
        value, table = getattr(record, name), numbers[id_type]
        if many:
            changes[name] = tuple(table[number] for number in value)
        elif value >= 0:
            changes[name] = table[value]
    return structs.replace(record, **changes) if changes else record


class _Union:
    """The run's catalog, as it grows rank by rank."""

    def __init__(self) -> None:
        self.catalog = Catalog()
        self._known: dict[Hashable, int] = {}

    def _number(self, table: list[R], record: R, key: Hashable = None) -> int:
        number = self._known.setdefault(record if key is None else key, len(table))
        if number == len(table):
            table.append(record)
        return number

    def add(self, own: Catalog) -> tuple[_Numbers, list[int]]:
        catalog = self.catalog
        catalog.sources.update(own.sources)
        numbers: _Numbers = {id_type: [] for id_type in ID_TYPES}
        numbers[FrameId] = [self._number(catalog.frames, frame) for frame in own.frames]
        numbers[GroupId] = [self._number(catalog.groups, group) for group in own.groups]
        for stack in own.stacks:
            numbers[StackId].append(self._number(catalog.stacks, _renumber(stack, numbers)))
        # A module that was a model until it got a parent leaves an entry that nothing uses.
        used = {module.model for module in own.modules} | {weight.model for weight in own.parameters}
        numbers[ModelId] = [
            self._number(catalog.models, model) if index in used else -1 for index, model in enumerate(own.models)
        ]
        numbers[ModuleId] = self._add_modules(own, numbers)
        for weight in own.parameters:
            key = (ParameterId, weight.key)
            numbers[ParameterId].append(self._number(catalog.parameters, _renumber(weight, numbers), key))
        return numbers, [self._number(catalog.details, _renumber(detail, numbers)) for detail in own.details]

    def _add_modules(self, own: Catalog, numbers: _Numbers) -> list[int]:
        """Parents are numbered before their children, and siblings keep their order."""
        found = numbers[ModuleId] = [-1] * len(own.modules)
        depths = [module.path.count(".") + bool(module.path) for module in own.modules]
        for index in sorted(range(len(depths)), key=depths.__getitem__):
            module = _renumber(own.modules[index], numbers)
            found[index] = self._number(self.catalog.modules, module, (ModuleId, module.model, module.path))
        return found


def _translate(rows: Rows, numbers: _Numbers, details: list[int], shift: int) -> Rows:
    def lookup(table: list[int], column: Any) -> Any:
        return np.array([*table, -1], np.int32)[column]

    rows = rows.copy()
    # Threads take the time and write the row in two steps, so rows can be a little out of order.
    rows["time"] = np.maximum.accumulate(np.maximum((rows["time"] + shift) // 1000, 0))
    rows["detail"] = lookup(details, rows["detail"])
    rows["stack"] = lookup(numbers[StackId], rows["stack"])
    for kinds, id_type in ((PARAMETER_KINDS, ParameterId), (MODULE_KINDS, ModuleId)):
        chosen = np.isin(rows["kind"], kinds)
        rows["subject"][chosen] = lookup(numbers[id_type], rows["subject"][chosen])
    return rows


def _fault(stream: StreamReader) -> tuple[Frame, ...]:
    """The stack that `faulthandler` wrote, with what the rank had told of the same files."""
    text = fault_text(stream.path)
    thread = text.partition("Current thread")[2] or text.rpartition("\nThread ")[2]
    frames = []
    for path, number, function in re.findall(r'File "(.{0,600})", line (\d{1,9}) in (.*)', thread.partition("\n\n")[0]):
        if _OWN_FILE.search(path):
            continue
        name = next((name for name in stream.catalog.sources if f"/{path}".endswith(f"/{name}")), None)
        lines = stream.catalog.sources[name].splitlines() if name else []
        line = "".join(lines[int(number) - 1 : int(number)])
        frames.append(Frame(name or path, int(number), function, name is not None, line))
    return tuple(reversed(frames))


def _stood_in(stand_ins: list[StandIn]) -> list[str]:
    """One line for all that the ranks stood in for, where CUDA is among it."""
    if all(stand_in.alone for stand_in in stand_ins):
        return [stand_in.alone for stand_in in stand_ins]
    return [
        "The CPU stood in for CUDA: "
        f"{', '.join(dict.fromkeys(stand_in.what for stand_in in stand_ins if stand_in.what))}."
    ]


def merge(
    streams: Sequence[StreamReader],
    about: About,
    exits: Mapping[int, Exit] | None = None,
    output: Sequence[Line] = (),
) -> Run:
    """A run from what the streams have taken in. Times count from `about.started`."""
    union, ranks = _Union(), []
    versions, remarks = dict(about.versions), dict.fromkeys(about.remarks)
    headed = [(stream.header, stream) for stream in streams if stream.header is not None]
    for header, stream in sorted(headed, key=lambda pair: pair[0].rank):
        numbers, details = union.add(stream.catalog)
        rows = _translate(stream.rows, numbers, details, header.clock_offset - int(about.started * 1e9))
        shards = tuple(_renumber(shard, numbers) for shard in stream.shards.values())
        ranks.append(Rank(header.rank, rows, shards, (exits or {}).get(header.rank), _fault(stream)))
        versions.update(stream.versions)
        remarks.update(dict.fromkeys(stream.remarks))
    if about.dry is None:  # In a dry run, everything is stood in for.
        remarks.update(dict.fromkeys(_stood_in([stand_in for _, stream in headed for stand_in in stream.stand_ins])))
    about = structs.replace(about, versions=tuple(versions.items()), remarks=tuple(remarks))
    return Run(as_utf8(about, About), union.catalog, ranks, as_utf8(output, tuple[Line, ...]))

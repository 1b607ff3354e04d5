"""Writes a rank's events to its stream, and defines each thing the first time an event needs it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from time import monotonic_ns
from types import FrameType
from typing import Any

from zeroscope.capture.overflow import NEVER_REPEATED, Overflow
from zeroscope.trace.catalog import NO_MODULE, NO_STACK, Group, GroupId, ModuleId, StackId
from zeroscope.trace.events import (
    AnyDetail,
    Blind,
    Cause,
    Event,
    Gap,
    Gradients,
    Kind,
    LightCall,
    Phase,
    PhaseChange,
    Purpose,
    Stall,
    Update,
)
from zeroscope.trace.run import Catalog
from zeroscope.trace.streams.definitions import checked, encode
from zeroscope.trace.streams.recent import Pages
from zeroscope.trace.streams.stream import Definition, StreamWriter, enter, pack_row

_PHASE = Kind.PHASE
_ROUTINE = (Stall, LightCall)
_WEIGHT_SETS = (Gradients, Update)
_EACH_STEP = (*_WEIGHT_SETS, LightCall)
"""A running rank's rules learn nothing from a repeat of these."""
_MOST_WEIGHT_SETS = 200
"""In a bounded stream. With experts, nearly every step gives gradients to another set of weights."""


class Local(threading.local):
    """What one thread is in the middle of."""

    def __init__(self) -> None:
        self.inspecting = False
        """The debugger itself is at work, so nothing is recorded."""
        self.module: ModuleId = NO_MODULE
        self.anchor: FrameType | None = None
        """A live frame whose stack is `anchor_stack`: walks stop there."""
        self.anchor_stack: StackId = NO_STACK
        self.cause = Cause.NONE
        self.cause_module: ModuleId = NO_MODULE
        self.purpose = Purpose.UNKNOWN
        self.carrying: list[Any] = []
        """The weights that the next collectives are for."""
        self.fast_path: list[Any] | None = None
        """While one of DeepSpeed's own functions runs: the weights that it has been given in plain classes."""


class Recorder:
    def __init__(self, writer: StreamWriter, rank: int) -> None:
        self.rank = rank
        self.catalog = Catalog()
        self.local = Local()
        self.lock = threading.RLock()
        self.step = 0
        self.count = 0
        self.writer = writer
        self._rows = writer
        """Where events go: the stream, or the newest page of a light one."""
        self._pages: Pages | None = None
        self._phase = (Phase.SETUP, NO_STACK)
        self._phases: dict[Phase, int] = {}
        self._weight_sets = 0
        self._overflow: Overflow | None = None
        self._began = monotonic_ns()
        self._details: dict[AnyDetail, int] = {}
        self._groups: dict[Group, GroupId] = {}
        self._remarks: set[str] = set()
        self._listeners: dict[int, list[Callable[[Event], None]]] = {}

    def define(self, line: Definition) -> None:
        """A line is entered in both the catalog and the stream, or raises and is entered in neither."""
        line = checked(line)
        text = encode(line)
        with self.lock:
            self.writer.make_room(text)
            self._notice_if_full()
            self.writer.write_line(text)
            enter(self.catalog, line)

    def _notice_if_full(self) -> None:
        with self.lock:
            if (error := self.writer.error or self._rows.error) is not None and self._overflow is None:
                self._overflow = Overflow(self._rows)
                cause = error.strerror or str(error)
                self.fact(Blind(cause, gap=Gap.FULL))
                with contextlib.suppress(OSError):  # The log may be on the same disk.
                    os.write(2, f"zeroscope: rank {self.rank} stopped recording: {cause}\n".encode())

    def stay_bounded(self, path: Path) -> None:
        """Drop old steps in which nothing new happened. `path` is the stream's."""
        self._pages = Pages(path, self.writer, lambda number: isinstance(self.catalog.details[number], _ROUTINE))

    @property
    def is_bounded(self) -> bool:
        return self._pages is not None

    def _turn_page(self) -> None:
        with self.lock:
            if self._pages is not None and self._pages.is_due(full := self._rows, self.step):
                phase, stack = self._phase
                try:
                    self._rows = self._pages.begin(
                        pack_row(monotonic_ns(), self.step, self.number(PhaseChange(phase)), stack, Kind.PHASE)
                    )
                    self._pages.retire(full)
                except OSError as error:
                    self._rows.error = error

    def enter_phase(self, phase: Phase, stack: StackId) -> None:
        self._phase = (phase, stack)
        if (number := self._phases.get(phase)) is None:
            number = self._phases[phase] = self.number(PhaseChange(phase))
        self.write(_PHASE, self.step, number, stack)

    def number(self, detail: AnyDetail) -> int:
        number = self._details.get(detail)
        if number is None:
            with self.lock:
                self.define(Definition(detail=detail))
                number = self._details[detail] = len(self.catalog.details) - 1
        return number

    def group(self, name: str, ranks: tuple[int, ...]) -> GroupId:
        group = Group(name, tuple(map(int, ranks)))
        with self.lock:
            if group not in self._groups:
                self.define(Definition(group=group))
                self._groups[group] = GroupId(len(self.catalog.groups) - 1)
            return self._groups[group]

    def emit(self, kind: Kind, subject: int, detail: AnyDetail, stack: StackId = NO_STACK) -> None:
        self.write(kind, subject, self.number(detail), stack)

    def write(self, kind: Kind, subject: int, detail: int, stack: StackId, heard: bool = True) -> None:
        """`emit`, for a detail whose number the caller has kept. `heard`: listeners are told."""
        now = monotonic_ns()
        row = pack_row(now, subject, detail, stack, kind)
        if self._overflow is not None:
            self._overflow.offer(row, kind, (subject, detail, stack), self.step)
        else:
            try:
                self._rows.window.write(row)  # a call less, for every event
            except ValueError:
                self._rows.write(row)
                self._turn_page()
                self._notice_if_full()
        self.count += 1
        if kind in self._listeners and heard:
            time = (now - self._began) // 1000
            event = Event(
                self.rank, self.count - 1, time, kind, subject, self.catalog.details[detail], stack, self.step
            )
            for listener in tuple(self._listeners[kind]):
                listener(event)

    def fact(self, detail: AnyDetail, stack: StackId = NO_STACK, subject: int = -1) -> None:
        if self._pages is not None and isinstance(detail, _EACH_STEP):
            if (number := self._details.get(detail)) is not None:
                self.write(Kind.FACT, subject, number, stack, heard=False)
                return
            if isinstance(detail, _WEIGHT_SETS):
                self._weight_sets += 1
                if self._weight_sets > _MOST_WEIGHT_SETS:
                    return
        if self._overflow is None or not isinstance(detail, NEVER_REPEATED):
            self.emit(Kind.FACT, subject, detail, stack)

    def remark(self, sentence: str) -> None:
        """Tell the report of something that zeroscope changed."""
        if sentence not in self._remarks:
            self._remarks.add(sentence)
            self.define(Definition(remark=sentence))

    def listen(self, callback: Callable[[Event], None], kinds: Collection[Kind] | None = None) -> None:
        """Have events handed to `callback` on their own thread, before what they announce runs."""
        for kind in kinds or Kind:
            self._listeners.setdefault(kind, []).append(callback)

    def silence(self) -> None:
        self._listeners.clear()

    def abandon(self) -> None:
        """In a forked child: record nothing, and trust no lock that a thread of the parent may have held."""
        self.lock = threading.RLock()
        self.silence()
        self._pages = None
        for writer in {self.writer, self._rows}:
            writer.abandon()

    def flush(self) -> None:
        for writer in {self.writer, self._rows}:
            writer.flush()

    def close(self) -> None:
        self._pages = None
        for writer in {self.writer, self._rows}:
            writer.close()

"""Collects the events that a reader finds into a run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from zeroscope.trace import checks
from zeroscope.trace.catalog import NO_STACK, Frame, FrameId, Group, GroupId, Record, Stack, StackId
from zeroscope.trace.events import AnyDetail, Blind, Kind
from zeroscope.trace.run import ROW, About, Catalog, Exit, Rank, Rows, Run

R = TypeVar("R", bound=Record)


def record_command(stacks: Iterable[Sequence[Frame]]) -> str:
    """The command that records the job, as far as its stacks tell. Only a plain file name is taken from them."""
    outermost = [frame for stack in stacks for frame in stack[:8]]
    if any(frame.is_in("torch.multiprocessing.spawn") for frame in outermost):
        return 'with zeroscope.record("runs", light=True):  # around the body of the function that you spawn'
    names = (frame.file.rpartition("/")[2] for frame in outermost if frame.user)
    script = next((name for name in names if name.endswith(".py") and name[:-3].isidentifier()), "SCRIPT")
    return f"torchrun OPTIONS -m zeroscope record --light -o runs {script} ARGS"


class RunBuilder:
    def __init__(self) -> None:
        self.catalog = Catalog()
        self.exits: dict[int, Exit] = {}
        self.faults: dict[int, tuple[Frame, ...]] = {}
        self.rows: dict[int, Rows] = {}
        self._numbers: dict[Record, int] = {}

    def _number(self, table: list[R], record: R) -> int:
        number = self._numbers.setdefault(record, len(table))
        if number == len(table):
            table.append(record)
        return number

    def stack(self, frames: Sequence[Frame]) -> StackId:
        numbers = tuple(FrameId(self._number(self.catalog.frames, frame)) for frame in frames)
        return StackId(self._number(self.catalog.stacks, Stack(numbers))) if frames else NO_STACK

    def group(self, name: str, ranks: Iterable[int]) -> GroupId:
        return GroupId(self._number(self.catalog.groups, Group(name, tuple(sorted(ranks)))))

    def detail(self, detail: AnyDetail) -> int:
        return self._number(self.catalog.details, detail)

    def not_seen(self, what: str) -> None:
        self.detail(Blind(what))

    def add(
        self, rank: int, kind: Kind, detail: AnyDetail, frames: Sequence[Frame] = (), subject: int = -1, time: int = 0
    ) -> None:
        """Append an event to a rank's. Times are in microseconds, and never run backwards."""
        rows = self.rows.get(rank, np.empty(0, ROW))
        time = max(time, int(rows["time"].max(initial=0)))
        self.rows[rank] = np.append(
            rows, np.array([(time, subject, self.detail(detail), self.stack(frames), kind)], ROW)
        )

    def run(self, about: About) -> Run:
        ranks = [
            Rank(rank, rows, exit=self.exits.get(rank), fault=self.faults.get(rank, ()))
            for rank, rows in sorted(self.rows.items())
        ]
        run = Run(about, self.catalog, ranks)
        checks.check_run(run)
        return run

"""What the launcher collects from each run of a `--verify`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from zeroscope.trace.run import Ending, Run
from zeroscope.trace.twin_notes import DifferingFile, Extracted, Notes, Printed


@dataclass(frozen=True)
class RunResult:
    """The sequences have an item for each rank."""

    run: Run
    printed: Sequence[Sequence[Printed]]
    extracted: Sequence[Sequence[Extracted]]

    @property
    def finished(self) -> bool:
        return self.run.about.ending is Ending.FINISHED


@dataclass(frozen=True)
class TwinResult(RunResult):
    notes: Sequence[Notes]
    files: Sequence[DifferingFile] = ()
    replay: RunResult | None = None
    """The second sharded run that it was compared with, if the first had not stored enough of its values."""
    is_over_budget: bool = False
    """The first sharded run had more values than it may store."""

    @property
    def limits(self) -> list[str]:
        return [limit for notes in self.notes for limit in notes.limits]

    @property
    def allowance(self) -> float:
        return max((notes.allowance for notes in self.notes), default=0.0)

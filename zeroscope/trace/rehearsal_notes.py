"""The files through which a rehearsal's ranks talk to each other and to the launcher."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Final, TypeVar

import msgspec

from zeroscope.trace.catalog import Frame, Record
from zeroscope.trace.rehearsal import Cut, EndedLoop, ShrunkModel

STEPS_COMPARED: Final = 2
"""After a checkpoint. A schedule that was not restored shows in the second."""
BUDGET_SECONDS: Final = 20
"""Of training, for each hand-written loop."""
SNAPSHOT_WANTED: Final = "snapshot-wanted"
"""A rank makes this file and waits. The launcher copies what the job has written so far, and removes it."""


class Part(StrEnum):
    """Which of a rehearsal's runs this is."""

    FIRST = "first"
    RESUMED = "resumed"
    REPEATED = "repeated"
    """A twin, a replay or a run of a proof. It is shrunk and shortened as the first was, and leaves no notes."""


@dataclass(frozen=True)
class Kept:
    """What stays as it is in the true job, because the program raised when it was cut."""

    sizes: frozenset[int] = frozenset()
    depth: bool = False
    data: bool = False
    length: bool = False


@dataclass(frozen=True)
class Rehearsing:
    """A run's part in a rehearsal."""

    shared: Path
    """Small models and the decisions on when to end a loop, which all the runs share."""
    attempt: int = 0
    part: Part = Part.REPEATED
    kept: Kept = Kept()

    @property
    def folder(self) -> Path:
        return self.shared / f"attempt-{self.attempt}"

    def notes_path(self, rank: int) -> Path:
        return self.folder / f"{self.part}-{rank}.jsonl"


class Note(Record, frozen=True, tag=True):
    """A line of a rank's notes. It is written at once, so it is there after a crash."""


class Shrunk(Note, frozen=True):
    model: ShrunkModel


class Shortened(Note, frozen=True):
    cut: Cut
    is_data: bool = False


class LoopEnded(Note, frozen=True):
    loop: EndedLoop


class TakenEarly(Note, frozen=True):
    site: Frame


class PassedOver(Note, frozen=True):
    site: Frame


class Saved(Note, frozen=True):
    """A save after `step` optimizer steps."""

    step: int
    path: str
    site: Frame | None
    under_trainer: bool = False
    after_short_epoch: bool = False
    """The rehearsal had ended an epoch early, so the job's counters no longer agree with its data."""


class Snapshot(Note, frozen=True):
    """The job's files were copied, with the checkpoints up to `step` in them."""

    step: int


class Loaded(Note, frozen=True):
    """The resumed job read a file that the first run wrote while it trained."""

    site: Frame | None


class Batches(Note, frozen=True):
    """What one step was fed."""

    step: int
    digest: str
    random_state: str
    from_loader: bool
    starts_epoch: bool
    drew_random: bool
    """The global generators were used since the last call of a model, as to draw this batch."""


class Values(Record, frozen=True):
    digest: str
    norm: float


class State(Note, frozen=True):
    """What one step started from. Weights and buffers are by their keys, and states by `key/name`."""

    step: int
    weights: dict[str, Values]
    master_copies: dict[str, Values]
    optimizer: dict[str, Values]
    counts: tuple[int, ...]
    """The optimizers' own counts of steps."""
    rates: tuple[float, ...]
    scheduled: int
    """The sum of the schedulers' counts."""
    later_rates: tuple[float, ...]
    """On rank 0, right after a checkpoint: the highest rate after each further step of the schedulers."""


class Lines(Note, frozen=True):
    """The user's lines that touch a model, a checkpoint or a collective."""

    ran: tuple[Frame, ...]
    others: tuple[Frame, ...]


AnyNote = Shrunk | Shortened | LoopEnded | TakenEarly | PassedOver | Saved | Snapshot | Loaded | Batches | State | Lines
N = TypeVar("N", bound=Note)


class Notes:
    """One rank's, of one run."""

    def __init__(self, notes: list[AnyNote]) -> None:
        self._notes = notes

    @classmethod
    def read(cls, path: Path) -> Notes:
        whole_lines = path.read_bytes().rpartition(b"\n")[0] if path.exists() else b""
        return cls(msgspec.json.Decoder(AnyNote).decode_lines(whole_lines))

    def of(self, kind: type[N]) -> list[N]:
        return [note for note in self._notes if isinstance(note, kind)]

"""The files in which the ranks of a `--verify` leave their results for the launcher, which decides the outcome."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, IntEnum
from pathlib import Path
from typing import Final, NamedTuple

import msgspec
from msgspec import Struct

from zeroscope.trace.catalog import Frame, Record
from zeroscope.trace.verification import Difference, Quantity

HANDLES_SHARDS: Final = "the program reads local shards itself, and the unsharded run has none"
"""One of `Notes.limits`."""


class Role(IntEnum):
    """Which of a comparison's runs this is."""

    SHARDED = 0
    TWIN = 1
    PERTURBED = 2
    """The twin again, with the last bits of its values changed. It shows how far rounding alone moves a value."""
    REPEATED = 3
    """The twin again, unchanged. It shows which values change from run to run."""
    ONE_RANK = 4
    """The program on one rank, with the batches of all ranks."""


class Feeding(Enum):
    """How the one rank gets its batches."""

    TOGETHER = "together"
    """Each is the batches of all ranks, joined."""
    IN_TURN = "in turn"
    """Rank 0's, then rank 1's: for a program that accumulates more batches when it has fewer ranks."""
    OWN = "own"
    """It gets what the program gives it."""


@dataclass(frozen=True)
class Verifying:
    """A run's part in a comparison with the unsharded twin."""

    folder: Path
    """Where the sharded run leaves its values, and each twin its notes."""
    role: Role = Role.SHARDED
    suspects: frozenset[str] = frozenset()
    """Weights that a finding names. Other initial values in them are not put down to chance."""
    replay: int = 0
    """From 1 on, the number of a replay of the sharded run."""
    in_turns: bool = False
    """A sharded run and a twin run side by side, a step at a time, so that every value can be stored."""
    budget: int = 0
    """The bytes of values that the user's own run may store, beside its initial weights."""
    ranks: int = 0
    """Those of the user's own run, if that is also compared with one rank."""
    feeding: Feeding = Feeding.TOGETHER

    @property
    def tape_folder(self) -> Path:
        return self.folder / f"replay-{self.replay}" if self.replay else self.folder

    @property
    def files_before(self) -> Path:
        """An overlay with the files that the sharded run changed, as it found them."""
        return self.folder / "before"


class DifferingFile(NamedTuple):
    """Both runs wrote it, with other bytes, in a format that zeroscope does not read."""

    name: str
    sharded_bytes: int
    unsharded_bytes: int


class Where(Record, frozen=True):
    """A point in one rank's run."""

    step: int
    position: int
    time: int
    site: Frame | None = None


class Printed(Record, frozen=True):
    text: str
    where: Where


class Extracted(Record, frozen=True):
    """The program took floats out of a tensor, as with `loss.item()`."""

    key: str
    """The same for the same call in both runs."""
    total: str
    """The sum of the numbers' absolute values. It is text because JSON has no NaN."""
    time: int


class Strength(Enum):
    """What it takes for a mismatch to make the outcome `different`."""

    NEEDS_FINDING = "needs finding"
    """A right program can differ in this way, so a finding has to explain it."""
    ORDINARY = "ordinary"
    """A second twin has to show it too, and the twin must have reproduced the program."""
    LOST_VALUES = "lost values"
    """A file lacks a part of a tensor. That holds even where the twin could not reproduce the program."""


class Mismatch(Record, frozen=True):
    """A difference, with what the launcher needs to decide whether it is a fault."""

    difference: Difference
    time: int
    """In the sharded run."""
    key: str = ""
    strength: Strength = Strength.ORDINARY
    needs_both_finished: bool = False
    """One run lacks the value, which means nothing if that run ended early."""
    is_scaled: bool = False
    """The elements differ by one common factor, in a computation whose inputs were equal to the bit."""
    indices: tuple[int, ...] = ()
    """Of the elements that differ most. Their values follow."""
    sharded: tuple[float, ...] = ()
    unsharded: tuple[float, ...] = ()


class Notes(Struct):
    """What one rank of a twin found."""

    mismatches: list[Mismatch] = []
    not_finite: Mismatch | None = None
    has_nan: bool = False
    compared: dict[Quantity, int] = {}
    steps: int = 0
    redrawn: int = 0
    """How many weights had their initial values drawn in another order, and got those of the sharded run."""
    gaps: list[str] = []
    """Weights, outputs or gradients that were not compared. With any, the outcome cannot be `equal`."""
    left_out: list[str] = []
    """Lesser things that were not compared, which `equal` lists."""
    saved_paths: list[str] = []
    """The files and checkpoint folders whose tensors were compared."""
    limits: list[str] = []
    """Why this twin may compute something else than the sharded program, even if that is right."""
    printing_limits: list[str] = []
    """The same for what it prints."""
    allowance: float = 0.0
    """The largest relative error that rounding can have given a computed number."""
    outputs_identical: bool = True
    repeated_values: tuple[float, ...] | None = None
    """Of a second twin: its values at the first twin's first mismatch."""


def notes_path(folder: Path, role: Role, rank: int) -> Path:
    return folder / f"notes-{role}-{rank}"


def printed_path(folder: Path, role: Role, rank: int) -> Path:
    return folder / f"printed-{role}-{rank}"


def extracted_path(folder: Path, role: Role, rank: int) -> Path:
    return folder / f"extracted-{role}-{rank}"


def ended_marker(folder: Path, is_twin: bool) -> Path:
    """The launcher makes it when one of two runs that take turns has ended, so that the other waits no longer."""
    return folder / ("twin-ended" if is_twin else "sharded-ended")


def over_budget_marker(folder: Path) -> Path:
    """A sharded run makes it when it keeps only the digest of a value."""
    return folder / "over-budget"


def replay_marker(folder: Path) -> Path:
    """A twin makes it when it needs values of which the sharded run kept only digests."""
    return folder / "needs-replay"


def write_notes(folder: Path, role: Role, rank: int, notes: Notes) -> None:
    path = notes_path(folder, role, rank)
    path.with_suffix(".new").write_bytes(msgspec.msgpack.encode(notes))
    path.with_suffix(".new").replace(path)


def read_notes(folder: Path, role: Role, rank: int) -> Notes:
    path = notes_path(folder, role, rank)
    return msgspec.msgpack.decode(path.read_bytes(), type=Notes) if path.exists() else Notes()


def whole_lines(path: Path, start: int = 0) -> bytes:
    """A rank that is still writing, or was killed, may have left half of its last line."""
    if not path.exists():
        return b""
    with path.open("rb") as file:
        file.seek(start)
        data = file.read()
    return data[: data.rfind(b"\n") + 1]


def read_printed(folder: Path, role: Role, rank: int) -> list[Printed]:
    return msgspec.json.Decoder(Printed).decode_lines(whole_lines(printed_path(folder, role, rank)))


def read_extracted(folder: Path, role: Role, rank: int) -> list[Extracted]:
    return msgspec.json.Decoder(Extracted).decode_lines(whole_lines(extracted_path(folder, role, rank)))

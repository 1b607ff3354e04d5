"""What the ranks of a comparison with the unsharded twin leave for the launcher, which draws the conclusion."""

from __future__ import annotations

from pathlib import Path
from typing import Final

import msgspec
from msgspec import Struct

from zeroscope.trace.catalog import Frame, Record
from zeroscope.trace.verification import Difference, Quantity

SHARDED: Final = 0
TWIN: Final = 1
ROUNDED: Final = 2
"""The twin again, with other rounding: it shows how far rounding and chance alone move a value."""
REPEATED: Final = 3
"""The twin again, unchanged: it shows which printed numbers change from run to run."""


class Where(Record, frozen=True):
    """A point in one rank's run."""

    step: int
    position: int
    time: int
    site: Frame | None = None


class Printed(Record, frozen=True):
    text: str
    where: Where


class Found(Record, frozen=True):
    difference: Difference
    time: int
    """In the sharded run."""
    key: str = ""
    indices: tuple[int, ...] = ()
    """Of the elements that differ most."""
    sharded: tuple[float, ...] = ()
    unsharded: tuple[float, ...] = ()
    needs_finding: bool = False
    """A right program can differ so, as when it saves each rank's shard."""
    if_ended: bool = False
    """One run lacks it, which says nothing if that run was cut short."""


class Notes(Struct):
    """One rank's of one twin."""

    found: list[Found] = []
    not_finite: Found | None = None
    has_nan: bool = False
    compared: dict[Quantity, int] = {}
    redrawn: int = 0
    """The weights whose initial values were drawn in another order, and taken over from the sharded run."""
    gaps: list[str] = []
    """What was not compared."""
    doubts: list[str] = []
    """Why this twin may not compute what a right program does."""
    printed_doubts: list[str] = []
    """Why a right program may print something else in it."""
    allowance: float = 0.0
    """The largest share of a computed number that rounding can have changed."""
    exact: bool = True
    """All outputs were equal to the bit."""
    again: tuple[float, ...] | None = None
    """Of the `ROUNDED` twin: its values at the first twin's first difference."""


def notes_path(folder: Path, run: int, rank: int) -> Path:
    return folder / f"notes-{run}-{rank}"


def printed_path(folder: Path, run: int, rank: int) -> Path:
    return folder / f"printed-{run}-{rank}"


def write_notes(folder: Path, run: int, rank: int, notes: Notes) -> None:
    path = notes_path(folder, run, rank)
    path.with_suffix(".new").write_bytes(msgspec.msgpack.encode(notes))
    path.with_suffix(".new").replace(path)


def read_notes(folder: Path, run: int, rank: int) -> Notes:
    path = notes_path(folder, run, rank)
    return msgspec.msgpack.decode(path.read_bytes(), type=Notes) if path.exists() else Notes()


def whole_lines(path: Path) -> bytes:
    """A rank that was killed may have left half of its last."""
    data = path.read_bytes() if path.exists() else b""
    return data[: data.rfind(b"\n") + 1]


def read_printed(folder: Path, run: int, rank: int) -> list[Printed]:
    return msgspec.json.Decoder(Printed).decode_lines(whole_lines(printed_path(folder, run, rank)))

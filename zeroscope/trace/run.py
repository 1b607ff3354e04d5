"""A whole run: every rank's events, and the tables that they refer to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Final

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from zeroscope.trace.catalog import Frame, Group, Model, Module, Parameter, Record, Shard, Stack, StackId
from zeroscope.trace.edits import Patch
from zeroscope.trace.events import AnyDetail, Event, Kind
from zeroscope.trace.light import Light
from zeroscope.trace.memory import Dry
from zeroscope.trace.outside import Outside
from zeroscope.trace.rehearsal import Rehearsal
from zeroscope.trace.trial import HeldBack
from zeroscope.trace.verdict import Moment
from zeroscope.trace.verification import Verification

FORMAT_VERSION: Final = 3
ROW = np.dtype([("time", "<i8"), ("subject", "<i4"), ("detail", "<i4"), ("stack", "<i4"), ("kind", "<i4")])
Rows = NDArray[np.void]


class Ending(StrEnum):
    FINISHED = "finished"
    FAILED = "failed"
    DEADLOCK = "deadlock"
    HANG = "hang"
    """Ended by `--hang-after`."""
    TIMEOUT = "timeout"
    INTERRUPTED = "interrupted"
    UNKNOWN = "unknown"
    """The streams stop short, and no launcher of ours saw why: still running, or killed."""
    PAUSED = "paused"


class About(Record, frozen=True):
    """How a run was made and how it ended."""

    run_id: str
    world_size: int
    ending: Ending = Ending.UNKNOWN
    command: str = ""
    """What reproduces it."""
    device: str = "cpu"
    started: float = 0.0
    """Seconds since 1970."""
    seconds: float = 0.0
    strict: bool = False
    ignore: tuple[str, ...] = ()
    """`KIND` or `KIND:PATTERN`."""
    keep_going: bool = False
    checksums: bool = False
    versions: tuple[tuple[str, str], ...] = ()
    remarks: tuple[str, ...] = ()
    """Sentences from the launcher: the shims that took effect, a fall-back to the CPU."""
    verification: Verification | None = None
    patch: Patch | None = None
    dry: Dry | None = None
    held_back: tuple[HeldBack, ...] = ()
    """What a trial tried to change outside itself."""
    rehearsal: Rehearsal | None = None
    outside: Outside | None = None
    """For a job that was not recorded. `command` is then the one that records it."""
    light: Light | None = None

    @property
    def processes(self) -> int:
        """The ranks that were started."""
        return self.world_size if self.dry is None else 1

    @property
    def moments(self) -> list[Moment]:
        """The events that the comparison with the twin points at."""
        differences = self.verification.differences.values() if self.verification else ()
        return [difference.moment for difference in differences if difference.moment]

    def moved(self, move: Callable[[Moment], Moment | None]) -> About:
        """For a run from which events were dropped."""
        return structs.replace(self, verification=self.verification and self.verification.moved(move))


class Exit(Record, frozen=True):
    """How a rank's process ended, as its launcher saw it."""

    status: int | None = None
    signal: str = ""
    """Such as `SIGSEGV`; `SIGSTOP` for a rank that was found stopped."""
    by_launcher: bool = False
    """The launcher ended it: the cause is elsewhere."""
    last_words: str = ""
    """The end of its standard error."""


class Line(Record, frozen=True):
    """A line of output, with the ranks that printed it."""

    ranks: tuple[int, ...]
    text: str
    error: bool = False
    """It went to standard error."""
    chatter: bool = False


@dataclass
class Catalog:
    """Tables that events index. A running rank has its own; a run has one for all its ranks."""

    frames: list[Frame] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    details: list[AnyDetail] = field(default_factory=list)
    models: list[Model] = field(default_factory=list)
    modules: list[Module] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    """The text of the user's files and cells."""

    def stack(self, stack: int) -> tuple[Frame, ...]:
        """The frames of a stack, outermost first."""
        pieces = []
        while stack >= 0:
            pieces.append(self.stacks[stack].frames)
            stack = self.stacks[stack].parent
        return tuple(self.frames[frame] for piece in reversed(pieces) for frame in piece)

    def weights_of(self, model: int) -> list[Parameter]:
        """Without those that the model no longer has."""
        return [weight for weight in self.parameters if weight.model == model and not weight.replaced]

    def module_name(self, module: int) -> str:
        """A module's dotted path, or the label of the model that it is."""
        found = self.modules[module]
        return found.path or self.models[found.model].label


@dataclass(eq=False)
class Rank:
    rank: int
    rows: Rows
    """Its events in the order that they happened, with the fields of `ROW`."""
    shards: tuple[Shard, ...] = ()
    exit: Exit | None = None
    fault: tuple[Frame, ...] = ()
    """The Python stack at a fatal signal."""

    def positions(self, *kinds: Kind) -> NDArray[np.intp]:
        column = self.rows["kind"].astype(np.int8)  # Each comparison would otherwise pass over all fields.
        return np.flatnonzero(np.logical_or.reduce([column == kind.value for kind in kinds]))

    @cached_property
    def _phases(self) -> NDArray[np.intp]:
        return self.positions(Kind.PHASE)

    @cached_property
    def _steps(self) -> NDArray[np.int32]:
        return np.concatenate([np.zeros(1, np.int32), self.rows["subject"][self._phases]])

    def steps(self, positions: NDArray[np.intp]) -> NDArray[np.int32]:
        """The training step that each of these events belongs to."""
        return self._steps[np.searchsorted(self._phases, positions, side="right")]


@dataclass(eq=False)
class Run:
    about: About
    catalog: Catalog
    ranks: list[Rank]
    """In order of rank. One that left no stream is absent."""
    output: tuple[Line, ...] = ()
    format_version: int = FORMAT_VERSION
    """That of the file or the streams which it was read from, until `zeroscope.analysis.migration` has updated it."""

    def rank(self, number: int) -> Rank:
        if 0 <= number < len(self.ranks) and self.ranks[number].rank == number:
            return self.ranks[number]
        for rank in self.ranks:
            if rank.rank == number:
                return rank
        raise LookupError(f"the trace has no rank {number}")

    def events(self, rank: Rank, positions: NDArray[np.intp] | None = None) -> Iterator[Event]:
        """A rank's events as objects: all of them, or those at `positions`."""
        chosen = np.arange(len(rank.rows)) if positions is None else positions
        details, kinds = self.catalog.details, {kind.value: kind for kind in Kind}
        for start in range(0, len(chosen), 65536):
            batch = chosen[start : start + 65536]
            rows = zip(batch.tolist(), rank.rows[batch].tolist(), rank.steps(batch).tolist(), strict=True)
            for position, (time, subject, detail, stack, kind), step in rows:
                yield Event(rank.rank, position, time, kinds[kind], subject, details[detail], StackId(stack), step)

    def event(self, rank: int, position: int) -> Event:
        return next(self.events(self.rank(rank), np.array([position])))

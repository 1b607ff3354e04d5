"""Follows each write to a weight until its fate is known."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence, is_allowed
from zeroscope.analysis.explain import uses
from zeroscope.trace.events import Cause, Event, Fate, GatherContext, Guard, Route, WriteFate

_UNDOING = ("__isub__", "sub_", "copy_", ".data =")


class Loss(Enum):
    PLACEHOLDER = auto()
    OLD_GATHER = auto()
    DROPPED = auto()
    OTHER_RANK = auto()
    MASTER = auto()
    SCRATCH = auto()
    """Dropped, but it served its purpose first."""
    LUCKY = auto()


@dataclass
class LostWrites:
    loss: Loss
    evidence: Evidence = field(default_factory=Evidence)
    block: Event | None = None
    end: Event | None = None
    """The release or the step that lost it."""


@dataclass
class _Gather:
    """One rank's writes to one weight between a gather and its release."""

    first: Event
    last: Event
    block: Event | None
    whole: bool = False
    used: bool = False
    undone: bool = False


class Writes:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._lost: dict[tuple[object, ...], LostWrites] = {}
        self._open: dict[tuple[int, int], _Gather] = {}
        self._blocks: dict[tuple[int, int], tuple[Event, int]] = {}
        self._served: dict[tuple[int, int], tuple[_Gather, Event]] = {}
        self._kept: dict[tuple[int, int], dict[int, tuple[_Gather, Event]]] = {}
        """For a weight and the number of its gather context: what each rank wrote there."""
        self._replaced: dict[tuple[int, int], int] = {}
        """For a weight and a step: when its every value was last set, and kept."""
        self._overwritten: dict[tuple[int, int], Event] = {}

    def write(self, event: Event) -> None:
        use, key = uses.use_of(event), (event.rank, event.subject)
        if uses.is_empty(use):
            self._lose(self._lost, Loss.PLACEHOLDER, event)
        elif use.route not in (Route.DIRECT, Route.ALIAS):
            self._lose(self._lost, Loss.LUCKY if use.shared else Loss.OLD_GATHER, event)
        else:
            block = self._blocks[key][0] if use.guard is Guard.CONTEXT and key in self._blocks else None
            gather = self._open.setdefault(key, _Gather(event, event, block))
            gather.last, gather.whole = event, gather.whole or use.whole
            gather.undone = gather.used and use.operator in _UNDOING and event.stack != gather.first.stack

    def fact(self, event: Event) -> None:
        detail, key = event.detail, (event.rank, event.subject)
        if isinstance(detail, GatherContext) and detail.entering:
            for weight in detail.parameters:
                self._blocks[event.rank, weight] = (event, self._blocks.get((event.rank, weight), (0, 0))[1] + 1)
        elif not isinstance(detail, WriteFate):
            return
        elif detail.fate is Fate.USED and key in self._open:
            self._open[key].used = True
        elif detail.fate is Fate.REGATHERED and key in self._served:
            gather, end = self._served.pop(key)
            self._lose(self._lost, Loss.DROPPED, gather.first, gather.block, end)
        elif detail.fate is Fate.LOADED:
            self._replaced[event.subject, event.step] = event.time
        elif detail.fate is Fate.OVERWRITTEN:
            self._overwritten.setdefault((event.subject, event.step), event)
        elif detail.fate in (Fate.KEPT, Fate.DROPPED) and key in self._open:
            self._release(self._open.pop(key), event, detail.fate is Fate.KEPT)

    def _release(self, gather: _Gather, end: Event, kept: bool) -> None:
        use, key = uses.use_of(gather.first), (end.rank, end.subject)
        if kept and use.guard is not Guard.NONE:
            number = self._blocks[key][1] if gather.block else -end.position
            self._kept.setdefault((end.subject, number), {})[end.rank] = (gather, end)
            in_part = _is_summon(gather) and len(self._kept[end.subject, number]) < self._context.weight(end).shards
            if gather.whole and _modifier(gather) in (None, end.rank) and not in_part:
                self._replaced[end.subject, end.step] = max(end.time, self._replaced.get((end.subject, end.step), 0))
        elif kept or use.shared:
            self._lose(self._lost, Loss.LUCKY, gather.first)
        elif gather.block and gather.undone:
            self._lose(self._lost, Loss.SCRATCH, gather.first, gather.block, end)
        elif gather.block and gather.used:
            self._served[key] = (gather, end)
        else:
            self._lose(self._lost, Loss.DROPPED, gather.first, gather.block, end)

    def _lose(
        self,
        into: dict[tuple[object, ...], LostWrites],
        loss: Loss,
        write: Event,
        block: Event | None = None,
        end: Event | None = None,
    ) -> None:
        key = (loss, write.subject, self._context.line(write.stack), is_allowed(write))
        into.setdefault(key, LostWrites(loss, Evidence(), block, end)).evidence.add(write)

    def by_line(self) -> list[LostWrites]:
        """The lost writes of each line and model."""
        context, lines = self._context, dict[tuple[object, ...], LostWrites]()
        for lost in sorted(self._by_weight(), key=lambda lost: lost.evidence.first[:2]):
            event = lost.evidence.first
            # While it builds a model, a library may write what it is about to load over.
            if context.run is not None or context.engines or context.innermost(event.stack).user:
                key = (lost.loss, context.weight(event).model, context.line(event.stack), is_allowed(event))
                lines.setdefault(key, LostWrites(lost.loss, block=lost.block, end=lost.end)).evidence.absorb(
                    lost.evidence
                )
        return list(lines.values())

    def _by_weight(self) -> Iterator[LostWrites]:
        """Each weight's lost writes, by line, but for those that a later write replaced."""
        late: dict[tuple[object, ...], LostWrites] = {}
        for gather, end in self._served.values():
            self._lose(late, Loss.SCRATCH, gather.first, gather.block, end)
        for writers in self._kept.values():
            for rank, (gather, end) in writers.items():
                modifier = _modifier(gather)
                step = self._overwritten.get((end.subject, end.step))
                if modifier not in (None, *writers):
                    if self._context.run is not None and any(
                        other.rank == modifier for other in self._context.run.ranks
                    ):
                        self._lose(late, Loss.OTHER_RANK, gather.first, gather.block, end)
                elif self._misses_shards(gather, set(writers)):
                    self._lose(late, Loss.OTHER_RANK, gather.first, gather.block, end)
                elif step is not None and modifier in (None, rank) and not _subtracted_again(gather):
                    self._lose(late, Loss.MASTER, gather.first, gather.block, step)
        for gather in self._open.values():
            guard = uses.use_of(gather.first).guard
            if guard is Guard.NONE or (guard is Guard.HOOK and self._context.run is not None):
                self._lose(late, Loss.LUCKY, gather.first)
        return (lost for lost in [*self._lost.values(), *late.values()] if not self._was_replaced(lost))

    def _misses_shards(self, gather: _Gather, writers: set[int]) -> bool:
        """After a summon each rank stores its own elements, so every rank that keeps some must have written."""
        run, weight = self._context.run, gather.first.subject
        if run is None or not _is_summon(gather):
            return False
        others = [rank for rank in run.ranks if rank.rank not in writers and rank.rank not in self._context.raised]
        return any(shard.parameter == weight and shard.stop > shard.start for rank in others for shard in rank.shards)

    def _was_replaced(self, lost: LostWrites) -> bool:
        first, last = lost.evidence.first, max(event.time for event in lost.evidence.lasts.values())
        if self._context.weight(first).replaced and lost.loss is Loss.PLACEHOLDER:
            return True
        return lost.loss is not Loss.MASTER and self._replaced.get((first.subject, first.step), -1) > last


def _is_summon(gather: _Gather) -> bool:
    return gather.block is not None and getattr(gather.block.detail, "by", None) is Cause.SUMMON


def _subtracted_again(gather: _Gather) -> bool:
    """What is left of such a write is rounding, and the master copy rightly puts that right."""
    return gather.undone and uses.use_of(gather.last).operator in ("__isub__", "sub_", ".data =")


def _modifier(gather: _Gather) -> int | None:
    return getattr(gather.block.detail, "modifier_rank", None) if gather.block else None

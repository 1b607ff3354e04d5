"""Each rank's inputs, draws and epochs, lined up with the other ranks'; and what a check makes of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain.causes import Why
from zeroscope.trace.catalog import StackId
from zeroscope.trace.data import Digest
from zeroscope.trace.events import Draw, Epoch, Event, Inputs, Kind
from zeroscope.trace.verdict import Advice, Place

D = TypeVar("D", Inputs, Draw, Epoch)


@dataclass(frozen=True)
class Fact(Generic[D]):
    event: Event
    detail: D


Epochs = dict[int, Fact[Epoch]]
"""One pass over a loader, by rank."""


class Fault(NamedTuple):
    events: Sequence[Event]
    """One for each rank that has it."""
    title: str
    stack: StackId
    label: str
    why: Why
    advice: tuple[Advice, ...]
    places: tuple[Place, ...] = ()


def alike(ranks: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    """The sets of two or more ranks that have the same key."""
    found: dict[Hashable, list[int]] = {}
    for rank in ranks:
        found.setdefault(key(rank), []).append(rank)
    return [same for same in found.values() if len(same) > 1]


def identities(epoch: Epoch) -> list[Digest]:
    """A digest for each of the first batches: of the first tensor that differs between them all."""
    columns = (list(column) for column in zip(*epoch.batches, strict=False))
    return next((column for column in columns if len(set(column)) == len(column)), [])


class DataFacts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.inputs: dict[int, dict[int, list[Fact[Inputs]]]] = {}
        """By rank, then by turn."""
        self.draws: dict[int, dict[int, list[Fact[Draw]]]] = {}
        self._epochs: dict[int, dict[int, Fact[Epoch]]] = {}

    def see(self, event: Event) -> bool:
        detail = event.detail
        if isinstance(detail, Inputs):
            self.inputs.setdefault(event.rank, {}).setdefault(detail.turn, []).append(Fact(event, detail))
        elif isinstance(detail, Draw):
            self.draws.setdefault(event.rank, {}).setdefault(detail.turn, []).append(Fact(event, detail))
        elif isinstance(detail, Epoch):
            self._epochs.setdefault(event.rank, {})[detail.number] = Fact(event, detail)
        return isinstance(detail, Inputs | Draw | Epoch)

    def has_stepped(self) -> bool:
        run = self._context.run
        return run is not None and any(rank.rows["subject"][rank.positions(Kind.PHASE)].any() for rank in run.ranks)

    def digests(self, rank: int, turn: int) -> tuple[tuple[Digest, ...], ...]:
        return tuple(call.detail.digests for call in self.inputs[rank][turn])

    def drawn(self, rank: int, turn: int) -> list[Fact[Draw]]:
        """Without what a loader draws, such as its augmentations."""
        draws, frames = self.draws.get(rank, {}).get(turn, []), self._context.frames
        return [
            draw for draw in draws if not any(frame.is_in("torch.utils.data") for frame in frames(draw.event.stack))
        ]

    def fed(self, rank: int, epoch: Epoch) -> set[int]:
        """Those of the first batches that a model got as they were."""
        given = {digest for turn in self.inputs.get(rank, {}) for call in self.digests(rank, turn) for digest in call}
        return {number for number, digest in enumerate(identities(epoch)) if digest in given}

    def windows(self, ranks: Sequence[int]) -> list[list[int]]:
        """The turns in which all these ranks recorded inputs: the first ones, and each later stretch."""
        windows: list[list[int]] = []
        for turn in sorted(set.intersection(*(set(self.inputs.get(rank, ())) for rank in ranks))):
            if not windows or turn - windows[-1][-1] > 10:
                windows.append([])
            windows[-1].append(turn)
        return windows

    def epochs_of(self, rank: int) -> list[Fact[Epoch]]:
        """A loader that is read between the steps, as for validation, is left out if another is known to feed them."""
        epochs = [epoch for _, epoch in sorted(self._epochs.get(rank, {}).items())]
        feeding = {epoch.detail.sampler_stack for epoch in epochs if self.fed(rank, epoch.detail)}
        return [epoch for epoch in epochs if not feeding or epoch.detail.sampler_stack in feeding]

    def epochs(self) -> list[Epochs]:
        lined_up: dict[Hashable, Epochs] = {}
        for rank in sorted(self._epochs):
            begun: Counter[Hashable] = Counter()
            for epoch in self.epochs_of(rank):
                lines = self._context.line(epoch.event.stack), self._context.line(epoch.detail.loader_stack)
                begun[lines] += 1
                lined_up.setdefault((lines, begun[lines]), {})[rank] = epoch
        return list(lined_up.values())

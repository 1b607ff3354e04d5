"""The one rank takes over the ranks' weights at each step, so that a difference does not carry into the next."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from zeroscope.capture.model.regions import TensorPiece
from zeroscope.simulate.twin.values import measuring, random_state
from zeroscope.simulate.twin.values.observer import Observer, Reference
from zeroscope.simulate.twin.values.tape import Subject, Tapes, ValuesMissing, assemble
from zeroscope.trace.step_notes import COMPARED_STEPS, StepNotes
from zeroscope.trace.twin_notes import Where


class Following(Observer, Reference):
    """It also has rank 0's random states and clock readings. It compares nothing: the launcher does."""

    def __init__(self, folder: Path, ranks: int) -> None:
        self._tapes = Tapes(folder, 0, ranks)
        self.notes = StepNotes()

    def cannot_reproduce(self, why: str) -> None:
        if why not in self.notes.limits:
            self.notes.limits.append(why)

    def state(self, subject: Subject, piece: TensorPiece | None, shared: str, where: Where, at_end: bool) -> None:
        entry = self._tapes.own.entries.get(subject.key)
        if at_end or where.step >= COMPARED_STEPS or piece is None or entry is None or entry.region is None:
            return
        if entry.region.whole == piece.region.whole:
            own = TensorPiece(piece.region, piece.values.cpu().reshape(-1))
            with suppress(ValuesMissing):  # Its own weights are then close enough, if all was equal so far.
                piece.values.copy_(assemble(self._tapes.pieces(entry), own).view(piece.values.shape))

    def output(self, subject: Subject, piece: TensorPiece, sum_length: int, where: Where) -> None:
        self.notes.roundoff = max(self.notes.roundoff, measuring.matmul_roundoff(piece.values))

    def share_random_state(self, key: str, where: Where) -> None:
        if (entry := self._tapes.own.entries.get(random_state.KEY + key)) is not None:
            random_state.restore(self._tapes.own.values(entry))

    def reading(self, key: str, value: Any, where: Where) -> Any:
        entry = self._tapes.own.entries.get(key)
        return value if entry is None else type(value)(self._tapes.own.values(entry).item())

"""What the parts that shorten a schedule share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Final

from zeroscope.capture.context import Context
from zeroscope.patching.patches import Patches
from zeroscope.simulate.rehearsal.files import OwnFiles
from zeroscope.simulate.rehearsal.notes import NoteWriter
from zeroscope.simulate.rehearsal.schedule.batches import Batches, most_batches
from zeroscope.simulate.stages import Stages
from zeroscope.trace.rehearsal_notes import Kept

MOST_ACCUMULATION: Final = 2
INTERVAL: Final = 2
"""The steps between evaluations and between saves. The first checkpoint then lies inside an epoch."""


@dataclass
class Shortening:
    context: Context
    patches: Patches
    notes: NoteWriter
    files: OwnFiles
    stages: Stages
    batches: Batches
    kept: Kept
    steps: int
    """What `--steps` asks for; 0 without it."""
    trainer: Any = None
    """The library's trainer that is at work, which runs and ends its own loop."""
    has_short_epoch: bool = False
    """An epoch of a hand-written loop was ended early."""

    @contextmanager
    def under(self, trainer: Any, accumulation: int) -> Iterator[None]:
        """An evaluation has an `accumulation` of 0. Training is cut even where the data is kept, so that it saves."""
        outer, self.trainer = self.trainer, trainer
        try:
            with self.batches.at_most(0 if self.kept.data and not accumulation else most_batches(accumulation)):
                yield
        finally:
            self.trainer = outer

    def cut_field(self, owner: object, name: str, most: int, what: str = "") -> None:
        """Lower a setting, if it is a whole number."""
        if type(true := getattr(owner, name, None)) is int:
            setattr(owner, name, self.notes.cut(what or name, true, most))

"""A rank's notes for the launcher."""

from __future__ import annotations

import os

import msgspec

from zeroscope.capture.context import Context
from zeroscope.trace.catalog import Frame, innermost_user_frame
from zeroscope.trace.rehearsal import Cut
from zeroscope.trace.rehearsal_notes import AnyNote, Part, Rehearsing, Shortened


class NoteWriter:
    def __init__(self, context: Context, rehearsing: Rehearsing) -> None:
        self._context, self._rehearsing, self._process = context, rehearsing, os.getpid()
        self._cuts: set[Cut] = set()
        self.has_cut_data = False

    def write(self, note: AnyNote) -> None:
        if self._rehearsing.part is not Part.REPEATED and os.getpid() == self._process:
            with self._rehearsing.notes_path(self._context.recorder.rank).open("ab") as file:
                file.write(msgspec.json.encode(note) + b"\n")

    def cut(self, what: str, true: int, most: int, is_data: bool = False) -> int:
        """The smaller of the two counts. If that is not the true one, the report says so."""
        if most < true and (cut := Cut(what, int(true), most)) not in self._cuts:
            self._cuts.add(cut)
            self.has_cut_data |= is_data
            self.write(Shortened(cut, is_data))
        return min(true, most)

    def site(self) -> Frame | None:
        """The user's line that is running."""
        return innermost_user_frame(self._context.recorder.catalog.stack(self._context.stacks.take()))

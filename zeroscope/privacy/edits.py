"""Replacements in a text, which keep its line numbers and can tell where a position has moved to."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from zeroscope.privacy.host_identity import HIDDEN


class Edit(NamedTuple):
    start: int
    end: int
    text: str = HIDDEN
    secret: str = ""
    """What stood there, if it is to be hidden wherever else it appears."""


class Edited:
    """Of edits that overlap, the one that starts first is made, and it covers the others."""

    def __init__(self, original: str, edits: Iterable[Edit]) -> None:
        made: list[Edit] = []
        for edit in sorted(edits, key=lambda edit: (edit.start, edit.end > edit.start, -edit.end)):
            if not made or edit.start >= made[-1].end:
                made.append(edit)
            elif edit.end > made[-1].end:
                made[-1] = made[-1]._replace(end=edit.end)
        pieces, at, length = [], 0, 0
        self._ends, self._new_ends, self._starts = [0], [0], []
        for start, end, text, _ in made:
            text += "\n" * (original.count("\n", start, end) - text.count("\n"))
            pieces += [original[at:start], text]
            at, length = end, length + start - at + len(text)
            self._starts.append(start)
            self._ends.append(end)
            self._new_ends.append(length)
        self.text = "".join(pieces) + original[at:]

    def moved(self, position: int) -> int:
        """A position inside an edit goes to the edit's start."""
        done = bisect_right(self._ends, position) - 1
        position = min([position, *self._starts[done : done + 1]])
        return self._new_ends[done] + position - self._ends[done]

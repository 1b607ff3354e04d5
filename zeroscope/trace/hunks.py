"""The difference between two texts, as hunks and as the lines of a diff."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from itertools import groupby
from typing import NamedTuple

from zeroscope.trace.edits import Hunk


class DiffLine(NamedTuple):
    sign: str
    """`-`, `+` or a space."""
    number: int
    """In the old text. An added line has the number of the one that it goes before."""
    text: str


def split_lines(text: str) -> list[str]:
    """As Python counts them: `str.splitlines` also breaks at a form feed."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _matcher(old: list[str], new: list[str]) -> SequenceMatcher[str]:
    if old[:1] == new[:1] == ["\n"]:  # In a cell it stands for the magic, so it must not match a later empty line.
        old, new = ["", *old[1:]], ["", *new[1:]]
    return SequenceMatcher(None, old, new, autojunk=len(old) > 2000)


def hunks_between(file: str, before: str, after: str, around: int = 0) -> list[Hunk]:
    """`around` unchanged lines stand on each side of a change."""
    old, new = split_lines(before), split_lines(after)
    hunks = []
    # Changes with a line or two between them read better as one.
    for group in _matcher(old, new).get_grouped_opcodes(max(around, 1)):
        group = group if around else [opcode for opcode in group if opcode[0] != "equal"]
        (_, start, _, new_start, _), (_, _, end, _, new_end) = group[0], group[-1]
        hunks.append(Hunk(file, start + 1, "".join(old[start:end]), "".join(new[new_start:new_end])))
    return hunks


def diff_lines(hunk: Hunk) -> Iterator[DiffLine]:
    old, new = split_lines(hunk.old), split_lines(hunk.new)
    for how, start, end, new_start, new_end in _matcher(old, new).get_opcodes():
        yield from (DiffLine(" " if how == "equal" else "-", hunk.line + at, old[at]) for at in range(start, end))
        yield from (DiffLine("+", hunk.line + end, text) for text in new[new_start:new_end] if how != "equal")


def unified(hunks: Iterable[Hunk]) -> str:
    """What `patch -p1` and `git apply` read."""
    lines = []
    for file, own in groupby(hunks, lambda hunk: hunk.file):
        lines += [f"--- a/{file.lstrip('/')}\n", f"+++ b/{file.lstrip('/')}\n"]
        shift = 0
        for hunk in own:
            old, new = len(split_lines(hunk.old)), len(split_lines(hunk.new))
            lines.append(f"@@ -{hunk.line - (not old)},{old} +{hunk.line + shift - (not new)},{new} @@\n")
            for sign, _, text in diff_lines(hunk):
                lines.append(sign + text + "\n\\ No newline at end of file\n" * (not text.endswith("\n")))
            shift += new - old
    return "".join(lines)

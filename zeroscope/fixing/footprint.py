"""What a run did beside its tensors: how often each line ran, and what each file got. Compares two of them."""

from __future__ import annotations

import ast
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zeroscope.analysis.twin.printed import numbers_differ, words_and_numbers
from zeroscope.fixing.changes import FileChange
from zeroscope.formatting import counted
from zeroscope.privacy.shortening import shorten
from zeroscope.syntax.tree import Function

_LONGEST_QUOTE = 80


class Contents(NamedTuple):
    digest: str
    """Empty for a file whose tensors the twin has compared."""
    lines: Sequence[str] | None = None
    """Of a text file that is small enough to compare."""


@dataclass(frozen=True)
class Footprint:
    counts: Sequence[Mapping[str, Mapping[int, int]]]
    """For each rank, by file and then by line."""
    files: Mapping[str, Contents]
    """All that the run wrote."""

    def times(self, file: str, line: int) -> list[int]:
        """For each rank."""
        return [rank.get(file, {}).get(line, 0) for rank in self.counts]


class _Line(NamedTuple):
    file: str
    before: int
    after: int
    may_spread: bool
    """Ranks that ran it less than others may catch up."""


def _comparable(file: str, change: FileChange, has_moves: bool) -> Iterator[_Line]:
    """Statements that have lines of their own in both texts, and so give the same events each time that they run."""
    moved = {kept.before for kept in change.moved}
    for before, after in change.kept:
        if not (isinstance(before, ast.stmt) and isinstance(after, ast.stmt)):
            continue
        if isinstance(before, ast.Import | ast.ImportFrom):
            continue  # The ranks run the imports of an earlier cell only when an edit has changed that cell.
        if change.before.has_own_lines([before]) and change.after.has_own_lines([after]):
            may_be_called = has_moves and isinstance(change.before.tree.scope(before), Function)
            yield _Line(file, before.lineno, after.lineno, before in moved or may_be_called)


def _lines(reference: Footprint, patched: Footprint, changes: Mapping[str, FileChange]) -> Iterator[_Line]:
    has_moves = any(change.moved for change in changes.values())
    for file, change in changes.items():
        yield from _comparable(file, change, has_moves)
    ranks = (*reference.counts, *patched.counts)
    ran = {(file, line) for rank in ranks for file in rank.keys() - changes.keys() for line in rank[file]}
    yield from (_Line(file, line, line, has_moves) for file, line in sorted(ran))


def line_differences(
    reference: Footprint, patched: Footprint, changes: Mapping[str, FileChange], repeated: Footprint | None = None
) -> Iterator[tuple[str, int, str]]:
    """The file, the line and how it differs. What differs in `repeated`, the reference run again, is left out."""
    for line in _lines(reference, patched, changes):
        before, after = reference.times(line.file, line.before), patched.times(line.file, line.after)
        if repeated is not None and repeated.times(line.file, line.before) != before:
            continue
        for rank, (old, new) in enumerate(zip(before, after, strict=True)):
            if not old <= new <= (max(before) if line.may_spread else old):
                yield line.file, line.before, f"ran {counted(new, 'time')} on rank {rank}, and {old} in the original"
                break


def _why_texts_differ(before: Sequence[str], after: Sequence[str], again: Sequence[str], allowance: float) -> str:
    if len(before) != len(after):
        return f"has {counted(len(after), 'line')}, and {len(before)} in the original" * (len(again) == len(before))
    old, new, repeats = ([words_and_numbers(line) for line in lines] for lines in (before, after, again))
    # A column that changes from run to run, such as a duration, is left out of every row.
    noisy = {
        (words, column)
        for (words, numbers), (_, repeated) in zip(old, repeats, strict=False)
        for column, (number, repeat) in enumerate(zip(numbers, repeated, strict=False))
        if number != repeat
    }
    for number, ((words, numbers), (new_words, new_numbers)) in enumerate(zip(old, new, strict=True)):
        if number >= len(repeats) or repeats[number][0] != words:
            continue
        pairs = (
            pair for column, pair in enumerate(zip(numbers, new_numbers, strict=False)) if (words, column) not in noisy
        )
        if words != new_words or (allowance < math.inf and any(numbers_differ(*pair, allowance) for pair in pairs)):
            ours, theirs = (shorten(lines[number].strip(), _LONGEST_QUOTE) for lines in (after, before))
            return f"has `{ours}` on line {number + 1}, and `{theirs}` in the original"
    return ""


def _why_contents_differ(before: Contents, after: Contents, again: Contents, allowance: float) -> str:
    if before.lines is None or after.lines is None or again.lines is None or before.digest == after.digest:
        return ""
    texts = (before.lines, after.lines, again.lines)
    # Ranks that append to one file do so in any order.
    in_any_order = _why_texts_differ(sorted(texts[0]), sorted(texts[1]), sorted(texts[2]), allowance)
    return in_any_order and _why_texts_differ(*texts, allowance)


def _by_pattern(footprint: Footprint) -> dict[str, list[str]]:
    """A name may hold the time or a process id."""
    found = defaultdict[str, list[str]](list)
    for name in sorted(footprint.files):
        found[re.sub(r"\d+", "0", name)].append(name)
    return found


def file_differences(
    reference: Footprint, patched: Footprint, allowance: float, repeated: Footprint | None = None
) -> Iterator[str]:
    """Text is compared, with numbers up to `allowance`. What differs in `repeated` is left out."""
    repeated = repeated or reference
    old, new, again = map(_by_pattern, (reference, patched, repeated))
    is_steady = old.keys() == again.keys()
    for pattern in sorted(old.keys() | new.keys()):
        if len(old[pattern]) == len(new[pattern]) == len(again[pattern]):
            for names in zip(old[pattern], new[pattern], again[pattern], strict=True):
                contents = (run.files[name] for run, name in zip((reference, patched, repeated), names, strict=True))
                before, after, repeat = contents
                if why := _why_contents_differ(before, after, repeat, allowance):
                    yield f"{names[1]} {why}"
        elif len(old[pattern]) == len(again[pattern]) and (is_steady or old[pattern]):
            name = min(set(old[pattern]) ^ set(new[pattern]))
            yield f"{name} is written only {'with' if name in patched.files else 'without'} the edit"


def unread_differences(reference: Footprint, patched: Footprint) -> list[str]:
    """The files that hold other bytes, in a format that is neither text nor tensors."""
    both = ((name, reference.files[name], patched.files[name]) for name in patched.files if name in reference.files)
    return [
        name for name, before, after in both if before.digest != after.digest and None in (before.lines, after.lines)
    ]

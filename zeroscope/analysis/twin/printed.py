"""Compares what two runs printed: the words exactly, and the numbers up to rounding."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from difflib import SequenceMatcher
from typing import Final, NamedTuple

from zeroscope.trace.twin_notes import Found, Printed
from zeroscope.trace.verdict import Moment
from zeroscope.trace.verification import Difference, Quantity

_NUMBER: Final = re.compile(r"(?<![\w.])[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?|nan\b|inf\b)")
_INCIDENTAL: Final = re.compile(
    r"\d{4}[-/]\d\d[-/]\d\d|\d+:\d\d:\d\d(?:[.,]\d+)?|0x[0-9a-f]{6,}|\btmp\w{8}\b"
    r"|, (?:grad_fn=<\w+>|requires_grad=True)"
)
"""Dates, times, addresses, temporary names, and autograd's part of a printed tensor."""
_LONGEST_SHOWN: Final = 120


class _Line(NamedTuple):
    words: str
    numbers: tuple[str, ...]
    printed: Printed


def _parse(printed: Printed) -> _Line:
    text = _INCIDENTAL.sub("", printed.text)
    return _Line("".join(_NUMBER.sub("#", text).split()), tuple(_NUMBER.findall(text)), printed)


def _is_integer(number: str) -> bool:
    return number.lstrip("+-").isdigit()


def _differ(ours: str, theirs: str, share: float) -> bool:
    first, second = Decimal(ours), Decimal(theirs)
    if not (first.is_finite() and second.is_finite()):
        return ours.lstrip("+") != theirs.lstrip("+")
    if _is_integer(ours) and _is_integer(theirs):
        return first != second
    # A float loses its trailing zeros when it is printed, so the finer of the two tells where they were rounded.
    last_digit = Decimal(1).scaleb(min(int(first.as_tuple().exponent), int(second.as_tuple().exponent)))
    return abs(first - second) > last_digit + Decimal(share) * max(abs(first), abs(second))


def _pairs(ours: list[_Line], theirs: list[_Line]) -> Iterator[tuple[_Line | None, _Line | None]]:
    words = [[line.words for line in lines] for lines in (ours, theirs)]
    if words[0] == words[1]:
        yield from zip(ours, theirs, strict=True)
        return
    for _, start, stop, other_start, other_stop in SequenceMatcher(None, words[0], words[1]).get_opcodes():
        for offset in range(max(stop - start, other_stop - other_start)):
            yield (
                ours[start + offset] if start + offset < stop else None,
                theirs[other_start + offset] if other_start + offset < other_stop else None,
            )


def _shown(line: _Line | None, other: _Line | None) -> str:
    """Of a long text, the part from shortly before where it first differs from the other."""
    if line is None:
        return "nothing"
    text, rival = (" ".join(one.printed.text.split()) if one else "" for one in (line, other))
    same = next((at for at, pair in enumerate(zip(text, rival, strict=False)) if pair[0] != pair[1]), 0)
    start = max(same - _LONGEST_SHOWN // 2, 0) if len(text) > _LONGEST_SHOWN else 0
    part = text[start : start + _LONGEST_SHOWN].replace("`", "'")
    return f"`{'...' * (start > 0)}{part}{'...' * (start + _LONGEST_SHOWN < len(text))}`"


def differing_lines(
    rank: int, sharded: Sequence[Printed], twin: Sequence[Printed], share: float, again: Sequence[Printed] | None = None
) -> Iterator[Found]:
    """`again` is what the twin printed in another run. Whatever changed between the two is left out."""
    ours, theirs = list(map(_parse, sharded)), list(map(_parse, twin))
    repeats = {id(one): other for one, other in _pairs(theirs, list(map(_parse, again))) if one} if again else {}
    last = sharded[0] if sharded else None
    for line, other in _pairs(ours, theirs):
        repeat = repeats.get(id(other), other)
        if other and (repeat is None or repeat.words != other.words):
            continue
        measured = False
        if line and other and repeat and line.words == other.words:
            numbers = zip(line.numbers, other.numbers, repeat.numbers, strict=False)
            differing = [(a, b) for a, b, c in numbers if b == c and _differ(a, b, share)]
            if not differing:
                last = line.printed
                continue
            measured = not all(_is_integer(a) and _is_integer(b) for a, b in differing)
        last = line.printed if line else last
        where = last.where if last else twin[0].where
        difference = Difference(
            Quantity.PRINTED, rank, where.step, _shown(line, other), _shown(other, line),
            site=(line or other).printed.where.site if line or other else None,  # type: ignore[union-attr]
            moment=Moment(rank, where.position) if last else None,
        )  # fmt: skip
        # Words and counts may describe the sharding itself.
        yield Found(
            difference, where.time if last else 2**62, needs_finding=not measured, if_ended=not (line and other)
        )

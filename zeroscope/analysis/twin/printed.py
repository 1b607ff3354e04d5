"""Compares what two runs printed: the words exactly, and the numbers up to rounding."""

from __future__ import annotations

import math
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from decimal import Decimal
from difflib import SequenceMatcher
from itertools import takewhile
from typing import Final, NamedTuple

from zeroscope.analysis.twin.results import RunResult
from zeroscope.privacy.shortening import shorten, without_secrets
from zeroscope.trace.events import Collective, Kind
from zeroscope.trace.run import Run
from zeroscope.trace.twin_notes import Extracted, Mismatch, Printed, Strength
from zeroscope.trace.verdict import Moment
from zeroscope.trace.verification import Difference, Quantity

_NUMBER: Final = re.compile(r"(?<![\w.])[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?|nan\b|inf\b)")
_INCIDENTAL: Final = re.compile(
    r"\d{4}[-/]\d\d[-/]\d\d|\d+:\d\d:\d\d(?:[.,]\d+)?|0x[0-9a-f]{6,}|\btmp\w{8}\b"
    r"|, (?:grad_fn=<\w+>|requires_grad=True)"
)
"""Dates, times, addresses, temporary names, and autograd's part of a printed tensor."""
_LONGEST_SHOWN: Final = 120
_COMBINING: Final = ("all_reduce", "reduce", "all_gather", "gather")
_COLLECTIVE_WRAPPERS: Final = (
    "torch.distributed.distributed_c10d",
    "torch.distributed.c10d_logger",
    "deepspeed.comm",
    "accelerate",
)
"""They start a collective on the program's behalf."""


class _Line(NamedTuple):
    words: str
    numbers: tuple[str, ...]
    printed: Printed


def words_and_numbers(line: str) -> tuple[str, tuple[str, ...]]:
    text = _INCIDENTAL.sub("", line)
    return "".join(_NUMBER.sub("#", text).split()), tuple(_NUMBER.findall(text))


def _parse(printed: Printed) -> _Line:
    return _Line(*words_and_numbers(printed.text), printed)


def _is_integer(number: str) -> bool:
    return number.lstrip("+-").isdigit()


def numbers_differ(first_text: str, second_text: str, allowance: float) -> bool:
    first, second = Decimal(first_text), Decimal(second_text)
    if not (first.is_finite() and second.is_finite()):
        return first_text.lstrip("+") != second_text.lstrip("+")
    if _is_integer(first_text) and _is_integer(second_text):
        return first != second
    # A float loses its trailing zeros when it is printed, so the finer of the two tells where they were rounded.
    last_digit = Decimal(1).scaleb(min(int(first.as_tuple().exponent), int(second.as_tuple().exponent)))
    return abs(first - second) > last_digit + Decimal(allowance) * max(abs(first), abs(second))


def _aligned(first: list[_Line], second: list[_Line]) -> Iterator[tuple[_Line | None, _Line | None]]:
    words = [[line.words for line in lines] for lines in (first, second)]
    if words[0] == words[1]:
        yield from zip(first, second, strict=True)
        return
    for _, start, stop, other_start, other_stop in SequenceMatcher(None, words[0], words[1]).get_opcodes():
        for offset in range(max(stop - start, other_stop - other_start)):
            yield (
                first[start + offset] if start + offset < stop else None,
                second[other_start + offset] if other_start + offset < other_stop else None,
            )


def quoted(printed: Difference) -> tuple[str, str]:
    """Both runs' lines for a report. Of a long line, the part from shortly before the first difference."""
    texts = [" ".join(without_secrets(text).split()) for text in (printed.sharded, printed.unsharded)]
    same = len(list(takewhile(lambda characters: len(set(characters)) == 1, zip(*texts, strict=False))))
    start = same - _LONGEST_SHOWN // 2
    if shorten(texts[0], _LONGEST_SHOWN, start) == shorten(texts[1], _LONGEST_SHOWN, start):
        start = 0  # The difference is in an array, of which no part is shown without its start.
    sharded, unsharded = (shorten(text, _LONGEST_SHOWN, start).replace("`", "'") for text in texts)
    return f"`{sharded}`" if sharded else "nothing", f"`{unsharded}`" if unsharded else "nothing"


def differing_lines(
    rank: int,
    sharded: Sequence[Printed],
    twin: Sequence[Printed],
    allowance: float,
    second_twin: Sequence[Printed] | None = None,
) -> Iterator[Mismatch]:
    """Their texts are whole, and not yet `quoted`. Whatever changes between two twins is left out."""
    twin_lines = list(map(_parse, twin))
    repeats = {}
    if second_twin:
        repeats = {id(line): again for line, again in _aligned(twin_lines, list(map(_parse, second_twin))) if line}
    last = sharded[0] if sharded else None
    for line, twin_line in _aligned(list(map(_parse, sharded)), twin_lines):
        last = line.printed if line else last
        repeat = repeats.get(id(twin_line), twin_line)
        if twin_line and (repeat is None or repeat.words != twin_line.words):
            continue
        strength = Strength.NEEDS_FINDING  # Words and counts may describe the sharding itself.
        if line and twin_line and repeat and line.words == twin_line.words:
            numbers = zip(line.numbers, twin_line.numbers, repeat.numbers, strict=False)
            stable = [(number, twins) for number, twins, repeated in numbers if twins == repeated]
            differing = [number for pair in stable if numbers_differ(*pair, allowance) for number in pair]
            if not differing:
                continue
            strength = strength if all(map(_is_integer, differing)) else Strength.ORDINARY
        present = [either.printed for either in (line, twin_line) if either]
        where = last.where if last else present[0].where
        difference = Difference(
            Quantity.PRINTED, rank, where.step, line.printed.text if line else "",
            twin_line.printed.text if twin_line else "", site=present[0].where.site,
            moment=Moment(rank, where.position) if last else None,
        )  # fmt: skip
        time = where.time if last else 2**62
        yield Mismatch(difference, time, strength=strength, needs_both_finished=len(present) == 1)


def differing_extractions(sharded: Sequence[Extracted], twin: Sequence[Extracted], allowance: float) -> list[Extracted]:
    """The sharded run's, where the same call took other numbers out of a tensor in the twin."""
    totals = {extracted.key: extracted.total for extracted in twin}
    pairs = ((extracted, totals.get(extracted.key, extracted.total)) for extracted in sharded)
    return [
        extracted
        for extracted, total in pairs
        if total != extracted.total and not math.isclose(float(total), float(extracted.total), rel_tol=allowance)
    ]


def _own_reductions(run: Run, rank: int) -> list[int]:
    """The positions of the collectives by which the program itself combines the ranks' numbers."""
    positions = []
    for event in run.events(run.rank(rank), run.rank(rank).positions(Kind.COLLECTIVE)):
        if isinstance(event.detail, Collective) and event.detail.operation in _COMBINING:
            callers = [frame for frame in run.catalog.stack(event.stack) if not frame.is_in(*_COLLECTIVE_WRAPPERS)]
            if callers and callers[-1].user:
                positions.append(event.position)
    return positions


def first_wrong_extraction(rank: int, sharded: RunResult, twin: RunResult, allowance: float) -> float:
    """The time from which a rank has numbers out of tensors that differ from the twin's. Infinity if it never has.

    A program that combines the ranks' numbers before it prints them may be adding up shards, so those do not count.
    """
    if not (differing := differing_extractions(sharded.extracted[rank], twin.extracted[rank], allowance)):
        return math.inf
    positions = [printed.where.position for printed in sharded.printed[rank]]
    times = [printed.where.time for printed in sharded.printed[rank]]
    lines_after_reduction = {bisect_left(positions, position) for position in _own_reductions(sharded.run, rank)}
    counted = (found.time for found in differing if bisect_left(times, found.time) not in lines_after_reduction)
    return next(counted, math.inf)

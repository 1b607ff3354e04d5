"""Finds known secrets in text, however they were printed, in time that grows only with the text."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Final
from urllib.parse import quote, quote_plus

SHORTEST: Final = 6
"""A shorter value would be found by chance all over."""
_FEW: Final = 64
_MOST_LENGTHS: Final = 8
_CUT: Final = re.compile(r"…|\.\.\.|\*\*\*|\Z")
_KEPT_BY_A_CUT: Final = 8


def _spellings(secret: str) -> set[str]:
    """As it is, and after `repr`, JSON, two of those, a URL's or a shell's quoting; and line by line."""
    data = secret.encode(errors="replace")
    found = {secret, secret.strip(), repr(data)[2:-1]}
    for _ in range(2):
        for spelling in list(found):
            found |= {
                repr(spelling)[1:-1],
                ascii(spelling)[1:-1],
                repr(f'"{spelling}')[2:-1],
                json.dumps(spelling)[1:-1],
            }
            found.add(json.dumps(spelling, ensure_ascii=False)[1:-1])
    found |= {quote(data), quote(data, safe=""), quote_plus(data), shlex.quote(secret).strip("'")}
    lines = (line.strip() for line in secret.splitlines())
    return found | {line for line in lines if not line.startswith("-----")}


def _shared_length(text: str, start: int, spelling: str) -> int:
    low, high = 0, len(spelling)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if text.startswith(spelling[low:middle], start + low) else (low, middle - 1)
    return low


def _is_chance(text: str, start: int, end: int) -> bool:
    """A short password that is a word or a number is not sought inside a longer one."""
    if end - start >= 12:
        return False
    found, before, after = text[start:end], text[max(start - 2, 0) : start], text[end : end + 1]
    if found.isdigit():
        return before.removesuffix(".")[-1:].isdigit() or after.isdigit()
    return found.isalpha() and (before[-1:].isalpha() or after.isalpha())


class SecretSearch:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._by_start: dict[str, dict[int, set[str]]] = {}
        """The spellings by their first characters, then by their length."""
        for secret in secrets:
            for spelling in _spellings(secret):
                if len(spelling) >= SHORTEST:
                    self._by_start.setdefault(spelling[:SHORTEST], {}).setdefault(len(spelling), set()).add(spelling)
        self._lengths = {start: sorted(sized, reverse=True) for start, sized in self._by_start.items()}

    def _starts(self, text: str) -> Iterable[int]:
        if len(self._by_start) > _FEW:
            return (at for at in range(len(text)) if text[at : at + SHORTEST] in self._by_start)
        starts = []
        for start in self._by_start:
            at = -1
            while (at := text.find(start, at + 1)) >= 0:
                starts.append(at)
        return sorted(starts)

    def _length_at(self, text: str, at: int) -> int:
        start = text[at : at + SHORTEST]
        sized, lengths = self._by_start[start], self._lengths[start]
        if len(lengths) > _MOST_LENGTHS * 8:
            # Too many begin alike to try each, so all that follows such a beginning in a word is taken for one.
            return len(text[at : at + lengths[0]].split(None, 1)[0]) if start.strip() else 0
        for length in lengths:
            if len(sized[length]) == 1 and text.startswith(next(iter(sized[length])), at):
                return length
            if len(sized[length]) > 1 and text[at : at + length] in sized[length]:
                return length
        # A library may have shortened its message, with the cut inside a secret.
        spellings = (
            spelling
            for length in lengths[:_MOST_LENGTHS]
            if len(sized[length]) <= _MOST_LENGTHS
            for spelling in sized[length]
        )
        shared = max((_shared_length(text, at, spelling[:512]) for spelling in spellings), default=0)
        if shared >= _KEPT_BY_A_CUT and _CUT.match(text, at + shared):
            return shared
        return shared if shared >= 512 else 0

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """The secrets' positions, in order and without overlaps."""
        end = 0
        for at in self._starts(text):
            if at >= end and (length := self._length_at(text, at)) and not _is_chance(text, at, at + length):
                end = at + length
                yield at, end

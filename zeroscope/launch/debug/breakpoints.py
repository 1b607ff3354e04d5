"""The places at which a run can be told to pause."""

from __future__ import annotations

from dataclasses import dataclass

FORMS = "finding, exception, module:PATTERN, gather:PATTERN, release:PATTERN, step:N or line:[FILE:]N"


@dataclass(frozen=True)
class Break:
    kind: str
    pattern: str = ""
    """Of a module's or weight's dotted name; for `line`, the end of a file's path."""
    number: int = 0


def parse(spec: str) -> Break:
    kind, colon, rest = spec.partition(":")
    if kind in ("finding", "exception") and not colon:
        return Break(kind)
    if kind in ("module", "gather", "release") and rest:
        return Break(kind, rest)
    if kind == "step" and rest.isdecimal():
        return Break(kind, number=int(rest))
    file, _, number = rest.rpartition(":")
    if kind == "line" and number.isdecimal() and int(number) > 0:
        return Break(kind, file, int(number))
    raise ValueError(f"{spec!r} is not a place to break at; use {FORMS}")

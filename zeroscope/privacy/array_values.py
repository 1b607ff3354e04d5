"""The numbers of printed tensors and arrays, which can go on for many lines."""

from __future__ import annotations

import re
from typing import Final

_FLOAT: Final = r"[-+]?+(?:\d++\.\d*+|\.\d++|\d++(?=e))(?:e[-+]?\d++)?+"
_NUMBER: Final = rf"(?:(?:{_FLOAT}|[-+]?+(?:\d++|nan|inf))j?+|True|False|--)"
_VALUE: Final = rf"{_NUMBER}(?: ?[-+](?:{_FLOAT}|\d++)j)?+"
_CALL: Final = (
    r"(?<![\w.])(?:[Tt]ensor|(?:masked_|Device)?[Aa]rray|matrix|tf\.Tensor)\((?:data=)?"
    rf"""(?=\[*+ *+(?:{_NUMBER}|b?["']))"""
)
_BARE: Final = (
    rf"(?<![\w\[\])])(?=\[++ *+{_VALUE}(?: ++(?:{_VALUE}|\.\.\.))++ *+(?:\]|…|$)|\[\[++ *+{_VALUE} *+\]++ *+(?:$|\[))"
)
"""NumPy's `str`, which has no commas."""
_LIST: Final = rf"(?<![\w\[\])])(?=\[++(?:{_FLOAT}(?:\]*+, \[*+|\])){{3}})"
_PRINTED: Final = re.compile(f"{_CALL}|{_BARE}")
_RAISED: Final = re.compile(f"{_CALL}|{_BARE}|{_LIST}")
_PART: Final = re.compile(rf"""[\s,]*+(?:(\[)|(\])|{_VALUE}|\.\.\.|b?'[^']*+'|b?"[^"]*+")""")
_PREFIX: Final = re.compile(r"(?:\[rank\d+\]:)?")


def _skip(line: str, at: int, depth: int) -> tuple[int, int]:
    """Where the values that start here end, and how many of their brackets are open at the end of the line."""
    while part := _PART.match(line, at):
        at, depth = part.end(), depth + bool(part[1]) - bool(part[2])
        if depth <= 0:
            return at, 0
    return (len(line), depth) if re.compile(r"[\s,]*+$").match(line, at) else (at, 0)


def hide_values(line: str, depth: int = 0, raised: bool = False) -> tuple[str, int]:
    """A line without the values, and the `depth` for the next. In an exception's text, lists of floats go too."""
    kept, at = [], 0
    if depth and (prefix := _PREFIX.match(line)):
        end, depth = _skip(line, prefix.end(), depth)
        if end > prefix.end():
            kept, at = [prefix[0], "..."], end
    # A traceback indents the code that it quotes.
    pattern = _RAISED if raised and not line.startswith("    ") else _PRINTED
    while not depth and ("[" in line or "(" in line) and (start := pattern.search(line, at)):
        end, depth = _skip(line, start.end(), 0)
        kept += [line[at : start.end()], "..." if start[0] else "[...]"]
        at = end
    return "".join(kept) + line[at:], depth


def past_array_at(text: str, position: int) -> int:
    """The end of the array or list of floats that `position` lies in. If there is none, `position` itself."""
    at = 0
    while (start := _RAISED.search(text, at)) and start.start() < position:
        at = max(_skip(text, start.end(), 0)[0], start.start() + 1)
        if at > position:
            return at
    return position


def without_values(message: str) -> str:
    lines, depth = [], 0
    for line in message.split("\n"):
        line, depth = hide_values(line, depth, raised=True)
        lines.append(line)
    return "\n".join(lines)

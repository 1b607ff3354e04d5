"""Lines for a terminal: wrapped, coloured, and with nothing in them that a terminal would obey."""

from __future__ import annotations

import re
import textwrap
from typing import Final

_STYLES: Final = {
    "error": "1;31",
    "warning": "1;33",
    "note": "1;36",
    "good": "1;32",
    "gutter": "34",
    "code": "36",
    "bold": "1",
    "dim": "2",
}
_ESCAPES: Final = re.compile(r"\x1b\[[0-9;]*m")


def visible(text: str) -> str:
    """One line, in which control characters and direction overrides are spelled out."""
    if text.isprintable():
        return text
    text = _ESCAPES.sub("", text).replace("\t", "    ")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shorten(text: str, length: int) -> str:
    """For a report, whose trace has been filtered. Other text is cut by `trace.secrets.shortening`."""
    return text if len(text) <= length else f"{text[: length - 3]}..."


class Styler:
    """Every piece of text that comes from a trace passes through one of these methods."""

    def __init__(self, color: bool, width: int) -> None:
        self.color = color
        self.width = max(width, 40)

    def paint(self, text: str, style: str = "") -> str:
        text = visible(text)
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if self.color and style and text else text

    def wrap(self, text: str, width: int, style: str = "") -> list[str]:
        """Prose as painted lines, with what stands in backticks marked as code."""
        lines = [
            line
            for paragraph in shorten(text, 4000).splitlines()
            for line in textwrap.wrap(
                visible(paragraph), max(width, 20), break_long_words=False, break_on_hyphens=False
            )
        ]
        if not self.color:
            return lines or [""]
        painted, in_code, paired = [], False, text.count("`") % 2 == 0
        for line in lines:
            pieces = []
            for number, piece in enumerate(line.split("`") if paired else [line]):
                in_code ^= number > 0
                pieces.append(self.paint(piece, "code" if in_code and style != "bold" else style))
            painted.append("`".join(pieces))
        return painted or [""]

    def hang(self, lead: str, text: str, lead_style: str = "", style: str = "") -> list[str]:
        """Prose that starts after `lead` and continues under its own start."""
        lead = visible(lead)
        indent = len(lead) if len(lead) < self.width // 2 else 4
        first, *rest = self.wrap(text, self.width - len(lead) if indent == len(lead) else self.width - 4, style)
        return [(self.paint(lead, lead_style) + first).rstrip(), *(" " * indent + line for line in rest)]


def length(painted: str) -> int:
    """The columns that a painted line takes."""
    plain = _ESCAPES.sub("", painted)
    if plain.isascii():
        return len(plain)
    from rich.cells import cell_len

    return cell_len(plain)

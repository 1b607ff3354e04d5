"""What came of `zeroscope fix`, for a terminal: the diff, and what its runs showed."""

from __future__ import annotations

from typing import Final

from zeroscope.report.pieces.terminal import Styler
from zeroscope.trace.edits import FixOutcome, Patch
from zeroscope.trace.hunks import split_lines, unified

STYLES: Final = {"+": "good", "-": "error", " ": "dim", "@": "gutter", "\\": "dim"}
"""By the first character of a diff's line."""
HEADINGS: Final = {
    FixOutcome.PROVEN: "a patch was run and is proven",
    FixOutcome.RUNS_CLEAN: "a patch runs clean, but is not proven",
    FixOutcome.DECLINED: "no patch",
    FixOutcome.NOTHING_TO_FIX: "nothing to fix",
}
_TONES: Final = {FixOutcome.DECLINED: "error", FixOutcome.RUNS_CLEAN: "warning"}


def _diff(patch: Patch, styler: Styler) -> list[str]:
    lines = [line.removesuffix("\n") for line in split_lines(unified(patch.hunks))]
    styles = ("bold" if line.startswith(("--- a/", "+++ b/")) else STYLES.get(line[:1], "") for line in lines)
    # A tab stays a tab, or the diff would not apply.
    return [
        "\t".join(styler.paint(part, style) for part in line.split("\t"))
        for line, style in zip(lines, styles, strict=True)
    ]


def blocks(patch: Patch, styler: Styler) -> list[list[str]]:
    declined = patch.outcome is FixOutcome.DECLINED
    heading = styler.hang("fix: ", HEADINGS[patch.outcome], _TONES.get(patch.outcome, "good"), "bold")
    heading += [line for title in patch.titles for line in styler.hang("  - ", title, "dim")]
    proof = [line for text in patch.shown for line in styler.hang("     shown: ", text, "good")]
    label = "   because: " if declined else " not shown: "
    proof += [line for text in patch.not_shown for line in styler.hang(label, text, "warning")]
    return [heading, _diff(patch, styler), proof] if patch.hunks else [heading + proof]


def render(patch: Patch, color: bool = False, width: int = 100) -> str:
    return "\n\n".join("\n".join(block) for block in blocks(patch, Styler(color, width)) if block) + "\n"

"""What a kind of finding means, or what may have caused an error message, as text for a terminal."""

from __future__ import annotations

import difflib
import re

from zeroscope.analysis.explain.messages import causes_of, lack_of_gpu_in
from zeroscope.analysis.rules.base import KindDoc
from zeroscope.analysis.rules.registry import KINDS
from zeroscope.errors import LaunchError
from zeroscope.report.pieces.terminal import Styler

_RUN_IT = "`zeroscope run train.py` finds the weight and the line, with no GPU."
_NO_GPU = (
    "The program was written for a GPU, and torch has none here. `zeroscope run -n 2 train.py` runs it unedited on CPU "
    "ranks, with the CPU standing in for CUDA and gloo for NCCL. If the program asks whether there is a GPU, "
    "add `--emulate-cuda` to run its CUDA code."
)


def _kind(doc: KindDoc, styler: Styler) -> list[str]:
    lines = styler.hang(f"{doc.name}: ", doc.summary, "bold")
    for paragraph in doc.explanation.strip().split("\n\n"):
        lines += ["", *styler.wrap(" ".join(paragraph.split()), styler.width)]
    for title, style, code in (("Wrong", "error", doc.wrong), ("Right", "good", doc.right)):
        if code:
            lines += ["", styler.paint(f"{title}:", style)]
            lines += [f"    {styler.paint(line, 'code')}".rstrip() for line in code.strip("\n").splitlines()]
    if doc.messages:
        lines += ["", styler.paint("Without zeroscope, it shows as:", "bold")]
        lines += [line for message in doc.messages for line in styler.hang("  - ", message)]
    return lines


def _causes(text: str, styler: Styler) -> list[str]:
    lines = []
    for message, kinds in causes_of(text):
        lines += [*styler.hang("message: ", message, "bold", "bold"), "In a sharded run, its likely causes are:"]
        width = max(map(len, kinds)) + 2
        lines += [
            *(line for kind in kinds for line in styler.hang(f"  {kind:<{width}}", KINDS[kind].summary, "error")),
            "",
        ]
    if lines:
        lines += styler.wrap(f"`zeroscope explain KIND` shows wrong and right code. {_RUN_IT}", styler.width)
    if message := lack_of_gpu_in(text):
        advice = [*styler.hang("message: ", message, "bold", "bold"), *styler.wrap(_NO_GPU, styler.width)]
        lines = [*advice, "", *lines] if lines else advice
    if lines:
        return lines
    if re.fullmatch(r"[\w-]+", text):
        near = difflib.get_close_matches(text, KINDS, 1)
        hint = f"did you mean {near[0]}?" if near else f"the kinds are {', '.join(KINDS)}"
        raise LaunchError(f"there is no kind of finding called {text!r}; {hint}")
    return styler.wrap(
        f"This is not a message that sharding is known to cause. If it is the cause, {_RUN_IT}", styler.width
    )


def explain(text: str, color: bool, width: int) -> str:
    """`text` is a kind, a message or a traceback. With none, it lists the kinds."""
    styler, column = Styler(color, width), max(map(len, KINDS)) + 2
    if not text:
        lines = [line for name, doc in KINDS.items() for line in styler.hang(f"{name:<{column}}", doc.summary, "bold")]
    else:
        lines = _kind(KINDS[text], styler) if text in KINDS else _causes(text, styler)
    return "\n".join(lines) + "\n"

"""`zeroscope explain`: what a kind of finding means, or what may have caused an error message."""

from __future__ import annotations

import difflib
import re
import sys
from argparse import REMAINDER, ArgumentParser, Namespace

from zeroscope.analysis.kinds import KINDS
from zeroscope.analysis.messages import causes_of
from zeroscope.analysis.rule import Lesson
from zeroscope.cli.report import show, terminal_style
from zeroscope.launch.options import LaunchError
from zeroscope.report.terminal import Pen

_RUN_IT = "`zeroscope run train.py` finds the weight and the line, with no GPU."


def configure(parser: ArgumentParser) -> None:
    parser.usage = "zeroscope explain [KIND | MESSAGE | -]"
    help = "a kind, such as unguarded-read; an error message or a traceback; or - to read one from standard input"
    parser.add_argument("words", nargs=REMAINDER, metavar="KIND|MESSAGE|-", help=help)


def _lesson(lesson: Lesson, pen: Pen) -> list[str]:
    lines = pen.hang(f"{lesson.name}: ", lesson.summary, "bold")
    for paragraph in lesson.explanation.strip().split("\n\n"):
        lines += ["", *pen.wrap(" ".join(paragraph.split()), pen.width)]
    for title, style, code in (("Wrong", "error", lesson.wrong), ("Right", "good", lesson.right)):
        if code:
            lines += ["", pen.paint(f"{title}:", style)]
            lines += [f"    {pen.paint(line, 'code')}".rstrip() for line in code.strip("\n").splitlines()]
    if lesson.messages:
        lines += ["", pen.paint("Without zeroscope, it shows as:", "bold")]
        lines += [line for message in lesson.messages for line in pen.hang("  - ", message)]
    return lines


def _causes(text: str, pen: Pen) -> list[str]:
    lines = []
    for message, kinds in causes_of(text):
        lines += [*pen.hang("message: ", message, "bold", "bold"), "In a sharded run, its likely causes are:"]
        width = max(map(len, kinds)) + 2
        lines += [
            *(line for kind in kinds for line in pen.hang(f"  {kind:<{width}}", KINDS[kind].summary, "error")),
            "",
        ]
    if lines:
        return [*lines, *pen.wrap(f"`zeroscope explain KIND` shows wrong and right code. {_RUN_IT}", pen.width)]
    if re.fullmatch(r"[\w-]+", text):
        near = difflib.get_close_matches(text, KINDS, 1)
        hint = f"did you mean {near[0]}?" if near else f"the kinds are {', '.join(KINDS)}"
        raise LaunchError(f"there is no kind of finding called {text!r}; {hint}")
    return pen.wrap(f"This is not a message that sharding is known to cause. If it is the cause, {_RUN_IT}", pen.width)


def execute(arguments: Namespace) -> int:
    pen, text = Pen(*terminal_style()), " ".join(arguments.words)
    if text == "-" and not (text := sys.stdin.buffer.read().decode(errors="replace").strip()):
        raise LaunchError("standard input is empty; pipe an error message or a traceback into `zeroscope explain -`")
    if not text:
        width = max(map(len, KINDS)) + 2
        lines = [line for name, one in KINDS.items() for line in pen.hang(f"{name:<{width}}", one.summary, "bold")]
    else:
        lines = _lesson(KINDS[text], pen) if text in KINDS else _causes(text, pen)
    show("\n".join(lines) + "\n")
    return 0

"""What a kind of finding means, or what a log or an error message shows, as text for a terminal."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Sequence
from typing import IO

from zeroscope.analysis.explain.library_errors import errors_in
from zeroscope.analysis.explain.messages import causes_of, lack_of_gpu_in
from zeroscope.analysis.rules.base import KindDoc
from zeroscope.analysis.rules.registry import KINDS
from zeroscope.api.trace import Trace
from zeroscope.errors import LaunchError
from zeroscope.readers.log.reader import read_log
from zeroscope.report.pieces.terminal import Styler
from zeroscope.report.privacy import scrub
from zeroscope.trace.events import Raised
from zeroscope.trace.limits import TraceError

_RUN_IT = "`zeroscope run train.py` finds the weight and the line, with no GPU."
_NO_GPU = (
    "The program was written for a GPU, and torch has none here. `zeroscope run -n 2 train.py` runs it unedited on CPU "
    "ranks, with the CPU standing in for CUDA and gloo for NCCL. If the program asks whether there is a GPU, "
    "add `--emulate-cuda` to run its CUDA code."
)
_NOT_KNOWN = f"This is not a message that sharding is known to cause. If it is the cause, {_RUN_IT}"
_NO_FAILURE = (
    "The log shows no failure of a rank: no time-out, no exit, and no traceback near its end. If the job still hangs, "
    "run `zeroscope attach` on its node. If it has died, give its standard error too."
)
_LINES_OF_A_LOG = 10
_LOG_NAME = re.compile(r"\S+\.(?:log|out|err|txt)|[./~]\S*/\S+")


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
    return lines


def _library_errors(text: str, styler: Styler) -> list[str]:
    lines: list[str] = []
    for message, why, cures in errors_in(text):
        lines += [""] * bool(lines)
        lines += [*styler.hang("message: ", message, "bold", "bold"), *styler.hang("why: ", why, "bold")]
        for cure in cures:
            lines += styler.hang("help: ", cure.text, "good")
            lines += [f"    {styler.paint(line, 'code')}" for line in cure.code.splitlines()]
    return lines


def explain_word(text: str, color: bool, width: int) -> str | None:
    """Describe a kind, or with no text list the kinds. None for a text that can be a message."""
    styler, column = Styler(color, width), max(map(len, KINDS)) + 2
    if not text:
        lines = [line for name, doc in KINDS.items() for line in styler.hang(f"{name:<{column}}", doc.summary, "bold")]
    elif text in KINDS:
        lines = _kind(KINDS[text], styler)
    elif re.fullmatch(r"[\w-]+", text) and not _causes(text, styler):
        near = difflib.get_close_matches(text, KINDS, 1)
        hint = f"did you mean {near[0]}?" if near else f"the kinds are {', '.join(KINDS)}"
        raise LaunchError(f"there is no kind of finding called {text!r}; {hint}")
    else:
        return None
    return "\n".join(lines) + "\n"


def are_logs(words: Sequence[str]) -> bool:
    """A word that only looks like a log's name counts too, so that a mistyped one is not taken for a message."""
    named = (word not in KINDS and (os.path.exists(word) or _LOG_NAME.fullmatch(word)) for word in words)
    return bool(words) and all(named)


def _first_failures(trace: Trace) -> str:
    """The exceptions and last words behind the first finding, with their functions, and not those of the cascade."""
    run, told = trace.run, []
    for moment in trace.findings[0].moments[:1] if trace.findings else ():
        event, ended = run.event(moment.rank, moment.position), run.rank(moment.rank).exit
        if isinstance(raised := event.detail, Raised) and not raised.in_collective:
            told += [f"in {frame.name}" for frame in run.catalog.stack(event.stack)]
            told.append(f"{raised.type_name}: {raised.message}")
        elif ended is not None and "Watchdog" not in ended.last_words:
            told.append(ended.last_words)
    return "\n".join(told)


def explain_log(files: Sequence[IO[bytes]], color: bool, width: int) -> tuple[str, Trace | None]:
    """The report on the logs of one job, and their trace. A text with no rank's failure in it is only looked up."""
    styler = Styler(color, width)
    try:
        run, end = read_log(files)
    except TraceError as error:
        raise TraceError(f"cannot read the log: {error}") from None
    if run is None:
        if not end.strip():
            raise LaunchError("the input is empty; give `zeroscope explain` a log, a traceback or an error message")
        refused, likely = _library_errors(end, styler), _causes(end.strip(), styler)
        lines = [*refused, *[""] * bool(refused and likely), *likely] or styler.wrap(
            _NO_FAILURE if end.count("\n") > _LINES_OF_A_LOG else _NOT_KNOWN, width
        )
        return "\n".join(lines) + "\n", None
    trace = Trace(*scrub(run, Trace(run).verdict))
    causes = _causes(_first_failures(trace), styler)
    return trace.report(color=color, width=width) + "".join(f"\n{line}" for line in causes) + "\n" * bool(causes), trace

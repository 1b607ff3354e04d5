"""`zeroscope explain`: what a kind of finding means, or what went wrong in a job, by its log or an error message."""

from __future__ import annotations

import io
import os
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path


def configure(parser: ArgumentParser) -> None:
    parser.usage = "zeroscope explain [-o FILE] [KIND | MESSAGE | LOG ... | -]"
    help = "also save what a log shows, as `report -o` does"
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=help)
    help = "a kind, such as unguarded-read; an error message; the log files of one job; or - for standard input"
    parser.add_argument("words", nargs=REMAINDER, metavar="KIND|MESSAGE|LOG|-", help=help)


def execute(arguments: Namespace) -> int:
    from zeroscope.api.display.console import show, terminal_style
    from zeroscope.api.errors import LaunchError
    from zeroscope.api.explain import are_logs, explain_log, explain_word
    from zeroscope.cli.output import implied_format, refuse_to_overwrite, write

    words, output = arguments.words, arguments.output
    if len(words) > 2 and words[-2] in ("-o", "--output"):  # A message may hold words that look like options.
        words, output = words[:-2], Path(words[-1])
    refuse_to_overwrite(output, words, "log")
    with ExitStack() as stack:
        if words == ["-"]:
            files = [sys.stdin.buffer]
        elif are_logs(words):
            files = [stack.enter_context(open(word, "rb")) for word in words]
        elif (text := explain_word(" ".join(words), *terminal_style())) is not None:
            show(text)
            return 0
        else:
            files = [io.BytesIO(os.fsencode(" ".join(words)))]
        text, trace = explain_log(files, *terminal_style())
    show(text)
    if output is not None:
        if trace is None:
            raise LaunchError(f"{output} was not written, as the text shows no rank's failure or stack")
        write(trace, output, implied_format(output) or "text")
    return 0

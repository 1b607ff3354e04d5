"""The `zeroscope` command. Each verb is a module, loaded only when it is used."""

from __future__ import annotations

import importlib
import os
import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from zeroscope.version import __version__

VERBS = {
    "run": "run a script on several ranks of this machine, and report what went wrong",
    "fix": "find a patch for what went wrong, and prove it by running it",
    "record": "run a script as one rank under any launcher, and record it",
    "attach": "say where the ranks of a running job stand, and why it hangs",
    "report": "render a trace, or the dumps of PyTorch's flight recorder",
    "compare": "tell how two runs differ",
    "explain": "find the first failure in a job's log, or describe an error message or a kind of finding",
    "demo": "run a small faulty program, and show its report and its patch",
    "doctor": "check this installation",
}


def _parser(chosen: str | None) -> ArgumentParser:
    parser = ArgumentParser("zeroscope", description="The debugger for sharded PyTorch training.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"zeroscope {__version__}")
    verbs = parser.add_subparsers(dest="verb", metavar="COMMAND", required=True)
    for verb, summary in VERBS.items():
        verb_parser = verbs.add_parser(
            verb, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )
        if verb == chosen:
            importlib.import_module(f"zeroscope.cli.{verb}").configure(verb_parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # The `deepspeed` launcher puts this before the module's own arguments.
    launcher_words = (words.pop(0),) if words and words[0].startswith(("--local_rank=", "--local-rank=")) else ()
    arguments = _parser(words[0] if words else None).parse_args(words or ["--help"])
    arguments.launcher_words = launcher_words
    try:
        status: int = importlib.import_module(f"zeroscope.cli.{arguments.verb}").execute(arguments)
    except KeyboardInterrupt:
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        from zeroscope.api.errors import one_line

        if (line := one_line(error)) is None:
            raise
        print(f"zeroscope: error: {line}", file=sys.stderr)
        return 2
    return status

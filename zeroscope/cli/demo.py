"""`zeroscope demo`: run one of the faulty programs that ship with the package, find its patch, and write its page."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from zeroscope.api.options import add_run_options, output_from, program_from
from zeroscope.demos import DEMOS


def configure(parser: ArgumentParser) -> None:
    listing = "; ".join(f"{name}: {summary}" for name, (_, summary) in DEMOS.items())
    parser.add_argument("name", nargs="?", default=next(iter(DEMOS)), choices=DEMOS, metavar="NAME", help=listing)
    add_run_options(parser)


def execute(arguments: Namespace) -> int:
    import contextlib
    import tempfile
    from importlib import resources
    from pathlib import Path

    from zeroscope.api.command import run_in_terminal
    from zeroscope.api.display.console import show
    from zeroscope.api.fixing.command import show_fix

    kind, summary = DEMOS[arguments.name]
    file = f"{arguments.name.replace('-', '_')}.py"
    arguments.ranks = arguments.ranks or 2
    arguments.output = arguments.output or f"zeroscope-{arguments.name}.html"
    output = output_from(arguments)
    show(f"Demo {arguments.name}: {summary}.\n")
    # A copy, so that the report names it as it would a user's script, not by a path into this package.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path(file).write_bytes(resources.files("zeroscope.demos").joinpath(file).read_bytes())
        program = program_from(Namespace(words=[file], module=False))
        trace = run_in_terminal(program, arguments, output, typed := f"zeroscope demo {arguments.name}")
        if found := any(finding.kind == kind for finding in trace.findings):
            show_fix(program, arguments, output, typed)
    others = ", ".join(name for name in DEMOS if name != arguments.name)
    show(f"\nWrote {output}\nOther demos: {others}\n")
    return 0 if found else 1

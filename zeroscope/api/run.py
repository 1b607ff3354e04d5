"""`zeroscope.run`: from a function or a script to a `Trace`."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from zeroscope.api import shell
from zeroscope.api.display.screen import Screen, Terminal
from zeroscope.api.follow import follow
from zeroscope.api.several_runs import run_several
from zeroscope.api.trace import Trace, write_report
from zeroscope.errors import LaunchError
from zeroscope.launch.options import FLAGS, Options
from zeroscope.launch.plan import Plan, make_plan
from zeroscope.launch.program.targets import Function, Program, program_for
from zeroscope.launch.supervisor.supervisor import Supervisor
from zeroscope.trace.limits import TraceError

Target = Callable[[], object] | str | os.PathLike[str]


def _program(target: Target, arguments: Sequence[str]) -> Program:
    if isinstance(arguments, str):
        raise LaunchError(f"args is a list of words, such as {arguments.split()!r}")
    words = tuple(map(str, arguments))
    if isinstance(target, str | os.PathLike):
        return program_for([os.path.expanduser(target), *words])
    if not callable(target):
        raise LaunchError(f"give a function or the path of a script to run, not {type(target).__name__}")
    from zeroscope.launch.program import pickling

    name = getattr(target, "__name__", type(target).__name__)
    with pickling.by_value_unless_importable(target):
        pickled, *_ = pickling.pack({name: target}, vars(sys.modules["__main__"]), shell.cell_name)
    file = getattr(getattr(target, "__code__", None), "co_filename", "")
    return Function(name, pickled, words, shell.cell_name(file) or file)


def plan_for(
    target: Target, ranks: int | None, arguments: Sequence[str], breaks: str | Iterable[str], given: Mapping[str, Any]
) -> Plan:
    options = Options.of(given, [name for name in FLAGS if name not in ("ranks", "breaks")])
    specs = (breaks,) if isinstance(breaks, str) else tuple(breaks)
    return make_plan(_program(target, arguments), replace(options, ranks=ranks, breaks=specs))


def screen_here(quiet: bool = False, chatter: bool = False, unfiltered: bool = False) -> Screen:
    if not quiet and shell.in_notebook():
        from zeroscope.api.display.cell_screen import CellScreen

        return CellScreen(chatter, unfiltered)
    return Screen() if quiet else Terminal(chatter)


def write(trace: Trace, path: Path) -> None:
    """What `-o` does. If that fails, the trace is saved elsewhere and the error says where."""
    try:
        if path.suffix.lower() == ".html":
            write_report(trace, path, "html")
        else:
            trace.save(path)
    except (OSError, TraceError) as error:
        spare = trace.save(Path(tempfile.gettempdir(), f"{trace.run.about.run_id}.zeroscope.json.gz"))
        raise TraceError(f"{error}; the trace is in {spare}") from None


def run(
    target: Target,
    ranks: int | None = None,
    *,
    args: Sequence[str] = (),
    quiet: bool = False,
    **options: Any,
) -> Trace:
    """Run a function or a script on every rank, and return what happened.

    A program that fails, hangs or is interrupted still gives a `Trace`; see its `verdict.failed` and `findings`.
    The keywords are the options of `zeroscope run`. `args` becomes `sys.argv[1:]`. With `quiet`, nothing is
    shown, and the output is in `trace.run.output`.
    """
    plan = plan_for(target, ranks, args, (), options)
    if plan.options.runs_several:
        return run_several(plan, screen_here(quiet))
    supervisor = Supervisor(plan)
    follow(supervisor, screen_here(quiet))
    return Trace(supervisor.snapshot())

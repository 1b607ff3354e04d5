"""`--verify`: a run, then its unsharded twin, and the `Trace` of the first with the outcome in it."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from zeroscope.analysis.twin.outcome import INTERRUPTED, Judge, Side, suspects, without_twin
from zeroscope.api.display.screen import Screen
from zeroscope.api.run import follow
from zeroscope.api.trace import Trace
from zeroscope.launch.plan import Plan
from zeroscope.launch.process.messages import Verifying
from zeroscope.launch.process.private_folder import PrivateFolder
from zeroscope.launch.supervisor.progress import Status
from zeroscope.launch.supervisor.supervisor import Supervisor
from zeroscope.trace.run import Ending, Line, Run
from zeroscope.trace.twin_notes import SHARDED, TWIN, read_notes, read_printed
from zeroscope.trace.verification import Verification


class _StatusOnly(Screen):
    """The twin prints what the run has printed, so only its progress is shown."""

    def __init__(self, screen: Screen, shown: Sequence[Line]) -> None:
        self._screen, self._shown = screen, shown

    def update(self, lines: Sequence[Line], unfinished: Sequence[Line], status: Status) -> None:
        self._screen.update((), (), replace(status, headline=f"unsharded twin: {status.headline}"))

    def rest(self, whole: Sequence[Line]) -> None:
        self._screen.rest(self._shown)


def _run(plan: Plan, screen: Screen) -> Side:
    """An interrupt makes the run's ending `INTERRUPTED`, even one that comes as the ranks finish."""
    supervisor, interrupted = Supervisor(plan), False

    def interrupt() -> None:
        nonlocal interrupted
        interrupted = True
        supervisor.interrupt()

    try:
        follow(supervisor, screen, interrupt)
    except KeyboardInterrupt:
        interrupt()
        supervisor.stop()
    assert plan.verifying is not None
    folder, number, ranks = plan.verifying.folder, plan.verifying.twin, range(plan.placement.ranks)
    printed = [read_printed(folder, number, rank) for rank in ranks]
    run = _with(supervisor.snapshot(), ending=Ending.INTERRUPTED) if interrupted else supervisor.snapshot()
    return Side(run, printed, [read_notes(folder, number, rank) for rank in ranks])


def _with(run: Run, **about: object) -> Run:
    return replace(run, about=structs.replace(run.about, **about))


def _uninterrupted(side: Side) -> Side:
    if side.run.about.ending is Ending.INTERRUPTED:
        raise KeyboardInterrupt
    return side


def _compare(folder: Path, sharded: Side, trace: Trace, plan: Plan, screen: Screen) -> Verification:
    plan = replace(plan, options=replace(plan.options, keep_going=False, checksums=False))

    def run_twin(number: int) -> Side:
        verifying, scratch = Verifying(folder, number, suspects(trace.findings)), folder / f"twin-{number}"
        for files in (verifying.files_before, plan.scratch):
            if files is not None and files.exists():
                shutil.copytree(files, scratch, symlinks=True, dirs_exist_ok=True)
        twin = replace(plan, scratch=scratch, verifying=verifying)
        return _uninterrupted(_run(twin, _StatusOnly(screen, sharded.run.output)))

    judge = Judge(sharded, trace.verdict, run_twin(TWIN))
    if (number := judge.next_twin()) is not None:
        judge = judge.with_again(run_twin(number))
    return judge.conclude()


def verify(plan: Plan, screen: Screen, twin: Plan | None = None) -> Trace:
    """`twin` is the program to run unsharded, if that is another one, with the files in its own scratch folder.

    After an interrupt, in any of the runs or between them, the trace's ending is `INTERRUPTED`.
    """
    twin = twin or replace(plan, scratch=None)
    with PrivateFolder("zeroscope-verify-") as folder:
        sharded = _run(replace(plan, verifying=Verifying(folder, SHARDED)), screen)
        try:
            trace = Trace(_uninterrupted(sharded).run)
            outcome = without_twin(trace.run) or _compare(folder, sharded, trace, twin, screen)
        except KeyboardInterrupt:
            return Trace(_with(sharded.run, ending=Ending.INTERRUPTED, verification=INTERRUPTED))
    return Trace(_with(sharded.run, verification=outcome))

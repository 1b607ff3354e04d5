"""`--verify`: a run, then its unsharded twin, and the `Trace` of the first with the outcome in it."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from zeroscope.analysis.twin.outcome import Judge, Side, suspects, without_twin
from zeroscope.api.display.screen import Screen
from zeroscope.api.run import follow
from zeroscope.api.trace import Trace
from zeroscope.launch.plan import Plan
from zeroscope.launch.process.messages import Verifying
from zeroscope.launch.process.private_folder import PrivateFolder
from zeroscope.launch.supervisor.progress import Status
from zeroscope.launch.supervisor.supervisor import Supervisor
from zeroscope.trace.run import Line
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
    supervisor = Supervisor(plan)
    follow(supervisor, screen)
    assert plan.verifying is not None
    folder, number, ranks = plan.verifying.folder, plan.verifying.twin, range(plan.placement.ranks)
    printed = [read_printed(folder, number, rank) for rank in ranks]
    return Side(supervisor.snapshot(), printed, [read_notes(folder, number, rank) for rank in ranks])


def _compare(folder: Path, sharded: Side, trace: Trace, plan: Plan, screen: Screen) -> Verification:
    plan = replace(plan, options=replace(plan.options, keep_going=False, checksums=False))

    def run_twin(number: int) -> Side:
        verifying, scratch = Verifying(folder, number, suspects(trace.findings)), folder / f"twin-{number}"
        for files in (verifying.files_before, plan.scratch):
            if files is not None and files.exists():
                shutil.copytree(files, scratch, symlinks=True, dirs_exist_ok=True)
        return _run(replace(plan, scratch=scratch, verifying=verifying), _StatusOnly(screen, sharded.run.output))

    judge = Judge(sharded, trace.verdict, run_twin(TWIN))
    if (number := judge.next_twin()) is not None:
        judge = judge.with_again(run_twin(number))
    return judge.conclude()


def verify(plan: Plan, screen: Screen, twin: Plan | None = None) -> Trace:
    """`twin` is the program to run unsharded, if that is another one, with the files in its own scratch folder."""
    twin = twin or replace(plan, scratch=None)
    with PrivateFolder("zeroscope-verify-") as folder:
        sharded = _run(replace(plan, verifying=Verifying(folder, SHARDED)), screen)
        trace = Trace(sharded.run)
        outcome = without_twin(trace.run, trace.verdict) or _compare(folder, sharded, trace, twin, screen)
    return Trace(replace(trace.run, about=structs.replace(trace.run.about, verification=outcome)))

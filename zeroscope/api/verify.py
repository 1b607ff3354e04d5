"""`--verify`: runs the program, then its unsharded twin and the program on one rank, and adds the outcome."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Final

from msgspec import structs

from zeroscope.analysis.one_rank.outcome import OneRankJudge, not_compared, steps_needed
from zeroscope.analysis.one_rank.samples import are_finite
from zeroscope.analysis.twin.coverage import is_sharded
from zeroscope.analysis.twin.outcome import INTERRUPTED, Judge, suspects, without_twin
from zeroscope.analysis.twin.results import RunResult, TwinResult
from zeroscope.api.display.screen import Screen, StatusOnly
from zeroscope.api.follow import follow_to_end
from zeroscope.api.trace import Trace
from zeroscope.launch.plan import Plan
from zeroscope.launch.process.private_folder import PrivateFolder
from zeroscope.launch.supervisor.supervisor import Supervisor
from zeroscope.simulate.twin.unsharded.files import differing_files
from zeroscope.trace.run import Ending, Line, Run
from zeroscope.trace.step_notes import StepNotes, read_step_notes, step_notes_path
from zeroscope.trace.twin_notes import (
    Feeding,
    Role,
    Verifying,
    ended_marker,
    notes_path,
    over_budget_marker,
    read_extracted,
    read_notes,
    read_printed,
    replay_marker,
)
from zeroscope.trace.verdict import Verdict
from zeroscope.trace.verification import Outcome, Verification

OnTwin = Callable[[TwinResult, Path], None]
"""Is shown the twin's result and its scratch folder, before that is removed."""
STORED_BYTES: Final = 256 * 2**20
"""The bytes of values that the user's run stores, beside the initial weights. Later values are stored as digests."""
_TWIN: Final = "unsharded twin"
_ONE_RANK: Final = "on one rank"
_SLOWDOWN_IN_TURNS: Final = 3
"""Two runs that take turns wait for each other, so their time limits are this much longer."""


def _with(run: Run, **about: object) -> Run:
    return replace(run, about=structs.replace(run.about, **about))


def _result(supervisor: Supervisor) -> RunResult:
    verifying, ranks = supervisor.plan.verifying, range(supervisor.plan.placement.ranks)
    assert verifying is not None
    printed = [read_printed(verifying.tape_folder, verifying.role, rank) for rank in ranks]
    extracted = [read_extracted(verifying.tape_folder, verifying.role, rank) for rank in ranks]
    return RunResult(supervisor.snapshot(), printed, extracted)


def _with_more_time(plan: Plan) -> Plan:
    timeout, hang_after = (
        limit and limit * _SLOWDOWN_IN_TURNS for limit in (plan.options.timeout, plan.options.hang_after)
    )
    return replace(plan, options=replace(plan.options, timeout=timeout, hang_after=hang_after))


class _References:
    """The runs that follow the user's own. All are trials."""

    def __init__(self, folder: Path, plan: Plan, twin: Plan, screen: Screen, on_twin: OnTwin | None) -> None:
        """Create this before the user's run, which may write to the plan's scratch folder."""
        self._folder, self._plan, self._screen = folder, plan, screen
        self._twin = replace(twin, options=replace(twin.options, keep_going=False, checksums=False))
        self._sharded_files = plan.scratch and shutil.copytree(plan.scratch, folder / "given", symlinks=True)
        self._on_twin = on_twin
        self._replays, self._has_values = 0, True

    def _start(self, plan: Plan, verifying: Verifying, own_files: Path | None) -> Supervisor:
        scratch = verifying.tape_folder / f"scratch-{verifying.role}"
        for files in (verifying.files_before, own_files):
            if files is not None and files.exists():
                shutil.copytree(files, scratch, symlinks=True, dirs_exist_ok=True)
        return Supervisor(replace(plan, scratch=scratch, verifying=verifying))

    def run(self, role: Role, sharded: RunResult, suspected: frozenset[str]) -> TwinResult:
        """Run a twin against the values that the user's run stored. If those fall short, run it beside a replay."""
        verifying, shown = Verifying(self._folder, role, suspected), sharded.run.output
        if self._has_values:
            result = self._run_twin(self._twin, verifying, shown)
            self._has_values = not replay_marker(self._folder).exists()
            if self._has_values:
                return result
        self._replays += 1
        verifying = replace(verifying, replay=self._replays, in_turns=True)
        verifying.tape_folder.mkdir()
        replay = self._start(_with_more_time(self._plan), replace(verifying, role=Role.SHARDED), self._sharded_files)
        try:
            result = self._run_twin(_with_more_time(self._twin), verifying, shown, replay)
        finally:
            replay.stop()
        result = replace(result, replay=_result(replay))
        shutil.rmtree(verifying.tape_folder, ignore_errors=True)
        return result

    def run_in_turns(self) -> tuple[RunResult, TwinResult]:
        """In place of a first run on its own: the sharded program and its twin, side by side."""
        self._has_values, verifying = False, Verifying(self._folder, in_turns=True)
        sharded = Supervisor(replace(_with_more_time(self._plan), verifying=verifying))
        try:
            twin = self._run_twin(_with_more_time(self._twin), replace(verifying, role=Role.TWIN), (), sharded)
        finally:
            sharded.stop()
        return _result(sharded), twin

    def step_notes(self) -> list[StepNotes]:
        """Those of the user's own run."""
        ranks = range(self._plan.placement.ranks)
        return [read_step_notes(step_notes_path(self._folder, Role.SHARDED, rank)) for rank in ranks]

    def run_on_one_rank(self, sharded: Run, steps: int | None, feeding: Feeding) -> tuple[Run, StepNotes]:
        plan, notes = self._twin, step_notes_path(self._folder, Role.ONE_RANK, 0)
        notes.unlink(missing_ok=True)
        verifying = Verifying(self._folder, Role.ONE_RANK, ranks=plan.placement.ranks, feeding=feeding)
        timeout = plan.options.timeout and plan.options.timeout * plan.placement.ranks
        options = replace(
            plan.options, ranks=1, timeout=timeout, steps=(not plan.rehearsing and steps) or plan.options.steps
        )
        alone = self._start(
            replace(plan, placement=replace(plan.placement, ranks=1), options=options), verifying, self._sharded_files
        )
        follow_to_end(alone, StatusOnly(self._screen, _ONE_RANK, sharded.output))
        assert alone.plan.scratch is not None
        shutil.rmtree(alone.plan.scratch, ignore_errors=True)
        return alone.snapshot(), read_step_notes(notes)

    def _follow_alone(self, twin: Supervisor, shown: Sequence[Line]) -> None:
        def end_if_values_are_missing() -> None:
            if replay_marker(self._folder).exists():
                twin.interrupt()

        follow_to_end(twin, StatusOnly(self._screen, _TWIN, shown, end_if_values_are_missing))

    def _follow_pair(self, twin: Supervisor, sharded: Supervisor, verifying: Verifying, shown: Sequence[Line]) -> None:
        def tell_if_sharded_ended() -> None:
            if sharded.wait(0):
                ended_marker(verifying.tape_folder, is_twin=False).touch()

        follow_to_end(twin, StatusOnly(self._screen, _TWIN, shown, tell_if_sharded_ended))
        ended_marker(verifying.tape_folder, is_twin=True).touch()
        if not verifying.replay or twin.about.ending is Ending.FINISHED:  # A replay serves only its twin.
            follow_to_end(sharded, StatusOnly(self._screen, _TWIN, shown))

    def _run_twin(
        self, plan: Plan, verifying: Verifying, shown: Sequence[Line], beside: Supervisor | None = None
    ) -> TwinResult:
        """`shown` is the output that stays on the screen. `beside` is the sharded run that it takes turns with."""
        ranks, began = range(plan.placement.ranks), time.time()
        for rank in ranks:
            notes_path(self._folder, verifying.role, rank).unlink(missing_ok=True)
        twin = self._start(plan, verifying, plan.scratch)
        if beside is None:
            self._follow_alone(twin, shown)
        else:
            self._follow_pair(twin, beside, verifying, shown)
        notes = [read_notes(self._folder, verifying.role, rank) for rank in ranks]
        assert twin.plan.scratch is not None
        compared = {path for own in notes for path in own.saved_paths}
        files = differing_files(self._plan.scratch, twin.plan.scratch, began, compared)
        ran, is_over_budget = _result(twin), over_budget_marker(self._folder).exists()
        result = TwinResult(ran.run, ran.printed, ran.extracted, notes, files, is_over_budget=is_over_budget)
        if self._on_twin and verifying.role is Role.TWIN:
            self._on_twin(result, twin.plan.scratch)
        shutil.rmtree(twin.plan.scratch, ignore_errors=True)
        return result


def _conclude(references: _References, judge: Judge) -> Verification:
    if (role := judge.second_twin_needed()) is not None:
        judge = replace(judge, second_twin=references.run(role, judge.original, suspects(judge.verdict.findings)))
    return judge.conclude()


def _against_twin(references: _References, sharded: RunResult, verdict: Verdict, is_same_program: bool) -> Verification:
    twin = references.run(Role.TWIN, sharded, suspects(verdict.findings))
    return _conclude(references, Judge(sharded, verdict, twin, is_same_program))


def _against_one_rank(references: _References, run: Run, verdict: Verdict, ranks: list[StepNotes]) -> OneRankJudge:
    def judged(feeding: Feeding) -> OneRankJudge:
        return OneRankJudge(run, verdict, ranks, *references.run_on_one_rank(run, steps_needed(run, ranks), feeding))

    judge = judged(Feeding.TOGETHER)
    return judge if (feeding := judge.better_feeding()) is None else judged(feeding)


def _compare(references: _References, sharded: RunResult, is_same_program: bool) -> Verification:
    run, verdict = sharded.run, Trace(sharded.run).verdict
    if not is_same_program or run.about.world_size == 1:
        return _against_twin(references, sharded, verdict, is_same_program)
    ranks, twin = references.step_notes(), None
    never_stepped = sharded.finished and not any(notes.rates for notes in ranks)
    # With nothing sharded, the twin is the same program. It is then good only for finding the first NaN.
    if is_sharded(run) or never_stepped or not all(map(are_finite, ranks)):
        twin = _against_twin(references, sharded, verdict, is_same_program)
        if twin.outcome is Outcome.DIFFERENT or not sharded.finished:
            return twin
        if never_stepped:
            return not_compared(twin, "no optimizer took a step")
    return _against_one_rank(references, run, verdict, ranks).conclude(twin)


def verify(
    plan: Plan,
    screen: Screen,
    twin: Plan | None = None,
    on_twin: OnTwin | None = None,
    is_wanted: Callable[[Run], bool] = lambda _: True,
) -> Trace:
    """`twin` is the program to run unsharded, if that is another one, with the files in its own scratch folder.
    `is_wanted` tells from the sharded run whether to go on to the comparison.

    After an interrupt, in any of the runs or between them, the trace's ending is `INTERRUPTED`.
    """
    with PrivateFolder("zeroscope-verify-") as folder:
        references = _References(folder, plan, twin or replace(plan, scratch=None), screen, on_twin)
        ranks = plan.placement.ranks if twin is None and plan.placement.ranks > 1 else 0
        supervisor = Supervisor(replace(plan, verifying=Verifying(folder, budget=STORED_BYTES, ranks=ranks)))
        try:
            follow_to_end(supervisor, screen)
            sharded = _result(supervisor)
            if not is_wanted(sharded.run):
                return Trace(sharded.run)
            outcome = without_twin(sharded.run) or _compare(references, sharded, is_same_program=twin is None)
        except KeyboardInterrupt:
            supervisor.stop()
            return Trace(_with(supervisor.snapshot(), ending=Ending.INTERRUPTED, verification=INTERRUPTED))
    return Trace(_with(sharded.run, verification=outcome))


def verify_in_turns(plan: Plan, screen: Screen, twin: Plan, on_twin: OnTwin) -> Trace:
    """`verify` for two trials whose values are known to be too many to store, which spares it a replay.

    The twin starts before there are findings, so this suits a program that should have none. An interrupt is raised.
    """
    with PrivateFolder("zeroscope-verify-") as folder:
        references = _References(folder, plan, twin, screen, on_twin)
        sharded, unsharded = references.run_in_turns()
        judge = Judge(sharded, Trace(sharded.run).verdict, unsharded, is_same_program=False)
        return Trace(_with(sharded.run, verification=without_twin(sharded.run) or _conclude(references, judge)))

"""`--rehearse`: runs the job small and short, starts it again on its checkpoint, and joins both in one `Trace`."""

from __future__ import annotations

import contextlib
import shlex
import shutil
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Final

from msgspec import structs

from zeroscope.analysis.rehearsal import doubts, resume
from zeroscope.api.display.screen import Screen, StatusOnly
from zeroscope.api.follow import follow_to_end
from zeroscope.api.trace import Trace
from zeroscope.api.verify import verify
from zeroscope.launch.plan import Plan
from zeroscope.launch.process.private_folder import PrivateFolder
from zeroscope.launch.sandbox.snapshot import copy_changes
from zeroscope.launch.supervisor.supervisor import Supervisor
from zeroscope.trace.catalog import Frame
from zeroscope.trace.rehearsal import Cut, Rehearsal, Resume
from zeroscope.trace.rehearsal_notes import (
    SNAPSHOT_WANTED,
    Kept,
    Lines,
    LoopEnded,
    Notes,
    Part,
    PassedOver,
    Rehearsing,
    Shortened,
    Shrunk,
    TakenEarly,
)
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.verdict import Finding, Place, Severity

_LEAST_RETRY_SECONDS: Final = 120.0
_SNAPSHOT: Final = "snapshot"
_CHECKPOINT: Final = "{checkpoint}"


def _notes(plan: Plan) -> list[Notes]:
    assert plan.rehearsing is not None
    return [Notes.read(plan.rehearsing.notes_path(rank)) for rank in range(plan.processes)]


def _never_ran(notes: Sequence[Notes]) -> tuple[Frame, ...]:
    lines = [lines for own in notes for lines in own.of(Lines)]
    ran = {(frame.file, frame.line) for own in lines for frame in own.ran}
    others = {(frame.file, frame.line): frame for own in lines for frame in own.others}
    return tuple(frame for place, frame in others.items() if place not in ran)


def _cuts(notes: Notes) -> tuple[Cut, ...]:
    """Of several cuts of one thing, as of two loaders, the deepest."""
    cuts = sorted((note.cut for note in notes.of(Shortened)), key=lambda cut: cut.true)
    deepest = {cut.what: cut for cut in cuts}
    return tuple(deepest[what] for what in dict.fromkeys(note.cut.what for note in notes.of(Shortened)))


def _changes(notes: Sequence[Notes]) -> Rehearsal:
    return Rehearsal(
        tuple(dict.fromkeys(note.model for note in notes[0].of(Shrunk))),
        _cuts(notes[0]),
        tuple({note.loop.site: note.loop for note in notes[0].of(LoopEnded)}.values()),
        tuple(dict.fromkeys(note.site for own in notes for note in own.of(TakenEarly))),
        tuple(dict.fromkeys(note.site for own in notes for note in own.of(PassedOver))),
    )


def _of_resumed_run(finding: Finding, step: int) -> Finding:
    """The trace keeps the first run's events, so the finding cannot point into them."""
    places = [structs.replace(place, moment=None) for place in finding.places]
    return structs.replace(
        finding,
        moments=(),
        parameter_ids=(),
        step=step + finding.step,
        places=(Place("when", f"the job was started again, on its checkpoint of step {step:,}"), *places),
        sides=tuple(structs.replace(side, moment=None) for side in finding.sides),
    )


def _with(trace: Trace, remarks: tuple[str, ...] = (), **fields: str) -> Trace:
    about = structs.replace(trace.run.about, remarks=(*remarks, *trace.run.about.remarks), **fields)
    return Trace(replace(trace.run, about=about), trace.verdict)


@contextlib.contextmanager
def _taking_snapshots(folder: Path, scratch: Path) -> Iterator[None]:
    is_over = threading.Event()

    def serve() -> None:
        while not is_over.wait(0.02):
            if (wanted := folder / SNAPSHOT_WANTED).exists():
                try:
                    copy_changes(scratch, folder / _SNAPSHOT)
                except OSError:  # A job that resumed on a part of its files would fail for no fault of its own.
                    shutil.rmtree(folder / _SNAPSHOT, ignore_errors=True)
                wanted.unlink()

    thread = threading.Thread(target=serve, name="zeroscope snapshots", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


class Rehearser:
    """It outlives one rehearsal, so that the runs of a fix are all shrunk and shortened alike."""

    def __init__(self, folder: Path) -> None:
        self._rehearsing = Rehearsing(folder / "shared")
        self._folder = folder

    def repeating(self, plan: Plan) -> Plan:
        """For a run that is only compared with another."""
        return replace(plan, rehearsing=self._rehearsing)

    def _next_attempt(self, plan: Plan, kept: Kept) -> Plan:
        self._rehearsing = replace(self._rehearsing, attempt=self._rehearsing.attempt + 1, kept=kept)
        self._rehearsing.folder.mkdir(parents=True)
        scratch = self._folder / f"scratch-{self._rehearsing.attempt}"
        scratch.mkdir()
        if plan.scratch is not None:
            copy_changes(plan.scratch, scratch)
        return replace(plan, scratch=scratch, rehearsing=replace(self._rehearsing, part=Part.FIRST))

    def _first_run(self, plan: Plan, screen: Screen) -> Trace:
        assert plan.scratch is not None
        with _taking_snapshots(self._rehearsing.folder, plan.scratch):
            if plan.options.verify:
                return verify(plan, screen)
            supervisor = Supervisor(plan)
            with contextlib.suppress(KeyboardInterrupt):
                follow_to_end(supervisor, screen)
            return Trace(supervisor.snapshot())

    def _until_beyond_doubt(self, given: Plan, screen: Screen) -> tuple[Plan, Trace, str]:
        """Run again, with less cut, while an exception may come of the cuts. The text is a limit of the rehearsal."""
        plan = self._next_attempt(given, self._rehearsing.kept)
        trace = self._first_run(plan, screen)
        while True:
            notes, kept = _notes(plan), self._rehearsing.kept
            data = [note.cut for note in notes[0].of(Shortened) if note.is_data]
            if (retry := doubts.retry_for(trace.run, trace.findings, _changes(notes), data, kept)) is None:
                return plan, trace, doubts.limit_for(trace.run, trace.findings, _changes(notes))
            screen.note(f"That exception may come of what was cut. Rehearsing again, with {retry.what} kept.")
            seconds = given.options.timeout or max(_LEAST_RETRY_SECONDS, 5 * trace.run.about.seconds)
            longer = self._next_attempt(replace(given, options=replace(given.options, timeout=seconds)), retry.kept)
            again = self._first_run(longer, screen)
            if doubts.too_large(again.run) or again.run.about.ending is Ending.TIMEOUT:
                self._rehearsing = replace(self._rehearsing, kept=kept)
                lack = "too large for this machine" if doubts.too_large(again.run) else "too slow"
                doubt = (
                    f"The exception may come of what was cut, and a rehearsal with {retry.what} kept was {lack}. "
                    "`--dry --rehearse` checks the job at full size."
                )
                return (plan, trace, doubt) if retry.is_named else (plan, _with(trace, remarks=(doubt,)), "")
            plan, trace = longer, _with(again, command=trace.run.about.command)

    def _resume(self, plan: Plan, first: Trace, screen: Screen) -> tuple[Resume, list[Notes]]:
        assert plan.rehearsing is not None
        notes, program = _notes(plan), plan.program
        if not (checkpoints := resume.checkpoints(notes)) or first.run.about.ending is Ending.INTERRUPTED:
            return Resume(), []
        if not (plan.rehearsing.folder / _SNAPSHOT).exists():
            return Resume(unseen=("its checkpoint could not be copied; set `TMPDIR` to a disk with more room",)), []
        if plan.options.resume_args:
            words = [word.replace(_CHECKPOINT, checkpoints[0].path) for word in shlex.split(plan.options.resume_args)]
            program = replace(program, arguments=(*program.arguments, *words))
        again = replace(
            plan,
            program=program,
            options=replace(plan.options, verify=False),
            scratch=plan.rehearsing.folder / _SNAPSHOT,
            rehearsing=replace(plan.rehearsing, part=Part.RESUMED),
        )
        follow_to_end(supervisor := Supervisor(again), StatusOnly(screen, "started again", first.run.output))
        resumed, later = Trace(supervisor.snapshot()), _notes(again)
        outcome = resume.compare(notes, later)
        known = {(finding.kind, finding.site) for finding in (*first.findings, *first.verdict.ignored)}
        new = [found for found in resumed.findings if found.severity is not Severity.NOTE]
        findings = (_of_resumed_run(found, outcome.step) for found in new if (found.kind, found.site) not in known)
        unseen = resumed.verdict.unseen[:1] if resumed.verdict.failed and not new else ()
        return structs.replace(outcome, findings=tuple(findings), unseen=unseen), later

    def run(self, given: Plan, screen: Screen) -> Trace:
        """After an interrupt, in any of the runs, the trace's ending is `INTERRUPTED`."""
        plan, trace, limit = self._until_beyond_doubt(given, screen)
        notes, about = _notes(plan), trace.run.about
        try:
            outcome, later = self._resume(plan, trace, screen)
        except KeyboardInterrupt:
            outcome, later, about = Resume(), [], structs.replace(about, ending=Ending.INTERRUPTED)
        never_ran = _never_ran([*notes, *later]) if about.ending is Ending.FINISHED else ()
        rehearsal = structs.replace(_changes(notes), resume=outcome, never_ran=never_ran, limit=limit)
        run: Run = replace(trace.run, about=structs.replace(about, rehearsal=rehearsal))
        return Trace(run)


def rehearse(plan: Plan, screen: Screen) -> Trace:
    with PrivateFolder("zeroscope-rehearse-") as folder:
        return Rehearser(folder).run(plan, screen)

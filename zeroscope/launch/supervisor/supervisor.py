"""Supervises one run on its own thread, so that an interrupt or a busy caller never leaves the run half done."""

from __future__ import annotations

import os
import threading
import time
import uuid
from enum import Enum, auto

from msgspec import structs

from zeroscope.errors import LaunchError
from zeroscope.formatting import counted
from zeroscope.launch.forkserver.pool import SERVERS, Cancelled
from zeroscope.launch.plan import Plan
from zeroscope.launch.process.messages import Ended, Execute, Job
from zeroscope.launch.process.private_folder import PrivateFolder
from zeroscope.launch.program.targets import Program
from zeroscope.launch.sandbox.trial import Trial
from zeroscope.launch.supervisor.output import Output
from zeroscope.launch.supervisor.pause import Pauses
from zeroscope.launch.supervisor.progress import Status, status
from zeroscope.launch.supervisor.session_view import since
from zeroscope.launch.supervisor.termination import Termination
from zeroscope.launch.supervisor.workers import Workers
from zeroscope.trace.events import Kind, Raised
from zeroscope.trace.rehearsal import Rehearsal
from zeroscope.trace.run import About, Ending, Line, Run
from zeroscope.trace.streams.merge import merge

_TICK = 0.1


class Stage(Enum):
    STARTING = auto()
    RUNNING = auto()
    PAUSED = auto()
    IDLE = auto()
    """A session's ranks wait for the next cell."""
    OVER = auto()


class Supervisor:
    def __init__(self, plan: Plan, attended: bool = False, session: bool = False, keyboard: bool = False) -> None:
        """`attended`: someone can resume a pause. `keyboard`: the ranks share this process's standard input."""
        if (option := plan.options.runs_several) and (attended or session):
            raise LaunchError(
                f"{option} runs the program twice from its start, so it cannot go with a session or a pause"
            )
        if plan.options.steps and session and not plan.options.dry:
            raise LaunchError("--steps ends the program by itself, so it cannot go with --session")
        if plan.options.dry and session:
            raise LaunchError("--dry ends the program by itself and keeps no values, so it cannot go with --session")
        attended = attended and not plan.options.dry  # There is nothing to peek at.
        self.plan, self.stage = plan, Stage.STARTING
        self.changed = threading.Condition()
        """Guards everything here, and is notified when the stage changes or a rank answers."""
        options, placement = plan.options, plan.placement
        self.about = About(
            str(uuid.uuid4()), placement.ranks, command=plan.command, device=placement.device, started=time.time(),
            strict=options.strict, ignore=options.ignore, keep_going=options.keep_going, checksums=options.checksums,
            remarks=placement.remarks, dry=plan.dry, rehearsal=Rehearsal() if options.rehearse else None,
        )  # fmt: skip
        self._folder = PrivateFolder("zeroscope-")
        job = Job(
            self.about, self._folder.path, os.getcwd(), plan.environment, os.getpid(),
            attended, attended and (bool(options.breaks) or plan.needs.pauses or session), session,
            os.fspath(options.config_file or ""), options.emulate_cuda, placement.gpus * (placement.device == "cuda"),
            verifying=plan.verifying, rehearsing=plan.rehearsing, steps=options.steps or 0,
        )  # fmt: skip
        self.workers: Workers = Workers(job, lambda rank, message: self.pauses.receive(rank, message))
        self.pauses = Pauses(self.workers, self.changed)
        self.first_positions: dict[int, int] = {}
        """Where a session's latest cell starts among each rank's events in the last snapshot."""
        self.changes = 0
        """Counts the stages that it has entered."""
        self._cell_starts: dict[int, int] = {}
        self._began = self.about.started
        self._followed = 0.0
        self._keyboard = keyboard
        self._interrupted = False
        self._error: BaseException | None = None
        self._final: Run | None = None
        self._thread = threading.Thread(target=self._supervise, name="zeroscope supervisor", daemon=True)
        self._thread.start()

    def _supervise(self) -> None:
        try:
            self._start()
            while self.stage is not Stage.OVER:
                ready = self.workers.wait(_TICK)
                with self.changed:
                    for read in ready:
                        read()
                    self._look()
        except Cancelled:
            self.about = structs.replace(self.about, ending=Ending.INTERRUPTED)
        except BaseException as error:
            self._error = error
        finally:
            with self.changed:
                try:
                    self._final = self._final or (None if self._error else self.snapshot())
                finally:
                    self.workers.close()
                    self._folder.remove()
                    self._enter(Stage.OVER)

    def _start(self) -> None:
        plan, workers, folder = self.plan, self.workers, self._folder.path
        if scratch := plan.scratch or (folder / "scratch" if plan.options.dry else None):
            own = [folder, *([plan.verifying.folder] if plan.verifying else [])]
            own += [plan.rehearsing.shared] if plan.rehearsing else []
            workers.sandbox(Trial(scratch, own, plan.environment, getattr(plan.program, "arguments", ())))
        reason = workers.start(plan.needs, plan.options.cold, self._keyboard, lambda: self._interrupted)
        workers.read_until(lambda: workers.started, 600)
        self._warm = not reason and not plan.options.cold
        with self.changed:
            if reason:
                remark = f"The ranks were started cold, because {reason}."
                self.about = structs.replace(self.about, remarks=(*self.about.remarks, remark))
            self._begin(plan.program)

    def _begin(self, program: Program) -> None:
        now = time.monotonic()
        self.termination = Termination(self.plan.options, self.workers.job, self._deadlocked, self.workers.asleep, now)
        self.pauses.forget()
        for rank in self.workers.ranks:
            rank.ended = None
            self.workers.tell(rank, Execute(program, self.plan.options.breaks))
        self._enter(Stage.RUNNING)

    def _enter(self, stage: Stage) -> None:
        self.stage = stage
        self.changes += 1
        self.changed.notify_all()

    def _look(self) -> None:
        now, ranks = time.monotonic(), self.workers.ranks
        # Each piece of output wakes this thread, and the ranks need the cores.
        if now - self._followed >= _TICK:
            self._followed = now
            for rank in ranks:
                rank.follow(now)
        if self.stage is Stage.IDLE:
            if self._interrupted or any(rank.exited for rank in ranks):
                self._end(Ending.INTERRUPTED if self._interrupted else Ending.FAILED)
        elif self._interrupted:
            self._end(Ending.INTERRUPTED)
        elif self.pauses.active:
            if self.stage is Stage.RUNNING and self.pauses.settle(now, self.termination):
                self.workers.read_rest()
                self._enter(Stage.PAUSED)
        elif self.stage is Stage.PAUSED:
            self._enter(Stage.RUNNING)
        elif ending := self.termination.ending(ranks, now):
            self._end(ending)

    def _deadlocked(self) -> bool:
        from zeroscope.analysis.ranks.deadlock import deadlocked

        return deadlocked(self.snapshot())

    def _end(self, ending: Ending) -> None:
        workers, was_idle = self.workers, self.stage is Stage.IDLE
        usable = workers.job.session and not (was_idle or self._interrupted)
        usable = usable and all(rank.ended and not rank.exited for rank in workers.ranks)
        if usable:
            workers.read_rest()
        else:
            workers.shut_down()
        if ending is Ending.FINISHED and any(rank.failed for rank in workers.ranks):
            ending = Ending.FAILED
        self.about = structs.replace(self.about, ending=ending)
        if workers.trial is not None:
            held_back, remarks = workers.trial.finish()
            self.about = structs.replace(self.about, held_back=held_back, remarks=(*self.about.remarks, *remarks))
        if not was_idle:
            self._print_tracebacks()
            if self._warm and SERVERS.learning and not self._cell_starts:
                ended = next((rank.ended for rank in workers.ranks if rank.ended), Ended(0))
                SERVERS.prepare(
                    self.plan.environment, self.plan.needs, len(workers.ranks), ended.imported, ended.sources
                )
        if not usable:
            self._final = self.snapshot()
        self._enter(Stage.IDLE if usable else Stage.OVER)

    def _print_tracebacks(self) -> None:
        """Print each distinct traceback once. Lost connections are folded away if another rank's exit explains them."""
        texts: dict[tuple[str, bool], list[int]] = {}
        cut_off = {rank.rank for rank in self.workers.ranks if self._raised_in_collective(rank.rank)}
        explained = len(cut_off) < len(self.workers.ranks)
        for rank in self.workers.ranks:
            if rank.ended and rank.ended.traceback:
                lost = explained and rank.rank in cut_off and "onnection" in rank.ended.traceback
                texts.setdefault((rank.ended.traceback, lost), []).append(rank.rank)
        for (text, lost), ranks in texts.items():
            self.workers.output.add_block(ranks, text, lost, time.monotonic())

    def _raised_in_collective(self, rank: int) -> bool:
        stream = self.workers.ranks[rank].stream
        last = stream.rows[-8:]
        details = [stream.catalog.details[detail] for detail in last["detail"][last["kind"] == Kind.FACT]]
        return any(isinstance(detail, Raised) and detail.in_collective for detail in details)

    def raise_error(self) -> None:
        """Raise, on the caller's thread, any error that stopped the supervisor."""
        if self._error is not None:
            raise self._error

    def snapshot(self) -> Run:
        """The run so far, or the whole of it."""
        with self.changed:
            self.raise_error()
            if self._final is not None:
                return self._final
            workers = self.workers
            ending = Ending.PAUSED if self.stage is Stage.PAUSED and not self._interrupted else self.about.ending
            about = structs.replace(self.about, ending=ending, seconds=time.time() - self._began)
            exits = {rank.rank: left for rank in workers.ranks if (left := workers.exit(rank)) is not None}
            run = merge([rank.stream for rank in workers.ranks], about, exits, workers.output.lines())
            if self._cell_starts:
                run, self.first_positions = since(run, self._cell_starts)
            return run

    def news(self) -> tuple[list[Line], list[Line], Status]:
        """Lines to show since the last call, lines still being written, and the status."""
        with self.changed:
            now, output = time.monotonic(), self.workers.output
            lines = output.release(now, everything=self.stage not in (Stage.STARTING, Stage.RUNNING))
            if self.stage is Stage.STARTING:
                return lines, [], Status(f"starting {counted(self.about.processes, 'rank')}")
            return lines, output.unfinished(), status(self.workers.ranks, now)

    def output(self) -> tuple[Line, ...]:
        with self.changed:
            return self.workers.output.lines()

    def wait(self, seconds: float | None = None) -> bool:
        """Wait for the ranks to be at rest: paused, idle or gone. False if they are not by then."""
        with self.changed:
            return self.changed.wait_for(lambda: self.stage not in (Stage.STARTING, Stage.RUNNING), seconds)

    def pause(self) -> None:
        """Have every rank pause at its next event. It returns at once."""
        with self.changed:
            if self.stage is Stage.RUNNING:
                self.pauses.halt("on request", asked=True)

    def resume(self, how: str) -> None:
        with self.changed:
            self.termination.exclude_time(self.pauses.resume(how))
            if self.stage is Stage.PAUSED:
                self._enter(Stage.RUNNING)

    def go_on(self, plan: Plan) -> None:
        """Run the next cell on a session's idle ranks."""
        with self.changed:
            self.plan, self._began = plan, time.time()
            self._cell_starts = {rank.rank: rank.events for rank in self.workers.ranks}
            for rank in self.workers.ranks:
                rank.first_step, rank.step = rank.first_step + rank.step, 0
            options = plan.options
            self.about = structs.replace(
                self.about, ending=Ending.UNKNOWN, command=plan.command, strict=options.strict, ignore=options.ignore
            )
            self.workers.output = Output(self.about.processes)
            self._begin(plan.program)

    def interrupt(self) -> None:
        """Have the ranks ended. It returns at once."""
        self._interrupted = True

    def stop(self) -> None:
        """End the ranks, and wait until they are gone."""
        self.interrupt()
        self._thread.join()

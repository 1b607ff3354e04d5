"""Which stages of its life a job went through, and which it did not reach before zeroscope ended it."""

from __future__ import annotations

from collections.abc import Iterator

from zeroscope.analysis.context import Context
from zeroscope.formatting import counted
from zeroscope.trace.events import Event, Halt, Halted, JobStage, Kind, StageChange
from zeroscope.trace.run import Rank, Run
from zeroscope.trace.verdict import Moment

_LATE_STAGES = {JobStage.EVALUATE: "an evaluation", JobStage.SAVE: "a save", JobStage.EXPORT: "the code after training"}


def _facts(run: Run, rank: Rank, kind: type) -> Iterator[Event]:
    codes = [code for code, detail in enumerate(run.catalog.details) if isinstance(detail, kind)]
    positions = rank.positions(Kind.FACT) if codes else rank.positions(Kind.FACT)[:0]
    return run.events(rank, positions[[code in codes for code in rank.rows["detail"][positions].tolist()]])


class JobStages:
    def __init__(self, run: Run) -> None:
        self.changes = {
            rank.rank: [(event, stage) for event in _facts(run, rank, StageChange) if (stage := _stage(event))]
            for rank in run.ranks
        }
        self.halt = next((event for rank in run.ranks for event in _facts(run, rank, Halted)), None)

    def first_step(self, stage: JobStage) -> int | None:
        """The optimizer steps before any rank began this stage."""
        steps = (event.step for own in self.changes.values() for event, begun in own if begun is stage)
        return min(steps, default=None)

    def at(self, moment: Moment) -> JobStage:
        before = [stage for event, stage in self.changes.get(moment.rank, ()) if event.position <= moment.position]
        return before[-1] if before else JobStage.BUILD

    @property
    def last(self) -> JobStage:
        return next((own[-1][1] for own in self.changes.values() if own), JobStage.BUILD)


def _stage(event: Event) -> JobStage | None:
    return event.detail.stage if isinstance(event.detail, StageChange) else None


def halt_sentences(context: Context, run: Run) -> Iterator[str]:
    if not any(isinstance(detail, Halted) for detail in run.catalog.details):
        return
    stages = JobStages(run)
    if stages.halt is None or not isinstance(halted := stages.halt.detail, Halted):
        return
    steps = counted(halted.count, "step")
    why = {
        Halt.ASKED: f"after {steps}, as `--steps` asks.",
        Halt.REPEATS: f"after {steps}, as the steps repeat; `--steps N` runs N.",
        Halt.CALLS: f"after {counted(halted.count, 'call')} of a model with no backward; `--steps N` goes on.",
        Halt.NO_WAY_OUT: f"after {steps}, as the rehearsal had seen enough. It cannot leave a loop that is in a "
        "library or a generator, or that has an `else`. `--steps N` runs N steps.",
    }[halted.why]
    at = f" at {site.place}," if (site := context.site(stages.halt.stack)) else ""
    missed = [text for stage, text in _LATE_STAGES.items() if stages.first_step(stage) is None]
    if missed and run.about.rehearsal is None and any(stages.changes.values()):
        listed = " or ".join(filter(None, [", ".join(missed[:-1]), missed[-1]]))
        why += f" It had not reached {listed}. Add `--rehearse` to shorten the schedule, so that it does."
    yield f"The rest of the program. {'The dry run' if run.about.dry else 'zeroscope'} ended it{at} {why}"

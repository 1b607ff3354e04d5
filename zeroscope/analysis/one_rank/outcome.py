"""Decides what the run on one rank shows, and joins that to the twin's outcome."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec import structs

from zeroscope.analysis.one_rank.gradients import GradientOutcome, accumulates_more, compare_gradients
from zeroscope.analysis.one_rank.schedule import ScheduleOutcome, compare_schedules, has_schedule
from zeroscope.analysis.twin import wording
from zeroscope.analysis.twin.endings import failure_of, why_nothing_is_shown
from zeroscope.analysis.twin.outcome import explaining
from zeroscope.formatting import counted
from zeroscope.trace.events import Halted
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.step_notes import COMPARED_STEPS, StepNotes
from zeroscope.trace.twin_notes import Feeding
from zeroscope.trace.verdict import Severity, Verdict
from zeroscope.trace.verification import Difference, Outcome, Quantity, Verification

_ONE_RANK = "one rank"


def _was_cut_short(run: Run) -> bool:
    return run.about.rehearsal is not None or any(isinstance(detail, Halted) for detail in run.catalog.details)


def steps_needed(run: Run, ranks: Sequence[StepNotes]) -> int | None:
    """The steps that the one rank has to take. None is all, for the sake of the schedule or of a failure."""
    if run.about.ending is not Ending.FINISHED or (has_schedule(ranks[0]) and not _was_cut_short(run)):
        return None
    return max((number for notes in ranks for number, step in notes.steps.items() if step.gradients), default=0) + 1


@dataclass(frozen=True)
class OneRankJudge:
    run: Run
    """The user's own, of which `verdict` and `ranks` are."""
    verdict: Verdict
    ranks: Sequence[StepNotes]
    alone_run: Run
    alone: StepNotes

    @property
    def _has_finished(self) -> bool:
        return self.alone_run.about.ending is Ending.FINISHED

    def better_feeding(self) -> Feeding | None:
        """After a first try with the batches joined: another way to feed the one rank, if that one did not fit."""
        if not self.alone.was_fed or self._gradients.equal_steps or self._gradients.difference:
            return None
        if accumulates_more(self.ranks, self.alone):
            return Feeding.IN_TURN
        return None if self._has_finished or self.alone.rates else Feeding.OWN

    @cached_property
    def _gradients(self) -> GradientOutcome:
        return compare_gradients(self.ranks, self.alone)

    @cached_property
    def _schedule(self) -> ScheduleOutcome | None:
        """None if a run ended before its schedule did."""
        if self.run.about.ending is not Ending.FINISHED or not self._has_finished or _was_cut_short(self.run):
            return None
        if not has_schedule(self.ranks[0]):  # The one rank was then stopped after the compared steps.
            return ScheduleOutcome(is_equal=bool(self.alone.rates) and not has_schedule(self.alone))
        return compare_schedules(self.ranks, self.alone)

    def _differences(self) -> Iterator[Difference]:
        apart = self._gradients.replicas_apart
        if apart is not None and explaining((*self.verdict.findings, *self.verdict.ignored), apart) is not None:
            yield apart
        elif self._gradients.difference is not None:
            yield self._gradients.difference
        if self._schedule is not None and self._schedule.difference is not None:
            yield self._schedule.difference
        errors = [finding for finding in self.verdict.findings if finding.severity is Severity.ERROR]
        if self.run.about.ending is not Ending.FINISHED and self._has_finished and errors:
            first, what = errors[0], failure_of(self.run).what
            yield Difference(
                Quantity.ENDING, min(first.ranks, default=0), first.step, what, "finishes", site=first.site,
                moment=next(iter(first.moments), None), on_one_rank=True,
            )  # fmt: skip

    def _what_was_equal(self) -> list[str]:
        gradients, found = self._gradients, []
        if gradients.equal_steps:
            steps = counted(gradients.equal_steps, "step")
            found.append(f"the same {counted(gradients.equal_gradients, 'gradient')}, counted over {steps}")
        elif gradients.has_right_loss_weights:
            found.append("the same weight in the loss for each sample")
        if self._schedule is not None and self._schedule.is_equal:
            found.append("a schedule of the same shape" if has_schedule(self.ranks[0]) else "a constant rate too")
        return found

    def _what_was_not_compared(self) -> Iterator[str]:
        for why, steps in self._gradients.not_compared.items():
            is_all = not self._gradients.equal_steps and len(self._gradients.not_compared) == 1
            yield f"the gradients{'' if is_all else ' of ' + counted(len(steps), 'step')}: {why}"
        if self._gradients.equal_steps and max(map(len, self.ranks[0].rates), default=0) > COMPARED_STEPS:
            yield f"the gradients after the first {COMPARED_STEPS} steps"
        if self._schedule is None and has_schedule(self.ranks[0]):
            yield "the schedule: the run was too short to reach its end"
        elif self._schedule is not None and not self._schedule.is_equal:
            yield "the schedule: it differs in a way that can be by design"

    def _sentences(self) -> list[str]:
        sentences = []
        if equal := self._what_was_equal():
            given = "With all ranks' batches together, one" if self._gradients.equal_steps else "One"
            sentences.append(f"{given} rank has {', and '.join(equal)}")
        if not self._has_finished:
            sentences.append(self._ending)
        if left_out := list(self._what_was_not_compared()):
            sentences.append(f"Not compared with one rank: {'; '.join(left_out)}")
        return list(map(wording.sentence, sentences))

    @property
    def _ending(self) -> str:
        if self._has_finished:
            return f"the program {failure_of(self.run)}, and on one rank it finishes"
        return why_nothing_is_shown(self.run, self.alone_run, f"on {_ONE_RANK}")

    def conclude(self, twin: Verification | None) -> Verification:
        """`twin` is the outcome against the unsharded run, if anything was sharded."""
        if differences := list(self._differences()):
            first = differences[0]
            schedule = next((found for found in differences[1:] if found.quantity is Quantity.SCHEDULE), None)
            sentences = [wording.both_values_and_when(found) for found in (first, schedule) if found]
            sentences += (
                ["the unsharded run on the same ranks is equal"] if twin and twin.outcome is Outcome.EQUAL else []
            )
            summary, not_finite = " ".join(map(wording.sentence, sentences)), twin.not_finite if twin else None
            return Verification(Outcome.DIFFERENT, summary, first, None, not_finite, schedule, _ONE_RANK)
        sentences, gradients = self._sentences(), self._gradients
        against = f"{_ONE_RANK} in {counted(gradients.equal_steps, 'step')}" if gradients.not_compared else _ONE_RANK
        if twin is not None:
            against = f"{twin.against} and to {against}" if gradients.equal_steps else f"{twin.against} only"
            return structs.replace(twin, summary=" ".join([twin.summary, *sentences]), against=against)
        if self.run.about.ending is not Ending.FINISHED:
            return Verification(Outcome.INCONCLUSIVE, wording.sentence(self._ending), against=_ONE_RANK)
        if not self._what_was_equal():
            return Verification(Outcome.INCONCLUSIVE, " ".join(sentences), against=_ONE_RANK)
        if not gradients.equal_steps:
            against = f"{_ONE_RANK} in its {'loss weights' if gradients.has_right_loss_weights else 'rate'} only"
        return Verification(Outcome.EQUAL, " ".join(sentences), against=against)


def not_compared(twin: Verification, why: str) -> Verification:
    """The twin's outcome, for a program that was not run on one rank."""
    summary = f"{twin.summary} {wording.sentence(f'not compared with one rank: {why}')}"
    return structs.replace(twin, summary=summary, against=f"{twin.against} only")

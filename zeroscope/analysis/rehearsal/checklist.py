"""The opening of a rehearsal's report: each stage of the job with its result, and what was made smaller."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from zeroscope.analysis.coverage import steps_of
from zeroscope.analysis.rehearsal.stages import JobStages
from zeroscope.formatting import counted
from zeroscope.trace.events import JobStage
from zeroscope.trace.rehearsal import Cut, LoopEnd, Rehearsal, Resume, ResumeOutcome, ShrunkModel
from zeroscope.trace.rehearsal_notes import BUDGET_SECONDS
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.verdict import Check, Checklist, CheckResult, Finding, Severity

_MOST_LINES = 8
_MOST_WIDTHS = 3
_PASSED, _FAILED, _NOT_REACHED = CheckResult.PASSED, CheckResult.FAILED, CheckResult.NOT_REACHED
_NONE_IN_PROGRAM = {
    JobStage.TRAIN: "the program trained nothing",
    JobStage.EVALUATE: "the program ran no evaluation",
    JobStage.SAVE: "the program saved no checkpoint while it trained",
    JobStage.EXPORT: "the program has no training loop to come after",
}
_LOOP_ENDS = {
    LoopEnd.ALL_SEEN: "as nothing in it was left to see",
    LoopEnd.BUDGET: f"as its budget of {BUDGET_SECONDS} s was spent (`--steps N` sets another)",
    LoopEnd.ASKED: "as `--steps` asks",
}


def _failure(findings: Sequence[Finding]) -> str:
    first = findings[0]
    more = f", and {counted(len(findings) - 1, 'more finding')}" if len(findings) > 1 else ""
    return f"`{first.kind}`" + (f" at {first.site.place}" if first.site else "") + more


def _resume_check(run: Run, resume: Resume, findings: Sequence[Finding], has_saved: bool) -> tuple[CheckResult, str]:
    checkpoint = f"the checkpoint of step {resume.step:,}"
    if findings:
        return _FAILED, _failure(findings)
    if resume.outcome is ResumeOutcome.COMPARED:
        return _PASSED, f"started again from {checkpoint}, and compared in {counted(resume.steps_compared, 'step')}"
    if resume.outcome is ResumeOutcome.STARTS_OVER:
        if "--resume-args" in run.about.command:
            hint = ". The Trainer resumes only in `train(resume_from_checkpoint=...)`" * resume.under_trainer
            return _NOT_REACHED, f"started again with `--resume-args`, the job did not read {checkpoint}{hint}"
        flag = "--resume_from_checkpoint" if resume.under_trainer else "--resume"
        told = f"the job does not resume by itself: started again, it did not read {checkpoint}"
        advice = f". If arguments make it resume, give them, as in `--resume-args '{flag} {{checkpoint}}'`"
        return _NOT_REACHED, told + advice
    if resume.outcome is ResumeOutcome.NO_STEP:
        return _NOT_REACHED, " ".join([f"started again on {checkpoint}, the job took no step.", *resume.unseen])
    if run.about.dry is not None:
        return _NOT_REACHED, "a dry run has no values to compare"
    return _NOT_REACHED, " ".join(resume.unseen) or "no step came after a checkpoint" * has_saved


def _checks(run: Run, rehearsal: Rehearsal, findings: Sequence[Finding]) -> Iterator[Check]:
    stages, by_stage = JobStages(run), dict[JobStage, list[Finding]]()
    own = {(finding.kind, finding.site) for finding in rehearsal.resume.findings}
    for finding in (finding for finding in findings if finding.severity is not Severity.NOTE):
        stage = stages.at(finding.moments[0]) if finding.moments else stages.last
        if finding.kind == "wrong-data":  # A pass over a loader is recorded when it is over.
            stage = JobStage.TRAIN
        is_resume = finding.kind == "resume-mismatch" or (not finding.moments and (finding.kind, finding.site) in own)
        by_stage.setdefault(JobStage.RESUME if is_resume else stage, []).append(finding)
    is_whole = run.about.ending is Ending.FINISHED and stages.halt is None
    steps = max(map(steps_of, run.ranks), default=0)
    for stage in JobStage:
        step, found = stages.first_step(stage), by_stage.get(stage, [])
        if stage is JobStage.RESUME:
            has_saved = stages.first_step(JobStage.SAVE) is not None
            yield Check(stage, *_resume_check(run, rehearsal.resume, found, has_saved))
        elif found:
            yield Check(stage, _FAILED, _failure(found))
        elif step is None:
            yield Check(stage, _NOT_REACHED, _NONE_IN_PROGRAM.get(stage, "") if is_whole else "")
        elif stage is stages.last and run.about.ending is not Ending.FINISHED:
            yield Check(stage, _NOT_REACHED, "the run stopped in the middle of it")
        elif stage is JobStage.TRAIN:
            yield Check(stage, _PASSED if steps else _NOT_REACHED, counted(steps, "step"))
        elif stage in (JobStage.EVALUATE, JobStage.SAVE):
            yield Check(stage, _PASSED, f"first after {counted(step, 'step')}" if step else "first before training")
        else:
            yield Check(stage, _PASSED, "the code after training" if stage is JobStage.EXPORT else "")


def _count_text(count: int) -> str:
    unit, size = next((pair for pair in (("B", 1e9), ("M", 1e6), ("k", 1e3)) if count >= pair[1]), ("", 1))
    return f"{count / size:.3g}{unit}"


def _cut_text(cut: Cut) -> str:
    return f"{cut.what if ' ' in cut.what else f'`{cut.what}`'} {cut.true:,} to {cut.used:,}"


def _model_text(model: ShrunkModel) -> str:
    widths = sorted(model.widths, key=lambda cut: "hidden" not in cut.what)
    cuts = ", ".join(map(_cut_text, [*model.depths, *widths[:_MOST_WIDTHS]]))
    if not cuts:
        return f"{model.class_name} kept its size"
    return f"{model.class_name}, {_count_text(model.true_numel)} to {_count_text(model.numel)} parameters ({cuts})"


def _changes(rehearsal: Rehearsal) -> Iterator[tuple[str, str]]:
    if rehearsal.shrunk:
        yield "shrunk", "; ".join(map(_model_text, rehearsal.shrunk)) + ". The weights were random."
    parts = [", ".join(map(_cut_text, rehearsal.cuts))] if rehearsal.cuts else []
    parts += [f"the test at {site.place} was made true once, ahead of its step" for site in rehearsal.taken_early]
    parts += [
        f"the loop at {loop.site.place} was ended after {counted(loop.steps, 'step')}, {_LOOP_ENDS[loop.why]}"
        for loop in rehearsal.ended_loops
    ]
    if parts:
        yield "shortened", f"{'; '.join(parts)}."


def checklist(run: Run, findings: Sequence[Finding]) -> Checklist | None:
    if (rehearsal := run.about.rehearsal) is None:
        return None
    lines = rehearsal.never_ran
    checks, changes = tuple(_checks(run, rehearsal, findings)), tuple(_changes(rehearsal))
    return Checklist(checks, changes, lines[:_MOST_LINES], max(len(lines) - _MOST_LINES, 0))
